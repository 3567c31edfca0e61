"""Tensors: arrays whose numbers are fetched when their turn comes, and the moves between host and devices.

No move changes a dtype, and none leaves a second copy behind.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from .._jax.types import Shape

# fmt: off
_NAMES = (
    "bool", "int2", "int4", "int8", "int16", "int32", "int64", "uint2", "uint4", "uint8", "uint16", "uint32", "uint64",
    "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "bfloat16", "float16", "float32", "float64",
    "complex64", "complex128",
)
# fmt: on
DTYPES = {name: np.dtype(getattr(jnp, name)) for name in _NAMES}

Array = jax.Array | np.ndarray

_ALIGNMENT = 64  # JAX's CPU backend adopts a buffer that is aligned so, and copies any other


@dataclasses.dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: Shape
    fetch: Callable[[], Array]  # a NumPy result is the caller's to keep when loading, and the user's own when saving

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def text(dtype: object, shape: Shape) -> str:
    return f"{dtype}{list(shape)}"


def new_bytes(count: int) -> np.ndarray:
    buffer = np.empty(count + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + count]


def to_host(array: Array) -> np.ndarray:
    """The numbers in C order and native byte order."""
    if not isinstance(array, jax.Array):
        return np.asarray(array, DTYPES[array.dtype.name], order="C")
    if not array.is_fully_addressable:
        raise ValueError("an array is spread over several hosts. Save hp.to_state(tree) with Orbax instead.")
    # `np.asarray(array)` would cache its host copy for as long as the array lives.
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    if len(shards) == 1:
        return np.asarray(_from_device(shards[0]), order="C")
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = _from_device(shard)
    return whole


def _from_device(shard: jax.Shard) -> np.ndarray:
    return np.asarray(shard.data if shard.device.platform == "cpu" else jax.device_put(shard.data, may_alias=False))


def fits_jax(dtype: str) -> bool:
    return jax.dtypes.canonicalize_dtype(DTYPES[dtype]) == DTYPES[dtype]


def sharding_of(like: object) -> Sharding | None:
    """Where an array that stands in for `like` must go, or None if it is free to follow the computation."""
    if isinstance(like, jax.Array):
        return like.sharding if like.committed else None
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` knows the axes but not the devices
        return None if mesh.empty or sharding.mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    return sharding


def to_device(array: Array, sharding: Sharding | None) -> jax.Array:
    # Waiting frees each host buffer before the next one is read.
    return jax.device_put(array, sharding).block_until_ready()
