"""A quantized weight: 8-bit or 4-bit codes, with a scale for each block. `_codes.py` has the kinds of codes."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.runtime_error import raise_if
from .._jax.sharding import explicit_spec, placed_like, spec_of, with_spec
from .._jax.types import Shape, Shaped
from .._param import Derived, Param
from .._rules.formula import Formula
from .._trees import paths as _paths
from ._codes import BYTE, Codes, Parts, codes_named

_SCALE = jnp.bfloat16  # it has the range of float32 in half the bytes


@dataclasses.dataclass(frozen=True)
class Quantized(Formula, name="quantized"):
    """The function of a quantized weight: the level of each code, less any zero point, times the scale of its block.

    - Blocks are `block` consecutive weights along one axis. The last one lacks `padding` weights.
    - `codes` has the weight's shape, except that two 4-bit integers along that axis share an entry.
    - `scales`, and `keys` and `zero_points` where the codes need them, have one entry for each block.

    So `scan`, `vmap` and a sharding split all parts alike along any other axis.
    """

    dtype: str
    code_dtype: str
    block: int
    axis: int  # from the end, at the time of quantizing
    is_odd: bool = False  # whether the last entry of `codes` along that axis holds one 4-bit code, and not two
    padding: int = dataclasses.field(default=0, compare=False)  # only checked. Version 0.1 did not record it
    was_pruned: bool = dataclasses.field(default=False, compare=False, repr=False)  # only for an error of `hp.lora`

    frozen_because = "a quantized weight cannot train. Adapt it with hp.lora, or make it a Param again with hp.merge."

    @classmethod
    def along(cls, axis: int, weight: Shaped | Param, code_dtype: str, block: int) -> Quantized:
        size = weight.shape[axis]
        is_odd = size % codes_named(code_dtype).per_entry == 1
        return cls(weight.dtype.name, code_dtype, block, axis, is_odd, -size % block)

    @property
    def label(self) -> str:
        return self.code_dtype

    @property
    def kind(self) -> Codes:
        return codes_named(self.code_dtype)

    def astype(self, dtype: DTypeLike) -> Quantized:
        return dataclasses.replace(self, dtype=jnp.dtype(dtype).name)

    def layout(self, codes: Shape, scales: Shape) -> tuple[int, Shape]:
        """The axis of the blocks and the shape of the weight, given the shapes of these two parts.

        `self.axis` is out of date once a later axis of layers is sliced off, so the shapes decide where they can.
        """
        differing = [axis for axis, sizes in enumerate(zip(codes, scales, strict=False)) if sizes[0] != sizes[1]]
        axis = differing[0] if differing else max(len(codes) + self.axis, 0)
        if len(codes) == len(scales) > axis and len(differing) < 2:
            size = codes[axis] * self.kind.per_entry - self.is_odd
            lacking = scales[axis] * self.block - size
            if lacking == self.padding or (self.padding == 0 and 0 < lacking < self.block):
                return axis, (*codes[:axis], size, *codes[axis + 1 :])
        raise ValueError(
            f"quantized codes of shape {codes} in blocks of {self.block} do not fit scales of shape {scales}. "
            "Reshape or cut a weight before hp.quantize, or after hp.merge. If it has layers along one of its last two "
            "axes, name them with stacked=."
        )

    def __call__(self, **parts: jax.Array) -> jax.Array:
        codes = parts["codes"]
        is_wider = jnp.issubdtype(codes.dtype, jnp.inexact) and codes.itemsize > 1
        # The scales of 8-bit floats are hundreds of times smaller than the weights, and underflow in float16.
        is_intact = is_wider and not (codes.dtype == jnp.float16 and self.kind.largest > 100)
        if codes.dtype != self.kind.dtype and not is_intact:
            raise TypeError(
                f"a cast to {codes.dtype} has destroyed the codes of a quantized weight. "
                "Leave it out of the cast, or change the dtype that it reads in with hp.freeze(tree, dtype=)."
            )
        axis, shape = self.layout(codes.shape, parts["scales"].shape)

        def value(*arrays: jax.Array) -> jax.Array:
            return self._value(dict(zip(parts, arrays, strict=True)), axis, shape[axis])

        return with_spec(value, explicit_spec(codes), *parts.values())

    @functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
    def _value(self, parts: Parts, axis: int, size: int) -> jax.Array:
        kind, codes = self.kind, parts["codes"]
        blocks = {name: jnp.expand_dims(part, axis + 1) for name, part in parts.items()}
        blocks["codes"] = _in_blocks(codes, axis, self.block // kind.per_entry)
        scales = blocks["scales"].astype(jnp.float32)
        if "keys" in blocks:  # an update of NaN, as from 0 / 0 in a stock optimizer, must not read as a valid code
            scales = jnp.where(jnp.isnan(blocks["keys"]), jnp.nan, scales)
        dtype = self.dtype if codes.dtype == kind.dtype else codes.dtype  # a map has cast the whole tree
        levels = kind.levels(blocks, axis + 1)
        if "zero_points" in blocks:
            levels -= blocks["zero_points"].astype(jnp.float32)
        value = levels * scales
        if dtype == "float16":  # a scale is rounded up, which can take the largest weights out of range
            value = jnp.clip(value, -65504, 65504)
        return _joined(value.astype(dtype), axis, size)

    def parts_for(self, value: jax.Array, path: str = "") -> Parts:
        if isinstance(value, jax.ShapeDtypeStruct):
            parts = jax.eval_shape(self._encoded, jax.ShapeDtypeStruct(value.shape, value.dtype))[0]
        else:
            parts, first_bad = self._encoded(value)

            def error(position: np.ndarray) -> ValueError:
                entry = list(map(int, np.unravel_index(position, value.shape)))
                failure = ValueError(f"entry {entry} is NaN or infinite, which cannot be quantized. Check the weights.")
                _paths.name_in(failure, path)
                return failure

            parts["scales"] = raise_if(first_bad >= 0, error, (first_bad,), parts["scales"])
        return {name: placed_like(part, spec_of(value), value) for name, part in parts.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def _encoded(self, value: jax.Array) -> tuple[Parts, jax.Array]:
        """The parts, and the position of the first entry that is not finite, or -1."""
        kind, axis = self.kind, value.ndim + self.axis
        wide = with_spec(lambda x: x.astype(jnp.float32), (), jax.lax.stop_gradient(value))
        blocks = _in_blocks(wide, axis, self.block)
        # Rounded up, as some 8-bit floats turn an overflow into NaN. A block of zeros gets the smallest scale.
        limits = jnp.finfo(_SCALE)
        wanted = jnp.abs(blocks).max(axis + 1) / kind.largest * (1 + float(limits.eps) / 2)
        scales = jnp.clip(wanted, float(limits.tiny), float(limits.max)).astype(_SCALE)
        divisors = jnp.expand_dims(scales.astype(jnp.float32), axis + 1)
        shrink = jnp.where(divisors > 1, 0.25, 1)  # XLA multiplies by the reciprocal, which must not underflow
        codes = kind.rounded(blocks * shrink / (divisors * shrink))
        parts = self.stored(_joined(codes, axis, wide.shape[axis])) | {"scales": scales}
        if kind.zero_point is not None:
            parts["zero_points"] = jnp.full_like(scales, kind.zero_point)
        bad = ~jnp.isfinite(wide.ravel())
        return parts, jnp.where(bad.any(), jnp.argmax(bad), -1) if wide.size else jnp.int32(-1)

    @functools.partial(jax.jit, static_argnums=0)
    def stored(self, codes: jax.Array) -> Parts:
        """The parts that hold `codes`, which has the weight's shape."""
        axis = codes.ndim + self.axis
        parts = self.kind.stored(_in_blocks(codes, axis, self.block), axis + 1)
        entries = -(-codes.shape[axis] // self.kind.per_entry)
        return {name: _joined(part, axis, entries if name == "codes" else None) for name, part in parts.items()}


def _in_blocks(x: jax.Array, axis: int, block: int) -> jax.Array:
    """`x` with `axis` split in two: the blocks, and the entries of each. The last block is filled up with zeros."""
    count = -(-x.shape[axis] // block)
    if padding := count * block - x.shape[axis]:
        x = jnp.pad(x, [(0, padding if each == axis else 0) for each in range(x.ndim)])
    return x.reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :])


def _joined(blocks: jax.Array, axis: int, size: int | None) -> jax.Array:
    return jax.lax.slice_in_dim(jax.lax.collapse(blocks, axis, axis + 2), 0, size, axis=axis)


def is_split_like(part: Shaped | Param, weight: Shape | None) -> bool:
    """Whether a part of a Derived can take the sharding of the whole: it has its shape, or holds its packed codes."""
    if weight is None or part.dtype != BYTE or part.ndim != len(weight):
        return part.shape == weight
    return all(size in (whole, -(-whole // 2)) for size, whole in zip(part.shape, weight, strict=True))


def frozen_parts(formula: Quantized, parts: Parts, *, in_place: bool = False) -> Derived:
    storage = "ref" if in_place else "array"
    return Derived(formula, **{name: Param(part, frozen=True, storage=storage) for name, part in parts.items()})  # type: ignore[arg-type]
