"""The built-in functions of derived parameters: a name and plain fields, so they compare by value and can be stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, get_type_hints

import jax.numpy as jnp

Function = Callable[..., Any]

_BY_NAME: dict[str, type[Formula]] = {}


@dataclasses.dataclass(frozen=True)
class Formula:
    """Subclasses are frozen dataclasses. Their names and fields are part of the checkpoint format.

    A new field needs a default, which is what stored data without it means.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        _BY_NAME[name] = cls


def encode(function: Function) -> dict[str, Any]:
    """`function` as JSON. A user's own is `{"own": name}`, also where it is a field of a built-in one."""
    if function is jnp.transpose:  # the usual function of a tie
        return {"name": "transpose", "fields": {}}
    if not isinstance(function, Formula):
        return {"own": getattr(function, "__name__", type(function).__name__)}
    fields = {name: encode(x) if callable(x) else x for name, x in vars(function).items()}
    return {"name": function.name, "fields": fields}


def decode(spec: dict[str, Any], like: Function | None = None) -> Function:
    """The inverse of `encode`. A user's own function is taken from the same place in `like`."""
    if "own" in spec:
        if like is None or isinstance(like, Formula):
            raise ValueError(
                f"it is computed by your own function ({spec['own']}), and stored data holds no code. "
                "Pass like= with a tree that has this function here"
            )
        return like
    if spec["name"] == "transpose":
        return jnp.transpose
    if spec["name"] not in _BY_NAME:
        raise ValueError(f"{spec['name']!r} is not a built-in derived parameter. Those are {', '.join(_BY_NAME)}.")
    fields = {
        name: decode(x, getattr(like, name, None)) if isinstance(x, dict) else tuple(x) if isinstance(x, list) else x
        for name, x in spec["fields"].items()
    }
    kind = _BY_NAME[spec["name"]]
    declared = get_type_hints(kind)
    required = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
    for name in sorted(fields.keys() | required):
        if name not in fields or declared.get(name) not in _types_of(fields[name]):
            raise ValueError(f"its {kind.name} has no valid {name!r}, so it is damaged. Use another copy")
    return kind(**fields)  # type: ignore[return-value]


def _types_of(value: object) -> list[object]:
    """The annotations of a field that may hold `value`."""
    if value is None or callable(value):
        return [Function | None]
    if isinstance(value, tuple):
        return [tuple[int, ...]] if all(type(x) is int for x in value) else []
    return [int, float] if type(value) is int else [type(value)]
