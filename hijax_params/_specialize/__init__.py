"""`specialize` and `jit`: the transforms under which time and memory follow what trains."""

from . import control, operations, operators  # noqa: F401  (they register their rules)
from .jit import jit
from .transform import specialize

__all__ = ["jit", "specialize"]
