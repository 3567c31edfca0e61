"""Compact storage whose mask varies along one axis: a frozen table, some of whose rows are in an array of their own.

A *row* is a slice along that axis. In a stack it is a layer.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import explicit_spec, with_spec
from .._jax.types import Shape
from .._rules.masks import StaticMask
from .entries import Layers
from .moves import Move, Slice, Take
from .products import Product
from .structure import Structure, Value, dense, moved_anyhow, node, static


@node
class Rows(Structure):
    table: Value  # what it has in the place of `rows` is not to be read
    rows: jax.Array
    axis: int = static()
    mask: StaticMask = static()  # along `axis`, and True where a row is in `rows`

    @property
    def shape(self) -> Shape:
        return self.table.shape

    @property
    def _places(self) -> slice | np.ndarray:
        """Of the rows in the table. Neighbours are a slice, which costs less than a gather or a scatter."""
        places = np.flatnonzero(self.mask.array)
        return slice(int(places[0]), int(places[-1]) + 1) if places[-1] - places[0] < len(places) else places

    def _at(self, axis: int) -> tuple[slice | np.ndarray, ...]:
        return (*[slice(None)] * axis, self._places)

    def dense(self) -> jax.Array:
        table = dense(self.table)
        return with_spec(lambda x, rows: x.at[self._at(self.axis)].set(rows), explicit_spec(table), table, self.rows)

    def trained_layers(self) -> list[np.ndarray]:
        return [] if self.axis else [self.mask.array]

    def moved(self, move: Move) -> Value | None:
        axis, for_rows = move.keeps(self.shape, self.axis), move.for_part(self.shape, self.rows.shape)
        if axis is not None and for_rows is not None:
            return Rows(moved_anyhow(self.table, move), for_rows.on(self.rows), axis, self.mask)
        if isinstance(move, Take):
            return self._taken(move)
        return self._sliced(move) if isinstance(move, Slice | Layers) else None

    def _taken(self, move: Take) -> jax.Array:
        slots = np.where(self.mask.array, np.cumsum(self.mask.array) - 1, -1).astype(np.int32)
        found = Take(0, move.ids, explicit_spec(move.ids)).on(jnp.asarray(slots))
        is_row = jnp.expand_dims(found >= 0, range(found.ndim, found.ndim + len(self.shape) - self.axis - 1))
        rows = dataclasses.replace(move, ids=jnp.maximum(found, 0)).on(self.rows)
        return jnp.where(is_row, rows, dense(moved_anyhow(self.table, move)))

    def _sliced(self, move: Slice | Layers) -> Value:
        mask = self.mask.array[move.start : move.stop]
        start = int(self.mask.array[: move.start].sum())
        stop = start + int(mask.sum())
        if start == stop:
            return moved_anyhow(self.table, move)
        if mask.all():
            return dataclasses.replace(move, start=start, stop=stop).on(self.rows)
        table = moved_anyhow(self.table, Slice(self.axis, move.start, move.stop))
        part = Rows(table, Slice(self.axis, start, stop).on(self.rows), self.axis, StaticMask.of(mask, mask.shape))
        return part if isinstance(move, Slice) else Layers(0, len(mask)).on(part.dense())

    def product(self, product: Product, other: jax.Array) -> jax.Array | None:
        """The table's product plus a correction. To replace a part of the result would copy all of its cotangent."""
        if not product.is_dot or (whole := product.with_value(self.table, other)) is None:
            return None
        _, labels, result = product.labels
        places, spec = np.flatnonzero(self.mask.array), explicit_spec(self.rows)
        unread = dense(moved_anyhow(self.table, Take(self.axis, jnp.asarray(places), spec)))

        def corrected(whole: jax.Array, difference: jax.Array, other: jax.Array) -> jax.Array:
            other = other[self._at(labels.index(self.axis))] if self.axis in labels else other
            part = product(difference, other, out_sharding=None)
            if self.axis not in result:
                return whole + part
            axis = result.index(self.axis)
            if not isinstance(self._places, slice):
                return whole.at[self._at(axis)].add(part)
            widths = [(0, 0)] * part.ndim
            widths[axis] = (self._places.start, whole.shape[axis] - self._places.stop)
            return whole + jnp.pad(part, widths)

        return with_spec(corrected, product.spec, whole, self.rows - unread, other)
