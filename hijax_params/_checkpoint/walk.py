"""One level of a user's tree: what saving and loading both need to know about a node.

A framework's boxes and wrappers add nothing to a path, whether they hold a parameter or other state.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from .. import _compat, _paths, _sharing
from .._frameworks import is_site, is_wrapper
from .._param import Param
from .._sites import Site, open_node
from . import manifest

NUMBERS = (bool, int, float, complex)
ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)

Children = list[tuple[Any, Any]]


def _one_level(node: Any) -> tuple[Children, Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def unboxed(node: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What `node` holds, and a function that puts something else in a box like it."""
    if is_box(node) and (content := open_node(node)) is not node:
        return content, Site("", node, content).close
    if is_box(node) or is_wrapper(node):
        found, treedef = _one_level(node)
        if len(found) == 1 and found[0][1] is not node:
            content, close = unboxed(found[0][1])
            return content, lambda new: treedef.unflatten([close(new)])
    return node, lambda content: content


def is_box(node: Any) -> bool:
    return is_site(node) and not isinstance(node, Param)


def branch(node: Any) -> tuple[Children, Callable[[list[Any]], Any]] | None:
    """The keys and children of a container, and a function that rebuilds it from new children. None for a leaf."""
    if type(node) is dict:  # JAX would sort the keys, and refuse those that it cannot sort
        return [(_key(key), child) for key, child in node.items()], lambda new: dict(zip(node, new, strict=True))
    if isinstance(node, Param):
        return None
    found, treedef = _one_level(node)
    if found and found[0][1] is node:
        _sharing.refuse_opaque(node)
        return None
    return [(_entry_key(keys[0]), child) for keys, child in found], treedef.unflatten


def _key(key: Any) -> Any:
    return key if manifest.is_key(key) else str(key)


def _entry_key(entry: Any) -> Any:
    if isinstance(entry, jax.tree_util.DictKey):
        return _key(entry.key)
    return entry.idx if isinstance(entry, jax.tree_util.SequenceKey) else _paths.path_of([entry])


def in_place(leaf: Any) -> Any | None:
    """The Ref that holds the numbers of `leaf`, if one does."""
    holder = leaf._leaves[0] if isinstance(leaf, Param) else leaf
    return holder if _compat.is_ref(holder) else None


def identity(node: Any, content: Any) -> Hashable | None:
    """Equal for the places of one mutable object. None for a value, which has no identity to keep."""
    if isinstance(content, Param) and in_place(content) is not None:
        return (*map(id, content._leaves), content._rules)
    if is_box(node):
        return id(node)
    return id(content) if isinstance(content, Param) or _compat.is_ref(content) else None


def is_key_array(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def external_text(leaf: Any) -> str | None:
    """How a checkpoint notes a leaf that is code and not data, and must come from `like`. None for any other."""
    if isinstance(leaf, enum.Enum):
        return f"{type(leaf).__name__}.{leaf.name}"
    if isinstance(leaf, np.dtype):
        return f"dtype({leaf.name})"
    return "function" if _is_function(leaf) else None


def _is_function(leaf: Any) -> bool:
    """An object that can be called is not one if it may hold weights, which would then be lost."""
    if not callable(leaf):
        return False
    if hasattr(leaf, "__name__") or isinstance(leaf, functools.partial):
        return True
    attributes = jax.tree.leaves(list(vars(leaf).values()) if hasattr(leaf, "__dict__") else leaf)
    return all(isinstance(x, (str, *NUMBERS)) or hasattr(x, "__name__") for x in attributes)
