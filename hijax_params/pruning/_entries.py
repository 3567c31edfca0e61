"""A parameter as pruning sees it. Each entry is *pruned*, *protected* (held, and not pruned), or free to go."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Booleans
from .._param import Param
from .._trees import paths as _paths
from .._trees import selection
from .._trees.frameworks import is_statistic
from .._trees.sites import Site, Sites, Where


class Entries(NamedTuple):
    value: jax.Array
    mask: Booleans | bool
    frozen: bool  # traced for a ref Param under jit

    @classmethod
    def of(cls, param: Param) -> Entries:
        mask = param.mask
        return cls(jax.lax.stop_gradient(param.value), True if mask is None else mask, param.frozen)

    @property
    def pruned(self) -> jax.Array:
        return jnp.logical_not(self.mask) & (self.value == 0)

    @property
    def protected(self) -> jax.Array:
        return (jnp.logical_not(self.mask) | self.frozen) & ~self.pruned

    def released(self) -> Entries:
        """The same, with the pruned entries no longer held."""
        return self._replace(mask=self.mask | self.pruned)


def prunable(sites: Sites, where: Where) -> list[Site]:
    """The parameters that `where` selects, each once, without the frozen ones."""
    selected = sites.distinct(site for site in sites.select(where) if where or not is_statistic(site.path))
    chosen = [site for site in selected if not (isinstance(site.leaf, Param) and site.leaf.frozen is True)]
    selection.refuse_whole(selection.whole_derived(sites, where, chosen), "pruning")
    if not chosen:
        paths = [site.path for site in selected]
        raise ValueError(
            f"there is nothing to prune: {paths[:5]} are frozen. To prune them all the same, rank hp.unfreeze(tree) "
            "and apply those masks to the tree."
            if paths
            else f"there is nothing to prune. {_paths.nearest('', paths)}"
        )
    return chosen


def raw_zero(param: Param) -> jax.Array | int:
    """The raw number whose value is exactly zero."""
    if param.bounds is not None and not np.all((param.bounds[0] <= 0) & (param.bounds[1] >= 0)):
        raise ValueError("zero is outside the bounds, so this parameter cannot be pruned. Leave it out with where=.")
    if param.constraint is None:
        return 0
    with jax.ensure_compile_time_eval():
        raw = param.constraint.inverse(jnp.zeros(param.shape, param.dtype))
        if jnp.all(jnp.isfinite(raw) & (param.constraint.forward(raw) == 0)):
            return raw
    raise ValueError(
        f"the constraint {param.constraint!r} cannot give exactly zero, so this parameter cannot be pruned. "
        "Leave it out with where=."
    )


def array_for(site: Site, arrays: dict[str, Any], name: str) -> jax.Array:
    """The one of `by_path`'s arrays that belongs to `site`. A gradient is read by its `.raw`."""
    if site.path not in arrays:
        raise ValueError(f"the {name} have nothing for this parameter. Add it, or leave it out with where=.")
    array = arrays[site.path]
    array = jnp.asarray(array.raw if isinstance(array, Param) else array)
    if array.shape != site.param.shape:
        raise ValueError(f"the {name} have shape {array.shape}, but the parameter has shape {site.param.shape}.")
    return array
