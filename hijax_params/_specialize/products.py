"""A *product* is an equation that is linear in a weight and in one other operand: a `dot_general`, a
`ragged_dot` or a convolution.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from .._jax.sharding import Spec, vary_like
from .nodes import node, static

Labels = tuple[int, ...]  # a number for each axis, as in einsum


@node
class Product:
    primitive: Primitive = static()
    options: tuple[tuple[str, object], ...] = static()
    position: int = static()  # of the weight among the two operands
    ranks: tuple[int, ...] = static()  # of the two operands
    dtype: np.dtype = static()
    spec: Spec = static()  # of the result, along explicit mesh axes
    sizes: jax.Array | None = None  # of the groups of a `ragged_dot`

    @classmethod
    def of(cls, equation: JaxprEqn, position: int, sizes: jax.Array | None = None) -> Product:
        left, right, result = (cast(ShapedArray, var.aval) for var in (*equation.invars[:2], *equation.outvars))
        options, spec = tuple(equation.params.items()), tuple(result.sharding.spec)
        return cls(equation.primitive, options, position, (left.ndim, right.ndim), result.dtype, spec, sizes)

    def __call__(self, weight: jax.Array, other: jax.Array, **changes: object) -> jax.Array:
        operands = [other, weight] if self.position else [weight, other]
        operands += [] if self.sizes is None else [self.sizes]
        types = list(map(jax.typeof, operands))
        return self.primitive.bind(*(vary_like(x, *types) for x in operands), **(self.params | changes))

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return dict(self.options)

    @property
    def is_dot(self) -> bool:
        return self.primitive is primitives.dot_general_p

    @property
    def is_convolution(self) -> bool:
        return self.primitive is primitives.conv_general_dilated_p

    @property
    def is_ragged(self) -> bool:
        """Whether it is a `ragged_dot` in which each group of the operand's rows has its own slice of the weight."""
        if self.sizes is None or self.position != 1 or self.sizes.ndim != 1:
            return False
        return len(self._ragged.rhs_group_dimensions) == 1 and self.params["group_offset"] is None

    @property
    def has_labels(self) -> bool:
        return self.is_dot or self.is_ragged

    @property
    def _ragged(self) -> jax.lax.RaggedDotDimensionNumbers:
        return self.params["ragged_dot_dimension_numbers"]

    @property
    def group(self) -> int | None:
        """The axis of the weight that has a slice for each group. It is in neither the operand nor the result."""
        return self._ragged.rhs_group_dimensions[0] if self.is_ragged else None

    @property
    def _rows(self) -> int:
        """The label of the axis that is cut into groups."""
        return self.labels[1][self._ragged.lhs_ragged_dimensions[0]]

    @functools.cached_property
    def labels(self) -> tuple[Labels, Labels, Labels]:
        """If it `has_labels`: those of the weight, which are 0, 1, ..., of the other operand and of the result."""
        contracted, batch = self.params["dimension_numbers"] if self.is_dot else self._ragged.dot_dimension_numbers
        mine, theirs = self.position, 1 - self.position
        shared = dict(zip((*contracted[theirs], *batch[theirs]), (*contracted[mine], *batch[mine]), strict=True))
        weight = tuple(range(self.ranks[mine]))
        other = tuple(shared.get(axis, len(weight) + axis) for axis in range(self.ranks[theirs]))
        sides = (other, weight) if self.position else (weight, other)
        free = (label for side in sides for label in side if label not in (*shared.values(), self.group))
        return weight, other, (*batch[mine], *free)

    def times(self, x: Labelled, part: Labelled, keep: Collection[int], dtype: np.dtype) -> Labelled:
        """`x.times` a part of the weight. If the part has a slice for each group, each row of `x` meets its own."""
        if self.sizes is None or self.group not in part.labels:
            return x.times(part, keep, self.params["precision"], dtype)
        numbers, labels = x.contraction(part, keep)
        axes = [x.labels.index(self._rows)], [part.labels.index(self.group)]
        operands = x.array.astype(dtype), part.array.astype(dtype), self.sizes
        ragged = jax.lax.RaggedDotDimensionNumbers(numbers, *axes)
        array = jax.lax.ragged_dot_general(*operands, ragged, self.params["precision"], dtype)
        return Labelled(array, tuple(label for label in labels if label != self.group))

    def for_each_row(self, part: Labelled, other: jax.Array) -> Labelled:
        """A part that has a slice for each group, with that of each row of `other` instead."""
        assert self.sizes is not None
        axis, count = part.labels.index(self.group), other.shape[self._ragged.lhs_ragged_dimensions[0]]
        rows = jnp.repeat(part.array, self.sizes, axis, total_repeat_length=count)
        return Labelled(rows, (*part.labels[:axis], self._rows, *part.labels[axis + 1 :]))


class Labelled(NamedTuple):
    array: jax.Array
    labels: Labels

    def contraction(self, other: Labelled, keep: Collection[int]) -> tuple[Any, Labels]:
        """The dimension numbers that sum over the shared labels which are not to be kept, and the result's labels."""
        shared = [label for label in self.labels if label in other.labels]
        batch, summed = [x for x in shared if x in keep], [x for x in shared if x not in keep]
        numbers = tuple(
            tuple([side.labels.index(x) for x in group] for side in (self, other)) for group in (summed, batch)
        )
        return numbers, (*batch, *(x for x in (*self.labels, *other.labels) if x not in shared))

    def times(self, other: Labelled, keep: Collection[int], precision: Any, dtype: np.dtype) -> Labelled:
        """The product, summed over the labels that both have and that are not to be kept. No operand is cast."""
        numbers, labels = self.contraction(other, keep)
        return Labelled(jax.lax.dot_general(self.array, other.array, numbers, precision, dtype), labels)

    def ordered(self, labels: Labels) -> jax.Array:
        return jax.lax.transpose(self.array, [self.labels.index(label) for label in labels])

    def spread(self, labels: Labels) -> jax.Array:
        """The array, ordered and with new axes of size 1, so that it broadcasts against one that has `labels`."""
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return jnp.expand_dims(self.ordered(tuple(label for label in labels if label in self.labels)), missing)


def widest(*dtypes: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)
