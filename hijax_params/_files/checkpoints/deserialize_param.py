"""Loading a Param from a checkpoint. Its rules are decoded and checked first, and its numbers are read later."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.types import Booleans, Shape
from ..._param import Param, from_leaves, note_pruned, refs_of, rules_of, without_mask
from ..._param.options import as_array, checked_rules, raw_for
from ..._rules import builtin, encoding
from ..._rules.masks import StaticMask, as_booleans
from ..._rules.rules import Rules
from ..._storage import storage_for
from ...constraints import Constraint
from ..errors import Mismatch, damaged
from ..loader import Build, Loader, sharding_of
from ..tensors import Tensor
from .deserialize_array import require_jax_dtype
from .manifest import Node


class ParamPlanner:
    def __init__(self, tensors: Mapping[str, Tensor], loader: Loader) -> None:
        self.tensors, self.loader = tensors, loader
        self._values: dict[int, Param] = {}  # the first Param with each number in `shared_value`
        self._flags: dict[int, Param] = {}  # the same for `shared_flag`
        self._checked: set[Rules] = set()

    def fetch(self, name: str) -> np.ndarray:
        return np.asarray(self.tensors[name].fetch())

    def plan(self, node: Node, like: Any) -> Build:
        """`node` may also be a bare array, which becomes a Param with no rules where `like` has a Param."""
        tensor, value = self.tensors[node["raw" if "raw" in node else "tensor"]], self.tensors[node["tensor"]]
        if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
            raise damaged("a value and its raw numbers differ in shape or dtype")
        if node.get("form") != "python":
            require_jax_dtype(tensor)
        rules = self._rules(node, like)
        if refs_of(like):
            _require_same_static_rules(rules, like)
        return functools.partial(self._build, node, like, rules, tensor)

    def _rules(self, node: Node, like: Any) -> Rules:
        """The saved rules, with the user's own functions and class from `like`. The mask is read later."""
        if "type" in node and not isinstance(like, Param):
            raise Mismatch(f"a checkpoint holds no classes, so this {node['type']} needs like= with one here")
        own = {kind: _own_function(kind, name, like) for kind, name in encoding.own_functions(node).items()}
        rules = encoding.decode(node | {"mask": None}, (), self.fetch, **own)
        if rules not in self._checked:
            checked_rules(**{name: option for name, option in rules.options().items() if name != "mask"})
            self._checked.add(rules)
        subclass = rules_of(like).subclass
        return rules if subclass is None else rules.replace(subclass=subclass)

    def _build(self, node: Node, like: Any, rules: Rules, tensor: Tensor) -> Param:
        is_number = node.get("form") == "python"
        raw = self.loader.to_device(
            tensor.fetch().astype(like.dtype) if is_number else tensor.fetch(), sharding_of(like)
        )
        raw = as_array(raw)
        mask: Any = self.tensors[node["mask"]].fetch() if "mask" in node else None
        mask_for = tuple(node.get("mask_for", raw.shape))
        if rules.constraint is not None and node["raw"] != node["tensor"]:
            saved = self.loader.to_device(self.tensors[node["tensor"]].fetch(), sharding_of(raw))
            raw = _with_outside_edits(saved, raw, rules)
            del saved
        if mask is not None and rules.dynamic_mask and mask.shape == raw.shape:
            mask = self.loader.to_device(mask, sharding_of(raw))
        if refs_of(like):
            mask = None if mask is None else as_booleans(mask, raw.shape)
            return self.loader.edits.put(like, raw, frozen=rules.frozen, mask=mask)
        param = _new_param(raw, rules, mask, mask_for)
        if rules.dynamic_mask and mask is None and not refs_of(param):
            param = without_mask(param)
        if node.get("pruned"):
            note_pruned(param)
        if "shared_value" in node:
            param = self._with_shared_refs(node, param)
        # Waiting frees the temporary arrays. A Ref can only be waited for by reading it.
        jax.block_until_ready(param.frozen if refs_of(param) else param)
        return param

    def _with_shared_refs(self, node: Node, param: Param) -> Param:
        """`param` with the Refs of the Params that were loaded before it, and that it shared them with when saved."""
        first = self._values.setdefault(node["shared_value"], param)
        flagged = self._flags.setdefault(node["shared_flag"], param) if "shared_flag" in node else param
        if len({(x.shape, x.dtype, x.storage) for x in (first, flagged, param)}) > 1 or not refs_of(param):
            raise damaged("Params that share a value differ in shape, dtype or storage")
        return from_leaves(rules_of(param), (refs_of(first)[0], *refs_of(flagged)[1:]))


def _require_same_static_rules(rules: Rules, like: object) -> None:
    if not isinstance(like, Param):
        raise Mismatch('a Param in the checkpoint, a bare Ref in `like`. Use a Param with storage="ref" there')
    for name in ("hook", "constraint", "bounds"):
        if (saved := getattr(rules, name)) != (given := getattr(rules_of(like), name)):
            raise Mismatch(
                f"{name}={saved!r} in the checkpoint, {given!r} in `like`. A ref Param is filled in place, where its "
                f"{name} cannot change. Give it the same {name}, or get new Params with "
                'like=hp.wrap(like, storage="array")'
            )


def _own_function(kind: str, name: str, like: object) -> object:
    function = getattr(rules_of(like), kind)
    if function is None or isinstance(function, builtin.Builtin):
        raise Mismatch(
            f"it was saved with your own {kind} ({name}), and a checkpoint holds no code. "
            f"Pass like= with a Param that has this {kind} here"
        )
    return function


def _new_param(raw: jax.Array, rules: Rules, mask: Booleans | None, mask_for: Shape) -> Param:
    """A Param whose static mask was made for the shape `mask_for`, which `vmap` or `scan` may have changed since."""
    if mask is None or mask_for == raw.shape:
        leaves, rules = storage_for(rules).pack(raw, rules, mask)
        return from_leaves(rules, leaves)
    if raw.ndim > len(mask_for) and raw.shape[raw.ndim - len(mask_for) :] == mask_for:
        return jax.vmap(lambda raw: _new_param(raw, rules, mask, mask_for))(raw)
    unmasked = _new_param(raw, rules, None, raw.shape)
    return from_leaves(rules_of(unmasked).replace(mask=StaticMask.of(mask, mask_for)), (unmasked.raw,))


def _with_outside_edits(saved: jax.Array, raw: jax.Array, rules: Rules) -> jax.Array:
    """`raw`, changed wherever it does not give the `saved` value, which other tools see and may have edited."""
    constraint = rules.constraint
    assert constraint is not None
    if not _any_disagree(saved, raw, constraint):
        return raw
    if not isinstance(constraint, builtin.Builtin):  # a checkpoint cannot say which function it was
        raise ValueError(
            f"the constraint {constraint!r} in `like` does not give the value that was saved. Pass the constraint "
            "that the Param had then. If another tool has changed the value, read it with hp.load_weights."
        )
    edited = _disagree(saved, raw, constraint)
    value = jnp.where(edited, saved, constraint.forward(jnp.zeros_like(raw)))
    return jnp.where(edited, raw_for(value, rules, is_saved=True), raw)


def _disagree(saved: jax.Array, raw: jax.Array, constraint: Constraint) -> jax.Array:
    """Where `raw` and the `saved` value differ by more than the rounding of another device."""
    eps = float(jnp.finfo(raw.dtype).eps)
    tolerance = 2 * eps if raw.dtype.itemsize < 4 else 16 * eps
    if not isinstance(constraint, builtin.Builtin):  # nothing is known of its precision
        return ~jnp.isclose(constraint.forward(raw), saved, rtol=math.sqrt(eps), atol=eps, equal_nan=True)
    values = jnp.isclose(constraint.forward(raw), saved, tolerance, float(jnp.finfo(raw.dtype).tiny), equal_nan=True)
    return ~(values | jnp.isclose(constraint.inverse(saved), raw, tolerance, tolerance))


@functools.partial(jax.jit, static_argnums=2)
def _any_disagree(saved: jax.Array, raw: jax.Array, constraint: Constraint) -> jax.Array:
    return _disagree(saved, raw, constraint).any()
