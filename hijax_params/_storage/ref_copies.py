"""A record of which ref Params are copies of one another.

A new flag or mask makes a copy of a ref Param, so that a frozen result stays as it is. `Trainer` uses this record to
rejoin a copy with its original, and to notice a loss that reads the wrong one. All references here are weak.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import jax

from .._jax.tracing import Tracer
from .base import Leaves


class _Record(NamedTuple):
    family: object  # the same for a Param and all its copies
    flags: weakref.ref[Any]
    source: weakref.ref[Any] | None


_RECORDS: dict[int, _Record] = {}  # by the id of the value's Ref, for as long as that lives


def copied(leaves: Leaves) -> Leaves:
    """New Refs with the contents of these."""
    value, flags = (jax.new_ref(ref[...]) for ref in leaves)
    if not isinstance(value, Tracer):
        source = _RECORDS.get(id(leaves[0])) or _record(leaves, object(), None)
        _record((value, flags), source.family, weakref.ref(leaves[0]))
    return value, flags


def _record(leaves: Leaves, family: object, source: weakref.ref[Any] | None) -> _Record:
    weakref.finalize(leaves[0], _RECORDS.pop, id(leaves[0]))
    return _RECORDS.setdefault(id(leaves[0]), _Record(family, weakref.ref(leaves[1]), source))


def source_of(value: object) -> Any:
    """The Ref that the Ref `value` was copied from, or None."""
    record = _RECORDS.get(id(value))
    return record.source() if record and record.source else None


def family_of(value: object) -> object:
    """Equal for a Ref and its copies, and None if it has nothing to do with any."""
    return _RECORDS[id(value)].family if id(value) in _RECORDS else None


def flags_of(value: object) -> Any:
    """The Ref of flags beside a Ref that has a family, or None if that is gone."""
    return _RECORDS[id(value)].flags()
