"""Custom gradients and fixed points for functions that use Haiku's parameters, state and keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .. import _implicit
from .._jax.types import T
from .._param import Param, pattern_of
from .._rules.hold import hold
from .._trees.edits import unwrap
from ._rehearsal import advance, prepare, rehearse
from ._run import NextGetter, Run


def custom_gradient(fn: Callable[..., object], rule: _implicit.Rule[T]) -> Callable[..., T]:
    """`hp.custom_gradient` for an `fn` that calls or creates modules. Its state and keys advance once.

    >>> import haiku as hk
    >>> def reversed_gradient(apply, params, x):
    ...     y, vjp = jax.vjp(apply, params, x)
    ...     return y, lambda dy: vjp(-dy)
    >>> model = hk.transform(lambda x: custom_gradient(hk.Linear(1), reversed_gradient)(x).sum())
    >>> x = jnp.array([3.0])
    >>> print(jax.grad(model.apply)(model.init(0, x), None, x)["linear"]["w"])
    [[-3.]]
    """
    with_rule = _implicit.custom_gradient(functools.partial(rehearse, fn) if callable(fn) else fn, rule)

    def call(*args: object, **kwargs: object) -> T:
        if kwargs:
            return custom_gradient(functools.partial(fn, **kwargs), rule)(*args)
        prepare(fn, *args)
        with hk.custom_getter(_hold_again):
            output = with_rule(*args)
        advance(fn, *args)
        return output

    return call


def _hold_again(next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
    """Params were read on the way into `apply`. Under `jax.vjp(apply, ...)` the rule must see their zeros too."""
    run = Run.current()
    param = run and run.given(context)
    if isinstance(param, Param):
        value = hold(value, pattern_of(param))
    return next_getter(value)


def fixed_point(fn: Callable[[T], object], z0: T, **options: Any) -> Any:
    """`hp.fixed_point` for an `fn` that calls or creates modules, and uses state and keys.

    Each step sees the same keys and the old state, which advances once, at the solution. During `init` a solve that
    does not converge is no error.

    >>> import haiku as hk
    >>> def solution():
    ...     return fixed_point(lambda z: hk.get_parameter("a", [], init=jnp.zeros) * z + 1, 0.0)
    >>> z, slope = jax.value_and_grad(hk.transform(solution).apply)({"~": {"a": jnp.array(0.5)}}, None)
    >>> print(f"{z:.3f} {slope['~']['a']:.3f}")
    2.000 4.000
    """
    return_info = options.pop("return_info", False)
    z0 = jax.tree.map(jnp.asarray, unwrap(z0))
    prepare(fn, z0)
    lenient = return_info or hk.running_init()
    found = _implicit.fixed_point(functools.partial(rehearse, fn), z0, return_info=lenient, **options)
    result = found[0] if lenient else found
    fn(result[0] if options.get("has_aux") else result)
    return found if return_info else result
