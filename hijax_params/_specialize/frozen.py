"""A weight that does not train. It has no derivative, and no copy of it is kept for the backward pass.

Its moves wait until a product needs it. That product is a checkpoint, so the backward pass makes them again.
"""

from __future__ import annotations

import dataclasses
import functools

import jax

from .._jax.types import Shape
from .moves import Cast, DynamicSlice, Entry, Layers, Move, Reshape, StopGradient
from .products import Product
from .structure import Structure, Value, dense, node


@node
class Frozen(Structure):
    source: Value  # through which no derivative passes
    moves: tuple[Move, ...] = ()
    casts: tuple[Cast, ...] = ()  # they come last, when the least is left to cast

    @classmethod
    def of(cls, array: jax.Array) -> Frozen:
        return cls(jax.lax.stop_gradient(array))

    @property
    def shape(self) -> Shape:
        return functools.reduce(lambda shape, move: move.shape(shape), self.moves, self.source.shape)

    @property
    def is_free(self) -> bool:
        return not isinstance(self.source, Structure)

    def dense(self) -> jax.Array:
        return functools.reduce(lambda x, move: move.on(x), (*self.moves, *self.casts), dense(self.source))

    def moved(self, move: Move) -> Frozen | None:
        if isinstance(move, StopGradient):
            return self
        if isinstance(move, Cast):
            return dataclasses.replace(self, casts=(*self.casts, move))
        if isinstance(self.source, Structure) and not self.moves and (source := self.source.moved(move)) is not None:
            return dataclasses.replace(self, source=source)
        if not isinstance(move, Entry):
            return dataclasses.replace(self, moves=(*self.moves, move))
        if isinstance(self.source, Structure):
            return None
        array = Frozen(self.source, self.moves).dense()  # now, and not once for each layer
        if isinstance(move, Layers):  # a slice of the stack would be a copy, so each layer reads the stack itself
            return Frozen(array, (DynamicSlice(0, move.index, 1), Reshape(array.shape[1:])), self.casts)
        return Frozen(move.on(array), (), self.casts)

    def product(self, product: Product, other: jax.Array) -> jax.Array:
        is_stored = self.is_free and not (self.moves or self.casts)
        return (_product if is_stored else _recomputed_product)(product, self, other)


def _product(product: Product, weight: Frozen, other: jax.Array) -> jax.Array:
    return product(weight.dense(), other)


_recomputed_product = jax.checkpoint(_product, static_argnums=0)
