"""An optimizer whose state keeps its structure whatever is frozen, for steps that cannot return a new structure.

`Trainer` and Haiku's `train` use it. Flags and masks go in as dynamic masks, so frozen leaves keep their state.
A ref Param can be released without tracing the step again, so each parameter has its own row of clocks, as data.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax

from .._jax.types import T
from .._param import Param, checked, pattern_of
from .._trees.sites import Sites
from . import migrations
from .state import OptimizerState
from .step_counts import Clocks, StepCounts, as_row
from .view import is_absent, one_copy
from .wrapper import Optimizer, as_transformation, optimizer


def snapshot(param: Param, raw: jax.Array | None = None) -> Param:
    """`param` with array storage and its bounds, and with its flag and its mask together as a dynamic mask."""
    param = checked(param)
    raw = param.raw if raw is None else raw
    snapshot = Param(raw, mask=pattern_of(param), dynamic_mask=True)
    # New numbers are not checked against the bounds: the step moves a value that is outside them back in.
    return snapshot if param.bounds is None else snapshot.replace(raw=raw, bounds=param.bounds)


class FixedLayout:
    """`hp.optimizer` for trees of snapshots. `user` is the name that errors give the caller."""

    def __init__(self, tx: optax.GradientTransformation, user: str, step_counts: StepCounts | None = None) -> None:
        if isinstance(tx, Optimizer):
            raise TypeError(f"{user} applies hp.optimizer itself. Pass the optax transformation that you wrapped.")
        self._clocks = Clocks.of(step_counts)
        self._tx = optimizer(_with_own_clocks(as_transformation(tx), self._clocks), step_counts=step_counts)

    def init(self, params: optax.Params) -> OptimizerState:
        return self._tx.init(params)

    def upgraded(self, state: OptimizerState) -> OptimizerState:
        """`state`, with a column for each clock that it was stored without."""
        own = getattr(state, "inner", None)
        if not isinstance(own, OwnClocksState):
            return state
        columns = migrations.with_all_clocks(cast(list[jax.Array], own.clocks.T), own.inner, self._clocks)
        if len(columns) == own.clocks.shape[1]:
            return state
        table = as_row([jnp.broadcast_to(column, len(own.clocks)) for column in columns]).T
        return state._replace(inner=own._replace(clocks=table))

    def adapt(self, state: OptimizerState, params: optax.Params) -> OptimizerState:
        """`state` for other parameters. Those that stay keep their moments and their row of clocks."""
        state, fresh = self.upgraded(state), self.init(params)
        old, new = cast(OwnClocksState, state.inner), cast(OwnClocksState, fresh.inner)
        rows = {(seat.path, seat.shape): row for seat, row in zip(state.layout.seats, old.clocks, strict=True)}
        if rows.keys().isdisjoint((seat.path, seat.shape) for seat in fresh.layout.seats):
            return fresh
        pairs = zip(fresh.layout.seats, new.clocks, strict=True)
        table = jnp.stack([rows.get((seat.path, seat.shape), row) for seat, row in pairs])
        return fresh._replace(inner=self._tx.adapt(state._replace(inner=old._replace(clocks=table)), params).inner)

    def update(
        self,
        grad: optax.Updates,
        state: OptimizerState,
        params: T,
        value: jax.Array,
        value_fn: Callable[[T], jax.Array],
    ) -> tuple[T, OptimizerState]:
        """The updates and the next state. `value` and `value_fn` are for line searches."""
        is_held = jnp.stack([~jnp.any(site.leaf.mask) for site in Sites(one_copy(params)).parameters])
        grad, state = one_copy(grad), self.upgraded(state)
        return self._tx.update(grad, state, params, is_held=is_held, value=value, grad=grad, value_fn=value_fn)


class OwnClocksState(NamedTuple):
    inner: optax.OptState
    clocks: jax.Array  # a row for each parameter


def _with_own_clocks(
    tx: optax.GradientTransformationExtraArgs, clocks: Clocks
) -> optax.GradientTransformationExtraArgs:
    """`update` then takes `is_held`, which flags each parameter that is wholly held. Its clocks stay at their start."""

    def init(params: optax.Params) -> OwnClocksState:
        inner = tx.init(params)
        return OwnClocksState(inner, jnp.tile(as_row(clocks.read(inner)), (len(jax.tree.leaves(one_copy(params))), 1)))

    def update(
        grads: optax.Updates, state: OwnClocksState, params: optax.Params, *, is_held: jax.Array, **extra: object
    ) -> tuple[optax.Updates, OwnClocksState]:
        if not state.clocks.size:
            updates, inner = tx.update(grads, state.inner, params, **extra)
            return updates, OwnClocksState(inner, state.clocks)
        sites, treedef = jax.tree.flatten(grads, is_leaf=is_absent)
        rows = [max(count - 1, 0) for count in itertools.accumulate(not is_absent(site) for site in sites)]
        # A held parameter borrows the row of one that trains. At age 0, it would trigger Sophia's Hessian at each step.
        table = jnp.where(is_held[:, None], state.clocks[jnp.argmin(is_held)][None], state.clocks)
        updates, inner, table = clocks.step(
            lambda grads, inner: tx.update(grads, inner, params, **extra), grads, state.inner, treedef, table, rows
        )
        return updates, OwnClocksState(inner, jnp.where(is_held[:, None], init(params).clocks, table))

    return optax.GradientTransformationExtraArgs(init, update)
