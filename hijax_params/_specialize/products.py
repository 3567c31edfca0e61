"""A *product* is an equation that is linear in a weight and in one other operand: a `dot_general` or a convolution."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from .._jax.sharding import Spec, vary_like
from .structure import Structure, Value

Labels = tuple[int, ...]  # a number for each axis, as in einsum


@dataclasses.dataclass(frozen=True)
class Product:
    primitive: Primitive
    options: tuple[tuple[str, object], ...]
    position: int  # of the weight among the two operands
    ranks: tuple[int, ...]  # of the two operands
    dtype: np.dtype
    spec: Spec  # of the result, along explicit mesh axes

    @classmethod
    def of(cls, equation: JaxprEqn, position: int) -> Product:
        left, right, result = (cast(ShapedArray, var.aval) for var in (*equation.invars, *equation.outvars))
        options, spec = tuple(equation.params.items()), tuple(result.sharding.spec)
        return cls(equation.primitive, options, position, (left.ndim, right.ndim), result.dtype, spec)

    def __call__(self, weight: jax.Array, other: jax.Array, **changes: object) -> jax.Array:
        operands = [vary_like(weight, jax.typeof(other)), vary_like(other, jax.typeof(weight))]
        return self.primitive.bind(*(operands[::-1] if self.position else operands), **(self.params | changes))

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return dict(self.options)

    @property
    def is_dot(self) -> bool:
        return self.primitive is primitives.dot_general_p

    @functools.cached_property
    def labels(self) -> tuple[Labels, Labels, Labels]:
        """Of a `dot_general`: those of the weight, which are 0, 1, ..., of the other operand and of the result."""
        contracted, batch = self.params["dimension_numbers"]
        mine, theirs = self.position, 1 - self.position
        shared = dict(zip((*contracted[theirs], *batch[theirs]), (*contracted[mine], *batch[mine]), strict=True))
        weight = tuple(range(self.ranks[mine]))
        other = tuple(shared.get(axis, len(weight) + axis) for axis in range(self.ranks[theirs]))
        sides = (other, weight) if self.position else (weight, other)
        free = (label for side in sides for label in side if label not in shared.values())
        return weight, other, (*batch[mine], *free)

    def with_value(self, weight: Value, other: jax.Array) -> jax.Array | None:
        return weight.product(self, other) if isinstance(weight, Structure) else self(weight, other)


class Labelled(NamedTuple):
    array: jax.Array
    labels: Labels

    def times(self, other: Labelled, keep: Collection[int], precision: Any, dtype: np.dtype) -> Labelled:
        """The product, summed over the labels that both have and that are not to be kept. No operand is cast."""
        shared = [label for label in self.labels if label in other.labels]
        batch, summed = [x for x in shared if x in keep], [x for x in shared if x not in keep]
        numbers = tuple(
            tuple([side.labels.index(x) for x in group] for side in (self, other)) for group in (summed, batch)
        )
        array = jax.lax.dot_general(self.array, other.array, numbers, precision, dtype)  # type: ignore[arg-type]
        return Labelled(array, (*batch, *(x for x in (*self.labels, *other.labels) if x not in shared)))

    def ordered(self, labels: Labels) -> jax.Array:
        return jax.lax.transpose(self.array, [self.labels.index(label) for label in labels])


def widest(*dtypes: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)
