"""The leaf of a dynamic mask: one of two exact codes for each entry, *free* or *held*.

The leaf is floating-point, because `jax.grad` refuses booleans, so a mapped function computes with it like any other.
Moving entries, casting them and adding zero keep the codes. Whatever else comes back is no code, and the mask is lost.

- The codes are 2^30 apart, so no ordinary factor turns one into the other.
- Their squares are zero in float32, so they are in no norm or inner product over all leaves.
- The free one is the larger, so a sum or a maximum that includes a free entry is never held.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.tracing import Tracer, primal_of
from .._jax.types import Booleans

FREE, HELD = 219 * 2.0**-77, 171 * 2.0**-107


class LostMaskError(ValueError):
    """The leaf of a dynamic mask holds something other than its codes."""


def dtype_for(value: DTypeLike) -> np.dtype:
    """The value's own dtype if it can hold the codes, because solvers expect all leaves to have one dtype."""
    return jnp.dtype(value if jnp.dtype(value).itemsize >= 4 else jnp.bfloat16)


def encode(trainable: Booleans, like: jax.Array) -> jax.Array:
    """The codes for a value, in its shape and on its devices."""
    dtype = dtype_for(like.dtype)
    with jax.numpy_rank_promotion("allow"):
        return jnp.where(trainable, jnp.full_like(like, FREE, dtype), np.asarray(HELD, dtype))


def for_dtype(codes: Any, value: DTypeLike) -> jax.Array:
    """The same codes, for a value that was cast."""
    dtype = dtype_for(value)
    if codes.dtype == dtype:
        return codes
    return codes.update(dtype=dtype) if isinstance(codes, jax.ShapeDtypeStruct) else codes.real.astype(dtype)


def trainable(codes: jax.Array) -> jax.Array:
    """False where the code is that of a held entry. This does not check the others."""
    return _widened(codes) != HELD


def checked(value: jax.Array, codes: jax.Array, *, may_be_gradient: bool = False) -> jax.Array:
    """`value`, if its mask is not lost. Otherwise raise, or, if `codes` are traced, give NaN at those entries.

    The leaf of a gradient or of an update is zero: it has no mask, which `may_be_gradient` accepts.
    """
    codes = primal_of(codes)
    if isinstance(codes, Tracer):
        is_known = _is_known(jax.lax.stop_gradient(codes), may_be_gradient)
        return value * jnp.where(is_known, 1, jnp.nan).astype(value.dtype)
    with jax.ensure_compile_time_eval():
        if jnp.all(_is_known(jnp.asarray(codes), may_be_gradient)):
            return value
    raise LostMaskError(
        "the dynamic mask of this Param is lost. It is a leaf, and survives only moves, casts to bfloat16 or wider, "
        "and adding a gradient or an update. For other arithmetic use hp.map in the place of jax.tree.map, and "
        "hp.optimizer around an optimizer. To cast, use dtype= of hp.freeze or hp.unfreeze. A gradient has no mask, "
        "so in the place of jax.jacfwd of jax.jacfwd use jax.hessian."
    )


def is_absent(codes: jax.Array) -> bool:
    """Whether the leaf is known to be that of a gradient, of an update or of a moment of them."""
    return isinstance(codes, jax.Array | np.ndarray) and not isinstance(codes, Tracer) and not codes.any()


def _is_known(codes: jax.Array, may_be_gradient: bool) -> jax.Array:
    wide = _widened(codes)
    is_code = (wide == FREE) | (wide == HELD)
    # In a dtype that is too narrow for the codes, a zero may have been one.
    return is_code | (wide == 0) if may_be_gradient and codes.dtype == dtype_for(codes.dtype) else is_code


def _widened(codes: jax.Array) -> jax.Array:
    """In a narrow dtype, the code that it is compared with would round to zero."""
    return codes if jnp.issubdtype(codes.dtype, jnp.inexact) and codes.dtype.itemsize >= 4 else codes.astype(np.float32)
