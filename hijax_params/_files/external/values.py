"""The values of a model's weights, one piece at a time and on the host.

A stack that is adapted or quantized is computed layer by layer, since the dense stack may not fit in memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from ..._jax.types import Shape, T
from ..._param import Derived, Param, refs_of, with_parts
from ..._trees.reading import Reader
from ..._trees.sites import Site, Sites
from ...derived import Lora
from ...derived._merge import Merger
from .. import pytrees
from ..tensors import Array, check_range, numbers_of, to_host
from .model import Weight, adapter_axes, has_formula, selector


class Values:
    """The pieces of a stack are asked for one after another, so only the last whole weight is cached."""

    def __init__(self, sites: Sites[T], dtype: DTypeLike | None = None) -> None:
        """Derived weights are computed in `dtype`, or else in their own."""
        self._sites, self.dtype, self.merger = sites, dtype, Merger(sites, dtype)
        self._last: dict[Weight, np.ndarray] = {}

    def piece(self, weight: Weight, index: Shape) -> np.ndarray:
        if weight not in self._last:
            self._last.clear()
            if weight.has_separate_layers:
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


def _layer(leaf: Any, index: Mapping[int, int]) -> Param | Derived:
    """One layer of a weight that `has_separate_layers`. `index` has its number on each axis of layers."""
    if not isinstance(leaf, Derived):
        return Param(leaf[selector(index)], frozen=True)

    def within(part: Param | Derived) -> Mapping[int, int]:
        if not has_formula(leaf, Lora):
            return index
        axes = adapter_axes(leaf)  # a factor may have fewer axes than the weight
        return {axes.order_in(part.ndim)[axes.layers.index(axis)]: i for axis, i in index.items()}

    return with_parts(leaf.fn, {name: _layer(part, within(part)) for name, part in leaf.parts.items()})
