"""Half precision is for storing numbers: norms, scores and inverses are computed in at least 32 bits."""

from __future__ import annotations

import jax
import jax.numpy as jnp


def at_least_32_bits(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
