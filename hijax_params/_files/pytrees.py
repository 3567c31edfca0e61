"""A user's tree as the files see it: the children of a node, which leaves are shared, and which are code.

A leaf that is neither saved nor refused must hold no weights, or a save would lose them without a word.
"""

from __future__ import annotations

import enum
import functools
import gc
import math
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from .._jax.types import Shaped
from .._param import Param, refs_of, view_of
from .._trees import walk
from .._trees.frameworks import box_for

NUMBERS = (bool, int, float, complex)
ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)

Children = list[tuple[Hashable, Any]]


def is_key(key: object) -> bool:
    """Whether this key of a dict survives JSON. A tuple does: it is written as a list, which cannot be a key itself."""
    return all(map(_is_plain_key, key)) if type(key) is tuple else _is_plain_key(key)


def _is_plain_key(key: object) -> bool:
    return key is None or type(key) in (str, int, bool) or (type(key) is float and math.isfinite(key))


def branch(node: object) -> walk.Branch | None:
    """`walk.branch`, with keys that JSON can hold."""
    level = walk.branch(node) if type(node) is not dict else _in_order(node)
    return level and level._replace(children=[(key if is_key(key) else str(key), x) for key, x in level.children])


def _in_order(node: dict[Hashable, object]) -> walk.Branch:
    """The children of a dict in its own order. JAX would sort the keys, and refuse those that it cannot sort."""
    return walk.Branch(list(node.items()), lambda new: dict(zip(node, new, strict=True)))


def leaves(boxed: object, keys: walk.Keys = ()) -> Iterator[tuple[walk.Keys, object, object]]:
    """The keys of each leaf of a user's tree, with the leaf in its box and out of it."""
    content, _ = walk.unboxed(boxed)
    level = branch(content)
    if level is None:
        yield keys, boxed, content
    for key, child in level.children if level else ():
        yield from leaves(child, (*keys, key))


def identity(node: object, content: object) -> Hashable | None:
    """A value that is equal for all places of one mutable object. None for an immutable leaf."""
    if view := view_of(content):
        return view
    if box_for(node):
        return id(node)
    return id(content) if isinstance(content, Param) or refs_of(content) else None


def mutable_id(node: object, content: object) -> int | None:
    """The id of the Ref or the framework's variable through which a training step changes a leaf in place."""
    return id(refs_of(content)[0]) if refs_of(content) else id(node) if box_for(node) else None


def is_abstract(leaf: object) -> bool:
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(leaf))


def is_key_array(leaf: Shaped) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def external_text(leaf: object) -> str | None:
    """The text that a manifest has for a leaf that is code, and must come from `like`. None for any other leaf."""
    if isinstance(leaf, enum.Enum):
        return f"{type(leaf).__name__}.{leaf.name}"
    if isinstance(leaf, np.dtype):
        return f"dtype({leaf.name})"
    return "function" if _is_function(leaf) and not _holds_weights(leaf, {}) else None


def _is_function(leaf: object) -> bool:
    """Whether `leaf` is a function. A callable object with state is not, because that state would be lost."""
    if not callable(leaf):
        return False
    if hasattr(leaf, "__name__") or isinstance(leaf, functools.partial):
        return True
    attributes = jax.tree.leaves(list(vars(leaf).values()) if hasattr(leaf, "__dict__") else leaf)
    return all(isinstance(x, (str, *NUMBERS)) or hasattr(x, "__name__") for x in attributes)


def refuse_hidden_weights(leaf: object) -> None:
    """Raise if `leaf` is an object or a function that refers to weights, which no file would hold."""
    if isinstance(leaf, (Param, *ARRAYS, *NUMBERS)) or refs_of(leaf) or box_for(leaf):
        return
    if _holds_weights(leaf, {}):
        fix = (
            "Put the model itself in the tree, or use jax.tree_util.Partial, which is a pytree."
            if _is_function(leaf)
            else "Register its class as a pytree, or leave it out."
        )
        raise TypeError(f"a {type(leaf).__name__} cannot be saved: it holds arrays, which would be left out. {fix}")


def _holds_weights(thing: object, seen: dict[int, object]) -> bool:
    if isinstance(thing, Param) or refs_of(thing):
        return True
    if isinstance(thing, jax.Array | np.ndarray):
        return jax.dtypes.issubdtype(thing.dtype, np.inexact)
    if id(thing) in seen or isinstance(thing, type | types.ModuleType | enum.Enum):
        return False
    seen[id(thing)] = thing
    return any(_holds_weights(x, seen) for x in _held_by(thing))


def _held_by(thing: object) -> list[object]:
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, types.MethodType):
        return [thing.__self__]
    if isinstance(thing, types.FunctionType):
        # An array that a function captures on its own is a constant of the code. A model or a Param is not.
        cells = gc.get_referents(*thing.__closure__ or ())
        return [x for x in cells if not isinstance(x, jax.Array | np.ndarray) or refs_of(x)]
    if isinstance(thing, dict | list | tuple):
        return list(thing.values() if isinstance(thing, dict) else thing)
    if jax.tree_util.is_tree_node(type(thing)):
        return jax.tree.leaves(thing, is_leaf=lambda x: x is not thing)
    return list(getattr(thing, "__dict__", {}).values())
