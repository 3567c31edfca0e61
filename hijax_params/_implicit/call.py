"""One call of a function with a custom gradient, and the `apply` that its rule gets.

`fn` is only ever traced where it was called, since a framework's names, keys and state are others inside the rule. When
the rule needs something that is not there yet, such as a trace for other shapes, the *attempt* to run it is abandoned,
that thing is made, and the rule starts again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from .._jax.closure import abandon_traces
from .._jax.tracing import current_trace
from .._jax.types import Booleans, T
from .._rules.hold import hold
from .._trees.sites import Sites, Where
from .arguments import Arguments, Rule, Signature, check_traceable, is_flag
from .lifted import Lifted
from .names import Kind, Name, Named, Names
from .rule import Arrays, pulling, with_rule
from .structures import fit, misfit


class _Trace(NamedTuple):
    signature: Signature
    lifted: Lifted
    trainable: dict[int, Booleans | None]  # by position in `lifted.values`, for those that are in `params`


class _Missing(BaseException):
    """Ends an attempt. It is no Exception, so that a rule does not catch it."""

    def __init__(self, apply: Apply, make: Callable[[], None]) -> None:
        self.apply, self.make = apply, make


class Call:
    """`fn` has the arguments of the user's function, and returns a pair: that function's result, and an aux."""

    def __init__(self, fn: Callable[..., tuple[object, object]], arguments: Arguments, named: Named) -> None:
        check_traceable(arguments.args)
        self._fn, self._named, self.arguments = fn, named, arguments
        self.traces: list[_Trace] = []
        self.names: Names | None = None
        self.signature, self._arrays = Signature.of(arguments.args, {})
        self.trace(self.signature)

    def trace(self, signature: Signature) -> None:
        def flat(arrays: Arrays) -> tuple[object, object]:
            args, keywords = signature.filled(arrays)
            return self.arguments.call(self._fn, *args, **keywords)

        lifted = Lifted(flat, signature.types)
        self.traces.append(_Trace(signature, lifted, lifted.parameters()))

    def find_names(self) -> None:
        self.names = Names(self._named)

    def aux(self) -> Any:
        """The aux of `fn`. Only the steps that it needs are run, because the rest of `fn` may have no derivative."""
        lifted = self.traces[0].lifted
        return lifted.body.extra(lifted.values, self._arrays)

    def output(self, rule: Rule[T]) -> T:
        """The rule's output, with its derivative. The assignments of `fn` to Refs happen here."""

        def attempt(apply: Apply, params: Arrays) -> T:
            known = [x for trace in self.traces for x in trace.lifted.values]
            return with_rule(functools.partial(rule, apply), params, self._arrays, self.signature, known)

        output, lifted = self._repeat(attempt), self.traces[0].lifted
        if lifted.body.writes:
            lifted.commit(lifted.body.whole(*jax.lax.stop_gradient((lifted.values, self._arrays)))[1])
        return output

    def run_untraced(self, rule: Rule[object]) -> None:
        """Run the rule, and its backward function on zeros, so that they can create a framework's variables."""

        def attempt(apply: Apply, params: Arrays) -> None:
            params, arrays = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, (params, self._arrays)))
            _, pull, example = pulling(functools.partial(rule, apply), params, arrays, self.signature)
            pull(list(map(jnp.zeros_like, example)))

        self._repeat(attempt)

    def _repeat(self, attempt: Callable[[Apply, Arrays], T]) -> T:
        """Run `attempt` until it lacks nothing. Each attempt must get further than the last, or it would never end."""
        reached = -1
        while True:
            apply = Apply(self)
            try:
                return attempt(apply, apply._params)
            except _Missing as missing:
                if missing.apply is not apply:  # it ends the attempt of an enclosing call
                    raise
                make = missing.make
            finally:
                apply._is_running = False
            if apply._uses <= reached:
                raise TypeError(
                    "apply got a keyword that is a new object each time that the rule runs, such as a lambda, so no "
                    "trace of `fn` can serve it. Make that object outside the rule."
                )
            reached = apply._uses
            make()


class Apply:
    """`fn` made pure, as its rule gets it. `paths` and `kinds` have one entry for each of `params`.

    Attributes:
        static: the arguments that the rule does not get: `self` or the module, and those of `static_argnums`.
        keywords: the keyword arguments of the call.
    """

    def __init__(self, call: Call) -> None:
        self.static, self.keywords = tuple(call.arguments.static.values()), dict(call.arguments.keywords)
        self._call, self._trace, self._is_running, self._uses = call, current_trace(), True, 0
        # An array that several traces use is one entry, which is held where all of them hold it.
        entries: dict[Hashable, list[tuple[_Trace, int]]] = {}
        for trace in call.traces:
            keys = trace.lifted.keys() if len(call.traces) > 1 else range(len(trace.lifted.values))
            for position in trace.trainable:
                entries.setdefault(keys[position], []).append((trace, position))
        self._entries = list(entries.values())
        self._params = list(map(_held, self._entries))

    def __call__(self, params: Sequence[jax.Array], /, *args: object, **keywords: object) -> Any:
        """`fn` with these `params`. The arguments may have other shapes, and keywords replace those of the call."""
        given = fit(params, self._params)
        if given is None:
            raise misfit(
                "apply was given", (params, *args), "(params, *args)", (self._params, *self._call.arguments.args)
            )
        trace, arrays = self._trace_for(args, keywords)
        values = list(trace.lifted.values)
        for x, uses in zip(given, self._entries, strict=True):
            for position in (position for user, position in uses if user is trace):
                values[position] = x
        return trace.lifted.body.main(values, arrays)

    @property
    def paths(self) -> list[str | None]:
        """The path of each parameter and state, and None for data."""
        return [name.path for name in self._entry_names()]

    @property
    def kinds(self) -> list[Kind]:
        """For each entry "param", "state", or "data" for all else that `fn` closes over."""
        return [name.kind for name in self._entry_names()]

    def select(self, where: Where = None) -> list[bool]:
        """For each entry, whether it is a parameter that `where` selects, as in `hp.freeze`."""
        chosen = {site.path for site in Sites(self._names().shapes).select(where)}
        return [name.kind == "param" and name.path in chosen for name in self._entry_names()]

    def _entry_names(self) -> list[Name]:
        names = self._names()
        return [names.of(trace.lifted, position) for (trace, position), *_ in self._entries]

    def _names(self) -> Names:
        self._uses += 1
        return self._call.names or self._miss(self._call.find_names)

    def _trace_for(self, args: tuple[object, ...], keywords: dict[str, object]) -> tuple[_Trace, Arrays]:
        check_traceable(args)
        self._uses += 1
        call, first = self._call, self._call.traces[0]
        leaves = None if keywords else fit(args, call.arguments.args)
        flags = first.signature.fixed.items()
        if leaves is not None and all(is_flag(leaves[at]) and leaves[at] == flag for at, (_, flag) in flags):
            return first, first.signature.traced(leaves)
        signature, arrays = Signature.of(args, keywords)
        found = next((trace for trace in call.traces if trace.signature == signature), None)
        return found or self._miss(functools.partial(call.trace, signature)), arrays

    def _miss(self, make: Callable[[], None]) -> NoReturn:
        if not self._is_running:
            raise TypeError("apply takes new shapes and keywords, and finds its paths, only while its rule runs.")
        abandon_traces(self._trace)
        raise _Missing(self, make)


def _held(uses: list[tuple[_Trace, int]]) -> jax.Array:
    """The array that these traces use, with no derivative at the entries that all of them hold."""
    masks = [mask for trace, position in uses if (mask := trace.trainable[position]) is not None]
    trace, position = uses[0]
    x = trace.lifted.values[position]
    return hold(x, functools.reduce(lambda a, b: a | b, masks)) if len(masks) == len(uses) else x
