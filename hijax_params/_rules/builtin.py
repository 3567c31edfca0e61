"""Built-in hooks and constraints: a name and some numbers, so that they can be stored without pickle."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from .._jax.tracing import Tracer
from .formula import Formula


@dataclasses.dataclass(frozen=True)
class Builtin(Formula):
    """A Formula whose fields are floats, and which prints as the call that makes it."""

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, dataclasses.astuple(self)))})"


def as_number(x: float, name: str) -> float:
    if isinstance(x, Tracer | str) or x is None or np.ndim(x) != 0 or np.iscomplexobj(x) or math.isnan(x):
        raise TypeError(f"`{name}` is part of a Param's static rules and must be one real number, but it is {x!r}.")
    return float(x)
