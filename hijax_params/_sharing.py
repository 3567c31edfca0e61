"""Keeping a mutable container that stands in two places of a tree one object.

A *module* is a container of a type that a backend has registered here. Unflattening would make two of a shared one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

Sharing = tuple[int, ...]  # for each module in tree order, the position of its first appearance

_MODULE_TYPES: dict[type, str] = {}


def register_module(module_type: type, if_opaque: str) -> None:
    """`if_opaque` is the way out for an instance that is not a pytree, and whose parameters cannot be seen."""
    _MODULE_TYPES[module_type] = if_opaque


def refuse_opaque(leaf: Any) -> None:
    for module_type, way_out in _MODULE_TYPES.items():
        if isinstance(leaf, module_type):
            raise TypeError(f"{type(leaf).__name__} is not a pytree, so its parameters cannot be seen. {way_out}")


def of(tree: Any, is_leaf: Callable[[Any], bool]) -> Sharing:
    """Which modules of `tree` are the same object. Empty if none are."""
    if not _MODULE_TYPES:
        return ()
    types, modules = tuple(_MODULE_TYPES), []

    def visit(node: Any) -> bool:
        if isinstance(node, types):
            modules.append(node)
        return is_leaf(node)

    jax.tree.flatten(tree, is_leaf=visit)
    first: dict[int, int] = {}
    sharing = tuple(first.setdefault(id(module), position) for position, module in enumerate(modules))
    return sharing if len(first) < len(modules) else ()


def restored(tree: Any, sharing: Sharing, is_leaf: Callable[[Any], bool]) -> Any:
    """`tree`, which has its modules where the tree that gave `sharing` had them, with the same ones shared."""
    if not sharing:
        return tree
    types, firsts = tuple(_MODULE_TYPES), iter(sharing)
    built: dict[int, Any] = {}

    def rebuilt(node: Any) -> Any:
        if is_leaf(node) or jax.tree_util.all_leaves([node]):
            return node
        first = next(firsts) if isinstance(node, types) else None
        new = jax.tree.map(rebuilt, node, is_leaf=lambda child: child is not node)
        return new if first is None else built.setdefault(first, new)

    return rebuilt(tree)
