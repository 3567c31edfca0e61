"""The names that pickles use. There is nothing here to call: `pickle.loads` does that.

A pickle names the module of each class and function in it. Ours name `new` or `call`, and pass a key that stays the
same when the code moves. This file also has all that the pickles of earlier releases need.
"""

from __future__ import annotations

import copyreg
import importlib
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, cast

from . import derived  # noqa: F401  (it defines the formulas)
from ._implicit import iteration
from ._optimizer import fixed_layout, state
from ._param import Derived, Param, from_raw, with_parts, without_mask
from ._rules import bounds, formula, masks, rules
from ._storage import hitype
from ._trees import tables, vectors

__all__: list[str] = []

_BY_KEY: dict[str, Callable[..., object]] = {}
_KEYS: dict[Callable[..., object], str] = {}


def new(key: str, *args: object) -> Any:
    """An instance of the class with this key, whose state the pickle then sets."""
    kind = _named(key)
    return kind.__new__(kind, *args)


def call(key: str, *args: object) -> Any:
    return _named(key)(*args)


def _named(key: str) -> Any:
    if backend := key.rpartition(".")[0]:
        importlib.import_module(f"{__package__}.{backend}")
    return _BY_KEY[key]


def _reduce(self: object, protocol: SupportsIndex) -> tuple[object, ...]:
    maker, args, *rest = cast(tuple[Any, ...], object.__reduce_ex__(self, max(int(protocol), 2)))
    if maker is vars(copyreg)["__newobj__"] and args[0] in _KEYS:
        return new, (_KEYS[args[0]], *args[1:]), *rest
    return (call, (_KEYS[maker], *args), *rest) if maker in _KEYS else (maker, args, *rest)


def register(makers: dict[str, Callable[..., object]]) -> None:
    """Give classes and functions their keys. Those of a backend begin with its name and a dot."""
    for key, maker in makers.items():
        _BY_KEY[key], _KEYS[maker] = maker, key
        if isinstance(maker, type):
            maker.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]


register(
    {
        "Param": Param,
        "param": from_raw,
        "param without mask": without_mask,
        "Derived": Derived,
        "derived": with_parts,
        "Rules": rules.Rules,
        "rules": rules.Rules.of,
        "Subclass": rules.Subclass,
        "StaticMask": masks.StaticMask,
        "static mask": masks.StaticMask.from_bits,
        "Bounds": bounds.Bounds,
        "RuledArray": hitype.RuledArray,
        "OptimizerState": state.OptimizerState,
        "Layout": state.Layout,
        "Seat": state.Seat,
        "OwnClocksState": fixed_layout.OwnClocksState,
        "Unravel": vectors.Unravel,
        "Summary": tables.Summary,
        "Row": tables.Row,
        "FixedPointInfo": iteration.FixedPointInfo,
        **{f"formula {kind.name}": kind for kind in formula.Formula.__subclasses__() if hasattr(kind, "name")},
    }
)

# Pickles of release 0.1 name private modules. These have moved since, and `tests/stored/` notices if another does.
for _name, _module in {
    "_masks": masks,
    "_hitype": hitype,
    "_summary": tables,
    "_implicit._iteration": iteration,
    "_optimizer.own_clocks": fixed_layout,
}.items():
    sys.modules[f"{__package__}.{_name}"] = _module
