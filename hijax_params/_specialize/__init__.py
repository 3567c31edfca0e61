"""`specialize` and `jit`: the transforms under which time and memory follow what trains."""

from . import control_flow_rules, operators, primitive_rules  # noqa: F401  (they register themselves)
from .jit import jit
from .transform import specialize

__all__ = ["jit", "specialize"]
