"""Checking what a rule hands over against what it stands for, and showing both when they differ."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from .._jax.arraylike import read
from .._storage import hitype
from .._trees.sites import is_param
from .lifted import is_inexact


def fit(given: Any, like: Any, *, gradient: bool = False) -> list[Any] | None:
    """The leaves of `given` in the dtypes of those of `like`, or None if their structures or shapes differ.

    A `gradient` may have None for any subtree, and anything for an integer. Those leaves become None.
    """
    leaves, treedef = jax.tree.flatten(like)
    if gradient and (given is None or (leaves and not any(map(is_inexact, leaves)))):
        return [None] * len(leaves)
    if gradient and is_param(like) and not is_param(given) and len(leaves) == 1:
        return fit(given, leaves[0], gradient=True)
    if treedef.num_nodes == 1 and leaves:
        array = hitype.unbox(read(given) if is_param(given) else given)
        if not (isinstance(array, numbers.Number) or hasattr(array, "dtype")) or jnp.shape(array) != jnp.shape(like):
            return None
        dtype = jax.typeof(like).dtype
        if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
            return None
        return [jax.lax.convert_element_type(array, dtype) if is_inexact(like) else array]
    (ours, our_node), (theirs, their_node) = (_children(tree) for tree in (like, given))
    if our_node != their_node:
        return None
    parts = [fit(*pair, gradient=gradient) for pair in zip(theirs, ours, strict=True)]
    return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]


def misfit(source: str, given: object, names: str, like: object) -> TypeError:
    return TypeError(
        f"{source}\n  {describe(given)}\nbut {names} must look like\n  {describe(like)}\n"
        "jax.tree.map over `params`, or jax.vjp(apply, params, *args), gives the right structure."
    )


def _children(tree: object) -> tuple[list[object], object]:
    """One level of `tree`. Lists and tuples count as the same."""
    tree = tuple(tree) if type(tree) is list else tree
    seen = iter([False])
    return jax.tree.flatten(tree, is_leaf=lambda _: next(seen, True))


class _Type:
    def __init__(self, leaf: Any) -> None:
        is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
        self.text = f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}" if is_array else type(leaf).__name__

    def __repr__(self) -> str:
        return self.text


def describe(tree: object) -> str:
    return repr(jax.tree.map(_Type, tree))
