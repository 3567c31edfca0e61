"""Names for the types that all layers pass around."""

from __future__ import annotations

from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")
Shape = tuple[int, ...]
Booleans = jax.Array | np.ndarray  # a NumPy array is known while JAX traces
Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct
