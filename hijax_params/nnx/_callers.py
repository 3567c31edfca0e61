"""Which part of Flax is calling a variable.

Flax reaches a variable through the same few methods for opposite purposes, such as loading weights and bringing
back what a transform changed, and the call stack is the only evidence. These names are private to Flax, and a test
for each fails if one changes.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from flax import nnx

_GRAPH, _COMPILATION = "flax.nnx.graphlib", "flax.nnx.transforms.compilation"


def _caller() -> FrameType:
    """The caller of the method that asks, past any override of it in a subclass."""
    frame = sys._getframe(2)
    method = frame.f_code.co_name
    while frame.f_back is not None and frame.f_code.co_name == method:
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_transform() -> bool:
    """Whether a transform is taking the value out, to carry it across a trace without the variable's metadata."""
    frame = _caller()
    return _module(frame) in (_GRAPH, _COMPILATION) and frame.f_code.co_name != "_pure_fn"


def is_update() -> bool:
    """Whether this is `nnx.update`, and not a transform that is writing its results back."""
    frame = _caller()
    return _module(frame) == _GRAPH and frame.f_code.co_name == "_update_variable"


def receiver() -> Any | None:
    """The stock variable that is copying this one's value and metadata into itself, if one is."""
    frame = _caller()
    return frame.f_locals["self"] if frame.f_code is nnx.Variable.update_from_state.__code__ else None
