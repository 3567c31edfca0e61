"""Codes and scales, which follow each move that leaves their blocks whole. They are the source of a Frozen."""

from __future__ import annotations

import dataclasses

import jax

from .._jax.types import Shape
from ..derived._quantize import Quantized
from .entries import Shard
from .frozen import Frozen
from .moves import Move, Take
from .structure import Structure, Value, dense, moved_anyhow, node, static


@node
class Blocks(Structure):
    codes: Value
    scales: Value
    formula: Quantized = static()

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    def dense(self) -> jax.Array:
        return self.formula(dense(self.codes), dense(self.scales))

    def moved(self, move: Move) -> Blocks | None:
        shape, block = self.shape, self.formula.block
        before = self.formula.axis + len(shape)
        axis, for_scales = move.keeps(shape, before), move.for_part(shape, self.scales.shape)
        if axis is None and isinstance(move, Shard) and move.shape(shape)[before] % block == 0:
            axis = before
        if axis is None and isinstance(move, Take) and len(move.shape(shape)):  # each entry takes its scale along
            axis, for_scales, block = 0, dataclasses.replace(move, ids=move.ids // block), 1
        if axis is None or for_scales is None:
            return None
        formula = dataclasses.replace(self.formula, axis=axis - len(move.shape(shape)), block=block)
        return Blocks(moved_anyhow(self.codes, move), moved_anyhow(self.scales, for_scales), formula)


def quantized(formula: Quantized, codes: Value, scales: Value) -> Frozen:
    return Frozen(Blocks(Frozen.of(dense(codes)), Frozen.of(dense(scales)), formula))
