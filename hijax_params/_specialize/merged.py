"""An adapted weight that a fallback has merged, in 32 bits or more.

It makes nothing cheaper. It is followed only so that a later cast to 16 bits, which would round away much of the
adapter's change, is reported as a fallback too.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from .._jax.primitives import ragged_dot_p
from .._jax.types import Shape
from .moves import Cast, Move
from .nodes import node
from .structure import Structure

_RESIZING = {primitives.concatenate_p, primitives.pad_p, primitives.slice_p, primitives.dynamic_slice_p}
_USES = {primitives.dot_general_p, primitives.conv_general_dilated_p, primitives.gather_p, ragged_dot_p}


@node
class Merged(Structure):
    array: jax.Array

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def is_free(self) -> bool:
        return True

    @property
    def is_adapter(self) -> bool:
        return True

    def dense(self) -> jax.Array:
        return self.array

    def moved(self, move: Move) -> Merged | None:
        return None if isinstance(move, Cast) and move.dtype.itemsize < 4 else Merged(move.on(self.array))


def is_still_a_weight(equation: JaxprEqn, weight: Structure, results: list[jax.Array]) -> bool:
    """Whether the equation has rearranged `weight` or changed it entry by entry, and has not used it on data."""
    if len(results) != 1 or equation.primitive in _USES or not isinstance(result := results[0], jax.Array):
        return False
    is_wide = jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize >= 4
    return is_wide and (equation.primitive in _RESIZING or result.size == math.prod(weight.shape))
