"""Checks on numbers that may be traced. Pruning cannot be undone, so a bad one must not pass under jit either."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from .. import _paths
from .._compat import Tracer


def require(condition: Any, number: Any, message: str, path: str = "") -> Any:
    """Return the scalar `number`, or raise `message.format(number)`: now if `condition` is known, else at run time."""

    def checked(condition: Any, number: Any) -> Any:
        if not condition:
            with _paths.at(path):
                raise ValueError(message.format(np.asarray(number)[()]))
        return number

    if not isinstance(condition, Tracer):
        return checked(condition, number)

    def on_host() -> Any:
        like = jax.ShapeDtypeStruct((), number.dtype)
        return jax.numpy.where(
            condition, number, jax.pure_callback(checked, like, condition, number, vmap_method="sequential")
        )

    return jax.lax.cond(condition, lambda: number, on_host)
