"""The arrays of a tree as other tools see them: each with a shape, a dtype and pieces, and with no rules.

A Derived is one such array. Its parts are places too, for a source that was saved from a tree like this one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Shape, T
from .._param import Derived, Param, Tie, refs_of
from .._trees import paths as _paths
from .._trees.reading import Reader
from .._trees.sites import Site, Sites
from .._trees.walk import unboxed
from ..derived import Lora, Quantized
from . import nodes as kinds
from .layout import Axes, Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    site: Site
    leaf: Any  # out of every box
    shape: Shape
    dtype: np.dtype
    pieces: dict[Shape, str]
    axes: Axes

    @property
    def depth(self) -> int:
        """How many axes are layers."""
        return len(self.shape) - len(self.axes.shape)

    @property
    def room(self) -> int:
        """The entries that are on the host while it is loaded: its own, and those of one tensor."""
        return math.prod(self.shape) + math.prod(self.axes.shape)

    @property
    def is_exported(self) -> bool:
        if isinstance(self.leaf, kinds.NUMBERS):
            return self.site.is_parameter
        return self.site.owner is None and not kinds.is_key_array(self.leaf)

    @property
    def is_weight(self) -> bool:
        """False for what a file of weights does not usually hold: settings, counters and random keys."""
        if isinstance(self.leaf, kinds.NUMBERS):
            return self.site.is_parameter
        return jnp.issubdtype(self.dtype, jnp.inexact) or (bool(self.shape) and not kinds.is_key_array(self.leaf))


def places(layout: Layout[T]) -> list[Place]:
    found = []
    for site in (*layout.sites.all, *layout.sites.derived):
        with _paths.at(site.path):
            leaf = site.leaf if site.is_parameter else unboxed(site.node)[0]
            if isinstance(leaf, (Param, Derived, *kinds.ARRAYS, *kinds.NUMBERS)) or refs_of(leaf):
                shape = np.shape(leaf)
                dtype = leaf.dtype if hasattr(leaf, "dtype") else jax.dtypes.canonicalize_dtype(type(leaf))
                found.append(Place(site, leaf, shape, dtype, *layout.pieces(site.path, shape)))
    return found


def has_formula(leaf: object, kind: type) -> bool:
    return isinstance(leaf, Derived) and isinstance(leaf.fn, kind)


def is_abstract(leaf: object) -> bool:
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(leaf))


def is_layered(leaf: Any, depth: int) -> bool:
    """Whether each layer of a Derived follows from that layer of its parts, so that no dense stack is needed."""
    if has_formula(leaf, Quantized):
        return depth <= leaf.ndim + leaf.fn.axis
    if has_formula(leaf, Lora):
        return depth <= leaf.parts["a"].ndim - 2 and all(is_layered(part, depth) for part in leaf.parts.values())
    return not isinstance(leaf, Derived)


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
