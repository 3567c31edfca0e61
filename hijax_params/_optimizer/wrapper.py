"""`optimizer`: runs any optax transformation on the view of a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from .._jax.types import T
from . import introspection, migrations, state
from .param_labels import selecting_in
from .state import OptimizerState
from .step_counts import Clocks, StepCounts, as_row
from .view import View


class Optimizer(optax.GradientTransformationExtraArgs):
    """What `optimizer` returns. Its docstring describes the two further functions."""

    adapt: Callable[[OptimizerState, optax.Params], OptimizerState]

    @staticmethod
    def inner_params(function: Callable[[T], T], params: T) -> T:
        view = View(params)
        return view.whole(function(view.params()))


def optimizer(
    tx: optax.GradientTransformation | optax.MultiSteps, *, step_counts: StepCounts | None = None
) -> Optimizer:
    """Wrap an optax transformation so that held entries never move and have no influence on it.

    `tx` sees plain arrays in your own structure, nothing of frozen leaves, and zeros at held entries. It keeps no state
    for frozen leaves. Put the whole chain inside `tx`, clipping included. `update` needs the params, and follows
    changes of their flags and masks. Write its extra arguments, such as `value_fn` and `grad`, for the whole params.

    A parameter that is released late trains as under a new optimizer, in all of optax and `optax.contrib` but these:

    - MADGRAD and MoMo-Adam start its schedule again too, because one count serves for both.
    - Prodigy, D-Adaptation, DoG, DoWG, MoMo and Mechanic estimate one rate for all parameters, and treat it as one that
      has had no gradient. In the first two, its first steps are large.
    - L-BFGS forgets its curvature.

    Once parameters differ in their step counts, `tx` is traced outside `jit` too, so it cannot branch in Python on an
    array. If its own `scan` or `while_loop` has both a count and a sum over leaves, that sum sees all at one count.

    Each step is projected into the params' bounds, and a line search tries only points inside them. Under a line search
    and under L-BFGS, an entry on a bound that is pushed outwards is held for that step. Other transformations see its
    gradient, so momentum against a bound must decay before the entry leaves it. The second copy of the params that
    `optax.lookahead` or a schedule-free optimizer keeps stays inside too.

    Args:
        tx: any optax transformation.
        step_counts: the fields of a state that count a parameter's own steps, by the state's class. Pass
            `{MyState: "count"}` for a transformation of your own, `{optax.ScaleByScheduleState: "count"}` to give each
            released parameter its own warm-up, or `{optax.contrib.MadgradState: ()}` to keep one count for all.

    Returns:
        An optax transformation, whose `state.inner` is the state of `tx`. It has two more functions.

        `adapt(state, params)` fits the state to changed rules now, as the next `update` would. Freezing changes the
        structure of the state, so call it before a `lax.scan` that carries one.

        `inner_params(f, params)` applies `f` to the plain arrays that `tx` sees, and returns `params` with the result
        in its trainable entries. It serves optax's helpers, such as `schedule_free_eval_params`.

    >>> params = {"w": hp.Param(jnp.ones(2), mask=[False, True])}
    >>> tx = hp.optimizer(optax.adamw(0.1, weight_decay=0.1))
    >>> updates, state = tx.update({"w": jnp.ones(2)}, tx.init(params), params)
    >>> print([f"{x:.2f}" for x in optax.apply_updates(params, updates)["w"]])
    ['1.00', '0.89']
    """
    if isinstance(tx, Optimizer):
        if step_counts is not None:
            raise TypeError("`tx` is an hp.optimizer already. Give step_counts= to the call that made it.")
        return tx
    inner, clocks = as_transformation(tx), Clocks.of(step_counts)

    def init(params: optax.Params) -> OptimizerState:
        view = View(params)
        with selecting_in(view.sites):
            new = state.initial(inner, view)
        clocks.check(new.inner)
        return new

    def adapt(old: OptimizerState, params: optax.Params) -> OptimizerState:
        old, view = migrations.upgraded(_checked(old), params, clocks)
        with selecting_in(view.sites):
            return state.adapted(inner, clocks, old, view)

    def update(
        grads: optax.Updates, old: OptimizerState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, OptimizerState]:
        if params is None:
            raise ValueError(
                "hp.optimizer reads the flags and masks from the params, but update got none. "
                "Call tx.update(grads, state, params)."
            )
        old, view = migrations.upgraded(_checked(old), params, clocks)
        if introspection.searches_a_line(old.inner):
            view.hold_blocked(grads)
        with selecting_in(view.sites):
            current = state.with_dynamic_masks(inner, state.adapted(inner, clocks, old, view), view)
            updates, new = _step(inner, clocks, view, view.grads(grads), current, _viewed(extra, view))
        return view.updates(updates, grads), state.within_bounds(new, view)

    result = Optimizer(init, update)
    result.adapt = adapt
    return result


def as_transformation(tx: optax.GradientTransformation | optax.MultiSteps) -> optax.GradientTransformationExtraArgs:
    if isinstance(tx, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"{tx!r} is not an optax transformation. Pass one that is made, as in optax.adam(1e-3).")
    return optax.with_extra_args_support(tx)


def _checked(old: object) -> OptimizerState:
    if not isinstance(old, OptimizerState):
        raise TypeError(
            f"the state is a {type(old).__name__}, which hp.optimizer did not make. "
            "With tx = hp.optimizer(...), use tx.init(params) and tx.update(grads, state, params)."
        )
    return old


def _viewed(extra: dict[str, object], view: View) -> dict[str, object]:
    """Translate the extra arguments of line searches, SAM and Sophia, which users write for the whole params."""

    def translated(name: str, argument: Any) -> object:
        if name in ("value_fn", "obj_fn"):
            # optax reads the signature to choose which of the extra arguments to pass on.
            return functools.wraps(argument, updated=())(lambda inner, *a, **k: argument(view.whole(inner), *a, **k))
        if name == "grad_fn":
            return lambda inner, *a, **k: view.grads(argument(view.whole(inner), *a, **k))
        is_tree = view.treedef.num_nodes > 1 and view.is_like_params(argument)
        return view.grads(argument) if name == "grad" or is_tree else argument

    return {name: translated(name, argument) for name, argument in extra.items()}


def _step(
    tx: optax.GradientTransformationExtraArgs,
    clocks: Clocks,
    view: View,
    grads: optax.Updates,
    old: OptimizerState,
    extra: dict[str, object],
) -> tuple[optax.Updates, OptimizerState]:
    """One update of `tx`. The table of clocks has a row for each cohort."""
    params = view.params()

    def update(grads: optax.Updates, inner: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
        return tx.update(grads, inner, params, **extra)

    if not old.clocks:
        updates, inner = update(grads, old.inner)
        return updates, old._replace(inner=inner)
    first = clocks.read(old.inner)
    clocks.expect(old.inner, len(old.clocks[0]))
    table = jnp.stack([as_row(row) for row in (first, *old.clocks)])
    updates, inner, table = clocks.step(update, grads, old.inner, view.treedef, table, state.cohorts(old, view))
    later = tuple(tuple(table[i, j].astype(x.dtype) for j, x in enumerate(first)) for i in range(1, len(table)))
    return updates, old._replace(inner=inner, clocks=later)
