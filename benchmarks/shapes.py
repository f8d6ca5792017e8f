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


def gemma_like(window: int) -> Shape:
    layer_types = (["sliding_attention"] * 5 + ["full_attention"]) * 2
    sizes = {"num_hidden_layers": len(layer_types), "layer_types": layer_types, "sliding_window": window}
    return Shape("Gemma 3", "gemma3_text", sizes)


def build(shape: Shape) -> Any:
    """No token ends its rows."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(shape.model_type, max_position_embeddings=CONTEXT, eos_token_id=None, **shape.sizes)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa")
    return model.eval().requires_grad_(False)


def prompts(model: Any, rows: int, tokens: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (rows, tokens), device=model.device)


def step_bytes(model: Any, rows: int, tokens: int) -> float:
    """Of the weights and the KV that a decode step must read. Of a mixture, only one row's experts count."""
    config = model.config
    total = 0.0
    for name, weight in model.named_parameters():
        if ".experts." in name:
            total += weight.nbytes * config.num_experts_per_tok / config.num_experts
        else:
            total += weight.nbytes
    if not config.tie_word_embeddings:
        total -= model.get_input_embeddings().weight.nbytes
    token_elements = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return total + rows * tokens * token_elements * model.dtype.itemsize
