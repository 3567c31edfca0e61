"""`keep_quantized=True`: a quantized weight with the codes of the source, in the layout of the tree."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...._jax.sharding import placed_like, spec_of
from ...._jax.types import Shape
from ...._param import Derived, refs_of
from ...._trees.sites import Sites
from ....derived._codes import Codes, codes_named
from ....derived._quantized import Quantized, frozen_parts
from ...loader import Loader
from ...tensors import Tensor, new_array, to_host
from ..conversion import value_sharding
from ..layout import Axes
from ..model import Weight, has_formula
from .tensor import NativeTensor, QuantizedTensor

Parts = dict[str, np.ndarray]

_WAY_OUT = "Load it without keep_quantized, into a tree that hp.quantize has quantized."


def with_codes(loader: Loader, weight: Weight, pieces: Mapping[Shape, Tensor]) -> Derived | None:
    """The quantized weight that takes the place of `weight`, or None if the source has it unquantized."""
    quantized = {index: x for index, x in pieces.items() if isinstance(x, QuantizedTensor | NativeTensor)}
    if not quantized:
        return None
    if isinstance(weight.leaf, Derived) and not has_formula(weight.leaf, Quantized):
        raise ValueError(f"it is computed from {', '.join(weight.leaf.parts)}, so it cannot take codes. {_WAY_OUT}")
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise ValueError(f"the source has a quantized weight, but the tree has {weight.dtype}. Make that a real float.")
    formula, parts = _stacked(weight, quantized)
    sharding = value_sharding(weight.leaf, weight.shape)
    whole = jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding)

    def placed(part: np.ndarray) -> jax.Array:
        if not isinstance(sharding, jax.NamedSharding):
            return loader.to_device(part, sharding)
        abstract: Any = jax.ShapeDtypeStruct(part.shape, part.dtype)
        return loader.to_device(part, placed_like(abstract, spec_of(whole), whole).sharding)

    arrays = {name: placed(parts.pop(name)) for name in list(parts)}
    return frozen_parts(formula, arrays, in_place=any(refs_of(site.leaf) for site in Sites(weight.leaf).parameters))


def _stacked(weight: Weight, pieces: Mapping[Shape, QuantizedTensor | NativeTensor]) -> tuple[Quantized, Parts]:
    """The formula and the parts of the whole weight, from those of its pieces."""
    own_axes = [axis - len(weight.shape) for axis in range(len(weight.shape)) if axis not in weight.layer_axes]
    kinds, parts = set(), Parts()
    for index, tensor in pieces.items():
        formula, layer = (
            _native_piece(tensor, weight.axes)
            if isinstance(tensor, NativeTensor)
            else _foreign_piece(tensor, weight.axes)
        )
        kinds.add((formula, *(part.dtype for part in layer.values())))
        if len(kinds) > 1 or len(pieces) < len(weight.pieces):
            raise ValueError(f"the source does not have all its layers quantized in one way. {_WAY_OUT}")
        for name, part in layer.items():
            if name not in parts:
                shape = list(weight.shape)
                shape[own_axes[formula.axis]] = part.shape[formula.axis]
                parts[name] = new_array(tuple(shape), part.dtype)
            parts[name][weight.at(index)] = part
    return dataclasses.replace(formula, dtype=weight.dtype.name, axis=own_axes[formula.axis]), parts


def _native_piece(tensor: NativeTensor, axes: Axes) -> tuple[Quantized, Parts]:
    """The formula and the parts of one piece that `hp.quantize` made."""
    if any(len(group) != 1 for group in axes.groups):
        raise ValueError(f"transpose= would reshape its codes. {_WAY_OUT}")
    axis, _ = tensor.formula.layout(tensor.parts["codes"].shape, tensor.parts["scales"].shape)
    formula = dataclasses.replace(tensor.formula, axis=axes.order[axis] - len(axes.shape))
    order = np.argsort(axes.order).tolist()
    parts = {name: to_host(part.fetch()).transpose(order) for name, part in tensor.parts.items()}
    # A map may have cast the parts, and codes that are wider than they were stored would decide the dtype.
    return formula, parts | {"codes": parts["codes"].astype(formula.kind.dtype, copy=False)}


def _foreign_piece(tensor: QuantizedTensor, axes: Axes) -> tuple[Quantized, Parts]:
    """The formula and the parts of one piece from another tool. Its blocks run along the tensor's fastest axis."""
    axis = axes.groups[-1][-1]
    block = _block(tensor, axes.shape[axis], codes_named(tensor.code_dtype))
    piece = jax.ShapeDtypeStruct(axes.shape, np.float32)
    formula = Quantized.along(axis - piece.ndim, piece, tensor.code_dtype, block)
    codes, scales, zero_points = tensor.fetch_blocks()
    parts = {name: np.asarray(part) for name, part in formula.stored(axes.to_piece(codes)).items()}

    # Each of our blocks takes the scale of the tensor's block in which it starts.
    starts = np.arange(tensor.shape[-1]).reshape(-1, axes.shape[axis])[:, ::block]
    by_block = Axes((*axes.shape[:axis], starts.shape[1], *axes.shape[axis + 1 :]), axes.groups)
    for name, numbers in (("scales", scales), ("zero_points", zero_points)):
        if numbers is not None:
            parts[name] = np.asarray(by_block.to_piece(numbers[..., starts.ravel() // tensor.block]))
    return formula, parts


def _block(tensor: QuantizedTensor, size: int, kind: Codes) -> int:
    """The longest blocks along an axis of `size` that these codes allow, and that lie within the tensor's blocks."""
    if tensor.block >= tensor.shape[-1]:  # a row has one scale
        return int(min(size + size % kind.per_entry, kind.max_block))
    longest = tensor.block if size == tensor.shape[-1] else math.gcd(size, tensor.block)
    for block in range(longest, 0, -1):
        if longest % block == 0 and kind.allows(block):
            return block
    raise ValueError(f"two of its codes share a byte, but its blocks have an odd length in this layout. {_WAY_OUT}")
