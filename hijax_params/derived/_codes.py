"""The kinds of codes of a quantized weight: how a number is rounded to a code, and how codes are stored and read.

A code's *level* is the number that it stands for before scaling. All functions here get arrays that are cut into
blocks, in which `axis` runs within a block.

`jax.grad` refuses integers, so integer codes are bytes that are bit-cast to `BYTE`. Its 256 patterns survive the
addition of zero and a cast to a wider float, but one of them is NaN. What must stay true: that one is never stored.
"""

from __future__ import annotations

import abc
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

BYTE = np.dtype(jnp.float8_e4m3fnuz)
_NAN = 0x80
_ALL_BYTES = np.arange(256, dtype=np.uint8)
_MAX_KEYED_BYTES = 128  # in one block. See `_keyed`

Parts = dict[str, jax.Array]


class Codes(abc.ABC):
    dtype: np.dtype = BYTE  # of the stored array
    per_entry = 1  # codes in one entry of that array
    max_block: float = math.inf
    table: np.ndarray  # the level of each code that `rounded` gives, by its byte
    largest: float  # the level that the largest weight of a block gets
    zero_point: float | None = None  # for unsigned codes, the level that `rounded` gives to zero

    def allows(self, block: int) -> bool:
        return block % self.per_entry == 0 and block <= self.max_block

    @abc.abstractmethod
    def rounded(self, levels: jax.Array) -> jax.Array:
        """The nearest codes, one in each entry."""

    @abc.abstractmethod
    def stored(self, codes: jax.Array, axis: int) -> Parts:
        """The parts that hold these codes."""

    @abc.abstractmethod
    def levels(self, parts: Parts, axis: int) -> jax.Array:
        """The levels of the stored codes in float32, one in each entry."""


class _Floats(Codes):
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.largest = dtype, float(jnp.finfo(dtype).max)
        self.table = _ALL_BYTES.view(dtype).astype(np.float32)

    def rounded(self, levels: jax.Array) -> jax.Array:
        return levels.astype(self.dtype)

    def stored(self, codes: jax.Array, axis: int) -> Parts:
        return {"codes": codes}

    def levels(self, parts: Parts, axis: int) -> jax.Array:
        return parts["codes"].astype(jnp.float32)


class _Int8(Codes):
    """The integers from -127 to 127 as sign and magnitude, which leaves out the NaN and keeps the order of `BYTE`.

    Their levels are 128ths, so that a scale has the size of the weights and survives any cast that they survive.
    """

    table, largest = _ALL_BYTES.view(np.int8) / np.float32(128), 127 / 128

    def rounded(self, levels: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(levels * 128), -127, 127).astype(jnp.int8)

    def stored(self, codes: jax.Array, axis: int) -> Parts:
        magnitudes = jnp.abs(codes).astype(jnp.uint8)
        return {"codes": _as_floats(jnp.where(codes < 0, magnitudes | 0x80, magnitudes))}

    def levels(self, parts: Parts, axis: int) -> jax.Array:
        stored = _as_bytes(parts["codes"], jnp.int8)  # the sign bit counts -128 here
        integers = jnp.where(stored < 0, -128 - stored, stored)
        return jnp.where(stored == -128, jnp.nan, integers.astype(jnp.float32) / 128)


class _Uint8(Codes):
    """The integers from 0 to 255, in 128ths."""

    table, largest = _ALL_BYTES / np.float32(128), 127 / 128
    zero_point, max_block = 1.0, _MAX_KEYED_BYTES

    def rounded(self, levels: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(levels * 128) + 128, 0, 255).astype(jnp.uint8)

    def stored(self, codes: jax.Array, axis: int) -> Parts:
        return _keyed(codes, axis)

    def levels(self, parts: Parts, axis: int) -> jax.Array:
        return _unkeyed(parts).astype(jnp.float32) / 128


class _Nibbles(Codes):
    """Four-bit indices into a `table` of levels. Two neighbours share a byte, with the first in its lower half."""

    per_entry, max_block = 2, 2 * _MAX_KEYED_BYTES

    def __init__(self, table: object, zero_point: float | None = None) -> None:
        self.table, self.zero_point = np.array(table, np.float32), zero_point
        self.largest = float(self.table.max()) - (zero_point or 0)

    def rounded(self, levels: jax.Array) -> jax.Array:
        order = np.argsort(self.table).astype(np.uint8)
        ascending = self.table[order] - np.float32(self.zero_point or 0)
        codes = jnp.full(levels.shape, order[0])
        for code, midpoint in zip(order[1:], (ascending[:-1] + ascending[1:]) / 2, strict=True):
            codes = jnp.where(levels > midpoint, code, codes)
        return codes

    def stored(self, codes: jax.Array, axis: int) -> Parts:
        first, second = (jax.lax.slice_in_dim(codes, start, None, 2, axis) for start in (0, 1))
        return _keyed(first | second << 4, axis)

    def levels(self, parts: Parts, axis: int) -> jax.Array:
        # One lookup gives both levels of a byte. On a CPU, two lookups and interleaving take up to five times as long.
        table = jnp.asarray(self.table[np.stack([_ALL_BYTES & 0x0F, _ALL_BYTES >> 4], 1)])
        pairs = table.at[_unkeyed(parts)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jax.lax.collapse(jnp.moveaxis(pairs, -1, axis + 1), axis, axis + 2)


def _as_floats(stored: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(stored, BYTE)


def _as_bytes(part: jax.Array, dtype: DTypeLike = jnp.uint8) -> jax.Array:
    return jax.lax.bitcast_convert_type(part.astype(BYTE), dtype)  # a map may have widened it


def _keyed(stored: jax.Array, axis: int) -> Parts:
    """Bytes of any value, XORed with a key for each block that turns none of them into the NaN.

    A block has at most 128 bytes, so it lacks one of the 129 values from 0xFF down. Its key turns that into the NaN.
    """

    def is_present(candidates: jax.Array) -> jax.Array:
        return (stored == candidates).any(axis, keepdims=True)

    def next_candidates(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        candidates = state[0] - state[1].astype(jnp.uint8)
        return candidates, is_present(candidates)

    first = jnp.full_like(jax.lax.slice_in_dim(stored, 0, 1, axis=axis), 0xFF)
    absent, _ = jax.lax.while_loop(lambda state: state[1].any(), next_candidates, (first, is_present(first)))
    keys = absent ^ _NAN
    return {"codes": _as_floats(stored ^ keys), "keys": _as_floats(keys)}


def _unkeyed(parts: Parts) -> jax.Array:
    return _as_bytes(parts["codes"]) ^ _as_bytes(parts["keys"])


# The quantiles of a normal distribution that QLoRA defines (arXiv:2305.14314), and bitsandbytes' own 4-bit float.
# fmt: off
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]
# fmt: on
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12

# The names are part of the checkpoint format.
_INTEGERS = {
    "int8": _Int8(),
    "uint8": _Uint8(),
    "int4": _Nibbles(np.arange(-8, 8) / 8),
    "uint4": _Nibbles(np.arange(16) / 8, zero_point=1.0),
    "nf4": _Nibbles(_NF4),
    "fp4": _Nibbles(_FP4),
}


def is_small_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1 and jnp.finfo(dtype).min < 0)


@functools.cache
def codes_named(name: str) -> Codes:
    return _INTEGERS.get(name) or _Floats(jnp.dtype(name))
