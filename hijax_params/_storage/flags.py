"""The Ref of flags of a ref Param, and which of those govern one value.

`hp.freeze` gives a *fork*: new flags for the same value. A fork that holds an entry promises that it stays, so a
Trainer must not move it through other flags. Exempt are the flags that the Trainer's were forked from, which are the
same model under its earlier rules, and those of another Trainer, which only say what that one may move.
"""

from __future__ import annotations

import dataclasses
import gc
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from .._jax import tracing
from .base import Leaves

MASKED_OUT, FROZEN, HAS_MASK = np.uint8(1), np.uint8(2), np.uint8(4)


@dataclasses.dataclass(eq=False)
class _Member:
    flags: weakref.ref[jax.Array]
    family: weakref.WeakSet[_Member]  # all that govern the same value
    made: int = 0
    ancestors: frozenset[int] = frozenset()  # when each was made
    is_a_trainers: bool = False


_MEMBERS: dict[int, _Member] = {}  # by the id of the flags, for as long as they live
_COMPILED = weakref.WeakSet[_Member]()  # those through which a compiled step trains
_SERIAL = itertools.count(1)


def _register(flags: jax.Array, member: _Member) -> _Member:
    member.family.add(member)
    if not isinstance(flags, tracing.Tracer):
        _MEMBERS[id(flags)] = member
        weakref.finalize(flags, _MEMBERS.pop, id(flags))
    return member


def _member(leaves: Leaves) -> _Member:
    return _MEMBERS.get(id(leaves[1])) or _register(leaves[1], _Member(weakref.ref(leaves[1]), weakref.WeakSet()))


def forked(leaves: Leaves) -> Leaves:
    flags: Any = jax.new_ref(leaves[1][...])
    if not isinstance(flags, tracing.Tracer):
        source = _member(leaves)
        living = source.ancestors & {member.made for member in source.family}
        _register(flags, _Member(weakref.ref(flags), source.family, next(_SERIAL), living | {source.made}))
    return leaves[0], flags


def is_superseded(leaves: Leaves, by: Iterable[object]) -> bool:
    """Whether one of the Refs `by` holds flags for the same value that were made later."""
    ours = _member(leaves)
    newer = [member.flags() for member in ours.family if member.made > ours.made]
    return bool(newer) and not {id(flags) for flags in newer if flags is not None}.isdisjoint(map(id, by))


def note_trainer(leaves: Leaves) -> None:
    _member(leaves).is_a_trainers = True


def note_step(leaves: Leaves) -> None:
    if _is_staging():
        _COMPILED.add(_member(leaves))


def note_change(leaves: Leaves) -> None:
    """Have a compiled step traced again if it would now move what a fork holds, so that it can refuse.

    The program cannot refuse by itself: an error at run time would destroy the Refs that it writes.
    """
    family = _MEMBERS[id(leaves[1])].family if id(leaves[1]) in _MEMBERS else ()
    if not _is_staging() and any(member in _COMPILED and _moves_a_fork(member) for member in family):
        _COMPILED.clear()
        jax.clear_caches()


def moves_a_fork(leaves: Leaves) -> bool:
    """Whether training through these flags would move an entry that a fork holds."""
    if not _moves_a_fork(_member(leaves)):
        return False
    gc.collect()  # a model that nobody uses any more may be waiting in a cycle
    return _moves_a_fork(_member(leaves))


def _moves_a_fork(ours: _Member) -> bool:
    forks = [m for m in ours.family if not (m is ours or m.is_a_trainers or m.made in ours.ancestors)]
    return any(np.any(_held(fork) & ~_held(ours)) for fork in forks)


def _held(member: _Member) -> np.ndarray:
    if (flags := member.flags()) is None:
        return np.zeros((), bool)
    with jax.core.eval_context():
        return np.asarray(flags[...]) & (MASKED_OUT | FROZEN) != 0


def _is_staging() -> bool:
    return tracing.staging_trace(tracing.current_trace()) is not None
