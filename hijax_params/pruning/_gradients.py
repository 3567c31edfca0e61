"""Derivatives of a loss with respect to the values of a tree, whatever their storage.

Hooks and constraints are left out: a score is about what happens to the loss when a value goes to zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax import tracing
from .._jax.precision import highest_precision
from .._jax.types import T
from .._param import Param, from_raw, rules_of
from .._rules.hold import hold
from .._trees import paths as _paths
from .._trees.sites import Site, Sites
from ._entries import Entries

Values = dict[int, jax.Array]  # by position among the distinct parameters


def of_values(
    loss: Callable[[T], ArrayLike], sites: Sites[T], *, dense: bool = False
) -> tuple[Callable[..., Any], Values]:
    """`loss` as a function of the values that are not frozen, and those values. `dense` releases pruned entries."""
    distinct, entries = sites.unambiguous(), []
    for site in distinct:
        with _paths.at(site.path):
            entries.append(Entries.of(site.param))
    position = {site.identity: i for i, site in enumerate(distinct)}

    @highest_precision()  # so that the same entries are pruned on every kind of device
    def function(values: Values) -> ArrayLike:
        def stand_in(site: Site) -> object:
            each = entries[position[site.identity]]
            value = values.get(position[site.identity], each.value)
            if not isinstance(site.leaf, Param):
                return value
            mask = each.released().mask if dense else each.mask
            value = hold(value, jnp.logical_and(mask, jnp.logical_not(each.frozen)))
            return from_raw(value, {"frozen": each.frozen is True}, rules_of(site.leaf).subclass)

        result = loss(sites.map(stand_in, distinct))
        if not tracing.is_differentiated(result):
            raise ValueError(
                "the loss does not depend on its argument, so every score would be zero. "
                "It must read the parameters from the tree that it is given, and not by closure."
            )
        return result

    return function, {i: jnp.asarray(each.value) for i, each in enumerate(entries) if each.frozen is not True}


def at_paths(values: Values, sites: Sites) -> dict[str, jax.Array]:
    """Shared parameters appear at each of their paths."""
    position = {site.identity: i for i, site in enumerate(sites.distinct())}
    return {
        site.path: values[position[site.identity]] for site in sites.parameters if position[site.identity] in values
    }


def dense_gradient(loss: Callable[[T], ArrayLike], tree: T) -> dict[str, jax.Array]:
    """The gradient of `loss(tree)` with respect to `.value`, as if no entry were pruned. `regrow` needs it.

    Args:
        loss: a function of the tree, whose Params then have no hook and no constraint: `.raw` is the value.
        tree: the parameters.

    Returns:
        `{path: array}`, without the frozen parameters. Entries that are held at a nonzero value get zero.

    >>> tree = hp.pruning.apply({"w": jnp.ones(2)}, {"w": [True, False]})
    >>> print(hp.pruning.dense_gradient(lambda tree: tree["w"] @ jnp.array([2.0, 3.0]), tree)["w"])
    [2. 3.]
    """
    sites = Sites(tree)
    function, values = of_values(loss, sites, dense=True)
    return at_paths(jax.grad(function)(values), sites)
