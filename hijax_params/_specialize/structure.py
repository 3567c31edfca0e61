"""A *structure* is an array that has not been computed: a pytree of smaller arrays, and a way to make it from them.

What must stay true: whatever a method returns has the value and the derivatives of the same operation on `dense()`,
up to rounding. A method that knows no cheaper way returns None.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import TypeAlias

import jax
import numpy as np

from .._jax.types import Shape
from .moves import Move
from .products import Product


class Structure(abc.ABC):
    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def dense(self) -> jax.Array:
        """The array that this stands for."""

    @abc.abstractmethod
    def moved(self, move: Move) -> Value | None:
        """The same numbers after `move`."""

    def product(self, product: Product, other: jax.Array) -> jax.Array | None:
        """`product(self.dense(), other)`."""
        return None

    def trained_layers(self) -> list[np.ndarray]:
        """For each part that has held layers along the first axis, booleans that are True for the others."""
        return []

    @property
    def is_free(self) -> bool:
        """Whether `dense()` saves as much as any rule would, so that `explain` does not report it."""
        return False

    @property
    def is_adapter(self) -> bool:
        """Whether `dense()` adds a small change to a weight, which a 16-bit dtype would round away."""
        return False

    @property
    def has_adapter(self) -> bool:
        return any(inner.is_adapter for inner in self.with_inner())

    def with_inner(self) -> Iterator[Structure]:
        """This structure, and each one that it is made from."""
        yield self
        for part in jax.tree.leaves(self, is_leaf=lambda x: x is not self and isinstance(x, Structure)):
            if isinstance(part, Structure):
                yield from part.with_inner()


Value: TypeAlias = jax.Array | Structure


def dense(value: Value) -> jax.Array:
    return value.dense() if isinstance(value, Structure) else value


def moved(value: Value, move: Move) -> Value | None:
    return value.moved(move) if isinstance(value, Structure) else move.on(value)


def multiplied(value: Value, product: Product, other: jax.Array) -> jax.Array | None:
    return value.product(product, other) if isinstance(value, Structure) else product(value, other)


def moved_or_computed(value: Value, move: Move) -> Value:
    """As `moved`, but a structure that cannot follow the move is computed first. It is meant for small parts."""
    result = moved(value, move)
    return move.on(dense(value)) if result is None else result


def trained_layers(length: int, *parts: Value) -> list[np.ndarray]:
    """`Structure.trained_layers` of all the parts that are stacks of `length` layers."""
    stacks = (part for part in parts if isinstance(part, Structure) and part.shape[:1] == (length,))
    return [layers for stack in stacks for layers in stack.trained_layers()]
