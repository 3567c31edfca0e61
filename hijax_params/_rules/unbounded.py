"""A smooth map from all real numbers onto a closed interval, for solvers and samplers that take no bounds.

It is the identity away from the ends, so that values keep their scale and their precision there. Near an end it bends
into a parabola, whose vertex is on that end, and beyond the vertex it repeats in mirror image. A fit that ends on a
bound is therefore an ordinary minimum, which a sigmoid would put at infinity.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.dtypes import at_least_32_bits

_BEND = 1.0  # the parabola covers the values within this distance of an end, or half of a narrower interval
_OFF_VERTEX = 2.0**-9  # as a share of that distance. The value is then a millionth of it inside


def into_bounds(x: jax.Array, lo: np.ndarray, hi: np.ndarray) -> jax.Array:
    """The value that `x` stands for. The ends broadcast against it, may be infinite, and have `lo < hi`."""
    y, (lo, hi, bend) = at_least_32_bits(x), _geometry(x, lo, hi)
    start, stop = lo - bend, hi + bend  # the two vertices
    vertex = _clip(y, start, stop)
    y = vertex - jax.lax.rem(y - vertex, jnp.broadcast_to(2 * (stop - start), y.shape))
    vertex = _clip(y, start, stop)
    y = vertex + (vertex - y)  # the first reflection may have passed the other vertex
    is_low, is_high = y < lo + bend, y > hi - bend
    distance = jnp.where(is_low, y - start, jnp.where(is_high, stop - y, 0))
    rise = distance * (distance / (4 * bend))
    return _clip(jnp.where(is_low, lo + rise, jnp.where(is_high, hi - rise, y)), lo, hi).astype(x.dtype)


def from_bounds(value: jax.Array, lo: np.ndarray, hi: np.ndarray) -> jax.Array:
    """The inverse of `into_bounds`. It keeps off the vertices, where the slope is zero and a solver would stay."""
    y, (lo, hi, bend) = at_least_32_bits(value), _geometry(value, lo, hi)
    is_low, is_high = y < lo + bend, y > hi - bend
    rise = jnp.where(is_low, y - lo, jnp.where(is_high, hi - y, bend))
    rounding = 2 * float(jnp.finfo(value.dtype).eps) * (jnp.abs(y) + bend)
    least = jnp.minimum(jnp.maximum(_OFF_VERTEX, rounding / bend), 2) ** 2 / 4
    distance = 2 * bend * jnp.sqrt(jnp.maximum(rise / bend, least))
    x = jnp.where(is_low, lo - bend + distance, jnp.where(is_high, hi + bend - distance, y))
    return x.astype(value.dtype)


def _geometry(x: jax.Array, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ends and the reach of the parabolas, with the rank of `x` and in the dtype to compute in."""
    dtype = x.dtype if x.dtype.itemsize >= 4 else np.float32
    lo, hi = (np.array(end, dtype, ndmin=x.ndim) for end in (lo, hi))
    return lo, hi, np.minimum(hi / 2 - lo / 2, _BEND)


def _clip(x: jax.Array, lo: np.ndarray, hi: np.ndarray) -> jax.Array:
    """Not `jnp.clip`, whose slope on an end is one half."""
    return jnp.where(x < lo, lo, jnp.where(x > hi, hi, x))
