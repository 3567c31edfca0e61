"""How a Param prints: short at any size, and never an error, whatever its leaves have become."""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import numpy as np

from .._jax.arraylike import ArrayLike
from .._rules.mask_codes import LostMaskError
from .._rules.rules import describe

_MAX_ENTRIES = 24


class _Text(str):
    __repr__ = str.__str__


def _numbers(array: jax.Array) -> str:
    options: dict[str, Any] = {"separator": ", ", "threshold": _MAX_ENTRIES, "edgeitems": 2, "precision": 6}
    return np.array2string(np.asarray(array), prefix="Param(", **options)


def _with_numbers(param: Any) -> list[str]:
    parts = [_numbers(param.value)]
    if param.constraint is not None:  # for a gradient, this is the number that counts
        parts.append(f"raw={_numbers(param.raw)}")
    if not 0 < param.size <= _MAX_ENTRIES:
        parts.append(f"shape={param.shape}")
    options, mask = param._rules.fields() | {"frozen": param.frozen}, None
    with contextlib.suppress(LostMaskError):  # a gradient has none
        mask = None if options["mask"] else param.mask
    if mask is not None:
        options["mask"] = _Text(f"{np.count_nonzero(mask)}/{mask.size}")
    return [*parts, f"dtype={param.dtype}", *describe(options)]


def param_repr(param: Any) -> str:
    static = describe(param._rules.fields())
    if not all(isinstance(leaf, jax.Array | np.ndarray | ArrayLike | jax.Ref) for leaf in param._leaves):
        parts = [*map(repr, param._leaves), *static]
    else:
        try:
            parts = _with_numbers(param)
        except (TypeError, ValueError, RuntimeError):  # traced, donated, on other hosts, or not a value any more
            parts = [f"{param.dtype}{list(param.shape)}", *static]
    own = [f"{name}={value!r}" for name, _, value in getattr(param._rules.subclass, "attributes", ())]
    return f"{type(param).__name__}({', '.join([*parts, *own])})"
