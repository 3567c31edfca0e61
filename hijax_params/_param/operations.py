"""What the layers above need of a Param beyond its public members. None of it depends on knowing a storage."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, Unpack

import jax

from .._jax.tracing import is_ref
from .._jax.types import Booleans
from .._rules.rules import Rules
from .._storage import Leaves
from . import projection, pruned
from .options import Options
from .param import Param, from_leaves


def rules_of(leaf: object) -> Rules:
    """The static rules of a Param, or those of a bare array. A ref Param's flag and mask are not among them."""
    return leaf._rules if isinstance(leaf, Param) else Rules.of()


def like(param: Param) -> jax.Array:
    """The leaf with the shape, dtype and sharding of the value, or whatever a map has put in its place."""
    return param._storage.like(param._leaves)


def pattern_of(param: Param) -> Booleans | None:
    """`param.trainable` before it is broadcast, or None if nothing is held. Pass a Param that is `checked`."""
    return param._storage.trainable(param._leaves, param._rules)


def refs_of(leaf: object) -> Leaves:
    """The Refs through which a Param or a bare Ref changes in place, the value's first. Empty for anything else."""
    if isinstance(leaf, Param):
        return leaf._storage.refs(leaf._leaves)
    return (leaf,) if is_ref(leaf) else ()


def view_of(leaf: object) -> Hashable | None:
    """Equal for ref Params that are one: with the same numbers, flag, mask and rules. None for anything else."""
    return (*map(id, refs), leaf._rules) if isinstance(leaf, Param) and (refs := refs_of(leaf)) else None


def by_value(param: Param) -> Param:
    """A copy that can be differentiated and can leave a trace, which a Ref cannot."""
    return param.replace(storage="array") if refs_of(param) else copy.copy(param)


def map_leaves(function: Callable[[Any], object], param: Param) -> Param:
    """As `jax.tree.map`, on the leaves just as they are stored."""
    return from_leaves(param._rules, tuple(map(function, param._leaves)))


def edited(param: Param, edit: Callable[[jax.Array], jax.Array]) -> Param:
    """`param` with `edit(numbers)` as its `.raw`. The numbers are not held yet, so `edit` must not mix entries."""
    return param._edited(edit)


def trained(param: Param) -> jax.Array:
    """The array that an optimizer updates. With compact storage it has the trainable entries only."""
    return param._storage.trained(param._leaves, param._rules)


def with_trained(param: Param, array: object, other: Callable[[Any], object] = lambda leaf: leaf) -> Param:
    """`param` with `array` in the place of `trained(param)`, and with `other` applied to its remaining leaves."""
    return from_leaves(param._rules, (array, *map(other, param._leaves[1:])))


def ends_of(leaf: object) -> projection.Ends | None:
    """The bounds of a Param as `(lo, hi)` for `trained(param)`, or None."""
    return projection.ends_of(leaf._leaves, leaf._rules) if isinstance(leaf, Param) else None


def checked(param: Param, *, may_be_gradient: bool = False) -> Param:
    """`param`, for code that goes by its mask. If a dynamic one is lost this raises, or, when traced, gives NaN."""
    leaves = param._checked(may_be_gradient=may_be_gradient)
    return param if leaves[0] is param._leaves[0] else from_leaves(param._rules, leaves)


def check_pruned(param: Param) -> None:
    """Raise if the zeros of a pruned Param have moved away from its static mask."""
    if param._stored[1].is_pruned:
        pruned.check_zeros(param._leaves[0], param._rules)


def note_pruned(param: Param) -> None:
    """Record that the static mask of `param`, which must be new, holds zeros."""
    param._stored = param._leaves, param._rules.replace(is_pruned=not param._storage.packs_trainable)


def share_value(param: Param, value: object) -> None:
    """Have a ref Param use the Ref `value` from now on, with the flag and the mask that it has."""
    param._set((value, *param._leaves[1:]), param._rules, param._rules)


class Edits:
    """A `with` block of changes to parameters. Refs are written at its end, so a failure changes nothing."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def __enter__(self) -> Edits:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for write in self._pending if error is None else ():
            write()

    def put(self, leaf: Any, raw: jax.Array, **options: Unpack[Options]) -> Any:
        """What stands in the place of `leaf`, a Param, a Ref or an array, once it has `raw` and these options."""
        if not refs_of(leaf):
            return leaf.replace(raw=raw, **options) if isinstance(leaf, Param) else raw
        self._pending.append(functools.partial(_write, leaf, raw, options))
        return leaf


def _write(leaf: Any, raw: jax.Array, options: Options) -> None:
    if not isinstance(leaf, Param):
        leaf[...] = raw
        return
    # Its mask is in a Ref whatever its options say, so it can take a traced one.
    param = from_leaves(leaf._rules.replace(dynamic_mask=True), leaf._leaves)
    param.raw = raw
    for name, option in options.items():
        if name in ("frozen", "mask"):
            setattr(param, name, option)
