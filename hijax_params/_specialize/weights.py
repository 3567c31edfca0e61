"""Reading a tree as `unwrap` does, but with a structure for each weight that has one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._jax.arraylike import read
from .._param import Derived, Param, Tie, like, pattern_of, rules_of, trained
from .._rules.builtin import Builtin
from .._rules.hooked import hooked
from .._rules.masks import StaticMask
from .._storage.compact import layout_of
from .._trees import paths
from .._trees.reading import Reader
from .._trees.sites import Site, Sites
from ..derived._lora import Lora
from ..derived._quantized import Quantized
from . import custom, report
from .adapted import adapted
from .compact import Entries, Rows
from .dora import dora
from .frozen import Frozen
from .held import Held, held
from .interpreter import Slot, Tracked, call, tracked, untracked
from .quantized import quantized
from .structure import Value

Found = Callable[..., None]  # tells `explain` what kind of weight this is, and perhaps why it is dense

_BUILT_IN: dict[type, tuple[str, Callable[..., Value]]] = {
    Lora: ("adapter", lambda fn, **parts: (dora if "length" in parts else adapted)(fn, **parts)),
    Quantized: ("quantized", quantized),
}


class StructureReader(Reader):
    """Its values are slots of the interpreter. `name` is that of the argument, with which `explain` starts a path."""

    def __init__(self, sites: Sites[object], name: str) -> None:
        super().__init__(sites)
        self._name = name

    def _read(self, site: Site) -> Any:
        path = f"{self._name}/{site.path}".removesuffix("/")
        # A part of an adapter or a quantized weight has no uses of its own.
        is_inside = site.owner is not None and is_built_in(site.owner.leaf)
        found = _unreported if is_inside else functools.partial(report.found, path)
        if isinstance(site.leaf, Param):
            with paths.at(site.path):
                return tracked(_param(site.leaf, found), path)
        if isinstance(site.leaf.fn, Tie):
            found(site.leaf.fn.label)
            return _applied(site.leaf.fn.apply, [self.value(self.target(site))])
        parts: dict[str, Slot] = {name: self.value(self.part(site, name)) for name in site.leaf.parts}
        with paths.at(site.path):
            return _derived(site.leaf, parts, path, found)


def is_built_in(weight: Derived) -> bool:
    return type(weight.fn) in _BUILT_IN


def slot_of(weight: Param | Derived | jax.Array) -> Slot:
    """One weight, without the tree that it is in. A map may have put arrays in the place of its parts."""
    if isinstance(weight, Param):
        return tracked(_param(weight, _unreported), "")
    if isinstance(weight, Derived) and weight.parts:
        return _derived(weight, {name: slot_of(part) for name, part in weight.parts.items()}, "", _unreported)
    return read(weight)


def _unreported(*_: str) -> None:
    pass


def _applied(function: Callable[..., jax.Array], operands: list[Slot]) -> Slot:
    return call(function, operands) if any(isinstance(x, Tracked) for x in operands) else function(*operands)


def _derived(derived: Derived, parts: dict[str, Slot], path: str, found: Found) -> Slot:
    derived.check()
    fn, values = derived.fn, {name: untracked(part) for name, part in parts.items()}
    if is_built_in(derived):
        derived.shape  # noqa: B018  (parts that do not fit each other raise here, with the function's own message)
        kind, make = _BUILT_IN[type(fn)]
        found(kind)
        return tracked(make(fn, **values), path)
    is_constant = custom.is_constant(derived, values)
    if is_constant or any(hasattr(fn, member) for member in custom.MEMBERS):
        found("derived")
        fields = values, fn, path, derived.shape, derived.dtype, custom.stacked(derived)
        return Tracked(Frozen(custom.Constant(*fields)) if is_constant else custom.Custom(*fields), path)
    found("derived", "its function has no take, matmul or rmatmul")
    return _applied(lambda *arrays: fn(**dict(zip(parts, arrays, strict=True))), list(parts.values()))


def _param(param: Param, found: Found) -> Value:
    pattern = pattern_of(param)
    obstacle = _obstacle(param) if param.storage == "compact" else ""
    if param.storage == "compact" and not obstacle:
        found("compact")
        return _compact(param)
    if pattern is None or not param.size:
        return param.value
    if not isinstance(pattern, np.ndarray):
        found("masked", "its flag or mask is not static")
        return param.value
    if param.hook and not pattern.any():
        found("frozen", "it has a hook")
        return param.value
    value = held(param.value, pattern)
    if obstacle:
        found("compact", obstacle)
    elif isinstance(value, Frozen | Held):
        found("frozen" if isinstance(value, Frozen) else "held layers")
    elif not pattern.all():
        found("masked", "its mask holds no whole layer")
    return value


def _obstacle(param: Param) -> str:
    """Why a compact Param cannot be kept in its two parts, or an empty string if it can."""
    if not all(isinstance(function, Builtin | None) for function in (param.constraint, param.hook)):
        return "a constraint or a hook of your own needs the whole value"
    if not (param.ndim and param.size and layout_of(rules_of(param)).fits(trained(param).shape, param.shape)):
        return "it is a scalar, or has been stacked or sliced"
    return ""


def _compact(param: Param) -> Rows | Entries:
    rules, entries = rules_of(param), trained(param)
    assert rules.mask is not None
    entries = entries if rules.constraint is None else rules.constraint.forward(entries)
    entries = jax.lax.stop_gradient(entries) if rules.frozen else hooked(entries, rules.hook)
    if rules.constraint or sum(size > 1 for size in rules.mask.pattern.shape) != 1:
        return Entries(jax.lax.stop_gradient(like(param)), entries, rules)
    axis, chosen = int(np.argmax(rules.mask.pattern.shape)), rules.mask.pattern.ravel()
    return Rows(Frozen.of(like(param)), layout_of(rules).unfold(entries), axis, StaticMask.of(chosen, chosen.shape))
