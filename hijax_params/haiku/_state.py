"""Reading and writing Haiku's state exactly, whatever getters and setters the model has installed.

A mixed-precision policy casts each `hk.get_state` to the compute dtype. Master weights and the optimizer's state live
in Haiku's state too, and must never be rounded. Haiku calls the outermost getter first, so ours can skip the others.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import haiku as hk

from .._jax.types import T

_IS_EXACT = contextvars.ContextVar("is_exact", default=False)


@contextlib.contextmanager
def exact_state(module: str) -> Iterator[None]:
    """A context in which `hk.get_state` and `hk.set_state` act on the module with this full name, and cast nothing."""
    token = _IS_EXACT.set(True)
    try:
        with hk.name_scope(hk.force_name(module)):
            yield
    finally:
        _IS_EXACT.reset(token)


@contextlib.contextmanager
def allowing_exact_state() -> Iterator[None]:
    """Enter this around the whole model, before it can install a getter or a setter."""
    with hk.custom_getter(_get, params=False, state=True), hk.custom_setter(_set):  # type: ignore[arg-type]
        yield


def _get(next_getter: Callable[[T], T], value: T, context: hk.GetterContext) -> T:
    return value if _IS_EXACT.get() else next_getter(value)


def _set(next_setter: Callable[[T], T], value: T, context: hk.SetterContext) -> T:
    changed = next_setter(value)  # `Effects` must see each assignment
    return value if _IS_EXACT.get() else changed
