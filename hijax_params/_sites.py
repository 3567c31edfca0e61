"""A tree seen as a list of sites: the one walk that all the tree functions share.

A *site* is a place in a tree, with its path. It holds a *parameter* (a Param, or a bare floating-point array or
number) or something else, which is left alone. A *box* is a framework's own wrapper around a parameter; paths and
tree functions see through it.
"""

from __future__ import annotations

import abc
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _hitype, _paths
from ._param import Param

Tree = Any
Where = None | str | Sequence[str] | Callable[[str, Any], bool]


class Box(abc.ABC):
    """How a backend opens and closes one type of wrapper. Register it with `register_box`."""

    @abc.abstractmethod
    def open(self, node: Any) -> Any:
        """The Param or array in `node`. If it holds no parameter, `node` itself."""

    @abc.abstractmethod
    def close(self, node: Any, leaf: Any) -> Any:
        """A new wrapper like `node`, around the Param or array `leaf`."""


_BOXES: dict[type, Box] = {}

# A framework's trees can exist only once it has been imported; its backend is then loaded to register its boxes.
_BACKENDS: dict[str, str] = {}


def register_box(node_type: type, box: Box) -> None:
    _BOXES[node_type] = box


def _box_for(node: Any) -> Box | None:
    return next((_BOXES[base] for base in type(node).__mro__ if base in _BOXES), None)


def is_site(node: Any) -> bool:
    """For `is_leaf=`: stop at Params and at boxes."""
    return isinstance(node, Param) or _box_for(node) is not None


def _load_backends() -> None:
    for framework, backend in _BACKENDS.items():
        if framework in sys.modules and backend not in sys.modules:
            importlib.import_module(backend)


def is_parameter(leaf: Any) -> bool:
    """Python floats count, because `jax.grad` differentiates them and jit turns them into arrays."""
    if isinstance(leaf, Param | float | complex) or _hitype.type_of(leaf) is not None:
        return True
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


def open_node(node: Any) -> Any:
    box = _box_for(node)
    return node if box is None else box.open(node)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    path: str
    node: Any  # what the tree holds here
    leaf: Any  # the same, out of its box

    @property
    def is_parameter(self) -> bool:
        return is_parameter(self.leaf)

    @property
    def param(self) -> Param:
        """The parameter as a Param. A bare array is a trainable one."""
        return self.leaf if isinstance(self.leaf, Param) else Param(self.leaf)

    @property
    def identity(self) -> int:
        """Equal for sites that hold one and the same mutable object. Equal bare arrays are separate parameters."""
        if isinstance(self.leaf, Param) and self.leaf._storage.in_place:
            return id(self.leaf._leaves[0])
        return id(self.node) if is_site(self.node) else id(self)

    def close(self, leaf: Any) -> Any:
        box = _box_for(self.node)
        return leaf if box is None else box.close(self.node, leaf)


class Sites:
    def __init__(self, tree: Tree) -> None:
        _load_backends()
        found, self.treedef = jax.tree.flatten_with_path(tree, is_leaf=is_site)
        self.all = [Site(_paths.path_of(keys), node, open_node(node)) for keys, node in found]
        self.parameters = [site for site in self.all if site.is_parameter]

    def distinct(self, sites: Iterable[Site] | None = None) -> list[Site]:
        """Each parameter once, at the first of its sites."""
        first: dict[int, Site] = {}
        for site in self.parameters if sites is None else sites:
            first.setdefault(site.identity, site)
        return list(first.values())

    def select(self, where: Where) -> list[Site]:
        """The parameters that `where` selects. Each glob must match at least one."""
        if where is None:
            return self.parameters
        paths = [site.path for site in self.parameters]
        if callable(where):
            chosen = [site for site in self.parameters if where(site.path, site.leaf)]
            if not chosen:
                raise ValueError(f"the function given as `where` selects nothing. {_paths.nearest('', paths)}")
            return chosen
        globs = [where] if isinstance(where, str) else where
        if not isinstance(globs, list | tuple | set | frozenset) or not all(isinstance(glob, str) for glob in globs):
            raise TypeError(f"`where` must be None, a glob, a list of globs or f(path, leaf), but it is {where!r}.")
        if not globs:
            raise ValueError("`where` is an empty list, which selects nothing. Pass None to select everything.")
        known, matched = set(paths), set()
        for glob in globs:
            is_literal = glob in known and not {"*", "?", "["} & set(glob)  # a long list of paths stays linear
            found = {glob} if is_literal else {path for path in paths if _paths.matches(path, glob)}
            if not found:
                raise ValueError(f"where={glob!r} matches no parameter. {_paths.nearest(glob, paths)}")
            matched |= found
        return [site for site in self.parameters if site.path in matched]

    def map(self, function: Callable[[Site], Any], sites: Iterable[Site]) -> Tree:
        """A new tree with `function(site)` as the leaf of each of `sites`.

        An object that stands in two places is mapped once and stays shared. Other Params are copied, so that
        assigning to one in the new tree leaves the old tree alone; a ref Param stays the object that it is.
        """
        new = {}
        for site in self.distinct(sites):
            with _paths.at(site.path):
                new[site.identity] = site.close(function(site))
        for site in self.parameters:
            if site.identity not in new and is_site(site.node):
                is_value = isinstance(site.leaf, Param) and not site.leaf._storage.in_place
                new[site.identity] = site.close(site.leaf.copy() if is_value else site.leaf)
        return self.treedef.unflatten([new.get(site.identity, site.node) for site in self.all])
