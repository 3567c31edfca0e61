"""The interface of a storage. The defaults suit one whose only leaf is the value and whose rules are all static.

A storage holds no data: its methods take a Param's leaves and rules. It handles raw numbers only, and Param adds hooks
and constraints. The methods that make or change leaves return them before `guard` has seen them.
"""

from __future__ import annotations

import abc
from typing import Any

import jax

from .._jax.types import Booleans
from .._rules import slicing
from .._rules.masks import MaskLike, StaticMask
from .._rules.rules import Rules

Leaves = tuple[Any, ...]  # arrays, or whatever `jax.tree.map` has put there: None, norms, Jacobians, other Params


class Storage(abc.ABC):
    keys: tuple[str, ...] = ("value",)  # the names of the leaves in key paths
    packs_trainable = False  # whether the trainable entries are a leaf of their own, which needs a static mask

    @abc.abstractmethod
    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        """Leaves through which no derivative reaches a held entry."""

    @abc.abstractmethod
    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        """The raw numbers in the value's shape, with no derivative at held entries."""

    def unpack(self, leaves: Leaves, rules: Rules) -> jax.Array:
        """The same, with no rule added to them."""
        return leaves[0]

    def like(self, leaves: Leaves) -> jax.Array:
        """A leaf with the shape, dtype and sharding of the value."""
        return leaves[0]

    def refs(self, leaves: Leaves) -> Leaves:
        """The Refs that assignments go to, the value's first. With none, they go to the Param object."""
        return ()

    def pack(self, raw: jax.Array, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        """Lay out `raw`. `mask` is as the user gave it, and `rules` has no mask yet."""
        return self.with_mask((raw,), rules, mask)

    def with_raw(self, leaves: Leaves, rules: Rules, raw: jax.Array) -> Leaves:
        """The leaves for new numbers in the same shape."""
        return (raw,)

    def with_frozen(self, leaves: Leaves, rules: Rules, frozen: bool) -> tuple[Leaves, Rules]:
        return leaves, rules.replace(frozen=frozen)

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        return leaves, rules.replace(mask=None if mask is None else StaticMask.of(mask, self.like(leaves).shape))

    def copied(self, leaves: Leaves) -> Leaves:
        """Leaves with the same numbers, for a Param that is to have another flag or mask."""
        return leaves

    def checked(self, leaves: Leaves, rules: Rules, *, may_be_gradient: bool = False) -> Leaves:
        """The leaves, for code that relies on a mask that is one of them. See `mask_codes.checked`."""
        return leaves

    def frozen(self, leaves: Leaves, rules: Rules) -> bool:
        return rules.frozen

    def mask(self, leaves: Leaves, rules: Rules) -> Booleans | None:
        """The mask as it was given, or the part of it that belongs to this slice or block of the value."""
        if rules.mask is None:
            return None
        like = self.like(leaves)
        is_whole = not hasattr(like, "shape") or slicing.is_whole(rules.mask, like.shape)
        return rules.mask.array if is_whole else slicing.require(rules.mask, like)

    def trainable(self, leaves: Leaves, rules: Rules) -> Booleans | None:
        """Booleans that broadcast against the value, or None if nothing is held."""
        return rules.trainable(self.like(leaves))

    def flatten(self, leaves: Leaves, rules: Rules) -> Leaves:
        """The leaves that flattening gives. Only for the hijax and ref storages do they depend on the caller."""
        return leaves

    def trained(self, leaves: Leaves, rules: Rules) -> jax.Array:
        """The array that an optimizer updates: the numbers of the first leaf."""
        return self.unpack(leaves, rules)

    def to_trained(self, raw: jax.Array, rules: Rules) -> jax.Array:
        """From the value's shape to that of `trained`."""
        return raw

    def from_trained(self, trained: jax.Array, rules: Rules) -> jax.Array:
        """The inverse of `to_trained`, with zeros at the entries that it drops."""
        return trained

    def unfolded(self, trained: jax.Array, rules: Rules) -> jax.Array:
        """`trained` with the rank of the value, which the masks and labels of optimizers go by."""
        return trained

    def folded(self, array: jax.Array, rules: Rules) -> jax.Array:
        return array
