"""Tensors, whose numbers are fetched only when they are needed, and copying arrays to the host.

Nothing here changes a dtype or leaves a second copy of an array behind.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Shape, T
from .._param import Param, rules_of
from .._storage import storage_for
from ..constraints import Constraint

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

_CHUNK = 2**16  # entries that are checked at once, so that a check takes no room
_ALIGNMENT = 64  # JAX's CPU backend adopts a buffer that is aligned so, and copies any other


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array in a file or on its way to one.

    Attributes:
        fetch: reads or computes the numbers. A loader may keep a writeable NumPy result without copying it.
        is_weakly_typed: the tensor loads into any dtype without `cast`, as a Python number does.
        is_merged: the tensor is known to include an adapter's change.
    """

    dtype: str
    shape: Shape
    fetch: Callable[[], Array]
    is_weakly_typed: bool = False
    is_merged: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def tensor_of(array: Array, **options: bool) -> Tensor:
    return Tensor(array.dtype.name, array.shape, lambda: array, **options)


def type_text(dtype: object, shape: Shape) -> str:
    return f"{dtype}{list(shape)}"


def new_array(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialized host array that JAX can adopt without a copy."""
    count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(count + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.__array_interface__["data"][0] % _ALIGNMENT)


def require_numbers(leaf: T) -> T:
    """Return `leaf`, or raise if it has no numbers that could be saved."""
    if isinstance(leaf, Tracer):
        raise TypeError("the value is traced. Save outside jit, grad and other transforms.")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError("the value is only a shape, and has no numbers to save.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError("the array was donated or deleted. Save the tree that the step returned.")
    return leaf


def numbers_of(param: Param, constraint: Constraint | None) -> jax.Array:
    """`param.raw`, through `constraint` if there is one."""
    needs_work = constraint is not None or storage_for(rules_of(param)).packs_trainable
    return _computed(param, constraint) if needs_work else param.raw


@functools.partial(jax.jit, static_argnums=1)  # which fuses the steps, so that only the result is allocated
def _computed(param: Param, constraint: Constraint | None) -> jax.Array:
    return param.raw if constraint is None else constraint.forward(param.raw)


def check_range(array: Array, dtype: np.dtype) -> Array:
    """Return `array`, if converting it to `dtype` does nothing worse than round it."""
    if array.dtype == dtype:
        return array
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"a {array.dtype} value does not fit in {dtype}. Use its `.real`.")
    if isinstance(array, Tracer) or _largest(array.dtype) <= _largest(dtype) < math.inf:
        return array
    entries = to_host(array).reshape(-1)
    for numbers in np.split(entries, range(_CHUNK, entries.size, _CHUNK)):
        with np.errstate(invalid="ignore"):
            if jnp.issubdtype(dtype, jnp.inexact):
                numbers = numbers if numbers.dtype.isbuiltin == 1 else numbers.astype(np.float32)
                wrong = np.isfinite(numbers) & (abs(numbers) > np.float64(_largest(dtype)))
            else:
                wrong = numbers.astype(dtype) != numbers
        if wrong.any():
            raise ValueError(f"the number {numbers[wrong][0]} does not fit in {dtype}. Use a wider dtype.")
    return array


def _largest(dtype: np.dtype) -> float:
    """The largest finite number. It is infinite for integers, so that `check_range` always reads their entries."""
    return float(jnp.finfo(dtype).max) if jnp.issubdtype(dtype, jnp.inexact) else math.inf


def digest(array: np.ndarray) -> str:
    """The SHA-256 of the bytes of an array in C order, in hex."""
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()


def to_host(array: Array) -> np.ndarray:
    """The numbers in C order and native byte order."""
    if not isinstance(array, jax.Array):
        return np.asarray(array, DTYPES[array.dtype.name], order="C")
    # `np.asarray(array)` would cache its host copy for as long as the array lives.
    shards = list({str(shard.index): shard for shard in array.addressable_shards}.values())
    if sum(shard.data.size for shard in shards) < array.size:
        raise ValueError("an array is spread over several hosts. Save hp.to_state(tree) with Orbax instead.")
    if len(shards) == 1:
        return np.asarray(_from_device(shards[0]), order="C")
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = _from_device(shard)
    return whole


def _from_device(shard: jax.Shard) -> np.ndarray:
    return np.asarray(shard.data if shard.device.platform == "cpu" else jax.device_put(shard.data, may_alias=False))


def fits_jax(dtype: str) -> bool:
    """False for a 64-bit dtype while `jax_enable_x64` is off."""
    return dtype not in DTYPES or jax.dtypes.canonicalize_dtype(DTYPES[dtype]) == DTYPES[dtype]
