"""`specialize`: a function is traced on plain arrays, and its program is run again on structures."""

from . import control, operations  # noqa: F401  (they register their rules)
from .transform import specialize

__all__ = ["specialize"]
