"""What a tree and its user say about the PyTorch modules that its weights belong to.

PEFT asks a module's class which way round its weight is and whether it is a table. A tree has no classes, so the
answer comes from an argument, from `hp.lora`, from a shape, or from a name that a framework has fixed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...._jax.types import Shape, T
from ...._param import Derived
from ...._trees import frameworks, selection
from ...._trees.sites import Site, Where
from ....derived import Lora
from .. import names
from ..layout import Rename, Stacked, Transpose
from ..model import Model, Weight, adapter_axes, has_formula
from ..names import KERNELS, TABLES, dotted, last_key, parent
from .factors import Factoring, tensor_axes

InAxes = int | Sequence[int] | Mapping[Any, int | Sequence[int]] | None

ADD_A_HEAD = "Give the tree a head of its own under PEFT's name, which hp.tie ties to the table."


def is_flax(weight: Weight) -> bool:
    return last_key(weight.site.path) in (*KERNELS, *TABLES)


def has_flax_layout(factoring: Factoring) -> bool:
    """Whether the inputs come before the outputs in the tree."""
    return max(factoring.inputs) < min(factoring.axes.outputs)


def has_known_inputs(adapted: Any) -> bool:
    """Whether `hp.lora` was told or shown the inputs. Its default is all axes of a layer but the last."""
    axes = adapter_axes(adapted)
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


class Modules(Model[T]):
    """A model whose weights belong to modules. `exported` has those that PEFT can see, which are no parts."""

    def __init__(
        self,
        tree: T,
        rename: Rename = None,
        stacked: Stacked = None,
        transpose: Transpose = None,
        in_axes: InAxes = None,
        embeddings: Where = None,
    ) -> None:
        super().__init__(tree, rename, stacked, transpose)
        self.exported = {site: weight for site, weight in self.weights.items() if weight.is_exported}
        self._by_path = {dotted(site.path): weight for site, weight in self.exported.items()}
        self.tables = None if embeddings is None else self.selected(embeddings)
        self._in_axes: dict[Weight, int | Sequence[int]] = {}
        for where, axes in in_axes.items() if isinstance(in_axes, Mapping) else [("*", in_axes)]:
            if axes is not None:
                self._in_axes = dict.fromkeys(self.selected(where), axes) | self._in_axes

    def find(self, path: str) -> list[tuple[Weight, Shape]]:
        return [(weight, index) for weight, index in super().find(path) if weight.is_exported]

    def selected(self, where: Where) -> set[Weight]:
        """The weights that `where` selects, running statistics among them. None and an empty list select nothing."""
        if where is None or (isinstance(where, list | tuple | set) and not where):
            return set()
        sites = copy.copy(self.sites)
        sites.weights = list(self.exported)
        return {self.exported[site] for site in selection.weights(sites, where) if site.owner is None}

    def name(self, path: str) -> str:
        """As `Layout.name`, but empty for a weight that `rename` skips or does not know."""
        with contextlib.suppress(LookupError, ValueError):
            return self.layout.name(path) or ""
        return ""

    @functools.cached_property
    def tensor_names(self) -> set[str]:
        """The names of all the tensors of a tree that is being saved."""
        return {self.name(path) or dotted(path) for weight in self.exported.values() for path in weight.pieces.values()}

    def is_table(self, weight: Weight, use: str = "") -> bool | None:
        """Whether `weight` is a lookup table, or None if that is open. `use` is the `inputs_from` of its adapter."""
        if len(weight.axes.groups) != 2 or self.tables is not None:
            return len(weight.axes.groups) == 2 and weight in (self.tables or ())
        if self.bias(weight) or last_key(weight.site.path) in KERNELS:
            return False
        name, others = self.name(next(iter(weight.pieces.values()))), self.others(weight)
        if names.is_named_as_table(name) or last_key(weight.site.path) in TABLES:
            return True
        if use in ("lookup", "product") and not others:
            return use == "lookup"
        is_unclaimed = use.startswith("lookup") and not any(
            names.is_named_as_table(self.name(x.site.path)) for x in others
        )
        return None if is_unclaimed or names.resembles_table(name) else False

    def is_also_the_head(self, weight: Weight) -> bool:
        """Whether `used_by` saw the model multiply by this table, where PyTorch has a second module for that."""
        is_reused = has_formula(weight.leaf, Lora) and weight.leaf.fn.inputs_from == "lookup and product"
        return is_reused and not self.others(weight)

    def stated_inputs(self, weight: Weight, has_experts: bool) -> Factoring | None:
        """The division of the weight's axes that the argument `in_axes` gives, if any."""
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
        home = self.destination(site)
        return self.source(self.target(home)) if home.is_tie else home

    def has_factors(self, site: Site) -> bool:
        """Whether an adapter has a share in this weight's value."""
        inside = [site, *self.below(site)]
        targets = (self.target(x) for x in inside if x.is_tie)
        return any(has_formula(x.leaf, Lora) for x in inside) or any(map(self.has_factors, targets))

    def others(self, weight: Weight) -> list[Weight]:
        """The other weights that have their numbers from the same source."""
        return [x for x in self._by_source[self.source(weight.site).identity] if x is not weight]

    @functools.cached_property
    def _by_source(self) -> dict[int, list[Weight]]:
        found: dict[int, list[Weight]] = {}
        for site, weight in self.exported.items():
            found.setdefault(self.source(site).identity, []).append(weight)
        return found
