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

    The rule finds the call's keywords in `apply.keywords`, and its static arguments in `apply.static`. `self` is static
    too, unless it is a pytree of arrays and the rule has an argument for it. An axis name that the rule binds is
    unknown in `fn`. Traced values that only the rule closes over get no gradient, and it is an error if `output`
    depends on one that needs it.

    In the rule's `params`, each read of a Param with a hook is an entry that holds `.value`. A constrained Param with
    no hook is its `.raw`, so close over `p.value` to give the rule the value. A Python float is absent unless it is
    traced.

    If a Param with a hook is an argument of `fn`, or is read in a loop or a branch there, the hook runs whenever the
    rule differentiates `apply`. To avoid that, close over it and read `.value` before the loop. A `jax.checkpoint` in
    `fn` has no effect if it contains a hooked read.

    Args:
        fn: a function, or a method, which closes over its `self`.
        rule: gives the output and the backward pass, as described above. `jax.vjp` is the rule that changes nothing.
        static_argnums: the positions of arguments that go to `fn` alone and as they are, like keywords.
        params: the tree of parameters that `fn` closes over. It gives the rule `apply.paths` and `apply.select(where)`,
            which have an item for each of the rule's `params`. For a method it defaults to `self`.
        state: likewise, a tree of state. `apply.kinds` calls each entry "param", "state" or "data".

    Returns:
        A function with the arguments of `fn`. Without `fn`, a decorator that makes one.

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
