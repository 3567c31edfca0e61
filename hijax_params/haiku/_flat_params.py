"""Haiku's params by path, and the leaves that each of them is computed from.

A *parameter* is what `hk.get_parameter` reads. It is one *leaf* (a Param or an array), or a Derived, whose leaves are
its parts and whatever it is tied to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from .._jax.types import T
from .._param import Derived, Param, rules_of
from .._trees.edits import unwrap
from .._trees.sites import Site, Sites

Bundles = Mapping[str, Mapping[str, Any]]  # Haiku's params or state: by module, and then by name
Leaf = Param | jax.Array
NextGetter = Callable[[jax.Array], jax.Array]


def by_path(bundles: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    return {f"{module}/{name}": node for module, bundle in bundles.items() for name, node in bundle.items()}


def nested(nodes: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """From `{path: node}` to Haiku's two levels."""
    result: dict[str, dict[str, T]] = {}
    for path, node in nodes.items():
        module, name = path.rsplit("/", 1)
        result.setdefault(module, {})[name] = node
    return result


def as_param(leaf: Leaf) -> Param:
    return leaf if isinstance(leaf, Param) else Param(leaf)


def with_raw(leaf: Leaf, raw: jax.Array) -> Leaf:
    return leaf.replace(raw=raw) if isinstance(leaf, Param) else raw


def with_raws(params: Bundles, raws: Mapping[str, jax.Array]) -> Bundles:
    """`params` with `raws` in the leaves that have their paths."""
    if not raws:
        return params
    sites = Sites(params)
    return sites.map(lambda site: with_raw(site.leaf, raws[site.path]), [s for s in sites.parameters if s.path in raws])


class FlatParams:
    """The params by path. Each one is walked only when needed, since most calls of `apply` write no parameter."""

    def __init__(self, params: Bundles) -> None:
        self._params = params
        self._walked: dict[str, list[Site]] = {}

    @functools.cached_property
    def nodes(self) -> dict[str, object]:
        return by_path(self._params)

    @functools.cached_property
    def leaves(self) -> dict[str, Leaf]:
        return {part: leaf for path in self.nodes for part, leaf in self.parts(path).items()}

    def parameter_of(self, path: str) -> str:
        """The parameter that `path` lies in, or "" if there is none."""
        while path and path not in self.nodes:
            path = path.rpartition("/")[0]
        return path

    def _sites(self, path: str) -> list[Site]:
        """The sites of the leaves and of the Derived at or below `path`, in one parameter."""
        parameter = self.parameter_of(path)
        if parameter not in self._walked:
            sites = Sites({parameter: self.nodes.get(parameter)})
            self._walked[parameter] = [*sites.parameters, *sites.derived]
        return [site for site in self._walked[parameter] if f"{site.path}/".startswith(f"{path}/")]

    def parts(self, path: str) -> dict[str, Leaf]:
        """The leaves that lie at or below `path` in one parameter."""
        return {site.path: site.leaf for site in self._sites(path) if not isinstance(site.leaf, Derived)}

    def targets(self, path: str) -> list[str]:
        """What the ties in a parameter point to, and the ties in those. `unwrap` refuses a missing one or a cycle."""
        found = [path]
        for each in found:
            ties = [site for site in self._sites(each) if site.is_tie]
            found += {site.tied_to for site in ties}.difference(found)
        return sorted(found[1:])

    def sources(self, path: str) -> dict[str, Leaf]:
        """The leaves that a parameter is computed from."""
        return {part: leaf for each in (path, *self.targets(path)) for part, leaf in self.parts(each).items()}

    def computed_from(self, leaves: Iterable[str]) -> list[str]:
        wanted = set(leaves)
        return [path for path in self.nodes if not wanted.isdisjoint(self.sources(path))]

    def changeable(self, paths: Iterable[str]) -> dict[str, Leaf]:
        """The leaves in these parameters, without the frozen parts of a Derived: they are most of an adapted model."""
        return {
            part: leaf
            for path in paths
            for part, leaf in self.parts(path).items()
            if part in self.nodes or not (isinstance(leaf, Param) and rules_of(leaf).frozen)
        }

    def values(self, paths: Sequence[str], raws: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The values of these parameters, with `raws` in their leaves."""
        wanted, nodes = list(paths), {}
        for path in wanted:
            if (parameter := self.parameter_of(path)) and parameter not in nodes:
                nodes[parameter] = self.nodes[parameter]
                wanted += self.targets(parameter)
        values = by_path(unwrap(with_raws(nested(nodes), raws)))
        return {path: values[path] for path in paths}
