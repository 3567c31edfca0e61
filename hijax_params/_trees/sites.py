"""A tree seen as a list of sites: the one walk that all the tree functions share. `nodes.py` defines a site."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic

import jax

from .._jax.types import T
from .._param import Derived, Param, check_pruned
from . import frameworks, selection, walk
from . import paths as _paths
from .frameworks import is_site
from .nodes import Site, is_differentiable, is_param, open_node

__all__ = ["Site", "Sites", "Where", "by_path", "is_differentiable", "is_param", "open_node"]

Where = selection.Where
_Build = Callable[[Iterator[object], dict[int, object]], Any]  # from the sites' nodes, and what is built, by identity


def _refuse_stray_rules(node: object) -> None:
    """A concrete `jax.Array` takes any attribute, so `array.frozen = True` succeeds and does nothing."""
    for name in ("frozen", "mask"):
        if isinstance(node, jax.Array) and name in getattr(node, "__dict__", ()):
            raise TypeError(
                f"`.{name}` was assigned on a bare array, where it has no effect. Remove the assignment (or "
                f"`del array.{name}`), and use hp.freeze(tree, where) or hp.wrap(tree, where, mask=...)."
            )


class Sites(Generic[T]):
    """The sites of a tree, in tree order.

    Attributes:
        all: those of all leaves, Params and boxes, with the parts of each Derived among them.
        parameters: those of `all` that hold a parameter.
        derived: those of each Derived, before any Derived that is a part of it.
        top: as `all`, with each outermost Derived in the place of its parts.
        weights: those of `top` that hold a parameter or a Derived.
    """

    def __init__(self, tree: T, *, with_none: bool = False) -> None:
        """`with_none` makes a site of each None, which JAX takes for an empty container."""
        frameworks.load_backends()
        self.tree, self.all = tree, list[Site]()
        self.derived: list[Site] = []
        self.top: list[Site] = []
        self._is_site = (lambda node: node is None or is_site(node)) if with_none else is_site
        self._build = self._visit(tree, (), False, None)
        self.parameters = [site for site in self.all if site.is_parameter]
        self.weights = [site for site in self.top if site.is_parameter or isinstance(site.leaf, Derived)]

    def _visit(self, node: object, keys: walk.Keys, has_settings: bool, owner: Site | None) -> _Build:
        path = _paths.join(keys)
        with _paths.at(path):
            leaf = open_node(node)
            level = None if self._is_site(node) else walk.branch(leaf)
            if level is None:
                _refuse_stray_rules(node)
            if isinstance(leaf, Param):
                check_pruned(leaf)
        site = Site(path, node, leaf, has_settings and type(node) in (float, complex), owner)
        is_derived = isinstance(leaf, Derived)
        if owner is None and (is_derived or level is None):
            self.top.append(site)
        if level is None:
            self.all.append(site)
            return lambda nodes, built: next(nodes)
        if is_derived:
            self.derived.append(owner := site)
        has_settings, is_named = has_settings or frameworks.has_settings(node), not frameworks.is_wrapper(node)
        parts = [self._visit(x, (*keys, key) if is_named else keys, has_settings, owner) for key, x in level.children]

        def build(nodes: Iterator[object], built: dict[int, object]) -> object:
            new = level.rebuild([part(nodes, built) for part in parts])
            if is_derived and id(node) not in built:
                with _paths.at(path):
                    new.check()
                built[id(node)] = site.close(new)
            return built.setdefault(id(node), new) if is_derived or frameworks.is_module(node) else new

        return build

    @functools.cached_property
    def treedef(self) -> jax.tree_util.PyTreeDef:
        return jax.tree.structure(self.tree, is_leaf=self._is_site)

    def unflatten(self, nodes: Iterable[object]) -> T:
        """A tree with `nodes` at the sites, in which a module that stood in two places is still one object."""
        return self._build(iter(nodes), {})

    def distinct(self, sites: Iterable[Site] | None = None) -> list[Site]:
        """Each parameter once, at the first of its sites."""
        first: dict[int, Site] = {}
        for site in self.parameters if sites is None else sites:
            first.setdefault(site.identity, site)
        return list(first.values())

    def unambiguous(self, sites: Iterable[Site] | None = None) -> list[Site]:
        """As `distinct`, for code that lets one site speak for the rules of all that share its numbers."""
        first: dict[int, Site] = {}
        for site in self.parameters if sites is None else sites:
            if (other := first.setdefault(site.identity, site)).view != site.view:
                raise ValueError(
                    f"the Params at {other.path!r} and {site.path!r} share one value, but each has its own flag and "
                    "mask. Put the same Param in both places, or use p.copy() if they are meant to be two."
                )
        return list(first.values())

    def select(self, where: Where) -> list[Site]:
        """The parameters that `where` selects, by their own path or that of a Derived that they are part of."""
        return selection.parameters(self, where)

    def map(self, function: Callable[[Site], object], sites: Iterable[Site], *, as_view: bool = False) -> T:
        """A new tree with `function(site)` as the leaf of each of `sites`, which may be those of whole Derived.

        An object that stands in two places is mapped once and stays shared. Other Params and boxes are copied,
        so that assigning to one in the new tree leaves the old tree alone.
        """
        new = {}
        for site in sites:
            if site.view not in new:
                with _paths.at(site.path):
                    new[site.view] = site.close(function(site))
        whole = {site.identity: new[site.view] for site in self.derived if site.view in new}
        for site in self.all:
            if site.view not in new:
                new[site.view] = site.copy(as_view=as_view)
        return self._build((new[site.view] for site in self.all), whole)


def by_path(arrays: object, sites: Sites, name: str, *, parameters_only: bool = True) -> dict[str, Any]:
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
