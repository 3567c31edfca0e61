"""`storage="hijax"`: the leaf's own type carries the rules, so they follow it out of the Param."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import callers
from .._jax.tracing import Tracer
from .._rules.hold import hold
from .._rules.rules import Rules
from .._rules.slicing import line_up
from .base import Leaves, Storage
from .hitype import box, unbox


class HijaxStorage(Storage):
    """The Param keeps the ordinary array, and gives it the hijax type for those who take the leaf out.

    So reading a Param puts no hijax value into a closure, where JAX's solvers could not differentiate it.
    """

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        raw = unbox(leaves[0])
        return (hold(raw, rules.trainable(raw, strict=False)) if isinstance(raw, Tracer) else raw,)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return self.guard(leaves, rules)[0]

    def flatten(self, leaves: Leaves, rules: Rules) -> tuple[Leaves, Rules]:
        (raw,) = leaves
        is_numbers = isinstance(raw, jax.Array | np.ndarray) and jnp.issubdtype(raw.dtype, jnp.inexact)
        # A mask that does not line up is not about this leaf, which may be a norm.
        if not is_numbers or callers.flattener().is_jax or (rules.mask and line_up(rules.mask, raw) is None):
            return leaves, rules
        return (box(raw, rules),), rules
