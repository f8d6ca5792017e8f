"""Of flash-attn's layers, the rotary embedding."""

from ..._aliases import serve_under_any_name
from . import rotary

__all__ = ["rotary"]

serve_under_any_name(__name__)
