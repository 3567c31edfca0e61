"""Putting plain numbers into one place of a tree, so that its rules, dtype and sharding stay."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Shape
from .._param import Derived, Edits, Param, Tie, raw_for, rules_of, with_parts
from .._trees import paths as _paths
from .._trees.sites import Site, Sites
from ..derived._lora import key_for, lora
from .nodes import is_key_array
from .places import Place, has_formula, is_abstract, is_layered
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
    dtype = _dtype_for(place, tensor, cast)
    if not (cast or tensor.is_number) and tensor.dtype != dtype.name:
        return f"the loaded value is {tensor.dtype}, but the model's is {dtype}. Pass cast=True to convert it."
    return None


def takes_value(site: Site) -> bool:
    return not isinstance(site.leaf, Derived) or has_formula(site.leaf, Tie) or hasattr(site.leaf.fn, "parts_for")


def obstacle(place: Place, pieces: Pieces) -> str | None:
    """Why `place` cannot be made from `pieces`, each of which fits."""
    if not takes_value(place.site):
        return (
            f"it is computed from {', '.join(place.leaf.parts)}, and its function has no parts_for(value). "
            "Add that method, or load the weights before you derive this one."
        )
    for param in jax.tree.leaves(place.leaf, is_leaf=lambda x: isinstance(x, Param)):
        if isinstance(param, Param) and param.dynamic_mask and isinstance(param.mask, jax.ShapeDtypeStruct):
            return "weights have no masks, and the dynamic mask in the tree is only a shape. Set it after loading."
    if len(pieces) < len(place.pieces) and is_abstract(place.leaf):
        return "some of its layers are missing, and the tree has only their shape. Pass a tree with real values."
    return None


def _dtype_for(place: Place, tensor: Tensor, cast: bool) -> np.dtype:
    if type(place.leaf) in (int, bool):  # a count or a flag, which has no dtype of its own
        return jax.dtypes.canonicalize_dtype(tensor.dtype) if cast or tensor.is_number else np.dtype(tensor.dtype)
    if isinstance(place.leaf, np.ndarray | np.generic) and (cast or tensor.dtype != place.dtype.name):
        return jax.dtypes.canonicalize_dtype(place.dtype)
    return place.dtype


class Filler:
    """Makes the new leaves of one load. A Ref is written once `edits` ends."""

    def __init__(self, cast: bool, edits: Edits) -> None:
        self.cast, self.edits, self.to_device = cast, edits, Mover()

    def filled(self, place: Place, pieces: Pieces) -> object:
        kept = pieces if len(pieces) < len(place.pieces) else None
        if isinstance(place.leaf, Derived) and place.depth and is_layered(place.leaf, place.depth):
            return self._put_parts(place.leaf, _parts_by_layer(place, pieces), kept)
        value = assembled(place, pieces, self.cast)
        return value if not fits_jax(value.dtype.name) else self.put(place.leaf, value, kept)

    def put(self, leaf: Any, value: Array, only: Pieces | None = None) -> Any:
        """With `only`, the other layers keep their raw numbers, which the way through the value would round."""
        if isinstance(leaf, Derived):
            if not hasattr(leaf.fn, "parts_for"):
                raise TypeError(f"{leaf.fn!r} has no parts_for(value). Load the weights before you derive this one.")
            alike = (site.leaf for site in Sites(leaf).parameters if np.shape(site.leaf) == value.shape)
            parts = leaf.fn.parts_for(self.to_device(value, sharding_of(next(alike, None))))
            return self._put_parts(leaf, parts, only)
        array = self.to_device(value, sharding_of(leaf))
        if not isinstance(leaf, Param):
            return self.edits.put(leaf, array)
        raw = raw_for(array, rules_of(leaf), is_saved=True)
        return self.edits.put(leaf, raw if only is None else _only_at(only, raw, leaf.raw))

    def _put_parts(self, leaf: Derived, values: Mapping[str, Array], only: Pieces | None) -> Derived:
        parts = dict(copy.copy(leaf).parts)
        for name, part in leaf.parts.items():
            if name in values:
                parts[name] = self.put(part, values[name].astype(part.dtype, copy=False), only)
            elif is_abstract(part):
                raise ValueError(f"its part {name!r} is only a shape, and the source's value does not give it numbers.")
        return with_parts(leaf.fn, parts)

    def started(self, factor: Site, adapted: Site, key: jax.Array) -> object:
        """An abstract factor of an adapter, with the numbers that `lora` would give it."""
        fn, a = adapted.leaf.fn, adapted.leaf.parts["a"]
        base = {adapted.path: jax.ShapeDtypeStruct(adapted.leaf.shape, adapted.leaf.dtype)}
        fresh = lora(base, None, rank=a.shape[-1], key=key, in_axes=fn.in_axes, stacked=a.ndim - 2)[adapted.path]
        return self.put(factor.leaf, fresh.parts[factor.path[-1]].value.astype(factor.leaf.dtype))  # type: ignore[attr-defined]

    def started_state(self, place: Place, key: jax.Array) -> object:
        """An abstract counter starts at zero, and abstract random keys follow from `key` and their path."""
        if not is_key_array(place.leaf):
            return self.put(place.leaf, np.zeros(place.shape, place.dtype))
        data = jax.eval_shape(jax.random.key_data, place.leaf)
        bits = jax.random.bits(key_for(key, place.site.path), data.shape, data.dtype)
        return self.put(place.leaf, jax.random.wrap_key_data(bits, dtype=place.leaf.dtype))


def assembled(place: Place, pieces: Pieces, cast: bool) -> Array:
    """The whole value. Each piece is transposed, converted and stacked in one copy, or in none if it is right."""
    dtype = _dtype_for(place, next(iter(pieces.values())), cast)
    found, whole = _read(place, pieces, dtype), None
    for index, piece in found:
        if whole is None and isinstance(piece, jax.Array):  # it may be traced, and stays on its devices
            array = jnp.stack([piece, *(other for _, other in found)]).reshape(place.shape) if index else piece
            return array if array.dtype == dtype else array.astype(dtype)
        if not index and piece.dtype == dtype and np.asarray(piece).flags.carray:
            return piece
        whole = new_array(place.shape, dtype) if whole is None else whole
        whole[index] = piece
        del piece
    assert whole is not None
    return whole


def as_number(value: Array, kind: type) -> object:
    return value if isinstance(value, Tracer) else kind(check_range(value, np.dtype(kind)).item())


def _parts_by_layer(place: Place, pieces: Pieces) -> Mapping[str, Array]:
    """A dense stack would take several times the room of the quantized one that is made from it."""
    found = _read(place, pieces, place.dtype)
    parts = {name: new_array(part.shape, part.dtype) for name, part in place.leaf.parts.items()}
    for index, piece in found:
        with _paths.at(place.pieces[index]):
            layer = place.leaf.fn.parts_for(jnp.asarray(piece, place.dtype))
        if any(isinstance(part, Tracer) for part in layer.values()):
            return place.leaf.fn.parts_for(jnp.asarray(assembled(place, pieces, True)))
        for name, part in layer.items():
            parts[name][index] = part
    return parts


def _read(place: Place, pieces: Pieces, dtype: np.dtype) -> Iterator[tuple[Shape, Array]]:
    for index in place.pieces:
        if index in pieces:
            yield index, place.axes.to_piece(check_range(pieces[index].fetch(), dtype))
        else:
            yield index, place.leaf[index if len(index) > 1 else index[0]]


def _only_at(pieces: Pieces, new: jax.Array, old: jax.Array) -> jax.Array:
    depth = len(next(iter(pieces)))
    is_new = np.zeros(new.shape[:depth] + (1,) * (new.ndim - depth), bool)
    for index in pieces:
        is_new[index] = True
    return jnp.where(is_new, new, old)
