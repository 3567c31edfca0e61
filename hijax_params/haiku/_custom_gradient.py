"""Custom gradients whose function, rule and backward pass all use Haiku.

The three get their module names and keys in that order. Each has only a dry run, after which the names and keys that it
used are marked as taken. Only the function may set state. It is called for real only if it does, so otherwise it needs
no derivative of its own.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax

from .._implicit import Arguments, Call, Name, Rule, decorate, named_in
from .._implicit.rule import checked
from .._jax.tracing import is_live
from .._jax.types import T
from .._param import Derived, Param, pattern_of
from .._rules.hold import hold
from .._rules.rules import NOTHING
from .._trees.frozen_layers import is_frozen_layer
from ._dry_run import Effects, discarding, prepare, trace
from ._flat_params import NextGetter
from ._run import Run
from ._slots import SLOTS
from ._state import exact_state


def custom_gradient(
    fn: Callable[..., object] | None = None,
    rule: Rule[object] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """`hp.custom_gradient` for an `fn` or a method that calls or creates modules. Its state and keys advance once.

    If `fn` sets state, JAX must be able to differentiate it. The rule's `params` have the value of a Derived, or its
    parts once `train` has updated them, and the target of a tie.

    Args:
        fn: a function or a method.
        rule: as in `hp.custom_gradient`, with Haiku's paths in `apply.paths`. It and its `backward` may call or create
            modules and draw keys, but cannot set state.
        static_argnums: as in `hp.custom_gradient`.

    Returns:
        A function with the arguments of `fn`. Without `fn`, a decorator that makes one.

    >>> import haiku as hk
    >>> def reversed_gradient(apply, params, x):
    ...     y, vjp = jax.vjp(apply, params, x)
    ...     return y, lambda dy: vjp(-dy)
    >>> model = hk.transform(lambda x: custom_gradient(hk.Linear(1), reversed_gradient)(x).sum())
    >>> x = jnp.array([3.0])
    >>> print(jax.grad(model.apply)(model.init(0, x), None, x)["linear"]["w"])
    [[-3.]]
    """
    return decorate(lambda fn, rule, arguments: _HaikuCall(fn, arguments).output(rule), fn, rule, static_argnums)


class _HaikuCall:
    """One call. Its *stages* are the rule and the rule's backward function."""

    def __init__(self, fn: Callable[..., object], arguments: Arguments) -> None:
        self._fn, self._for_real = fn, functools.partial(arguments.call, fn, *arguments.args)
        self._fn_effects: list[Effects] = []  # of each trace of `fn`. The first is that of the call
        self._read: weakref.WeakValueDictionary[str, jax.Array] = weakref.WeakValueDictionary()
        self._stages = Effects(), Effects()  # of the rule, and of its backward
        self._rule_draws = self._writes_refs = False
        prepare(self._for_real)
        self._call = Call(self._dry_run_fn, arguments, self._named)
        self._keys_afterwards = self._call.aux()

    def output(self, rule: Rule[T]) -> T:
        on_copies = self._staged(rule, discarding)
        output = self._call.output(on_copies)
        if any(stage.created for stage in self._stages):  # a trace cannot create them for good
            self._call.run_untraced(self._staged(rule, lambda run: hk.switch(0, [run])))
            output = self._call.output(on_copies)
        if self._fn_effects[0].assigned or self._writes_refs:
            self._for_real()
        else:
            self._skip_fn()
        for stage in self._stages:
            stage.take_names()
            if self._rule_draws:
                hk.next_rng_key()
        return output

    def _dry_run_fn(self, /, *args: object, **keywords: object) -> tuple[object, object]:
        """The result of `fn`, and the state of the keys afterwards."""
        self._fn_effects.append(effects := Effects())

        def noted() -> tuple[object, object]:
            with effects.noted(), hk.custom_getter(self._getter):
                return self._fn(*args, **keywords), hk.maybe_get_rng_sequence_state()

        closure = trace(noted)
        self._writes_refs |= bool(closure.written)
        return closure(closure.read())[0]

    def _getter(self, next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        """Params were read on the way into `apply`. Under `jax.vjp(apply, ...)` the rule must see their zeros too."""
        run = Run.current()
        param = run and run.given(context)
        if isinstance(stored := run.uncast if run else value, jax.Array):
            self._read[context.full_name] = stored
        if isinstance(param, Param):
            return next_getter(hold(value, pattern_of(param)))
        return next_getter(hold(value, NOTHING) if isinstance(param, Derived) and is_frozen_layer(param, ()) else value)

    def _skip_fn(self) -> None:
        """Advance the module names and the keys as a real call of `fn` would."""
        self._fn_effects[0].take_names()
        if self._keys_afterwards is not None:
            hk.replace_rng_sequence_state(self._keys_afterwards)

    def _staged(self, rule: Rule[T], on_copy: Callable[[Callable[[], None]], None]) -> Rule[T]:
        """`rule`, with itself and its backward each run by `on_copy`, on a copy of Haiku's frame."""

        def stage(number: int, function: Callable[..., object], *args: object) -> Any:
            results = []
            on_copy(lambda: results.append(self._run_stage(number, functools.partial(function, *args))))
            return results.pop()

        def staged(*args: object) -> tuple[T, Callable[[Any], object]]:
            output, backward = checked(stage(0, rule, *args))
            return output, functools.partial(stage, 1, backward)

        return staged

    def _run_stage(self, number: int, function: Callable[[], T]) -> T:
        """All the keys of a stage come from one, as those that a trace draws cannot be passed on."""
        self._skip_fn()
        for earlier in self._stages[:number]:
            earlier.take_names()
            hk.maybe_next_rng_key()
        key, stage = hk.maybe_next_rng_key(), self._stages[number]
        with stage.noted(), contextlib.nullcontext() if key is None else hk.with_rng(key):
            before = _present_key()
            result = function()
            self._rule_draws |= before is not _present_key()
        for path in stage.assigned:
            raise TypeError(f"the rule or its backward sets the state {path!r}, which would be lost. Set it in `fn`.")
        return result

    def _named(self) -> Iterator[tuple[Name, object]]:
        """Inside Haiku's transforms `hk.get_params` has outdated arrays, so those that `fn` has read come first."""
        yield from named_in({path: x for path, x in self._read.items() if is_live(x)}, "param")
        yield from named_in(hk.get_params(), "param")
        state, run = discarding(_current_state), Run.current()
        if (
            run is not None and run.training is not None
        ):  # a written parameter is read from its slot and its other parts
            yield from named_in(state.pop(SLOTS, {}), "param")
            yield from named_in(run.training.flat.nodes, "param")
        yield from named_in(state, "state")


def _present_key() -> jax.Array | None:
    keys = hk.maybe_get_rng_sequence_state()
    return None if keys is None else keys[0]


def _current_state() -> dict[str, object]:
    state: dict[str, object] = {}
    for module, bundle in hk.get_current_state().items():
        with exact_state(module):
            state[module] = {name: hk.get_state(name) for name in bundle}
    return state
