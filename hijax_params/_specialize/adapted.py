"""A weight plus a low-rank change. A product multiplies its operand by one factor and then by the other.

Both factors are parts in the sense of `moves`, with the rank as one more axis: the change is `(a * b).sum(-1)`. So
nothing here depends on which axes are inputs, outputs or layers. On a pruned weight the change has a mask. It then has
no low rank, and is built for one layer or for a few rows at a time.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import Spec, explicit_spec, with_spec
from .._jax.types import Shape
from ..derived._lora import Lora, WeightAxes
from .moves import Cast, Move, Reshape, Transpose
from .nodes import node, static
from .products import Labelled, Product, widest
from .structure import Structure, Value, dense, moved, moved_or_computed, multiplied, trained_layers

_RANK = -1  # the label of the factors' last axis


@node
class Adapted(Structure):
    base: Value
    a: Value
    b: Value
    scale: float = static()
    mask: Value | None = None

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def is_adapter(self) -> bool:
        return True

    def _change(self) -> _Change:
        mask = None if self.mask is None else dense(self.mask)
        return _Change(dense(self.a), dense(self.b), mask, self.shape, self.scale)

    def dense(self) -> jax.Array:
        return self._change().merged(dense(self.base))

    def moved(self, move: Move) -> Adapted | None:
        for_a, for_b = (move.for_part(self.shape, factor.shape) for factor in (self.a, self.b))
        if for_a is None or for_b is None or (base := moved(self.base, move)) is None:
            return None
        if isinstance(move, Cast):  # the factors keep their precision
            return dataclasses.replace(self, base=base)
        mask = None if self.mask is None else moved_or_computed(self.mask, move)
        return Adapted(base, moved_or_computed(self.a, for_a), moved_or_computed(self.b, for_b), self.scale, mask)

    def trained_layers(self) -> list[np.ndarray]:
        return trained_layers(self.shape[0], self.base, self.a, self.b)

    def product(self, product: Product, other: jax.Array) -> jax.Array | None:
        if self.mask is not None:
            return self._masked_product(product, other)
        change = self._change()
        base = multiplied(self.base, product, other) if product.has_labels or change.convolves(product) else None
        return None if base is None else change.added_to(base, product, other)

    def _masked_product(self, product: Product, other: jax.Array) -> jax.Array | None:
        """None in 32 bits, where merging costs least. In 16 bits that would round the change, which stays apart."""
        weight = jax.eval_shape(dense, self.base)
        if weight.dtype.itemsize >= 4 or (base := multiplied(self.base, product, other)) is None:
            return None
        return _sum(base, product(self._change().dense(explicit_spec(weight)).astype(weight.dtype), other))


@node
class _Change:
    """The factors as arrays. Its two operations are jitted, so that layers of one shape are traced once."""

    a: jax.Array
    b: jax.Array
    mask: jax.Array | None
    shape: Shape = static()
    scale: float = static()

    def dense(self, spec: Spec) -> jax.Array:
        def change(a: jax.Array, b: jax.Array) -> jax.Array:
            axes, dtype = tuple(range(len(self.shape))), widest(a.dtype, b.dtype)
            return self.scale * self._labelled(a).times(self._labelled(b), axes, "highest", dtype).ordered(axes)

        result = with_spec(change, spec, self.a, self.b)
        return result if self.mask is None else jnp.where(self.mask != 0, result, 0)

    @jax.jit
    def merged(self, base: jax.Array) -> jax.Array:
        return _sum(base, self.dense(explicit_spec(base)))

    @jax.jit
    def added_to(self, base: jax.Array, product: Product, other: jax.Array) -> jax.Array:
        change = functools.partial(self._dot if product.has_labels else self._convolution, product)
        return _sum(base, with_spec(change, product.spec, other, self.a, self.b))

    def _axes(self, factor: jax.Array) -> tuple[int, ...]:
        """The axes of the weight along which `factor` has the full size."""
        return tuple(axis for axis, size in enumerate(self.shape) if factor.shape[axis] == size)

    def _labelled(self, factor: jax.Array) -> Labelled:
        axes = self._axes(factor)
        return Labelled(jax.lax.squeeze(factor, [i for i in range(len(self.shape)) if i not in axes]), (*axes, _RANK))

    def _dot(self, product: Product, other: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        _, labels, result = product.labels
        x, factors = Labelled(other, labels), (self._labelled(a), self._labelled(b))
        sizes = dict(enumerate(self.shape))  # the rank and the operand's other axes multiply both costs alike

        def cost(order: tuple[Labelled, ...]) -> int:
            first, second = {*labels, *order[0].labels}, set(order[1].labels)
            return sum(math.prod(sizes.get(x, 1) for x in step) for step in (first, first & {*result} | second))

        first, second = min(factors, factors[::-1], key=cost)
        dtype = widest(other.dtype, a.dtype, b.dtype, product.dtype)
        narrow = product.times(x, first, {*result, *second.labels}, dtype)
        return product.times(narrow._replace(array=self.scale * narrow.array), second, result, dtype).ordered(result)

    def _mixer(self, features: int) -> int | None:
        """Which factor of a kernel, 0 or 1, is just a matrix from the rank to the axis `features`, if either is."""
        varying = [{axis for axis in self._axes(factor) if self.shape[axis] > 1} for factor in (self.a, self.b)]
        return next((i for i in (0, 1) if varying[i] <= {features} and features not in varying[1 - i]), None)

    def convolves(self, product: Product) -> bool:
        if not product.is_convolution:
            return False
        params = product.params
        is_plain = product.position == params["feature_group_count"] == params["batch_group_count"] == 1
        return is_plain and any(self._mixer(axis) is not None for axis in params["dimension_numbers"].rhs_spec[:2])

    def _convolution(self, product: Product, other: jax.Array, *factors: jax.Array) -> jax.Array:
        """A convolution with `rank` features on one side, and a matrix that mixes those."""
        numbers, dtype = product.params["dimension_numbers"], widest(other.dtype, *(x.dtype for x in factors))
        features, which = next((i, self._mixer(i)) for i in numbers.rhs_spec[:2] if self._mixer(i) is not None)
        assert which is not None
        matrix = self.scale * factors[which].reshape(self.shape[features], -1)
        kernel = jnp.swapaxes(factors[1 - which], features, -1)[..., 0].astype(dtype)

        def convolved(x: jax.Array) -> jax.Array:
            return product(kernel, x.astype(dtype), preferred_element_type=dtype, out_sharding=None)

        def mixed(x: jax.Array, axis: int, matrix: jax.Array) -> jax.Array:
            result = jax.lax.dot_general(x, matrix, (([axis], [0]), ([], [])), product.params["precision"], dtype)
            return jnp.moveaxis(result, -1, axis)

        if features == numbers.rhs_spec[0]:
            return mixed(convolved(other), numbers.out_spec[1], matrix.T)
        return convolved(mixed(other, numbers.lhs_spec[1], matrix))


def _sum(base: jax.Array, change: jax.Array) -> jax.Array:
    dtype = widest(base.dtype, change.dtype)
    return (base.astype(dtype) + change.astype(dtype)).astype(base.dtype)


def adapted(formula: Lora, a: Value, b: Value, base: Value, mask: Value | None = None) -> Adapted:
    a, b = _as_parts(formula.axes(base.shape, a.shape), base.shape, a, b)
    return Adapted(base, a, b, formula.alpha / a.shape[-1], mask)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _as_parts(axes: WeightAxes, shape: Shape, a: Value, b: Value) -> tuple[Value, Value]:
    """The stored factors, which are matrices, with the axes of a weight of this shape and then the rank."""
    *layers, rows, columns = axes.order_in(len(a.shape))

    def spread(factor: Value, side: tuple[int, ...], along: int, rank: int) -> Value:
        order = (*axes.layers, *side, *(axis for axis in range(len(shape)) if axis not in (*axes.layers, *side)))
        sizes = (shape[axis] if axis in (*axes.layers, *side) else 1 for axis in order)
        split, back = Reshape((*sizes, factor.shape[rank])), Transpose((*np.argsort(order).tolist(), len(shape)))
        return functools.reduce(moved_or_computed, (Transpose((*layers, along, rank)), split, back), factor)

    return spread(a, axes.inputs, rows, columns), spread(b, axes.outputs, columns, rows)
