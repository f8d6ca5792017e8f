"""Models of well-known shapes with random bf16 weights, which are drawn on the GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

DEVICE = "cuda"
DTYPE = torch.bfloat16
CONTEXT = 2**20


class Shape(NamedTuple):
    name: str
    model_type: str
    sizes: dict[str, Any]  # those that differ from the defaults of its config
    attention: str = "sdpa"  # in transformers' own passes


LLAMA_8B = Shape("Llama-8B", "llama", {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8})
QWEN3_SMALL = Shape(
    "Qwen3-0.6B",
    "qwen3",
    {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
)
QWEN3_MOE = Shape("Qwen3-30B-A3B", "qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128})
QWEN3_5 = Shape("Qwen3.5-9B", "qwen3_5_text", {})
GPT_OSS = Shape("gpt-oss-20b", "gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, attention="eager")
GEMMA_4 = Shape(
    "Gemma 4 E4B",
    "gemma4_text",
    {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "num_key_value_heads": 2,
        "num_kv_shared_layers": 18,
    },
)
QWEN3_VL = Shape(
    "Qwen3-VL-2B",
    "qwen3_vl",
    {
        "text_config": QWEN3_SMALL.sizes | {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128},
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "out_hidden_size": 2048,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        "tie_word_embeddings": True,
    },
)


def gemma_like(window: int) -> Shape:
    layer_types = (["sliding_attention"] * 5 + ["full_attention"]) * 2
    sizes = {"num_hidden_layers": len(layer_types), "layer_types": layer_types, "sliding_window": window}
    return Shape("Gemma 3", "gemma3_text", sizes)


def build(shape: Shape) -> Any:
    """No token ends its rows."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(shape.model_type, max_position_embeddings=CONTEXT, eos_token_id=None, **shape.sizes)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation=shape.attention)
    return model.eval().requires_grad_(False)


def build_with_vision(shape: Shape) -> Any:
    """No token ends its rows, and it writes none of those that stand for images."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(shape.model_type, **shape.sizes)
    with torch.device(DEVICE):
        model = AutoModelForImageTextToText.from_config(config, dtype=DTYPE, attn_implementation=shape.attention)
    model.eval().requires_grad_(False)
    model.get_output_embeddings().weight[[config.image_token_id, config.video_token_id]] = 0
    model.generation_config.eos_token_id = None
    return model


def prompts(model: Any, rows: int, tokens: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (rows, tokens), device=model.device)


def step_bytes(model: Any, rows: int, tokens: int) -> float:
    """Of the weights, the recurrent state and the KV that a decode step must read."""
    return _weight_bytes(model) + rows * sum(_state_bytes(module, tokens) for module in model.modules())


def _weight_bytes(model: Any) -> float:
    """Of a mixture, only one row's experts count. A table of embeddings counts only if it also gives the logits."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(model.get_output_embeddings().weight)
    total = 0.0
    for name, weight in model.named_parameters():
        if ".experts." in name:
            total += weight.nbytes * model.config.num_experts_per_tok / len(weight)
        elif weight not in tables:
            total += weight.nbytes
    return total


def _state_bytes(module: Any, tokens: int) -> int:
    """That a Gated DeltaNet block or an attention block reads for one row."""
    if hasattr(module, "A_log"):
        elements = module.num_v_heads * module.head_k_dim * module.head_v_dim
        return elements * torch.float32.itemsize + module.conv1d.weight.nbytes
    if not hasattr(module, "num_key_value_groups"):
        return 0
    keys = min(tokens, getattr(module, "sliding_window", None) or tokens)
    return 2 * keys * module.o_proj.in_features // module.num_key_value_groups * module.o_proj.weight.itemsize
