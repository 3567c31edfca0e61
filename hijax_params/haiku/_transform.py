"""Haiku's transforms, with Params read on the way into `apply`, so that every layer gets plain arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax

from .._jax.types import T
from .._param import Derived, Param, as_array, raw_for, rules_of
from .._trees.edits import unwrap
from .._trees.sites import Site, Sites
from ._flat_params import Bundles, FlatParams, NextGetter, nested
from ._init_record import InitRecord
from ._run import Run
from ._slots import Slots
from ._state import allowing_exact_state
from ._train import StaleOptimizerState


def getter(next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
    """For `hk.custom_getter` under Haiku's own transforms: each `hk.get_parameter` then reads its Param.

    Args:
        next_getter: passed by Haiku.
        value: the Param, Derived or array in the params.
        context: passed by Haiku.

    Returns:
        A plain array.

    >>> import haiku as hk
    >>> def forward(x):
    ...     with hk.custom_getter(getter):
    ...         return hk.Conv1D(1, 1)(x).sum()
    >>> model, x = hk.transform(forward), jnp.ones((2, 1))
    >>> grads = jax.grad(model.apply)(hp.freeze(model.init(0, x), "*/w"), None, x)["conv1_d"]
    >>> print(grads["w"].raw.item(), grads["b"].item())
    0.0 2.0
    """
    if isinstance(value, Derived) and FlatParams(nested({context.full_name: value})).targets(context.full_name):
        return next_getter(FlatParams(hk.get_params()).values([context.full_name], {})[context.full_name])
    return next_getter(value.value if isinstance(value, Param | Derived) else value)


def transform(f: Callable[..., Any]) -> hk.Transformed:
    """`hk.transform`, with an `apply` that accepts Params and an `init` that returns those that initializers make.

    Each Param is read once in a call of `apply`, so a hook sees the sum over all its uses.

    Args:
        f: a function that uses Haiku's modules.

    Returns:
        `init` and `apply`, with Haiku's signatures.

    >>> import haiku as hk
    >>> model, x = transform(lambda x: hk.Linear(1)(x).sum()), jnp.array([3.0])
    >>> grads = jax.grad(model.apply)(hp.freeze(model.init(0, x), "*/w"), None, x)["linear"]
    >>> print(grads["w"].raw.item(), grads["b"].item())
    0.0 1.0
    """
    init, apply = hk.transform(_with_getters(f))
    return hk.Transformed(_init(init), _apply(apply))


def transform_with_state(f: Callable[..., Any]) -> hk.TransformedWithState:
    """`hk.transform_with_state`, as `transform`. Params in the state keep their rules, and `train` works.

    Args:
        f: a function that uses Haiku's modules and state.

    Returns:
        `init` and `apply`, with Haiku's signatures.

    >>> import haiku as hk
    >>> model = transform_with_state(lambda: hk.set_state("n", hk.get_state("n", [], init=jnp.zeros) + 1))
    >>> params, state = model.init(None)
    >>> model.apply(params, hp.freeze(state), None)[1]
    {'~': {'n': Param(1., dtype=float32, frozen=True)}}
    """
    init, apply = hk.transform_with_state(_with_getters(f))
    return hk.TransformedWithState(_init_with_state(init), _apply_with_state(apply))


def multi_transform(f: Callable[[], tuple[Callable[..., Any], object]]) -> hk.MultiTransformed:
    """`hk.multi_transform`, as `transform`.

    Args:
        f: returns the function that `init` runs, and a tree of functions to apply.

    Returns:
        `init`, and a tree with an `apply` for each of those functions.

    >>> import haiku as hk
    >>> def parts():
    ...     layer = hk.Linear(1, w_init=jnp.ones)
    ...     return layer, {"once": layer, "twice": lambda x: 2 * layer(x)}
    >>> model, x = multi_transform(parts), jnp.array([3.0])
    >>> print(model.apply["twice"](hp.freeze(model.init(0, x)), None, x))
    [6.]
    """
    init, apply = hk.multi_transform(_each_with_getters(f))
    return hk.MultiTransformed(_init(init), jax.tree.map(_apply, apply))


def multi_transform_with_state(f: Callable[[], tuple[Callable[..., Any], object]]) -> hk.MultiTransformedWithState:
    """`hk.multi_transform_with_state`, as `transform_with_state`.

    Args:
        f: returns the function that `init` runs, and a tree of functions to apply.

    Returns:
        `init`, and a tree with an `apply` for each of those functions.

    >>> import haiku as hk
    >>> def parts():
    ...     layer = hk.Linear(1, w_init=jnp.ones)
    ...     return layer, {"twice": lambda x: 2 * layer(x)}
    >>> model, x = multi_transform_with_state(parts), jnp.array([3.0])
    >>> params, state = model.init(0, x)
    >>> print(model.apply["twice"](hp.freeze(params), state, None, x)[0])
    [6.]
    """
    init, apply = hk.multi_transform_with_state(_each_with_getters(f))
    return hk.MultiTransformedWithState(_init_with_state(init), jax.tree.map(_apply_with_state, apply))


def _with_getters(f: Callable[..., Any]) -> Callable[..., Any]:
    hk.transform(f)  # for Haiku's checks of `f`, which cannot see through the wrapper

    @functools.wraps(f, updated=())
    def wrapped(*args: object, **kwargs: object) -> object:
        run = Run.current()
        with contextlib.ExitStack() as stack:
            stack.enter_context(hk.custom_getter(getter))
            if run and run.training:
                stack.enter_context(hk.custom_getter(run.training.getter))
                stack.enter_context(allowing_exact_state())
            if run:
                stack.enter_context(hk.custom_getter(run.getter))
            return f(*args, **kwargs)

    return wrapped


def _each_with_getters(f: Callable[[], tuple[Callable[..., Any], object]]) -> Callable[[], Any]:
    def wrapped() -> object:
        template, functions = _with_getters(f)()
        return _with_getters(template), jax.tree.map(_with_getters, functions)

    return wrapped


def _init(init: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(init)
    def wrapped(*args: object, **kwargs: object) -> T:
        with Run().entered():
            return init(*args, **kwargs)

    return wrapped


def _apply(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def wrapped(params: Bundles, *args: object, **kwargs: object) -> object:
        run = Run(params)
        with run.entered():
            return apply(run.values, *args, **kwargs)

    return wrapped


def _init_with_state(init: Callable[..., tuple[Bundles, Bundles]]) -> Callable[..., tuple[Any, Any]]:
    @functools.wraps(init)
    def wrapped(*args: object, **kwargs: object) -> tuple[Bundles, Bundles]:
        run = Run()
        run.training = record = InitRecord()
        with run.entered():
            params, state = init(*args, **kwargs)
        return record.finish(params, state)

    return wrapped


def _apply_with_state(apply: Callable[..., tuple[Any, Bundles]]) -> Callable[..., tuple[Any, Any]]:
    @functools.wraps(apply)
    def wrapped(params: Bundles, state: Bundles, *args: object, **kwargs: object) -> tuple[Any, Bundles]:
        run = Run(params, state)
        run.training = slots = Slots(params, state, run.is_innermost)
        values = unwrap(state)
        try:
            with run.entered():
                output, new = apply(run.values, slots.added_to(values), *args, **kwargs)
        except StaleOptimizerState as stale:
            if stale.slots is not slots:
                raise
            return wrapped(params, stale.adapted(state), *args, **kwargs)
        return output, _with_rules_of(state, values, slots.kept_if_written(new))

    return wrapped


def _with_rules_of(old: Bundles, values: Bundles, new: Bundles) -> Bundles:
    """`new` with the rules of `old`, which was read as `values`."""
    params = {site.path: site.leaf for site in Sites(old).all if isinstance(site.leaf, Param)}
    if not params:
        return new
    read, sites = {site.path: site.leaf for site in Sites(values).all}, Sites(new)

    def ruled(site: Site) -> Param:
        param = params[site.path]
        if site.leaf is read[site.path]:  # inverting the constraint would round it at each call
            return param.copy()
        return param.replace(raw=raw_for(as_array(site.leaf), rules_of(param), is_saved=True))

    return sites.map(ruled, [site for site in sites.all if site.path in params])
