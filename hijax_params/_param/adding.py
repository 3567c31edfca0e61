"""Adding an update to a Param exactly.

`p + update` alone cannot do that. A CPU flushes a subnormal `p` to zero whatever is added, and from a large `p` no sum
lands on a small bound. So `optax.apply_updates` gets leaves that do their own addition. Any other way of adding gets
ordinary arrays, and with `projected` updates it still crosses no bound.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Booleans
from .._rules.rules import NOTHING, Rules
from .._storage import Leaves, storage_for

Ends = tuple[jax.Array | np.ndarray, jax.Array | np.ndarray]


def ends_of(leaves: Leaves, rules: Rules) -> Ends | None:
    """The bounds, in the dtype and rank of the leaf that trains."""
    if rules.bounds is None:
        return None
    storage = storage_for(rules)
    like = storage.like(leaves)
    lo, hi = rules.bounds.ends(like)
    if storage.packs_trainable and lo.ndim:
        lo, hi = (storage.to_trained(jnp.broadcast_to(end, like.shape), rules) for end in (lo, hi))  # type: ignore[assignment]
    leading = (1,) * (np.ndim(leaves[0]) - lo.ndim)
    return lo.reshape(leading + lo.shape), hi.reshape(leading + hi.shape)


def _reach(value: jax.Array, end: jax.Array | np.ndarray, outwards: int) -> jax.Array:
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


@dataclasses.dataclass(eq=False)
class _Addend:
    array: jax.Array
    trainable: Booleans | None
    ends: Ends | None = None

    __array_ufunc__ = None  # NumPy then leaves `array + self` to `__radd__`

    def __add__(self, update: _Addend | jax.Array) -> jax.Array:
        # Being on the left makes this the value, whose dtype optax asks for next. An update must not convert to an
        # array, or JAX would add it by itself.
        self.__jax_array__ = functools.partial(jnp.asarray, self.array)
        return self.array + update

    def __radd__(self, value: jax.Array) -> jax.Array:
        value, update = jnp.asarray(value), jnp.asarray(self.array)
        result = (value + update).astype(value.dtype)
        if self.ends is not None:  # only a projected update is just this long. Any other is added as it is
            lo, hi = (end.astype(value.dtype) for end in self.ends)
            down, up = (_reach(value, end, side).astype(update.dtype) for end, side in ((lo, -1), (hi, 1)))
            result = jnp.where(update == 0, result, jnp.where(update == down, lo, jnp.where(update == up, hi, result)))
        return result if self.trainable is None else jnp.where(self.trainable, result, value)


def addends(flat: Leaves, leaves: Leaves, rules: Rules, trainable: Booleans | None) -> Leaves:
    """What `apply_updates` gets in the place of `flat`. `trainable` is for the leaf that trains."""
    if leaves[0] is None:
        return flat
    first = _Addend(leaves[0], trainable, ends_of(leaves, rules))
    has_held_leaf = storage_for(rules).packs_trainable and trainable is not None
    return (first, _Addend(leaves[1], NOTHING)) if has_held_leaf else (first, *flat[1:])
