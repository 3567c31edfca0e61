"""Putting new numbers into a core Param without losing its rules. Flax has many routes for that; all end here."""

from __future__ import annotations

import copy
from typing import Any

import jax
import numpy as np

from .._jax.arraylike import read
from .._jax.types import T
from .._param import Param, from_leaves, from_raw, like, map_leaves, refs_of, rules_of
from .._param.options import OPTIONS, as_array, raw_for
from .._rules.hold import refuse_derivative
from .._rules.rules import Rules
from .._storage import storage_for

_NUMBERS = (jax.Array, np.ndarray, np.number, int, float, complex, list)
_CUT_OFF = (
    "a differentiated value was assigned to a frozen parameter, so what it was computed from would get no gradient. "
    "To train an update of a frozen weight, use hp.lora or hp.Derived. For a layer that assigns to its own weights, "
    "such as nnx.WeightNorm, call hp.unwrap(model)(x). To drop the gradient, assign jax.lax.stop_gradient(value)."
)


def writable(param: Param) -> Param:
    """A Param to assign to. Variables may share a core Param, so none is changed, unless it lives in a Ref."""
    return param if refs_of(param) else copy.copy(param)


def with_value(param: Param, value: object) -> Param:
    """`param` with `value` as what the model computes with. As in Flax, the shape and the dtype may change."""
    value = value if isinstance(value, _NUMBERS) else read(value)
    if not isinstance(value, _NUMBERS):
        return map_leaves(lambda leaf: _standing_for(leaf, param, value), param)
    old = like(param)
    if isinstance(old, jax.Array | jax.Ref) and (old.shape, old.dtype) == _shape_and_dtype(value):
        param = writable(param)
        param.raw = _raw(value, rules_of(param))
        return param
    if param.dynamic_mask and not isinstance(old, jax.Array | np.ndarray | jax.Ref):
        raise _mask_is_missing()
    return param.replace(raw=_raw(value, rules_of(param)))


def from_value(rules: Rules, value: object) -> Param:
    """A Param from rules and a plain array, as `nnx.merge` gets them from a GraphDef and a pure dict."""
    storage = storage_for(rules)
    if not isinstance(value, _NUMBERS):
        return from_leaves(rules, (value,) * len(storage.keys))
    if rules.dynamic_mask or rules.storage == "ref":
        raise _mask_is_missing()
    return from_raw(_raw(value, rules), rules.options() | {"mask": rules.mask and rules.mask.pattern})


def _raw(value: object, rules: Rules) -> jax.Array:
    return raw_for(as_array(value), rules, is_saved=True)


def assigned(param: Param, value: T) -> T:
    """`value`, on its way into `param` by an assignment, where a frozen one would cut off its derivative."""
    return refuse_derivative(value, _CUT_OFF) if param.frozen is True else value


def with_rules_added(param: Param, other: Param) -> Param:
    """The numbers of `other`, with its options, and with those of `param` where it has none."""
    if rules_of(other) is rules_of(param):
        return other
    added = given({name: getattr(other, name) for name in OPTIONS})
    if "constraint" in added:
        return param.replace(raw=other.raw, **added)
    return param.replace(value=other.raw, **added) if added else with_value(param, other.raw)


def removes_a_rule(old: Rules, new: Rules) -> bool:
    return old is not new and bool(given(old.fields()).keys() - given(new.fields()))


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not at their defaults."""
    defaults = Rules.of().fields()
    return {
        name: option
        for name, option in options.items()
        if option is not None and (defaults[name] is None or option != defaults[name])
    }


def _shape_and_dtype(value: object) -> tuple[object, object]:
    return getattr(value, "shape", None), getattr(value, "dtype", None)


def _standing_for(leaf: jax.Array, param: Param, value: object) -> object:
    """Flax also puts shapes and partition specs into variables. Each leaf gets the one that describes it."""
    is_only_leaf = len(storage_for(rules_of(param)).keys) == 1
    if not isinstance(value, jax.ShapeDtypeStruct) or is_only_leaf or not hasattr(leaf, "dtype"):
        return value
    if leaf.shape != param.shape:
        return jax.ShapeDtypeStruct(leaf.shape, value.dtype)
    return value if leaf.dtype == param.dtype else value.update(dtype=leaf.dtype)


def _mask_is_missing() -> ValueError:
    return ValueError(
        "this parameter's mask is data, and neither the plain array nor the abstract model has it. Load the array "
        "into a real model with nnx.update(model, arrays), or keep the mask with nnx.state(model) or hp.save."
    )
