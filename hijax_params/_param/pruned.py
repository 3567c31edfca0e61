"""Noticing that a map has moved the zeros of a pruned Param away from its static mask, which cannot follow them."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer, primal_of
from .._rules.rules import Rules


def check_zeros(leaf: object, rules: Rules) -> None:
    """Raise if `leaf` is concrete, and has as many zeros as were pruned but in other places.

    Noise or decay on pruned entries leaves fewer zeros, and is no error.
    """
    leaf, mask = primal_of(leaf), rules.mask
    if mask is None or not _is_at_hand(leaf) or leaf.shape != mask.value_shape:
        return
    zeros = np.asarray(leaf) == 0
    if np.count_nonzero(zeros) == zeros.size - mask.count and np.any(zeros & mask.pattern):
        raise ValueError(
            "the zeros of this pruned Param are no longer where its mask holds them. A static mask cannot follow a "
            "jax.tree.map that reorders entries, such as a transpose or w[::-1]. Before that map, make the mask data "
            "with hp.wrap(tree, where, dynamic_mask=True), or prune after it."
        )


def _is_at_hand(leaf: object) -> bool:
    if isinstance(leaf, Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return False
    is_local = isinstance(leaf, np.ndarray) or (not leaf.is_deleted() and leaf.is_fully_addressable)
    return is_local and jnp.issubdtype(leaf.dtype, jnp.inexact)
