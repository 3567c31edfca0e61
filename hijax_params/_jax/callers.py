"""Finding the function that flattens a Param. This is the only file that reads the call stack.

The pytree protocol does not tell a node who flattens it, and in these cases the leaves must depend on that:

| for | the caller is | why |
|---|---|---|
| hooks, constraints, Derived, Refs | `custom_jvp`, `custom_vjp`, `associative_scan` | code for arrays needs `.value` |
| hijax storage | JAX itself, Equinox, `jax.tree.reduce` | they refuse a hijax value, skip it, or have no use for it |
| hijax storage, with a hook | `jax.tree.map` | the result has the hook, which must not run twice |
| ref storage | `jax.grad` or a Jacobian | JAX refuses a Ref in words that do not mention `Trainer` |
| ref storage | `stop_gradient`, collectives | they map over leaves, and would skip or refuse a Ref |

The first call of `flattener` runs these callers on a probe. If it does not recognise one of them, every call raises.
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

from .tracing import JAX_VERSION

_OURS = ("hijax_params._jax", "hijax_params._storage", "hijax_params._param")
_TREE_UTILITIES = ("jax._src.tree_util", "jax._src.tree", "jax._src.flattree")
_DERIVATIVES = ("value_and_grad_f", "jacfun")
# JAX's upgrade flags change the class of a custom derivative, but each such class has one of these methods.
_RULE_SETTERS = ("defjvp", "defvjp")
_ASSOCIATIVE_SCAN = inspect.unwrap(jax.lax.associative_scan).__code__
_LEAFWISE = {f.__globals__["__name__"] for f in (inspect.unwrap(jax.lax.stop_gradient), inspect.unwrap(jax.lax.psum))}
_CONSTRAIN = inspect.unwrap(jax.lax.with_sharding_constraint).__code__
_MAPS = ("map", "map_with_path", "tree_map", "tree_map_with_path")
_REDUCERS = ("tree_reduce", "tree_all")
_SOLVERS = inspect.unwrap(jax.scipy.sparse.linalg.cg).__globals__["__name__"]


class Caller(NamedTuple):
    """`frame` is the code that flattens, directly or by a tree utility. `chain` is JAX's own calls from there out."""

    frame: FrameType
    utilities: list[FrameType]
    chain: list[FrameType]

    @property
    def is_jax(self) -> bool:
        return bool(self.chain)

    @property
    def refuses_hijax(self) -> bool:
        """Whether it is JAX, Equinox or a reduction over all leaves."""
        is_reduction = len(self.utilities) > 1 and self.utilities[1].f_code.co_name in _REDUCERS
        return self.is_jax or is_reduction or _module(self.frame).startswith("equinox.")

    @property
    def is_derivative(self) -> bool:
        return self.is_jax and self.frame.f_code.co_name in _DERIVATIVES

    @property
    def is_leafwise_primitive(self) -> bool:
        """Whether it is one of JAX's functions that apply a primitive to each leaf."""
        return _module(self.frame) in _LEAFWISE or self.frame.f_code is _CONSTRAIN

    @property
    def is_map(self) -> bool:
        """Whether a map that may compute is taking its own trees apart. JAX's do not compute, except in its solvers."""
        if not self.utilities or self.utilities[-1].f_code.co_name not in _MAPS:
            return False
        # A mapped function that is written in C++, as jit is, leaves no frame between the map's loop and this call.
        is_mapped_function = any(frame.f_code.co_name == "<genexpr>" for frame in self.utilities)
        return not is_mapped_function and (not self.is_jax or _module(self.frame) == _SOLVERS)

    def custom_derivative(self) -> tuple[Any, tuple[object, ...]] | None:
        """The function with a custom derivative that is being called, and its arguments.

        The function is None for `associative_scan`, which always computes with arrays.
        """
        for frame in self.chain:
            if frame.f_code is _ASSOCIATIVE_SCAN:
                return None, (frame.f_locals["elems"],)
            called = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
            if any(hasattr(type(called), name) for name in _RULE_SETTERS):
                return called, frame.f_locals["args"]
        return None


def flattener() -> Caller:
    """The caller of the flatten method that is running."""
    if name := _first_unrecognised():
        raise NotImplementedError(
            f"hijax_params cannot tell who flattens a Param under jax {JAX_VERSION}: it does not recognise {name}. "
            'Hooks, constraints, Derived and the "hijax" and "ref" storages need that. Upgrade hijax_params, or '
            "install an earlier jax. Flags, masks and bounds work as they are."
        )
    return _flattener()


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
def _first_unrecognised() -> str | None:
    """The name of the first of JAX's functions that `Caller` misjudges, or None."""
    forward, reverse = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(lambda x, t: (*x, *t))
    reverse.defvjp(lambda x: (x, None), lambda _, g: (g,))
    probe = _Probe()

    def is_custom(caller: Caller) -> bool:
        return (call := caller.custom_derivative()) is not None and call[1][0] is probe

    checks: dict[str, tuple[Callable[..., object], Callable[[Caller], bool]]] = {
        "jax.tree.leaves": (jax.tree.leaves, lambda caller: not (caller.is_jax or caller.is_map)),
        "jax.tree.map": (functools.partial(jax.tree.map, id), lambda caller: caller.is_map and not caller.is_jax),
        "jax.vmap": (jax.vmap(id), lambda caller: caller.is_jax and not (caller.is_derivative or caller.is_map)),
        "jax.custom_jvp": (forward, is_custom),
        "jax.custom_vjp": (reverse, is_custom),
        "associative_scan": (functools.partial(jax.lax.associative_scan, max), is_custom),
        "stop_gradient": (jax.lax.stop_gradient, lambda caller: caller.is_leafwise_primitive),
    }
    for name, (function, is_expected) in checks.items():
        try:
            eval("function(probe)", {"function": function, "probe": probe})  # from no module of ours, as a user's call
        except _Probe.Seen as seen:
            if is_expected(seen.args[0]):
                continue
        return name
    return None
