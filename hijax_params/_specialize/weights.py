"""Reading a tree as `unwrap` does, but with a structure for each weight that has one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._param import Derived, Param, Tie, like, pattern_of, rules_of, trained
from .._rules.builtin import Builtin
from .._rules.hooked import hooked
from .._rules.masks import StaticMask
from .._storage.compact import unfolded
from .._trees import paths
from .._trees.reading import Reader
from .._trees.sites import Site
from ..derived._lora import Lora
from ..derived._quantize import Quantized
from . import custom, report
from .adapted import adapted
from .frozen import Frozen
from .held import Held, held
from .interpreter import Slot, Tracked, call, tracked, untracked
from .quantized import quantized
from .rows import Rows
from .structure import Value

_BUILT_IN: dict[type, tuple[str, Callable[..., Value]]] = {
    Lora: ("adapter", adapted),
    Quantized: ("quantized", quantized),
}


class StructureReader(Reader):
    """Its values are slots of the interpreter."""

    def _read(self, site: Site) -> Any:
        if isinstance(site.leaf, Param):
            with paths.at(site.path):
                value, kind, dense_because = _param(site.leaf)
            if kind and not (site.owner and type(site.owner.leaf.fn) in _BUILT_IN):
                report.found(site.path, kind, dense_because)
            return tracked(value, site.path)
        if isinstance(site.leaf.fn, Tie):
            report.found(site.path, site.leaf.fn.label)
            return _applied(site.leaf.fn.apply, [self.value(self.target(site))])
        site.leaf.check()
        return _derived(site, {name: self.value(self._parts[site, id(x)]) for name, x in site.leaf.parts.items()})


def _applied(function: Callable[..., jax.Array], operands: list[Slot]) -> Slot:
    return call(function, operands) if any(isinstance(x, Tracked) for x in operands) else function(*operands)


def _derived(site: Site, parts: dict[str, Slot]) -> Slot:
    derived: Derived = site.leaf
    fn, values = derived.fn, {name: untracked(part) for name, part in parts.items()}
    if type(fn) in _BUILT_IN:
        kind, make = _BUILT_IN[type(fn)]
        if not (site.owner and type(site.owner.leaf.fn) in _BUILT_IN):
            report.found(site.path, kind)
        return tracked(make(fn, **values), site.path)
    if not any(hasattr(fn, member) for member in custom.MEMBERS):
        report.found(site.path, "derived", "its function has no take, matmul or rmatmul")
        return _applied(lambda *arrays: fn(**dict(zip(parts, arrays, strict=True))), list(parts.values()))
    report.found(site.path, "derived")
    with paths.at(site.path):
        stacked = custom.stacked(derived)
    return Tracked(custom.Custom(values, fn, site.path, derived.shape, derived.dtype, stacked), site.path)


def _param(param: Param) -> tuple[Value, str, str]:
    """Its value, what `explain` calls it, and why it is dense if it need not have been."""
    pattern, is_compact = pattern_of(param), param.storage == "compact"
    obstacle = _obstacle(param) if is_compact else ""
    if is_compact and not obstacle:
        return _rows(param), "compact", ""
    if not isinstance(pattern, np.ndarray) or not param.size:
        return param.value, *(("", "") if pattern is None else ("held by data", "its flag or mask is not static"))
    if param.hook and not pattern.any():
        return param.value, "frozen", "it has a hook, which must run"
    value = held(param.value, pattern)
    return value, "compact" if is_compact else {Frozen: "frozen", Held: "held layers"}.get(type(value), ""), obstacle


def _obstacle(param: Param) -> str:
    """Why a compact Param cannot be kept in its two parts."""
    mask = rules_of(param).mask
    assert mask is not None
    if param.constraint or not isinstance(param.hook, Builtin | None):
        return "a constraint, or a hook of your own, needs the whole value"
    if sum(size > 1 for size in mask.pattern.shape) != 1 or param.shape != mask.value_shape:
        return "its mask does not select whole slices along one axis"
    return ""


def _rows(param: Param) -> Rows:
    rules = rules_of(param)
    assert rules.mask is not None
    rows, chosen = unfolded(trained(param), rules), rules.mask.pattern.ravel()
    rows = jax.lax.stop_gradient(rows) if rules.frozen else hooked(rows, rules.hook)
    axis = int(np.argmax(rules.mask.pattern.shape))
    return Rows(Frozen.of(like(param)), rows, axis, StaticMask.of(chosen, chosen.shape))
