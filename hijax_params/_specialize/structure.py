"""A *structure* is an array that has not been computed: a pytree of smaller arrays, and a way to make it from them.

What must stay true: whatever a method returns has the value and the derivatives of the same operation on `dense()`,
up to rounding. A method that knows no cheaper way returns None.
"""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, TypeAlias, dataclass_transform

import jax
import numpy as np

from .._jax.types import Shape, T

if TYPE_CHECKING:
    from .moves import Move
    from .products import Product


def static(**options: Any) -> Any:
    """A field of a `node` that holds no arrays."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def node(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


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
        """Whether nothing is lost by using `dense()`."""
        return False


Value: TypeAlias = jax.Array | Structure


def dense(value: Value) -> jax.Array:
    return value.dense() if isinstance(value, Structure) else value


def moved(value: Value, move: Move) -> Value | None:
    return value.moved(move) if isinstance(value, Structure) else move.on(value)


def moved_anyhow(value: Value, move: Move) -> Value:
    """As `moved`, for a part that is small enough to be computed if it has no other way."""
    result = moved(value, move)
    return move.on(dense(value)) if result is None else result


def trained_layers(length: int, *parts: Value) -> list[np.ndarray]:
    stacks = (part for part in parts if isinstance(part, Structure) and part.shape[:1] == (length,))
    return [layers for stack in stacks for layers in stack.trained_layers()]
