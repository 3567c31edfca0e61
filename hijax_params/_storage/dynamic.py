"""`dynamic_mask=True`: the mask is a second leaf with the value's shape, so it is sliced and sharded with it.

The leaf is floating-point, because `jax.grad` refuses booleans. It is nonzero where an entry is *held*, so that
adding a gradient or an update, whose own leaf is zero, leaves it as it was.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from .._jax.sharding import sharded_like
from .._jax.tracing import Tracer
from .._jax.types import Booleans
from .._rules.hold import hold, is_guarded
from .._rules.masks import MaskLike, as_booleans, broadcasts
from .._rules.rules import NOTHING, Rules
from .base import Leaves, Storage

# The smallest normal float16: it survives that cast, and adds next to nothing to a norm over all leaves.
_HELD = 2.0**-14


class DynamicMaskStorage(Storage):
    keys = ("value", "held")

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        raw = leaves[0]
        trainable = as_booleans(True if mask is None else mask, raw.shape)
        if isinstance(raw, jax.ShapeDtypeStruct):
            return (raw, raw.update(dtype=jnp.bfloat16)), rules
        return (raw, sharded_like(jnp.where(trainable, jnp.zeros_like(raw, jnp.bfloat16), _HELD), raw)), rules

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        raw, held = leaves
        if rules.frozen:
            raw = hold(raw, NOTHING)
        elif isinstance(raw, Tracer) and _are_marks(held) and broadcasts(held.shape, raw.shape):
            raw = hold(raw, held)
        return raw, hold(held, NOTHING)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        if isinstance(leaves[0], Tracer) and not rules.frozen:
            _checked(leaves[1])
        return leaves[0] if is_guarded(leaves[0]) else self.guard(leaves, rules)[0]

    def mask(self, leaves: Leaves, rules: Rules) -> Booleans:
        held = leaves[1]
        return held.update(dtype=bool) if isinstance(held, jax.ShapeDtypeStruct) else _checked(held) == 0  # type: ignore[return-value]

    def trainable(self, leaves: Leaves, rules: Rules) -> Booleans:
        return NOTHING if rules.frozen else self.mask(leaves, rules)


def _are_marks(held: object) -> bool:
    dtype = getattr(held, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact) and float(jnp.finfo(dtype).tiny) <= _HELD


def _checked(held: jax.Array) -> jax.Array:
    if not _are_marks(held):
        dtype = getattr(held, "dtype", None)
        raise TypeError(
            f"the dynamic mask was lost when its leaf became {dtype or type(held).__name__}. Map over whole Params "
            "instead: jax.tree.map(lambda p: p.replace(raw=f(p.raw)), tree, is_leaf=hp.is_param)."
        )
    return held
