"""What a tree and its user say about the PyTorch modules that its weights belong to.

PEFT asks a module's class which way round its weight is and whether it is a table. A tree has no classes, so the
answer comes from an argument, from `hp.lora`, from a shape, or from a name that a framework has fixed. A name that
merely resembles one can cause an error, and never decides.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...._param import Derived
from ...._trees import frameworks, selection
from ...._trees.sites import Site, Where
from ....derived import Lora
from ..layout import Layout, dotted
from ..model import Links, Weight, has_formula, weights_of
from .factors import Factoring, tensor_axes

InAxes = int | Sequence[int] | Mapping[Any, int | Sequence[int]] | None

KERNELS, TABLES = ("kernel", "w"), ("embedding", "embeddings")  # Flax's and Haiku's names, with the inputs first
EXPERTS = ["gate_up_proj", "down_proj"]  # in the order in which transformers defines them
# The names that transformers gives only to tables, and those that it gives to GPT-2's layers with the inputs first.
_EMBEDDINGS = re.compile(r"embed_(tokens|in|positions)|w[tp]e|shared|(word|tok|position|token_type)_embeddings")
_CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")


def is_flax(weight: Weight) -> bool:
    return last_key(weight.site.path) in (*KERNELS, *TABLES)


def has_flax_layout(factoring: Factoring) -> bool:
    """Whether the inputs come before the outputs in the tree."""
    return max(factoring.inputs) < min(factoring.axes.outputs)


def has_known_inputs(adapted: Any) -> bool:
    """Whether `hp.lora` was told or shown them. Its default is all axes of a layer but the last."""
    axes = adapted.fn.axes(adapted.shape, adapted.parts["a"].shape)
    is_default = len(axes.outputs) == 1 and max(axes.inputs) < axes.outputs[0]
    return not is_default or adapted.fn.inputs_from not in ("default", "")


def is_statistic(site: Site) -> bool:
    is_named_so = last_key(site.path) in ("running_mean", "running_var")
    is_nnx = not site.is_parameter and last_key(site.path) in ("mean", "var")
    return is_named_so or is_nnx or frameworks.is_statistic(site.path)


def trains(site: Site) -> bool:
    is_weight = site.is_parameter or isinstance(site.leaf, Derived)
    return is_weight and not (getattr(site.leaf, "frozen", False) or is_statistic(site))


def longer_table(weight: Weight, rows: int) -> str:
    return (
        f"the adapter is for a longer table, with at least {rows} rows where the tree has "
        f"{weight.axes.tensor_shape[0]}. Tokens were added for it, so give the table and the head as many rows."
    )


class Modules:
    def __init__(self, layout: Layout[Any], in_axes: InAxes = None, embeddings: Where = None) -> None:
        self.layout, self.links = layout, Links(layout.sites)
        self.weights = {weight.site: weight for weight in weights_of(layout) if weight.is_exported}
        self._by_path = {dotted(site.path): weight for site, weight in self.weights.items()}
        self.tables = None if embeddings is None else self.selected(embeddings)
        self._in_axes: dict[Weight, int | Sequence[int]] = {}
        for where, axes in in_axes.items() if isinstance(in_axes, Mapping) else [("*", in_axes)]:
            if axes is not None:
                self._in_axes = dict.fromkeys(self.selected(where), axes) | self._in_axes

    def selected(self, where: Where) -> set[Weight]:
        """It may select running statistics too. None and an empty list select nothing."""
        if where is None or (isinstance(where, list | tuple | set) and not where):
            return set()
        sites = copy.copy(self.layout.sites)
        sites.weights = list(self.weights)
        return {self.weights[site] for site in selection.weights(sites, where) if site.owner is None}

    def name(self, path: str) -> str:
        """As `Layout.name`, but empty for a weight that `rename` skips or does not know."""
        with contextlib.suppress(LookupError, ValueError):
            return self.layout.name(path) or ""
        return ""

    @functools.cached_property
    def names(self) -> set[str]:
        """Those of all the tree's tensors, for a tree that is being saved."""
        return {self.name(path) or dotted(path) for weight in self.weights.values() for path in weight.pieces.values()}

    def is_table(self, weight: Weight, use: str = "") -> bool | None:
        """None if it may be one. `use` is what `used_by` showed of the weight, or of one that it is tied to."""
        if len(weight.axes.groups) != 2 or self.tables is not None:
            return len(weight.axes.groups) == 2 and weight in (self.tables or ())
        if self.bias(weight) or last_key(weight.site.path) in KERNELS:
            return False
        name, others = self.name(next(iter(weight.pieces.values()))), self.others(weight)
        if is_named_as_table(name) or last_key(weight.site.path) in TABLES:
            return True
        if use in ("lookup", "product") and not others:
            return use == "lookup"
        is_unclaimed = use == "lookup" and not any(is_named_as_table(self.name(x.site.path)) for x in others)
        return None if is_unclaimed or resembles_table(name) else False

    def stated_inputs(self, weight: Weight, has_experts: bool) -> Factoring | None:
        """From the argument `in_axes`."""
        if (given := self._in_axes.get(weight)) is None:
            return None
        ndim, own = len(weight.shape), {axis for group in tensor_axes(weight)[has_experts:] for axis in group}
        axes = {x + ndim if isinstance(x, int) and x < 0 else x for x in np.atleast_1d(given).tolist()}
        if not (axes and axes < own):
            raise ValueError(
                f"in_axes={given!r} does not fit the shape {weight.shape}. Name some of the axes {sorted(own)}, and "
                "leave at least one for the outputs. A dict gives each `where` its own."
            )
        return Factoring(weight, tuple(sorted(axes)), has_experts)

    def bias(self, weight: Weight) -> Weight | None:
        key = {"weight": "bias", "kernel": "bias", "w": "b"}.get(last_key(weight.site.path))
        return self._by_path.get(f"{parent(weight.site.path)}.{key}".lstrip(".")) if key else None

    def inputs_by_bias(self, weight: Weight) -> Factoring | None:
        """A bias has one entry for each output, so it tells which way round an oblong matrix is."""
        bias = self.bias(weight) if len(weight.axes.shape) == 2 else None
        fitting = [x for x in Factoring.all_for(weight) if (x.sizes[1],) == bias.axes.shape] if bias else []
        return fitting[0] if len(fitting) == 1 else None

    def source(self, site: Site) -> Site:
        """Where the numbers of a weight come from: past all ties, and under any adapter."""
        home = self.links.home(site)
        return self.source(self.links.target(home)) if home.is_tie else home

    def base(self, site: Site) -> Site:
        return self.links.parts[site]["base"] if has_formula(site.leaf, Lora) else site

    def has_factors(self, site: Site) -> bool:
        """Whether an adapter has a share in this weight's value."""
        inside = [site, *self.links.below(site)]
        targets = (self.links.target(x) for x in inside if x.is_tie)
        return any(has_formula(x.leaf, Lora) for x in inside) or any(map(self.has_factors, targets))

    def others(self, weight: Weight) -> list[Weight]:
        """The other weights that have their numbers from the same source."""
        return [x for x in self._by_source[self.source(weight.site).identity] if x is not weight]

    @functools.cached_property
    def _by_source(self) -> dict[int, list[Weight]]:
        found: dict[int, list[Weight]] = {}
        for site, weight in self.weights.items():
            found.setdefault(self.source(site).identity, []).append(weight)
        return found
