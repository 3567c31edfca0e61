"""The loader, through which every file is read into a tree.

A load has two phases. First a planner compares the headers with the tree, and gives the loader its problems and its
reads: `checkpoints/deserialize.py` plans by a manifest, and `external/matching.py` by the names of the tensors. If
there are no problems, the loader then runs the reads. These must stay true:

- The tensors pass through the host one at a time.
- Each array goes to the sharding of the leaf that it replaces.
- No Ref is written until every read has succeeded.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from .._jax.tracing import Tracer
from .._jax.types import Shape, T
from .._param import Edits, Param
from .._param import like as stand_in
from .._trees import paths as _paths
from .tensors import Array

Build = Callable[[], Any]  # makes a leaf or a subtree of the result

_SMALL_BYTES, _LARGE_BYTES = 2**14, 2**20
_PUTS_PER_COMPILATION = 100


@dataclasses.dataclass(slots=True)
class Step:
    """A `Build` that runs once, however often it is called, and names its path in its errors."""

    path: str
    build: Build | None
    result: object = None

    def __call__(self) -> Any:
        if self.build is not None:
            with _paths.at(self.path):
                self.result, self.build = self.build(), None
        return self.result


class Loader:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.reads: list[tuple[int, Step]] = []  # each with its size
        self.edits = Edits()
        self._small_arrays = collections.Counter[tuple[Shape, np.dtype]]()

    def run(self, build: Callable[[], T]) -> T:
        """Run the reads, then `build`, which puts their results together, and then write the Refs."""
        with self.edits:
            # Converting an array takes room, of which there is most before the others are loaded.
            for _, read in sorted(self.reads, key=lambda sized: -sized[0]):
                read()
            return build()

    def put(self, like: object, array: Array) -> Any:
        """Return what takes the place of `like`, which is a Ref, an array or a shape, once it holds `array`."""
        return self.edits.put(like, self.to_device(array, sharding_of(like)))

    def to_device(self, array: Array, sharding: Sharding | None) -> jax.Array:
        is_numpy = isinstance(array, np.ndarray)
        if is_numpy and sharding is None and array.nbytes <= _SMALL_BYTES:
            # A compiled identity is five times as fast as `device_put` here, once enough arrays share its compilation.
            self._small_arrays[kind := (array.shape, array.dtype)] += 1
            if self._small_arrays[kind] > _PUTS_PER_COMPILATION and jax.sharding.get_abstract_mesh().empty:
                return _identity(array)
        placed = jax.device_put(array, sharding)
        if isinstance(placed, Tracer):
            return placed
        # On a CPU the result borrows NumPy's memory and cannot be donated, so the first step would copy the whole
        # model. A sharded array is left as it is, because all its shards would be copied at once.
        if is_numpy and array.nbytes > _LARGE_BYTES and [device.platform for device in placed.devices()] == ["cpu"]:
            placed = jax.device_put(placed, may_alias=False)
        return placed.block_until_ready()  # waiting frees each host buffer before the next one is read


_identity = jax.jit(lambda array: array)


def sharding_of(like: object) -> Sharding | None:
    """Where an array that stands in for `like` must go, or None if it is free to follow the computation."""
    like = stand_in(like) if isinstance(like, Param) else like
    if isinstance(like, Tracer | jax.Array):
        return like.sharding if not isinstance(like, Tracer) and like.committed else None
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` knows the axes but not the devices
        return None if mesh.empty or sharding.mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    return sharding
