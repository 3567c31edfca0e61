"""Quantized weights: 8-bit or 4-bit floats, with a scale for each block. Floats, so that `jax.grad` accepts them."""

from __future__ import annotations

import dataclasses
import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.dtypes import is_integers
from .._jax.runtime_error import raise_if
from .._jax.sharding import explicit_spec, placed_like, spec_of, with_spec
from .._jax.types import T
from .._param import Derived, Param, Tie, refs_of, with_parts
from .._rules.formula import Formula
from .._trees import frameworks, selection
from .._trees import paths as _paths
from .._trees.sites import Site, Sites, Where
from ._lora import Lora

_SCALE = jnp.bfloat16  # it has the range of float32 in half the bytes


@dataclasses.dataclass(frozen=True)
class Quantized(Formula, name="quantized"):
    """`codes` has the weight's shape. `scales` has one number for each `block` of them along `axis`."""

    dtype: str
    code_dtype: str
    block: int
    axis: int  # from the end

    frozen_because = "a quantized weight cannot train. Adapt it with hp.lora, or make it a Param again with hp.merge."

    @property
    def label(self) -> str:
        return self.code_dtype

    def astype(self, dtype: DTypeLike) -> Quantized:
        return dataclasses.replace(self, dtype=jnp.dtype(dtype).name)

    def __call__(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        blocks = list(codes.shape)
        blocks[self.axis] = -(-blocks[self.axis] // self.block)
        if scales.shape != tuple(blocks):
            raise ValueError(
                f"quantized codes of shape {codes.shape} need scales of shape {tuple(blocks)}, but they have "
                f"{scales.shape}. Transpose, reshape or cut a weight before hp.quantize, or after hp.merge."
            )
        return with_spec(self._value, explicit_spec(codes), codes, scales)

    def _value(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        if codes.shape[self.axis] % self.block:
            value = codes.astype(jnp.float32) * self._spread(scales, codes.shape[self.axis])
        else:  # the same, in half the time on a CPU
            wide = jnp.expand_dims(scales.astype(jnp.float32), self.axis)
            blocks = codes.reshape(*wide.shape[: self.axis], self.block, *codes.shape[self.axis :][1:])
            value = (blocks.astype(jnp.float32) * wide).reshape(codes.shape)
        dtype = self.dtype if codes.dtype == self.code_dtype else codes.dtype  # a map has cast the whole tree
        if dtype == "float16":  # a scale is rounded up, which can take the largest weights out of range
            value = jnp.clip(value, -65504, 65504)
        return value.astype(dtype)

    def _spread(self, scales: jax.Array, size: int) -> jax.Array:
        return jax.lax.slice_in_dim(
            jnp.repeat(scales.astype(jnp.float32), self.block, self.axis), 0, size, axis=self.axis
        )

    def take(self, index: object, codes: Param, scales: Param) -> jax.Array | None:
        return self(codes[index], scales[index]) if is_integers(index) and codes.ndim > -self.axis else None

    def parts_for(self, value: jax.Array, path: str = "") -> dict[str, jax.Array]:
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
    def _encoded(self, value: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        """The parts, and the position of the first entry that is not finite, or -1."""
        wide = with_spec(lambda x: x.astype(jnp.float32), (), jax.lax.stop_gradient(value))
        size, last = wide.shape[self.axis], jnp.moveaxis(jnp.abs(wide), self.axis, -1)
        blocks = -(-size // self.block)
        padded = jnp.pad(last, [(0, 0)] * (last.ndim - 1) + [(0, blocks * self.block - size)])
        largest = jnp.moveaxis(padded.reshape(*last.shape[:-1], blocks, self.block).max(-1), -1, self.axis)
        # Rounded up, as some 8-bit floats turn an overflow into NaN. A block of zeros gets the smallest scale.
        wanted = largest / float(jnp.finfo(self.code_dtype).max) * (1 + float(jnp.finfo(_SCALE).eps) / 2)
        scales = jnp.maximum(wanted, float(jnp.finfo(_SCALE).tiny)).astype(_SCALE)
        bad = ~jnp.isfinite(wide.ravel())
        first_bad = jnp.where(bad.any(), jnp.argmax(bad), -1) if wide.size else jnp.int32(-1)
        return {"codes": (wide / self._spread(scales, size)).astype(self.code_dtype), "scales": scales}, first_bad


def quantize(tree: T, where: Where, *, dtype: DTypeLike = jnp.float8_e4m3fn, block: int = 32) -> T:
    """Return `tree` with each selected weight as frozen 8-bit or 4-bit floats, with a scale for each `block` of them.

    It reads in the dtype that it had, and keeps no other rule. Of an adapted weight, the base is quantized. Blocks
    run along the last axis, or along the one before if the last is under half a block and shorter.
    JAX keeps a 4-bit float in a byte on a CPU.

    >>> w = hp.quantize({"w": jnp.linspace(-1, 1, 64).reshape(2, 32)}, "w")["w"]
    >>> print(w.dtype, w.parts["codes"].dtype, w.parts["scales"].shape, f"{w[0, 0]:.2f}")
    float32 float8_e4m3fn (2, 1) -1.00
    """
    code = jnp.dtype(dtype)
    if not (jnp.issubdtype(code, jnp.floating) and code.itemsize == 1 and jnp.finfo(code).min < 0):
        raise TypeError(
            f"dtype={code} is not a signed 8-bit or 4-bit float. Pass jnp.float8_e4m3fn, jnp.float8_e3m4 or "
            "jnp.float4_e2m1fn: jax.grad refuses integers. For half precision, use hp.freeze(..., dtype=)."
        )
    if not isinstance(block, numbers.Integral) or block < 1:
        raise ValueError(f"block={block!r}, but it is the number of weights that share a scale: 1 or more.")

    def quantized(weight: Param | Derived, path: str) -> Derived:
        if isinstance(weight, Derived):
            if isinstance(weight.fn, Lora):
                parts = Sites(weight).map(lambda site: site.leaf, ()).parts
                return with_parts(weight.fn, parts | {"base": quantized(weight.parts["base"], path)})
            if isinstance(weight.fn, Tie):  # it follows its target
                return weight
            what = "quantized already" if isinstance(weight.fn, Quantized) else "computed from parts"
            raise ValueError(f"this weight is {what}. Leave it out of `where`, or call hp.merge on it first.")
        if not weight.ndim or jnp.issubdtype(weight.dtype, jnp.complexfloating):
            raise ValueError(f"a {weight.dtype} of shape {weight.shape} cannot be quantized. Select real arrays only.")
        is_narrow = weight.ndim > 1 and weight.shape[-1] < min(block / 2, weight.shape[-2])
        formula = Quantized(weight.dtype.name, code.name, int(block), -2 if is_narrow else -1)
        arrays = formula.parts_for(weight.value, path)
        in_place = bool(refs_of(weight))
        return Derived(
            formula,
            **{name: Param(x, frozen=True, storage="ref" if in_place else "array") for name, x in arrays.items()},
        )

    def at_site(site: Site) -> Derived:
        if site.must_stay_frozen:
            raise ValueError("this is a part of a weight that is quantized already. Leave it out of `where`.")
        return quantized(site.leaf if isinstance(site.leaf, Derived) else site.param, site.path)

    sites = Sites(tree)
    return frameworks.linked(sites.map(at_site, selection.weights(sites, where)))
