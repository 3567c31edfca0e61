"""`optimizer`: runs any optax transformation on the view of a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import optax

from .._jax.types import T
from . import anatomy, state
from .state import OptimizerState
from .view import View


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation, with two more functions.

    Attributes:
        adapt: `adapt(state, params)` fits the state to changed rules now, as the next `update` would. Freezing
            changes the structure of the state, so call this before a `lax.scan` that carries it.
        inner_params: `inner_params(f, params)` applies `f` to the plain arrays that the wrapped transformation
            sees, and returns `params` with the result in its trainable entries. For optax's helpers, as in
            `tx.inner_params(lambda p: optax.contrib.schedule_free_eval_params(state.inner, p), params)`.
    """

    adapt: Callable[[OptimizerState, optax.Params], OptimizerState]

    @staticmethod
    def inner_params(function: Callable[[T], T], params: T) -> T:
        view = View(params)
        return view.whole(function(view.params()))


def optimizer(tx: optax.GradientTransformation | optax.MultiSteps) -> Optimizer:
    """Wrap an optax transformation so that held entries never move and have no influence on it.

    `tx` sees plain arrays in your own structure, nothing of frozen leaves, and zeros at held entries, and it keeps no
    state for frozen leaves. `update` needs the params, and follows changes of their flags and masks. Put everything,
    clipping included, inside `tx`. Its own state is `state.inner`.

    >>> params = {"w": hp.Param(jnp.ones(2), mask=[False, True])}
    >>> tx = hp.optimizer(optax.adamw(0.1, weight_decay=0.1))
    >>> updates, state = tx.update({"w": jnp.ones(2)}, tx.init(params), params)
    >>> print([f"{x:.2f}" for x in optax.apply_updates(params, updates)["w"]])
    ['1.00', '0.89']
    """
    if isinstance(tx, Optimizer):
        return tx
    inner = as_transformation(tx)

    def init(params: optax.Params) -> OptimizerState:
        return state.initial(inner, View(params))

    def update(
        grads: optax.Updates, old: OptimizerState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, OptimizerState]:
        if params is None:
            raise ValueError(
                "hp.optimizer reads the flags and masks from the params, but update got none. "
                "Call tx.update(grads, state, params)."
            )
        view = View(params)
        current = state.with_dynamic_masks(inner, state.adapted(inner, _checked(old), view), view)
        updates, new = _run_cohorts(inner, view, view.grads(grads), current, _viewed(extra, view))
        return view.updates(updates, grads), new

    result = Optimizer(init, update)
    result.adapt = lambda old, params: state.adapted(inner, _checked(old), View(params))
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


def _run_cohorts(
    tx: optax.GradientTransformationExtraArgs,
    view: View,
    grads: optax.Updates,
    old: OptimizerState,
    extra: dict[str, object],
) -> tuple[optax.Updates, OptimizerState]:
    """Run `tx` once for each cohort, with that cohort's clocks, and keep the part that belongs to it.

    Each run sees the whole tree, so global norms are right. Under jit, the parts that are not kept are never computed.
    """
    params = view.params()
    updates, inner = tx.update(grads, old.inner, params, **extra)
    cohorts, clocks = state.cohorts(old, view), []
    for cohort, its_clocks in enumerate(old.clocks, start=1):
        its_updates, its_inner = tx.update(grads, anatomy.with_clocks(old.inner, its_clocks), params, **extra)
        clocks.append(tuple(anatomy.read_clocks(its_inner)))
        updates, inner = anatomy.blend(
            (updates, inner),
            (its_updates, its_inner),
            view.treedef,
            lambda i, ours, theirs, cohort=cohort: theirs if cohorts[i] == cohort else ours,  # type: ignore[misc]
        )
    return updates, old._replace(inner=inner, clocks=tuple(clocks))
