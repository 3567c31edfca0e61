"""`storage="ref"`: the value lives in a `jax.Ref`, and assignments happen in place.

So do the flag and the mask. JAX does not trace a closure again when an object that it captured changes, so anything
static would go stale. They share a second Ref with one byte for each entry.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import callers
from .._jax.tracing import Tracer, is_ref
from .._jax.types import Booleans
from .._rules.hold import hold
from .._rules.masks import MaskLike, StaticMask, as_booleans
from .._rules.rules import Rules
from . import ref_copies
from .base import Leaves, Storage

MASKED_OUT, FROZEN, HAS_MASK = np.uint8(1), np.uint8(2), np.uint8(4)


class RefStorage(Storage):
    keys = ("value", "flags")

    def refs(self, leaves: Leaves) -> Leaves:
        return leaves

    def pack(self, raw: jax.Array, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        if isinstance(raw, jax.ShapeDtypeStruct):
            raise TypeError('storage="ref" needs numbers, but the value is only a shape. Convert it once it has them.')
        # An empty value still has a flag.
        flags = jnp.zeros_like(raw, jnp.uint8) if raw.size else jnp.zeros((), jnp.uint8)
        leaves = (jax.new_ref(raw), jax.new_ref(flags))
        self.with_mask(leaves, rules, mask)
        self.with_frozen(leaves, rules, rules.frozen)
        return leaves, rules.replace(frozen=False)

    def with_raw(self, leaves: Leaves, rules: Rules, raw: jax.Array) -> Leaves:
        # An assignment is state, as running statistics are: no derivative flows through it.
        leaves[0][...] = jax.lax.stop_gradient(raw)
        return leaves

    def with_frozen(self, leaves: Leaves, rules: Rules, frozen: bool) -> tuple[Leaves, Rules]:
        flags = leaves[1]
        flags[...] = flags[...] | FROZEN if frozen else flags[...] & ~FROZEN
        return leaves, rules

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        value, flags = leaves
        bits: jax.Array | np.uint8 = np.uint8(0)
        if mask is not None:
            mask = as_booleans(mask, value.shape) if rules.dynamic_mask else StaticMask.of(mask, value.shape).pattern
            bits = jnp.where(mask if value.size else True, HAS_MASK, HAS_MASK | MASKED_OUT)
        flags[...] = flags[...] & FROZEN | jax.lax.broadcast_to_rank(bits, flags.ndim)
        return leaves, rules

    def copied(self, leaves: Leaves) -> Leaves:
        return ref_copies.copied(leaves)

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        return leaves

    def flatten(self, leaves: Leaves, rules: Rules) -> Leaves:
        # JAX rejects a Ref before any rule of ours could run, in words that do not mention Trainer.
        if callers.flattener().is_derivative:
            raise TypeError(
                'jax.grad cannot differentiate with respect to a Param with storage="ref". Train it with '
                'hp.Trainer(tx, params).step(loss), or differentiate hp.wrap(params, storage="array").'
            )
        return leaves

    def frozen(self, leaves: Leaves, rules: Rules) -> bool:
        return _any(leaves[1], FROZEN)

    def mask(self, leaves: Leaves, rules: Rules) -> Booleans | None:
        if not rules.dynamic_mask and _any(leaves[1], HAS_MASK) is False:
            return None
        return _none_of(leaves, MASKED_OUT)

    def trainable(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return _none_of(leaves, MASKED_OUT | FROZEN)

    def unpack(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return _contents(leaves[0])

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        raw = _contents(leaves[0])
        return hold(raw, self.trainable(leaves, rules)) if isinstance(raw, Tracer) else raw


def is_frozen(flags: jax.Array | None) -> bool:
    """What a concrete Ref of flags says now, also while a function is traced."""
    with jax.core.eval_context():
        return flags is not None and _any(flags, FROZEN)


def _contents(leaf: jax.Array) -> jax.Array:
    # `jax.tree.map` may have put something else in the place of the Ref.
    return leaf[...] if is_ref(leaf) else leaf


def _any(flags: jax.Array, bit: np.uint8) -> bool:
    """A Python bool, unless a function is being traced."""
    found = jnp.any(_contents(flags) & bit)
    return found if isinstance(found, Tracer) else bool(found)  # type: ignore[return-value]


def _none_of(leaves: Leaves, bits: np.uint8) -> jax.Array:
    return jnp.broadcast_to(_contents(leaves[1]) & bits == 0, leaves[0].shape)
