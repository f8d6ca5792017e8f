"""FlashInfer's kernels in cuTile, of which we have none."""

from ..._aliases import serve_under_any_name
from . import cutile_common

__all__ = ["cutile_common"]

serve_under_any_name(__name__)
