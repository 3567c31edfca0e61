"""What can be told about the state of an arbitrary optax transformation.

An *owned* leaf belongs to one parameter, as Adam's moments do; the others are shared. A *clock* is a step count that
says how old the owned leaves are, for bias correction. Counts that drive schedules are not clocks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef

from .._jax.types import Shape, T
from .view import is_absent

Step = tuple[optax.Updates, optax.OptState]

# By class name, because optax does not export all of these.
_CLOCKS = {
    "EmaState": ("count",),
    "FactoredState": ("count",),
    "GaLoreState": ("count",),
    "MuonState": ("count",),
    "ScaleByAdamState": ("count",),
    "ScaleByAdanState": ("t",),
    "ScaleByAdemamixState": ("count", "count_m2"),
    "ScaleByAmsgradState": ("count",),
    "ScaleByBeliefState": ("count",),
    "ScaleByNovogradState": ("count",),
    "ScaleByRStdDevWithCountState": ("count",),
    "ScaleByRmsWithCountState": ("count",),
    "SophiaState": ("count",),
}


def _clock_fields(node: object) -> tuple[str, ...]:
    return _CLOCKS.get(type(node).__name__, ()) if type(node).__module__.startswith("optax.") else ()


def read_clocks(state: optax.OptState) -> list[jax.Array]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: bool(_clock_fields(node)))
    return [getattr(node, field) for node in nodes for field in _clock_fields(node)]


def with_clocks(state: T, clocks: Sequence[jax.Array]) -> T:
    remaining = iter(clocks)

    def reset(node: Any) -> object:
        fields = _clock_fields(node)
        return node._replace(**{field: next(remaining) for field in fields}) if fields else node

    return jax.tree.map(reset, state, is_leaf=lambda node: bool(_clock_fields(node)))


def owners(state: optax.OptState, treedef: PyTreeDef) -> list[int | None]:
    """For each leaf of `state`, the position in `treedef` of the parameter that owns it, or None."""
    root = treedef.node_data()

    def per_parameter(node: object) -> list[object] | None:
        if root is not None and type(node) is not root[0]:
            return None
        try:
            parts = treedef.flatten_up_to(node)
        except (ValueError, TypeError):
            return None
        return parts if all(map(_holds_only_arrays, parts)) else None

    found: list[int | None] = []
    for node in jax.tree.leaves(state, is_leaf=lambda node: per_parameter(node) is not None):
        parts = per_parameter(node)
        if parts is None:
            found.append(None)
        else:
            found.extend(i for i, part in enumerate(parts) for _ in jax.tree.leaves(part))
    return found


def _holds_only_arrays(part: object) -> bool:
    """Tells one parameter's share of a state from a state in a chain, when the params are a tuple too."""
    if type(part) is list:  # SM3 keeps an array for each axis
        return all(hasattr(x, "shape") for x in part)
    return is_absent(part) or hasattr(part, "shape")


def blend(
    ours: Step, theirs: Step, treedef: PyTreeDef, choose: Callable[[int, jax.Array, jax.Array], jax.Array]
) -> Step:
    """Join two `(updates, state)` results: `choose(owner, ours, theirs)` for owned leaves, and ours for shared ones."""

    def blended(first: T, second: T) -> T:
        leaves, structure = jax.tree.flatten(first)
        parts = zip(owners(first, treedef), leaves, jax.tree.leaves(second), strict=True)
        return structure.unflatten([a if owner is None else choose(owner, a, b) for owner, a, b in parts])

    return blended(ours[0], theirs[0]), blended(ours[1], theirs[1])


def is_entrywise(leaf: jax.Array, shape: Shape) -> bool:
    """Whether an owned leaf has a number, or a history of them, for each entry of its parameter."""
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.shape[max(leaf.ndim - len(shape), 0) :] == shape


def remembers_start(init: optax.TransformInitFn, params: optax.Params) -> bool:
    """Whether the initial state depends on the values of the params, as that of schedule-free optimizers does."""
    jaxpr = jax.make_jaxpr(lambda params: init(params))(params).jaxpr
    used = {id(var) for equation in jaxpr.eqns for var in equation.invars} | set(map(id, jaxpr.outvars))
    return any(id(var) in used for var in jaxpr.invars)
