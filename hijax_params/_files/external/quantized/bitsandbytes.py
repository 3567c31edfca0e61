"""bitsandbytes: 4-bit weights (NF4 and FP4, whose scales may be quantized too), and the int8 of LLM.int8()."""

from __future__ import annotations

import json
import math

import numpy as np

from ....derived._codes import codes_named
from ...tensors import Tensor
from .tensor import Blocks, Group, QuantizedTensor, Settings, numbers

STATE = ".quant_state.bitsandbytes__"


def read(group: Group, settings: Settings) -> QuantizedTensor | None:
    for code_dtype in ("nf4", "fp4"):
        if STATE + code_dtype in group:
            return _four_bits(group, code_dtype)
    return _eight_bits(group) if "SCB" in group else None


def _eight_bits(group: Group) -> QuantizedTensor:
    """`SCB` is the largest magnitude in each row, whose code is 127."""
    codes, largest = group.take(""), group.take("SCB")
    if "_format" in group and numbers(group.take("_format")).any():
        raise ValueError("its int8 codes are in the tiles of a GPU. Save it again with a recent bitsandbytes")
    if codes.dtype != "int8" or len(codes.shape) != 2 or largest.shape != codes.shape[:1]:
        raise ValueError(f"its SCB of shape {largest.shape} does not fit {codes.dtype} codes of shape {codes.shape}")

    def fetch() -> Blocks:
        if (integers := numbers(codes)).min(initial=0) == -128:
            raise ValueError("a weight has the code -128, which bitsandbytes never writes. Use another copy")
        return Blocks(integers, numbers(largest, np.float32)[:, None] * np.float32(128 / 127))

    return QuantizedTensor.of(codes.shape, "int8", codes.shape[1], fetch)


def _four_bits(group: Group, code_dtype: str) -> QuantizedTensor:
    """Codes and blocks run through the flattened weight, and the first code of a byte is in its upper half."""
    packed, largest, table = group.take(""), group.take(".absmax"), group.take(".quant_map")
    is_nested = ".nested_absmax" in group or largest.dtype == "uint8"
    nested = (group.take(".nested_quant_map"), group.take(".nested_absmax")) if is_nested else None
    try:
        state = json.loads(numbers(group.take(STATE + code_dtype)).tobytes())
        shape, block = tuple(map(int, state["shape"])), int(state["blocksize"])
        nested_block, offset = (int(state["nested_blocksize"]), float(state["nested_offset"])) if nested else (1, 0)
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"its quant_state is damaged ({error!r}). Use another copy") from error
    size = math.prod(shape)
    if not (
        min(*shape or (0,), block, nested_block) > 0
        and 0 <= packed.nbytes - -(-size // 2) < 4  # FSDP stores the bytes as floats
        and largest.shape == (-(-size // block),)
        and (nested is None or [x.shape for x in nested] == [(256,), (-(-size // (block * nested_block)),)])
    ):
        raise ValueError(f"its codes or scales do not fit the shape {shape} in blocks of {block}. Use another copy")
    if table.shape != (16,) or not np.allclose(numbers(table, np.float32), codes_named(code_dtype).table, atol=4e-3):
        raise ValueError(f"its quant_map is not that of {code_dtype}. Dequantize it with the tool that wrote it")
    in_a_row = math.gcd(block, shape[-1])  # a block that crosses the end of a row is cut into equal pieces

    def fetch() -> Blocks:
        stored = numbers(packed).reshape(-1).view(np.uint8)
        codes = np.stack([stored >> 4, stored & 0xF], -1).reshape(-1)[:size]
        scales = numbers(largest, np.float32) if nested is None else _unnested(largest, *nested, nested_block, offset)
        scales = scales.repeat(block // in_a_row)[: size // in_a_row]
        return Blocks(codes.reshape(shape), scales.reshape(*shape[:-1], -1))

    return QuantizedTensor.of(shape, code_dtype, in_a_row, fetch)


def _unnested(codes: Tensor, table: Tensor, largest: Tensor, block: int, offset: float) -> np.ndarray:
    levels = numbers(table, np.float32)[numbers(codes)]
    return levels * numbers(largest, np.float32)[np.arange(len(levels)) // block] + np.float32(offset)
