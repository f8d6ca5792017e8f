"""Says what each layer of a model keeps between steps, in the words that a refusal needs."""

import enum
from typing import Any


class Kind(enum.Enum):
    """The values complete the sentence "This model has ..."."""

    FULL = "full attention"
    WINDOW = "sliding-window attention"
    CHUNKED = "chunked attention"
    SHARED = "layers that share another layer's keys and values"
    RECURRENT = "recurrent or convolutional layers, whose state is not keys and values"
    HYBRID = "layers that attend and also keep a recurrent state, so that their state is not keys and values alone"
    STATELESS = "layers without attention"
    CROSS = "cross-attention layers"
    OTHER = "sparse or compressed attention, or another kind with a cache of its own"


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True)


def layer_configs(config: Any) -> list[Any]:
    """One for each layer if the layers differ in size, and otherwise one for all."""
    config = text_config(config)
    if getattr(config, "is_heterogeneous", False):
        return [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    return [config]


def most_query_heads(config: Any) -> int:
    """Of any layer. 0 for a model without attention."""
    return max(getattr(layer, "num_attention_heads", 0) for layer in layer_configs(config))


def layer_kinds(config: Any) -> list[Kind]:
    """One for each layer of the cache that transformers would make for this model."""
    from transformers import DynamicCache

    config = text_config(config)
    if not getattr(config, "num_hidden_layers", None):
        return [Kind.OTHER]
    layers = DynamicCache(config=config).layers
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    kinds = [_kind(layer, layer_type, config) for layer, layer_type in zip(layers, types, strict=False)]
    if getattr(config, "num_kv_shared_layers", 0):  # transformers 5.17 gives these no layer in the cache
        kinds += [Kind.SHARED] * (config.num_hidden_layers - len(kinds))
    for index in getattr(config, "cross_attention_layers", None) or ():
        if index < len(kinds):
            kinds[index] = Kind.CROSS
    if getattr(config, "add_cross_attention", False):
        kinds.append(Kind.CROSS)
    return kinds


def is_recurrent(config: Any) -> bool:
    """Whether no layer attends."""
    return set(layer_kinds(config)) == {Kind.RECURRENT}


def window_sizes(config: Any) -> list[int | None]:
    """None for a layer that keeps every token. Some models declare a window that their longest context cannot fill."""
    from transformers import DynamicCache

    config = text_config(config)
    longest = getattr(config, "max_position_embeddings", None) or float("inf")
    windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
    return [window if window is not None and window < longest else None for window in windows]


def require_kinds(config: Any, allowed: set[Kind], feature: str, advice: str) -> list[Kind]:
    """Returns `layer_kinds`, or refuses a model that has any other kind, or an encoder."""
    if config.is_encoder_decoder:
        raise NotImplementedError(
            f"{feature} serves decoder-only models, and {config.model_type} has an encoder. {advice}"
        )
    kinds = layer_kinds(config)
    for kind in kinds:
        if kind not in allowed:
            raise NotImplementedError(f"{feature} cannot serve {config.model_type}, which has {kind.value}. {advice}")
    return kinds


def require_single_runs(config: Any, feature: str, advice: str) -> None:
    """Refuses a model that loops over its layers, and adds layers to the cache that it is given for that."""
    if getattr(text_config(config), "n_recurrent_loops", 1) > 1:
        raise NotImplementedError(
            f"{feature} cannot serve {config.model_type}, which runs a layer more than once in each forward pass. "
            f"{advice}"
        )


def _kind(layer: Any, layer_type: str | None, config: Any) -> Kind:
    name = type(layer).__name__
    if layer_type in ("moe", "mlp"):
        return Kind.STATELESS
    if name == "DynamicLayer":
        return Kind.FULL
    if name == "DynamicSlidingWindowLayer":
        is_chunked = layer_type == "chunked_attention" or getattr(config, "sliding_window", None) is None
        return Kind.CHUNKED if is_chunked and getattr(config, "attention_chunk_size", None) else Kind.WINDOW
    if name == "DummyLayer":
        return Kind.SHARED
    if name == "LinearAttentionLayer":
        return Kind.RECURRENT
    if name.startswith("LinearAttentionAnd"):
        return Kind.HYBRID
    return Kind.OTHER
