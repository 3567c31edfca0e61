"""`storage="hijax"`: the leaf's own type carries the rules, so they follow it out of the Param."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import callers
from .._jax.tracing import Tracer, is_inside_derivative
from .._rules.hold import hold, refuse_derivative
from .._rules.rules import Rules
from .._rules.slicing import line_up
from .base import Leaves, StandIn, Storage
from .hitype import box, type_of, unbox


class HijaxStorage(Storage):
    dispatches_as_stored = False

    """The Param keeps the ordinary array, and gives it the hijax type for those who take the leaf out.

    So reading a Param puts no hijax value into a closure, where JAX's solvers could not differentiate it.
    """

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        raw = unbox(leaves[0])
        return (hold(raw, rules.trainable(raw, strict=False)) if isinstance(raw, Tracer) else raw,)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return self.guard(leaves, rules)[0]

    def flatten(self, leaves: Leaves, rules: Rules) -> tuple[Leaves, Rules | StandIn]:
        (raw,), caller = leaves, callers.flattener()
        is_numbers = isinstance(raw, jax.Array | np.ndarray) and jnp.issubdtype(raw.dtype, jnp.inexact)
        # A mask that does not line up is not about this leaf, which may be a norm.
        wants_arrays = caller.is_jax or caller.is_equinox or caller.wants_numbers
        if not is_numbers or wants_arrays or (rules.mask and line_up(rules.mask, raw) is None):
            return leaves, rules
        if not (caller.is_map and rules.hook and isinstance(raw, Tracer)):
            return (box(raw, rules),), rules
        # A derivative around the map meets the hook when it reads the result, so the leaf must not run it too.
        if is_inside_derivative():
            return (box(raw, rules.replace(hook=None)),), rules
        return (box(raw, rules),), _Hooked(rules)


class _Hooked(StandIn):
    """For a map whose leaf has the hook. No derivative is around it now, but JAX may keep the trace for one."""

    def restore(self, leaves: Leaves) -> Leaves:
        message = (
            'a Param with storage="hijax" and a hook went through jax.tree.map in a custom derivative, or in a jitted '
            'function that was traced earlier, so its hook would run twice. Use hp.map, or storage="array".'
        )
        return leaves if type_of(leaves[0]) else (refuse_derivative(leaves[0], message),)
