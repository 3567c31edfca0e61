"""Traced leaves that have been through their storage's guard, so that unflattening them again keeps the same objects.

A second guard would be harmless, but `eqx.tree_at` raises unless an identity map keeps the very leaves of a tree, and
the loops of diffrax and Optimistix call it.
"""

from __future__ import annotations

import operator
import weakref

import jax

from .._jax.tracing import Tracer, current_trace
from .._rules.rules import Rules
from .._storage import Leaves, storage_for

_GUARDED: weakref.WeakValueDictionary[tuple[object, ...], jax.Array] = weakref.WeakValueDictionary()


def _keys(leaves: Leaves, rules: Rules) -> list[tuple[object, ...]]:
    return [(rules, id(current_trace()), *map(id, leaves), position) for position in range(len(leaves))]


def is_known(leaves: Leaves, rules: Rules) -> bool:
    """Whether `once` has returned these very leaves, for these rules and in this trace."""
    return all(_GUARDED.get(key, key) is leaf for key, leaf in zip(_keys(leaves, rules), leaves, strict=True))


def once(leaves: Leaves, rules: Rules) -> Leaves:
    """The guarded leaves."""
    if isinstance(leaves[0], Tracer) and is_known(leaves, rules):
        return leaves
    new = storage_for(rules).guard(leaves, rules)
    is_changed = isinstance(new[0], Tracer) and any(map(operator.is_not, new, leaves))
    if is_changed and all(isinstance(leaf, jax.Array) for leaf in new):
        _GUARDED.update(zip(_keys(new, rules), new, strict=True))
    return new
