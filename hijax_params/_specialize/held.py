"""An array with a static mask that holds whole layers. Whatever is selected from those alone is Frozen.

The array obeys its mask already, so forgetting the mask is always right.
"""

from __future__ import annotations

import jax
import numpy as np

from .._jax.types import Shape
from .._rules.masks import StaticMask
from .frozen import Frozen
from .moves import Move, StopGradient
from .nodes import node, static
from .structure import Structure, Value


@node
class Held(Structure):
    array: jax.Array
    mask: StaticMask = static()

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def dense(self) -> jax.Array:
        return self.array

    def moved(self, move: Move) -> Value | None:
        for_mask = move.for_part(self.shape, self.mask.pattern.shape)
        if for_mask is None or (pattern := for_mask.on_mask(self.mask.pattern)) is None:
            return None
        if isinstance(move, StopGradient) or not pattern.any():
            return Frozen.of(self.array).moved(move)
        return held(move.on(self.array), pattern)

    def trained_layers(self) -> list[np.ndarray]:
        return [np.broadcast_to(_slices(self.mask.pattern, 0), self.shape[:1])]


def _slices(pattern: np.ndarray, axis: int) -> np.ndarray:
    """For each index along `axis`, whether anything trains there."""
    return pattern.any(tuple(other for other in range(pattern.ndim) if other != axis))


def held(array: jax.Array, pattern: np.ndarray) -> Value:
    """`array`, which has no derivative where `pattern` is False."""
    if not pattern.any():
        return Frozen.of(array)
    has_layers = not all(_slices(pattern, axis).all() for axis in range(pattern.ndim))
    return Held(array, StaticMask.of(pattern, array.shape)) if has_layers else array
