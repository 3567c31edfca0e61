"""Which parameters each call of `train` owns. That is settled at the end of `init`, when all the calls are known."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from .._jax.types import T
from .._optimizer import OptimizerState
from .._optimizer.fixed_layout import FixedLayout, snapshot
from .._param import Param
from .._trees import paths as _paths
from .._trees.sites import Sites, Where
from . import _rehearsal
from ._run import Bundles, Leaf, NextGetter


class TrainingState(NamedTuple):
    """What a call of `train` keeps in Haiku's state."""

    optimizer: OptimizerState
    owns: dict[str, tuple[()]]  # the paths are the keys: strings cannot be leaves under jit


def nested(by_path: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """From `{path: leaf}` to Haiku's two levels."""
    result: dict[str, dict[str, T]] = {}
    for path, leaf in by_path.items():
        module, name = path.rsplit("/", 1)
        result.setdefault(module, {})[name] = leaf
    return result


def leaves_by_path(params: Bundles) -> dict[str, Any]:
    return {site.path: site.leaf for site in Sites(params).parameters}


def for_optimizer(leaf: Leaf, raw: jax.Array | None = None) -> Param:
    """With the flag and the mask as data, freezing leaves the structure of the state alone, as `hk.scan` needs."""
    return snapshot(leaf if isinstance(leaf, Param) else Param(leaf), raw)


@dataclasses.dataclass
class _Claim:
    module: str
    name: str
    tx: FixedLayout
    where: Where
    read: set[str] = dataclasses.field(default_factory=set)
    unreachable: dict[str, str] = dataclasses.field(default_factory=dict)  # by path: why it cannot be trained

    def __str__(self) -> str:
        return f"train at {f'{self.module}/{self.name}'!r}"

    def strength(self, path: str) -> tuple[bool, int]:
        contains = self.module == "~" or path.startswith(f"{self.module}/")
        depth = 0 if self.module == "~" else self.module.count("/") + 1
        return self.where is not None, depth if contains else -1


_CLOSED_OVER = "the loss uses a value that was read before it. Call hk.get_parameter inside the loss, not in __init__"
_LIFTED = "it is under hk.lift or hk.layer_stack, whose parameters cannot be replaced during apply"


class Survey:
    """What `train` learns during `init`."""

    def __init__(self) -> None:
        self._claims: dict[tuple[str, str], _Claim] = {}
        self._served: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()
        self._count = itertools.count()

    def getter(self, next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        """Serve copies, so that a value that a loss closes over can be traced back to its parameter."""
        if hk.running_init() and context.lifted_prefix_name is None and isinstance(value, jnp.ndarray):
            value = self._served[context.full_name, next(self._count)] = jnp.copy(value)
        return next_getter(value)

    def watch(self, name: str, tx: FixedLayout, where: Where, loss: Callable[[], T]) -> T:
        """Call `loss`, and note which parameters it reads."""
        module = hk.current_name()
        claim = self._claims.setdefault((module, name), _Claim(module, name, tx, where))

        def note(next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
            if hk.running_init():
                path = f"{context.lifted_prefix_name or ''}{context.full_name}"
                claim.read.add(path)
                if context.lifted_prefix_name is not None:
                    claim.unreachable[path] = _LIFTED
            return next_getter(value)

        with hk.custom_getter(note):
            result = loss()
        _rehearsal.prepare(lambda: None)
        earlier = {id(value): (path, value) for (path, _), value in self._served.items()}
        for captured in _rehearsal.trace(loss).captured:
            if id(captured) in earlier:
                path = earlier[id(captured)][0]
                claim.read.add(path)
                claim.unreachable[path] = _CLOSED_OVER
        return result

    def with_optimizers(self, params: Bundles, state: hk.MutableState) -> Bundles:
        """`state`, with the optimizer state of each call."""
        leaves, claims = leaves_by_path(params), list(self._claims.values())
        for claim in claims:
            claim.read &= leaves.keys()
            if claim.read and claim.where is not None:
                with _paths.at(f"{claim.module}/{claim.name}"):
                    selected = Sites({path: leaves[path] for path in claim.read}).select(claim.where)
                claim.read = {site.path for site in selected}
        for claim in claims:
            owned = [path for path in sorted(claim.read) if _owns(claim, path, claims)]
            _check(claim, owned)
            optimizer = claim.tx.init(nested({path: for_optimizer(leaves[path]) for path in owned}))
            entry: Any = TrainingState(optimizer, dict.fromkeys(owned, ()))
            state.setdefault(claim.module, {})[claim.name] = entry
        return state


def _owns(claim: _Claim, path: str, claims: Iterable[_Claim]) -> bool:
    if claim.where is not None:
        return True
    rivals = [other for other in claims if other is not claim and path in other.read]
    strongest = max(rivals, key=lambda other: other.strength(path), default=None)
    if strongest is not None and strongest.strength(path) == claim.strength(path):
        raise ValueError(
            f"{claim} and {strongest} both read {path!r}, and neither has the better claim to it. "
            "Pass where= to the one that trains it."
        )
    return strongest is None or strongest.strength(path) < claim.strength(path)


def _check(claim: _Claim, owned: list[str]) -> None:
    if not owned:
        raise ValueError(
            f"{claim} has nothing to train: its loss reads no parameter, or only those that another call of train "
            "owns. Call hk.get_parameter inside the loss, and choose the parameters with where=."
        )
    for path in owned:
        if path in claim.unreachable:
            raise ValueError(f"{claim} cannot train {path!r}: {claim.unreachable[path]}. To leave it out, pass where=.")
