"""Parameters that change during `apply`, where Haiku lets nobody write one.

For the length of one `apply`, each parameter that `train` or `set_params` writes has a *slot* in Haiku's state, and a
getter serves it from there. Haiku's transforms carry state, so the slots are current in `hk.scan` and `hk.cond` too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import haiku as hk
import jax
import jax.numpy as jnp

from .._jax import tracing
from .._param import checked, refs_of
from .._trees.frozen_layers import is_frozen_layer
from ._flat_params import Bundles, FlatParams, Leaf, NextGetter, as_param, with_raws
from ._init_record import SETTABLE
from ._ownership import Claim, TrainingState
from ._state import exact_state

SLOTS = "hijax_params_trained"  # the module in Haiku's state that holds the slots


def take_params(params: Bundles, state: Bundles) -> tuple[Bundles, Bundles]:
    """Move what `train` and `set_params` wrote from the state that `apply` returned into `params`, with its rules kept.

    `train` has an example.

    Args:
        params: those that `apply` was given.
        state: the one that `apply` returned.

    Returns:
        `(params, state)` for the next `apply`, which refuses a state that still holds parameters. If nothing was
        written, both come back as they are.
    """
    written = state.get(SLOTS, {})
    _check_present(written, FlatParams(params).leaves if written else ())
    return with_raws(params, written), _without_slots(state)


def _without_slots(state: Bundles) -> Bundles:
    return {module: bundle for module, bundle in state.items() if module != SLOTS}


def _check_present(wanted: Iterable[str], paths: Iterable[str]) -> None:
    for path in sorted(set(wanted).difference(paths)):
        raise ValueError(
            f"set_params writes or train owns {path!r}, which is not in the params. "
            "Pass the params that go with this state."
        )


class Slots:
    """The written parameters of one `apply`.

    Attributes:
        calls: the state of each call of `train`, by module and name.
        leaves: for each slot, the caller's Param or array.
    """

    def __init__(self, params: Bundles | None, state: Bundles | None, is_innermost: Callable[[], bool]) -> None:
        state = state if isinstance(state, Mapping) else {}
        if SLOTS in state:
            raise ValueError(
                "the state holds parameters that train or set_params has updated, and they would be lost. After each "
                "apply, call params, state = hijax_params.haiku.take_params(params, state)."
            )
        self._is_innermost, self.trace, self._has_written = is_innermost, tracing.current_trace(), False
        self._read_once: dict[str, jax.Array] = {}  # while a loss is differentiated, so that a hook sees the sum
        self._replaced: dict[str, jax.Array] = {}  # what that loss is differentiated with respect to
        self.flat = FlatParams(params or {})
        self.calls = {
            (module, name): entry
            for module, bundle in state.items()
            for name, entry in bundle.items()
            if isinstance(entry, TrainingState)
        }
        paths = [*(path for entry in self.calls.values() for path in entry.owns), *state.get(SETTABLE, ())]
        _check_present(paths, [*self.flat.nodes, *self.flat.leaves] if paths else ())
        paths += [target for call in self.calls.values() for path in call.owns for target in self.flat.targets(path)]
        self.leaves: dict[str, Leaf] = {}
        self._add(self.flat.changeable(paths))
        # `init` refuses writes to lifted parameters, but cannot know of later ties and slots, so `getter` checks those.
        # It compares the ends of paths, because a read under `hk.lift` lacks the prefix.
        ties = [path for path in self.flat.computed_from(self.leaves) if self.flat.targets(path)] if paths else []
        self._unchecked = {self.flat.parameter_of(each) for tie in ties for each in (tie, *self.flat.targets(tie))}
        self._seen_lifted, self._seen_outside = set[str](), set[str]()

    @property
    def is_nested(self) -> bool:
        """Whether this runs in a loop, a branch or another trace, where the state must keep its structure."""
        return tracing.current_trace() is not self.trace

    def trained_by(self, claim: Claim) -> dict[str, Leaf]:
        """The leaves that a call of `train` updates. A tie stands for its target, unless some call owns that itself."""
        flat, owns = self.flat, self.calls[claim.module, claim.name].owns
        tied = flat.changeable(target for path in owns for target in flat.targets(path))
        taken = flat.changeable(path for call in self.calls.values() for path in call.owns) if tied else {}
        return flat.changeable(owns) | {p: leaf for p, leaf in tied.items() if p not in taken and claim.allows(p)}

    def refusing_unowned(self, claim: Claim) -> contextlib.AbstractContextManager[None]:
        """A context in which reading a parameter that `claim` should train raises, if `init` gave it to no call."""
        owned = {self.flat.parameter_of(path) for call in self.calls.values() for path in call.owns}
        unowned = set(filter(claim.allows, self.flat.nodes.keys() - owned)) if claim.where is None else set()

        def getter(next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
            path = context.full_name
            if path in unowned and self._is_innermost() and not is_frozen_layer(self.flat.sources(path), ()):
                raise ValueError(
                    f"the loss of {claim} reads {path!r}, but did not during init, so it would not train. Read it in "
                    "init too, or leave it out by freezing it or with where=."
                )
            return next_getter(value)

        return hk.custom_getter(getter)

    def _add(self, leaves: Mapping[str, Leaf]) -> None:
        for path in (path for path, leaf in leaves.items() if refs_of(leaf)):
            raise TypeError(
                f"train and set_params return new parameters, but {path!r} is updated in place. Use hp.Trainer for "
                'it, or hp.wrap(params, storage="array").'
            )
        self.leaves |= leaves

    def added_to(self, state: Bundles) -> Bundles:
        """The state that `apply` starts with."""
        raws = {path: checked(as_param(leaf)).raw for path, leaf in self.leaves.items()}
        return {**state, SLOTS: raws} if raws else state

    def kept_if_written(self, state: Bundles) -> Bundles:
        """The state that `apply` returns."""
        for path in sorted(self._seen_lifted - self._seen_outside) if self._has_written else ():
            raise ValueError(
                f"{path!r} was written, or is tied to something that was, but an hk.lift or hk.layer_stack reads it "
                "and would not see the change. Leave it out of train and set_params, or update it outside apply."
            )
        return state if self._has_written else _without_slots(state)

    def raws(self, paths: Iterable[str]) -> dict[str, jax.Array]:
        """The present contents of those of `paths` that have a slot."""
        return {
            path: self._replaced[path] if path in self._replaced else self._read(path)
            for path in paths
            if path in self.leaves
        }

    def _read(self, path: str) -> jax.Array:
        with exact_state(SLOTS):
            raw, leaf = hk.get_state(path), self.leaves[path]
        if raw.dtype != jnp.result_type(getattr(leaf, "dtype", leaf)):
            raise TypeError(
                f"a policy or a getter of an enclosing Haiku transform casts the master weight {path!r} to "
                f"{raw.dtype}. Make that transform with hijax_params.haiku too, or set the policy on inner modules."
            )
        return raw

    def write(self, raws: Mapping[str, jax.Array]) -> None:
        for path in sorted(raws.keys() - self.leaves.keys()):
            if self.is_nested:
                raise ValueError(
                    f"set_params is the first to write {path!r} inside a loop, a branch or another trace, whose state "
                    "cannot grow. The function given to init must call set_params too, where it changes nothing."
                )
            self._add({path: self.flat.leaves[path]})
            self._unchecked.add(self.flat.parameter_of(path))
        self._has_written = True
        with exact_state(SLOTS):
            for path, raw in raws.items():
                hk.set_state(path, raw)

    def serves(self, path: str) -> bool:
        """Whether one of Haiku's parameters is computed from a slot."""
        return bool(self.leaves) and not self.leaves.keys().isdisjoint(self.flat.sources(path))

    def value(self, path: str) -> jax.Array:
        if path in self._read_once:
            return self._read_once[path]
        return self.flat.values([path], self.raws(self.flat.sources(path)))[path]

    def getter(self, next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        name = context.full_name
        is_served = self.serves(name) and self._is_innermost()
        if is_served:
            self._seen_outside.add(name)
        elif (similar := {path for path in self._unchecked if path.endswith(f"/{name}")}) and not self._is_innermost():
            self._seen_lifted |= similar
        return next_getter(self.value(name) if is_served else value)

    @contextlib.contextmanager
    def replaced(self, raws: Mapping[str, jax.Array]) -> Iterator[None]:
        """A context in which reads see `raws` in the place of their slots. Each Param is read once for all of them."""
        paths, outer = self.flat.computed_from(raws), (self._replaced, self._read_once)
        self._replaced = {**self._replaced, **raws}
        present = self.raws(source for path in paths for source in self.flat.sources(path))
        self._read_once = self._read_once | self.flat.values(paths, present)
        try:
            yield
        finally:
            self._replaced, self._read_once = outer
