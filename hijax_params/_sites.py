"""A tree seen as a list of sites: the one walk that all the tree functions share.

A *site* is a place in a tree, with its path. It holds a *parameter* (a Param, or a bare floating-point array or
number) or something else, which is left alone. Paths and tree functions see through the boxes of `_frameworks`.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _hitype, _paths, _sharing
from ._frameworks import box_for, inside_equinox, is_site, is_wrapper, load_backends
from ._param import Param

Tree = Any
Where = None | str | Sequence[str] | Callable[[str, Any], bool]


def _with_keys(tree: Tree, above: tuple[Any, ...] = (), skip: int = 0) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The nodes at the sites, in tree order, each with the keys of its path. The first `skip` keys are a wrapper's."""

    def is_inner_wrapper(node: Any) -> bool:
        return is_wrapper(node) and not (skip and node is tree)

    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: is_site(node) or is_inner_wrapper(node)):
        if is_inner_wrapper(node):
            yield from _with_keys(node, (*above, *keys[skip:]), skip=1)
        else:
            yield (*above, *keys[skip:]), node


def is_param(x: object) -> bool:
    """Whether `x` is a Param. Pass it as `is_leaf=` to map over whole Params and not their bare leaves.

    It is also true of a `hijax_params.nnx.Param`.

    >>> params = {"a": hp.Param(0.0, frozen=True), "b": hp.Param(0.0)}
    >>> grads = jax.tree.map(jax.grad(jnp.sin), params, is_leaf=hp.is_param)
    >>> print(grads["a"].raw, grads["b"].raw)
    0.0 1.0
    """
    box = box_for(x)
    return isinstance(x, Param) or (box is not None and box.is_param(x))


def is_differentiable(leaf: Any) -> bool:
    """Python floats count, because `jax.grad` differentiates them and jit turns them into arrays."""
    if isinstance(leaf, Param | float | complex) or _hitype.type_of(leaf) is not None:
        return True
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _refuse_stray_rules(node: Any) -> None:
    """A concrete `jax.Array` takes any attribute, so `array.frozen = True` succeeds and does nothing."""
    for name in ("frozen", "mask"):
        if isinstance(node, jax.Array) and name in getattr(node, "__dict__", ()):
            raise TypeError(
                f"`.{name}` was assigned on a bare array, where it has no effect. Remove the assignment (or "
                f"`del array.{name}`), and use hp.freeze(tree, where) or hp.wrap(tree, where, mask=...)."
            )


def open_node(node: Any) -> Any:
    box = box_for(node)
    return node if box is None else box.open(node)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    path: str
    node: Any  # what the tree holds here
    leaf: Any  # the same, out of its box
    is_setting: bool = False  # a Python number that is not a parameter

    @classmethod
    def of(cls, path: str, node: Any, in_equinox: bool) -> Site:
        with _paths.at(path):
            _sharing.refuse_opaque(node)
            _refuse_stray_rules(node)
            return cls(path, node, open_node(node), in_equinox and type(node) in (float, complex))

    @property
    def is_parameter(self) -> bool:
        return is_differentiable(self.leaf) and not self.is_setting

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
        box = box_for(self.node)
        return leaf if box is None else box.close(self.node, leaf)

    def copy(self) -> Any:
        """The node, to go into a new tree unchanged. A ref Param stays the object that it is."""
        if not self.is_parameter:
            box = box_for(self.node)
            return self.node if box is None else box.copy(self.node)
        is_value = isinstance(self.leaf, Param) and not self.leaf._storage.in_place
        return self.close(self.leaf.copy() if is_value else self.leaf)


class Sites:
    def __init__(self, tree: Tree) -> None:
        load_backends()
        self.treedef = jax.tree.structure(tree, is_leaf=is_site)
        found = zip(_with_keys(tree), inside_equinox(tree), strict=True)
        self.all = [Site.of(_paths.path_of(keys), node, flag) for (keys, node), flag in found]
        self.parameters = [site for site in self.all if site.is_parameter]
        self._sharing = _sharing.of(tree, is_site)

    def unflatten(self, nodes: Iterable[Any]) -> Tree:
        """A tree with `nodes` at the sites, in which a module that stood in two places is still one object."""
        return _sharing.restored(self.treedef.unflatten(nodes), self._sharing, is_site)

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

        An object that stands in two places is mapped once and stays shared. Other Params and boxes are copied,
        so that assigning to one in the new tree leaves the old tree alone.
        """
        new = {}
        for site in self.distinct(sites):
            with _paths.at(site.path):
                new[site.identity] = site.close(function(site))
        for site in self.all:
            if site.identity not in new:
                new[site.identity] = site.copy()
        return self.unflatten([new[site.identity] for site in self.all])


def by_path(arrays: Tree, sites: Sites, name: str, *, parameters_only: bool = True) -> dict[str, Any]:
    """`arrays` as `{path: array}`. They may also come as a tree that is nested like that of `sites`."""
    paths = {site.path: site.is_parameter or not parameters_only for site in sites.all}
    if len(paths) < len(sites.all):
        twice = collections.Counter(site.path for site in sites.all).most_common(1)[0][0]
        raise ValueError(f"two places in the tree have the path {twice!r}, so the {name} are ambiguous. Rename a key.")
    found = {}
    if "" in paths and not isinstance(arrays, Mapping):  # the tree is one parameter
        arrays = {"": arrays}
    if isinstance(arrays, Mapping):  # nested lists at a parameter's path are one array
        found = {str(key): x for key, x in arrays.items() if isinstance(x, list | tuple) and paths.get(str(key))}
        arrays = {key: x for key, x in arrays.items() if str(key) not in found}
    for site in Sites(arrays).all:
        if site.path not in paths:
            near = _paths.nearest(site.path, [path for path, wanted in paths.items() if wanted])
            raise ValueError(f"the {name} have the path {site.path!r}, which is not in the tree. {near}")
        if paths[site.path]:  # integers and the like are left alone
            found[site.path] = site.leaf
    return found
