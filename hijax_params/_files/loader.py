"""Matching the tensors of a source with the pieces of a tree, and then reading them one at a time.

All names, shapes and dtypes are checked before any numbers are read, and no Ref is written until all have been read.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Shape, T
from .._param import Derived, Edits, Tie
from .._rules import formula
from .._trees import frameworks
from .._trees.sites import Site
from ..derived import Lora
from . import container, filling, offers, sources
from .layout import Layout, dotted
from .manifest import Node
from .nodes import NUMBERS
from .places import Links, Place, has_formula, is_abstract, places
from .problems import listing
from .tensors import Tensor


class Loader(Generic[T]):
    def __init__(self, layout: Layout[T], cast: bool) -> None:
        self.layout, self.cast, self.links = layout, cast, Links(layout.sites)
        self.places = {place.site: place for place in places(layout)}
        self.extra: list[str] = []
        self.problems: list[str] = []
        self.given: dict[Site, dict[Shape, Tensor]] = collections.defaultdict(dict)  # by the site that is named
        self._names: dict[tuple[Site, Shape], str] = {}
        self._pieces: dict[str, list[tuple[Place, Shape]]] = collections.defaultdict(list)
        for place in self.places.values():
            for index, path in place.pieces.items():
                self._pieces[dotted(path) or "value"].append((place, index))

    @contextlib.contextmanager
    def offered(self, source: Any) -> Iterator[None]:
        """Offer all that `source` holds. Its files stay open in the block."""
        with contextlib.ExitStack() as stack:
            if sources.is_path(source):
                stack.enter_context(sources.loading(repr(path := sources.as_text(source))))
                found = offers.of_file(stack.enter_context(sources.opened(path)))
            else:
                found = offers.of_tree(source, self._leaf_at)
            for name, item in found:
                if isinstance(item, Tensor):
                    self.offer(name, item)
                else:
                    self._compare_functions(name, item)
            yield

    def find(self, path: str) -> list[tuple[Place, Shape]]:
        found = self._pieces.get(dotted(path) or "value", [])
        return [(place, index) for place, index in found if place.pieces[index] == path] or found

    def _leaf_at(self, name: str) -> object:
        with contextlib.suppress(LookupError):  # `rename` may know only the names below this one
            path = self.layout.path(name)
            return None if path is None else self.find(path)[0][0].leaf
        return None

    def _compare_functions(self, name: str, theirs: Node) -> None:
        leaf = self._leaf_at(name)
        ours = formula.encode(leaf.fn) if isinstance(leaf, Derived) else theirs
        if "own" not in ours and json.dumps(ours, sort_keys=True) != json.dumps(theirs, sort_keys=True):
            self.problems.append(
                f"at {name!r}: the source's parts are those of {theirs}, but the tree has {ours}. "
                "Give the tree the same options, or use hp.load, which takes them from the file."
            )

    def offer(self, name: str, tensor: Tensor) -> None:
        if (path := self.layout.path(name)) is None:
            return
        if not (found := self.find(path)):
            self.extra.append(name)
            return
        place, index = found[0]
        first = self._names.setdefault((place.site, index), name)
        problem = filling.misfit(place, container.readable(name, tensor), self.cast)
        if len(found) > 1:
            problem = "several places in the tree have this path. Rename a key."
        elif index in self.given[place.site]:
            problem = f"both {first!r} and {name!r} would load here. Skip one with rename=."
        if problem:
            origin = "" if dotted(name) == dotted(path) else f" (from {name!r})"
            self.problems.append(f"at {place.pieces[index]!r}{origin}: {problem}")
        self.given[place.site][index] = tensor

    def _at_home(self, site: Site) -> Place:
        """The place that takes the numbers which are named by `site`, with the layout that they have there."""
        home = self.places[self.links.home(site)]
        return dataclasses.replace(self.places[site], site=home.site, leaf=home.leaf) if home.site is not site else home

    def missing(self) -> list[str]:
        """The pieces that nothing was offered for. One name is enough for a parameter that stands in two places."""
        has = {(self.links.home(site).identity, index) for site, pieces in self.given.items() for index in pieces}
        identities = {identity for identity, _ in has}

        def lacking(site: Site) -> list[str]:
            home, below = self.links.home(site), self.links.below(site)
            is_in_parts = home.identity not in identities and any(part.identity in identities for part in below)
            if below and (is_in_parts or any(part in self.given for part in below) or not filling.takes_value(home)):
                return [path for part in self.links.parts[site].values() for path in lacking(part)]
            if has_formula(home.leaf, Tie) or (home is not site and home not in below):  # it is asked for there
                return []
            return [path for index, path in self.places[site].pieces.items() if (home.identity, index) not in has]

        wanted = (site for site, place in self.places.items() if site.owner is None and place.is_weight)
        return [path for site in wanted for path in lacking(site)]

    def check(self, missing: list[str], extra: list[str]) -> None:
        """Raise one error for all that is wrong."""
        problems = list(self.problems)
        homes = {self.links.home(site) for site in self.given}
        for site, pieces in self.given.items():
            place = self._at_home(site)
            problem = filling.obstacle(place, pieces)
            if not homes.isdisjoint(place.site.owners):
                problem = "the source has both this part and the whole that it belongs to. Skip one with rename=."
            problems += [f"at {site.path!r}: {problem}"] if problem else []
        parts = [listing("the weights do not fit the tree", problems)] if problems else []
        parts += [listing("the source lacks", list(map(repr, missing)))] if missing else []
        parts += [listing("the tree has no place for", list(map(repr, extra)))] if extra else []
        if missing or extra:
            parts.append("Map or skip names with rename=, or load the rest with strict=False.")
        if parts:
            raise ValueError(parts[0].replace(":\n  ", ": ") if len(problems) == len(parts) == 1 else "\n".join(parts))

    def load(self, key: jax.Array | None = None, *, keep_numbers: bool = True) -> T:
        """With `keep_numbers`, a count or a setting that is a Python number stays one."""
        named: dict[int, Site] = {}  # by the identity of its home
        for site in sorted(self.given, key=lambda site: -len(self.given[site])):
            if (first := named.setdefault(self.links.home(site).identity, site)) is not site:
                self._require_equal(first, site)
        chosen = {}
        # Converting a large array takes room, of which there is most before the others are loaded.
        for site in sorted(named.values(), key=lambda site: -self.places[site].room):
            if has_formula((place := self._at_home(site)).leaf, Tie):
                self._require_tied(site, named)
            else:
                chosen[place.site] = place, self.given[site]
        factors = {
            part: site
            for site in self.layout.sites.derived
            for name, part in self.links.parts[site].items()
            if has_formula(site.leaf, Lora) and name != "base" and is_abstract(part.leaf) and part not in chosen
        }
        state = [
            site
            for site, place in self.places.items()
            if isinstance(place.leaf, jax.ShapeDtypeStruct) and not place.is_weight and site not in chosen
        ]
        key = jax.random.key(0) if key is None else key
        with Edits() as edits:
            filler = filling.Filler(self.cast, edits)

            def loaded(site: Site) -> object:
                if site in factors:
                    return filler.started(site, factors[site], key)
                if site not in chosen:
                    return filler.started_state(self.places[site], key)
                place, pieces = chosen[site]
                if keep_numbers and type(place.leaf) in NUMBERS and not site.is_parameter:
                    return filling.as_number(pieces[()].fetch(), type(place.leaf))
                return filler.filled(place, pieces)

            return frameworks.linked(self.layout.sites.map(loaded, [*chosen, *factors, *state]))

    def _require_equal(self, a: Site, b: Site) -> None:
        for index, tensor in self.given[b].items():
            theirs = self.given[a].get(index)
            if theirs is None or not np.array_equal(
                self.places[a].axes.to_piece(theirs.fetch()), self.places[b].axes.to_piece(tensor.fetch()), True
            ):
                first, second = sorted([a.path, b.path])
                raise ValueError(f"{first!r} and {second!r} are one parameter, but their weights differ. Pass one.")

    def _require_tied(self, site: Site, named: dict[int, Site]) -> None:
        """A tie through a function has no numbers to load, so the source's must be what that function gives."""
        tie = self.links.home(site)
        target = self.links.target(tie)
        source = named.get(self.links.home(target).identity)
        if source is not None and all(len(self.given[x]) == len(self.places[x].pieces) for x in (site, source)):
            ours, theirs = (jnp.asarray(filling.assembled(self.places[x], self.given[x], True)) for x in (source, site))
            coarsest = next(iter(self.given[site].values())).dtype
            eps = float(jnp.finfo(coarsest if jnp.issubdtype(coarsest, jnp.inexact) else theirs.dtype).eps)
            if jnp.allclose(tie.leaf.fn.apply(ours), theirs, 4 * eps, 4 * eps * abs(theirs).mean(), equal_nan=True):
                return
        raise ValueError(
            f"{site.path!r} is tied to {target.path!r}, but the source's does not follow from the source's "
            f"{target.path!r}. Skip it with rename=, or give it numbers of its own with hp.merge."
        )
