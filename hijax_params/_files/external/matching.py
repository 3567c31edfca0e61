"""Planning a load by names: each tensor is matched with a piece of a weight, and the tree keeps its own rules.

Tensors are added one by one, `check` raises one error for all that does not fit, and `load` hands the reads to the
loader. A tensor may name a tie or an adapted weight, so the weight that it is *named by* and its *destination* differ.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.types import Shape, T
from ..._trees import frameworks
from ..._trees.sites import Site
from ...derived import Lora
from .. import safetensors
from ..errors import listing
from ..loader import Loader, Step
from ..pytrees import NUMBERS, is_abstract
from ..tensors import Tensor
from . import adapter_base, conversion
from .conversion import Pieces
from .model import Model, Weight, has_formula, has_trained_adapter
from .names import dotted
from .quantized.keep_codes import with_codes


@dataclasses.dataclass
class Matcher(Generic[T]):
    """One load into `model`.

    Attributes:
        cast: convert each tensor to the dtype of its place.
        keep_quantized: make a quantized weight of each tensor that has codes.
        keep_numbers: a count or a setting that is a Python number in the tree stays one.
        keep_numpy: a NumPy array in the tree stays one.
    """

    model: Model[T]
    cast: bool
    keep_quantized: bool = False
    keep_numbers: bool = True
    keep_numpy: bool = False

    def __post_init__(self) -> None:
        self.loader = Loader()
        self.extra: list[str] = []  # the names that have no place in the tree
        self._pieces: dict[Site, dict[Shape, Tensor]] = {}  # by the site that they are named by
        self._names: dict[tuple[Weight, Shape], str] = {}

    def add(self, name: str, tensor: Tensor, path: str | None) -> None:
        """Note that `tensor` goes to `path`. With no path it is skipped."""
        if path is None:
            return
        if not (found := self.model.find(path)):
            return self.extra.append(name)
        weight, index = found[0]
        pieces, first = self._pieces.setdefault(weight.site, {}), self._names.setdefault((weight, index), name)
        problem = conversion.tensor_problem(weight, safetensors.readable(name, tensor), self.cast)
        if len(found) > 1:
            problem = "several places in the tree have this path. Rename a key."
        elif index in pieces:
            problem = f"both {first!r} and {name!r} would load here. Skip one with rename=."
        if problem:
            origin = "" if dotted(name) == dotted(path) else f" (from {name!r})"
            self.loader.problems.append(f"at {weight.pieces[index]!r}{origin}: {problem}")
        pieces[index] = tensor

    def missing(self, *, with_state: bool = False) -> list[str]:
        """The paths of the pieces that have no tensor. One name is enough for a parameter that stands in two places.

        With `with_state`, random keys and counters that are arrays need a tensor too.
        """
        model = self.model
        filled = {
            (model.destination(site).identity, index) for site, pieces in self._pieces.items() for index in pieces
        }
        identities = {identity for identity, _ in filled}

        def lacking(site: Site) -> list[str]:
            destination, below = model.destination(site), model.below(site)
            has_parts = any(part in self._pieces for part in below) or (
                destination.identity not in identities and any(part.identity in identities for part in below)
            )
            if below and (has_parts or not conversion.takes_value(destination)):
                return [path for part in model.parts[site].values() for path in lacking(part)]
            # A tie needs no tensor, and its target is listed.
            if destination.is_tie or destination not in (site, *below):
                return []
            return [
                path
                for index, path in model.weights[site].pieces.items()
                if (destination.identity, index) not in filled
            ]

        wanted = (x for x in model.weights.values() if x.is_weight or (with_state and type(x.leaf) not in NUMBERS))
        return [path for weight in wanted if weight.site.owner is None for path in lacking(weight.site)]

    def doubt_squares(self) -> None:
        """Add a problem for each square matrix that `transpose` seems to have missed."""
        self.loader.problems += self.model.doubtful_squares({weight: name for (weight, _), name in self._names.items()})

    def check(self, missing: list[str], extra: list[str]) -> None:
        """Raise one error for all that does not fit, and for these missing paths and extra names."""
        model, problems = self.model, self.loader.problems
        destinations = {model.destination(site) for site in self._pieces}
        for site, pieces in self._pieces.items():
            weight = self._destination(site)
            problem = conversion.weight_problem(weight, pieces)
            if not destinations.isdisjoint(weight.site.owners):
                problem = "the source has both this part and the whole that it belongs to. Skip one with rename=."
            problems += [f"at {site.path!r}: {problem}"] if problem else []
        for site, parts in model.parts.items():
            is_loaded_adapter = has_formula(site.leaf, Lora) and model.destination(site) in destinations
            mask = parts.get("mask") if is_loaded_adapter else None
            if mask is not None and mask not in destinations and is_abstract(mask.leaf):
                problems.append(f"at {site.path!r}: its adapter's mask is only a shape. Adapt it after loading.")
        if len(problems) == 1 and not (missing or extra):
            raise ValueError(f"the weights do not fit the tree: {problems[0]}")
        lines = [listing("the weights do not fit the tree", problems)] if problems else []
        lines += [listing("the source lacks", list(map(repr, missing)))] if missing else []
        lines += [listing("the tree has no place for", list(map(repr, extra)))] if extra else []
        if missing or extra:
            lines.append("hp.load_weights maps or skips names with rename=, and loads the rest with strict=False.")
        if lines:
            raise ValueError("\n".join(lines))

    def load(self, key: jax.Array | None = None) -> T:
        """The tree with all the tensors. `key` is for the random keys and the factors that are only shapes in it."""
        model, loader, steps = self.model, self.loader, dict[Site, Step]()
        for site in self._sites_to_read():
            weight = self._destination(site)
            steps[weight.site] = Step(weight.site.path, functools.partial(self._new_leaf, weight, self._pieces[site]))
            loader.reads.append((weight.host_size, steps[weight.site]))
        untrained = adapter_base.untrained_doras(model, set(steps))
        factors = adapter_base.abstract_factors(model)
        state = [
            x
            for x, weight in model.weights.items()
            if isinstance(weight.leaf, jax.ShapeDtypeStruct) and not weight.is_weight
        ]

        def new_leaf(site: Site) -> object:
            if site in steps:
                return steps[site]()
            weight, seed = model.weights[site], jax.random.key(0) if key is None else key
            value = (
                adapter_base.initial_factor(site, seed) if weight.is_weight else conversion.initial_state(weight, seed)
            )
            return conversion.put_value(loader, weight.leaf, value)

        tree = loader.run(lambda: model.sites.map(new_leaf, [*steps, *factors, *state]))
        return frameworks.linked(adapter_base.with_starting_lengths(tree, untrained) if untrained else tree)

    def _destination(self, site: Site) -> Weight:
        """The weight that takes the tensors which are named by `site`, with the layout that they have at `site`."""
        named, weight = self.model.weights[site], self.model.weights[self.model.destination(site)]
        return named if named is weight else dataclasses.replace(named, site=weight.site, leaf=weight.leaf)

    def _new_leaf(self, weight: Weight, pieces: Pieces) -> object:
        if self.keep_quantized and (quantized := with_codes(self.loader, weight, pieces)) is not None:
            return quantized
        if self.keep_numbers and type(weight.leaf) in NUMBERS and not weight.site.is_parameter:
            return conversion.as_number(pieces[()].fetch(), type(weight.leaf))
        if self.keep_numpy and isinstance(weight.leaf, np.ndarray | np.generic):
            array = np.require(conversion.whole_value(weight, pieces, self.cast), requirements="W")
            return array if isinstance(weight.leaf, np.ndarray) else array[()]
        return conversion.new_leaf(self.loader, weight, pieces, self.cast)

    def _sites_to_read(self) -> list[Site]:
        """For each destination, one site whose tensors it takes. This makes the checks that need the numbers."""
        chosen: dict[int, Site] = {}  # by the identity of the destination
        for site in sorted(self._pieces, key=lambda site: -len(self._pieces[site])):
            self._refuse_merged(site)
            if (first := chosen.setdefault(self.model.destination(site).identity, site)) is not site:
                self._require_equal(first, site)
        ties = [site for site in chosen.values() if self.model.destination(site).is_tie]
        for site in ties:
            self._require_tied(site, chosen)
        return [site for site in chosen.values() if site not in ties]

    def _refuse_merged(self, site: Site) -> None:
        model = self.model
        if not has_trained_adapter(model.untied(site).leaf):
            return
        if adapter_base.are_merged(model, self._pieces[site], model.weights[site], self._destination(site)):
            raise ValueError(
                f"{site.path!r} has a trained adapter, and the source's weight has an adapter's change merged in, "
                "which would then count twice. Load it into hp.without_adapters(tree). If it is meant as a new "
                "base, load the adapter after it."
            )

    def _require_equal(self, a: Site, b: Site) -> None:
        """The source has two names for one parameter, so their tensors must be equal."""
        for index, tensor in self._pieces[b].items():
            theirs = self._pieces[a].get(index)
            if theirs is None or not np.array_equal(
                self.model.weights[a].axes.to_piece(theirs.fetch()),
                self.model.weights[b].axes.to_piece(tensor.fetch()),
                True,
            ):
                first, second = sorted([a.path, b.path])
                raise ValueError(f"{first!r} and {second!r} are one parameter, but their weights differ. Pass one.")

    def _require_tied(self, site: Site, chosen: dict[int, Site]) -> None:
        """A tie with a function has no numbers to load, so the source's tensor must be what that function gives."""
        tie = self.model.destination(site)
        target = self.model.target(tie)
        source = chosen.get(self.model.destination(target).identity)
        if source is not None and all(
            len(self._pieces[x]) == len(self.model.weights[x].pieces) for x in (site, source)
        ):
            whole = (conversion.whole_value(self.model.weights[x], self._pieces[x], cast=True) for x in (source, site))
            ours, theirs = map(jnp.asarray, whole)
            coarsest = next(iter(self._pieces[site].values())).dtype
            eps = float(jnp.finfo(coarsest if jnp.issubdtype(coarsest, jnp.inexact) else theirs.dtype).eps)
            if jnp.allclose(tie.leaf.fn.apply(ours), theirs, 4 * eps, 4 * eps * abs(theirs).mean(), equal_nan=True):
                return
        raise ValueError(
            f"{site.path!r} is tied to {target.path!r}, but the source's does not follow from the source's "
            f"{target.path!r}. Skip it with rename=, or give it numbers of its own with hp.merge."
        )
