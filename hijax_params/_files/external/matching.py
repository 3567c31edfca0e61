"""The loader: it matches named tensors with the pieces of a tree, and then reads them one at a time.

All names, shapes and dtypes are checked before any numbers are read, and no Ref is written until all have been read.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.types import Shape, T
from ..._param import Derived, Edits, Tie
from ..._trees import frameworks
from ..._trees.sites import Site
from ...derived import Lora
from .. import safetensors
from ..errors import listing
from ..pytrees import NUMBERS
from ..tensors import Tensor
from . import adapter_base, conversion
from .layout import Layout, dotted
from .model import Links, Weight, has_formula, has_trained_adapter, is_abstract, weights_of

Keep = Callable[[Weight, conversion.Pieces], Derived | None]  # gives a leaf that takes the place of the tree's, or None


class Loader(Generic[T]):
    def __init__(self, layout: Layout[T], cast: bool, keep: Keep | None = None) -> None:
        self.layout, self.cast, self.keep, self.links = layout, cast, keep, Links(layout.sites)
        self.weights = {weight.site: weight for weight in weights_of(layout)}
        self.extra: list[str] = []
        self.problems: list[str] = []
        self.given: dict[Site, dict[Shape, Tensor]] = collections.defaultdict(dict)  # by the site that is named
        self._names: dict[tuple[Site, Shape], str] = {}
        self._pieces: dict[str, list[tuple[Weight, Shape]]] = collections.defaultdict(list)
        for weight in self.weights.values():
            for index, path in weight.pieces.items():
                self._pieces[dotted(path) or "value"].append((weight, index))

    def find(self, path: str) -> list[tuple[Weight, Shape]]:
        found = self._pieces.get(dotted(path) or "value", [])
        return [(weight, index) for weight, index in found if weight.pieces[index] == path] or found

    def offer(self, name: str, tensor: Tensor) -> None:
        """Note where `tensor` goes. What is wrong with it is kept for `check`."""
        if (path := self.layout.path(name)) is None:
            return
        if not (found := self.find(path)):
            self.extra.append(name)
            return
        weight, index = found[0]
        first = self._names.setdefault((weight.site, index), name)
        problem = conversion.misfit(weight, safetensors.readable(name, tensor), self.cast)
        if len(found) > 1:
            problem = "several places in the tree have this path. Rename a key."
        elif index in self.given[weight.site]:
            problem = f"both {first!r} and {name!r} would load here. Skip one with rename=."
        if problem:
            origin = "" if dotted(name) == dotted(path) else f" (from {name!r})"
            self.problems.append(f"at {weight.pieces[index]!r}{origin}: {problem}")
        self.given[weight.site][index] = tensor

    def _at_home(self, site: Site) -> Weight:
        """The weight that takes the numbers which are named by `site`, with the layout that they have there."""
        home = self.weights[self.links.home(site)]
        return home if home.site is site else dataclasses.replace(self.weights[site], site=home.site, leaf=home.leaf)

    def missing(self, *, with_state: bool = False) -> list[str]:
        """The pieces that nothing was offered for. One name is enough for a parameter that stands in two places.

        With `with_state`, random keys and counters that are arrays are wanted too.
        """
        has = {(self.links.home(site).identity, index) for site, pieces in self.given.items() for index in pieces}
        identities = {identity for identity, _ in has}

        def lacking(site: Site) -> list[str]:
            home, below = self.links.home(site), self.links.below(site)
            is_in_parts = home.identity not in identities and any(part.identity in identities for part in below)
            if below and (is_in_parts or any(part in self.given for part in below) or not conversion.takes_value(home)):
                return [path for part in self.links.parts[site].values() for path in lacking(part)]
            if has_formula(home.leaf, Tie) or (home is not site and home not in below):  # a tie: its target is listed
                return []
            return [path for index, path in self.weights[site].pieces.items() if (home.identity, index) not in has]

        wanted = (x for x in self.weights.values() if x.is_weight or (with_state and type(x.leaf) not in NUMBERS))
        return [path for weight in wanted if weight.site.owner is None for path in lacking(weight.site)]

    def check(self, missing: list[str], extra: list[str]) -> None:
        """Raise one error for all that is wrong."""
        problems = list(self.problems)
        homes = {self.links.home(site) for site in self.given}
        for site, pieces in self.given.items():
            weight = self._at_home(site)
            problem = conversion.obstacle(weight, pieces)
            if not homes.isdisjoint(weight.site.owners):
                problem = "the source has both this part and the whole that it belongs to. Skip one with rename=."
            problems += [f"at {site.path!r}: {problem}"] if problem else []
        for site, named in self.links.parts.items():
            mask = named.get("mask") if has_formula(site.leaf, Lora) and self.links.home(site) in homes else None
            if mask is not None and mask not in homes and is_abstract(mask.leaf):
                problems.append(f"at {site.path!r}: its adapter's mask is only a shape. Adapt it after loading.")
        parts = [listing("the weights do not fit the tree", problems)] if problems else []
        parts += [listing("the source lacks", list(map(repr, missing)))] if missing else []
        parts += [listing("the tree has no place for", list(map(repr, extra)))] if extra else []
        if missing or extra:
            parts.append("hp.load_weights maps or skips names with rename=, and loads the rest with strict=False.")
        if parts:
            raise ValueError(parts[0].replace(":\n  ", ": ") if len(problems) == len(parts) == 1 else "\n".join(parts))

    def load(self, key: jax.Array | None = None, *, keep_numbers: bool = True, keep_numpy: bool = False) -> T:
        """The tree with all that was offered.

        With `keep_numbers`, a count or a setting that is a Python number stays one. With `keep_numpy`, so does a NumPy
        array. `key` is for random keys and factors of adapters that are only shapes.
        """
        for site in self.given:
            self._refuse_merged(site)
        named: dict[int, Site] = {}  # by the identity of its home
        for site in sorted(self.given, key=lambda site: -len(self.given[site])):
            if (first := named.setdefault(self.links.home(site).identity, site)) is not site:
                self._require_equal(first, site)
        chosen = {}
        # Converting a large array takes room, of which there is most before the others are loaded.
        for site in sorted(named.values(), key=lambda site: -self.weights[site].room):
            if has_formula((weight := self._at_home(site)).leaf, Tie):
                self._require_tied(site, named)
            else:
                chosen[weight.site] = weight, self.given[site]
        factors = {site for site in adapter_base.abstract_factors(self.links) if site not in chosen}
        state = [
            site
            for site, weight in self.weights.items()
            if isinstance(weight.leaf, jax.ShapeDtypeStruct) and not weight.is_weight and site not in chosen
        ]
        key = jax.random.key(0) if key is None else key
        untrained = adapter_base.untrained_lengths(self.layout.sites, self.links, chosen)
        with Edits() as edits:
            assembler = conversion.Assembler(self.cast, edits)

            def loaded(site: Site) -> object:
                if site in factors:
                    return assembler.put(site.leaf, adapter_base.initial_factor(site, key))
                if site not in chosen:
                    return assembler.started_state(self.weights[site], key)
                weight, pieces = chosen[site]
                if self.keep and (kept := self.keep(weight, pieces)) is not None:
                    return kept
                if keep_numbers and type(weight.leaf) in NUMBERS and not site.is_parameter:
                    return conversion.as_number(pieces[()].fetch(), type(weight.leaf))
                if keep_numpy and isinstance(weight.leaf, np.ndarray | np.generic):
                    array = np.require(conversion.assembled(weight, pieces, self.cast), requirements="W")
                    return array if isinstance(weight.leaf, np.ndarray) else array[()]
                return assembler.filled(weight, pieces)

            tree = self.layout.sites.map(loaded, [*chosen, *factors, *state])
        return frameworks.linked(adapter_base.with_starting_lengths(tree, untrained) if untrained else tree)

    def _refuse_merged(self, site: Site) -> None:
        if not has_trained_adapter(self.links.untied(site).leaf):
            return
        if adapter_base.are_merged(self.given[site], self.weights[site], self._at_home(site), self.layout.sites):
            raise ValueError(
                f"{site.path!r} has a trained adapter, and the source's weight has an adapter's change merged in, "
                "which would then count twice. Load it into hp.without_adapters(tree). If it is meant as a new "
                "base, load the adapter after it."
            )

    def _require_equal(self, a: Site, b: Site) -> None:
        for index, tensor in self.given[b].items():
            theirs = self.given[a].get(index)
            if theirs is None or not np.array_equal(
                self.weights[a].axes.to_piece(theirs.fetch()), self.weights[b].axes.to_piece(tensor.fetch()), True
            ):
                first, second = sorted([a.path, b.path])
                raise ValueError(f"{first!r} and {second!r} are one parameter, but their weights differ. Pass one.")

    def _require_tied(self, site: Site, named: dict[int, Site]) -> None:
        """A tie through a function has no numbers to load, so the source's must be what that function gives."""
        tie = self.links.home(site)
        target = self.links.target(tie)
        source = named.get(self.links.home(target).identity)
        if source is not None and all(len(self.given[x]) == len(self.weights[x].pieces) for x in (site, source)):
            whole = (conversion.assembled(self.weights[x], self.given[x], cast=True) for x in (source, site))
            ours, theirs = map(jnp.asarray, whole)
            coarsest = next(iter(self.given[site].values())).dtype
            eps = float(jnp.finfo(coarsest if jnp.issubdtype(coarsest, jnp.inexact) else theirs.dtype).eps)
            if jnp.allclose(tie.leaf.fn.apply(ours), theirs, 4 * eps, 4 * eps * abs(theirs).mean(), equal_nan=True):
                return
        raise ValueError(
            f"{site.path!r} is tied to {target.path!r}, but the source's does not follow from the source's "
            f"{target.path!r}. Skip it with rename=, or give it numbers of its own with hp.merge."
        )
