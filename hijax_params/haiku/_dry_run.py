"""Dry runs: calls of a function that leave Haiku's state, keys and module names as they were.

A function that has to be traced or differentiated gets a dry run for that, and then one real call. The real call
draws the same keys and gives its modules the same names, and it alone advances the state.

`hk.switch` runs a branch on a copy of Haiku's frame, and with a single branch JAX traces nothing. It keeps the
parameters, state and keys of the copy only if the branch returns, and never keeps its count of module names.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence

import haiku as hk
import jax

from .._jax.closure import Closure
from .._jax.types import T

_NUMBER = re.compile(r"_(0|[1-9]\d*)$")


class _Discard(Exception):
    pass


def prepare(fn: Callable[..., object], *args: object) -> None:
    """Call this before a dry run, outside any trace: there Haiku reserves its keys and creates what `fn` needs."""

    def create() -> None:
        if hk.running_init():
            fn(*args)

    hk.switch(0, [create])


def discarding(fn: Callable[..., T], *args: object) -> T:
    """`fn(*args)`, on a copy of Haiku's frame that is thrown away."""
    results = []

    def branch() -> None:
        results.append(fn(*args))
        raise _Discard

    with contextlib.suppress(_Discard):
        hk.switch(0, [branch])
    return results.pop()


def trace(fn: Callable[..., object], *args: object) -> Closure:
    """A dry run of `fn(*args)`, as a closure with no arguments."""
    return Closure(lambda: discarding(fn, *args))


def dry_run(fn: Callable[..., T], *args: object) -> T:
    """`fn(*args)`, with no effect on Haiku, or on a Ref that it assigns to."""
    closure = trace(fn, *args)
    return closure(closure.read())[0]


@dataclasses.dataclass
class Effects:
    """What a dry run did, so that a function which sets no state need not be run again for its module names."""

    created: list[str] = dataclasses.field(default_factory=list)  # paths of parameters and state
    assigned: list[str] = dataclasses.field(default_factory=list)  # paths of state
    names: list[str] = dataclasses.field(default_factory=list)  # for each stem, the last module that was numbered

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Enter this inside the dry run."""
        stems = set()

        def note_module(
            call: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object], context: hk.MethodContext
        ) -> T:
            result = call(*args, **kwargs)
            if context.method_name == "__init__":
                stems.add(_NUMBER.sub("", context.module.module_name.rsplit("/", 1)[-1]))
            return result

        def note_created(
            create: Callable[..., jax.Array],
            shape: Sequence[int],
            dtype: object,
            init: object,
            context: hk.GetterContext,
        ) -> jax.Array:
            self.created.append(context.full_name)
            return create(shape, dtype, init)

        def note_assigned(assign: Callable[..., T], value: T, context: hk.SetterContext) -> T:
            self.assigned.append(context.full_name)
            return assign(value)

        with (
            hk.intercept_methods(note_module),
            hk.custom_creator(note_created, state=True),
            hk.custom_setter(note_assigned),
        ):
            yield
        self.names = list(filter(None, map(_last_name, stems)))

    def take_names(self) -> None:
        for name in self.names:
            hk.name_scope(hk.force_name(name))  # the next module with this stem is numbered after it


def _last_name(stem: str) -> str | None:
    """The full name of the last module here that Haiku numbered after `stem`. Finding out takes the next one."""
    if not stem.isidentifier() or _NUMBER.search(stem):
        return None
    with hk.name_scope(stem):
        name = hk.current_name()
    number = _NUMBER.search(name)
    return number and f"{name[: number.start()]}_{int(number[1]) - 1}".removesuffix("_0")
