"""A weight times a scalar or a vector. A product applies that factor to its operand or to its result instead.

The factor is a part in the sense of `moves`: it has size 1 along each axis where it does not vary.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import explicit_spec, with_spec
from .._jax.types import Shape
from .moves import Cast, Move
from .nodes import node
from .products import Labelled, Labels, Product, widest
from .structure import Structure, Value, dense, moved, moved_or_computed, multiplied, trained_layers


def has_wide_range(dtype: np.dtype) -> bool:
    """Whether a factor may be applied later. In float16, the product without it could overflow."""
    return bool(jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 and dtype != jnp.float16)


@node
class Scaled(Structure):
    base: Value
    factor: Value

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def is_free(self) -> bool:
        return isinstance(self.base, Structure) and self.base.is_free

    def dense(self) -> jax.Array:
        return _times(dense(self.base), dense(self.factor))

    def trained_layers(self) -> list[np.ndarray]:
        return trained_layers(self.shape[0], self.base, self.factor)

    def moved(self, move: Move) -> Scaled | None:
        for_factor = move.for_part(self.shape, self.factor.shape)
        if for_factor is None or (base := moved(self.base, move)) is None:
            return None
        if isinstance(move, Cast):  # the factor keeps its precision
            return Scaled(base, self.factor) if has_wide_range(move.dtype) else None
        return Scaled(base, moved_or_computed(self.factor, for_factor))

    def product(self, product: Product, other: jax.Array) -> jax.Array | None:
        factor = dense(self.factor)
        varying = tuple(axis for axis, size in enumerate(factor.shape) if size != 1)
        scale = Labelled(jnp.squeeze(factor), varying)
        if not varying:
            result = multiplied(self.base, product, other)
            return None if result is None else _times(result, scale.array)
        if product.is_ragged and product.group in varying:
            scale = product.for_each_row(scale, other)
        of_other, of_result = _labels(product)
        if set(scale.labels) <= set(of_result):
            result = multiplied(self.base, product, other)
            return None if result is None else _times(result, scale.spread(of_result))
        if set(scale.labels) <= set(of_other):
            return multiplied(self.base, product, _times(other, scale.spread(of_other)))
        return None


def _labels(product: Product) -> tuple[Labels, Labels]:
    """The labels of the other operand and of the result. A convolution labels only the result's features."""
    if product.has_labels:
        return product.labels[1:]
    if not (product.is_convolution and product.position == 1):
        return (), ()
    numbers = product.params["dimension_numbers"]
    return (), tuple(numbers.rhs_spec[0] if axis == numbers.out_spec[1] else -1 for axis in range(product.ranks[0]))


def _times(x: jax.Array, factor: jax.Array) -> jax.Array:
    """In the dtype and with the sharding of `x`."""
    dtype = widest(x.dtype, factor.dtype)
    return with_spec(jnp.multiply, explicit_spec(x), x.astype(dtype), factor.astype(dtype)).astype(x.dtype)
