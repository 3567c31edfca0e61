"""Putting new numbers into a core Param without losing its rules. Flax has many routes for that; all end here."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import jax
import numpy as np

from .._jax.arraylike import read
from .._jax.types import T
from .._param import (
    OPTIONS,
    Derived,
    Param,
    Value,
    as_array,
    from_leaves,
    from_raw,
    like,
    map_leaves,
    raw_for,
    refs_of,
    rules_of,
    with_parts,
)
from .._rules.hold import refuse_derivative
from .._rules.rules import Rules
from .._storage import storage_for
from ..derived._quantized import is_split_like

Inner = Param | Derived  # what a variable with rules holds
_NUMBERS = (jax.Array, np.ndarray, np.number, int, float, complex, list)
_CUT_OFF = (
    "a differentiated value was assigned to a frozen parameter, so what it was computed from would get no gradient. "
    "To train an update of a frozen weight, use hp.lora or hp.Derived. For a layer that assigns to its own weights, "
    "such as nnx.WeightNorm, call hp.unwrap(model)(x). To drop the gradient, assign jax.lax.stop_gradient(value)."
)


def writable(param: T) -> T:
    """A copy to assign to, because variables may share a core Param. One in a Ref is assigned in place."""
    return param if refs_of(param) else copy.copy(param)


def own(param: Inner) -> Inner:
    """`param` for another variable. A Derived is copied, as its parts are mutable and its ties may have old targets."""
    return copy.copy(param) if isinstance(param, Derived) else param


def with_new_refs(param: Inner) -> Inner:
    if isinstance(param, Derived):
        return with_parts(param.fn, {name: with_new_refs(part) for name, part in param.parts.items()})
    return param.copy() if refs_of(param) else param


def with_options(param: Inner, value: Value | None, options: dict[str, Any]) -> Inner:
    if isinstance(param, Param):
        return param.replace(value, **options) if options else param
    if value is not None or options.keys() - {"frozen"}:
        raise TypeError("a Derived takes no option but frozen=. Set the others on its parts, or with hp.wrap.")
    param = copy.copy(param)
    if options:
        param.frozen = options["frozen"]
    return param


def with_value(param: Inner, value: object) -> Inner:
    """`param` with `value` as what the model computes with. As in Flax, the shape and the dtype may change."""
    if isinstance(value, Derived):
        return with_rules_added(param, value)
    if isinstance(param, Derived):
        return _with_parts_from(param, value)
    return _with_numbers(param, value)


def _with_numbers(param: Param, value: object) -> Param:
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


def _with_parts_from(derived: Derived, value: object) -> Derived:
    if isinstance(value, Mapping) and value.keys() <= derived.parts.keys():
        return with_parts(derived.fn, derived.parts | {k: with_value(derived.parts[k], x) for k, x in value.items()})
    if not isinstance(value, jax.ShapeDtypeStruct | jax.P | None):
        raise parts_are_missing()

    def describing(leaf: jax.Array) -> object:
        """A part of another shape is laid out as it is now, or else is on every device."""
        sharding = getattr(leaf, "sharding", None)
        if isinstance(value, jax.P):
            return value if is_split_like(leaf, derived.shape) else getattr(sharding, "spec", jax.P())
        if value is not None and isinstance(value.sharding, jax.NamedSharding):
            whole = value.sharding.update(spec=jax.P())
            sharding = value.sharding if is_split_like(leaf, derived.shape) else sharding or whole
        return None if value is None else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return for_params(lambda param: map_leaves(describing, param), derived)


def for_params(function: Callable[..., object], tree: T, *rest: object) -> T:
    return jax.tree.map(function, tree, *rest, is_leaf=lambda node: isinstance(node, Param))


def from_value(rules: Rules, value: object) -> Param:
    """A Param from rules and a plain array, as `nnx.merge` gets them from a GraphDef and a pure dict."""
    storage = storage_for(rules)
    if not isinstance(value, _NUMBERS):
        return from_leaves(rules, (value,) * len(storage.keys))
    if rules.dynamic_mask or rules.storage == "ref":
        raise _mask_is_missing()
    return from_raw(_raw(value, rules), rules.options() | {"mask": rules.mask and rules.mask.pattern}, rules.subclass)


def _raw(value: object, rules: Rules) -> jax.Array:
    return raw_for(as_array(value), rules, is_saved=True)


def assigned(param: Inner, value: Any) -> Any:
    """`value`, on its way into `param` by an assignment, where a frozen one would cut off its derivative."""
    is_frozen = isinstance(param, Param) and param.frozen is True
    return refuse_derivative(read(value), _CUT_OFF) if is_frozen else value


def with_rules_added(param: Inner, other: Inner) -> Inner:
    """The numbers of `other`, with its options, and with those of `param` where it has none."""
    if isinstance(other, Derived):
        if not _are_alike(param, other):
            return other
        return with_parts(other.fn, {k: with_rules_added(param.parts[k], x) for k, x in other.parts.items()})
    if isinstance(param, Derived):
        raise parts_are_missing()
    if rules_of(other) == rules_of(param):
        return other
    added = given({name: getattr(other, name) for name in OPTIONS})
    if "constraint" in added:
        new = param.replace(raw=other.raw, **added)
    else:
        new = param.replace(value=other.raw, **added) if added else _with_numbers(param, other.raw)
    subclass = rules_of(other).subclass
    return from_raw(new.raw, {name: getattr(new, name) for name in OPTIONS}, subclass) if subclass else new


def _are_alike(old: object, new: Derived) -> TypeGuard[Derived]:
    return isinstance(old, Derived) and old.fn == new.fn and old.parts.keys() == new.parts.keys()


def removes_a_rule(old: object, new: object) -> bool:
    if isinstance(old, Derived):
        if isinstance(new, Derived) and _are_alike(old, new):
            return any(removes_a_rule(part, new.parts[name]) for name, part in old.parts.items())
        return True
    if not isinstance(old, Param) or rules_of(old) == rules_of(new):
        return False
    return bool(given(rules_of(old).fields()).keys() - given(rules_of(new).fields()))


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


def parts_are_missing() -> TypeError:
    return TypeError(
        "this parameter is derived, and a plain array does not say what its parts are. Load weights with "
        "model = hp.load_weights(model, weights), assign to one of its `.parts`, or call hp.merge first."
    )
