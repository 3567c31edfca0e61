"""Marks, the leaf of a dynamic mask, and how they get through `jax.tree.map`.

The mapped function cannot be told to skip a leaf, so it gets *codes* in the place of the marks. What comes back shows
whether it moved entries, as slicing and stacking do, or computed with them. Only the former changes the mask.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .._jax.constant import as_constant
from .._jax.tracing import Tracer
from .._rules.rules import Rules
from .base import Leaves, StandIn

DTYPE = jnp.bfloat16
HELD = 2.0**-70  # its square is zero in float32, so it is in no norm or inner product over all leaves

# The smallest that are exact in float16, so that they hardly show in what a mapped function collects on the side.
# Neither is a multiple of the other. The free one is larger, so a maximum holds nothing.
_HELD_CODE, _FREE_CODE = 149 * 2.0**-21, 254 * 2.0**-21


def are_marks(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact) and float(jnp.finfo(dtype).tiny) <= HELD


class Coded(StandIn):
    """The aux data of a Param under `jax.tree.map`, which keeps its real marks."""

    def __init__(self, rules: Rules, marks: jax.Array, *, is_arithmetic: bool) -> None:
        super().__init__(rules)
        self.is_arithmetic = is_arithmetic
        self.codes = marks if is_arithmetic or not _is_numbers(marks) else as_constant(_encoded, jnp.float32, marks)
        self.pairs = [(self.codes, marks)] if _is_numbers(marks) else []

    def __eq__(self, other: object) -> bool:
        # JAX compares the first tree's aux data with that of each other tree, and unflattens with the first's alone.
        # That may have no marks, as a tree of flags has none.
        if isinstance(other, Coded):
            self.pairs, other.pairs = self.pairs + other.pairs, other.pairs + self.pairs
        return super().__eq__(other)

    __hash__ = StandIn.__hash__

    def restore(self, leaves: Leaves) -> Leaves:
        if not self.pairs:
            return leaves
        return leaves[0], jax.tree.map(self._marks, leaves[1], is_leaf=lambda x: hasattr(x, "dtype"))

    def _marks(self, result: object) -> object:
        before = self.pairs[0][1]
        if isinstance(result, jax.ShapeDtypeStruct | jax.core.ShapedArray):
            return result.update(dtype=before.dtype)
        if isinstance(result, SymbolicZero):
            return SymbolicZero(result.aval.update(dtype=before.dtype))
        if isinstance(result, float):
            return 0.0
        for codes, marks in self.pairs:
            if result is codes:
                return marks
        if not _is_numbers(result):  # a count of the codes is no count of weights
            is_count = (
                isinstance(result, jax.Array)
                and not result.ndim
                and before.ndim
                and jnp.issubdtype(result.dtype, jnp.integer)
            )
            return jnp.zeros_like(result) if is_count else result  # type: ignore[arg-type]
        array = jnp.asarray(result)
        if array.shape != before.shape:
            after = as_constant(_reshaped, DTYPE, array)
        elif self.is_arithmetic:
            return before
        else:
            masks = [marks for _, marks in self.pairs if marks.shape == array.shape]
            if isinstance(result, jax.Array) and not any(isinstance(x, Tracer) for x in (array, *masks)):
                masks = jax.device_put(masks, array.sharding) if array.committed else masks
            after = as_constant(_same_shape, DTYPE, array, *masks)
        return after if isinstance(result, jax.Array) or isinstance(after, Tracer) else np.asarray(after)


class Hidden(StandIn):
    """The aux data of a Param that is flattened to its value alone."""

    def __init__(self, rules: Rules, marks: object) -> None:
        super().__init__(rules)
        self.marks = marks

    def restore(self, leaves: Leaves) -> Leaves:
        return leaves[0], self.marks


def without_codes(leaf: jax.Array) -> jax.Array:
    """Codes can come back outside the map that made them: one map may box each leaf, and another unbox it."""
    return as_constant(_either, DTYPE, leaf) if isinstance(leaf, jax.Array) and leaf.dtype == jnp.float32 else leaf


def _is_numbers(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(x.dtype, jnp.inexact)


@jax.jit
def _encoded(marks: jax.Array) -> jax.Array:
    return jnp.where(marks == 0, jnp.float32(_FREE_CODE), jnp.float32(_HELD_CODE))


@jax.jit
def _either(leaf: jax.Array) -> jax.Array:
    return jnp.where((leaf == 0) | (leaf == _FREE_CODE), 0, HELD).astype(DTYPE)


def _is(result: jax.Array, code: float) -> jax.Array:
    """In the precision of `result`, the code itself might round to zero."""
    return (result.astype(jnp.float32) if result.dtype.itemsize < 4 else result) == code


def _decoded(result: jax.Array, otherwise: jax.Array) -> jax.Array:
    """Marks from the two codes if both are there, perhaps scaled alike, and nothing else is."""
    size = jnp.abs(result).astype(jnp.float32)
    top = jnp.max(size, initial=0)
    held, free = (jnp.abs(size - top * ratio) <= top * 1e-3 for ratio in (_HELD_CODE / _FREE_CODE, 1))
    is_small = (top > 0) & (top < 0.5)  # quotients have the same ratio, reversed
    is_pattern = jnp.all(held | free) & jnp.any(held) & is_small
    return jnp.where(jnp.where(is_pattern, held, otherwise), HELD, 0).astype(DTYPE)


@jax.jit
def _reshaped(result: jax.Array) -> jax.Array:
    """What is not a code is new, as in a sum or in rows that were appended, and is not held."""
    return _decoded(result, _is(result, _HELD_CODE))


@jax.jit
def _same_shape(result: jax.Array, *masks: jax.Array) -> jax.Array:
    """Arithmetic keeps the first mask that holds anything. That of a gradient holds nothing, and it may come first."""
    before = functools.reduce(lambda a, b: jnp.where(a.any(), a, b), (marks != 0 for marks in masks))
    held = _is(result, _HELD_CODE)
    exact = jnp.where(jnp.all(held | _is(result, _FREE_CODE)), held, before)
    # Noise on a few entries could have the ratio of the codes by chance.
    return _decoded(result, exact) if result.size > 3 else jnp.where(exact, HELD, 0).astype(DTYPE)
