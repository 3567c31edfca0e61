"""One step down a tree. `Sites` and the checkpoints both walk by these two functions, so they agree on every path.

A framework's boxes and wrappers add nothing to a path, whether they hold a parameter or other state.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax

from .._param import Param
from . import frameworks

Keys = tuple[Hashable, ...]


class Branch(NamedTuple):
    children: list[tuple[Hashable, Any]]  # with their keys, in JAX's order
    rebuild: Callable[[Iterable[object]], Any]


def branch(node: object) -> Branch | None:
    """One level of a container. None for a leaf, and for a Param."""
    if isinstance(node, Param):
        return None
    is_below = iter([False])
    found, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(is_below, True))
    if found and not found[0][0]:
        frameworks.refuse_opaque(node)
        return None
    return Branch([(_key(entry), child) for (entry,), child in found], treedef.unflatten)


def _key(entry: object) -> Hashable:
    if isinstance(entry, jax.tree_util.DictKey):
        return entry.key
    return entry.idx if isinstance(entry, jax.tree_util.SequenceKey) else jax.tree_util.keystr((entry,), simple=True)


def unboxed(node: object) -> tuple[Any, Callable[[object], Any]]:
    """What `node` holds inside all its boxes and wrappers, and a function that puts something else there."""
    box = frameworks.box_for(node)
    if box is not None and (content := box.open(node)) is not node:
        return content, lambda new: box.close(node, new)
    if (box is not None or frameworks.is_wrapper(node)) and (level := branch(node)) and len(level.children) == 1:
        content, close = unboxed(level.children[0][1])
        return content, lambda new: level.rebuild([close(new)])
    return node, lambda new: new
