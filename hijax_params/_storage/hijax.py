"""`storage="hijax"`: the leaf's own type carries the rules, so they follow it out of the Param.

The Param keeps the ordinary array, and gives it the hijax type for those who take the leaf out. So reading a Param
puts no hijax value into a closure, where JAX's solvers could not differentiate it.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import callers
from .._jax.tracing import Tracer, is_inside_derivative, is_live
from .._rules.hold import refuse_derivative
from .._rules.rules import Rules
from .._rules.slicing import line_up
from .base import Leaves, Storage
from .hitype import box, unbox

_HOOK_TWICE = (
    'a Param with storage="hijax" and a hook went through jax.tree.map in a custom derivative, or in a jitted '
    'function that was traced earlier, so its hook would run twice. Use hp.map, or storage="array".'
)


class HijaxStorage(Storage):
    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        return (rules.held(unbox(leaves[0])),)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return self.guard(leaves, rules)[0]

    def flatten(self, leaves: Leaves, rules: Rules) -> Leaves:
        (raw,), caller = leaves, callers.flattener()
        is_numbers = isinstance(raw, jax.Array | np.ndarray) and jnp.issubdtype(raw.dtype, jnp.inexact) and is_live(raw)
        # A mask that does not line up is not about this leaf, which may be a norm.
        if not is_numbers or caller.refuses_hijax or (rules.mask and line_up(rules.mask, raw) is None):
            return leaves
        if not (caller.is_map and rules.hook):
            return (box(raw, rules),)
        # A derivative around the map meets the hook when it reads the result, so the leaf must not run it too.
        if isinstance(raw, Tracer) and is_inside_derivative():
            return (box(raw, rules.replace(hook=None)),)
        # No derivative is around the map now, but JAX may keep this trace for a later one.
        return (box(refuse_derivative(raw, _HOOK_TWICE), rules),)
