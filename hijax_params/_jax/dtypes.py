"""Questions of dtype. Half precision is for storing numbers: norms and inverses are computed in 32 bits or more."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np


def at_least_32_bits(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def is_integers(x: object) -> bool:
    """Whether `x` is a Python int or an array of integers, as an index that looks rows up is."""
    return (
        jnp.issubdtype(x.dtype, jnp.integer) if isinstance(x, jax.Array | np.ndarray | np.generic) else type(x) is int
    )
