"""What quantized weights are read into: tensors of real values that can also give their codes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...._jax.types import Shape
from ....derived import Quantized
from ....derived._codes import codes_named
from ...tensors import Tensor, new_array, to_host

Settings = Mapping[str, Any]  # the `quantization_config` of the model's config.json, or nothing


class Blocks(NamedTuple):
    """A weight is `(level of its code - zero point) * scale`. Blocks run along the last axis."""

    codes: np.ndarray  # in the weight's shape, as `Codes.rounded` gives them
    scales: np.ndarray  # one for each block
    zero_points: np.ndarray | None = None  # one for each block, if the format has them


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedTensor(Tensor):
    """A weight that another tool quantized."""

    code_dtype: str
    block: int
    fetch_blocks: Callable[[], Blocks]

    @classmethod
    def of(cls, shape: Shape, code_dtype: str, block: int, fetch_blocks: Callable[[], Blocks]) -> QuantizedTensor:
        """The values have no dtype of their own, so the tensor loads into any float without `cast`."""
        fetch = functools.partial(_values, fetch_blocks, code_dtype, block)
        return cls("float32", shape, fetch, True, code_dtype=code_dtype, block=block, fetch_blocks=fetch_blocks)


def _values(fetch_blocks: Callable[[], Blocks], code_dtype: str, block: int) -> np.ndarray:
    codes, scales, zero_points = fetch_blocks()
    values = new_array(codes.shape, np.dtype(np.float32))
    table = codes_named(code_dtype).table
    for index in np.ndindex(codes.shape[:-1]):  # by rows, so that nothing else has the size of the weight
        levels = table[codes[index].view(np.uint8)]
        if zero_points is not None:
            levels -= zero_points[index].repeat(block)[: len(levels)]
        values[index] = levels * scales[index].repeat(block)[: len(levels)]
    return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class NativeTensor(Tensor):
    """A weight that `hp.quantize` made, for a tree that has a plain weight there or codes of another kind."""

    formula: Quantized
    parts: Mapping[str, Tensor]

    @classmethod
    def of(cls, formula: Quantized, parts: Mapping[str, Tensor]) -> NativeTensor:
        def fetch() -> jax.Array:
            return formula(**{name: jnp.asarray(part.fetch()) for name, part in parts.items()})

        value = jax.eval_shape(formula, **{name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in parts.items()})
        return cls(value.dtype.name, value.shape, fetch, formula=formula, parts=parts)


class Group:
    """A tensor and those whose names continue its name, as `weight_scale` continues `weight`.

    It records which of them a format has taken, so that none that changes the meaning of the codes is overlooked.
    """

    def __init__(self, members: Mapping[str, Tensor]) -> None:
        self.members = members  # by the rest of their names
        self.taken: set[str] = set()

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.members

    def take(self, suffix: str) -> Tensor:
        """The member whose name ends in `suffix`, which is then recorded as read."""
        if suffix not in self.members:
            raise ValueError(f"its {suffix.lstrip('._') or 'codes'!r} is missing. Pass the whole checkpoint")
        self.taken.add(suffix)
        return self.members[suffix]


def numbers(tensor: Tensor, dtype: type | None = None) -> np.ndarray:
    return np.asarray(to_host(tensor.fetch()), dtype)
