"""Which weight of a tree each pair of PEFT's factors belongs to, and which way round."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Generic

import numpy as np

from ...._jax.types import Shape, T
from ...._trees import paths as _paths
from ...._trees.sites import Site
from ....derived import Lora
from ...tensors import Tensor, to_host
from .. import names
from ..model import Weight, adapter_axes, has_formula
from ..names import last_key
from .config import Config, ends_with
from .factors import Factoring
from .modules import ADD_A_HEAD, Modules, has_flax_layout, has_known_inputs, is_flax, longer_table
from .record import Original, Record

FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<side>[AB]|magnitude_vector)(\.default)?(\.weight)?"
)


@dataclasses.dataclass(frozen=True)
class Pair:
    """The tensors of one module. `down` is PEFT's `A`, and `up` is its `B`."""

    module: str
    down: Tensor
    up: Tensor
    length: Tensor | None
    is_table: bool
    is_parameter: bool  # PEFT found it by target_parameters
    original: Original | None
    stored_rank: int
    stored_alpha: float

    @property
    def rank(self) -> int:
        return min(self.original.rank, self.stored_rank) if self.original else self.stored_rank

    @property
    def alpha(self) -> float:
        return self.original.alpha if self.original else self.stored_alpha

    @property
    def scale(self) -> float:
        return self.stored_alpha / self.stored_rank

    @property
    def sizes(self) -> tuple[int, int]:
        return math.prod(self.down.shape[1:]), self.up.shape[0]


@dataclasses.dataclass(frozen=True)
class Match:
    """The factors for the layers of one weight, how PEFT divides its axes, and how its adapter is to divide them."""

    pairs: dict[Shape, Pair]
    theirs: Factoring
    own: Factoring
    inputs_from: str

    @property
    def widest(self) -> Pair:
        """The layers of a stack share the rank and the alpha of this one."""
        return max(self.pairs.values(), key=lambda pair: pair.rank)

    def factors(self, index: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Our `a` and `b` of one layer, at the file's scale."""
        pair = self.pairs[index]
        a, b = self.theirs.from_peft(to_host(pair.down.fetch()), to_host(pair.up.fetch()))
        a, b = (a, b) if self.own == self.theirs else (b.mT, a.mT)
        return a[:, :, : pair.rank], b[:, : pair.rank]

    def has_change_of(self, other: Match) -> bool:
        """Whether the two have the same factors, as those of a table and of its tied head have."""
        is_flipped = self.own.inputs != other.own.inputs
        if self.pairs.keys() != other.pairs.keys() or (is_flipped and self.own.flipped.inputs != other.own.inputs):
            return False
        for index, pair in self.pairs.items():
            a, b = other.factors(index)
            theirs, lengths = other.pairs[index], [x.length.fetch() for x in (pair, other.pairs[index]) if x.length]
            is_same = all(map(np.array_equal, self.factors(index), (b.mT, a.mT) if is_flipped else (a, b)))
            if (
                not is_same
                or pair.scale != theirs.scale
                or (lengths and (is_flipped or (lengths[0] != lengths[1]).any()))
            ):
                return False
        return True


@dataclasses.dataclass
class FactorMatcher(Generic[T]):
    modules: Modules[T]
    config: Config
    record: Record
    old_inputs: Mapping[str, list[bool]]  # see `migrations.adapter_inputs`

    def __post_init__(self) -> None:
        self.problems: list[str] = []
        self._pairs: dict[Weight, dict[Shape, Pair]] = collections.defaultdict(dict)

    def weight_of(self, module: str, name: str | None = None) -> tuple[Weight, Shape] | None:
        """The layer that is this module's weight, or its parameter `name`. Flax's and Haiku's names need no rename."""
        if (path := self.modules.layout.path(name or f"{module}.weight")) is None:
            return None
        stem = path[: -len(".weight")] if path.endswith((".weight", "/weight")) else path
        paths = (path, *(f"{stem}/{key}" for key in (*names.KERNELS, *names.TABLES)), stem)
        found = next(filter(None, map(self.modules.find, paths)), [])
        if len(found) == 1:
            return found[0]
        problem = f"{'several weights have' if found else 'no weight has'} the path {path!r}. Pass rename= or stacked=."
        if module.endswith(".base_layer.out_proj") or self.modules.find(f"{stem}.in_proj_weight"):
            problem = "it adapts a torch.nn.MultiheadAttention, which is not read. Merge it with merge_and_unload()."
        self.problems.append(f"{module!r}: {problem}")
        return None

    def match(self, tensors: Mapping[str, Tensor]) -> dict[Site, Match]:
        """The match of each weight that has factors among `tensors`."""
        if not (found := [match for name in tensors if (match := FACTOR.fullmatch(name))]):
            raise ValueError("it has no tensors named lora_A and lora_B. For a model's weights, use hp.load_weights.")
        tables = {match["module"] for match in found if match["table"]}
        sides: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for match in found:
            sides[match["module"]][match["side"]] = tensors[match[0]]
        for module, own in sides.items():
            self._add(module, own, module in tables)
        matches = {}
        for weight, pairs in self._pairs.items():
            with _paths.at(weight.site.path):
                matches[weight.site] = self._oriented(weight, pairs)
        return {site: match for site, match in matches.items() if match}

    def _add(self, module: str, sides: dict[str, Tensor], is_table: bool) -> None:
        down, up, length = (sides.get(side) for side in ("A", "B", "magnitude_vector"))
        if down is None or up is None or min(len(down.shape), len(up.shape)) < 2:
            return self.problems.append(f"{module!r}: it needs two matrices, lora_A and lora_B. The file is damaged.")
        original = self.record.modules.get(module)
        parameter = self._parameter(module, {math.prod(down.shape[1:]), up.shape[0]}, original)
        if parameter == "" or (found := self.weight_of(module, parameter)) is None:
            return None
        (weight, index), key = found, parameter or module
        rank, shape = self.config.rank(key), weight.axes.tensor_shape
        alpha, is_input = self.config.alpha(key), self.old_inputs.get(weight.site.path, [])
        if len(is_input) == len(shape):
            is_flipped, use = is_table and not is_input[0], "lookup" if is_table else "given"
            original = Original(key, rank, alpha, is_input, is_flipped, use, [])
        pair = Pair(module, down, up, length, is_table, bool(parameter), original, rank, alpha)
        stored = rank * (shape[0] if parameter and len(shape) == 3 else 1)
        if is_table and self.modules.is_also_the_head(weight):
            problem = f"PEFT adapts only this table, which the model reads as its head too. {ADD_A_HEAD}"
        elif len(up.shape) > 2 and down.shape[0] == rank > up.shape[1]:
            problem = "it adapts a convolution in groups, which is not read. PEFT cannot merge it either."
        elif not down.shape[0] == math.prod(up.shape[1:]) == stored:
            problem = f"the config gives it rank {rank}, but its factors are {down.shape} and {up.shape}."
        elif (length and math.prod(length.shape)) != (up.shape[0] if self.config.use_dora else None):
            problem = f"use_dora is {self.config.use_dora}, but its lora_magnitude_vector is {length and length.shape}."
        elif (first := self._pairs[weight].setdefault(index, pair)) is not pair:
            problem = f"{first.module!r} would load into {weight.pieces[index]!r} too. Skip one with rename=."
        else:
            return None
        return self.problems.append(f"{module!r}: {problem}")

    def _parameter(self, wrapper: str, sizes: set[int], original: Original | None) -> str | None:
        """The name of the parameter, if these factors come from target_parameters. Empty if that is left open.

        PEFT wraps a module once for each such parameter, in the order of their definition, which no file states.
        """
        module = re.sub(r"(\.base_layer)+$", "", wrapper)
        listed = {f"{module}.{last_key(x)}" for x in self.config.target_parameters}
        listed = {name for name in listed if any(ends_with(name, x) for x in self.config.target_parameters)}
        paths = {name: self.modules.layout.path(name) for name in sorted(listed)}
        found = {name: x for name, path in paths.items() if path and (x := self.modules.find(path))}
        if original is not None:
            return original.name if original.name in listed else None
        if len(found) < 2:
            return next(iter(found), None)
        if sorted(map(last_key, found)) == sorted(names.EXPERTS) and wrapper.count(".base_layer") < 2:
            return f"{module}.{names.EXPERTS[wrapper == module]}"
        fitting = [name for name, x in found.items() if set(x[0][0].axes.tensor_shape[-2:]) == sizes]
        if len(fitting) == 1:
            return fitting[0]
        renamed = self.modules.layout.path(f"{wrapper}.weight")
        if named := [name for name, x in found.items() if renamed and self.modules.find(renamed) == x]:
            return named[0]
        self.problems.append(
            f"{wrapper!r}: the file does not say which of {', '.join(found)} it adapts. The more `.base_layer` it has, "
            f"the earlier the class defines that one. Give its path with rename={{'{wrapper}.weight': ...}}."
        )
        return ""

    def _first(self, weight: Weight) -> Pair:
        return next(iter(self._pairs[weight].values()))

    def _fitting(self, weight: Weight) -> list[Factoring]:
        """The divisions of the weight's axes that the shapes of its factors allow."""
        pairs = self._pairs[weight].values()
        pair, is_matrix = self._first(weight), len(weight.axes.groups) == 2
        has_experts = pair.is_parameter and len(weight.axes.groups) == 3
        recorded = pair.original.is_input if pair.original else None
        options, stated = Factoring.all_for(weight, has_experts), None
        if not pair.is_table and len(pair.down.shape) == 2:
            stated = self.modules.stated_inputs(weight, has_experts)
        if is_matrix and (pair.is_table or pair.is_parameter):
            options = [Factoring.of(weight, [pair.is_table, not pair.is_table])]
        elif recorded and len(recorded) == len(weight.axes.groups):
            options = [Factoring.of(weight, recorded, has_experts)]
        elif len(pair.down.shape) > 2:  # a convolution, whose factor shows the order of its inputs
            is_in_order = pair.down.shape[1:] == weight.axes.tensor_shape[1:]
            options = options[:1] * (is_in_order and not (is_flax(weight) and weight.axes.is_identity))
        elif (known := _known_inputs(weight)) and not (stated or has_experts or known.is_convolution):
            options = [known]
        else:
            told = stated or _adapted_as(weight, has_experts)
            options = [x for x in dict.fromkeys([*options, told]) if x and not x.is_convolution]
        return [option for option in options if all(option.sizes == pair.sizes for pair in pairs)]

    def _oriented(self, weight: Weight, pairs: dict[Shape, Pair]) -> Match | None:
        pair, fitting = self._first(weight), self._fitting(weight)
        if not fitting:
            self.problems.append(f"{pair.module!r}: {_why_not(weight, pair)}")
            return None
        has_experts = fitting[0].has_experts
        theirs = fitting[0] if len(fitting) == 1 else self._settled(weight, fitting)
        if theirs is None:
            self.problems.append(
                f"{pair.module!r}: {weight.site.path!r} has as many inputs as outputs, and the file leaves open which "
                "are which. Pass in_axes=: -1 for the layout of torch.nn.Linear, and -2 if the inputs come first, as "
                "in GPT-2's layers. A dict gives each `where` its own."
            )
            return None
        own, inputs_from = theirs, "lookup" if pair.is_table else "given"
        old = _adapted_as(weight, has_experts)
        if pair.original:
            own, inputs_from = theirs.flipped if pair.original.is_flipped else theirs, pair.original.inputs_from
        elif old == theirs.flipped and not self.config.use_dora:  # the same change, in the factors that the tree has
            own, inputs_from = theirs.flipped, "lookup" if pair.is_table else weight.leaf.fn.inputs_from
        return Match(pairs, theirs, own, inputs_from)

    def _settled(self, weight: Weight, fitting: list[Factoring]) -> Factoring | None:
        """Which way round a square weight is."""
        pair, has_experts = self._first(weight), fitting[0].has_experts
        if stated := self.modules.stated_inputs(weight, has_experts):
            return stated if stated in fitting else None
        if has_experts:  # their module tells PEFT how all its tensors lie, and PEFT's versions disagree on its meaning
            module = names.parent(weight.site.path)
            siblings = [self._fitting(x) for x in self._pairs if names.parent(x.site.path) == module]
            told = {x[0].inputs_first for x in siblings if len(x) == 1 and x[0].has_experts}
            return next(x for x in fitting if x.inputs_first in told) if len(told) == 1 else None
        if self._is_head(weight):
            return fitting[0]
        if pair.original:  # it recorded no inputs, as the name tells them
            return next(filter(self._is_expected, fitting), None)
        # A model with GPT-2's layers has others too, such as its head, so there the flag needs the name to agree.
        if self.config.fan_in_fan_out and not (names.is_named_as_conv1d(pair.module) or is_flax(weight)):
            layers = [x for x in self._pairs if not self._first(x).is_table]
            if len(layers) > 1:
                return None
        expected = [x for x in fitting if self._is_expected(x)]
        return expected[0] if len(expected) == 1 and is_flax(weight) not in self._mixed else None

    def _is_head(self, weight: Weight) -> bool:
        """Whether it is tied to a table, whose rows are then its outputs."""
        return any(names.is_named_as_table(x.site.path) for x in self.modules.others(weight))

    def _is_expected(self, factoring: Factoring) -> bool:
        if is_flax(factoring.weight):
            return has_flax_layout(factoring)
        return factoring.inputs_first == self.config.fan_in_fan_out

    @functools.cached_property
    def _mixed(self) -> set[bool]:
        """Whether a matrix lies otherwise than expected, among Flax's names (True) and among the others (False).

        PEFT overwrites fan_in_fan_out at each layer that it adapts, so in a mixed model that tells only of the last.
        """
        found = set()
        for weight in (x for x in self.modules.exported.values() if len(x.axes.groups) == 2):
            pair = self._first(weight) if weight in self._pairs else None
            if (pair and (pair.is_table or pair.is_parameter)) or self._is_head(weight):
                continue
            fitting = self._fitting(weight) if pair else []
            known = fitting[0] if len(fitting) == 1 else self.modules.inputs_by_bias(weight)
            if known is None and names.is_named_as_conv1d(pair.module if pair else weight.site.path):
                known = None if is_flax(weight) else Factoring.of(weight, [True, False])
            if known is not None and not self._is_expected(known):
                found.add(is_flax(weight))
        return found


def _why_not(weight: Weight, pair: Pair) -> str:
    shape, (rows, width) = weight.axes.tensor_shape, pair.sizes if pair.is_table else pair.sizes[::-1]
    if (pair.is_table or last_key(pair.module) == "lm_head") and shape[1:] == (width,) and rows > shape[0]:
        return longer_table(weight, rows)
    told = f" with in_axes={known.inputs}" if (known := _known_inputs(weight)) else ""
    advice = " For a convolution, pass transpose= with PyTorch's order, 'out in h w'." * (len(pair.down.shape) > 2)
    return (
        f"its factors are for {pair.sizes[0]} inputs and {pair.sizes[1]} outputs, which {weight.site.path!r} of shape "
        f"{weight.axes.shape}{told} does not have.{advice}"
    )


def _known_inputs(weight: Weight) -> Factoring | None:
    """How the adapter that the weight has already divides its axes, unless that is only the default."""
    old = _adapted_as(weight, has_experts=False)
    return old if old and has_known_inputs(weight.leaf) else None


def _adapted_as(weight: Weight, has_experts: bool) -> Factoring | None:
    """How the adapter that the weight has already divides it, if that has factors for the same layers."""
    if not has_formula(leaf := weight.leaf, Lora):
        return None
    axes = adapter_axes(leaf)
    return found if (found := Factoring(weight, axes.inputs, has_experts)).axes == axes else None
