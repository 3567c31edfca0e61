"""A tree as other tools see it: weights with a shape, a dtype and pieces, and with no rules.

A Derived is one weight. Its parts are weights too, so that a source which has those parts can be loaded.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.tracing import Tracer
from ..._jax.types import Shape, T
from ..._param import Derived, Param, refs_of
from ..._trees import paths as _paths
from ..._trees.reading import Reader
from ..._trees.sites import Site, Sites
from ..._trees.walk import unboxed
from ...derived import Lora, Quantized
from ...derived._lora import WeightAxes
from .. import pytrees
from . import names
from .layout import Axes, Layout, Rename, Stacked, Transpose
from .names import dotted, last_key


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    site: Site
    leaf: Any  # out of every box
    shape: Shape
    dtype: np.dtype
    layer_axes: tuple[int, ...]
    pieces: dict[Shape, str]  # the path of each, by its index on `layer_axes`
    axes: Axes  # of one piece

    def at(self, index: Shape) -> tuple[int | slice, ...]:
        """The subscript that selects the piece with this index from the whole weight."""
        return selector(dict(zip(self.layer_axes, index, strict=True)))

    @property
    def depth(self) -> int:
        """How many axes are layers."""
        return len(self.layer_axes)

    @property
    def has_separate_layers(self) -> bool:
        """Whether it is a stacked Derived of which each layer can be computed from one layer of its parts."""
        return isinstance(self.leaf, Derived) and self.depth > 0 and _has_separate_layers(self.leaf, self.layer_axes)

    @property
    def host_size(self) -> int:
        """How many entries are on the host while it is loaded: its own, and those of one tensor."""
        return math.prod(self.shape) + math.prod(self.axes.shape)

    @property
    def is_exported(self) -> bool:
        """Whether `save_weights` writes it. Settings, random keys and the parts of a Derived are left out."""
        if isinstance(self.leaf, pytrees.NUMBERS):
            return self.site.is_parameter
        return self.site.owner is None and not pytrees.is_key_array(self.leaf)

    @property
    def is_weight(self) -> bool:
        """Whether a source must have it. Files of weights usually lack settings, counters and random keys."""
        if isinstance(self.leaf, pytrees.NUMBERS):
            return self.site.is_parameter
        return jnp.issubdtype(self.dtype, jnp.inexact) or (bool(self.shape) and not pytrees.is_key_array(self.leaf))


class Model(Generic[T]):
    """A tree, with its weights under one layout and the ties and adapters that connect them."""

    def __init__(self, tree: T, rename: Rename = None, stacked: Stacked = None, transpose: Transpose = None) -> None:
        self.sites = sites = Sites(tree)
        self.layout = Layout(sites, rename, stacked, transpose)
        self.target = Reader(sites).target  # of a tie
        self.parts: dict[Site, dict[str, Site]] = {site: {} for site in sites.derived}
        self.weights: dict[Site, Weight] = {}
        for site in (*sites.all, *sites.derived):
            if site.owner is not None:
                self.parts[site.owner][site.path.rpartition("/")[2]] = site
            with _paths.at(site.path):
                leaf = site.leaf if site.is_parameter else unboxed(site.node)[0]
                if isinstance(leaf, (Param, Derived, *pytrees.ARRAYS, *pytrees.NUMBERS)) or refs_of(leaf):
                    shape = np.shape(leaf)
                    dtype = leaf.dtype if hasattr(leaf, "dtype") else jax.dtypes.canonicalize_dtype(type(leaf))
                    self.weights[site] = Weight(site, leaf, shape, dtype, *self.layout.pieces(site.path, shape))
                    _check_layer_axes(self.weights[site])

    def find(self, path: str) -> list[tuple[Weight, Shape]]:
        """The pieces with this path, as weights and indices. If one has the same separators too, only that one."""
        found = self._pieces.get(dotted(path) or "value", [])
        return [(weight, index) for weight, index in found if weight.pieces[index] == path] or found

    @functools.cached_property
    def _pieces(self) -> dict[str, list[tuple[Weight, Shape]]]:
        found = collections.defaultdict(list)
        for weight in self.weights.values():
            for index, path in weight.pieces.items():
                found[dotted(path) or "value"].append((weight, index))
        return found

    def below(self, site: Site) -> list[Site]:
        """The parts of a Derived, and their parts in turn."""
        return [each for part in self.parts.get(site, {}).values() for each in (part, *self.below(part))]

    def base(self, site: Site) -> Site:
        """The base of an adapted weight. Any other weight is its own base."""
        return self.parts[site]["base"] if has_formula(site.leaf, Lora) else site

    def untied(self, site: Site) -> Site:
        """The weight that `site` repeats through ties with no function, or else `site` itself."""
        while site.is_tie and site.leaf.fn.fn is None:
            site = self.target(site)
        return site

    def destination(self, site: Site) -> Site:
        """Where a tensor that is named by `site` is loaded: past ties with no function, and under an adapter."""
        site = self.untied(site)
        return site if self.base(site) is site else self.destination(self.base(site))

    def doubtful_squares(self, tensor_names: Mapping[Weight, str]) -> list[str]:
        """A problem for each square matrix that `transpose` seems to have missed, given the name of each one's tensor.

        Its shape fits either way round, so it would be loaded or saved wrongly with no other error. It is doubted if
        other matrices whose names end in the same key are transposed. It is also doubted if it is a kernel of Flax or
        Haiku under PyTorch's name `weight`, unless an oblong one shows that the tensors have their inputs first too.
        """
        groups = collections.defaultdict(list)
        for weight, name in tensor_names.items():
            is_linear = not (names.is_named_as_table(name) or self.base(weight.site).is_tie)
            if len(weight.axes.shape) == 2 and weight.site.owner is None and is_linear:
                groups[last_key(name), names.is_named_as_conv1d(name)].append(weight)
        doubted = []
        for (key, is_conv1d), group in groups.items():
            unmentioned = [x for x in group if not self.layout.is_transposed(x.site.path)]
            squares = [x for x in unmentioned if x.axes.shape[0] == x.axes.shape[1] > 1]
            if not all(x.axes.is_identity for x in group):
                doubted += squares
            elif key == "weight" and not is_conv1d and len(squares) == len(unmentioned):
                doubted += [x for x in squares if last_key(x.site.path) in names.KERNELS]
        return [
            f"at {x.site.path!r}: it is square, so its shape cannot show whether {tensor_names[x]!r} is its transpose. "
            f"Select it with transpose=, or if both lie the same way, pass transpose={{{x.site.path!r}: 'a b -> a b'}}."
            for x in doubted
        ]


def _check_layer_axes(weight: Weight) -> None:
    """Raise if `stacked` contradicts an adapter. No other weight records the axes of its layers."""
    known = adapter_axes(weight.leaf).layers if weight.depth and has_formula(weight.leaf, Lora) else ()
    if known and weight.layer_axes[0] not in known:
        raise ValueError(
            f"stacked= puts its layers on axis {weight.layer_axes[0]}, but its adapter has them on axis {known[0]}. "
            f"Pass a dict from the path of the layers to their axis, such as stacked={{'layers': {known[0]}}}."
        )


def has_formula(leaf: object, kind: type) -> bool:
    return isinstance(leaf, Derived) and isinstance(leaf.fn, kind)


def has_trained_adapter(leaf: Any) -> bool:
    """Whether `leaf` is adapted, and is known to differ from its base."""
    if not has_formula(leaf, Lora) or pytrees.is_abstract(b := leaf.parts["b"]):
        return False
    with jax.ensure_compile_time_eval():
        return not isinstance(has_moved := b.value.any(), Tracer) and bool(has_moved)


def _has_separate_layers(leaf: Any, axes: tuple[int, ...]) -> bool:
    if has_formula(leaf, Quantized):
        return max(axes) < leaf.ndim + leaf.fn.axis
    if has_formula(leaf, Lora):
        layers = adapter_axes(leaf).layers
        is_sliceable = sorted(axes) == list(layers) or (not leaf.fn.layer_axes and set(axes) <= set(layers))
        return is_sliceable and _has_separate_layers(leaf.parts["base"], axes)
    return not isinstance(leaf, Derived)


def adapter_axes(leaf: Any) -> WeightAxes:
    return leaf.fn.axes(leaf.shape, leaf.parts["a"].shape)


def selector(index: Mapping[int, int]) -> tuple[int | slice, ...]:
    """The subscript that takes these entries along these axes."""
    return tuple(index.get(axis, slice(None)) for axis in range(max(index, default=-1) + 1))
