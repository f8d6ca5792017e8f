"""A transformers cache that keeps each layer's first tokens on the GPU and the rest in host memory."""

from typing import Any

from .._engine.stores.host import HostLayer, Ring
from .._kv import formats
from .._models.layer_kinds import most_query_heads
from .._offload.link import Link
from .._runtime import checks as check
from ._cache import BatchCache, check_config

SPARE_TOKENS = 256  # that sliding-window layers can give back: enough for the longest draft


class OffloadedCache(BatchCache):
    """For `hf.generate`, or for a model whose `attn_implementation` is `hf.register()`. It drops no token.

    Args:
        config: the model's configuration.
        budget: bytes of GPU memory for keys and values that stay there. Sliding-window layers stay besides.
        workspace: bytes of GPU memory for reading the rest, as the `budget` of `offloaded_attention`.
        kv_format: how keys and values are stored: None for the model's dtype, "fp8" or "int4".
    """

    def __init__(self, config: Any, budget: int = 0, *, workspace: int = 2**29, kv_format: str | None = None) -> None:
        self.link = Link(check.integer("workspace", workspace, minimum=1))
        heads = most_query_heads(check_config(config))
        self._ring = Ring(self.link, formats.named(kv_format), check.integer("budget", budget, minimum=0), heads)
        super().__init__(config, lambda: HostLayer(self._ring), SPARE_TOKENS, self._ring.format)

    @property
    def host_bytes(self) -> int:
        """Of the host's memory that it has pinned."""
        self._store.settle()
        return sum(layer.host_bytes for layer in self._store.layers if isinstance(layer, HostLayer))

    def _settings(self) -> dict[str, Any]:
        return {"budget": self._ring.budget, "workspace": self.link.workspace}
