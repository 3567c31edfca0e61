"""Releasing a Param inside the trace that held it.

A Param keeps its leaves as they were before its rules, so a release undoes a hold. A map or a transform makes a new
Param from the held leaves, which are then *cut* off from their derivative for good. Releasing that Param must raise, as
it would otherwise get a gradient of zero.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from .._jax.tracing import outwards, trace_of
from .._rules.hold import refuse_derivative
from .._rules.rules import Rules
from .._storage import Leaves

# For each running trace, the rules that were set inside it and hold something.
_HELD_INSIDE: weakref.WeakKeyDictionary[object, set[Rules]] = weakref.WeakKeyDictionary()

_MESSAGE = (
    "a Param was frozen or masked inside this derivative, went through jax.tree.map, jit or a loop, and is released "
    "now. Its gradient was cut on the way and cannot come back. Release it before that call, or use hp.map."
)


class Cut(Leaves):
    """Leaves that were held inside a trace that is still running, and then taken out of their Param."""


def note_rules(leaves: Leaves, rules: Rules) -> None:
    """Call this when `leaves` get `rules` that they did not have."""
    if (rules.frozen or rules.mask or rules.dynamic_mask) and (trace := trace_of(leaves[0])):
        _HELD_INSIDE.setdefault(trace, set()).add(rules)


def is_cut(leaves: Leaves, rules: Rules) -> bool:
    return bool(_HELD_INSIDE) and any(rules in _HELD_INSIDE.get(trace, ()) for trace in outwards(trace_of(leaves[0])))


def cut_like(source: Leaves, leaves: Leaves) -> Leaves:
    """`leaves`, whose numbers come from `source`, marked as that is."""
    return Cut(leaves) if isinstance(source, Cut) else leaves


def source_for(leaves: Leaves, rules: Rules, changes: Mapping[str, object]) -> Leaves:
    """The leaves to apply these changes of `rules` to."""
    releases = (rules.frozen and not changes.get("frozen", True)) or ("mask" in changes and not rules.frozen)
    return (refuse_derivative(leaves[0], _MESSAGE), *leaves[1:]) if releases and isinstance(leaves, Cut) else leaves
