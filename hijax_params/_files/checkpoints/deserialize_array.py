"""Loading the leaves of a checkpoint that are no Params: arrays, Refs, random keys, numbers, strings and code.

A leaf that does not fit its template raises `Mismatch`, before any numbers are read. No dtype is ever changed.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._param import Param, refs_of
from .. import pytrees
from ..errors import Mismatch, damaged
from ..loader import Build, Loader, sharding_of
from ..tensors import DTYPES, Array, Tensor, fits_jax, to_host, type_text
from .manifest import NO_LIKE, Node


def plan_constant(node: Node, like: object) -> Build:
    """Plan a leaf that has no tensor: a literal, or code that comes from `like`."""
    if node["kind"] == "literal":
        if like is not NO_LIKE and type(like) is not type(node["value"]):
            raise Mismatch(f"{_text_of(node['value'])} in the checkpoint, {_text_of(like)} in `like`")
        return lambda: node["value"]
    if like is NO_LIKE:
        raise Mismatch(f"a checkpoint holds no code ({node['text']}), so this must come from `like`")
    if pytrees.external_text(like) != node["text"]:
        raise Mismatch(f"{node['text']} in the checkpoint, {_text_of(like)} in `like`")
    return lambda: like


def check_type(node: Node, tensor: Tensor, like: Any) -> None:
    """Raise unless the saved array or Param has the shape and the dtype of `like`."""
    if like is NO_LIKE:
        return
    dtype, shape = DTYPES[tensor.dtype], tensor.shape
    if "key" in node:
        wrap = functools.partial(jax.random.wrap_key_data, impl=node["key"])
        keys = jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, dtype))
        dtype, shape = keys.dtype, keys.shape
    # A step count starts as a Python number and leaves jit as an array, so only the kind of a number is compared.
    if not (isinstance(like, (Param, *pytrees.ARRAYS)) or refs_of(like)):
        fits = isinstance(like, pytrees.NUMBERS) and shape == () and _kind(dtype) == _kind(np.dtype(type(like)))
        fits |= type(like) in (int, float) and shape == () and _kind(dtype) in ("integer", "floating")
    elif node.get("form") == "python":
        fits = shape == like.shape and _kind(dtype) == _kind(like.dtype)
    else:
        fits = shape == like.shape and (dtype == like.dtype or str(dtype) == like.dtype.name)  # in any byte order
    if not fits:
        raise Mismatch(f"{type_text(dtype, shape)} in the checkpoint, {_text_of(like)} in `like`")


def plan(node: Node, tensor: Tensor, like: Any, loader: Loader) -> Build:
    form = node["form"]
    if form in ("python", "numpy_scalar") and tensor.shape:
        raise damaged("a scalar has axes")
    if form == "python" and not refs_of(like) and sharding_of(like) is None:
        return lambda: to_host(tensor.fetch()).item()
    if form == "python":
        return lambda: loader.put(like, jnp.asarray(to_host(tensor.fetch()).item(), like.dtype))
    like_is_array = like is not NO_LIKE and type(like) not in pytrees.NUMBERS
    on_host = isinstance(like, np.ndarray | np.generic) if like_is_array else form.startswith("numpy")
    if on_host and "key" not in node:
        is_scalar = form == "numpy_scalar" or isinstance(like, np.generic)
        return lambda: np.require(to_host(tensor.fetch()), requirements="W")[() if is_scalar else ...]
    require_jax_dtype(tensor)

    def build() -> object:
        array = tensor.fetch()
        if "key" in node:
            array = jax.random.wrap_key_data(jnp.asarray(array), impl=node["key"])
        elif form == "weak":
            array = _weakly_typed(array)
        placed = loader.put(like, array)
        return jax.new_ref(placed) if form == "ref" and like is NO_LIKE else placed

    return build


def require_jax_dtype(tensor: Tensor) -> None:
    if not fits_jax(tensor.dtype):
        raise Mismatch(
            f"JAX would round this {tensor.dtype} array to 32 bits. Call jax.config.update('jax_enable_x64', True)"
        )


def _weakly_typed(array: Array) -> Array:
    """A weak type decides the dtype of later results, so a run would not resume exactly without it."""
    weak = jnp.full(array.shape, np.zeros((), array.dtype).item())
    return weak.at[...].set(array) if weak.dtype == array.dtype else array


def _kind(dtype: np.dtype) -> str | None:
    names = ("bool", "integer", "floating", "complexfloating")
    return next((kind for kind in names if jnp.issubdtype(dtype, getattr(jnp, kind))), None)


def _text_of(leaf: object) -> str:
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type):
        return type_text(leaf.dtype, leaf.shape)
    return pytrees.external_text(leaf) or f"a value of type {type(leaf).__name__}"
