"""Masks: which entries of a parameter may train. True means trainable.

Static masks with equal contents are one object, so jit compares them by identity, whatever their size.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Booleans, Shape

MaskLike = jax.typing.ArrayLike | Sequence[object]


def as_booleans(mask: MaskLike, shape: Shape) -> Booleans:
    """Check a user's mask against the value's shape. A boolean JAX array stays on its devices."""
    if _is_traced(mask):
        mask = jnp.asarray(mask)
    if isinstance(mask, Tracer) and mask.dtype != bool:
        raise TypeError(
            f"a traced mask must be boolean, since its entries cannot be checked, but this one is {mask.dtype}. "
            "Pass `mask != 0`."
        )
    booleans = mask if isinstance(mask, jax.Array) and mask.dtype == bool else _parse(mask)
    _check_broadcasts(booleans.shape, shape)
    return booleans


def _is_traced(mask: object) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(mask))


def _parse(mask: object) -> np.ndarray:
    fix = "Pass booleans, or 0 and 1, with True where an entry trains."
    try:
        array = np.asarray(mask)
    except ValueError as error:
        raise ValueError(f"the mask is not rectangular. {fix}") from error
    if array.dtype == bool:
        return array
    if not (jnp.issubdtype(array.dtype, jnp.integer) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"the mask is a {type(mask).__name__} of {array.dtype}. {fix}")
    other = (array != 0) & (array != 1)
    if other.any():
        raise ValueError(
            f"the mask holds {array[other].flat[0]}. {fix} To turn indices into a mask, "
            "use `np.isin(np.arange(n), indices)`; to scale a gradient, use `hook=hp.hooks.scale(factor)`."
        )
    return array != 0


def broadcasts(source: Shape, target: Shape) -> bool:
    return len(source) <= len(target) and all(a in (1, b) for a, b in zip(source[::-1], target[::-1], strict=False))


def _check_broadcasts(given: Shape, shape: Shape) -> None:
    if broadcasts(given, shape):
        return
    if given == shape[::-1]:
        fix = "It looks transposed: pass mask.T."
    elif given == shape[: len(given)]:
        fix = f"To select rows, pass mask[{', '.join([':'] * len(given) + ['None'] * (len(shape) - len(given)))}]."
    else:
        fix = "Pass one boolean for each entry (not a list of indices), with size 1 along axes that it repeats over."
    raise ValueError(f"the mask has shape {given}, which does not broadcast to the value's shape {shape}. {fix}")


class StaticMask:
    """An immutable mask, and the shape of the value that it was made for. Make one with `StaticMask.of`."""

    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Shape, Shape, bytes], StaticMask]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, value_shape: Shape, shape: Shape, bits: bytes) -> None:
        self.value_shape, self.shape, self.bits = value_shape, shape, bits

    @classmethod
    def of(cls, mask: MaskLike, value_shape: Shape) -> StaticMask:
        if _is_traced(mask):
            raise TypeError(
                "the mask is traced, but a static mask must be known when JAX traces the function. "
                "Pass dynamic_mask=True to make the mask data, or build it with NumPy."
            )
        array = np.asarray(as_booleans(mask, value_shape))
        return cls.from_bits(tuple(value_shape), array.shape, np.packbits(array).tobytes())

    @classmethod
    def from_bits(cls, value_shape: Shape, shape: Shape, bits: bytes) -> StaticMask:
        return cls._interned.setdefault((value_shape, shape, bits), cls(value_shape, shape, bits))

    def __reduce__(self) -> tuple[object, ...]:
        return StaticMask.from_bits, (self.value_shape, self.shape, self.bits)

    @functools.cached_property
    def array(self) -> np.ndarray:
        """The mask in the shape that it was given, read-only."""
        flat = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=math.prod(self.shape))
        flat.flags.writeable = False
        return flat.view(bool).reshape(self.shape)

    @functools.cached_property
    def pattern(self) -> np.ndarray:
        """The mask at the value's rank, with size 1 along each axis that it is constant along."""
        pattern = self.array.reshape((1,) * (len(self.value_shape) - len(self.shape)) + self.shape)
        for axis in range(pattern.ndim):
            if pattern.shape[axis] > 1:
                first = pattern.take([0], axis)
                if (pattern == first).all():
                    pattern = first
        return pattern

    @functools.cached_property
    def count(self) -> int:
        """How many entries of the value are trainable."""
        repeats = math.prod(self.value_shape) // max(self.array.size, 1)
        return int(np.count_nonzero(self.array)) * repeats

    def __repr__(self) -> str:
        return f"{self.count}/{math.prod(self.value_shape)}"
