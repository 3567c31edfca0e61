"""Putting a PEFT adapter's tensors into a tree."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Generic

import jax
import numpy as np

from ...._jax.types import Shape, T
from ...._param import Derived, Edits, Tie, with_parts
from ...._trees import frameworks
from ...._trees import paths as _paths
from ...._trees.sites import Site, Sites
from ....derived import Lora, lora
from ... import safetensors
from ...assembly import Assembler
from ...errors import listing
from ...layout import Layout
from ...loader import Loader
from ...tensors import Tensor, to_host
from ...weights import has_formula, is_abstract
from . import peft
from .factors import Factoring


@dataclasses.dataclass(frozen=True)
class _Pair:
    module: str
    down: Tensor
    up: Tensor
    is_embedding: bool

    @property
    def sizes(self) -> tuple[int, int]:
        return math.prod(self.down.shape[1:]), self.up.shape[0]


class Adapting(Generic[T]):
    def __init__(
        self, tree: T, arrange: Callable[[T], Layout[T]], config: peft.Config, inputs: Mapping[str, list[bool]]
    ) -> None:
        self.arrange, self.config, self.inputs = arrange, config, inputs
        self.loader = Loader(arrange(tree), cast=True)
        self.pairs: dict[Site, dict[Shape, _Pair]] = collections.defaultdict(dict)
        self.problems: list[str] = []

    def load(self, tensors: Mapping[str, Tensor]) -> T:
        factors: dict[tuple[str, bool], dict[str, Tensor]] = collections.defaultdict(dict)
        whole = {}
        for name, tensor in tensors.items():
            if match := peft.FACTOR.fullmatch(name := name.removeprefix(peft.PREFIX)):
                factors[match["module"], bool(match["table"])][match["side"]] = safetensors.readable(name, tensor)
            else:
                whole[name] = tensor
        if not factors:
            raise ValueError("it has no tensors named lora_A and lora_B. For a model's weights, use hp.load_weights.")
        for (module, is_embedding), sides in factors.items():
            self._match(module, sides, is_embedding)
        factorings = self._factorings()
        self._check_the_rest()
        if self.problems:
            raise ValueError(listing("the adapter does not fit the tree", self.problems))
        with Edits() as edits:
            filler, sites = Assembler(True, edits), self.loader.layout.sites
            ties = [site for site in sites.derived if site.owner is None and self._tied_to_adapted(site)]
            tree = sites.map(lambda site: self._new(site, factorings.get(site), filler), [*self.pairs, *ties])
            return self._with_whole(tree, whole) if whole else frameworks.linked(tree)

    def _match(self, module: str, sides: dict[str, Tensor], is_embedding: bool) -> None:
        name, rank = f"{module}.weight", self.config.rank(module)
        if (path := self.loader.layout.path(name)) is None:
            return
        stem = path[: -len(".weight")] if path.endswith((".weight", "/weight")) else path
        paths = (path, *(f"{stem}/{key}" for key in peft.INPUTS_FIRST), stem)
        found = next(filter(None, map(self.loader.find, paths)), [])
        if len(sides) < 2 or min(len(x.shape) for x in sides.values()) < 2:
            problem = "it needs two matrices, lora_A and lora_B. The file is damaged."
        elif not sides["A"].shape[0] == math.prod(sides["B"].shape[1:]) == rank:
            problem = f"the config gives it rank {rank}, but its factors are {sides['A'].shape} and {sides['B'].shape}."
        elif len(found) != 1:
            problem = (
                f"{'several weights have' if found else 'no weight has'} the path {path!r}. Pass rename= or stacked=."
            )
        else:
            (place, index), pair = found[0], _Pair(module, sides["A"], sides["B"], is_embedding)
            first = self.pairs[place.site].setdefault(index, pair)
            problem = "" if first is pair else f"{first.module!r} would load into {path!r} too. Skip one with rename=."
        self.problems += [f"{module!r}: {problem}"] if problem else []

    def _factorings(self) -> dict[Site, Factoring]:
        """Which axes of each weight are its inputs. Our files say. In others the shapes tell, unless it is square."""
        fitting = {}
        for site, pairs in self.pairs.items():
            place, pair = self.loader.weights[site], next(iter(pairs.values()))
            with _paths.at(site.path):
                is_adapted = has_formula(site.leaf, Lora) and site.leaf.parts["a"].ndim - 2 == place.depth
                if len(saved := self.inputs.get(site.path, ())) == len(place.axes.groups):
                    options, is_adapted = [Factoring.of(place.axes, saved)], False
                elif is_adapted:
                    options = [Factoring(place.axes, site.leaf.fn.in_axes)]
                else:
                    options = Factoring.all_for(place.axes)
            fitting[site] = [
                x for x in options if all(x.sizes(p.is_embedding or None) == p.sizes for p in pairs.values())
            ]
            if not fitting[site]:
                told = f" with in_axes={site.leaf.fn.in_axes}" if is_adapted else ""
                self.problems.append(
                    f"{pair.module!r}: its factors are for {pair.sizes[0]} inputs and {pair.sizes[1]} outputs, which "
                    f"{site.path!r} of shape {place.axes.shape}{told} does not have."
                )
        layers = {site for site, pairs in self.pairs.items() if not next(iter(pairs.values())).is_embedding}
        seen = {x[0].inputs_first for site, x in fitting.items() if len(x) == 1 and site in layers}
        usual = bool(self.config.entries.get("fan_in_fan_out")) or seen == {True}

        def likeliest(site: Site) -> Factoring:
            is_flax = self.loader.weights[site].axes.is_identity and peft.has_inputs_first(site.path)
            return max(fitting[site], key=lambda x: x.inputs_first == (site not in layers or is_flax or usual))

        return {site: likeliest(site) for site in fitting if fitting[site]}

    def _check_the_rest(self) -> None:
        sites = self.loader.layout.sites
        places = collections.Counter(site.identity for site in sites.weights)
        for site in self.pairs:
            if places[site.identity] > 1:
                self.problems.append(
                    f"{site.path!r}: it stands in two places, and PEFT adapts each on its own. Join them with hp.tie."
                )
        for site in sites.derived:
            if has_formula(site.leaf, Lora) and site not in self.pairs:
                b = site.leaf.parts["b"]
                if not is_abstract(b) and b.value.any():
                    self.problems.append(
                        f"{site.path!r}: it has trained factors, which this adapter does not replace. "
                        "Call hp.merge to keep what they have learnt, or pass the base."
                    )

    def _tied_to_adapted(self, site: Site) -> bool:
        return has_formula(site.leaf, Tie) and self.loader.links.target(site) in self.pairs

    def _new(self, site: Site, factoring: Factoring | None, filler: Assembler) -> Derived:
        old: Any = site.leaf if has_formula(site.leaf, Lora) else None
        inner = self.loader.links.parts[site]["base"] if old is not None else site
        base = inner.leaf
        if has_formula(base, Tie):  # PEFT's adapters leave the weight that two modules share as it is
            to = self.loader.links.target(inner).path + "/base" * self._tied_to_adapted(inner)
            base = Derived(dataclasses.replace(base.fn, path=site.path + "/base" * (factoring is not None), to=to))
        if factoring is None:
            return base
        place, pairs = self.loader.weights[site], self.pairs[site]
        # The layers of a stack share a rank and a scale. Narrower ones get zeros, and `b` makes up for the scale.
        widest = max((pair.module for pair in pairs.values()), key=self.config.rank)
        rank, alpha = self.config.rank(widest), self.config.alpha(widest)
        in_axes = [axis + place.depth for axis in factoring.in_axes]
        options: dict[str, Any] = {
            "rank": rank,
            "alpha": alpha,
            "in_axes": in_axes,
            "stacked": place.depth,
            "key": jax.random.key(0),
        }
        fresh = lora({site.path: base}, None, **options)[site.path]
        a, b = (np.array(to_host(fresh.parts[name].value)) for name in "ab")
        for index, pair in pairs.items():
            down, up = factoring.from_peft(
                to_host(pair.down.fetch()), to_host(pair.up.fetch()), pair.is_embedding or None
            )
            scale = (self.config.alpha(pair.module) / len(up)) / (alpha / rank)
            a[index][:, : len(up)], b[index][: len(up)] = down, up.astype(b.dtype) * scale
        # Factors that fit keep their rules, and are filled in place if they are Refs.
        fits = old is not None and old.fn == fresh.fn and old.parts["a"].shape == a.shape
        parts = Sites(old).map(lambda site: site.leaf, ()).parts if fits else fresh.parts
        factors = {name: filler.put(parts[name], x.astype(parts[name].dtype)) for name, x in (("a", a), ("b", b))}
        return with_parts(fresh.fn, parts | factors | ({"base": base} if has_formula(base, Tie) else {}))

    def _with_whole(self, tree: T, tensors: Mapping[str, Tensor]) -> T:
        """Heads, biases and tables that the adapter holds whole."""
        loader = Loader(self.arrange(tree), cast=True)
        for name, tensor in tensors.items():
            if ".base_layer." not in name:
                loader.offer(name, tensor)
        # These are copies that PEFT has trained apart from any weight that they were tied to.
        homes = {loader.links.home(site).identity for site in loader.given}
        for site in loader.layout.sites.weights:
            if site not in loader.given and loader.links.home(site).identity in homes:
                raise ValueError(
                    f"the adapter replaces a weight that {site.path!r} is tied to, and leaves {site.path!r} as it was. "
                    "Give each numbers of its own first, with hp.merge."
                )
        for name, tensor in tensors.items():
            if ".base_layer." in name:
                loader.offer(name.replace(".base_layer.", "."), tensor)
        if loader.extra:
            raise ValueError(listing("the tree has no place for these. Map or skip them with rename=", loader.extra))
        loader.check([], [])
        return loader.load()
