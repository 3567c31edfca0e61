"""A quantized weight as a structure. Its codes and scales follow each move that leaves their blocks whole.

It is always the source of a Frozen, which defers the other moves and does the products.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .._jax.types import Shape
from ..derived._quantized import Quantized
from .body_moves import Shard
from .frozen import Frozen
from .moves import Move, Take
from .nodes import node, static
from .structure import Structure, Value, dense, moved_or_computed


@node
class Blocks(Structure):
    parts: dict[str, Value]
    formula: Quantized = static()

    @property
    def _layout(self) -> tuple[int, Shape]:
        return self.formula.layout(self.parts["codes"].shape, self.parts["scales"].shape)

    @property
    def shape(self) -> Shape:
        return self._layout[1]

    def dense(self) -> jax.Array:
        return self.formula(**{name: dense(part) for name, part in self.parts.items()})

    def moved(self, move: Move) -> Value | None:
        before, shape = self._layout
        axis = move.keeps(shape, before)
        if axis is None and isinstance(move, Take):
            return self._taken(move)
        if axis is None and isinstance(move, Shard) and move.shape(shape)[before] % self.formula.block == 0:
            axis = before
        parts = {}
        for name, part in self.parts.items():
            if axis is None or (its_move := move.for_part(shape, part.shape)) is None:
                return None
            parts[name] = moved_or_computed(part, its_move)
        assert axis is not None
        return Blocks(parts, dataclasses.replace(self.formula, axis=axis - len(move.shape(shape))))

    def _taken(self, move: Take) -> jax.Array:
        """A lookup across the blocks. Each entry of `codes` that is needed becomes a block of its own."""
        per_entry = self.formula.kind.per_entry

        def taken(name: str) -> jax.Array:
            ids = move.ids // (per_entry if name == "codes" else self.formula.block)
            return dense(moved_or_computed(self.parts[name], dataclasses.replace(move, ids=ids)))[..., None]

        formula = dataclasses.replace(self.formula, block=per_entry, axis=-1, is_odd=False, padding=0)
        values = formula(**{name: taken(name) for name in self.parts})
        later_axes = range(move.axis + move.ids.ndim, values.ndim - 1)
        is_first = jnp.expand_dims(move.ids % per_entry == 0, (*range(move.axis), *later_axes))
        return jnp.where(is_first, values[..., 0], values[..., -1])


def quantized(formula: Quantized, **parts: Value) -> Frozen:
    return Frozen(Blocks({name: Frozen.of(dense(part)) for name, part in parts.items()}, formula))
