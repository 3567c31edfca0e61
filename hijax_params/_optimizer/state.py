"""The state of `optimizer`, and how it follows a change of rules.

The state records the *layout* that it was made for: a *seat* for each parameter that trains. Parameters that were
released in the same step form a *cohort*, which has step counts of its own, so their bias correction starts afresh.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._jax.sharding import sharded_like
from .._jax.types import Booleans, Shape
from .._rules.rules import Rules
from .._storage import storage_for
from . import introspection
from .param_labels import LabelError
from .step_counts import Clocks
from .view import View

_MASK_ADVICE = (
    "If that is about a mask or labels: under hp.optimizer the transformation sees plain arrays, so a tree that has "
    "Params or a framework's variables in it does not fit. Pass hp.labels({where: label}, default=label), as in "
    "mask=hp.labels({lambda path, leaf: jnp.ndim(leaf) > 1: True}, default=False), which works in every framework. "
    "For a tree of only Params and arrays, jax.tree.map(f, params, is_leaf=hp.is_param) fits too."
)


@dataclasses.dataclass(frozen=True)
class Seat:
    """One parameter that has state."""

    path: str  # as in `View.names`
    rules: Rules  # its storage and its mask, and none of its other options
    value_shape: Shape
    shape: Shape  # of the array that the transformation sees
    cohort: int = 0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    seats: tuple[Seat, ...]

    def __repr__(self) -> str:
        return f"Layout({len(self.seats)} parameters)"


class OptimizerState(NamedTuple):
    """The state of `hp.optimizer`.

    Attributes:
        layout: which parameters have state, and under which masks. It is static.
        inner: the state of the wrapped transformation, with the step counts of the oldest parameters.
        clocks: the step counts of each later group of released parameters.
        was_trainable: the dynamic masks of the last step, if the transformation must notice a change in them.
    """

    layout: Layout  # first, so that a serializer which restores the fields in order checks it before the rest
    inner: optax.OptState
    clocks: tuple[tuple[jax.Array, ...], ...]
    was_trainable: dict[str, Booleans]


def _seats(view: View) -> dict[int, Seat]:
    """The seats of a new state, by position among the sites."""
    seats = {}
    for i, (site, array) in enumerate(zip(view.sites.all, view.arrays, strict=True)):
        if array is not None:
            rules = view.rules(i)
            rules = Rules.of(rules.storage, mask=rules.mask, dynamic_mask=rules.dynamic_mask)
            seats[i] = Seat(view.names[i], rules, np.shape(site.leaf), array.shape)
    return seats


def cohorts(state: OptimizerState, view: View) -> list[int]:
    """The cohort of each site of a view that `state` fits."""
    seats = iter(state.layout.seats)
    return [0 if array is None else next(seats).cohort for array in view.arrays]


def dynamic_masks(view: View) -> dict[int, Booleans]:
    return {i: mask for i, mask in enumerate(view.trainable) if mask is not None and view.rules(i).dynamic_mask}


def initial(tx: optax.GradientTransformation, view: View) -> OptimizerState:
    params, masks = view.params(), dynamic_masks(view)
    # optax states may hold the very arrays of the params, which could then not both be donated.
    given = set(map(id, jax.tree.leaves(params)))
    try:
        inner = tx.init(params)
    except ValueError as error:
        if not isinstance(error, LabelError):
            error.args = (f"{error}\n\n{_MASK_ADVICE}",)
        raise
    inner = jax.tree.map(lambda leaf: jnp.copy(leaf) if id(leaf) in given else leaf, inner)
    leaves, treedef = jax.tree.flatten(inner)
    inner = treedef.unflatten(
        sharded_like(leaf, view.arrays[i]) if i is not None and np.shape(leaf) == np.shape(view.arrays[i]) else leaf
        for leaf, i in zip(leaves, introspection.owners(inner, view.treedef), strict=True)
    )
    if masks and not (any(introspection.curvature_leaves(inner)) or introspection.remembers_start(tx.init, params)):
        masks = {}
    was_trainable = {view.names[i]: mask for i, mask in masks.items()}
    return OptimizerState(Layout(tuple(_seats(view).values())), inner, (), was_trainable)


def adapted(tx: optax.GradientTransformation, clocks: Clocks, state: OptimizerState, view: View) -> OptimizerState:
    """`state`, fitted to the static rules of `view`."""
    old_seats = {seat.path: seat for seat in state.layout.seats}
    seats = _seats(view)
    if list(seats.values()) == [dataclasses.replace(seat, cohort=0) for seat in state.layout.seats]:
        return state
    if old_seats and not _are_related(old_seats, view.names):
        raise ValueError(
            f"the state was made for another tree: these params have none of its paths, such as {min(old_seats)!r}. "
            "Pass the state that belongs to them, or start with tx.init(params)."
        )
    fresh = initial(tx, view)
    # The earlier seat of each parameter that stays, by its position now.
    stay = {i: old_seats[s.path] for i, s in seats.items() if s.path in old_seats}
    resized = _resized(state, fresh, view)
    stay = {i: old for i, old in stay.items() if old.value_shape == seats[i].value_shape or i not in resized}
    if list(stay.values()) == list(state.layout.seats) and all(
        i in stay and stay[i].rules is seats[i].rules for i in seats
    ):
        return state
    inner = _carried_over(tx, state, fresh, view, seats, stay)

    table = [clocks.read(state.inner), *state.clocks, clocks.read(fresh.inner)]
    cohort = {i: stay[i].cohort if i in stay else len(table) - 1 for i in seats} if table[0] else {}
    living = sorted(set(cohort.values())) or [0]
    return OptimizerState(
        Layout(tuple(dataclasses.replace(seat, cohort=living.index(cohort.get(i, 0))) for i, seat in seats.items())),
        clocks.written(inner, table[living[0]]),
        tuple(tuple(table[index]) for index in living[1:]),
        {path: state.was_trainable.get(path, mask) for path, mask in fresh.was_trainable.items()},
    )


def _are_related(before: Collection[str], after: Collection[str]) -> bool:
    """Whether two trees have a path in common, or one has the parts of a derived parameter where the other has it."""

    def with_parents(paths: Collection[str]) -> set[str]:
        return {"", *paths} | {path[:end] for path in paths for end, letter in enumerate(path) if letter == "/"}

    return not (with_parents(before).isdisjoint(after) and with_parents(after).isdisjoint(before))


def _resized(state: OptimizerState, fresh: OptimizerState, view: View) -> set[int | None]:
    """The parameters whose state has another shape than they need.

    The layout cannot tell: `shard_map` and `vmap` slice a parameter and its state together, and leave it as it is.
    """
    shapes = {keys: np.shape(leaf) for keys, leaf in jax.tree.leaves_with_path(state.inner)}
    parts = zip(jax.tree.leaves_with_path(fresh.inner), introspection.owners(fresh.inner, view.treedef), strict=True)
    resized = {owner for (keys, leaf), owner in parts if shapes.get(keys) != np.shape(leaf)}
    return set(range(len(view.arrays))) if None in resized else resized


def _carried_over(
    tx: optax.GradientTransformation,
    state: OptimizerState,
    fresh: OptimizerState,
    view: View,
    seats: dict[int, Seat],
    stay: dict[int, Seat],
) -> optax.OptState:
    """The fresh inner state, with each number that is still valid copied from the old one."""
    old_leaves = dict(jax.tree.leaves_with_path(state.inner))
    leaves, treedef = jax.tree.flatten_with_path(fresh.inner)

    def moved(old: jax.Array, new: jax.Array, i: int) -> jax.Array:
        if i not in stay:
            return new
        is_sliced = stay[i].value_shape != seats[i].value_shape
        before = dataclasses.replace(stay[i], shape=seats[i].shape) if is_sliced else stay[i]
        return _moved(old, new, before, seats[i], state.was_trainable.get(seats[i].path))

    def rejoined(keys: jax.tree_util.KeyPath, old: jax.Array, new: jax.Array, members: list[int]) -> jax.Array:
        # If parameters have left the vector, their places in it are known only if it joined all of them.
        for earlier in ([stay[i] for i in members if i in stay], state.layout.seats):
            if sum(math.prod(seat.shape) for seat in earlier) == np.size(old):
                before = dict(zip((s.path for s in earlier), _split(old, (s.shape for s in earlier)), strict=True))
                parts = zip(members, _split(new, (seats[i].shape for i in members)), strict=True)
                return _joined([moved(before.get(seats[i].path, part), part, i) for i, part in parts], new)
        raise _cannot_follow(keys)

    result = []
    owners = introspection.exact_owners(tx.init, fresh.inner, view.params(), view.treedef)
    for (keys, new), owner, is_curvature in zip(
        leaves, owners, introspection.curvature_leaves(fresh.inner), strict=True
    ):
        old = old_leaves.get(keys)
        if old is None or is_curvature:
            result.append(new)
        elif isinstance(owner, list):
            result.append(rejoined(keys, old, new, owner))
        elif owner is not None and (np.ndim(new) or view.treedef.num_nodes > 1):
            result.append(moved(old, new, owner))
        elif np.shape(old) == np.shape(new) or not np.size(new):
            result.append(old if np.size(new) else new)
        else:
            raise _cannot_follow(keys)
    return treedef.unflatten(result)


def _cannot_follow(keys: jax.tree_util.KeyPath) -> ValueError:
    return ValueError(
        f"the optimizer state at {jax.tree_util.keystr(keys)} cannot follow this change of rules, because it is not "
        "known which parameter each of its entries belongs to. Start again with state = tx.init(params)."
    )


def _moved(old: jax.Array, fresh: jax.Array, before: Seat, after: Seat, was_trainable: Booleans | None) -> jax.Array:
    """One owned leaf. Entries keep their state if they trained before and train now; the others start afresh."""
    if before.rules is after.rules:
        return old
    if not (introspection.is_entrywise(old, before.shape) and introspection.is_entrywise(fresh, after.shape)):
        return old if old.shape == fresh.shape else fresh
    if old.ndim > len(before.shape):
        return jax.vmap(lambda old, fresh: _moved(old, fresh, before, after, was_trainable))(old, fresh)
    old, fresh = _dense(old, before), _dense(fresh, after)
    kept: Booleans | bool = True if was_trainable is None else was_trainable
    for mask in (before.rules.trainable(old), after.rules.trainable(old)):
        kept = kept if mask is None else mask & kept
    stored = storage_for(after.rules).to_trained(jnp.where(kept, old, fresh), after.rules)
    return stored if stored.shape == after.shape else storage_for(after.rules).unfolded(stored, after.rules)


def _dense(seen: jax.Array, seat: Seat) -> jax.Array:
    stored = storage_for(seat.rules).folded(seen, seat.rules) if seen.ndim == len(seat.value_shape) else seen
    return storage_for(seat.rules).from_trained(stored, seat.rules)


def _split(vector: jax.Array, shapes: Iterable[Shape]) -> list[jax.Array]:
    shapes = list(shapes)
    parts = jnp.split(jnp.ravel(vector), list(itertools.accumulate(map(math.prod, shapes))))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def _joined(parts: list[jax.Array], like: jax.Array) -> jax.Array:
    return jnp.concatenate([part.ravel() for part in parts]).reshape(np.shape(like))


def with_dynamic_masks(tx: optax.GradientTransformation, state: OptimizerState, view: View) -> OptimizerState:
    """Restart the state of entries that a dynamic mask holds, or has just released.

    Momentum that a pruned entry kept would reach its neighbours through LAMB's norms or Muon's orthogonalization.
    """
    masks = dynamic_masks(view)
    if not masks:
        return state
    paths = {i: view.names[i] for i in masks}
    kept = {i: mask & state.was_trainable[paths[i]] if state.was_trainable else mask for i, mask in masks.items()}

    def restarted(old: jax.Array, fresh: jax.Array, owner: int | list[int] | None) -> jax.Array:
        if isinstance(owner, list):
            olds, news = (_split(x, (view.arrays[i].shape for i in owner)) for x in (old, fresh))
            return _joined(list(map(restarted, olds, news, owner)), old)
        return _restarted(old, fresh, kept[owner], view.arrays[owner].shape) if owner in kept else old

    params, (leaves, treedef) = view.params(), jax.tree.flatten(state.inner)
    fresh = jax.tree.leaves(tx.init(params))
    leaves = list(map(restarted, leaves, fresh, introspection.exact_owners(tx.init, state.inner, params, view.treedef)))
    if state.was_trainable and any(curvature := introspection.curvature_leaves(state.inner)):
        changed = jnp.stack([jnp.any(mask != state.was_trainable[paths[i]]) for i, mask in masks.items()]).any()
        for at in np.flatnonzero(curvature):
            leaves[at] = jnp.where(changed, jnp.asarray(fresh[at], leaves[at].dtype), leaves[at])
    was_trainable = {paths[i]: mask for i, mask in masks.items()} if state.was_trainable else {}
    return state._replace(inner=treedef.unflatten(leaves), was_trainable=was_trainable)


def _restarted(old: jax.Array, fresh: jax.Array, kept: Booleans, shape: Shape) -> jax.Array:
    if not introspection.is_entrywise(old, shape):
        if old.ndim == 0:  # a count or a hyperparameter, which only seems owned when the tree is a single Param
            return old
        kept = jnp.any(kept)  # a statistic over many entries, as in SM3, lasts while one of them trains
    return jnp.where(kept, old, jnp.asarray(fresh, old.dtype))


def within_bounds(state: OptimizerState, view: View) -> OptimizerState:
    """Project the second iterate that a schedule-free optimizer keeps.

    optax computes the params to evaluate from its difference to the params, which would grow for ever at a bound.
    """

    def is_schedule_free(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    def projected(node: optax.contrib.ScheduleFreeState) -> optax.OptState:
        leaves, treedef = jax.tree.flatten(node.z)
        parts = zip(leaves, introspection.owners(node.z, view.treedef), strict=True)
        return node._replace(z=treedef.unflatten(x if i is None else view.clipped(i, x) for x, i in parts))

    inner = jax.tree.map(lambda x: projected(x) if is_schedule_free(x) else x, state.inner, is_leaf=is_schedule_free)
    return state._replace(inner=inner)
