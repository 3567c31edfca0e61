"""Built-in hooks and constraints: a name and some numbers, so that they can be stored without pickle."""

from __future__ import annotations

import dataclasses
import math
from typing import ClassVar

import numpy as np

from .._jax.tracing import Tracer

_BY_NAME: dict[str, type[Builtin]] = {}


@dataclasses.dataclass(frozen=True)
class Builtin:
    """Subclasses are frozen dataclasses of floats. Their names are part of the checkpoint format."""

    name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        _BY_NAME[name] = cls

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, dataclasses.astuple(self)))})"


def named(name: str, *arguments: str) -> Builtin:
    if name not in _BY_NAME:
        raise ValueError(f"{name!r} is not a built-in hook or constraint. Those are {', '.join(sorted(_BY_NAME))}.")
    return _BY_NAME[name](*(as_number(float(argument), name) for argument in arguments))


def as_number(x: float, name: str) -> float:
    if isinstance(x, Tracer | str) or x is None or np.ndim(x) != 0 or np.iscomplexobj(x) or math.isnan(x):
        raise TypeError(f"`{name}` is part of a Param's static rules and must be one real number, but it is {x!r}.")
    return float(x)
