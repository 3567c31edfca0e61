"""`custom_gradient`: a backward pass of one's own, for a function that closes over its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, overload

import jax

from .._jax.types import T
from .arguments import Arguments, Rule, decorate, is_method
from .call import Call
from .names import Name, named_in

P = ParamSpec("P")


@overload
def custom_gradient(
    fn: Callable[P, object],
    rule: Rule[T],
    *,
    static_argnums: int | Sequence[int] = (),
    params: object = None,
    state: object = None,
) -> Callable[P, T]: ...


@overload
def custom_gradient(
    *, rule: Rule[T], static_argnums: int | Sequence[int] = (), params: object = None, state: object = None
) -> Callable[[Callable[P, object]], Callable[P, T]]: ...


def custom_gradient(
    fn: Callable[..., object] | None = None,
    rule: Rule[object] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    params: object = None,
    state: object = None,
) -> Callable[..., Any]:
    """Return `fn` with the reverse-mode derivative that `rule` gives, also for the parameters that it closes over.

    `rule(apply, params, *args)` returns `(output, backward)`, and `backward(cotangent)` returns `(d_params, *d_args)`,
    as `jax.vjp` does. `params` is a list of the floating-point arrays that `fn` closes over, and `apply(params, *args)`
    is `fn` made pure, for any shapes and keywords. None stands for a gradient of zero. Whatever the rule returns, held
    entries get zero, and hooks run on the rest.

    The result is always the rule's `output`, with or without a derivative. Positional arguments are traced, as under
    `jax.jit`, except True and False. If `fn` assigns to a Ref, that happens once, however often the rule calls `apply`.

    Args:
        fn: a function, or a method, which closes over its `self`. Without it, the result is a decorator.
        static_argnums: the positions of arguments that go to `fn` alone and as they are, like keywords.
        params, state: trees that `fn` closes over. They give the rule `apply.paths`, `apply.kinds` and
            `apply.select(where)`. For a method, `params` defaults to `self`.

    >>> def doubled(apply, params, x):
    ...     y, vjp = jax.vjp(apply, params, x)
    ...     def backward(dy):
    ...         d_params, dx = vjp(dy)
    ...         return jax.tree.map(lambda g: 2 * g, d_params), dx
    ...     return y, backward
    >>> def model(w, x):
    ...     return hp.custom_gradient(lambda x: w * x, doubled)(x)
    >>> dw, dx = jax.grad(model, argnums=(0, 1))(hp.Param(2.0), 3.0)
    >>> print(dw.raw, dx)
    6.0 2.0
    """

    def run(fn: Callable[..., object], rule: Rule[T], arguments: Arguments) -> T:
        def named() -> Iterator[tuple[Name, object]]:
            yield from named_in(state, "state")
            yield from named_in(_own_parameters(fn, arguments) if params is None else params, "param")

        return Call(lambda *args, **keywords: (fn(*args, **keywords), None), arguments, named).output(rule)

    return decorate(run, fn, rule, static_argnums)


def _own_parameters(fn: Callable[..., object], arguments: Arguments) -> object:
    """The object that `fn` is a method of, or its attributes if it is no pytree."""
    instance = arguments.static.get(0) if is_method(fn) else getattr(fn, "__self__", None)
    if instance is not None:
        return vars(instance) if jax.tree_util.all_leaves([instance]) else instance
    raise TypeError(
        "the rule asks for paths, but `fn` closes over bare arrays, which have none. Name the tree that they are in: "
        "custom_gradient(fn, rule, params=tree)."
    )
