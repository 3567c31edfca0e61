"""A user's own Derived as a structure, which calls the `take`, `matmul` and `rmatmul` of its function.

The interpreter runs those too, so a part that is adapted or quantized stays cheap inside them.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Shape
from .._param import Derived, Param
from .._rules.formula import Formula, Function
from .body_moves import Layers, Shard
from .frozen import Frozen, Gather
from .interpreter import call, computed, tracked
from .moves import Cast, Move, Take, Transpose, Vary
from .nodes import node, static
from .products import Labelled, Product, widest
from .structure import Structure, Value, dense, moved, trained_layers

MEMBERS = ("take", "matmul", "rmatmul", "stacked")


@node
class Custom(Structure):
    parts: dict[str, Value]
    fn: Function = static()
    path: str = static()
    own_shape: Shape = static()  # this and `dtype` are of the result of `fn`
    dtype: np.dtype = static()
    stacked: int = static()
    is_transposed: bool = static(default=False)
    casts: tuple[Cast, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.own_shape[::-1] if self.is_transposed else self.own_shape

    def _call(self, function: Callable[..., jax.Array | None]) -> jax.Array | None:
        parts = [tracked(part, f"{self.path}/{name}") for name, part in self.parts.items()]
        return computed(call(lambda *values: function(**dict(zip(self.parts, values, strict=True))), parts))

    def _shortcut(self, name: str, operand: jax.Array, shape: Shape) -> jax.Array | None:
        member = getattr(self.fn, name, None)
        result = member and self._call(lambda **parts: member(operand, **{key: Param(x) for key, x in parts.items()}))
        if result is not None and np.shape(result) != shape:
            raise ValueError(
                f"at {self.path.partition('/')[2]!r}: `{name}` of {self.fn!r} returned shape {np.shape(result)} for "
                f"an operand of shape {operand.shape}. It must return {shape}, as the value would give, or None."
            )
        return None if result is None else result.astype(self.dtype)

    def _cast(self, x: jax.Array) -> jax.Array:
        for cast in self.casts:
            x = cast.on(x)
        return x

    def dense(self) -> jax.Array:
        value = self._call(self.fn)
        assert value is not None
        return self._cast(value.T if self.is_transposed else value)

    def trained_layers(self) -> list[np.ndarray]:
        return trained_layers(self.shape[0], *self.parts.values()) if self._has_layers else []

    @property
    def _has_layers(self) -> bool:
        return self.stacked > 0 and not self.is_transposed

    def moved(self, move: Move) -> Value | None:
        if isinstance(move, Cast):
            return dataclasses.replace(self, casts=(*self.casts, move))
        if isinstance(move, Transpose) and move.axes == (1, 0):
            return dataclasses.replace(self, is_transposed=not self.is_transposed)
        if isinstance(move, Take) and move.axis == self.is_transposed and not any(move.spec):
            rows = self._shortcut("take", move.ids, (*move.ids.shape, *self.own_shape[1:]))
            return None if rows is None else self._cast(jnp.moveaxis(rows, -1, 0) if self.is_transposed else rows)
        if isinstance(move, Layers) and self._has_layers:
            return self._with_parts(move, own_shape=self.own_shape[1:], stacked=self.stacked - 1)
        if isinstance(move, Shard) and not any(move.sharding.spec):
            return self._with_parts(move.for_part(self.shape, ()))
        return self._with_parts(move) if isinstance(move, Vary | Gather) else None

    def _with_parts(self, move: Move, **changes: object) -> Custom | None:
        parts = {name: moved(part, move) for name, part in self.parts.items()}
        return None if any(x is None for x in parts.values()) else dataclasses.replace(self, parts=parts, **changes)  # type: ignore[arg-type]

    def product(self, product: Product, other: jax.Array) -> jax.Array | None:
        if not product.is_dot or len(self.shape) != 2 or any(product.spec):
            return None
        _, labels, result = product.labels
        summed, precision = [axis for axis in (0, 1) if axis in labels], _precision(product.params["precision"])
        is_wide_enough = widest(self.dtype, product.dtype, other.dtype) == self.dtype
        if len(summed) != 1 or summed[0] in result or precision is None or not is_wide_enough:
            return None
        rest = tuple(label for label in labels if label != summed[0])
        x = Labelled(other, labels).ordered((*rest, summed[0])).astype(self.dtype)
        flat, is_right = x.reshape(-1, x.shape[-1]), summed[0] == self.is_transposed
        shape = (flat.shape[0], self.shape[1 - summed[0]])
        with precision:
            y = self._shortcut("rmatmul", flat, shape) if is_right else self._shortcut("matmul", flat.T, shape[::-1])
        if y is None:
            return None
        y = (y if is_right else y.T).reshape(*x.shape[:-1], shape[1])
        return Labelled(y, (*rest, 1 - summed[0])).ordered(result).astype(product.dtype)


@node
class Constant(Custom):
    """A user's own format of frozen weights. As the source of a Frozen, it is computed again for each product."""

    def _call(self, function: Callable[..., jax.Array | None]) -> jax.Array | None:
        return function(**{name: dense(part) for name, part in self.parts.items()})


def is_constant(derived: Derived, parts: dict[str, Value]) -> bool:
    """Whether the value depends on frozen parts alone, and the user has given it no products of its own."""
    if isinstance(derived.fn, Formula) or hasattr(derived.fn, "matmul") or hasattr(derived.fn, "rmatmul"):
        return False
    if not all(isinstance(part, Frozen) for part in parts.values()):
        return False
    program = jax.make_jaxpr(lambda parts: derived.fn(**{name: dense(x) for name, x in parts.items()}))(parts)
    return not (program.effects or any(isinstance(x, Tracer) for x in program.consts))  # it may close over a weight


def _precision(option: object) -> contextlib.AbstractContextManager[object] | None:
    """A context in which the user's products have this precision, or None if there is none."""
    if option is None:
        return contextlib.nullcontext()
    if isinstance(option, tuple):
        return jax.default_matmul_precision(max(option, key=lambda each: each.value).name.lower())
    return jax.default_matmul_precision(option.name) if isinstance(option, jax.lax.DotAlgorithmPreset) else None


def stacked(derived: Derived) -> int:
    """How many leading axes the function treats as separate layers."""
    count = getattr(derived.fn, "stacked", 0)
    shapes = {"the value": derived.shape} | {repr(name): part.shape for name, part in derived.parts.items()}
    if count not in range(derived.ndim + 1) or len({shape[:count] for shape in shapes.values()}) > 1:
        raise ValueError(
            f"its function has stacked={count!r}, so the value and all parts must begin with that many equal axes, "
            f"but {', '.join(f'{name} is {shape}' for name, shape in shapes.items())}. Stack each part, or remove it."
        )
    return count
