"""compressed-tensors: int8 weights, and 4-bit or 8-bit integers that are packed into int32, with any zero points."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ...._jax.types import Shape
from ...tensors import Tensor
from .scales import Grid, schemes
from .tensor import Blocks, Group, QuantizedTensor, Settings, numbers


def read(group: Group, settings: Settings) -> QuantizedTensor | None:
    if "_scale" not in group:
        return None
    if "" in group and group.members[""].dtype == "int8":
        codes = group.take("")
        return _affine(group, settings, codes.shape, 8, lambda: _unsigned(numbers(codes), 8))
    if "_packed" not in group or group.members["_packed"].dtype != "int32":
        return None
    packed, shape = group.take("_packed"), tuple(numbers(group.take("_shape"), int).ravel().tolist())
    bits = _bits(packed, shape, settings)
    return _affine(group, settings, shape, bits, lambda: _unpacked(numbers(packed), bits, shape[-1]))


def _bits(packed: Tensor, shape: Shape, settings: Settings) -> int:
    """The width of the packed codes, from their shape and from the config."""
    stated = {scheme.get("num_bits") for scheme in schemes(settings)}
    fitting = [
        bits
        for bits in range(1, 9)
        if shape[1:] and packed.shape == (*shape[:-1], -(-shape[-1] * bits // 32)) and (bits in stated or not stated)
    ]
    if fitting not in ([4], [8]):
        raise ValueError(
            f"its packed codes of shape {packed.shape} have {' or '.join(map(str, fitting)) or 'no whole number of'} "
            f"bits for the shape {shape}, but we read 4 and 8. Keep its config.json beside it, or dequantize it"
        )
    return fitting[0]


def _affine(
    group: Group, settings: Settings, shape: Shape, bits: int, codes: Callable[[], np.ndarray]
) -> QuantizedTensor:
    """A weight of integer codes. `codes()` gives them unsigned, so that the middle one, `half`, stands for zero."""
    grid, half = Grid.of(shape, group.take("_scale"), settings), 2 ** (bits - 1)
    points = group.take("_zero_point") if "_zero_point" in group else None
    if points is None and {scheme.get("symmetric") for scheme in schemes(settings)} == {False}:
        raise ValueError("its 'zero_point' is missing. Pass the whole checkpoint")

    def zero_points() -> np.ndarray:
        if points is None:
            return np.full(grid.counts, half)
        if points.dtype == "int32":  # these are packed along the rows
            return _unpacked(numbers(points).swapaxes(-1, -2), bits, grid.counts[-2]).swapaxes(-1, -2)
        return _unsigned(numbers(points, np.int8), bits)

    # Our int8 has no -128, which this format uses.
    code_dtype = "int4" if bits == 4 and points is None else f"uint{bits}"

    def fetch() -> Blocks:
        levels = None if code_dtype == "int4" else grid.by_row((zero_points() / half).astype(jnp.bfloat16))
        return Blocks(codes(), grid.scales(half), levels)

    return QuantizedTensor.of(shape, code_dtype, grid.block, fetch)


def _unsigned(integers: np.ndarray, bits: int) -> np.ndarray:
    return integers.view(np.uint8) + np.uint8(2 ** (bits - 1))  # it wraps around


def _unpacked(words: np.ndarray, bits: int, size: int) -> np.ndarray:
    """The first code of a word is in its lowest bits."""
    codes = np.ascontiguousarray(words, "<i4").view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 0xF, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return codes[..., :size]
