"""All that is particular to optimizer states which earlier releases stored. Each goes on as it would have then.

A state shows its age only beside the params and the transformation, so this runs at each update and not at loading.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._jax.types import Shape
from .._param import trained
from .._storage import storage_for
from . import introspection
from .state import Layout, OptimizerState
from .step_counts import Clocks
from .view import View

# Release 0.1 kept the clocks of these states once for all parameters, so its tables have no column for them.
_LATER_CLOCKS = (
    "MadgradState",
    "MomoAdamState",
    "ScaleByOptimisticGradientState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScheduleFreeState",
)


def upgraded(state: OptimizerState, params: optax.Params, clocks: Clocks) -> tuple[OptimizerState, View]:
    """`state` in today's form, and the view of `params` that its moments fit."""
    view = _view_for(state, params)
    rows = tuple(tuple(with_all_clocks(row, state.inner, clocks)) for row in state.clocks)
    return state._replace(layout=_with_numbered_paths(state.layout, view), clocks=rows), view


def with_all_clocks(row: Sequence[jax.Array], inner: optax.OptState, clocks: Clocks) -> Sequence[jax.Array]:
    """`row`, in which each clock that it was stored without has the value that `inner` has."""
    is_later = [clock.kind.__name__ in _LATER_CLOCKS and clock.kind not in clocks.named for clock in clocks.find(inner)]
    if len(row) != is_later.count(False) or not any(is_later):
        return row
    stored = iter(row)
    return [jnp.copy(x) if later else next(stored) for x, later in zip(clocks.read(inner), is_later, strict=True)]


def _view_for(state: OptimizerState, params: optax.Params) -> View:
    """A stored state may have the moments of a compact Param in the shape of its leaf, and not in the value's rank."""
    view = View(params)
    shapes = {
        i: shape
        for i, (site, array) in enumerate(zip(view.sites.all, view.arrays, strict=True))
        if array is not None and storage_for(view.rules(i)).packs_trainable
        if (shape := trained(site.leaf).shape) != array.shape
    }
    if not shapes:
        return view
    in_layout = {seat.path: seat.shape for seat in state.layout.seats}
    # A serializer that stores only leaves takes the layout from its target, so the moments are looked at too.
    in_moments = collections.defaultdict[int | None, set[Shape]](set)
    for leaf, i in zip(jax.tree.leaves(state.inner), introspection.owners(state.inner, view.treedef), strict=True):
        in_moments[i] |= {np.shape(leaf)} - {()}
    as_stored = {i for i, shape in shapes.items() if in_layout.get(view.names[i]) == shape or in_moments[i] == {shape}}
    return View(params, as_stored) if as_stored else view


def _with_numbered_paths(layout: Layout, view: View) -> Layout:
    """A stored layout may call several parameters by one path. They are those with that path that train, in order."""
    names = collections.defaultdict(list)
    for site, name, array in zip(view.sites.all, view.names, view.arrays, strict=True):
        if name != site.path and array is not None:
            names[site.path].append(name)
    return Layout(
        tuple(dataclasses.replace(s, path=names[s.path].pop(0)) if names[s.path] else s for s in layout.seats)
    )
