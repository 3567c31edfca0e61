"""Shortening an update so that adding it, in any way, crosses no bound.

If the value is much larger than its bound, no rounded sum may land exactly on that bound. The update then stops just
inside, and the next one reaches it.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._rules.rules import Rules
from .._storage import Leaves, storage_for

Ends = tuple[jax.Array, jax.Array]


def ends_of(leaves: Leaves, rules: Rules) -> Ends | None:
    """The bounds, in the dtype and rank of the leaf that trains."""
    if rules.bounds is None:
        return None
    storage = storage_for(rules)
    like = storage.like(leaves)
    lo, hi = map(jnp.asarray, rules.bounds.ends(like))  # each use of a NumPy array would be a constant of its own
    if storage.packs_trainable and lo.ndim:
        lo, hi = (storage.to_trained(jnp.broadcast_to(end, like.shape), rules) for end in (lo, hi))
    rank = np.ndim(leaves[0])
    return jax.lax.broadcast_to_rank(lo, rank), jax.lax.broadcast_to_rank(hi, rank)


def _reach(value: jax.Array, end: jax.Array, outwards: int) -> jax.Array:
    """The update that takes `value` as near to `end` as a rounded sum gets without passing it."""
    wide = value.dtype if value.dtype.itemsize >= 4 else jnp.float32
    start, end = jax.lax.stop_gradient(value).astype(wide), end.astype(wide)
    update = end - start
    if wide != value.dtype:  # XLA may skip the rounding of a cast, but not this
        update = jax.lax.reduce_precision(update, 8, jnp.finfo(value.dtype).nmant)
    passes = start + update < end if outwards < 0 else start + update > end
    update = update.astype(value.dtype)
    return jnp.where(passes, jnp.nextafter(update, jnp.asarray(-outwards * np.inf, value.dtype)), update)


def projected(value: jax.Array, update: jax.Array, ends: Ends) -> jax.Array:
    """`update`, shortened where it would take `value` out of its bounds."""
    dtype = value.dtype if update.dtype == value.dtype else max(value.dtype, update.dtype, np.dtype("f4"), key=_size)
    update, slope = update.astype(dtype), jax.lax.stop_gradient(value) - value
    down, up = ((_reach(value, end, side) + slope).astype(dtype) for end, side in zip(ends, (-1, 1), strict=True))
    return jnp.where(update < down, down, jnp.where(update > up, up, update))


def _size(dtype: np.dtype) -> int:
    return dtype.itemsize
