"""Finding the lowest scores without sorting.

A *rank* is an integer that orders as its score does. The threshold is found by bisection, and each round only counts
the ranks below a guess. So the cost is linear, and a sharded array stays where it is: devices exchange one integer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def ranks_of(scores: jax.Array, gone: ArrayLike, protected: ArrayLike) -> jax.Array:
    """Ranks for 32- or 64-bit scores. The least integer is for entries that are gone, the greatest for protected."""
    ranks = jax.lax.bitcast_convert_type(scores, f"int{8 * scores.dtype.itemsize}")
    limits = jnp.iinfo(ranks.dtype)
    if jnp.issubdtype(scores.dtype, jnp.floating):  # sign and magnitude, where the two zeros must tie
        ranks = jnp.where(ranks < 0, -(ranks & limits.max), ranks)
    elif jnp.issubdtype(scores.dtype, jnp.unsignedinteger):
        ranks = ranks ^ limits.min
    ranks = jnp.clip(ranks, limits.min + 1, limits.max - 1)
    return jnp.where(gone, limits.min, protecting(ranks, protected))


def protecting(ranks: jax.Array, protected: ArrayLike) -> jax.Array:
    """`ranks`, with more entries protected. Those that are gone stay gone."""
    limits = jnp.iinfo(ranks.dtype)
    return jnp.where(protected & (ranks != limits.min), limits.max, ranks)


def check_countable(arrays: Sequence[Any]) -> None:
    size = sum(array.size for array in arrays)
    if size > jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(
            f"{size:,} entries are too many to rank together with 32-bit integers. "
            'Use scope="layer", or set jax.config.update("jax_enable_x64", True).'
        )


def count(flags: Iterable[jax.Array]) -> Any:
    return sum(map(_count, flags))


def _count(flags: jax.Array) -> jax.Array:
    # For a plain sum, XLA on CPU first writes the flags out as integers. A sum of pairs is fused with the comparison.
    ones, zero = flags.astype(int), jnp.zeros((), int)
    return jax.lax.reduce((ones, ones), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(flags.ndim))[0]


def lowest(ranks: Sequence[jax.Array], wanted: jax.Array) -> list[jax.Array]:
    """Flags for the `wanted` lowest of all `ranks`: always those that are gone, and never the protected.

    Of equal ranks the earlier are taken, by array and then in row-major order.
    """
    limits = jnp.iinfo(ranks[0].dtype)
    least, greatest = (jnp.asarray(limit, limits.dtype) for limit in (limits.min, limits.max))
    *starts, size = itertools.accumulate((array.size for array in ranks), initial=0)
    gone = count(array == least for array in ranks)
    wanted = jnp.clip(wanted.astype(gone.dtype), gone, count(array != greatest for array in ranks))

    def up_to(rank: jax.Array) -> jax.Array:
        return count(array <= rank for array in ranks)

    # Most steps of a gradual run drop nothing new. The range is then empty, and so is the search.
    idle = wanted == gone
    threshold = _bisect(up_to, wanted, jnp.where(idle, least, least + 1), jnp.where(idle, least, greatest - 1))

    def taken(last: jax.Array) -> list[jax.Array]:
        return [
            (array < threshold) | ((array == threshold) & (_positions(array) <= last - start))
            for array, start in zip(ranks, starts, strict=True)
        ]

    first = jnp.where(up_to(threshold) == wanted, size, jnp.zeros_like(wanted))
    return taken(_bisect(lambda last: count(taken(last)), wanted, first, jnp.maximum(first, size)))


def _bisect(counted: Callable[[jax.Array], jax.Array], wanted: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """A number in [low, high] at which the rising `counted` is `wanted`, or else the first at which it is more."""

    def halved(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)  # the sum could overflow
        found = counted(middle)
        too_few = found < wanted
        return jnp.where(found > wanted, low, middle + too_few.astype(middle.dtype)), jnp.where(too_few, high, middle)

    return jax.lax.while_loop(lambda bounds: bounds[0] < bounds[1], halved, (low, high))[0]


def _positions(array: jax.Array) -> jax.Array:
    """The row-major index of each entry. Flattening the array instead would gather it."""
    positions = jnp.zeros_like(array, int)
    for axis, size in enumerate(array.shape):
        along = jnp.arange(size) * math.prod(array.shape[axis + 1 :])
        positions += jnp.expand_dims(along, [other for other in range(array.ndim) if other != axis])
    return positions
