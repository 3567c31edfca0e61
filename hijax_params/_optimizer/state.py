"""The state of `optimizer`, and how it follows a change of rules.

The state remembers the *layout* that it was made for. Parameters that were released in the same step form a
*cohort*, which has clocks of its own, so that their bias correction starts afresh.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._jax.sharding import sharded_like
from .._jax.types import Booleans, Shape
from .._param import trained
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
    layout: Layout  # first, so that a serializer which restores the fields in order checks it before the rest
    inner: optax.OptState  # the state of the wrapped transformation, with the clocks of cohort 0
    clocks: tuple[tuple[jax.Array, ...], ...]  # of cohorts 1, 2, ...
    was_trainable: dict[str, Booleans]  # the last dynamic masks, if the transformation must notice a change


def _seats(view: View) -> dict[int, Seat]:
    """By position among the sites. All are in cohort 0."""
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


def view_for(state: OptimizerState, params: optax.Params) -> View:
    """The view of `params`. A saved state may have its moments in the shape of a compact leaf, and goes on that way."""
    view = View(params)
    shapes = {i: trained(site.leaf).shape for i, site in enumerate(view.sites.all) if _is_compact(view, i)}
    shapes = {i: shape for i, shape in shapes.items() if shape != view.arrays[i].shape}
    if not shapes:
        return view
    seats = {seat.path: seat.shape for seat in state.layout.seats}
    as_stored = {i for i, shape in shapes.items() if seats.get(view.names[i]) == shape}
    # A serializer that stores only leaves has taken the layout from its target.
    owned = collections.defaultdict[int | None, set[Shape]](set)
    for leaf, i in zip(jax.tree.leaves(state.inner), introspection.owners(state.inner, view.treedef), strict=True):
        owned[i] |= {np.shape(leaf)} - {()}
    as_stored |= {i for i, shape in shapes.items() if owned[i] == {shape}}
    return View(params, as_stored) if as_stored else view


def _is_compact(view: View, i: int) -> bool:
    return view.arrays[i] is not None and storage_for(view.rules(i)).packs_trainable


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
    state = _with_names(state, view)
    state = state._replace(clocks=tuple(tuple(clocks.completed(state.inner, row)) for row in state.clocks))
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


def _with_names(state: OptimizerState, view: View) -> OptimizerState:
    """A saved state may call several parameters by one path. They are those of that path that train, in order."""
    names = collections.defaultdict(list)
    for site, name, array in zip(view.sites.all, view.names, view.arrays, strict=True):
        if name != site.path and array is not None:
            names[site.path].append(name)
    if not any(seat.path in names for seat in state.layout.seats):
        return state
    seats = [dataclasses.replace(s, path=names[s.path].pop(0)) if names[s.path] else s for s in state.layout.seats]
    return state._replace(layout=Layout(tuple(seats)))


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
    """The fresh inner state, with everything in it that the old one still knows."""
    old_leaves = dict(jax.tree.leaves_with_path(state.inner))
    leaves, treedef = jax.tree.flatten_with_path(fresh.inner)

    def moved(old: jax.Array, new: jax.Array, i: int) -> jax.Array:
        if i not in stay:
            return new
        is_sliced = stay[i].value_shape != seats[i].value_shape
        before = dataclasses.replace(stay[i], shape=seats[i].shape) if is_sliced else stay[i]
        return _moved(old, new, before, seats[i], state.was_trainable.get(seats[i].path))

    result = []
    owners, curvature = introspection.owners(fresh.inner, view.treedef), introspection.curvature_leaves(fresh.inner)
    for (keys, new), owner, is_curvature in zip(leaves, owners, curvature, strict=True):
        old = old_leaves.get(keys)
        if old is None or is_curvature:
            result.append(new)
        elif owner is not None and (np.ndim(new) or view.treedef.num_nodes > 1):
            result.append(moved(old, new, owner))
        elif _is_flattened(tx, view, keys, new):
            before = dict(zip((seat.path for seat in state.layout.seats), _split(old, state.layout), strict=True))
            parts = zip(seats.items(), _split(new, fresh.layout), strict=True)
            vectors = [moved(before.get(seat.path, part), part, i).ravel() for (i, seat), part in parts]
            result.append(jnp.concatenate([new[:0], *vectors]))
        elif np.shape(old) == np.shape(new):
            result.append(old)
        else:
            raise ValueError(
                f"the optimizer state at {jax.tree_util.keystr(keys)} would go from shape {np.shape(old)} to "
                f"{np.shape(new)} with this change of rules, and it is not known which parameter its entries belong "
                "to. Start again with state = tx.init(params)."
            )
    return treedef.unflatten(result)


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


def _is_flattened(tx: optax.GradientTransformation, view: View, keys: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
    """Whether a leaf has one number for each entry of all parameters, as under `optax.flatten`."""
    params = view.params()
    if np.shape(leaf) != (sum(array.size for array in jax.tree.leaves(params)),):
        return False
    doubled = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), params)
    other = dict(jax.tree.leaves_with_path(jax.eval_shape(tx.init, doubled))).get(keys)
    return other is not None and other.shape == (2 * leaf.size,)


def _split(vector: jax.Array, layout: Layout) -> list[jax.Array]:
    ends = np.cumsum([0, *(math.prod(seat.shape) for seat in layout.seats)])
    return [vector[a:b].reshape(seat.shape) for a, b, seat in zip(ends, ends[1:], layout.seats, strict=False)]


def with_dynamic_masks(tx: optax.GradientTransformation, state: OptimizerState, view: View) -> OptimizerState:
    """Restart the state of entries that a dynamic mask holds, or has just released.

    Momentum that a pruned entry kept would reach its neighbours through LAMB's norms or Muon's orthogonalization.
    """
    masks = dynamic_masks(view)
    if not masks:
        return state
    paths = {i: view.names[i] for i in masks}
    kept = {i: mask & state.was_trainable[paths[i]] if state.was_trainable else mask for i, mask in masks.items()}
    leaves, treedef = jax.tree.flatten(state.inner)
    fresh = jax.tree.leaves(tx.init(view.params()))
    parts = zip(leaves, fresh, introspection.owners(state.inner, view.treedef), strict=True)
    leaves = [_restarted(old, new, kept[i], view.arrays[i].shape) if i in kept else old for old, new, i in parts]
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
