"""Built-in functions, and the one JSON encoding of functions: those of derived parameters, hooks and constraints.

A built-in function is a name and plain fields, so it compares by value and can be stored without pickle.

Checkpoints and exported programs of earlier releases must stay readable:

- Before version 3, a hook or a constraint was a list of its name and its numbers as text.
- A field that was added after a release has a default, which must mean what that release's files meant.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, get_type_hints

import jax.numpy as jnp
import msgspec

Function = Callable[..., Any]

_BY_NAME: dict[str, type[Formula]] = {}
_INFINITIES = {"inf": math.inf, "-inf": -math.inf}  # JSON has none, so they are written as text


@dataclasses.dataclass(frozen=True)
class Formula:
    """Subclasses are frozen dataclasses. Their names and fields are part of the checkpoint format."""

    name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            _BY_NAME[name] = cls


def encode(function: object) -> dict[str, Any]:
    """`function` as JSON. A user's own is `{"own": name}`, also where it is a field of a built-in one."""
    if function is jnp.transpose:  # the usual function of a tie
        return {"name": "transpose", "fields": {}}
    if not isinstance(function, Formula):
        return {"own": getattr(function, "__name__", type(function).__name__.lstrip("_"))}
    fields = {field.name: getattr(function, field.name) for field in dataclasses.fields(function)}
    return {"name": function.name, "fields": {name: _encoded_field(value) for name, value in fields.items()}}


def _encoded_field(value: object) -> object:
    if callable(value):
        return encode(value)
    return repr(value) if isinstance(value, float) and math.isinf(value) else value


def own_name(encoded: object) -> str | None:
    """The name of the user's own function, if that is what `encoded` stands for."""
    return str(encoded["own"]) if isinstance(encoded, dict) and list(encoded) == ["own"] else None


def decode(encoded: object, like: object = None, family: type[Formula] = Formula) -> Any:
    """The inverse of `encode`, for a subclass of `family`. A user's own function is taken from `like`."""
    if (name := own_name(encoded)) is not None:
        if like is None or isinstance(like, Formula):
            raise ValueError(
                f"it is computed by your own function ({name}), and stored data holds no code. "
                "Pass like= with a tree that has this function here"
            )
        return like
    if family is Formula and encoded == encode(jnp.transpose):
        return jnp.transpose
    match encoded:
        case [str(name), *numbers]:
            kind = _named(name, family)
            fields = dict(zip(_annotations(kind.name), (float(str(x)) for x in numbers), strict=True))
        case {"name": str(name), "fields": dict(fields), **others} if not others:
            kind = _named(name, family)
        case _:
            raise ValueError("a function has no valid name and fields, so it is damaged. Use another copy")
    required = (field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING)
    return kind(**{name: _decoded_field(kind, name, fields, like) for name in sorted({*fields, *required})})


def _named(name: str, family: type[Formula]) -> type[Formula]:
    known = {name: kind for name, kind in _BY_NAME.items() if issubclass(kind, family)}
    if name not in known:
        raise ValueError(f"{name!r} is not a built-in function for this place. Those are {', '.join(sorted(known))}.")
    return known[name]


def _decoded_field(kind: type[Formula], name: str, fields: dict[str, Any], like: object) -> object:
    try:
        annotation, value = _annotations(kind.name)[name], fields[name]
        if annotation == Function | None:
            return None if value is None else decode(msgspec.convert(value, dict), getattr(like, name, None))
        if annotation is float and isinstance(value, str):
            return _INFINITIES[value]
        return msgspec.convert(value, annotation)
    except (KeyError, msgspec.ValidationError, RecursionError):
        raise ValueError(f"its {kind.name} has no valid {name!r}, so it is damaged. Use another copy") from None


@functools.cache
def _annotations(name: str) -> dict[str, Any]:
    hints = get_type_hints(_BY_NAME[name])
    return {field.name: hints[field.name] for field in dataclasses.fields(_BY_NAME[name])}
