"""Builds a tiny random model of any type in the installed transformers, by shrinking its default config."""

import copy
import inspect
from pathlib import Path

import torch
from overrides import OVERRIDES, VARIANTS
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from models import transformers

VOCABULARY = 96
MOST_PARAMETERS = 50_000_000
MOST_LAYERS = 4

# The names that configs have for each size. A name is set only where the default config has a positive number.
SIZES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size
        unpadded_vocab_size output_vocab_size""",
    64: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim d_embed
        out_hidden_size projection_dim lru_width pooler_hidden_size true_hidden_size
        text_hidden_size audio_hidden_size adapter_in_dim adapter_input_size input_embedding_size output_embedding_size
        intra_bottleneck_size cross_attention_hidden_size""",
    32: """intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp mlp_dim
        expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size expert_intermediate_size
        prefix_dense_intermediate_size""",
    16: """head_dim d_kv d_head kv_channels v_head_dim global_head_dim swa_head_dim kv_lora_rank q_lora_rank o_lora_rank
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim mamba_d_head
        mamba_head_dim hidden_size_per_layer_input qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size
        chunk_size laurel_rank index_topk attention_chunk_size""",
    5: "sliding_window sliding_window_size attention_window_size window_size",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads
        swa_num_attention_heads decoder_num_attention_heads encoder_num_attention_heads zero_expert_num""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads
        index_n_heads num_global_key_value_heads swa_num_key_value_heads o_groups encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers decoder_num_key_value_heads encoder_num_key_value_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = "vocab_size", "head_dim", "num_key_value_heads", "num_experts_per_tok"  # set even where the default has None
DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"


def model_types():
    """From a unique label to each type's name, kind and variant, if any. The kinds are the keys of `AUTO_CLASSES`."""
    kinds = {}
    for name in [
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    ]:
        kinds[name] = "encoder"
    for name in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        kinds[name] = "image encoder"
    kinds = {name: kind for name, kind in kinds.items() if _uses_attention_interface(name)}
    for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        if _uses_attention_interface(name):
            kinds[name] = "encoder-decoder"
    types = {f"{name} ({kind})": (name, kind) for name, kind in kinds.items()}
    for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        types[name] = (name, "image-text")
    for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if name not in types:
            types[name] = (name, "causal")
        elif _has_two_classes(name):
            types[f"{name} (causal)"] = (name, "causal")
    for label, variant in VARIANTS.items():
        name = label.partition(" ")[0]
        if name in types:
            types[label] = (*types[name], variant)
    return dict(sorted(types.items()))


def _has_two_classes(name):
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name]
    return causal != modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[name]


def _uses_attention_interface(name):
    """Read from the source, since importing every model would slow down the collection of all tests."""
    folder = Path(inspect.getfile(transformers.models)).with_name(model_type_to_module_name(name))
    return "ALL_ATTENTION_FUNCTIONS" in _source(folder)


def _source(folder):
    return "".join(file.read_text("utf-8") for file in folder.glob("modeling_*.py"))


AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "image-text": "AutoModelForImageTextToText",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "encoder": "AutoModel",
    "image encoder": "AutoModelForImageClassification",
}


def build(name, kind, variant=None, attention="eager"):
    """In fp32, and the same each time. Norms, biases and sinks are random too, so that leaving one out shows."""
    auto_class = getattr(transformers, AUTO_CLASSES[kind])
    default = transformers.AutoConfig.for_model(name)
    changes = OVERRIDES.get(name, {})
    if kind == "causal" and hasattr(default, "is_decoder"):
        changes = changes | {"is_decoder": True}
    config = type(default)(**shrink(default, changes | (variant or {})))
    config.architectures = []
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config), attn_implementation=attention).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation=attention, dtype=torch.float32)
    model.set_experts_implementation("eager")
    if config.is_encoder_decoder and model.can_generate() and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 1
    model.eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight += torch.randn_like(weight) * 0.15
    return model


def shrink(default, changes):
    """The arguments of a small config that is otherwise like the default one."""
    fields = default.to_dict()
    arguments = {name: SIZE_OF[name] for name, value in fields.items() if name in SIZE_OF and _is_size(value)}
    arguments |= {name: SIZE_OF[name] for name in NEEDED if fields.get(name, 0) is None}
    if "head_dim" in arguments and "qk_rope_head_dim" in arguments:
        arguments["head_dim"] = arguments["qk_rope_head_dim"]
    if "kv_lora_rank" in fields and "num_key_value_heads" in arguments:
        arguments["num_key_value_heads"] = arguments["num_attention_heads"]
    arguments |= _fewer_layers(fields)
    if fields.get("tie_word_embeddings") and not default.is_encoder_decoder:
        arguments["tie_word_embeddings"] = False  # or the text would repeat one token
    if _is_size(fields.get("image_size")) and _is_size(fields.get("patch_size")):
        arguments["image_size"] = 4 * fields["patch_size"]
    for name, value in fields.items():
        if name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY:
            arguments[name] = 0 if name == "pad_token_id" else VOCABULARY - 1
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            part_changes = OVERRIDES.get(part.model_type, {}) | changes.get(name, {})
            arguments[name] = _non_defaults(part) | shrink(part, part_changes) | {"model_type": part.model_type}
    rope = copy.deepcopy(fields.get("rope_parameters"))
    if "rope_theta" in (rope or {}) and (rope.get("mrope_section") or _has_positions_on_three_axes(default)):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        arguments["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    changes = {
        name: value
        for name, value in changes.items()
        if name not in default.sub_configs or not isinstance(arguments.get(name), dict)
    }
    return {name: value for name, value in (arguments | changes).items() if _can_set(default, name)}


def _can_set(config, name):
    member = getattr(type(config), name, None)
    return not isinstance(member, property) or member.fset is not None


def _non_defaults(config):
    """What a parent config has chosen for one of its parts."""
    try:
        plain = type(config)().to_dict()
    except Exception:
        plain = {}
    return {name: value for name, value in config.to_dict().items() if plain.get(name) != value}


def _has_positions_on_three_axes(config):
    return hasattr(config, "vocab_size") and "mrope_section" in _source(Path(inspect.getfile(type(config))).parent)


def _is_size(value):
    return type(value) is int and value > 0


def _fewer_layers(fields):
    """One layer of each kind that the default config has, and at least two."""
    names = [name for name in DEPTHS if _is_size(fields.get(name))]
    depth = fields[names[0]] if names else len(fields.get("layer_types") or fields.get("layers_block_type") or ())
    if not depth:
        return {}
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == depth > 4}
    first_of_kind = {}
    for layer in range(depth):
        first_of_kind.setdefault(str([value[layer] for value in lists.values()]), layer)
    kept = list(first_of_kind.values())[:MOST_LAYERS]
    if len(kept) == 1:
        kept *= 2
    return dict.fromkeys(names, len(kept)) | {name: [value[layer] for layer in kept] for name, value in lists.items()}
