"""`storage="array"`: one ordinary leaf. The other storages override what they do differently.

A storage holds no data: its methods take a Param's leaves and rules. It deals in raw numbers, and knows nothing of
hooks and constraints.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _compat
from .._hold import hold, is_guarded
from .._masks import StaticMask
from .._rules import Rules

Leaves = tuple[Any, ...]
Present = Callable[[Any], Any]  # from raw numbers to what the model sees


class ArrayStorage:
    keys: tuple[str, ...] = ("value",)  # the names of the leaves in key paths
    packs_trainable = False  # whether the trainable entries are a leaf of their own, which needs a static mask
    in_place = False  # whether assignments go to a Ref, and not to the Param object

    # Making and changing. These return leaves that `guard` has yet to see.

    def pack(self, raw: Any, rules: Rules, mask: Any) -> tuple[Leaves, Rules]:
        """Lay out `raw`. `mask` is as the user gave it, and `rules` has no mask yet."""
        return self.with_mask((raw,), rules, mask)

    def with_raw(self, leaves: Leaves, rules: Rules, raw: Any) -> Leaves:
        return (raw, *leaves[1:])

    def with_frozen(self, leaves: Leaves, rules: Rules, frozen: bool) -> tuple[Leaves, Rules]:
        return leaves, rules.replace(frozen=frozen)

    def with_mask(self, leaves: Leaves, rules: Rules, mask: Any) -> tuple[Leaves, Rules]:
        return leaves, rules.replace(mask=None if mask is None else StaticMask.of(mask, self.like(leaves).shape))

    def fork(self, leaves: Leaves) -> Leaves:
        """Leaves with the same numbers, for a Param whose flag and mask will change on their own."""
        return leaves

    # Where the rule goes in.

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        """Leaves through which no derivative reaches a held entry."""
        return (self._held(leaves[0], leaves, rules), *leaves[1:])

    def flatten(self, leaves: Leaves) -> Leaves:
        return leaves

    def unflatten(self, leaves: Leaves, rules: Rules) -> Leaves:
        """The leaves may be anything here: None, norms, Jacobians, other Params."""
        tracers = [leaf for leaf in leaves if isinstance(leaf, _compat.Tracer)]
        if not (tracers and all(map(_compat.is_live, tracers))):
            return leaves
        # What a transform passes in or out was guarded before. What `tree.map` or `unravel` puts in may not have been.
        if not any(map(_compat.is_differentiated, tracers)) and _compat.tree_caller() not in ("user", "tree_map"):
            return leaves
        if _compat.is_gradient_input(leaves[0]):
            self.trainable(leaves, rules)  # a mask that vmap or scan has sliced away must not pass for no mask
        return self.guard(leaves, rules)

    def _held(self, x: Any, leaves: Leaves, rules: Rules) -> Any:
        return hold(x, self.trainable(leaves, rules, strict=False)) if isinstance(x, _compat.Tracer) else x

    # Reading.

    def like(self, leaves: Leaves) -> Any:
        """A leaf with the shape, dtype and sharding of the value."""
        return leaves[0]

    def frozen(self, leaves: Leaves, rules: Rules) -> Any:
        return rules.frozen

    def mask(self, leaves: Leaves, rules: Rules) -> Any | None:
        return None if rules.mask is None else rules.mask.array

    def trainable(self, leaves: Leaves, rules: Rules, *, strict: bool = True) -> Any | None:
        """Booleans that broadcast against the value, or None if nothing is held."""
        return rules.trainable(self.like(leaves), strict=strict)

    def unpack(self, leaves: Leaves, rules: Rules) -> Any:
        """The raw numbers in the value's shape, with no rule added to them."""
        return leaves[0]

    def raw(self, leaves: Leaves, rules: Rules) -> Any:
        # A differentiation tracer was guarded on its way in. Any other may be differentiated later.
        return leaves[0] if is_guarded(leaves[0]) else self._held(leaves[0], leaves, rules)

    def take(self, leaves: Leaves, rules: Rules, index: Any, present: Present) -> Any | None:
        """`value[index]`, if this storage has a cheaper way to it than the whole value."""
        return None

    def matmul(self, leaves: Leaves, rules: Rules, other: Any, present: Present) -> Any | None:
        """`value @ other`, likewise."""
        return None

    # What an optimizer works on.

    def trained(self, leaves: Leaves, rules: Rules) -> Any:
        """The array that an optimizer updates: the numbers of the first leaf."""
        return self.unpack(leaves, rules)

    def to_trained(self, raw: Any, rules: Rules) -> Any:
        """From the value's shape to that of `trained`."""
        return raw

    def from_trained(self, trained: Any, rules: Rules) -> Any:
        """The inverse of `to_trained`, with zeros at the entries that it drops."""
        return trained
