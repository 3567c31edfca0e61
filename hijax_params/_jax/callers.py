"""Who is calling: the one file that reads the call stack.

The pytree protocol does not say who flattens a node or why, and some Params must answer differently. One with only a
flag or a static mask never asks.

| who flattens | who asks | why |
|---|---|---|
| JAX itself | hijax storage | much of JAX takes no hijax value, so it gets the ordinary array |
| `jax.grad` or a Jacobian | ref storage | JAX refuses a Ref in words that do not mention `Trainer` |
| `custom_jvp`, `custom_vjp` | hooks, constraints, Refs | a rule that is written for arrays needs `.value` |

The first question runs each of these on a probe. If this JAX answers otherwise, every question raises.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

import jax
from jax._src import hijax

from .tracing import JAX_VERSION

_OURS = ("hijax_params._jax", "hijax_params._storage", "hijax_params._param")
_TREE_UTILITIES = ("jax._src.tree_util", "jax._src.tree", "jax._src.flattree")
_DERIVATIVES = ("value_and_grad_f", "jacfun")
_CUSTOM_CALLS = {
    inspect.unwrap(kind.__call__).__code__
    for kind in (jax.custom_jvp, jax.custom_vjp, hijax.custom_vjp3, getattr(hijax, "custom_jvp3", jax.custom_jvp))
}


class Caller(NamedTuple):
    is_jax: bool  # a function of JAX, and not somebody who uses its tree utilities
    is_derivative: bool
    custom_call: FrameType | None  # the call of a `custom_jvp` or `custom_vjp` function


def flattener() -> Caller:
    """Who is flattening the pytree node that asks."""
    if surprise := _first_surprise():
        raise NotImplementedError(
            f"hijax_params cannot tell who flattens a Param under jax {JAX_VERSION}: it does not recognise {surprise}. "
            'Hooks, constraints, dynamic masks and the "hijax" and "ref" storages need that. Upgrade hijax_params, or '
            "install an earlier jax. Flags and static masks work as they are."
        )
    return _flattener()


def arguments(custom_call: FrameType) -> tuple[Callable[..., object], tuple[object, ...]]:
    """The function with a custom derivative, and what it was called with."""
    return custom_call.f_locals["self"], custom_call.f_locals["args"]


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _flattener() -> Caller:
    in_jax = []
    for frame in _frames():
        module = _module(frame)
        if module.startswith("jax._src."):
            in_jax += [] if module in _TREE_UTILITIES else [frame]
        elif in_jax or not module.startswith(_OURS):
            break
    is_derivative = bool(in_jax) and in_jax[0].f_code.co_name in _DERIVATIVES
    return Caller(bool(in_jax), is_derivative, next((frame for frame in in_jax if frame.f_code in _CUSTOM_CALLS), None))


@jax.tree_util.register_pytree_node_class
class _Probe:
    """Notes who flattens it first, and ends that call."""

    class Seen(BaseException):
        pass

    def tree_flatten(self) -> tuple[tuple[()], None]:
        raise self.Seen(_flattener())

    tree_unflatten = classmethod(lambda cls, aux, leaves: cls())


@functools.cache
def _first_surprise() -> str | None:
    forward, reverse = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(lambda x, t: (*x, *t))
    reverse.defvjp(lambda x: (x, None), lambda _, g: (g,))
    checks: dict[str, tuple[Callable[[_Probe], object], Callable[[Caller], object]]] = {
        "jax.tree.leaves": (jax.tree.leaves, lambda caller: not caller.is_jax),
        "jax.vmap": (jax.vmap(lambda x: x), lambda caller: caller.is_jax and not caller.is_derivative),
        "jax.grad": (jax.grad(lambda x: x), lambda caller: caller.is_derivative),
        "jax.custom_jvp": (forward, lambda caller: caller.custom_call and arguments(caller.custom_call)[0] is forward),
        "jax.custom_vjp": (reverse, lambda caller: caller.custom_call and arguments(caller.custom_call)[0] is reverse),
    }
    for name, (function, is_expected) in checks.items():
        try:
            # From a module of its own, as a user's call would come.
            eval("function(probe)", {"__name__": "probe", "function": function, "probe": _Probe()})
        except _Probe.Seen as seen:
            if is_expected(seen.args[0]):
                continue
        return name
    return None
