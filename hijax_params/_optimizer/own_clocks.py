"""Clocks for each parameter, as data: what `Trainer` uses in the place of cohorts.

A ref Param is released while a compiled program stays as it is, so which parameters are equally old is known only
when it runs.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._jax.tracing import Tracer
from . import anatomy
from .view import is_absent

_Progress = tuple[anatomy.Step, jax.Array, jax.Array]  # the result so far, who has stepped, and the next clocks


class OwnClocksState(NamedTuple):
    inner: optax.OptState
    clocks: jax.Array  # a row for each parameter


def with_own_clocks(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """`update` then takes `resting`: a flag for each parameter, whose clocks stay at zero while it is set."""

    def init(params: optax.Params) -> OwnClocksState:
        inner = tx.init(params)
        return OwnClocksState(inner, jnp.zeros((len(jax.tree.leaves(params)), len(anatomy.read_clocks(inner))), int))

    def update(
        grads: optax.Updates, state: OwnClocksState, params: optax.Params, *, resting: jax.Array, **extra: object
    ) -> anatomy.Step:
        if not state.clocks.size:
            updates, inner = tx.update(grads, state.inner, params, **extra)
            return updates, OwnClocksState(inner, state.clocks)
        dtypes = [clock.dtype for clock in anatomy.read_clocks(state.inner)]
        sites, treedef = jax.tree.flatten(params, is_leaf=is_absent)
        row_of = {i: row for row, i in enumerate(i for i, site in enumerate(sites) if hasattr(site, "shape"))}

        def run(done: jax.Array, clocks: jax.Array) -> _Progress:
            """Step the first parameter that is not done, and all that are as old as it is."""
            age = state.clocks[jnp.argmin(done)]
            aged = anatomy.with_clocks(state.inner, [t.astype(dtype) for t, dtype in zip(age, dtypes, strict=True)])
            result = tx.update(grads, aged, params, **extra)
            peers = ~done & jnp.all(state.clocks == age[None], axis=1)
            next_clocks = jnp.array(anatomy.read_clocks(result[1]), clocks.dtype)
            return result, peers, jnp.where(peers[:, None], next_clocks, clocks)

        def next_age(carry: _Progress) -> _Progress:
            ours, done, clocks = carry
            theirs, peers, clocks = run(done, clocks)
            result = anatomy.blend(ours, theirs, treedef, lambda i, a, b: jnp.where(peers[row_of[i]], b, a))
            return result, done | peers, clocks

        result, peers, clocks = run(resting, jnp.zeros_like(state.clocks))
        carry = (result, resting | peers, clocks)
        if isinstance(carry[1], Tracer):
            carry = jax.lax.while_loop(lambda carry: ~carry[1].all(), next_age, carry)
        else:  # outside jit, `while_loop` would compile at each step
            while not carry[1].all():
                carry = next_age(carry)
        (updates, inner), _, clocks = carry
        return updates, OwnClocksState(inner, clocks)

    return optax.GradientTransformationExtraArgs(init, update)
