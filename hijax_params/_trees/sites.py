"""A tree seen as a list of sites: the one walk that all the tree functions share.

A *site* is a place in a tree, with its path. It holds a *parameter* (a Param, or a bare floating-point array or
number) or something else, which is left alone. Paths and tree functions see through the boxes of `frameworks`.
The parts of a Derived are sites like any other. The Derived itself has a site beside them, which *owns* them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import T
from .._param import Derived, Param, Tie, check_pruned, refs_of, view_of
from .._storage import hitype
from . import frameworks, selection, walk
from . import paths as _paths
from .frameworks import box_for, is_site

Where = selection.Where
_Build = Callable[[Iterator[object], dict[int, object]], Any]  # from the sites' nodes, and what is built, by identity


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


def is_differentiable(leaf: object) -> bool:
    """Python floats count, because `jax.grad` differentiates them and jit turns them into arrays."""
    if isinstance(leaf, Param | float | complex) or hitype.type_of(leaf) is not None:
        return True
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)) and jnp.issubdtype(
        leaf.dtype, jnp.inexact
    )


def _refuse_stray_rules(node: object) -> None:
    """A concrete `jax.Array` takes any attribute, so `array.frozen = True` succeeds and does nothing."""
    for name in ("frozen", "mask"):
        if isinstance(node, jax.Array) and name in getattr(node, "__dict__", ()):
            raise TypeError(
                f"`.{name}` was assigned on a bare array, where it has no effect. Remove the assignment (or "
                f"`del array.{name}`), and use hp.freeze(tree, where) or hp.wrap(tree, where, mask=...)."
            )


def open_node(node: object) -> Any:
    box = box_for(node)
    return node if box is None else box.open(node)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    path: str
    node: object  # what the tree holds here
    leaf: Any  # the same, out of its box
    is_setting: bool = False  # a Python number that is not a parameter
    owner: Site | None = None  # the site of the Derived that this is a part of

    @property
    def owners(self) -> list[Site]:
        """From the innermost out."""
        return [] if self.owner is None else [self.owner, *self.owner.owners]

    @property
    def is_tie(self) -> bool:
        return isinstance(self.leaf, Derived) and isinstance(self.leaf.fn, Tie)

    @property
    def tied_to(self) -> str:
        """The path that the tie here points to."""
        return self.leaf.fn.target(site.path for site in (self, *self.owners))

    @property
    def must_stay_frozen(self) -> bool:
        """True of the parts of a quantized weight, whose numbers mean nothing alone."""
        return self.owner is not None and hasattr(self.owner.leaf.fn, "frozen_because")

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
        if isinstance(self.leaf, Param) and (refs := refs_of(self.leaf)):
            return id(refs[0])
        return id(self.node) if box_for(self.node) or isinstance(self.node, Param | Derived) else id(self)

    @property
    def view(self) -> Hashable:
        """As `identity`, but it tells apart the ref Params that share their numbers and have rules of their own."""
        return view_of(self.leaf) or self.identity

    def close(self, leaf: object) -> object:
        box = box_for(self.node)
        return leaf if box is None else box.close(self.node, leaf)

    def as_candidate(self) -> Site | None:
        """This site as a parameter, if it is one or a framework's filter can make it one."""
        if self.is_parameter:
            return self
        box = box_for(self.node)
        leaf = None if box is None else box.candidate(self.node)
        return None if leaf is None else dataclasses.replace(self, leaf=leaf)

    def copy(self, *, as_view: bool = False) -> object:
        """The node, to go into a new tree unchanged. A ref Param stays the object that it is."""
        if not self.is_parameter:
            box = box_for(self.node)
            return self.node if box is None else (box.view if as_view else box.copy)(self.node)
        return self.close(self.copy_of_leaf())

    def copy_of_leaf(self) -> object:
        return self.leaf.copy() if isinstance(self.leaf, Param) and not refs_of(self.leaf) else self.leaf


class Sites(Generic[T]):
    def __init__(self, tree: T, *, with_none: bool = False) -> None:
        """`with_none` makes a site of each None, which JAX takes for an empty container."""
        frameworks.load_backends()
        self.tree, self.all = tree, list[Site]()
        self.derived: list[Site] = []  # each before its parts
        self.top: list[Site] = []  # in tree order, with each Derived in the place of its parts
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
