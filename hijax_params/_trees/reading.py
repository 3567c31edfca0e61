"""Reading the values of a whole tree, which is the only way to read a tie."""

from __future__ import annotations

import functools

import jax

from .._jax.types import T
from .._param import Derived, Param, Tie
from .._param.derived import resolved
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
        path = site.leaf.fn.target(site.path)
        if path not in self._by_path:
            raise ValueError(
                f"{site.path!r} is tied to {path!r}, which is not in this tree. Pass the tree that has both. "
                f"{_paths.nearest(path, list(self._by_path))}"
            )
        return self._by_path[path]

    def value(self, site: Site) -> jax.Array:
        if not isinstance(site.leaf, Param | Derived):
            return site.leaf
        key = id(site) if _is_tie(site) else id(site.leaf)
        if key not in self._values:
            if site in self._open:
                cycle = " -> ".join(repr(each.path) for each in (*self._open[self._open.index(site) :], site))
                raise ValueError(f"the ties form a cycle: {cycle}. One of them must keep numbers of its own.")
            self._open.append(site)
            self._values[key] = self._read(site)
            self._open.pop()
        return self._values[key]

    def _read(self, site: Site) -> jax.Array:
        if _is_tie(site):
            return site.leaf.fn.apply(self.value(self.target(site)))
        if isinstance(site.leaf, Derived):
            return site.leaf.value_from(lambda part: self.value(self._parts[site, id(part)]))
        return site.leaf.value


def _is_tie(site: Site) -> bool:
    return isinstance(site.leaf, Derived) and isinstance(site.leaf.fn, Tie)


def with_readable_ties(tree: T) -> T:
    """`tree`, whose ties are still ties to all tree functions, and can also be read directly."""
    sites = Sites(tree)
    if not (ties := list(filter(_is_tie, sites.derived))):
        return tree
    return frameworks.linked(sites.map(lambda site: resolved(site.leaf.fn, lambda: Reader(sites).value(site)), ties))
