"""Which parameters each call of `train` owns. That is settled at the end of `init`, when all the calls are known."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, cast

import haiku as hk
import jax

from .._optimizer import OptimizerState
from .._optimizer.fixed_layout import FixedLayout, snapshot
from .._optimizer.param_labels import selecting_in
from .._param import Param
from .._trees import paths as _paths
from .._trees.sites import Sites, Where
from ._flat_params import FlatParams, Leaf, as_param, nested

Selection = Where | hk.Module | Sequence[hk.Module]


class TrainingState(NamedTuple):
    """What a call of `train` keeps in Haiku's state."""

    optimizer: OptimizerState
    owns: dict[str, tuple[()]]  # the paths are the keys: strings cannot be leaves under jit


def for_optimizer(leaves: Mapping[str, Leaf], raws: Mapping[str, jax.Array]) -> dict[str, dict[str, Param]]:
    """Snapshots of `leaves` with `raws` in them. Freezing then keeps the structure of the state, as `hk.scan` needs."""
    return nested({path: snapshot(as_param(leaf), raws.get(path)) for path, leaf in leaves.items()})


def labelling(leaves: Mapping[str, Leaf]) -> AbstractContextManager[None]:
    """A context in which `hp.labels` selects among the real Params, and not among their snapshots."""
    return selecting_in(Sites(nested({path: as_param(leaf) for path, leaf in leaves.items()})))


@dataclasses.dataclass
class Claim:
    """One call of `train`, and what its loss reads."""

    module: str
    name: str
    tx: FixedLayout
    where: Where
    within: list[str]  # the modules that were given as `where`
    read: set[str] = dataclasses.field(default_factory=set)
    only: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # of a Derived, the selected parts
    unreachable: dict[str, str] = dataclasses.field(default_factory=dict)  # by path: why it cannot be trained

    @classmethod
    def of(cls, module: str, name: str, tx: FixedLayout, where: Selection) -> Claim:
        given = where if isinstance(where, list | tuple) else [where]
        within = [x.module_name for x in given if isinstance(x, hk.Module)]
        if within and len(within) < len(given):
            raise TypeError(f"`where` mixes modules with other selectors: {where!r:.80}. Pass modules, or globs.")
        return cls(module, name, tx, None if within else cast(Where, where), within)

    def __str__(self) -> str:
        return f"train at {f'{self.module}/{self.name}'!r}"

    def priority(self, path: str) -> tuple[bool, int, bool]:
        """The highest claim owns `path`: one with a selector, then the innermost around it, then one with a module."""
        modules = [module for module in self.within or [self.module] if _contains(module, path)]
        depth = max((0 if module == "~" else module.count("/") + 1 for module in modules), default=-1)
        return self.where is not None, depth, bool(self.within)

    def allows(self, path: str) -> bool:
        return not self.within or any(_contains(module, path) for module in self.within)

    def narrow(self, flat: FlatParams) -> None:
        """Reduce `read` to what `where` selects."""
        self.read &= flat.nodes.keys()
        for module in self.within:
            if not any(_contains(module, path) for path in self.read):
                raise ValueError(
                    f"{self} has nothing to train in {module!r}: its loss reads no parameter below that name. A module "
                    "lies where it was built, so pass those that were built elsewhere too: where=[self, other]."
                )
        self.read = set(filter(self.allows, self.read))
        if self.read and self.where is not None:
            with _paths.at(f"{self.module}/{self.name}"):
                sites = Sites({path: flat.nodes[path] for path in self.read}).select(self.where)
            selected = {site.path for site in sites}
            self.read = {path for path in self.read if not selected.isdisjoint(flat.parts(path))}
            parts = {path: flat.parts(path).keys() for path in self.read}
            self.only = {path: sorted(own & selected) for path, own in parts.items() if not own <= selected}


def _contains(module: str, path: str) -> bool:
    return module == "~" or path.startswith(f"{module}/")


def merged(calls: Sequence[Claim], flat: FlatParams) -> Claim:
    """One narrowed claim for the calls that have the same name. They share an optimizer, so they must agree."""
    first, reads = calls[0], [call.read for call in calls if call.read]
    for call in calls:
        call.read = set().union(*reads)
        call.narrow(flat)
        first.unreachable |= call.unreachable
    is_same = all((call.read, call.only) == (first.read, first.only) for call in calls)
    if not is_same or any(read.isdisjoint(reads[0]) for read in reads):
        raise ValueError(
            f"several calls of {first} would share one optimizer, but they train different parameters. "
            "Give each its own name=."
        )
    return first


def assign_owners(claims: Sequence[Claim], flat: FlatParams) -> list[TrainingState]:
    """Give each parameter to the claims that own it, and return the first state of each claim."""
    states = []
    for claim in claims:
        owned = [path for path in sorted(claim.read) if _owns(claim, path, claims)]
        _check(claim, owned)
        owned = [part for path in owned for part in claim.only.get(path, [path])]
        with labelling(leaves := flat.changeable(owned)):
            optimizer = claim.tx.init(for_optimizer(leaves, {}))
        states.append(TrainingState(optimizer, dict.fromkeys(owned, ())))
    return states


def _owns(claim: Claim, path: str, claims: Iterable[Claim]) -> bool:
    if claim.where is not None:
        return True
    rivals = [other for other in claims if other is not claim and path in other.read]
    strongest = max(rivals, key=lambda other: other.priority(path), default=None)
    if strongest is not None and strongest.priority(path) == claim.priority(path) and not claim.within:
        raise ValueError(
            f"{claim} and {strongest} both read {path!r}, and neither has the better claim to it. "
            "Pass where= to the one that trains it."
        )
    return strongest is None or strongest.priority(path) <= claim.priority(path)


def _check(claim: Claim, owned: list[str]) -> None:
    if not owned:
        raise ValueError(
            f"{claim} has nothing to train: its loss reads no parameter, or only those that another call of train "
            "owns. Call hk.get_parameter inside the loss, and choose the parameters with where=."
        )
    for path in owned:
        if path in claim.unreachable:
            raise ValueError(f"{claim} cannot train {path!r}: {claim.unreachable[path]}. To leave it out, pass where=.")
