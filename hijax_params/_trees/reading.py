"""Reading the values of a whole tree, which is the only way to read a tie."""

from __future__ import annotations

import dataclasses
import functools

import jax

from .._jax.types import T
from .._param import Derived, Param, resolved
from . import frameworks
from . import paths as _paths
from .sites import Site, Sites


class Reader:
    """Reads each parameter once, so that its hook sees the sum over its ties too."""

    def __init__(self, sites: Sites[T]) -> None:
        self._sites = sites
        self._values: dict[int, jax.Array] = {}
        self._open: list[Site] = []

    @functools.cached_property
    def _by_path(self) -> dict[str, Site]:
        return {site.path: site for site in (*self._sites.parameters, *self._sites.derived)}

    @functools.cached_property
    def _parts(self) -> dict[tuple[Site | None, int], Site]:
        return {(site.owner, id(site.leaf)): site for site in (*self._sites.all, *self._sites.derived)}

    def target(self, site: Site) -> Site:
        """The site that the tie at `site` points to."""
        path = site.tied_to
        if path not in self._by_path:
            raise ValueError(
                f"{site.path!r} is tied to {path!r}, which is not in this tree. Pass the tree that has both. "
                f"{_paths.nearest(path, list(self._by_path))}"
            )
        return self._by_path[path]

    def part(self, site: Site, name: str) -> Site:
        """The site of a part of the Derived at `site`."""
        return self._parts[site, id(site.leaf.parts[name])]

    def sources(self, site: Site) -> list[Site]:
        """The parameters that the value at `site` is computed from."""
        if not isinstance(site.leaf, Derived):
            return [site]
        inner = [self.target(site)] if site.is_tie else [self.part(site, name) for name in site.leaf.parts]
        return [source for each in inner for source in self.sources(each)]

    def value(self, site: Site) -> jax.Array:
        if not isinstance(site.leaf, Param | Derived):
            return site.leaf
        key = id(site) if site.is_tie else id(site.leaf)
        if key not in self._values:
            if site in self._open:
                cycle = " -> ".join(repr(each.path) for each in (*self._open[self._open.index(site) :], site))
                raise ValueError(f"the ties form a cycle: {cycle}. One of them must keep numbers of its own.")
            self._open.append(site)
            self._values[key] = self._read(site)
            self._open.pop()
        return self._values[key]

    def _read(self, site: Site) -> jax.Array:
        if site.is_tie:
            return site.leaf.fn.apply(self.value(self.target(site)))
        if isinstance(site.leaf, Derived):
            return site.leaf.value_from(lambda part: self.value(self._parts[site, id(part)]))
        return site.leaf.value


def with_readable_ties(tree: T) -> T:
    """`tree`, whose ties are still ties to all tree functions, and can also be read directly."""
    sites = Sites(tree)
    if not (ties := [site for site in sites.derived if site.is_tie]):
        return tree

    def value(position: int) -> jax.Array:
        now = Sites(result)  # its Params may have been assigned to since
        return Reader(now).value(now.derived[position])

    result = sites.map(lambda site: resolved(site.leaf.fn, functools.partial(value, sites.derived.index(site))), ties)
    return frameworks.linked(result)


def with_tie_types(tree: T) -> T:
    """`tree`, in which each tie says the dtype that its target gives now."""
    sites = Sites(tree)
    if not (ties := [site for site in sites.derived if site.is_tie]):
        return tree
    shapes = Sites(sites.map(lambda site: jax.ShapeDtypeStruct(site.param.shape, site.param.dtype), sites.parameters))

    def retyped(site: Site) -> Derived:
        dtype = Reader(shapes).value(shapes.derived[sites.derived.index(site)]).dtype
        return Derived(dataclasses.replace(site.leaf.fn, dtype=dtype.name))

    return frameworks.linked(sites.map(retyped, ties))
