"""The moves into the body of a `scan` or a `shard_map`.

JAX itself slices the arrays that enter a body. So these moves only leave a placeholder for each array in the structure,
and the rule for the body replaces it with what JAX passes in.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from .._jax.sharding import explicit_spec
from .._jax.types import Shape
from .._rules.hold import select
from .moves import Move, Selection, Slice, devices, fitted


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """The placeholder for the piece of `array`, of this `shape`, that the body will get."""

    array: jax.Array
    shape: Shape
    spec: PartitionSpec | None = None


class IntoBody(Move):
    """A move into a body. Its `on` gives an Operand, on which nothing can be computed until the body replaces it."""


@dataclasses.dataclass(frozen=True)
class Layers(Selection, IntoBody):
    """Into a `scan` over the layers from `start` to `stop`."""

    start: int
    stop: int
    axis = 0

    @property
    def picked(self) -> Shape:
        return ()

    @functools.cached_property
    def index(self) -> Any:
        """The number of the layer."""
        return Operand(jnp.arange(self.start, self.stop), ())

    def on(self, x: jax.Array) -> Any:
        is_part = self.stop - self.start < len(x) and jnp.issubdtype(x.dtype, jnp.inexact)
        run = _run_of(self.start, self.stop, x) if is_part else Slice(0, self.start, self.stop).on(x)
        return Operand(run, x.shape[1:])

    def on_mask(self, mask: np.ndarray) -> np.ndarray:
        return mask[self.start : self.stop].any(0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_of(start: int, stop: int, stack: jax.Array) -> jax.Array:
    return jax.lax.slice_in_dim(stack, start, stop)


@_run_of.defjvp
def _run_of_jvp(
    start: int, stop: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The tangent's slice is written as a sum, whose transpose XLA fuses into the optimizer's update.

    The transpose of a slice is a pad, for which XLA would build a gradient of the size of the whole stack.
    """
    (tangent,), size = tangents, stop - start
    layers = np.arange(len(tangent)).reshape(-1, *[1] * (tangent.ndim - 1))
    widths = [(-start % size, (stop - len(tangent)) % size), *[(0, 0)] * (tangent.ndim - 1)]
    aligned = jnp.pad(select((start <= layers) & (layers < stop), tangent), widths)
    runs = aligned.reshape(len(aligned) // size, size, *tangent.shape[1:])
    return _run_of(start, stop, *primals), jax.lax.reduce_sum(runs, [0])


@dataclasses.dataclass(frozen=True)
class Shard(IntoBody):
    """Into a `shard_map`."""

    sharding: NamedSharding

    def on(self, x: jax.Array) -> Any:
        mesh, spec = self.sharding.mesh, self.sharding.spec
        if mesh.explicit_axes and set(jax.tree.leaves(tuple(spec))) <= set(mesh.explicit_axes):
            x = jax.sharding.reshard(x, self.sharding) if any(spec) and explicit_spec(x) != tuple(spec) else x
        return Operand(x, self.shape(np.shape(x)), spec)

    def on_mask(self, mask: np.ndarray) -> np.ndarray | None:
        return None if any(self.sharding.spec) else mask

    def shape(self, before: Shape) -> Shape:
        spec = (*self.sharding.spec, *[None] * len(before))
        return tuple(size // devices(self.sharding.mesh, names) for size, names in zip(before, spec, strict=False))

    def keeps(self, before: Shape, axis: int) -> int | None:
        return axis if self.shape(before)[axis] == before[axis] else None

    def for_part(self, whole: Shape, part: Shape) -> Move:
        return Shard(fitted(self.sharding, part))
