"""`storage="compact"`: the trainable entries are a leaf of their own, so cost follows their number.

The second leaf has the value's shape and holds the other entries, with zeros in the place of the trainable ones.
Each number is therefore in exactly one leaf.
"""

from __future__ import annotations

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.dtypes import is_integers
from .._jax.sharding import explicit_spec, lookup_spec, with_spec
from .._jax.types import Shape
from .._rules.hold import hold
from .._rules.masks import MaskLike, StaticMask
from .._rules.rules import NOTHING, Rules
from .._rules.slicing import SlicedMaskError
from .base import Leaves, Present, Storage


class _Layout:
    """Where the trainable entries are.

    The *picked* axes are the first one and those along which the mask varies. The trainable leaf has one row for
    each True of the mask over those axes, and the other axes whole: (rows, width) for a mask of rows.
    """

    def __init__(self, mask: StaticMask) -> None:
        self.value_shape = mask.value_shape
        self.shape = mask.value_shape or (1,)
        pattern = np.atleast_1d(mask.pattern)
        self.picked = tuple(axis for axis, size in enumerate(pattern.shape) if axis == 0 or size != 1)
        self.spans_first_axis = pattern.shape[0] == 1 and self.shape[0] > 1
        self.front = tuple(range(len(self.picked)))
        self.chosen = np.broadcast_to(
            pattern.reshape([pattern.shape[axis] for axis in self.picked]), [self.shape[axis] for axis in self.picked]
        )
        self.indices = tuple(index.astype(np.int32) for index in np.nonzero(self.chosen))
        whole = (size for axis, size in enumerate(self.shape) if axis not in self.picked)
        self.entries_shape = (len(self.indices[0]), *whole)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """For each index along the first axis, how many rows of the trainable leaf come before it."""
        return np.searchsorted(self.indices[0], np.arange(self.shape[0])).astype(np.int32)

    def fits(self, entries: Shape, held: Shape) -> bool:
        """Whether leaves of these shapes belong together. `shard_map` may have split the axes that are not picked."""
        held = held or (1,)
        if len(held) != len(self.shape) or any(held[axis] != self.shape[axis] for axis in self.picked):
            return False
        return entries == (len(self.indices[0]), *(size for axis, size in enumerate(held) if axis not in self.picked))

    def unfold(self, entries: jax.Array) -> jax.Array:
        """The trainable leaf with the value's rank. If the mask varies along one axis, that is the slice it selects."""
        if not self.value_shape and self.entries_shape == (1,):
            return entries[..., 0]
        if len(self.picked) == 1:
            return entries
        at, first = entries.ndim - len(self.entries_shape), self.shape[0] if self.spans_first_axis else 1
        sizes = (first, *[1] * (len(self.picked) - 2), entries.shape[at] // first)
        split = entries.reshape(*entries.shape[:at], *sizes, *entries.shape[at + 1 :])
        return jnp.moveaxis(split, [at + axis for axis in self.front], [at + axis for axis in self.picked])

    def fold(self, array: jax.Array) -> jax.Array:
        """The inverse of `unfold`."""
        if not self.value_shape and self.entries_shape == (1,):
            return array[..., None]
        if len(self.picked) == 1:
            return array
        at = array.ndim - len(self.shape)
        moved = jnp.moveaxis(array, [at + axis for axis in self.picked], [at + axis for axis in self.front])
        return moved.reshape(*moved.shape[:at], self.entries_shape[0], *moved.shape[at + len(self.picked) :])

    def _picked_first(self, dense: jax.Array) -> jax.Array:
        return jnp.moveaxis(jnp.atleast_1d(dense), self.picked, self.front)

    def gather(self, dense: jax.Array) -> jax.Array:
        """The trainable leaf. It is split along the axes that stay whole, as the value is, and not along its rows."""
        moved = self._picked_first(dense)
        spec = (None, *explicit_spec(moved)[len(self.picked) :])
        return with_spec(lambda x: x.at[self.indices].get(unique_indices=True, indices_are_sorted=True), spec, moved)

    def scatter(self, dense: jax.Array, entries: jax.Array) -> jax.Array:
        moved = _with_rows(self._picked_first(dense), self.indices, entries)
        return jnp.moveaxis(moved, self.front, self.picked).reshape(dense.shape)

    def scatter_leading(self, dense: jax.Array, entries: jax.Array) -> jax.Array:
        """`scatter`, for arrays that have further axes after the value's."""
        scatter = self.scatter
        for _ in range(dense.ndim - len(self.value_shape)):
            scatter = jax.vmap(scatter, -1, -1)
        return scatter(dense, entries)

    def rows(self, entries: jax.Array, held_rows: jax.Array, ids: jax.Array) -> jax.Array:
        """`value[ids]`, from `held_rows = held[ids]`, at a cost that follows the number of ids."""
        if not self.entries_shape[0]:
            return held_rows
        chosen = jnp.asarray(self.chosen)[ids]
        per_id = chosen.reshape(*ids.shape, int(np.prod(self.chosen.shape[1:])))
        slots = jnp.asarray(self.starts)[ids][..., None] + jnp.cumsum(per_id, -1, dtype=jnp.int32) - 1
        found = entries.at[slots.reshape(chosen.shape)].get(mode="clip")
        if ids.ndim:  # an array clamps an id that is out of range, and drops its gradient unless the id is a scalar
            in_range = jnp.ones(self.shape[0], bool).at[ids].get(mode="fill", fill_value=False)
            found = hold(found, jnp.expand_dims(in_range, range(ids.ndim, found.ndim)))
        chosen = chosen.reshape(chosen.shape + (1,) * (entries.ndim - 1))
        source, target = ([ids.ndim - 1 + axis for axis in axes[1:]] for axes in (self.front, self.picked))
        return jnp.where(jnp.moveaxis(chosen, source, target), jnp.moveaxis(found, source, target), held_rows)


def _with_rows(dense: jax.Array, indices: tuple[np.ndarray, ...], rows: jax.Array) -> jax.Array:
    def replaced(dense: jax.Array, rows: jax.Array) -> jax.Array:
        return dense.at[indices].set(rows, unique_indices=True, indices_are_sorted=True)

    spec = explicit_spec(dense)
    # Zeros that are to be filled have no split of their own, and take that of the rows.
    return with_spec(replaced, spec if any(spec) else (*[None] * len(indices), *explicit_spec(rows)[1:]), dense, rows)


_LAYOUTS: weakref.WeakKeyDictionary[StaticMask, _Layout] = weakref.WeakKeyDictionary()


def _layout(rules: Rules) -> _Layout:
    assert rules.mask is not None
    if rules.mask not in _LAYOUTS:
        _LAYOUTS[rules.mask] = _Layout(rules.mask)
    return _LAYOUTS[rules.mask]


class CompactStorage(Storage):
    keys = ("trainable", "held")
    packs_trainable = True

    def pack(self, raw: jax.Array, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        if mask is None:
            raise ValueError(
                'storage="compact" keeps the entries that a mask selects apart, but there is no mask. '
                'Pass mask=, or use storage="array".'
            )
        rules = rules.replace(mask=StaticMask.of(mask, raw.shape))
        # `custom_gradient` finds a mask as a hold on the array that its function captured.
        held = hold(raw, rules.replace(frozen=False).trainable(raw))
        return self.with_raw((), rules, held), rules

    def with_raw(self, leaves: Leaves, rules: Rules, raw: jax.Array) -> Leaves:
        layout = _layout(rules)
        if isinstance(raw, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(layout.entries_shape, raw.dtype), raw
        assert rules.mask is not None
        return layout.gather(raw), jnp.where(rules.mask.pattern, 0, raw)

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        return self.pack(self.unpack(leaves, rules), rules, mask)

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        return hold(leaves[0], NOTHING if rules.frozen else None), hold(leaves[1], NOTHING)

    def like(self, leaves: Leaves) -> jax.Array:
        return leaves[1]

    def unpack(self, leaves: Leaves, rules: Rules) -> jax.Array:
        (entries, held), layout = leaves, _layout(rules)
        if isinstance(held, jax.ShapeDtypeStruct):
            return leaves[1]
        if not jax.tree_util.all_leaves(leaves):  # a Hessian: each of its leaves has this Param's axes first
            return jax.tree.map(layout.scatter_leading, held, entries)
        stacked = held.ndim - len(layout.value_shape)  # by vmap, or in a Jacobian
        if stacked < 0 or not layout.fits(entries.shape[stacked:], held.shape[stacked:]):
            assert rules.mask is not None
            raise SlicedMaskError.of(rules.mask, held.shape)
        scatter = layout.scatter
        for _ in range(stacked):
            scatter = jax.vmap(scatter)
        return scatter(held, entries)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return self.unpack(self.guard(leaves, rules), rules)

    def _whole(self, leaves: Leaves, rules: Rules) -> bool:
        return leaves[1].ndim > 0 and _layout(rules).fits(leaves[0].shape, leaves[1].shape)

    def take(self, leaves: Leaves, rules: Rules, index: object, present: Present) -> jax.Array | None:
        ids, *rest = index if isinstance(index, tuple) and index else (index,)
        if not (is_integers(ids) and all(isinstance(part, slice) or part is ... for part in rest)):
            return None
        if not self._whole(leaves, rules):
            return None
        entries, held = self.guard(leaves, rules)
        ids = jnp.asarray(ids)
        constrain = rules.constraint.forward if rules.constraint else lambda rows: rows

        def look_up(entries: jax.Array, held: jax.Array, ids: jax.Array) -> jax.Array:
            return _layout(rules).rows(entries, hold(constrain(held[ids]), NOTHING), ids)

        spec = lookup_spec(held, ids)
        rows = with_spec(look_up, spec, present(entries), jnp.asarray(held), ids)
        return rows[(*[slice(None)] * ids.ndim, *rest)]

    def matmul(self, leaves: Leaves, rules: Rules, other: ArrayLike, present: Present) -> jax.Array | None:
        layout = _layout(rules)
        is_row_masked_matrix = len(layout.shape) == 2 and layout.picked == (0,) and self._whole(leaves, rules)
        if not is_row_masked_matrix or rules.constraint is not None or getattr(other, "ndim", 0) not in (1, 2):
            return None
        entries, held = self.guard(leaves, rules)
        # The same operator as on the dense table, with the trainable rows of the product replaced.
        return _with_rows(jnp.matmul(held, other), layout.indices, present(entries) @ other)

    def trained(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return leaves[0]

    def to_trained(self, raw: jax.Array, rules: Rules) -> jax.Array:
        return _layout(rules).gather(raw)

    def from_trained(self, trained: jax.Array, rules: Rules) -> jax.Array:
        layout = _layout(rules)
        return layout.scatter(jnp.zeros(layout.value_shape, trained.dtype), trained)

    def unfolded(self, trained: jax.Array, rules: Rules) -> jax.Array:
        return _layout(rules).unfold(trained)

    def folded(self, array: jax.Array, rules: Rules) -> jax.Array:
        return _layout(rules).fold(array)
