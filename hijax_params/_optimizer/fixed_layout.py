"""An optimizer whose state keeps its structure whatever is frozen, for steps that cannot return a new structure.

`Trainer` and Haiku's `train` use it. Flags and masks go in as dynamic masks, so frozen leaves keep their state.
A ref Param is released while a compiled step stays as it is, so each parameter has its own row of clocks, as data.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax

from .._jax.types import T
from .._param import Param, checked
from .._trees.sites import Sites
from .state import OptimizerState
from .step_counts import Clocks, StepCounts, as_row
from .view import is_absent, one_copy
from .wrapper import Optimizer, as_transformation, optimizer


def snapshot(param: Param, raw: jax.Array | None = None) -> Param:
    """`param` with array storage and its bounds, and with its flag and its mask together as a dynamic mask."""
    raw = checked(param).raw if raw is None else raw
    snapshot = Param(raw, mask=param.trainable, dynamic_mask=True)
    # New numbers are not checked against the bounds: a value that was assigned outside them is for the step to mend.
    return snapshot if param.bounds is None else snapshot.replace(raw=raw, bounds=param.bounds)


class FixedLayout:
    """Its methods take trees of snapshots."""

    def __init__(self, tx: optax.GradientTransformation, user: str, step_counts: StepCounts | None = None) -> None:
        if isinstance(tx, Optimizer):
            raise TypeError(f"{user} applies hp.optimizer itself. Pass the optax transformation that you wrapped.")
        self._clocks = Clocks.of(step_counts)
        self._tx = optimizer(_with_own_clocks(as_transformation(tx), self._clocks), step_counts=step_counts)

    def init(self, params: optax.Params) -> OptimizerState:
        return self._tx.init(params)

    def completed(self, state: OptimizerState) -> OptimizerState:
        """`state`, with a column for each clock that version 0.1 did not save."""
        own = getattr(state, "inner", None)
        if not isinstance(own, OwnClocksState):
            return state
        columns = self._clocks.completed(own.inner, own.clocks.T)
        if len(columns) == own.clocks.shape[1]:
            return state
        table = as_row([jnp.broadcast_to(column, len(own.clocks)) for column in columns]).T
        return state._replace(inner=own._replace(clocks=table))

    def adapt(self, state: OptimizerState, params: optax.Params) -> OptimizerState:
        """`state` for other parameters. Those that stay keep their moments and their row of clocks."""
        state, fresh = self.completed(state), self.init(params)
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
        """The last two are for line searches."""
        resting = jnp.stack([~jnp.any(site.leaf.mask) for site in Sites(one_copy(params)).parameters])
        grad, state = one_copy(grad), self.completed(state)
        return self._tx.update(grad, state, params, resting=resting, value=value, grad=grad, value_fn=value_fn)


class OwnClocksState(NamedTuple):
    inner: optax.OptState
    clocks: jax.Array  # a row for each parameter


def _with_own_clocks(
    tx: optax.GradientTransformationExtraArgs, clocks: Clocks
) -> optax.GradientTransformationExtraArgs:
    """`update` then takes `resting`: a flag for each parameter, whose clocks stay at their start while it is set."""

    def init(params: optax.Params) -> OwnClocksState:
        inner = tx.init(params)
        return OwnClocksState(inner, jnp.tile(as_row(clocks.read(inner)), (len(jax.tree.leaves(one_copy(params))), 1)))

    def update(
        grads: optax.Updates, state: OwnClocksState, params: optax.Params, *, resting: jax.Array, **extra: object
    ) -> tuple[optax.Updates, OwnClocksState]:
        if not state.clocks.size:
            updates, inner = tx.update(grads, state.inner, params, **extra)
            return updates, OwnClocksState(inner, state.clocks)
        sites, treedef = jax.tree.flatten(grads, is_leaf=is_absent)
        rows = [max(count - 1, 0) for count in itertools.accumulate(not is_absent(site) for site in sites)]
        # Those that rest keep pace with one that trains. At age 0 they would set off Sophia's Hessian at each step.
        table = jnp.where(resting[:, None], state.clocks[jnp.argmin(resting)][None], state.clocks)
        updates, inner, table = clocks.step(
            lambda grads, inner: tx.update(grads, inner, params, **extra), grads, state.inner, treedef, table, rows
        )
        return updates, OwnClocksState(inner, jnp.where(resting[:, None], init(params).clocks, table))

    return optax.GradientTransformationExtraArgs(init, update)
