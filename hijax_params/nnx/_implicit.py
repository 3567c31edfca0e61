"""Custom gradients and fixed points over a sub-module that changes its own state, as Dropout and BatchNorm do.

The core traces its function, and NNX lets no trace change a variable from outside. So each trace gets a scratch copy
of the module, and one more call on the real one advances the state.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

from .. import _implicit
from .._jax.types import T

M = TypeVar("M")  # a module, or a tree of them


class _OnScratch(Generic[T]):
    """`fn(module, *args)` as a function of `args` that leaves `module` as it is."""

    def __init__(self, fn: Callable[..., T], module: object) -> None:
        if not callable(fn) or not any(map(_is_module, jax.tree.leaves(module, is_leaf=_is_module))):
            raise TypeError(f"expected a function fn(module, ...) and a module, but got {fn!r} and {module!r}.")
        self._fn, self._module, self._changes_state = fn, module, False

    def __call__(self, *args: object) -> T:
        graphdef, state = nnx.split(self._module, graph=True)
        scratch = nnx.merge(graphdef, jax.tree.map(_copy, state, is_leaf=lambda x: isinstance(x, nnx.Variable)))
        before, structure = jax.tree.flatten(nnx.state(scratch, graph=True))
        result = self._fn(scratch, *args)
        after, new_structure = jax.tree.flatten(nnx.state(scratch, graph=True))
        self._changes_state |= new_structure != structure or not all(map(operator.is_, before, after))
        return result

    def advance(self, *args: object) -> None:
        if self._changes_state:
            self._fn(self._module, *args)


def _is_module(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _copy(node: object) -> object:
    return node.copy(_copy_ref=False) if isinstance(node, nnx.Variable) else node


def fixed_point(fn: Callable[[M, T], object], module: M, z0: T, **options: Any) -> Any:
    """As `hp.fixed_point`, for a `fn(module, z)` that may change the state of `module`, or of a tuple of modules.

    All iterations see the same random keys and statistics. The state advances once, by a call at the solution.

    >>> from flax import nnx
    >>> import hijax_params.nnx as hpx
    >>> rngs = nnx.Rngs(0)
    >>> z = hpx.fixed_point(lambda rngs, z: z / 2 + rngs.uniform(), rngs, 0.0)
    >>> print(jnp.allclose(z, 2 * nnx.Rngs(0).uniform()), rngs.default.count[...])
    True 1
    """
    body = _OnScratch(fn, module)
    z = result = _implicit.fixed_point(body, z0, **options)
    for name in ("return_info", "has_aux"):
        z = z[0] if options.get(name) else z
    body.advance(z)
    return result


def custom_gradient(fn: Callable[..., T], rule: Callable[..., Any]) -> Callable[..., T]:
    """As `hp.custom_gradient`, for a `fn(module, *args)` that may change the state of `module`.

    The rule is `rule(apply, params, *args)`, without the module, whose parameters are in `params`. Each call of
    `apply` sees the same random keys and statistics. The state advances once, by one more call of `fn`.

    >>> from flax import nnx
    >>> import hijax_params.nnx as hpx
    >>> def straight_through(apply, params, x):
    ...     return apply(params, x), lambda dy: (None, dy)
    >>> drop = hpx.custom_gradient(lambda dropout, x: dropout(x), straight_through)
    >>> print(jax.grad(lambda x: drop(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), x).sum())(jnp.ones(3)))
    [1. 1. 1.]
    """

    @functools.wraps(fn, updated=())
    def call(module: object, *args: object, **kwargs: object) -> T:
        body = _OnScratch(functools.partial(fn, **kwargs), module)
        output = _implicit.custom_gradient(body, rule)(*args)
        body.advance(*args)
        return output

    return call
