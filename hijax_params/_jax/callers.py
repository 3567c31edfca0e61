"""Who is calling: the one file that reads the call stack.

The pytree protocol does not say who flattens a node or why, and some Params must answer differently. One with only a
flag or a static mask never asks.

| who flattens | who asks | why |
|---|---|---|
| JAX itself, Equinox, `jax.tree.reduce` | hijax storage | they refuse a hijax value, skip it, or have no use for it |
| `jax.tree.map` | dynamic masks | its function must move a mask, and must not compute with it |
| `jax.tree.reduce`, optax's projections | dynamic masks | a mask is in no minimum, count or sum |
| `jax.tree.map` | hijax storage, with a hook | the result has the hook, which must not run twice |
| `optax.apply_updates` | dynamic masks | it only adds, which saves finding that out |
| `eqx.tree_at` | dynamic masks | it moves no entry, and raises unless a map meets the very leaves of a flattening |
| `optax.apply_updates` | bounds, and the updates of `hp.optimizer` | a sum misses a bound, flushes a subnormal |
| `jax.grad` or a Jacobian | ref storage | JAX refuses a Ref in words that do not mention `Trainer` |
| `stop_gradient`, collectives | ref storage | they map over leaves, and would skip or refuse a Ref |
| `jit` | a tie from `unravel` | `jnp.sin` and its like must get the value |
| `custom_jvp`, `custom_vjp`, `associative_scan` | hooks, constraints, Refs, Derived | code for arrays needs `.value` |

The first question runs each of these on a probe. If this JAX answers otherwise, every question raises.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.scipy.sparse.linalg
import optax
from jax._src import api, hijax, pjit
from jax.flatten_util import ravel_pytree

from .tracing import JAX_VERSION

_OURS = ("hijax_params._jax", "hijax_params._storage", "hijax_params._param")
_INSIDE = ("jax._src.", *_OURS)
_TREE_UTILITIES = ("jax._src.tree_util", "jax._src.tree", "jax._src.flattree")
_DERIVATIVES = ("value_and_grad_f", "jacfun")
_CUSTOM = (jax.custom_jvp, jax.custom_vjp, hijax.custom_vjp3, getattr(hijax, "custom_jvp3", jax.custom_jvp))
_READERS = {inspect.unwrap(f).__code__ for f in (jax.lax.associative_scan, *(kind.__call__ for kind in _CUSTOM))}
_LEAFWISE = {f.__globals__["__name__"] for f in (inspect.unwrap(jax.lax.stop_gradient), inspect.unwrap(jax.lax.psum))}
_CONSTRAIN = inspect.unwrap(jax.lax.with_sharding_constraint).__code__
_MAPS = {
    f.__code__ for f in (jax.tree.map, jax.tree.map_with_path, jax.tree_util.tree_map, jax.tree_util.tree_map_with_path)
}
_REDUCERS = {f.__code__ for f in (jax.tree_util.tree_reduce, jax.tree_util.tree_all)}
_JIT = pjit.__name__
_SOLVERS = jax.scipy.sparse.linalg.cg.__globals__["__name__"]


class Caller(NamedTuple):
    """`frame` is the code that flattens, directly or by a tree utility. `chain` is JAX's own calls from there out."""

    frame: FrameType
    utilities: list[FrameType]
    chain: list[FrameType]

    @property
    def is_jax(self) -> bool:
        return bool(self.chain)

    @property
    def is_equinox(self) -> bool:
        return _module(self.frame).startswith("equinox.")

    @property
    def is_derivative(self) -> bool:
        return self.is_jax and self.frame.f_code.co_name in _DERIVATIVES

    @property
    def needs_arrays(self) -> bool:
        """Whether it is one of JAX's functions that apply a primitive to each leaf."""
        return _module(self.frame) in _LEAFWISE or self.frame.f_code is _CONSTRAIN

    @property
    def is_map(self) -> bool:
        """Whether a map that may compute is taking its own trees apart. JAX's do not compute, except in its solvers."""
        if not self.utilities or self.utilities[-1].f_code not in _MAPS:
            return False
        is_mapped_function = any(
            frame.f_code.co_name == "<genexpr>" for frame in self.utilities
        )  # one in C++, as jit is
        return not is_mapped_function and (not self.is_jax or _module(self.frame) == _SOLVERS)

    @property
    def wants_numbers(self) -> bool:
        """Whether it takes all leaves for one vector, and never matches them with those of another flattening."""
        if self.frame.f_code is ravel_pytree.__code__:  # not for Lineax, which counts the leaves as well
            return _module(self.chain[-1].f_back or self.frame).startswith("optax.")
        return not self.is_jax and len(self.utilities) > 1 and self.utilities[1].f_code in _REDUCERS

    @property
    def only_computes(self) -> bool:
        """Whether it is `jit` or a custom derivative, and no other transform. In C++, `jit` leaves no frame."""
        modules = set(map(_module, self.chain))
        return (
            (_JIT in modules or bool(self.reader())) and api.__name__ not in modules if modules else not self.utilities
        )

    @property
    def is_apply_updates(self) -> bool:
        return self.frame.f_code is optax.apply_updates.__code__

    @property
    def moves_no_entry(self) -> bool:
        return self.is_apply_updates or (self.is_equinox and self.frame.f_code.co_name == "tree_at")

    def reader(self) -> tuple[Any, tuple[object, ...]] | None:
        """The custom derivative that is being called, or None for `associative_scan`, and its arguments."""
        for frame in self.chain:
            if frame.f_code in _READERS:
                variables = frame.f_locals
                return (variables["self"], variables["args"]) if "self" in variables else (None, (variables["elems"],))
        return None


def flattener() -> Caller:
    """Who is flattening the pytree node that asks."""
    if surprise := _first_surprise():
        raise NotImplementedError(
            f"hijax_params cannot tell who flattens a Param under jax {JAX_VERSION}: it does not recognise {surprise}. "
            'Hooks, constraints, dynamic masks, Derived and the "hijax" and "ref" storages need that. Upgrade '
            "hijax_params, or install an earlier jax. Flags and static masks work as they are."
        )
    return _flattener()


def is_dispatch() -> bool:
    """Whether JAX's C++ called the function that asks straight from outside code, as each call of a jitted step does.

    It is cheaper than `flattener`, which would find neither a utility nor a chain.
    """
    caller = sys._getframe(1).f_back
    return caller is not None and not (_module(caller).startswith(_INSIDE) or _first_surprise())


def is_apply_updates() -> bool:
    """The one question that never raises, because a wrong "no" only costs a rounding."""
    return _flattener().is_apply_updates


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _flattener() -> Caller:
    frame, utilities, chain = sys._getframe(1), [], []
    while frame.f_back and _module(frame).startswith(_OURS):
        frame = frame.f_back
    while frame.f_back and _module(frame) in _TREE_UTILITIES:
        utilities.append(frame)
        frame = frame.f_back
    outer: FrameType | None = frame
    while outer and _module(outer).startswith("jax._src."):
        chain.append(outer)
        outer = outer.f_back
    return Caller(frame, utilities, chain)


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

    def is_read(caller: Caller) -> bool:
        return (call := caller.reader()) is not None and call[1][0] is probe

    checks: dict[str, tuple[Callable[..., object], Callable[[Caller], bool]]] = {
        "jax.tree.leaves": (jax.tree.leaves, lambda caller: not (caller.is_jax or caller.is_map)),
        "jax.tree.map": (functools.partial(jax.tree.map, id), lambda caller: caller.is_map and not caller.is_jax),
        "jax.tree.reduce": (functools.partial(jax.tree.reduce, max), lambda caller: caller.wants_numbers),
        "apply_updates": (functools.partial(optax.apply_updates, updates=0), lambda caller: caller.is_apply_updates),
        "jax.vmap": (jax.vmap(id), lambda caller: caller.is_jax and not (caller.is_derivative or caller.is_map)),
        "jax.grad": (jax.grad(id), lambda caller: caller.is_derivative),
        "stop_gradient": (jax.lax.stop_gradient, lambda caller: caller.needs_arrays),
        "associative_scan": (functools.partial(jax.lax.associative_scan, max), is_read),
        "jax.custom_jvp": (forward, is_read),
        "jax.custom_vjp": (reverse, is_read),
    }
    for name, (function, is_expected) in checks.items():
        try:
            eval("function(probe)", {"function": function, "probe": probe})  # from no module of ours, as a user's call
        except _Probe.Seen as seen:
            if is_expected(seen.args[0]):
                continue
        return name
    return None
