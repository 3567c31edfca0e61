"""Haiku's params by path, and the leaves that each of them is computed from.

An *entry* is what `hk.get_parameter` reads. It is one *leaf* (a Param or an array), or a Derived, whose leaves are its
parts and whatever it is tied to.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import jax

from .._jax.types import T
from .._param import Param, rules_of
from .._trees.edits import unwrap
from .._trees.sites import Sites
from ._run import Bundles, Leaf


def by_path(bundles: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    return {f"{module}/{name}": node for module, bundle in bundles.items() for name, node in bundle.items()}


def nested(nodes: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """From `{path: node}` to Haiku's two levels."""
    result: dict[str, dict[str, T]] = {}
    for path, node in nodes.items():
        module, name = path.rsplit("/", 1)
        result.setdefault(module, {})[name] = node
    return result


def with_raw(leaf: Leaf, raw: jax.Array) -> Leaf:
    return leaf.replace(raw=raw) if isinstance(leaf, Param) else raw


def with_raws(params: Bundles, raws: Mapping[str, jax.Array]) -> Bundles:
    """`params` with `raws` in the leaves that have their paths."""
    if not raws:
        return params
    sites = Sites(params)
    return sites.map(lambda site: with_raw(site.leaf, raws[site.path]), [s for s in sites.parameters if s.path in raws])


class Entries:
    """Nothing is walked until it is asked for, since most calls of `apply` write no parameter."""

    def __init__(self, params: Bundles) -> None:
        self._params = params

    @functools.cached_property
    def nodes(self) -> dict[str, object]:
        return by_path(self._params)

    @functools.cached_property
    def _own(self) -> dict[str, dict[str, Leaf]]:
        return {path: {s.path: s.leaf for s in Sites({path: x}).parameters} for path, x in self.nodes.items()}

    @functools.cached_property
    def leaves(self) -> dict[str, Leaf]:
        return {path: leaf for own in self._own.values() for path, leaf in own.items()}

    def parts(self, path: str) -> dict[str, Leaf]:
        """The leaves that lie in an entry."""
        return self._own.get(path, {})

    def _linked(self, path: str) -> list[str]:
        """An entry, and those that it is tied to."""
        return [path]

    def sources(self, path: str) -> list[str]:
        """The leaves that an entry is computed from."""
        return [source for entry in self._linked(path) for source in self.parts(entry)]

    def computed_from(self, leaves: Iterable[str]) -> list[str]:
        wanted = set(leaves)
        return [path for path in self.nodes if not wanted.isdisjoint(self.sources(path))]

    def changeable(self, paths: Iterable[str]) -> dict[str, Leaf]:
        """The leaves in these entries, without the frozen parts of a Derived: they are most of an adapted model."""
        return {
            part: leaf
            for path in paths
            for part, leaf in self.parts(path).items()
            if part == path or not (isinstance(leaf, Param) and rules_of(leaf).frozen)
        }

    def values(self, paths: Iterable[str], raws: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The values of these entries, with `raws` in their leaves."""
        params = nested({entry: self.nodes[entry] for path in paths for entry in self._linked(path)})
        return by_path(unwrap(with_raws(params, raws)))
