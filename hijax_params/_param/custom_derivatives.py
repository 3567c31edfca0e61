"""Deciding whether a function with a custom derivative gets a parameter's value, or its leaves and rules.

Such a function takes its argument either for an array or for a pytree, and its rule does the same. A rule for arrays
would put tangents through a constraint or a Derived's function, and skip or repeat a hook, so it must get `.value`. A
solver steps on the leaves and returns the tree, so it must get the rules. The only evidence is the function itself, so
it is traced to see what it does with the parameter.

A parameter's *reading* is what turns its leaves into its value: a Param's rules, or a Derived's function. Parameters
with the same reading are decided together, because a `jit` inside the function keeps the reading and not the object.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Callable, Hashable

import jax

from .._jax.arraylike import ArrayLike
from .._jax.callers import Caller
from .._jax.closure import abandon_traces
from .._jax.tracing import current_trace

# While a function is traced here: the readings that it has not yet used as a pytree, and that trace.
_OPEN = contextvars.ContextVar[tuple[set[Hashable], object] | None]("open", default=None)

# JAX flattens the arguments of one call several times. By the id of each parameter: the function, and what was found.
_FOUND: dict[int, tuple[weakref.ref[object], bool]] = {}


class _Settled(BaseException):
    """Ends the trace of a solver once there is nothing more to learn."""


class Readable(ArrayLike):
    __slots__ = ()

    def _reading(self) -> Hashable | None:
        """What turns the leaves into the value. None if there is no choice: a Ref is always read."""
        raise NotImplementedError

    def _as_read(self) -> Readable:
        """What code for arrays gets: one of this class whose only leaf is the value."""
        raise NotImplementedError


def _is_readable(node: object) -> bool:
    return isinstance(node, Readable)


def is_read(param: Readable, caller: Caller) -> bool:
    """Whether this flattening of `param` must give its `.value`."""
    if caller.is_map or (caller.utilities and not caller.is_jax):
        _note_pytree_use(param._reading())
    call = caller.custom_derivative()
    if call is None:
        return False
    function, args = call
    if id(param) not in _FOUND or _FOUND[id(param)][0]() is not function:
        params = list(filter(_is_readable, jax.tree.leaves(args, is_leaf=_is_readable)))
        if not any(x is param for x in params):
            return False
        if function is None:
            return True
        as_arrays = _taken_for_arrays(function.__wrapped__, args, params)
        for each in params:
            if id(each) not in _FOUND:
                weakref.finalize(each, _FOUND.pop, id(each))
            _FOUND[id(each)] = weakref.ref(function), each._reading() in {None, *as_arrays}
    return _FOUND[id(param)][1]


def _note_pytree_use(reading: Hashable) -> None:
    undecided, watching = _OPEN.get() or (set(), None)
    if reading in undecided:
        undecided.remove(reading)
        if not undecided:
            abandon_traces(watching)
            raise _Settled


def _taken_for_arrays(
    function: Callable[..., object], args: tuple[object, ...], params: list[Readable]
) -> set[Hashable]:
    """The readings of those `params` that `function` neither takes apart nor returns, and can do without."""
    undecided = {param._reading() for param in params} - {None}

    def runs(given: Callable[[Readable], Readable]) -> bool:
        """A function that cannot be traced shows what it can before it fails. The real call raises its errors."""
        ends = []

        def watch() -> None:
            _OPEN.set((undecided, current_trace()))
            copies = jax.tree.map(lambda x: given(x) if _is_readable(x) else x, args, is_leaf=_is_readable)
            with contextlib.suppress(_Settled, Exception):
                for leaf in jax.tree.leaves(function(*copies), is_leaf=_is_readable):
                    # An identity on a whole argument is how rules for arrays clip or reverse a gradient.
                    if _is_readable(leaf) and not any(leaf is argument for argument in copies):
                        _note_pytree_use(leaf._reading())
                ends.append(True)

        contextvars.copy_context().run(jax.eval_shape, watch)
        return bool(ends)

    # One that fails on the values alone needs the structure, as `odeint` does, which has traced its dynamics with it.
    if undecided and runs(copy.copy) and not runs(lambda x: x._as_read() if x._reading() in undecided else x):
        return set()
    return undecided
