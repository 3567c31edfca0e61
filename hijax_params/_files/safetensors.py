"""The safetensors container: eight bytes of length, a JSON header, and the tensors' bytes.

It is read and written here, one tensor at a time. The safetensors library needs all tensors on the host at once to
write, and its NumPy reader lacks the 8-bit floats. The tests check each against the other.
"""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from .._jax.types import Shape
from .._trees import paths as _paths
from . import jsonio
from .errors import damaged, refuse_other_formats
from .tensors import DTYPES, Tensor, new_array, to_host

MAX_RANK = 32
METADATA = "__metadata__"
# transformers 4 and accelerate refuse a file without a format that they know. Any other makes them convert the tensors.
FORMAT = {"format": "pt"}
_F4 = "float4_e2m1fn"  # two entries in a byte, the first in its low bits

# fmt: off
_CODES = {
    "bool": "BOOL", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "complex64": "C64", _F4: "F4",
}
# fmt: on
_DTYPE_OF = {code: dtype for dtype, code in _CODES.items()}

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Sizes = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_RANK)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Sizes
    data_offsets: tuple[Count, Count]


def check_shape(name: str, shape: Sequence[int]) -> Shape:
    # The size of an empty array says nothing of its other axes, which NumPy and XLA multiply all the same.
    if math.prod(filter(None, shape)) >= 2**56:
        raise damaged(f"the shape of {name!r} is too large")
    return tuple(shape)


def stored_as(dtype: str, shape: Shape) -> tuple[str, Shape]:
    """The dtype and shape under which these bytes are stored. They differ where safetensors lacks the dtype."""
    if dtype == "complex128":
        return "float64", (*shape, 2)
    return dtype if dtype in _CODES and (dtype != _F4 or is_packed(dtype, shape)) else "uint8", shape


def is_packed(dtype: str, shape: Shape) -> bool:
    return dtype == _F4 and bool(shape) and shape[-1] % 2 == 0


def reinterpreted(stored: Tensor, dtype: str, shape: Shape) -> Tensor | None:
    """The inverse of `stored_as`. None if `stored` cannot be a tensor of this dtype and shape."""
    if (stored.dtype, stored.shape) == (dtype, shape):
        return stored
    if (stored.dtype, stored.shape) != (("uint8", shape) if dtype == _F4 else stored_as(dtype, shape)):
        return None
    return Tensor(dtype, shape, lambda: stored.fetch().reshape(-1).view(DTYPES[dtype]).reshape(shape))


def stored_bytes(dtype: str, shape: Shape) -> int:
    return math.prod(shape) // 2 if is_packed(dtype, shape) else math.prod(shape) * DTYPES[dtype].itemsize


def write(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a whole file, fetching one tensor at a time."""
    # The widest dtypes go first, which aligns every tensor for readers that map the file into memory.
    names = sorted(tensors, key=lambda name: -DTYPES[tensors[name].dtype].itemsize)
    header: dict[str, Any] = {METADATA: FORMAT | dict(metadata)}
    end = 0
    for name in names:
        dtype, shape = stored_as(tensors[name].dtype, tensors[name].shape)
        start, end = end, end + stored_bytes(dtype, shape)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % 8)
    try:
        jsonio.check_size(encoded, "header")
    except ValueError as error:
        raise ValueError(f"the tree cannot be saved: {error} Stack small arrays, or save it in parts.") from None
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for name in names:
        with _paths.at(name):
            file.write(_to_bytes(to_host(tensors[name].fetch())).data)


def _to_bytes(array: np.ndarray) -> np.ndarray:
    data = array.reshape(-1).view(np.uint8)
    return data[::2] & 15 | data[1::2] << 4 if is_packed(array.dtype.name, array.shape) else data


def could_be_one(file: BinaryIO) -> bool:
    """Whether the file begins with the length of a header, whose high bytes are zero. No text has four such bytes."""
    file.seek(4)
    return file.read(4) == bytes(4)


def read(file: BinaryIO) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata, once the header fits the file's size. Fetching needs the file open."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    prefix = file.read(200)
    length = int.from_bytes(prefix[:8], "little")
    if len(prefix) < 9:
        raise ValueError(f"it has only {size} bytes, so it is truncated or not a safetensors file.")
    if prefix[8:].lstrip()[:1] not in (b"{", b""):
        refuse_other_formats(prefix)
        raise ValueError(
            f"it is not a safetensors file: it begins with {prefix[:9]!r}. Read it with the tool that wrote it."
        )
    if length > jsonio.MAX_BYTES:
        refuse_other_formats(prefix)
        raise ValueError(f"its header claims {length:,} bytes, and the limit is {jsonio.MAX_BYTES:,}.")
    if 8 + length > size:
        raise _truncated(size, 8 + length)
    file.seek(8)
    header = jsonio.parse_json(file.read(length), "header")
    metadata = jsonio.checked(header.pop(METADATA, None), dict[str, str] | None, "its metadata") or {}

    tensors, spans = {}, []
    for name, fields in header.items():
        entry = jsonio.checked(fields, _Entry, f"its entry {name!r:.200}")
        # A tensor that JAX has no dtype for is no obstacle until it is wanted. It keeps its code, in quotes.
        dtype = _DTYPE_OF.get(entry.dtype, repr(entry.dtype[:40]))
        shape, (start, end) = check_shape(name, entry.shape), entry.data_offsets
        tensors[name] = Tensor(dtype, shape, functools.partial(_fetch, file, 8 + length + start, dtype, shape))
        needed = math.prod(shape) / 2 if dtype == _F4 else tensors[name].nbytes if dtype in DTYPES else abs(end - start)
        if end - start != needed:
            raise damaged(f"{name!r} has {end - start} bytes, but its dtype and shape need {needed}")
        spans.append((start, end, name))
    position = 0
    for start, end, name in sorted(spans):
        if start != position:
            raise damaged(f"{name!r} does not begin where the tensor before it ends")
        position = end
    if 8 + length + position > size:
        raise _truncated(size, 8 + length + position)
    if 8 + length + position < size:
        raise damaged(f"{size - 8 - length - position:,} bytes follow the last tensor")
    return tensors, metadata


def readable(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, or raise if JAX has no dtype for it."""
    if tensor.dtype.startswith(("'", '"')):
        raise ValueError(
            f"{name!r} has the dtype {tensor.dtype}, which is not one of {', '.join(_DTYPE_OF)}. "
            "hp.load_weights can skip it, with rename=."
        )
    return tensor


def _fetch(file: BinaryIO, offset: int, dtype: str, shape: Shape) -> np.ndarray:
    array = new_array(shape, DTYPES[dtype])
    whole = array.reshape(-1).view(np.uint8)
    data = np.empty(whole.size // 2, np.uint8) if dtype == _F4 else whole
    file.seek(offset)
    if file.readinto(data) != data.size:  # type: ignore[attr-defined]
        raise ValueError("the file was truncated while it was being read.")
    if dtype == "bool" and data.max(initial=0) > 1:
        raise damaged("a boolean is neither 0 nor 1")
    if dtype == _F4:
        whole[::2], whole[1::2] = data & 15, data >> 4
    return array


def _truncated(size: int, needed: int) -> ValueError:
    return ValueError(f"it is truncated: it has {size:,} bytes and needs {needed:,}. Copy or download it again.")
