"""8-bit floats with `weight_scale` or `weight_scale_inv`. Despite its name, the second also multiplies the codes."""

from __future__ import annotations

from ....derived._codes import is_small_float
from ...tensors import DTYPES
from .scales import Grid
from .tensor import Blocks, Group, QuantizedTensor, Settings, numbers


def read(group: Group, settings: Settings) -> QuantizedTensor | None:
    suffix = next((suffix for suffix in ("_scale_inv", "_scale") if suffix in group), None)
    dtype = group.members[""].dtype if "" in group else ""
    if suffix is None or not (dtype.startswith("float8") and dtype in DTYPES and is_small_float(DTYPES[dtype])):
        return None
    codes, scales = group.take(""), group.take(suffix)
    if "_zero_point" in group and numbers(group.take("_zero_point"), float).any():
        raise ValueError("its floats have zero points, which we do not read. Dequantize it with the tool that wrote it")
    grid = Grid.of(codes.shape, scales, settings)
    return QuantizedTensor.of(codes.shape, dtype, grid.block, lambda: Blocks(numbers(codes), grid.scales()))
