"""What can be told about the state of an arbitrary optax transformation.

An *owned* leaf belongs to one parameter, as Adam's moments do; the others are shared.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import PyTreeDef

from .._jax.types import Shape
from .view import is_absent

_BITS = 24  # how many parameters one trace tells apart, with sizes that still fit in 32 bits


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


def exact_owners(
    init: optax.TransformInitFn, state: optax.OptState, params: optax.Params, treedef: PyTreeDef
) -> list[int | list[int] | None]:
    """As `owners`, with a list for each leaf that joins the entries of parameters, as under `optax.flatten`.

    The structure of the state does not show those leaves. If the tree is a single Param, it does not show which leaves
    are shared either. So `init` is traced with the n-th parameter longer by 2**n, and each leaf's growth is decoded.
    """
    found: list[int | list[int] | None] = list(owners(state, treedef))
    (arrays, structure), positions = jax.tree.flatten(params), owners(params, treedef)
    leaves, is_single = jax.tree.leaves_with_path(state), treedef.num_nodes == 1 and bool(arrays)

    def is_unclear(leaf: jax.Array, owner: object) -> bool:
        if np.ndim(leaf) > 1 or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            return False
        if is_single:  # a vector in the shape of the Param is its own, but a scalar may be a rate
            return np.size(leaf) == arrays[0].size and (np.shape(leaf) != arrays[0].shape or not np.ndim(leaf))
        return owner is None and np.ndim(leaf) == 1

    members: dict[int, list[int]] = {}  # for each unclear leaf, the parameters that it grows with
    for at, is_curvature in enumerate(curvature_leaves(state)):
        if not is_curvature and is_unclear(leaves[at][1], found[at]):
            members[at] = []
    for start in range(0, len(arrays) if members else 0, _BITS):
        growth = {n: 1 << (n - start) for n in range(start, min(start + _BITS, len(arrays)))}
        shapes = [(*[1] * (x.ndim - 1), x.size + growth[n]) if n in growth else x.shape for n, x in enumerate(arrays)]
        longer = structure.unflatten(map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in arrays)))
        grown = dict(jax.tree.leaves_with_path(jax.eval_shape(init, longer)))
        for at, (keys, leaf) in ((at, leaves[at]) for at in members):
            members[at] += [n for n, bit in growth.items() if (np.size(grown.get(keys, leaf)) - np.size(leaf)) & bit]
    for at, joined in members.items():
        is_whole = joined and sum(arrays[n].size for n in joined) == np.size(leaves[at][1])
        found[at] = [i for n in joined if (i := positions[n]) is not None] if is_whole else None
    return found


def _holds_only_arrays(part: object) -> bool:
    """Tells one parameter's share of a state from a state in a chain, for params that are a tuple as a chain is."""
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
