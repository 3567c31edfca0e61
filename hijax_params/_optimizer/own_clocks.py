"""A row of clocks for each parameter, as data: how `FixedLayout` keeps the table of `step_counts`.

A ref Param is released while a compiled program stays as it is, so which parameters are equally old is known only
when it runs.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .step_counts import Clocks, as_row
from .view import is_absent, one_copy


class OwnClocksState(NamedTuple):
    inner: optax.OptState
    clocks: jax.Array  # a row for each parameter


def with_own_clocks(tx: optax.GradientTransformationExtraArgs, clocks: Clocks) -> optax.GradientTransformationExtraArgs:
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
