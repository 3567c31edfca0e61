"""Checking what a user passes to Param: its value and its options."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .._jax.arraylike import ArrayLike, read
from .._rules.bounds import Bounds, BoundsLike
from .._rules.hooked import Hook
from .._rules.masks import MaskLike
from .._rules.rules import Rules, as_flag
from .._storage.hitype import type_of
from ..constraints import Constraint

StorageName = Literal["array", "hijax", "ref", "compact"]
Value = jax.typing.ArrayLike | jax.ShapeDtypeStruct | ArrayLike | Sequence[object]


class Options(TypedDict, total=False):
    """The keywords of Param."""

    frozen: bool
    mask: MaskLike | None
    dynamic_mask: bool
    hook: Hook | None
    constraint: Constraint | None
    storage: StorageName
    bounds: BoundsLike | None


OPTIONS = tuple(Options.__annotations__)


def check_option_names(options: Mapping[str, object]) -> None:
    unknown = sorted(options.keys() - OPTIONS)
    if unknown:
        raise TypeError(f"{unknown[0]!r} is not an option of Param. The options are {', '.join(OPTIONS)}.")


def checked_rules(
    frozen: bool,
    dynamic_mask: bool,
    hook: Hook | None,
    constraint: Constraint | None,
    storage: str,
    bounds: BoundsLike | None,
) -> Rules:
    if hook is not None and not callable(hook):
        raise TypeError(f"hook={hook!r} is not a function. Pass one from cotangent to cotangent, or see hp.hooks.")
    if constraint is not None and not isinstance(constraint, Constraint):
        raise TypeError(
            f"constraint={constraint!r} is not a Constraint. Pass hp.constraints.positive(), interval(lo, hi), "
            "or custom(forward, inverse)."
        )
    for name, option in (("hook", hook), ("constraint", constraint), ("storage", storage)):
        if not isinstance(option, Hashable):
            raise TypeError(f"{name}={option!r} must be hashable, because it is static. Wrap it in a plain function.")
    if bounds is not None and constraint is not None:
        raise ValueError("a Param takes bounds= or constraint=, not both. Pass None for the one that is to go.")
    flags = as_flag(frozen, "frozen"), None, as_flag(dynamic_mask, "dynamic_mask")
    return Rules.of(storage, *flags, hook, constraint, None if bounds is None else Bounds.of(bounds))


def as_array(value: Any) -> jax.Array:
    ruled = type_of(value)
    if ruled and (ruled.rules.frozen or ruled.rules.mask or ruled.rules.hook or ruled.rules.bounds):
        raise TypeError(
            f"this is the bare leaf of a hijax Param, {ruled}, whose rules would be lost here. Pass the Param itself, "
            "as is_leaf=hp.is_param gives it, or jnp.asarray(leaf) for the numbers alone."
        )
    if isinstance(value, ArrayLike) and ruled is None:
        raise TypeError(
            "the value is a Param already, or a Derived. Change a Param's options with p.replace(...), or pass p.value."
        )
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        try:
            value = jnp.array(read(value))  # a copy: the caller may edit a NumPy array later
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the value of a Param is one array, but this is a {type(value).__name__}. For a tree, use hp.wrap."
            ) from error
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(
            f"the value has dtype {value.dtype}, which has no gradient. Pass floats: 1.0, or x.astype(jnp.float32)."
        )
    # A weak type would turn strong at the first update, and the step would compile twice.
    if isinstance(value, jax.Array) and jax.typeof(value).weak_type:
        return jax.lax.convert_element_type(value, value.dtype)
    return value


def in_dtype(value: Value, dtype: DTypeLike) -> jax.Array:
    array = jnp.asarray(read(value))
    if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"a {array.dtype} value does not fit a {dtype} Param. Assign its `.real`.")
    return jax.lax.convert_element_type(array, dtype)


def raw_for(value: jax.Array, rules: Rules, *, is_saved: bool = False) -> jax.Array:
    """The raw numbers of `value`, which is checked. One that `is_saved` may have reached the edge of a constraint."""
    if rules.bounds is not None:
        return rules.bounds.admit(value)
    if rules.constraint is None or isinstance(value, jax.ShapeDtypeStruct):
        return value
    return rules.constraint.to_raw(value, on_edge=is_saved)
