"""A *move* rearranges, selects or retypes the entries of an array, and so can be passed on to a structure's parts.

A *part* has the axes of the whole, and perhaps more after them. Along each it has the size of the whole, or 1 if it is
the same all along that axis. Any other size is allowed only along an axis that the move `keeps`.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from .._jax.sharding import Spec, varying_axes, with_spec
from .._jax.types import Shape
from .nodes import node, static


class Move(abc.ABC):
    """The defaults suit a move that leaves each entry in its place."""

    @abc.abstractmethod
    def on(self, x: jax.Array) -> jax.Array: ...

    def on_mask(self, mask: np.ndarray) -> np.ndarray | None:
        """The same for a part that is known while JAX traces, or None if the result is not."""
        return mask

    def shape(self, before: Shape) -> Shape:
        return before

    def keeps(self, before: Shape, axis: int) -> int | None:
        """Where `axis` is afterwards, or None if the move splits it, merges it or selects along it."""
        return axis

    def for_part(self, whole: Shape, part: Shape) -> Move | None:
        """The move that a part must make."""
        return self


def _spec_for(spec: Spec, whole: Shape, part: Shape) -> Spec:
    same = (names if size == its_size else None for names, size, its_size in zip(spec, whole, part, strict=False))
    return (*same, *[None] * (len(part) - len(whole)))


@node
class Cast(Move):
    dtype: np.dtype = static()

    def on(self, x: jax.Array) -> jax.Array:
        return jax.lax.convert_element_type(x, self.dtype)


@node
class StopGradient(Move):
    def on(self, x: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(x)


@node
class Vary(Move):
    """Inside `shard_map`, count as differing between devices."""

    axes: tuple[str, ...] = static()

    def on(self, x: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in self.axes if axis not in varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x


@node
class Transpose(Move):
    axes: tuple[int, ...] = static()

    def on(self, x: jax.Array) -> jax.Array:
        return jax.lax.transpose(x, self.axes)

    def on_mask(self, mask: np.ndarray) -> np.ndarray:
        return mask.transpose(self.axes)

    def shape(self, before: Shape) -> Shape:
        return tuple(before[axis] for axis in self.axes)

    def keeps(self, before: Shape, axis: int) -> int:
        return self.axes.index(axis)

    def for_part(self, whole: Shape, part: Shape) -> Move:
        return Transpose((*self.axes, *range(len(whole), len(part))))


@node
class Reshape(Move):
    after: Shape = static()
    spec: Spec = static(default=())  # of the result, along explicit mesh axes

    def on(self, x: jax.Array) -> jax.Array:
        return jax.lax.reshape(x, self.after, out_sharding=PartitionSpec(*self.spec) if any(self.spec) else None)

    def on_mask(self, mask: np.ndarray) -> np.ndarray:
        return mask.reshape(self.after)

    def shape(self, before: Shape) -> Shape:
        return self.after

    def groups(self, before: Shape) -> Iterator[tuple[list[int], list[int]]]:
        """The smallest sets of axes, before and after, that hold the same entries. Axes of size 1 are in none."""
        old, new = (iter([axis for axis, size in enumerate(shape) if size != 1]) for shape in (before, self.after))
        for first in old:
            sources, targets = [first], [next(new)]
            while excess := math.prod(before[i] for i in sources) - math.prod(self.after[i] for i in targets):
                (targets if excess > 0 else sources).append(next(new if excess > 0 else old))
            yield sources, targets

    def keeps(self, before: Shape, axis: int) -> int | None:
        return next((new[0] for old, new in self.groups(before) if old == [axis] and len(new) == 1), None)

    def for_part(self, whole: Shape, part: Shape) -> Move | None:
        after = [1] * len(self.after)
        for old, new in self.groups(whole):
            if len(old) == len(new) == 1:
                after[new[0]] = part[old[0]]
            elif all(part[axis] == whole[axis] for axis in old):
                for axis in new:
                    after[axis] = self.after[axis]
            elif any(part[axis] != 1 for axis in old):
                return None
        shape = (*after, *part[len(whole) :])
        return Reshape(shape, _spec_for(self.spec, self.after, shape))


class Selection(Move):
    """A move that picks along one `axis`, and puts the axes `picked` in its place."""

    axis: int

    @property
    @abc.abstractmethod
    def picked(self) -> Shape: ...

    def on_mask(self, mask: np.ndarray) -> np.ndarray | None:
        return None

    def shape(self, before: Shape) -> Shape:
        return (*before[: self.axis], *self.picked, *before[self.axis + 1 :])

    def keeps(self, before: Shape, axis: int) -> int | None:
        return None if axis == self.axis else axis if axis < self.axis else axis + len(self.picked) - 1

    def for_part(self, whole: Shape, part: Shape) -> Move:
        if part[self.axis] == whole[self.axis]:
            return self
        return Reshape((*part[: self.axis], *[1] * len(self.picked), *part[self.axis + 1 :]))


@node
class Slice(Selection):
    axis: int = static()
    start: int = static()
    stop: int = static()

    @property
    def picked(self) -> Shape:
        return (self.stop - self.start,)

    def on(self, x: jax.Array) -> jax.Array:
        return (
            x if self.picked[0] == x.shape[self.axis] else jax.lax.slice_in_dim(x, self.start, self.stop, 1, self.axis)
        )

    def on_mask(self, mask: np.ndarray) -> np.ndarray:
        return mask.take(range(self.start, self.stop), self.axis)


@node
class DynamicSlice(Selection):
    """`start` is clamped, and never counts from the end."""

    axis: int = static()
    start: jax.Array
    size: int = static()

    @property
    def picked(self) -> Shape:
        return (self.size,)

    def on(self, x: jax.Array) -> jax.Array:
        start = self.start
        if x.dtype.itemsize == 1:
            # XLA widens small floats to slice them. In a loop it would widen all the layers beforehand, and keep them.
            x, start = jax.lax.optimization_barrier((x, start))
        return jax.lax.dynamic_slice_in_dim(x, start, self.size, self.axis, allow_negative_indices=False)


@node
class Take(Selection):
    """All `ids` are in range."""

    axis: int = static()
    ids: jax.Array
    spec: Spec = static()  # of the result, along explicit mesh axes

    @property
    def picked(self) -> Shape:
        return self.ids.shape

    def on(self, x: jax.Array) -> jax.Array:
        return with_spec(lambda x, ids: jnp.take(x, ids, self.axis, mode="clip"), self.spec, x, self.ids)

    def for_part(self, whole: Shape, part: Shape) -> Move:
        move = super().for_part(whole, part)
        spec = _spec_for(self.spec, self.shape(whole), self.shape(part))
        return dataclasses.replace(self, spec=spec) if move is self else move


def devices(mesh: Mesh | AbstractMesh, names: object) -> int:
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(names) if isinstance(name, str))


def fitted(sharding: NamedSharding, part: Shape) -> NamedSharding:
    """`sharding`, along the axes of a part that the devices divide."""
    pairs = zip(sharding.spec, part, strict=False)
    spec = (None if size == 1 or size % devices(sharding.mesh, names) else names for names, size in pairs)
    return sharding.update(spec=PartitionSpec(*spec))


@node
class Constrain(Move):
    """A sharding constraint, or with `is_explicit` a `reshard`."""

    sharding: NamedSharding = static()
    is_explicit: bool = static()

    def on(self, x: jax.Array) -> jax.Array:
        return (jax.sharding.reshard if self.is_explicit else jax.lax.with_sharding_constraint)(x, self.sharding)

    def for_part(self, whole: Shape, part: Shape) -> Move:
        return self if part == whole else Constrain(fitted(self.sharding, part), self.is_explicit)
