"""Putting plain numbers into one place of a tree, so that its rules, dtype and sharding stay."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Shape
from .._param import Edits, Param, rules_of
from .._param.options import raw_for
from .places import Place
from .tensors import Array, Mover, Tensor, check_range, fits_jax, new_array, sharding_of

Pieces = Mapping[Shape, Tensor]  # by their index in the stack


def misfit(place: Place, tensor: Tensor, cast: bool) -> str | None:
    """Why `tensor` cannot be a piece of `place`, as far as its header tells."""
    wanted = place.axes.tensor_shape
    if tensor.shape != wanted:
        fix = "Load weights that were made for this model."
        if tensor.shape == wanted[::-1]:
            fix = "It looks transposed: see transpose=."
        elif tensor.shape == wanted[1:]:
            fix = "It looks like one layer: see stacked=."
        return f"the loaded value has shape {tensor.shape}, but the model's needs shape {wanted}. {fix}"
    dtype = dtype_for(place, tensor, cast)
    if not (cast or tensor.is_number) and tensor.dtype != dtype.name:
        return f"the loaded value is {tensor.dtype}, but the model's is {dtype}. Pass cast=True to convert it."
    return None


def lacks_numbers(place: Place, pieces: Pieces) -> str | None:
    """What an abstract place would need beyond `pieces`."""
    leaf = place.leaf
    if isinstance(leaf, Param) and leaf.dynamic_mask and isinstance(leaf.mask, jax.ShapeDtypeStruct):
        return "weights have no masks, and the dynamic mask in the tree is only a shape. Set it after loading."
    if len(pieces) < len(place.pieces) and place.is_abstract:
        return "some of its layers are missing, and the tree has only their shape. Pass a tree with real values."
    return None


def dtype_for(place: Place, tensor: Tensor, cast: bool) -> np.dtype:
    if isinstance(place.leaf, int):  # a count, which has no dtype of its own
        return jax.dtypes.canonicalize_dtype(tensor.dtype) if cast or tensor.is_number else np.dtype(tensor.dtype)
    if isinstance(place.leaf, np.ndarray | np.generic) and (cast or tensor.dtype != place.dtype.name):
        return jax.dtypes.canonicalize_dtype(place.dtype)
    return place.dtype


def filled(place: Place, pieces: Pieces, cast: bool, edits: Edits, to_device: Mover) -> object:
    """The new leaf. A Ref is written once `edits` ends."""
    leaf, dtype = place.leaf, dtype_for(place, next(iter(pieces.values())), cast)
    value = _stacked(place.shape, dtype, _read(place, pieces, dtype))
    if isinstance(value, np.ndarray) and not fits_jax(dtype.name):
        return value
    value = to_device(value, sharding_of(leaf))
    if not isinstance(leaf, Param):
        return edits.put(leaf, value)
    raw = raw_for(value, rules_of(leaf), is_saved=True)
    if len(pieces) < len(place.pieces):  # the way through the value would round the other layers
        raw = _only_at(pieces, raw, leaf.raw)
    return edits.put(leaf, raw)


def _read(place: Place, pieces: Pieces, dtype: np.dtype) -> Iterator[tuple[Shape, Array]]:
    for index in place.pieces:
        if index in pieces:
            yield index, place.axes.to_piece(check_range(pieces[index].fetch(), dtype))
        else:
            yield index, place.leaf[index]


def _stacked(shape: Shape, dtype: np.dtype, pieces: Iterator[tuple[Shape, Array]]) -> Array:
    """Each piece is transposed, converted and stacked in one copy, and none is made of a piece that is right."""
    whole: Any = None
    for index, piece in pieces:
        if whole is None and isinstance(piece, jax.Array):  # it may be traced, and stays on its devices
            whole = jnp.stack([piece, *(other for _, other in pieces)]).reshape(shape) if index else piece
            return whole if whole.dtype == dtype else whole.astype(dtype)
        if not index and piece.dtype == dtype and np.asarray(piece).flags.carray:
            return piece
        whole = new_array(shape, dtype) if whole is None else whole
        whole[index] = piece
        del piece
    return whole


def _only_at(pieces: Pieces, new: jax.Array, old: jax.Array) -> jax.Array:
    depth = len(next(iter(pieces)))
    is_new = np.zeros(new.shape[:depth] + (1,) * (new.ndim - depth), bool)
    for index in pieces:
        is_new[index] = True
    return jnp.where(is_new, new, old)
