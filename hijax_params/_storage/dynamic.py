"""`dynamic_mask=True`: the mask is a second leaf with the value's shape, so it is sliced and sharded with it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import sharded_like
from .._jax.tracing import Tracer, is_differentiated, is_forward_mode, is_gradient_input
from .._jax.types import Booleans
from .._rules import mask_codes
from .._rules.hold import hold, is_guarded
from .._rules.masks import MaskLike, as_booleans, broadcasts
from .._rules.rules import NOTHING, Rules
from .base import Leaves, Storage


class DynamicMaskStorage(Storage):
    keys = ("value", "held")

    def with_mask(self, leaves: Leaves, rules: Rules, mask: MaskLike | None) -> tuple[Leaves, Rules]:
        raw = leaves[0]
        trainable = as_booleans(True if mask is None else mask, raw.shape)
        if isinstance(raw, jax.ShapeDtypeStruct):
            return (raw, raw.update(dtype=mask_codes.dtype_for(raw.dtype))), rules
        return (raw, sharded_like(mask_codes.encode(trainable, raw), raw)), rules

    def with_raw(self, leaves: Leaves, rules: Rules, raw: jax.Array) -> Leaves:
        return raw, mask_codes.for_dtype(leaves[1], raw.dtype)

    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        raw, codes = leaves
        if rules.frozen:
            raw = hold(raw, NOTHING)
        elif isinstance(raw, Tracer) and _fits(codes, raw):
            # Where a derivative begins, the mask must be whole. Later it may be lost without harm, as in a penalty.
            may_begin_derivative = is_gradient_input(raw) or is_forward_mode(codes)
            raw = hold(raw, codes)  # first, as `custom_gradient` looks for it on the array that was captured
            raw = mask_codes.checked(raw, codes) if may_begin_derivative else raw
        return raw, jax.lax.stop_gradient(codes) if is_differentiated(codes) else codes

    def checked(self, leaves: Leaves, rules: Rules, *, may_be_gradient: bool = False) -> Leaves:
        raw, codes = leaves
        if not _fits(codes, raw):
            return leaves
        return mask_codes.checked(raw, codes, may_be_gradient=may_be_gradient), codes

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        return leaves[0] if is_guarded(leaves[0]) else self.guard(leaves, rules)[0]

    def mask(self, leaves: Leaves, rules: Rules) -> Booleans:
        codes = leaves[1]
        if isinstance(codes, jax.ShapeDtypeStruct):
            return leaves[1].update(dtype=bool)
        if not isinstance(codes, Tracer):
            mask_codes.checked(*leaves)
        return mask_codes.trainable(jnp.asarray(codes))

    def trainable(self, leaves: Leaves, rules: Rules) -> Booleans:
        if rules.frozen:
            return NOTHING
        is_abstract = isinstance(leaves[1], jax.ShapeDtypeStruct)
        return self.mask(leaves, rules) if is_abstract else mask_codes.trainable(jnp.asarray(leaves[1]))


def _fits(codes: jax.Array, raw: jax.Array) -> bool:
    """Whether the leaves are numbers for the same entries. A map may have put anything in their place."""
    return _is_numbers(codes) and _is_numbers(raw) and broadcasts(codes.shape, raw.shape)


def _is_numbers(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)
