"""Custom gradients and fixed points over a sub-module that changes its own state, as Dropout and BatchNorm do.

The core traces its function, and NNX lets no trace change a variable from outside. So each trace gets a scratch copy
of the module, and one more call on the real one advances the state.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from .. import _implicit
from .._trees.sites import Tree


class _OnScratch:
    """`fn(module, *args)` as a function of `args` that leaves `module` as it is."""

    def __init__(self, fn: Callable[..., Any], module: Any) -> None:
        if not callable(fn) or not any(map(_is_module, jax.tree.leaves(module, is_leaf=_is_module))):
            raise TypeError(f"expected a function fn(module, ...) and a module, but got {fn!r} and {module!r}.")
        self._fn, self._module, self._changes_state = fn, module, False

    def __call__(self, *args: Any) -> Any:
        graphdef, state = nnx.split(self._module, graph=True)
        scratch = nnx.merge(graphdef, jax.tree.map(_copy, state, is_leaf=lambda x: isinstance(x, nnx.Variable)))
        before, structure = jax.tree.flatten(nnx.state(scratch, graph=True))
        result = self._fn(scratch, *args)
        after, new_structure = jax.tree.flatten(nnx.state(scratch, graph=True))
        self._changes_state |= new_structure != structure or not all(map(operator.is_, before, after))
        return result

    def advance(self, *args: Any) -> None:
        if self._changes_state:
            self._fn(self._module, *args)


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _copy(node: Any) -> Any:
    return node.copy(_copy_ref=False) if isinstance(node, nnx.Variable) else node


def fixed_point(fn: Callable[[Any, Tree], Any], module: Any, z0: Tree, **options: Any) -> Any:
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


def custom_gradient(fn: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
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
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        body = _OnScratch(functools.partial(fn, **kwargs), module)
        output = _implicit.custom_gradient(body, rule)(*args)
        body.advance(*args)
        return output

    return call
