"""What can be told about the state of an arbitrary optax transformation.

An *owned* leaf belongs to one parameter, as Adam's moments do; the others are shared.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef

from .._jax.types import Shape
from .view import is_absent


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


def is_entrywise(leaf: jax.Array, shape: Shape) -> bool:
    """Whether an owned leaf has a number, or a history of them, for each entry of its parameter."""
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.shape[max(leaf.ndim - len(shape), 0) :] == shape


def searches_a_line(state: optax.OptState) -> bool:
    kinds = (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState, optax.ScaleByLBFGSState)
    return any(isinstance(node, kinds) for node in jax.tree.leaves(state, lambda node: isinstance(node, kinds)))


def curvature_leaves(state: optax.OptState) -> list[bool]:
    """For each leaf of `state`, whether it is in the memory of L-BFGS, which holds for one set of variables only."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, optax.ScaleByLBFGSState))
    return [isinstance(node, optax.ScaleByLBFGSState) for node in nodes for _ in jax.tree.leaves(node)]


def remembers_start(init: optax.TransformInitFn, params: optax.Params) -> bool:
    """Whether the initial state depends on the values of the params, as that of schedule-free optimizers does."""
    jaxpr = jax.make_jaxpr(lambda params: init(params))(params).jaxpr
    used = {id(var) for equation in jaxpr.eqns for var in equation.invars} | set(map(id, jaxpr.outvars))
    return any(id(var) in used for var in jaxpr.invars)
