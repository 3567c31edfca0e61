"""Rules as JSON: the one encoding, which checkpoints, `jax.export` and Flax's serialization all use.

`design/checkpoint-format.md` specifies the fields. Decoding runs no code from the data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._jax.types import Shape
from . import formula
from .bounds import Bounds
from .builtin import Builtin
from .masks import StaticMask
from .rules import Rules

Fields = dict[str, Any]
FUNCTIONS = ("hook", "constraint")


def encode(rules: Rules, shape: Shape | None, store: Callable[[str, np.ndarray], object]) -> Fields:
    """The rules of a value of `shape`. `store(field, array)` gives what stands for an array, such as a name."""
    fields: Fields = {"frozen": rules.frozen, "storage": rules.storage, "dynamic_mask": rules.dynamic_mask}
    for name in FUNCTIONS:
        if (function := getattr(rules, name)) is not None:
            fields[name] = formula.encode(function)
    if rules.mask is not None:
        fields["mask"] = store("mask", rules.mask.array)
        if rules.mask.value_shape != shape:
            fields["mask_for"] = rules.mask.value_shape
    if rules.bounds is not None:
        ends = np.stack(rules.bounds.pair)
        fields["bounds"] = {"ends": store("bounds", ends)} if rules.bounds.shape else [repr(float(x)) for x in ends]
    return fields


def decode(fields: Mapping[str, Any], shape: Shape, fetch: Callable[[Any], np.ndarray], **own: object) -> Rules:
    """The inverse of `encode`. `own` has the functions that `own_functions` names."""
    options = {name: fields[name] for name in ("frozen", "storage", "dynamic_mask") if name in fields}
    for name in FUNCTIONS:
        if fields.get(name) is not None:
            options[name] = own[name] if name in own else formula.decode(fields[name], family=Builtin)
    if fields.get("mask") is not None:
        options["mask"] = StaticMask.of(fetch(fields["mask"]), tuple(fields.get("mask_for", shape)))
    if bounds := fields.get("bounds"):
        options["bounds"] = Bounds.of(list(fetch(bounds["ends"]) if isinstance(bounds, dict) else map(float, bounds)))
    return Rules.of(**options)


def own_functions(fields: Mapping[str, Any]) -> dict[str, str]:
    """The names of the user's own hook and constraint, which are code and so are not in `fields`."""
    return {name: own for name in FUNCTIONS if (own := formula.own_name(fields.get(name))) is not None}
