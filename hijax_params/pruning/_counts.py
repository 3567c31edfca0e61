"""From a sparsity to a number of entries, exactly, and the same inside and outside jit.

A traced sparsity is a float32, whose 24 bits cannot count a large leaf, and which is not the decimal that the user
wrote. So every sparsity is read as a whole number of *parts* in ten million, which float32 preserves, and the rest is
integer arithmetic.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.tracing import Tracer
from .._trees.sites import Site
from ._checks import require

WHOLE = 10**7


def checked_fraction(fraction: Any, name: str, site: Site | None = None) -> jax.Array:
    """`fraction` as a float32 scalar, or an error. A traced one is checked when it runs."""
    number: jax.Array = fraction if isinstance(fraction, Tracer) else np.asarray(fraction)  # type: ignore[assignment]
    if number.ndim or not any(jnp.issubdtype(number.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"the {name} must be one number from 0 to 1, but it is {fraction!r}.")
    message = f"the {name} is {{}}, which is outside [0, 1]. Pass a fraction, such as 0.9 for 90%."
    number = jax.lax.stop_gradient(number) if isinstance(number, Tracer) else number
    return require((number >= 0) & (number <= 1), number, message, site).astype(np.float32)


def parts(fraction: ArrayLike) -> jax.Array:
    # WHOLE is 128 * 78125. Scaling by 128 is exact, and leaves a product that is small enough to round rightly.
    whole, rest = jnp.divmod(jnp.float32(fraction) * 128, 1)
    return whole.astype(jnp.int32) * 78125 + jnp.round(rest * 78125).astype(jnp.int32)


def share(fraction: ArrayLike, total: ArrayLike) -> jax.Array:
    """`round(fraction * total)`, with halves going to the even number as in Python."""
    numerator, (high, low) = parts(fraction), jnp.divmod(total, WHOLE)
    low = low.astype(jnp.int32)
    estimate = (numerator.astype(jnp.float32) * low.astype(jnp.float32) / WHOLE).astype(jnp.int32)
    # Both products overflow, but their difference is small, so it comes out right.
    correction, remainder = jnp.divmod(numerator * low - estimate * WHOLE, WHOLE)
    with jax.numpy_dtype_promotion("standard"):  # `total` may have 64 bits
        floor = high * numerator + estimate + correction
        return floor + (2 * remainder + floor % 2 > WHOLE)
