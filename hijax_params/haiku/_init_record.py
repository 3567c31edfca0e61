"""What `train` and `set_params` learn during `init`, and leave in the state for `apply`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .._jax.tracing import is_live
from .._jax.types import T
from . import _dry_run
from ._flat_params import Bundles, FlatParams, NextGetter, by_path, nested, with_raws
from ._ownership import Claim, assign_owners, merged

SETTABLE = "hijax_params_settable"  # the module in Haiku's state whose names are the paths that `set_params` writes

_CLOSED_OVER = "the loss uses a value that was read before it. Call hk.get_parameter inside the loss, not in __init__"
_LIFTED = "it is under hk.lift or hk.layer_stack, whose parameters cannot be replaced during apply"


class InitRecord:
    """The reads and writes of parameters in one `init`."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str], list[Claim]] = {}  # of `train`, by module and name
        self._watching: list[Claim] = []  # those whose loss is running
        # The copies that reads have returned, and the last value that each read was given.
        self._served: weakref.WeakValueDictionary[tuple[str, int], jax.Array] = weakref.WeakValueDictionary()
        self._seen: weakref.WeakValueDictionary[str, jax.Array] = weakref.WeakValueDictionary()
        self._count = itertools.count()
        self._lifted: set[str] = set()
        self._settable: set[str] = set()
        self._starts: dict[str, jax.Array] = {}  # the raws that `set_params(during_init=True)` has written

    @property
    def flat(self) -> FlatParams:
        """The parameters so far. Inside Haiku's own transforms, `hk.get_params` lacks those that were made there."""
        seen = {path: value for path, value in self._seen.items() if is_live(value)}
        return FlatParams(with_raws(nested(seen | by_path(hk.get_params())), self._starts))

    def getter(self, next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        """Serve copies, so that a value that a loss closes over can be traced back to its parameter."""
        if not hk.running_init():
            return next_getter(value)
        path = f"{context.lifted_prefix_name or ''}{context.full_name}"
        self.note_reads([path])
        if context.lifted_prefix_name is not None:
            self._lifted.add(path)
        elif isinstance(value, jnp.ndarray):
            if any(start == path or start.startswith(f"{path}/") for start in self._starts):
                value = self.flat.values([path], {})[path]
            self._seen[path] = value
            # A later getter, as of a mixed-precision policy, may cast the copy. The module gets what that returns.
            value = next_getter(jnp.copy(value))
            if isinstance(value, jnp.ndarray):
                self._served[path, next(self._count)] = value
            return value
        return next_getter(value)

    def note_reads(self, paths: Iterable[str]) -> None:
        for claim, path in itertools.product(self._watching, paths):
            claim.read.add(path)

    def note_writes(self, paths: Iterable[str]) -> None:
        self._settable.update(paths)

    def start_at(self, raws: Mapping[str, jax.Array]) -> None:
        self._starts |= raws

    def watch(self, claim: Claim, loss: Callable[[], T]) -> T:
        """Call `loss`, and note which parameters it reads."""
        self._calls.setdefault((claim.module, claim.name), []).append(claim)
        self._watching.append(claim)
        try:
            result = loss()
        finally:
            self._watching.pop()
        _dry_run.prepare(lambda: None)
        earlier = {id(value): (path, value) for (path, _), value in self._served.items()}
        for captured in _dry_run.trace(loss).captured:
            if id(captured) in earlier:
                path = earlier[id(captured)][0]
                claim.read.add(path)
                claim.unreachable[path] = _CLOSED_OVER
        return result

    def finish(self, params: Bundles, state: Bundles) -> tuple[Bundles, Bundles]:
        """What `init` returns: `params` with what was written to them, and `state` with what `apply` needs."""
        for path in (path for path, raw in self._starts.items() if not is_live(raw)):
            raise ValueError(f"set_params(during_init=True) wrote {path!r} in a loop or a branch. Call it outside.")
        params = with_raws(params, self._starts)
        flat = FlatParams(params)
        for path in sorted(path for path in self._settable if path in self._lifted or path not in flat.nodes):
            raise ValueError(f"set_params cannot write {path!r}: {_LIFTED}.")
        claims = [merged(calls, flat) for calls in self._calls.values()]
        for claim in claims:
            claim.unreachable |= dict.fromkeys(self._lifted, _LIFTED)
        added: dict[str, dict[str, Any]] = (
            {SETTABLE: dict.fromkeys(sorted(self._settable), ())} if self._settable else {}
        )
        for claim, first in zip(claims, assign_owners(claims, flat), strict=True):
            added.setdefault(claim.module, dict(state.get(claim.module, {})))[claim.name] = first
        return params, {**state, **added}
