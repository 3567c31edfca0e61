"""Patterns: which sets of entries may be dropped.

A *unit* is what is ranked and dropped as one: an entry, or a whole row or channel.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.types import Shape
from ._ranking import protecting, ranks_of

Axes = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Unstructured: any entry may go. The other patterns override what they do differently."""

    @property
    def full_sparsity(self) -> float | None:
        """The sparsity at which the pattern is complete, if it has one."""
        return None

    def at(self, path: str, shape: Shape) -> Pattern:
        """The pattern for one parameter."""
        return self

    def unit_shape(self, shape: Shape) -> Shape:
        """The shape of the units, which broadcasts to `shape`. Raises if the pattern does not fit."""
        return shape

    def ranks(self, scores: jax.Array, pruned: ArrayLike, protected: ArrayLike) -> jax.Array:
        """One rank for each unit, from three arrays with the value's shape."""
        return ranks_of(scores, pruned, protected)


def _axis_in(shape: Shape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"the pattern needs axis {axis}, but the shape is {shape}. Leave this one out with where=.")
    return axis % len(shape)


@dataclasses.dataclass(frozen=True)
class _NOfM(Pattern):
    n: int
    m: int
    axes: tuple[int, ...] | Callable[[str, Shape], Axes]

    @property
    def full_sparsity(self) -> float:
        return 1 - self.n / self.m

    def at(self, path: str, shape: Shape) -> Pattern:
        return _NOfM(self.n, self.m, _as_axes(self.axes(path, shape))) if callable(self.axes) else self

    def _axes_in(self, shape: Shape) -> list[int]:
        assert isinstance(self.axes, tuple)
        return [_axis_in(shape, axis) for axis in self.axes]

    def unit_shape(self, shape: Shape) -> Shape:
        axes = self._axes_in(shape)
        if len(set(axes)) < len(axes) or math.prod(shape[axis] for axis in axes) % self.m:
            raise ValueError(
                f"{self.n}:{self.m} needs groups of {self.m} along axis {', '.join(map(str, self.axes))}, which do not "  # type: ignore[arg-type]
                f"divide the shape {shape}. Choose another axis=, or leave this one out with where=."
            )
        return shape

    def ranks(self, scores: jax.Array, pruned: ArrayLike, protected: ArrayLike) -> jax.Array:
        """The best `n` of each group are protected, so that any sparsity is on the way to the full pattern."""
        axes = self._axes_in(scores.shape)
        last = range(-len(axes), 0)
        ranks = jnp.moveaxis(ranks_of(scores, pruned, protected), axes, last)
        groups = ranks.reshape(*ranks.shape[: last[0]], math.prod(ranks.shape[last[0] :]) // self.m, self.m)
        beaten_by = (
            jnp.where(jnp.arange(self.m) < i, groups[..., i : i + 1] >= groups, groups[..., i : i + 1] > groups)
            for i in range(self.m)
        )
        better = sum(flags.astype(jnp.int32) for flags in beaten_by)
        return jnp.moveaxis(protecting(groups, better < self.n).reshape(ranks.shape), last, axes)


@dataclasses.dataclass(frozen=True)
class _Slices(Pattern):
    axis: int

    def unit_shape(self, shape: Shape) -> Shape:
        kept = _axis_in(shape, self.axis)
        return tuple(size if axis == kept else 1 for axis, size in enumerate(shape))

    def ranks(self, scores: jax.Array, pruned: ArrayLike, protected: ArrayLike) -> jax.Array:
        others = tuple(axis for axis in range(scores.ndim) if axis != self.axis % scores.ndim)
        return ranks_of(
            jnp.mean(jnp.where(pruned, 0, scores), others, keepdims=True),
            jnp.all(pruned, others, keepdims=True),
            jnp.any(protected, others, keepdims=True),
        )


def _as_axes(axis: Axes) -> tuple[int, ...]:
    return tuple(map(operator.index, axis if isinstance(axis, Sequence) else [axis]))


def _input_axis(path: str, shape: Shape) -> int:
    """A shape cannot tell (inputs, heads, width) from (heads, width, outputs), so Flax's names for them do."""
    return -3 if len(shape) > 2 and re.search(r"(^|[/.])(query|key|value)[/.]kernel(/base)?$", path) else -2


def n_of_m(n: int, m: int, *, axis: Axes | Literal["inputs"] | Callable[[str, Shape], Axes] = -1) -> Pattern:
    """The N:M pattern: keep `n` of every `m` neighbours.

    With no sparsity the pattern is complete. A lower one drops a part of the same entries.

    Args:
        n: how many entries of each group to keep.
        m: the size of a group.
        axis: the axis of the groups, several that are read as one, or `axis(path, shape)`. Sparse tensor cores want the
            inputs. `"inputs"` finds them in the dense, convolution and attention kernels of Flax and Haiku, and knows
            Flax's query, key and value kernels by those names. For Equinox, pass 1.

    Returns:
        A pattern, for `pattern=` of a criterion.

    >>> w = {"w": jnp.array([1.0, 2.0, 3.0, 4.0, 8.0, 7.0, 6.0, 5.0])}
    >>> print(hp.pruning.magnitude(w, pattern=hp.pruning.n_of_m(2, 4))["w"].astype(int))
    [0 0 1 1 1 1 0 0]
    """
    n, m = map(operator.index, (n, m))
    if not 0 < n <= m:
        raise ValueError(f"n_of_m keeps n of every m entries, so it needs 0 < n <= m, but got n={n} and m={m}.")
    if isinstance(axis, str):
        if axis != "inputs":
            raise ValueError(f'axis={axis!r} is unknown. Pass "inputs", an axis, several, or axis(path, shape).')
        return _NOfM(n, m, _input_axis)
    return _NOfM(n, m, axis if callable(axis) else _as_axes(axis))


def channels(axis: int = -1) -> Pattern:
    """Drop whole slices, by their mean score. The sparsity is then a share of the slices.

    A slice with an entry that is held at a nonzero value is kept.

    Args:
        axis: the axis that numbers the slices. The default is the outputs of a Flax or Haiku kernel.

    Returns:
        A pattern, for `pattern=` of a criterion.

    >>> w = {"w": jnp.array([[1.0, 5.0], [4.0, 1.0]])}
    >>> print(hp.pruning.magnitude(w, 0.5, pattern=hp.pruning.channels())["w"].astype(int))
    [[0 1]
     [0 1]]
    """
    return _Slices(operator.index(axis))


def rows() -> Pattern:
    """Drop whole rows, by their mean score. This is `channels(axis=0)`.

    Returns:
        A pattern, for `pattern=` of a criterion.

    >>> w = {"w": jnp.array([[1.0, 5.0], [4.0, 1.0]])}
    >>> print(hp.pruning.magnitude(w, 0.5, pattern=hp.pruning.rows())["w"].astype(int))
    [[1 1]
     [0 0]]
    """
    return channels(0)
