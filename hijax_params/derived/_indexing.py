"""Which indices the built-in derived parameters serve without their whole value."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np


def is_lookup(index: object) -> bool:
    """Whether `index` picks along the first axis alone."""
    if isinstance(index, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(index.dtype, jnp.integer)
    return type(index) in (int, slice)
