"""A transformers cache that keeps each layer's first tokens on the GPU and the rest in host memory."""

from typing import Any

from .._engine.stores.host import HostLayer
from .._offload.link import Link
from .._runtime import checks as check
from ._cache import BatchCache

SPARE_TOKENS = 256  # that sliding-window layers can give back: enough for the longest draft


class OffloadedCache(BatchCache):
    """For `hf.generate`, or for a model whose `attn_implementation` is `hf.register()`. Attention over it is exact.

    Args:
        config: the model's configuration.
        budget: bytes of GPU memory for keys and values that stay there. Sliding-window layers stay besides.
        workspace: bytes of GPU memory for reading the rest, as the `budget` of `offloaded_attention`.
    """

    def __init__(self, config: Any, budget: int = 0, *, workspace: int = 2**29) -> None:
        self._budget = check.integer("budget", budget, minimum=0)
        self.link = Link(check.integer("workspace", workspace, minimum=1))
        super().__init__(config, lambda: HostLayer(self.link, 0, self.config.num_attention_heads), SPARE_TOKENS)
        self._offloaded = [layer for layer in self._store.layers if isinstance(layer, HostLayer)]
        for index, layer in enumerate(self._offloaded):
            # One share is spare, for the layer that is being moved to a larger tensor.
            layer.budget = self._budget // (len(self._offloaded) + 1)
            layer.following = self._offloaded[(index + 1) % len(self._offloaded)]

    @property
    def host_bytes(self) -> int:
        """Of the pages in host memory."""
        self._store.settle()
        return sum(layer.host_bytes for layer in self._offloaded)

    def _settings(self) -> dict[str, Any]:
        return {"budget": self._budget, "workspace": self.link.workspace}
