"""The rule itself: an identity whose derivative is zero at held entries.

Applying it twice is harmless, and it can be applied to a tangent, because the function itself is linear.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ._compat import Tracer, is_differentiated

_RECORDING = contextvars.ContextVar("recording", default=False)


@contextlib.contextmanager
def recording_reads() -> Iterator[None]:
    """Inside this, each read of a Param applies its rules anew, so that a jaxpr shows them whatever surrounds it."""
    token = _RECORDING.set(True)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def is_recording() -> bool:
    return _RECORDING.get()


def is_guarded(leaf: object) -> bool:
    """Whether a read of a Param's `leaf` may skip the rules, which a differentiation tracer met on its way in."""
    return is_differentiated(leaf) and not is_recording()


def hold(x: Any, trainable: Any) -> Any:
    """Return `x`, with no derivative where `trainable` is False. None stands for "all trainable"."""
    if trainable is None or not isinstance(x, Tracer):
        return x
    if not isinstance(trainable, Tracer) and trainable.ndim == 0:
        return x if trainable else _hold_all(x)
    return _hold(tied(x, trainable), trainable)


def hold_marked(x: Any, marks: Any) -> Any:
    """As `hold`, where `marks` is nonzero at held entries and is batched wherever `x` is.

    Only the derivative looks at `marks`. In a tree of tangents they are tangents too, and comparing them with zero
    could not be transposed.
    """
    return _hold_marked(x, marks) if isinstance(x, Tracer) else x


def select(trainable: Any, x: Any, fill: float = 0.0) -> Any:
    """`x` at trainable entries and `fill` elsewhere. Multiplying instead would let NaN through."""
    return x if trainable is None else jnp.where(trainable, x, jnp.asarray(fill, x.dtype))


def tied(x: Any, trainable: Any) -> Any:
    """`x`, batched and varying across devices wherever `trainable` is, as its tangent will be. XLA removes this."""
    return jnp.where(trainable, x, x) if isinstance(trainable, Tracer) else x


@jax.custom_jvp
def _hold(x: Any, trainable: Any) -> Any:
    return x


@_hold.defjvp
def _hold_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _hold(*primals), select(primals[1], tangents[0])


@jax.custom_jvp
def _hold_all(x: Any) -> Any:
    return x


@_hold_all.defjvp
def _hold_all_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    # This selects too: a symbolic zero can crash the derivative of `custom_linear_solve`.
    return _hold_all(*primals), select(False, tangents[0])


@jax.custom_jvp
def _hold_marked(x: Any, marks: Any) -> Any:
    return x


@_hold_marked.defjvp
def _hold_marked_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _hold_marked(*primals), select(primals[1] == 0, tangents[0])
