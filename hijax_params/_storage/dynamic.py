"""`dynamic_mask=True`: the mask is a second leaf with the value's shape, so it is sliced and sharded with it.

The leaf is floating-point, because `jax.grad` refuses booleans. It is nonzero where an entry is *held*, so that
adding a gradient or an update, whose own leaf is zero, leaves it as it was.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .. import _compat
from .._hold import hold, hold_marked, tied
from .._masks import as_booleans, broadcasts
from .._rules import NOTHING, Rules
from .._sharding import sharded_like
from .array import ArrayStorage, Leaves

# The smallest normal float16: it survives that cast, and adds next to nothing to a norm over all leaves.
_HELD = 2.0**-14


class DynamicMaskStorage(ArrayStorage):
    keys = ("value", "held")

    def with_mask(self, leaves: Leaves, rules: Rules, mask: Any) -> tuple[Leaves, Rules]:
        raw = leaves[0]
        trainable = as_booleans(True if mask is None else mask, raw.shape)
        if isinstance(raw, jax.ShapeDtypeStruct):
            return (raw, raw.update(dtype=jnp.bfloat16)), rules
        held = jnp.where(trainable, jnp.zeros_like(raw, jnp.bfloat16), _HELD)
        return (tied(raw, trainable), sharded_like(held, raw)), rules

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        return self.raw(leaves, rules), hold(leaves[1], NOTHING)

    def unflatten(self, leaves: Leaves, rules: Rules) -> Leaves:
        # Not for what is computed from guarded leaves: a map that takes each leaf's norm, as `optax.tree.norm` does,
        # leaves a mark that would hold the whole norm.
        first = leaves[0]
        if not (isinstance(first, _compat.Tracer) and _compat.is_live(first)):
            return leaves
        caller = _compat.tree_caller()
        begins = caller != "tree_map" if _compat.is_forward_mode(first) else _compat.is_gradient_input(first)
        return self.guard(leaves, rules) if begins or caller == "user" else leaves

    def raw(self, leaves: Leaves, rules: Rules) -> Any:
        raw, held = leaves
        if rules.frozen or not isinstance(raw, _compat.Tracer):
            return hold(raw, NOTHING)
        return hold_marked(raw, _checked(held)) if broadcasts(jnp.shape(held), raw.shape) else raw

    def mask(self, leaves: Leaves, rules: Rules) -> Any:
        held = leaves[1]
        return held.update(dtype=bool) if isinstance(held, jax.ShapeDtypeStruct) else _checked(held) == 0

    def trainable(self, leaves: Leaves, rules: Rules, *, strict: bool = True) -> Any | None:
        return NOTHING if rules.frozen else self.mask(leaves, rules)


def _checked(held: Any) -> Any:
    dtype = getattr(held, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact) or float(jnp.finfo(dtype).tiny) > _HELD:
        raise TypeError(
            f"the dynamic mask was lost when its leaf became {dtype or type(held).__name__}. Map over whole Params "
            "instead: jax.tree.map(lambda p: p.replace(raw=f(p.raw)), tree, is_leaf=hp.is_param)."
        )
    return held
