"""Putting numbers into a framework's parameters, at creation or later, so that the rules are kept."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.arraylike import read
from .._jax.types import T
from .._param import Edits, Param
from .._param.options import Options, check_option_names, in_dtype, to_raw
from .edits import wrap
from .sites import Site, Sites, by_path


def with_rules(init: Callable[..., Any], **options: Unpack[Options]) -> Callable[..., Any]:
    """Return an initializer that makes a Param with these options, to declare its rules where it is created.

    >>> with_rules(jax.nn.initializers.ones, frozen=True)(jax.random.key(0), (2,))
    Param([1., 1.], dtype=float32, frozen=True)
    """
    if not callable(init):
        raise TypeError(f"with_rules takes an initializer, but got a {type(init).__name__}. For arrays, use hp.wrap.")
    check_option_names(options)

    @functools.wraps(init, updated=())
    def initializer(*args: object, **kwargs: object) -> object:
        return wrap(init(*args, **kwargs), **options)

    return initializer


def check_fits(leaf: Param | ArrayLike, value: Param | ArrayLike) -> None:
    if np.shape(value) != np.shape(leaf):
        raise ValueError(
            f"the loaded value has shape {np.shape(value)}, but the model's has shape {np.shape(leaf)}. "
            "Load weights that were made for this model."
        )


def load_weights(tree: T, weights: object) -> T:
    """Return `tree` with the values of `weights`, and with its own rules, dtypes and shardings.

    `weights` may cover a part of `tree`, nested or as `{path: array}`. Held entries are loaded too, so a pruned
    entry is then held at its new value. A ref Param is filled in place.

    >>> load_weights({"w": hp.Param(0.0, frozen=True), "b": 0.0}, {"w": 2.0})
    {'b': 0.0, 'w': Param(2., dtype=float32, frozen=True)}
    """
    sites = Sites(tree)
    given = by_path(weights, sites, "weights", parameters_only=False)
    first: dict[int, str] = {}
    for site in (site for site in sites.all if site.path in given):
        other = first.setdefault(site.identity, site.path)
        if other != site.path and not np.array_equal(read(given[other]), read(given[site.path]), equal_nan=True):
            raise ValueError(f"{other!r} and {site.path!r} are one parameter, but their weights differ. Pass one.")

    def loaded(site: Site) -> object:
        value = jnp.asarray(read(given[site.path]))
        check_fits(site.leaf, value)
        value = (
            in_dtype(value, site.param.dtype)
            if site.is_parameter
            else value.astype(getattr(site.leaf, "dtype", value.dtype))
        )
        sharding = getattr(site.leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            value = jax.device_put(value, sharding)
        return edits.put(site.leaf, to_raw(value, site.leaf.constraint)) if isinstance(site.leaf, Param) else value

    with Edits() as edits:
        return sites.map(loaded, [site for site in sites.all if site.path in given])
