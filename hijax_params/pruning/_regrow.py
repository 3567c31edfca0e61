"""Regrowth: the one function that releases pruned entries."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.types import T
from .._param import checked
from .._trees import paths as _paths
from .._trees.sites import Site, Sites, Where, by_path
from ._apply import changed
from ._counts import checked_fraction, share
from ._entries import Entries, array_for, prunable, raw_zero
from ._ranking import check_countable, count, lowest, ranks_of
from ._select import widened, without_nan


def regrow(tree: T, fraction: ArrayLike, *, gradients: object, where: Where = None) -> T:
    """One RigL update: in each masked parameter, trade the smallest entries for those with the largest gradients.

    Args:
        tree: the pruned parameters. A ref Param is changed in place.
        fraction: the share of the trainable entries to drop. As many grow, so the sparsity stays. It may be traced.
        gradients: the result of `dense_gradient`, as that of `jax.grad` is zero at every pruned entry. Random numbers
            in its place give SET.
        where: which parameters. The default is all that have a mask.

    Returns:
        The tree with new masks. A new entry starts at zero, with fresh optimizer state if an update has run since it
        was pruned. One that is dropped and chosen again keeps its value.

    >>> tree = hp.pruning.apply({"w": jnp.array([1.0, 2.0, 3.0])}, {"w": [True, True, False]})
    >>> w = hp.pruning.regrow(tree, 0.5, gradients={"w": jnp.array([0.1, 0.1, -9.0])})["w"]
    >>> print(w.value, w.mask)
    [0. 2. 0.] [False  True  True]
    """
    sites = Sites(tree)
    chosen = [site for site in prunable(sites, where) if site.param.mask is not None]
    if not chosen:
        raise ValueError("no selected parameter has a mask, so nothing can regrow. Prune first, with hp.pruning.apply.")
    with _paths.at(chosen[0].path):
        fraction = checked_fraction(fraction, "fraction", chosen[0])
    given = by_path(gradients, sites, "gradients")

    def traded(site: Site) -> tuple[Any, Any]:
        param, entries = site.param, Entries.of(site.param)
        if hasattr(given.get(site.path), "raw"):
            raise TypeError(
                "the gradient is a Param, as jax.grad returns, and that is zero at every pruned entry. "
                "Pass gradients=hp.pruning.dense_gradient(loss, tree)."
            )
        sizes, slopes = jnp.abs(entries.value), jnp.abs(jax.lax.stop_gradient(array_for(site, given, "gradients")))
        share_or_zero = without_nan(jnp.maximum(*widened([sizes, slopes])), entries.released(), fraction, site)
        dropped, mask = _traded(entries, sizes, slopes, share_or_zero)
        return jnp.where(dropped, raw_zero(param), checked(param).raw), mask

    return changed(sites, chosen, traded)


@jax.jit
def _traded(entries: Entries, sizes: jax.Array, slopes: jax.Array, fraction: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The entries that are newly pruned, and the new mask."""
    check_countable([sizes])
    (sizes,), (slopes,) = widened([sizes]), widened([slopes.astype(jnp.result_type(slopes, float))])
    active = ~(entries.pruned | entries.protected)
    number = share(fraction, count([active]))
    (dropped,) = lowest([ranks_of(sizes, False, ~active)], number)
    (grown,) = lowest([ranks_of(-slopes, False, ~(dropped | entries.pruned))], number)
    return dropped & ~grown, (~dropped & entries.mask) | grown
