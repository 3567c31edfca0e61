"""The arrays of a tree as other tools see them: each with a shape, a dtype and pieces, and with no rules."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.types import Shape
from .._param import Param, refs_of
from .._trees import paths as _paths
from .._trees.sites import Site
from .._trees.walk import unboxed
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
    def is_abstract(self) -> bool:
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.leaf))

    @property
    def is_exported(self) -> bool:
        return self.site.is_parameter if isinstance(self.leaf, kinds.NUMBERS) else not kinds.is_key_array(self.leaf)

    @property
    def is_weight(self) -> bool:
        """False for what a file of weights does not usually hold: settings, counters and random keys."""
        if isinstance(self.leaf, kinds.NUMBERS):
            return self.site.is_parameter
        return jnp.issubdtype(self.dtype, jnp.inexact) or (bool(self.shape) and not kinds.is_key_array(self.leaf))


def places(layout: Layout) -> list[Place]:
    found = []
    for site in layout.sites.all:
        with _paths.at(site.path):
            leaf = site.leaf if site.is_parameter else unboxed(site.node)[0]
            if isinstance(leaf, (Param, *kinds.ARRAYS, *kinds.NUMBERS)) or refs_of(leaf):
                shape = np.shape(leaf)
                dtype = leaf.dtype if hasattr(leaf, "dtype") else jax.dtypes.canonicalize_dtype(type(leaf))
                found.append(Place(site, leaf, shape, dtype, *layout.pieces(site.path, shape)))
    return found
