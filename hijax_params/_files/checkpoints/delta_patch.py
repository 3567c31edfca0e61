"""Patches: the rows in which an array differs from a reference, bit for bit.

A *row* is what is left after some leading axes: a layer of a stack, a row of a table, or one entry. The depth that
takes the fewest bytes is used.
"""

from __future__ import annotations

import collections
import dataclasses
import math

import numpy as np

from ..._jax.types import Shape
from ..errors import damaged
from ..tensors import new_array

_OVERHEAD = 64  # in bytes: a patch that saves less is not worth its two tensors
_SAMPLES = 64


@dataclasses.dataclass(frozen=True)
class Patch:
    at: np.ndarray  # the numbers of the rows, or as uint8 one bit for each row
    shape: Shape  # of the new rows. If they are all alike there is only one
    nbytes: int  # 0 if nothing differs


def bits(array: np.ndarray) -> np.ndarray:
    """A view of the entries as bits, in which NaN equals itself and -0 is not 0."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


def common_entry(array: np.ndarray) -> bytes | None:
    """The bytes of the entry that fills a quarter of a sample of `array`, or None if no entry does.

    The sample steps by the golden ratio, so that it follows no period of the array.
    """
    places = (np.arange(_SAMPLES) * 0.6180339887498949 % 1 * array.size).astype(np.int64)
    entries = bits(array).reshape(-1)[places].view(f"V{array.itemsize}").tolist()
    ((entry, count),) = collections.Counter(entries).most_common(1)
    return entry if count >= _SAMPLES / 4 else None


def between(array: np.ndarray, reference: np.ndarray) -> Patch:
    """The smallest patch that makes `array` from `reference`, which has the same shape or is one entry."""
    changed, best = np.atleast_1d(bits(array) != bits(reference)), None
    if not changed.any():
        return Patch(np.zeros(0, np.uint32), (0,), 0)
    array = np.atleast_1d(array)
    for depth in range(array.ndim, 0, -1):
        row = array.shape[depth:]
        count = int(np.count_nonzero(changed))
        kept = 1 if _are_alike(bits(array), changed) else count
        index = np.dtype(np.uint32 if changed.size <= 2**32 else np.uint64)
        nbytes = _OVERHEAD + min(count * index.itemsize, -(-changed.size // 8)) + kept * math.prod(row) * array.itemsize
        if best is None or nbytes <= best.nbytes:
            is_sparse = count * index.itemsize < changed.size / 8
            best = Patch(
                np.flatnonzero(changed).astype(index) if is_sparse else np.packbits(changed), (kept, *row), nbytes
            )
        changed = np.asarray(changed.any(-1))
    assert best is not None
    return best


def _are_alike(array: np.ndarray, chosen: np.ndarray) -> bool:
    """Whether the chosen rows are equal, as the True entries of a mask and the zeros of a pruned weight are."""
    first = array[np.unravel_index(chosen.argmax(), chosen.shape)]
    return not np.any(array != first, where=chosen.reshape(chosen.shape + (1,) * (array.ndim - chosen.ndim)))


def rows_of(array: np.ndarray, patch: Patch) -> np.ndarray:
    """The rows of `array` that `patch` stores."""
    table = array.reshape(-1, *patch.shape[1:])
    chosen = _chosen(patch.at, len(table))
    return table[chosen] if patch.shape[0] > 1 else table[[chosen.argmax() if chosen.dtype == bool else chosen[0]]]


def resized(reference: np.ndarray, shape: Shape) -> np.ndarray:
    """A new array that begins with `reference` along each axis, as a table does that has grown. The rest is zero."""
    array = new_array(shape, reference.dtype)
    if reference.ndim and reference.shape != shape:
        array.reshape(-1).view(np.uint8)[...] = 0
    common = tuple(slice(min(sizes)) for sizes in zip(reference.shape, shape, strict=False))
    bits(array)[common] = bits(reference)[common]
    return array


def apply(array: np.ndarray, at: np.ndarray, rows: np.ndarray) -> None:
    """Write the rows of a patch into `array`, after checking that they fit it."""
    row, depth = rows.shape[1:], array.ndim - rows.ndim + 1
    if rows.dtype != array.dtype or not (rows.ndim and array.size and depth >= 0 and array.shape[depth:] == row):
        raise damaged("the rows of a patch are not those of its tensor")
    table = array.reshape(-1, *row)
    if (
        at.ndim != 1
        or at.dtype.kind != "u"
        or (at.size != -(-len(table) // 8) if at.itemsize == 1 else (at >= len(table)).any())
    ):
        raise damaged("a patch points outside its tensor")
    chosen = _chosen(at, len(table))
    if len(rows) not in (1, np.count_nonzero(chosen) if chosen.dtype == bool else len(chosen)):
        raise damaged("a patch has the wrong number of rows")
    bits(table)[chosen] = bits(rows)


def _chosen(at: np.ndarray, count: int) -> np.ndarray:
    """An index for `count` rows, from either form of `Patch.at`."""
    return np.unpackbits(at, count=count).view(bool) if at.itemsize == 1 else at
