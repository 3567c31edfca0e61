"""`storage="compact"`: the trainable entries are a leaf of their own, so cost follows their number.

The second leaf has the value's shape and holds the other entries, with zeros in the place of the trainable ones.
Each number is therefore in exactly one leaf.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import explicit_spec, with_spec
from .._jax.types import Shape
from .._rules.hold import hold
from .._rules.masks import MaskLike, StaticMask
from .._rules.rules import NOTHING, Rules
from .._rules.slicing import SlicedMaskError
from .base import Leaves, Storage


class Layout:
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
        return _over(dense.ndim - len(self.value_shape), self.scatter, -1)(dense, entries)


def _over(count: int, function: Callable[..., jax.Array], axis: int = 0) -> Callable[..., jax.Array]:
    """`function`, mapped over `count` further axes at the front, or at the back if `axis` is -1."""
    for _ in range(count):
        function = jax.vmap(function, axis, axis)
    return function


def _with_rows(dense: jax.Array, indices: tuple[np.ndarray, ...], rows: jax.Array) -> jax.Array:
    def replaced(dense: jax.Array, rows: jax.Array) -> jax.Array:
        return dense.at[indices].set(rows, unique_indices=True, indices_are_sorted=True)

    spec = explicit_spec(dense)
    # Zeros that are to be filled have no split of their own, and take that of the rows.
    return with_spec(replaced, spec if any(spec) else (*[None] * len(indices), *explicit_spec(rows)[1:]), dense, rows)


_LAYOUTS: weakref.WeakKeyDictionary[StaticMask, Layout] = weakref.WeakKeyDictionary()


def layout_of(rules: Rules) -> Layout:
    assert rules.mask is not None
    if rules.mask not in _LAYOUTS:
        _LAYOUTS[rules.mask] = Layout(rules.mask)
    return _LAYOUTS[rules.mask]


class _Packed(Leaves):
    """Traced leaves, with the array that they were made from. Another mask must start from that, which is not held."""

    raw: jax.Array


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
        return self.with_raw((), rules, raw), rules

    def with_raw(self, leaves: Leaves, rules: Rules, raw: jax.Array) -> Leaves:
        layout = layout_of(rules)
        stack = raw.shape[: raw.ndim - len(layout.value_shape)]
        if isinstance(raw, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((*stack, *layout.entries_shape), raw.dtype), raw
        trainable = rules.replace(frozen=False).trainable(raw)
        assert trainable is not None  # this storage has a mask
        held = hold(raw, trainable)  # `custom_gradient` finds a mask as a hold on the array that its function captured
        leaves = _over(len(stack), layout.gather)(held), jnp.where(trainable, 0, held)
        if held is not raw:
            leaves = _Packed(leaves)
            leaves.raw = raw
        return leaves

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        return self.pack(self.unpack(leaves, rules), rules, mask)

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        return hold(leaves[0], NOTHING if rules.frozen else None), hold(leaves[1], NOTHING)

    def like(self, leaves: Leaves) -> jax.Array:
        return leaves[1]

    def unpack(self, leaves: Leaves, rules: Rules) -> jax.Array:
        if isinstance(leaves, _Packed):
            return leaves.raw
        (entries, held), layout = leaves, layout_of(rules)
        if isinstance(held, jax.ShapeDtypeStruct):
            return leaves[1]
        if not jax.tree_util.all_leaves(leaves):  # a Hessian: each of its leaves has this Param's axes first
            return jax.tree.map(layout.scatter_leading, held, entries)
        stacked = held.ndim - len(layout.value_shape)  # by vmap, or in a Jacobian
        if stacked < 0 or not layout.fits(entries.shape[stacked:], held.shape[stacked:]):
            assert rules.mask is not None
            raise SlicedMaskError.of(rules.mask, held.shape)
        return _over(stacked, layout.scatter)(held, entries)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return self.unpack(self.guard(leaves, rules), rules)

    def trained(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return leaves[0]

    def to_trained(self, raw: jax.Array, rules: Rules) -> jax.Array:
        return layout_of(rules).gather(raw)

    def from_trained(self, trained: jax.Array, rules: Rules) -> jax.Array:
        layout = layout_of(rules)
        return layout.scatter(jnp.zeros(layout.value_shape, trained.dtype), trained)

    def unfolded(self, trained: jax.Array, rules: Rules) -> jax.Array:
        return layout_of(rules).unfold(trained)

    def folded(self, array: jax.Array, rules: Rules) -> jax.Array:
        return layout_of(rules).fold(array)
