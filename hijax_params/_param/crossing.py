"""What a Param with a hook or a constraint is to a function with a custom derivative.

Such a function takes its argument either for an array or for a pytree, and its rule does the same. A rule for arrays
would put tangents through the constraint and skip or repeat the hook, so it must get `.value`. A solver steps on the
leaves and returns the tree, so it must get the rules. The only evidence is the function itself, so it is traced once
to see what it does with the Param.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from .._jax.callers import Caller
from .._rules.rules import Rules

if TYPE_CHECKING:
    from .param import Param

# While a function is being watched, the rules of the Params whose use is still open.
_OPEN = contextvars.ContextVar[set[Rules] | None]("open", default=None)

# JAX flattens the arguments of one call several times. By the id of each Param: the function, and what was found.
_FOUND: dict[int, tuple[weakref.ref[object], bool]] = {}


class _Settled(BaseException):
    """Ends the trace of a solver once there is nothing more to learn."""


def is_read(param: Param, caller: Caller) -> bool:
    """Whether this flattening of `param` must give its `.value`."""
    if caller.is_map or (caller.utilities and not caller.is_jax):
        _note_pytree_use(param._rules)
    call = caller.reader()
    if call is None:
        return False
    function, args = call
    if id(param) not in _FOUND or _FOUND[id(param)][0]() is not function:
        params = [x for x in jax.tree.leaves(args, is_leaf=lambda x: type(x) is type(param)) if type(x) is type(param)]
        if not any(x is param for x in params):
            return False
        if function is None:
            return True
        as_arrays = _taken_for_arrays(function.__wrapped__, args, params)
        for each in params:
            if id(each) not in _FOUND:
                weakref.finalize(each, _FOUND.pop, id(each))
            _FOUND[id(each)] = weakref.ref(function), each._is_in_place or each._rules in as_arrays
    return _FOUND[id(param)][1]


def _note_pytree_use(rules: Rules) -> None:
    if undecided := _OPEN.get():
        undecided.discard(rules)
        if not undecided:
            raise _Settled


def _taken_for_arrays(function: Callable[..., object], args: tuple[object, ...], params: list[Param]) -> set[Rules]:
    """The rules of those `params` that `function` neither takes apart nor returns."""
    kind = type(params[0])
    undecided = {p._rules for p in params if (p.hook or p.constraint) and not p._is_in_place}

    def is_param(x: object) -> bool:
        return type(x) is kind

    def watched() -> None:
        copies = jax.tree.map(lambda x: copy.copy(x) if is_param(x) else x, args, is_leaf=is_param)
        for leaf in jax.tree.leaves(function(*copies), is_leaf=is_param):
            # An identity on a whole argument is how rules for arrays clip or reverse a gradient.
            if is_param(leaf) and not any(leaf is argument for argument in copies):
                _note_pytree_use(leaf._rules)

    token = _OPEN.set(undecided)
    try:
        # A function that cannot be traced shows what it can before it fails. The real call raises its errors.
        with contextlib.suppress(_Settled, Exception):
            if undecided:
                jax.eval_shape(watched)
    finally:
        _OPEN.reset(token)
    return undecided
