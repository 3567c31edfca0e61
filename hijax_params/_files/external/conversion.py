"""Converting the tensors of one weight into its new leaf, which keeps the rules, dtype and sharding of the old one."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ..._jax.tracing import Tracer
from ..._jax.types import Shape
from ..._param import Derived, Param, like, raw_for, rules_of, with_parts
from ..._trees import paths as _paths
from ..._trees.sites import Site, Sites
from ...derived._lora import key_for
from ...derived._quantized import is_split_like
from ..loader import Loader, sharding_of
from ..pytrees import is_abstract, is_key_array
from ..tensors import Array, Tensor, check_range, fits_jax, new_array
from .model import Weight

Pieces = Mapping[Shape, Tensor]  # by their index in the stack


def tensor_problem(weight: Weight, tensor: Tensor, cast: bool) -> str | None:
    """Why `tensor` cannot be a piece of `weight`, as far as its header shows, or None."""
    wanted = weight.axes.tensor_shape
    if tensor.shape != wanted:
        fix = "Load weights that were made for this model."
        if tensor.shape == wanted[::-1]:
            fix = "It looks transposed: see transpose=."
        elif tensor.shape == wanted[1:]:
            fix = "It looks like one layer: see stacked=."
        return f"the loaded value has shape {tensor.shape}, but the model's needs shape {wanted}. {fix}"
    dtype = _dtype_for(weight, tensor, cast)
    if not (cast or tensor.is_weakly_typed) and tensor.dtype != dtype.name:
        return f"the loaded value is {tensor.dtype}, but the model's is {dtype}. Pass cast=True to hp.load_weights."
    return None


def takes_value(site: Site) -> bool:
    """False for a Derived whose function has no inverse, and which can only be loaded by its parts."""
    return not isinstance(site.leaf, Derived) or site.is_tie or hasattr(site.leaf.fn, "parts_for")


def weight_problem(weight: Weight, pieces: Pieces) -> str | None:
    """Why `weight` cannot be made from `pieces`, although each of them fits, or None."""
    if not takes_value(weight.site):
        return (
            f"it is computed from {', '.join(weight.leaf.parts)}, and its function has no parts_for(value). "
            "Add that method, or load the weights before you derive this one."
        )
    for param in jax.tree.leaves(weight.leaf, is_leaf=lambda x: isinstance(x, Param)):
        if isinstance(param, Param) and param.dynamic_mask and isinstance(like(param), jax.ShapeDtypeStruct):
            return "weights have no masks, and the dynamic mask in the tree is only a shape. Set it after loading."
    if len(pieces) < len(weight.pieces) and is_abstract(weight.leaf):
        return "some of its layers are missing, and the tree has only their shape. Pass a tree with real values."
    return None


def _dtype_for(weight: Weight, tensor: Tensor, cast: bool) -> np.dtype:
    """The dtype that `tensor` is converted to."""
    if type(weight.leaf) in (int, bool):  # a count or a flag, which has no dtype of its own
        return jax.dtypes.canonicalize_dtype(tensor.dtype) if cast or tensor.is_weakly_typed else np.dtype(tensor.dtype)
    if isinstance(weight.leaf, np.ndarray | np.generic) and (cast or tensor.dtype != weight.dtype.name):
        return jax.dtypes.canonicalize_dtype(weight.dtype)
    return weight.dtype


def new_leaf(loader: Loader, weight: Weight, pieces: Pieces, cast: bool) -> object:
    """What takes the place of `weight`. Layers that `pieces` lacks stay as they are."""
    only = _layers_given(weight, pieces) if len(pieces) < len(weight.pieces) else None
    if weight.has_separate_layers:
        return _put_parts(loader, weight.leaf, _parts_by_layer(weight, pieces), only)
    value = whole_value(weight, pieces, cast)
    return put_value(loader, weight.leaf, value, only) if fits_jax(value.dtype.name) else value


def put_value(loader: Loader, leaf: Any, value: Array, only: np.ndarray | None = None) -> Any:
    """What takes the place of `leaf` once it has this value, under its own rules.

    `only` marks the layers to take. The others keep their raw numbers, which a trip through the constraint would round.
    """
    if isinstance(leaf, Derived):
        if not hasattr(leaf.fn, "parts_for"):
            raise TypeError(f"{leaf.fn!r} has no parts_for(value). Load the weights before you derive this one.")
        parts = leaf.fn.parts_for(loader.to_device(value, value_sharding(leaf, value.shape)))
        return _put_parts(loader, leaf, parts, only)
    if not isinstance(leaf, Param):
        return loader.put(leaf, value)
    raw = raw_for(loader.to_device(value, sharding_of(leaf)), rules_of(leaf), is_saved=True)
    return loader.edits.put(leaf, raw if only is None else jnp.where(only, raw, leaf.raw))


def value_sharding(leaf: object, shape: Shape) -> Sharding | None:
    """The sharding for a value of `shape`: that of the first parameter in `leaf` whose axes are split as it can be."""
    alike = (site.leaf for site in Sites(leaf).parameters if is_split_like(site.leaf, shape))
    return sharding_of(next(alike, None))


def _put_parts(loader: Loader, leaf: Derived, values: Mapping[str, Array], only: np.ndarray | None) -> Derived:
    parts = dict(copy.copy(leaf).parts)
    for name, part in leaf.parts.items():
        if name in values:
            parts[name] = put_value(loader, part, values[name].astype(part.dtype, copy=False), only)
        elif is_abstract(part):
            raise ValueError(f"its part {name!r} is only a shape, and the source's value does not give it numbers.")
    return with_parts(leaf.fn, parts)


def initial_state(weight: Weight, key: jax.Array) -> Array:
    """The value of abstract state that the source lacks: zero for a counter, and for random keys one from `key`."""
    if not is_key_array(weight.leaf):
        return np.zeros(weight.shape, weight.dtype)
    data = jax.eval_shape(jax.random.key_data, weight.leaf)
    bits = jax.random.bits(key_for(key, weight.site.path), data.shape, data.dtype)
    return jax.random.wrap_key_data(bits, dtype=weight.leaf.dtype)


def whole_value(weight: Weight, pieces: Pieces, cast: bool) -> Array:
    """The value of the weight. Each piece is transposed, converted and stacked in at most one copy."""
    dtype = _dtype_for(weight, next(iter(pieces.values())), cast)
    found, whole = _read(weight, pieces, dtype), None
    for index, piece in found:
        if whole is None and isinstance(piece, jax.Array):  # it may be traced, and stays on its devices
            array = _stacked(weight, [piece, *(other for _, other in found)]) if index else piece
            return array if array.dtype == dtype else array.astype(dtype)
        if not index and piece.dtype == dtype and np.asarray(piece).flags.carray:
            return piece
        whole = new_array(weight.shape, dtype) if whole is None else whole
        whole[weight.at(index)] = piece
        del piece
    assert whole is not None
    return whole


def _stacked(weight: Weight, pieces: list[Array]) -> jax.Array:
    layers = [weight.shape[axis] for axis in weight.layer_axes]
    return jnp.moveaxis(jnp.stack(pieces).reshape(*layers, *weight.axes.shape), range(weight.depth), weight.layer_axes)


def as_number(value: Array, kind: type) -> object:
    return value if isinstance(value, Tracer) else kind(check_range(value, np.dtype(kind)).item())


def _parts_by_layer(weight: Weight, pieces: Pieces) -> Mapping[str, Array]:
    """The parts of a stacked Derived, made layer by layer. A dense stack takes several times the room of its codes."""
    found = _read(weight, pieces, weight.dtype)
    parts = {name: new_array(part.shape, part.dtype) for name, part in weight.leaf.parts.items()}
    for index, piece in found:
        with _paths.at(weight.pieces[index]):
            layer = weight.leaf.fn.parts_for(jnp.asarray(piece, weight.dtype))
        if any(isinstance(part, Tracer) for part in layer.values()):
            return weight.leaf.fn.parts_for(jnp.asarray(whole_value(weight, pieces, True)))
        for name, part in layer.items():
            parts[name][weight.at(index)] = part
    return parts


def _read(weight: Weight, pieces: Pieces, dtype: np.dtype) -> Iterator[tuple[Shape, Array]]:
    """Each piece in the tree's layout. One that the source lacks comes from the tree."""
    for index in weight.pieces:
        if index in pieces:
            yield index, weight.axes.to_piece(check_range(pieces[index].fetch(), dtype))
        else:
            yield index, weight.leaf[at if len(at := weight.at(index)) > 1 else at[0]]


def _layers_given(weight: Weight, pieces: Pieces) -> np.ndarray:
    """Which layers the source has, as booleans that broadcast against the weight."""
    is_given = np.zeros([size if axis in weight.layer_axes else 1 for axis, size in enumerate(weight.shape)], bool)
    for index in pieces:
        is_given[weight.at(index)] = True
    return is_given
