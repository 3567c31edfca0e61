"""Restoring one leaf: check it against `like` now, and return a function that reads it later.

A leaf that cannot be restored raises `Mismatch`, before any numbers are read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Shape
from .._param import Edits, Param, from_leaves, from_raw, refs_of, rules_of
from .._param.options import OPTIONS, to_raw
from .._rules import builtin, encoding
from .._rules.masks import StaticMask, as_booleans
from ..constraints import Constraint
from . import nodes as kinds
from .container import damaged
from .manifest import Node
from .tensors import DTYPES, Array, Tensor, fits_jax, sharding_of, text, to_device, to_host

Build = Callable[[], Any]

NO_LIKE = object()  # None is a tree too


class Mismatch(Exception):
    """What is wrong at one path."""


class LeafPlanner:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.edits = Edits()
        self._sources: dict[int, Hashable] = {}
        self._values: dict[int, Param] = {}

    def fetch(self, name: str) -> np.ndarray:
        return np.asarray(self.tensors[name].fetch())

    def plan(self, node: Node, like: object) -> Build:
        if node["kind"] == "kept":
            return lambda: like
        if node["kind"] == "external":
            if like is NO_LIKE:
                raise Mismatch(f"a checkpoint holds no code ({node['text']}), so this must come from `like`")
            if kinds.external_text(like) != node["text"]:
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
            return self._param(node, like)
        return self._array(node, like)

    def _compare(self, node: Node, like: Any) -> None:
        dtype, shape = self._type(node)
        if isinstance(like, (Param, *kinds.ARRAYS)) or refs_of(like):
            # A step count starts as a Python number and leaves jit as an array, so only its kind can be compared.
            same_dtype = _kind(dtype) == _kind(like.dtype) if node.get("form") == "python" else _same(dtype, like.dtype)
            fits = same_dtype and shape == like.shape
        else:
            fits = isinstance(like, kinds.NUMBERS) and shape == () and _kind(dtype) == _kind(np.dtype(type(like)))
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
        on_host = form.startswith("numpy") if like is NO_LIKE or type(like) in kinds.NUMBERS else _is_numpy(like)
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
        return lambda: self.edits.put(like, to_device(read(), sharding_of(like)))

    def _param(self, node: Node, like: Any) -> Build:
        is_in_place = isinstance(like, Param) and bool(refs_of(like))
        tensor = self.tensors[node["raw" if "raw" in node else "tensor"]]
        value = self.tensors[node["tensor"]]
        if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
            raise damaged("a value and its raw numbers differ in shape or dtype")
        if node.get("form") != "python":
            _require_jax_dtype(tensor)
        if refs_of(like) and not is_in_place:
            raise Mismatch('a Param in the checkpoint, a bare Ref in `like`. Use a Param with storage="ref" there')
        options = self._options(node, like)
        if is_in_place:
            for name in ("hook", "constraint"):
                if options[name] != getattr(like, name):
                    raise Mismatch(
                        f"{name}={options[name]!r} in the checkpoint, {getattr(like, name)!r} in `like`. A ref Param "
                        f"is filled in place, where its {name} cannot change. Give it the same {name}, or get new "
                        'Params with like=hp.wrap(like, storage="array")'
                    )
        static = rules_of(like).mask if node.get("foreign") else None
        mask_for = tuple(node.get("mask_for", tensor.shape if static is None else static.value_shape))
        sharding = sharding_of(like)

        def build() -> Param:
            numbers = tensor.fetch()
            raw = to_device(numbers.astype(like.dtype) if node.get("form") == "python" else numbers, sharding)
            del numbers
            mask = self.tensors[node["mask"]].fetch() if "mask" in node else options["mask"]
            if node.get("foreign"):
                raw = to_raw(raw, options["constraint"])
            elif isinstance(node.get("constraint"), dict):
                _check_constraint(options["constraint"], raw, value.fetch())
            if mask is not None and options["dynamic_mask"] and mask.shape == raw.shape:
                mask = to_device(mask, sharding_of(raw))
            if is_in_place:
                mask = None if mask is None else as_booleans(mask, raw.shape)
                return self.edits.put(like, raw, frozen=options["frozen"], mask=mask)
            param = _made(raw, options | {"mask": mask}, mask_for)
            if "shared_value" in node:
                first = self._values.setdefault(node["shared_value"], param)
                if not (refs_of(first) and refs_of(param)) or (first.shape, first.dtype) != (param.shape, param.dtype):
                    raise damaged("Params that share a value differ in shape, dtype or storage")
                param = from_leaves(rules_of(param), (refs_of(first)[0], *refs_of(param)[1:]))
            # Waiting frees the temporary arrays. A Ref can only be waited for by reading it.
            jax.block_until_ready(param if not refs_of(param) else param.frozen)
            return param

        return build

    def _options(self, node: Node, like: object) -> dict[str, Any]:
        """The options of the Param to be made. A mask that is in the checkpoint has yet to be read."""
        if node.get("foreign"):
            options = {name: getattr(like, name) for name in OPTIONS}
            if isinstance(options["mask"], jax.ShapeDtypeStruct):
                raise Mismatch("the file has no masks, and the dynamic mask in `like` is only a shape. Pass a real one")
            return options
        own = {kind: _own_function(kind, name, like) for kind, name in encoding.own_functions(node).items()}
        return encoding.decode(node | {"mask": None}, (), self.fetch, **own).options()


def _own_function(kind: str, name: str, like: object) -> object:
    function = getattr(rules_of(like), kind)
    if function is None or isinstance(function, builtin.Builtin):
        raise Mismatch(
            f"it was saved with your own {kind} ({name}), and a checkpoint holds no code. "
            f"Pass like= with a Param that has this {kind} here"
        )
    return function


def _made(raw: jax.Array, options: dict[str, Any], mask_for: Shape) -> Param:
    """A Param whose static mask was made for the shape `mask_for`, which `vmap` or `scan` may have changed since."""
    if mask_for == raw.shape:
        return from_raw(raw, options)
    if raw.ndim > len(mask_for) and raw.shape[raw.ndim - len(mask_for) :] == mask_for:
        return jax.vmap(lambda raw: _made(raw, options, mask_for))(raw)
    unmasked = from_raw(raw, options | {"mask": None})
    return from_leaves(rules_of(unmasked).replace(mask=StaticMask.of(options["mask"], mask_for)), (unmasked.raw,))


def _check_constraint(constraint: Constraint, raw: jax.Array, saved: Array) -> None:
    """A checkpoint cannot say which function the user's own constraint was, but it knows what came out of it."""
    tolerance = math.sqrt(jnp.finfo(raw.dtype).eps)
    saved = to_device(saved, sharding_of(raw))
    if not jnp.allclose(constraint.forward(raw), saved, rtol=tolerance, atol=tolerance**2, equal_nan=True):
        raise ValueError(
            f"the constraint {constraint!r} in `like` does not give the value that was saved. "
            "Pass the constraint that the Param had then."
        )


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
    return str(saved) == dtype.name  # by name, which leaves byte order out


def _kind(dtype: np.dtype) -> str | None:
    names = ("bool", "integer", "floating", "complexfloating")
    return next((kind for kind in names if jnp.issubdtype(dtype, getattr(jnp, kind))), None)


def _text_of(leaf: object) -> str:
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type):
        return text(leaf.dtype, leaf.shape)
    return kinds.external_text(leaf) or f"a value of type {type(leaf).__name__}"
