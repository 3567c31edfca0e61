"""Compact storage: a frozen table, some of whose entries are in an array of their own.

If the mask varies along one axis, a *row* is a slice along that axis. In a stack it is a layer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import explicit_spec, with_spec
from .._jax.types import Shape
from .._rules.hold import select
from .._rules.masks import StaticMask
from .._rules.rules import Rules
from .._storage.compact import layout_of
from .body_moves import Layers
from .moves import Move, Slice, Take
from .nodes import node, static
from .products import Product
from .structure import Structure, Value, dense, moved_or_computed, multiplied


@node
class Rows(Structure):
    table: Value  # its entries in the place of `rows` are arbitrary, and must not reach a result
    rows: jax.Array
    axis: int = static()
    mask: StaticMask = static()  # along `axis`, and True where a row is in `rows`

    @property
    def shape(self) -> Shape:
        return self.table.shape

    @property
    def _places(self) -> slice | np.ndarray:
        """Where the rows are in the table. Adjacent rows give a slice, which costs less than a gather or a scatter."""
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
            return Rows(moved_or_computed(self.table, move), for_rows.on(self.rows), axis, self.mask)
        if isinstance(move, Take):
            return self._taken(move)
        return self._sliced(move) if isinstance(move, Slice | Layers) else None

    def _taken(self, move: Take) -> jax.Array:
        places = range(self.axis, self.axis + move.ids.ndim)
        table, rows = dense(moved_or_computed(self.table, move)), jnp.moveaxis(self.rows, self.axis, 0)
        return _looked_up(table, rows, self.mask.array, move, places)

    def _sliced(self, move: Slice | Layers) -> Value:
        mask = self.mask.array[move.start : move.stop]
        start = int(self.mask.array[: move.start].sum())
        stop = start + int(mask.sum())
        if start == stop:
            return moved_or_computed(self.table, move)
        if mask.all():
            return dataclasses.replace(move, start=start, stop=stop).on(self.rows)
        table = moved_or_computed(self.table, Slice(self.axis, move.start, move.stop))
        part = Rows(table, Slice(self.axis, start, stop).on(self.rows), self.axis, StaticMask.of(mask, mask.shape))
        return part if isinstance(move, Slice) else Layers(0, len(mask)).on(part.dense())

    def product(self, product: Product, other: jax.Array) -> jax.Array | None:
        """The table's product where the mask is False, and that of the rows where it is True.

        What the table has under the rows is selected away. A map may have made it large, so subtracting it would round
        the rows away.
        """
        if not product.is_dot:
            return None
        _, labels, result = product.labels

        def without_rows(x: jax.Array, axis: int) -> jax.Array:
            is_row = self.mask.array.reshape(-1, *[1] * (x.ndim - axis - 1))
            return select(jax.lax.broadcast_to_rank(~is_row, x.ndim), x)

        is_summed = self.axis not in result
        whole = multiplied(self.table, product, without_rows(other, labels.index(self.axis)) if is_summed else other)

        def joined(whole: jax.Array, rows: jax.Array, other: jax.Array) -> jax.Array:
            other = other[self._at(labels.index(self.axis))] if self.axis in labels else other
            part = product(rows, other, out_sharding=None)
            if is_summed:
                return whole + part
            axis = result.index(self.axis)
            if not isinstance(self._places, slice):
                return without_rows(whole, axis).at[self._at(axis)].add(part)
            widths = [(0, 0)] * part.ndim
            widths[axis] = (self._places.start, whole.shape[axis] - self._places.stop)
            return without_rows(whole, axis) + jnp.pad(part, widths)

        return None if whole is None else with_spec(joined, product.spec, whole, self.rows, other)


@node
class Entries(Structure):
    """A compact Param with a constraint, or whose mask is not one of rows. Only a lookup along axis 0 is cheap."""

    table: jax.Array  # before the constraint, which a lookup applies to its own rows alone
    entries: jax.Array
    rules: Rules = static()

    @property
    def shape(self) -> Shape:
        return self.table.shape

    def _constrained(self, raw: jax.Array) -> jax.Array:
        return raw if self.rules.constraint is None else self.rules.constraint.forward(raw)

    def dense(self) -> jax.Array:
        return layout_of(self.rules).scatter(self._constrained(self.table), self.entries)

    def moved(self, move: Move) -> jax.Array | None:
        if not isinstance(move, Take) or move.axis:
            return None
        layout, count = layout_of(self.rules), move.ids.ndim
        places = [*range(count), *(count - 1 + axis for axis in layout.picked[1:])]
        return _looked_up(self._constrained(move.on(self.table)), self.entries, layout.chosen, move, places)


def _looked_up(held: jax.Array, entries: jax.Array, chosen: np.ndarray, move: Take, places: Sequence[int]) -> jax.Array:
    """`held`, the result of `move` on the table, with the trainable entries put in. The cost follows the ids.

    `entries` has a row for each True of `chosen`, whose first axis the ids index. The axes of the ids, and then the
    other axes of `chosen`, are at `places` in the result.
    """
    counts = chosen.reshape(len(chosen), -1).sum(1, dtype=np.int32)

    def put_in(held: jax.Array, entries: jax.Array, ids: jax.Array) -> jax.Array:
        is_entry = jnp.asarray(chosen)[ids]
        within = jnp.cumsum(is_entry.reshape(*ids.shape, chosen[0].size), -1, dtype=jnp.int32) - 1
        slots = jnp.asarray(np.cumsum(counts, dtype=np.int32) - counts)[ids][..., None] + within
        found = jnp.take(entries, slots.reshape(is_entry.shape), 0, mode="clip")
        is_entry = jnp.expand_dims(is_entry, range(is_entry.ndim, found.ndim))
        is_entry, found = (jnp.moveaxis(x, range(len(places)), places) for x in (is_entry, found))
        return jnp.where(is_entry, found, held)

    return with_spec(put_in, move.spec, held, entries, move.ids) if len(entries) else held
