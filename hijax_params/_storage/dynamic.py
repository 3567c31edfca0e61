"""`dynamic_mask=True`: the mask is a second leaf with the value's shape, so it is sliced and sharded with it.

The leaf is floating-point, because `jax.grad` refuses booleans. It is nonzero where an entry is *held*, so that
adding a gradient, whose own leaf is zero, leaves it as it was.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from .._jax import callers
from .._jax.sharding import sharded_like
from .._jax.tracing import CONCRETE_ARRAY, Tracer
from .._jax.types import Booleans
from .._rules.hold import hold, is_guarded
from .._rules.masks import MaskLike, as_booleans, broadcasts
from .._rules.rules import NOTHING, Rules
from . import marks
from .base import Leaves, StandIn, Storage

_MARKS = jnp.dtype(marks.DTYPE)


class DynamicMaskStorage(Storage):
    keys = ("value", "held")

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        raw = leaves[0]
        trainable = as_booleans(True if mask is None else mask, raw.shape)
        if isinstance(raw, jax.ShapeDtypeStruct):
            return (raw, raw.update(dtype=marks.DTYPE)), rules
        return (raw, sharded_like(jnp.where(trainable, jnp.zeros_like(raw, marks.DTYPE), marks.HELD), raw)), rules

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        raw, held = leaves
        if {type(raw), type(held)} == {CONCRETE_ARRAY} and held.dtype == _MARKS:
            return leaves  # as at each return of a jitted step
        held = marks.without_codes(held)
        if not jax.tree_util.all_leaves((raw, held)):
            return raw, _typed_like(held, raw)
        if rules.frozen:
            raw = hold(raw, NOTHING)
        elif isinstance(raw, Tracer) and marks.are_marks(held) and broadcasts(held.shape, raw.shape):
            raw = hold(raw, held)
        return raw, hold(held, NOTHING)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        if isinstance(leaves[0], Tracer) and not rules.frozen:
            _checked(leaves[1])
        return leaves[0] if is_guarded(leaves[0]) else self.guard(leaves, rules)[0]

    def mask(self, leaves: Leaves, rules: Rules) -> Booleans:
        held = leaves[1]
        return leaves[1].update(dtype=bool) if isinstance(held, jax.ShapeDtypeStruct) else _checked(held) == 0

    def trainable(self, leaves: Leaves, rules: Rules) -> Booleans:
        return NOTHING if rules.frozen else self.mask(leaves, rules)

    def flatten(self, leaves: Leaves, rules: Rules) -> tuple[Leaves, Rules | StandIn]:
        caller = callers.flattener()
        if caller.wants_numbers:
            return leaves[:1], marks.Hidden(rules, leaves[1])
        if not caller.is_map:
            return leaves, rules
        # Telling arithmetic from a move reads the whole mask, which each training step is spared.
        coded = marks.Coded(rules, leaves[1], is_arithmetic=caller.moves_no_entry)
        return (leaves[0], coded.codes), coded


def _typed_like(row: object, other: object) -> object:
    """In a Jacobian, each leaf is a tree. Lineax needs the marks' tree to have the dtypes of the value's."""
    (ours, structure), (theirs, their_structure) = jax.tree.flatten(row), jax.tree.flatten(other)
    if structure != their_structure or not all(isinstance(x, jax.Array) for x in (*ours, *theirs)):
        return row
    return structure.unflatten(x.astype(like.dtype) for x, like in zip(ours, theirs, strict=True))


def _checked(held: jax.Array) -> jax.Array:
    if not marks.are_marks(held):
        raise TypeError(
            f"the dynamic mask was lost when its leaf became {getattr(held, 'dtype', type(held).__name__)}. "
            "Use hp.map, which never touches a mask, or jax.tree.map with a floating-point result."
        )
    return held
