"""Custom gradients and fixed points over a sub-module that changes its own state, as Dropout and BatchNorm do.

The core traces its function, and NNX lets no trace change a variable from outside. So each trace gets a scratch copy
of the module, and one more call on the real one advances the state.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

from .. import _implicit
from .._implicit import Arguments, Call, Name, Rule, decorate, named_in
from .._jax.closure import Closure
from .._jax.types import T
from .._trees.sites import Sites
from ._variable import contents

M = TypeVar("M")  # a module, or a tree of them


class _OnScratch(Generic[T]):
    """`fn(module, *args)` as a function of `args` that leaves `module` as it is."""

    def __init__(self, fn: Callable[..., T], module: object) -> None:
        if not callable(fn) or not any(map(_is_module, jax.tree.leaves(module, is_leaf=_is_module))):
            raise TypeError(f"expected a function fn(module, ...) and a module, but got {fn!r} and {module!r}.")
        self._fn, self._module, self.changes_state = fn, module, False

    def __call__(self, /, *args: object, **keywords: object) -> T:
        closure = Closure(lambda: self._on_copy(*args, **keywords))
        result, writes = closure(closure.read())
        if not self.changes_state:  # otherwise the call on the real module assigns to the Refs too
            closure.commit(writes)
        return result

    def _on_copy(self, /, *args: object, **keywords: object) -> T:
        scratch = _scratch(self._module)
        before, structure = jax.tree.flatten(nnx.state(scratch, graph=True))
        result = self._fn(scratch, *args, **keywords)
        after, new_structure = jax.tree.flatten(nnx.state(scratch, graph=True))
        self.changes_state |= new_structure != structure or not all(map(operator.is_, before, after))
        return result


def _is_module(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _scratch(module: M) -> M:
    graphdef, state = nnx.split(module, graph=True)
    return nnx.merge(graphdef, jax.tree.map(_copy, state, is_leaf=lambda x: isinstance(x, nnx.Variable)))


def _copy(node: object) -> object:
    return node.copy(_copy_ref=False) if isinstance(node, nnx.Variable) else node


def fixed_point(fn: Callable[[M, T], object], module: M, z0: T, **options: Any) -> Any:
    """As `hp.fixed_point`, for a `fn(module, z)` that may change the state of `module`.

    All iterations see the same random keys and statistics. The state advances once, by a call at the solution.

    Args:
        fn: from the module and a pytree like `z0` to another such pytree.
        module: a module, or a tuple of them.
        z0: the first guess.
        **options: those of `hp.fixed_point`.

    Returns:
        What `hp.fixed_point` returns.

    >>> from flax import nnx
    >>> import hijax_params.nnx as hpx
    >>> rngs = nnx.Rngs(0)
    >>> z = hpx.fixed_point(lambda rngs, z: z / 2 + rngs.uniform(), rngs, 0.0)
    >>> print(jnp.allclose(z, 2 * nnx.Rngs(0).uniform()), rngs.default.count[...])
    True 1
    """
    body = _OnScratch(fn, module)
    result = _implicit.fixed_point(body, z0, **options)
    if body.changes_state:
        fn(module, _implicit.solution_in(result, options))
    return result


def custom_gradient(
    fn: Callable[..., object] | None = None,
    rule: Rule[object] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """As `hp.custom_gradient`, for a method or a `fn(module, *args)` that may change the state of `module`.

    Each call of `apply` sees the same random keys and statistics. The state advances once, by one more call of `fn`.

    Args:
        fn: a method, or a function whose first argument is a module.
        rule: `rule(apply, params, *args)` as in `hp.custom_gradient`, with no module. Its `apply.paths` are those
            within the module, where all variables but parameters are state.
        static_argnums: as in `hp.custom_gradient`. The module is argument 0.

    Returns:
        A function with the arguments of `fn`. Without `fn`, a decorator that makes one.

    >>> from flax import nnx
    >>> import hijax_params.nnx as hpx
    >>> def straight_through(apply, params, x):
    ...     return apply(params, x), lambda dy: (None, dy)
    >>> drop = hpx.custom_gradient(lambda dropout, x: dropout(x), straight_through)
    >>> print(jax.grad(lambda x: drop(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), x).sum())(jnp.ones(3)))
    [1. 1. 1.]
    """
    return decorate(_call_with_rule, fn, rule, static_argnums, takes_module=True)


def _call_with_rule(fn: Callable[..., object], rule: Rule[T], arguments: Arguments) -> T:
    module = arguments.static.get(0)
    body = _OnScratch(fn, module)

    def traced(_: object, /, *args: object, **keywords: object) -> tuple[object, None]:
        return body(*args, **keywords), None

    call = Call(traced, arguments, functools.partial(_named, module))
    changes_state = body.changes_state  # read now, since the rule may trace `fn` again with other keywords
    output = call.output(rule)
    if changes_state:
        arguments.call(fn, *arguments.args)
    return output


def _named(module: object) -> Iterator[tuple[Name, object]]:
    state = nnx.state(_scratch(module), graph=True)  # copied as for the function, so that both capture the same arrays
    yield from named_in(state, "param")
    for site in Sites(state).all:
        if not site.is_parameter and isinstance(site.node, nnx.Variable):
            yield from named_in(contents(site.node), "state", site.path)
