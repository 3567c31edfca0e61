"""Who is calling: the one file that reads the call stack.

The pytree protocol does not say who flattens a node or why, and some Params must answer differently. One with only a
flag or a static mask never asks.

| who flattens | who asks | why |
|---|---|---|
| JAX itself | hijax storage | much of JAX takes no hijax value, so it gets the ordinary array |
| `jax.grad` or a Jacobian | ref storage | JAX refuses a Ref in words that do not mention `Trainer` |
| `stop_gradient`, collectives | ref storage | they map over leaves, and would skip or refuse a Ref |
| `custom_jvp`, `custom_vjp`, `associative_scan` | hooks, constraints, Refs | code for arrays needs `.value` |

The first question runs each of these on a probe. If this JAX answers otherwise, every question raises.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import jax
from jax._src import hijax

from .tracing import JAX_VERSION

_OURS = ("hijax_params._jax", "hijax_params._storage", "hijax_params._param")
_TREE_UTILITIES = ("jax._src.tree_util", "jax._src.tree", "jax._src.flattree")
_DERIVATIVES = ("value_and_grad_f", "jacfun")
_CUSTOM = (jax.custom_jvp, jax.custom_vjp, hijax.custom_vjp3, getattr(hijax, "custom_jvp3", jax.custom_jvp))
_READERS = {inspect.unwrap(f).__code__ for f in (jax.lax.associative_scan, *(kind.__call__ for kind in _CUSTOM))}
_LEAFWISE = {f.__globals__["__name__"] for f in (inspect.unwrap(jax.lax.stop_gradient), inspect.unwrap(jax.lax.psum))}
_CONSTRAIN = inspect.unwrap(jax.lax.with_sharding_constraint).__code__


class Caller(NamedTuple):
    is_jax: bool  # a function of JAX, and not somebody who uses its tree utilities
    is_derivative: bool
    needs_arrays: bool  # it applies a primitive to each leaf
    reader: FrameType | None  # a call that hands its arguments to somebody's function for arrays

    def takes_for_array(self, node: object) -> bool:
        variables = self.reader.f_locals if self.reader else {}
        arguments = variables.get("args", variables.get("elems"))
        return any(x is node for x in jax.tree.leaves(arguments, is_leaf=lambda x: type(x) is type(node)))


def flattener() -> Caller:
    """Who is flattening the pytree node that asks."""
    if surprise := _first_surprise():
        raise NotImplementedError(
            f"hijax_params cannot tell who flattens a Param under jax {JAX_VERSION}: it does not recognise {surprise}. "
            'Hooks, constraints, dynamic masks and the "hijax" and "ref" storages need that. Upgrade hijax_params, or '
            "install an earlier jax. Flags and static masks work as they are."
        )
    return _flattener()


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _flattener() -> Caller:
    in_jax: list[FrameType] = []  # the calls since the last one that is neither JAX's nor ours, innermost first
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = _module(frame)
        if module.startswith("jax._src."):
            in_jax += [] if module in _TREE_UTILITIES else [frame]
        elif in_jax or not module.startswith(_OURS):
            break
        frame = frame.f_back
    if not in_jax:
        return Caller(False, False, False, None)
    code, reader = in_jax[0].f_code, next((frame for frame in in_jax if frame.f_code in _READERS), None)
    return Caller(True, code.co_name in _DERIVATIVES, _module(in_jax[0]) in _LEAFWISE or code is _CONSTRAIN, reader)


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
    probe = _Probe()
    checks: dict[str, tuple[Callable[[_Probe], object], Callable[[Caller], bool]]] = {
        "jax.tree.leaves": (jax.tree.leaves, lambda caller: not caller.is_jax),
        "jax.vmap": (jax.vmap(lambda x: x), lambda caller: caller == (True, False, False, None)),
        "jax.grad": (jax.grad(lambda x: x), lambda caller: caller.is_derivative),
        "stop_gradient": (jax.lax.stop_gradient, lambda caller: caller.needs_arrays),
        "associative_scan": (functools.partial(jax.lax.associative_scan, max), lambda c: c.takes_for_array(probe)),
        "jax.custom_jvp": (forward, lambda caller: caller.takes_for_array(probe)),
        "jax.custom_vjp": (reverse, lambda caller: caller.takes_for_array(probe)),
    }
    for name, (function, is_expected) in checks.items():
        try:
            eval("function(probe)", {"function": function, "probe": probe})  # from no module of ours, as a user's call
        except _Probe.Seen as seen:
            if is_expected(seen.args[0]):
                continue
        return name
    return None
