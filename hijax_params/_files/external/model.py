"""The weights of a tree as other tools see them: each with a shape, a dtype, pieces and a value, and with no rules.

A Derived is one weight. Its parts are weights too, for a source that was saved from a tree like this one.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..._jax.tracing import Tracer
from ..._jax.types import Shape, T
from ..._param import Derived, Param, Tie, refs_of, with_parts
from ..._trees import paths as _paths
from ..._trees.reading import Reader
from ..._trees.sites import Site, Sites
from ..._trees.walk import unboxed
from ...derived import Lora, Quantized
from ...derived._lora import WeightAxes
from ...derived._merge import Merger
from .. import pytrees
from ..tensors import Array, check_range, numbers_of, to_host
from .layout import Axes, Layout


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
        """What selects a piece from the whole."""
        return _selector(dict(zip(self.layer_axes, index, strict=True)))

    @property
    def depth(self) -> int:
        """How many axes are layers."""
        return len(self.layer_axes)

    @property
    def is_layered(self) -> bool:
        """Whether it is a stacked Derived whose layers follow from those of its parts, with no dense stack between."""
        return isinstance(self.leaf, Derived) and self.depth > 0 and _is_layered(self.leaf, self.layer_axes)

    @property
    def room(self) -> int:
        """The entries that are on the host while it is loaded: its own, and those of one tensor."""
        return math.prod(self.shape) + math.prod(self.axes.shape)

    @property
    def is_exported(self) -> bool:
        if isinstance(self.leaf, pytrees.NUMBERS):
            return self.site.is_parameter
        return self.site.owner is None and not pytrees.is_key_array(self.leaf)

    @property
    def is_weight(self) -> bool:
        """False for what a file of weights does not usually hold: settings, counters and random keys."""
        if isinstance(self.leaf, pytrees.NUMBERS):
            return self.site.is_parameter
        return jnp.issubdtype(self.dtype, jnp.inexact) or (bool(self.shape) and not pytrees.is_key_array(self.leaf))


def weights_of(layout: Layout[T]) -> list[Weight]:
    found = []
    for site in (*layout.sites.all, *layout.sites.derived):
        with _paths.at(site.path):
            leaf = site.leaf if site.is_parameter else unboxed(site.node)[0]
            if isinstance(leaf, (Param, Derived, *pytrees.ARRAYS, *pytrees.NUMBERS)) or refs_of(leaf):
                shape = np.shape(leaf)
                dtype = leaf.dtype if hasattr(leaf, "dtype") else jax.dtypes.canonicalize_dtype(type(leaf))
                found.append(Weight(site, leaf, shape, dtype, *layout.pieces(site.path, shape)))
                _check_layer_axes(found[-1])
    return found


def _check_layer_axes(weight: Weight) -> None:
    """An adapter knows the axes of its layers. Any other weight has only the user's word for them."""
    known = _adapter_axes(weight.leaf).layers if weight.depth and has_formula(weight.leaf, Lora) else ()
    if known and weight.layer_axes[0] not in known:
        raise ValueError(
            f"stacked= puts its layers on axis {weight.layer_axes[0]}, but its adapter has them on axis {known[0]}. "
            f"Pass a dict from the path of the layers to their axis, such as stacked={{'layers': {known[0]}}}."
        )


def has_formula(leaf: object, kind: type) -> bool:
    return isinstance(leaf, Derived) and isinstance(leaf.fn, kind)


def is_abstract(leaf: object) -> bool:
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(leaf))


def has_trained_adapter(leaf: Any) -> bool:
    """Whether `leaf` is adapted, and is known to differ from its base."""
    if not has_formula(leaf, Lora) or is_abstract(b := leaf.parts["b"]):
        return False
    with jax.ensure_compile_time_eval():
        return not isinstance(has_moved := b.value.any(), Tracer) and bool(has_moved)


def _is_layered(leaf: Any, axes: tuple[int, ...]) -> bool:
    if has_formula(leaf, Quantized):
        return max(axes) < leaf.ndim + leaf.fn.axis
    if has_formula(leaf, Lora):
        layers = _adapter_axes(leaf).layers
        is_sliceable = sorted(axes) == list(layers) or (not leaf.fn.layer_axes and set(axes) <= set(layers))
        return is_sliceable and _is_layered(leaf.parts["base"], axes)
    return not isinstance(leaf, Derived)


def _adapter_axes(leaf: Any) -> WeightAxes:
    return leaf.fn.axes(leaf.shape, leaf.parts["a"].shape)


def _layer(leaf: Any, index: Mapping[int, int]) -> Param | Derived:
    """One layer of a weight that `is_layered`. `index` has its number on each axis of layers."""
    if not isinstance(leaf, Derived):
        return Param(leaf[_selector(index)], frozen=True)

    def within(part: Param | Derived) -> Mapping[int, int]:
        if not has_formula(leaf, Lora):
            return index
        axes = _adapter_axes(leaf)  # a factor may have fewer axes than the weight
        return {axes.order_in(part.ndim)[axes.layers.index(axis)]: i for axis, i in index.items()}

    return with_parts(leaf.fn, {name: _layer(part, within(part)) for name, part in leaf.parts.items()})


def _selector(index: Mapping[int, int]) -> tuple[int | slice, ...]:
    return tuple(index.get(axis, slice(None)) for axis in range(max(index, default=-1) + 1))


class Values:
    """The pieces of weights, on the host. Those of a stack are wanted one after another, so only the last is kept."""

    def __init__(self, sites: Sites[T], dtype: DTypeLike | None = None) -> None:
        """`dtype` is what derived weights are computed in."""
        self._sites, self.dtype, self.merger = sites, dtype, Merger(sites, dtype)
        self._last: dict[Weight, np.ndarray] = {}

    def piece(self, weight: Weight, index: Shape) -> np.ndarray:
        if weight not in self._last:
            self._last.clear()
            if weight.is_layered:
                layer = _layer(weight.leaf, dict(zip(weight.layer_axes, index, strict=True)))
                alone = Sites({weight.pieces[index]: layer})
                return self._merged(alone.weights[0], alone)
            self._last[weight] = to_host(self._whole(weight))
        return np.asarray(self._last[weight][weight.at(index)])

    def _merged(self, site: Site, sites: Sites[T]) -> np.ndarray:
        value = to_host(self.merger.within(sites).value(site))
        if value.dtype != site.leaf.dtype and not np.isfinite(value).all():  # the conversion may have overflowed
            check_range(Reader(sites).value(site), value.dtype)
        return value

    def _whole(self, weight: Weight) -> Array:
        leaf = weight.leaf
        if isinstance(leaf, Derived):
            return self._merged(weight.site, self._sites)
        if isinstance(leaf, Param):
            return numbers_of(leaf, leaf.constraint)
        if refs_of(leaf):
            return leaf[...]
        return np.asarray(leaf, weight.dtype) if type(leaf) in pytrees.NUMBERS else leaf


class Links:
    """From a site to its parts, and to where its numbers are."""

    def __init__(self, sites: Sites[T]) -> None:
        self.target = Reader(sites).target
        self.parts: dict[Site, dict[str, Site]] = {site: {} for site in sites.derived}
        for site in (*sites.all, *sites.derived):
            if site.owner is not None:
                self.parts[site.owner][site.path.rpartition("/")[2]] = site

    def untied(self, site: Site) -> Site:
        """The end of the ties that only repeat a value."""
        while has_formula(site.leaf, Tie) and site.leaf.fn.fn is None:
            site = self.target(site)
        return site

    def home(self, site: Site) -> Site:
        """Where a model's weight goes: past ties, and under an adapter."""
        site = self.untied(site)
        return self.home(self.parts[site]["base"]) if has_formula(site.leaf, Lora) else site

    def below(self, site: Site) -> list[Site]:
        return [each for part in self.parts.get(site, {}).values() for each in (part, *self.below(part))]
