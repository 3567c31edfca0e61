"""Restoring one leaf: check it against `like` now, and return a function that reads it later.

A leaf that cannot be restored raises `Mismatch`, before any numbers are read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.types import Shape
from ..._param import Edits, Param, refs_of
from .. import pytrees
from ..errors import Mismatch, damaged
from ..tensors import DTYPES, Array, Mover, Tensor, fits_jax, sharding_of, text, to_host
from .deserialize_param import ParamPlanner
from .manifest import Node

Build = Callable[[], Any]

NO_LIKE = object()  # None is a tree too


class LeafPlanner:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.edits, self.to_device = Edits(), Mover()
        self.params = ParamPlanner(tensors, self.edits, self.to_device)
        self._sources: dict[int, Hashable] = {}

    def plan(self, node: Node, like: object) -> Build:
        if node["kind"] == "external":
            if like is NO_LIKE:
                raise Mismatch(f"a checkpoint holds no code ({node['text']}), so this must come from `like`")
            if pytrees.external_text(like) != node["text"]:
                raise Mismatch(f"{node['text']} in the checkpoint, {_text_of(like)} in `like`")
            return lambda: like
        if node["kind"] == "literal":
            if like is not NO_LIKE and type(like) is not type(node["value"]):
                raise Mismatch(f"{_text_of(node['value'])} in the checkpoint, {_text_of(like)} in `like`")
            return lambda: node["value"]
        if like is not NO_LIKE:
            self._compare(node, like)
        for ref in refs_of(like)[:1]:
            source = next((field, node[field]) for field in ("shared_value", "shared", "tensor") if field in node)
            if self._sources.setdefault(id(ref), source) != source:
                raise Mismatch("`like` has this Ref in another place too, but the checkpoint has two separate values")
        if node["kind"] == "param" or isinstance(like, Param):
            if node.get("form") != "python":
                _require_jax_dtype(self.tensors[node["tensor"]])
            return self.params.plan(node, like)
        return self._array(node, like)

    def _compare(self, node: Node, like: Any) -> None:
        dtype, shape = self._type(node)
        if isinstance(like, (Param, *pytrees.ARRAYS)) or refs_of(like):
            # A step count starts as a Python number and leaves jit as an array, so only its kind can be compared.
            same_dtype = _kind(dtype) == _kind(like.dtype) if node.get("form") == "python" else _same(dtype, like.dtype)
            fits = same_dtype and shape == like.shape
        else:
            fits = isinstance(like, pytrees.NUMBERS) and shape == () and _kind(dtype) == _kind(np.dtype(type(like)))
            fits |= type(like) in (int, float) and shape == () and _kind(dtype) in ("integer", "floating")
        if not fits:
            raise Mismatch(f"{text(dtype, shape)} in the checkpoint, {_text_of(like)} in `like`")

    def _type(self, node: Node) -> tuple[np.dtype, Shape]:
        tensor = self.tensors[node["tensor"]]
        if "key" not in node:
            return DTYPES[tensor.dtype], tensor.shape
        keys = jax.eval_shape(
            functools.partial(jax.random.wrap_key_data, impl=node["key"]),
            jax.ShapeDtypeStruct(tensor.shape, DTYPES[tensor.dtype]),
        )
        return keys.dtype, keys.shape

    def _array(self, node: Node, like: Any) -> Build:
        tensor, form = self.tensors[node["tensor"]], node["form"]
        if form in ("python", "numpy_scalar") and tensor.shape:
            raise damaged("a scalar has axes")
        if form == "python" and not refs_of(like) and sharding_of(like) is None:
            return lambda: to_host(tensor.fetch()).item()
        if form == "python":
            return self._placed(lambda: jnp.asarray(to_host(tensor.fetch()).item(), like.dtype), like)
        on_host = form.startswith("numpy") if like is NO_LIKE or type(like) in pytrees.NUMBERS else _is_numpy(like)
        if on_host and "key" not in node:
            is_scalar = form == "numpy_scalar" or isinstance(like, np.generic)
            return lambda: np.require(to_host(tensor.fetch()), requirements="W")[() if is_scalar else ...]
        _require_jax_dtype(tensor)

        def read() -> Array:
            if "key" in node:
                return jax.random.wrap_key_data(jnp.asarray(tensor.fetch()), impl=node["key"])
            return _weakly_typed(tensor.fetch()) if form == "weak" else tensor.fetch()

        build = self._placed(read, like)
        return (lambda: jax.new_ref(build())) if form == "ref" and like is NO_LIKE else build

    def _placed(self, read: Build, like: object) -> Build:
        return lambda: self.edits.put(like, self.to_device(read(), sharding_of(like)))


def _require_jax_dtype(tensor: Tensor) -> None:
    if not fits_jax(tensor.dtype):
        raise Mismatch(
            f"JAX would round this {tensor.dtype} array to 32 bits. Call jax.config.update('jax_enable_x64', True)"
        )


def _weakly_typed(array: Array) -> Array:
    """A weak type decides the dtype of later results, so a run would not resume exactly without it."""
    weak = jnp.full(array.shape, np.zeros((), array.dtype).item())
    return weak.at[...].set(array) if weak.dtype == array.dtype else array


def _is_numpy(like: object) -> bool:
    return isinstance(like, np.ndarray | np.generic)


def _same(saved: np.dtype, dtype: np.dtype) -> bool:
    return saved == dtype or str(saved) == dtype.name  # by name, which leaves byte order out


def _kind(dtype: np.dtype) -> str | None:
    names = ("bool", "integer", "floating", "complexfloating")
    return next((kind for kind in names if jnp.issubdtype(dtype, getattr(jnp, kind))), None)


def _text_of(leaf: object) -> str:
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type):
        return text(leaf.dtype, leaf.shape)
    return pytrees.external_text(leaf) or f"a value of type {type(leaf).__name__}"
