"""A weight that does not train. It has no derivative, and no copy of it is kept for the backward pass.

Its moves are deferred until a product needs the weight. The backward pass of that product makes them again.
"""

from __future__ import annotations

import dataclasses
import functools

import jax

from .._jax.gathering import following, gathered
from .._jax.linear import linear_map
from .._jax.sharding import explicit_spec
from .._jax.tracing import Tracer
from .._jax.types import Shape
from .body_moves import IntoBody, Layers
from .moves import Cast, DynamicSlice, Move, Reshape, StopGradient, Transpose
from .nodes import node, static
from .products import Product
from .structure import Structure, Value, dense


@node
class Frozen(Structure):
    source: Value  # an array that has been through `stop_gradient`, or a structure of such arrays
    moves: tuple[Move, ...] = ()
    casts: tuple[Cast, ...] = ()  # they are made after the moves, when the least is left to cast

    @classmethod
    def of(cls, array: jax.Array) -> Frozen:
        return cls(jax.lax.stop_gradient(array) if isinstance(array, Tracer) else array)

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
        # A transpose is always deferred. It is free in a product, while transposed codes would be a copy.
        if not isinstance(move, Transpose) and (source := self._source_after(move)) is not None:
            return Frozen(source, (), self.casts)
        if not isinstance(move, IntoBody):
            return dataclasses.replace(self, moves=(*self.moves, move))
        if isinstance(self.source, Structure):
            return None
        array = Frozen(self.source, self.moves).dense()  # the deferred moves are made before the loop
        # A part of the stack would be a copy, so each layer reads the stack itself. See DynamicSlice for small floats.
        if isinstance(move, Layers) and (move.stop - move.start < len(array) or array.dtype.itemsize == 1):
            return Frozen(array, (DynamicSlice(0, move.index, 1), Reshape(array.shape[1:])), self.casts)
        return Frozen(move.on(array), (), self.casts)

    def _source_after(self, last: Move) -> Value | None:
        """The source after all moves, if it is a structure that can follow them."""
        source: Value | None = self.source
        for move in (*self.moves, last):
            source = source.moved(move) if isinstance(source, Structure) else None
        return source

    def product(self, product: Product, other: jax.Array) -> jax.Array:
        if self.is_free and not (self.moves or self.casts):
            return product(self.dense(), other)
        leaves, treedef = jax.tree.flatten((self, product))
        return linear_map(_Times(treedef), other, *leaves)


@dataclasses.dataclass(frozen=True)
class _Times:
    """The function for `linear_map`. It gets the leaves of a Frozen and of a Product, whose structure it holds."""

    treedef: jax.tree_util.PyTreeDef

    def __call__(self, other: jax.Array, *leaves: jax.Array, follow: bool = False) -> jax.Array:
        weight, product = self.treedef.unflatten(leaves)
        axes = _batch_axes(product, other)
        if (follow or axes) and isinstance(weight.source, Structure):
            source = weight.source.moved(Gather(axes, follow))
            weight = weight if source is None else dataclasses.replace(weight, source=source)
        return product(weight.dense(), other)


@node
class Gather(Move):
    """Bring the parts of a weight to the devices that multiply by it, before the weight is computed from them."""

    axes: tuple[str, ...] = static()  # the explicit mesh axes to gather along
    follow: bool = static()  # whether automatic axes follow the product

    def on(self, x: jax.Array) -> jax.Array:
        x = gathered(x, self.axes)
        return following(x) if self.follow else x


def _batch_axes(product: Product, other: jax.Array) -> tuple[str, ...]:
    """The explicit mesh axes that split `other` where the weight has no axis. They cannot split the weight too."""
    spec = explicit_spec(other)
    if product.has_labels:
        weight, labels, _ = product.labels
        return tuple(jax.tree.leaves([x for x, label in zip(spec, labels, strict=True) if label not in weight]))
    is_kernel = product.is_convolution and product.position == 1
    return tuple(jax.tree.leaves(spec[product.params["dimension_numbers"].lhs_spec[0]])) if is_kernel else ()
