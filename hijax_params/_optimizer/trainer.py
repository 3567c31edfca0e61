"""`Trainer`: one optimizer step in place, on ref Params that the loss reaches by closure."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .._jax.closure import Closure, split_aux
from .._jax.sharding import beside
from .._param import Param, by_value, map_leaves, refs_of, share_value, trained
from .._storage import ref_copies
from .._storage.ref import is_frozen
from .._trees import paths as _paths
from .._trees.frameworks import is_site
from .._trees.sites import Site, Sites
from . import fixed_layout
from .param_labels import selecting_in
from .state import OptimizerState
from .step_counts import StepCounts
from .view import one_copy


class Trainer:
    """Trains ref Params in place, and keeps its optimizer state in Refs too.

    So a method that calls `step` can be given to `jax.jit` as it is, and an object can use the parameters of another
    in its loss while it trains only its own. Held entries never move, and flags and masks may change at any time.
    Each step is projected into the params' bounds. A quantized weight gets no optimizer state, and neither does an
    adapter's base in array storage.

    A Param that `hp.freeze` has just copied shares the numbers of its original again once it is in a Trainer, so two
    Trainers can divide one tree. A step raises if its loss reads any other copy in the place of the Trainer's Param.

    Args:
        tx: an optax transformation, not wrapped in `hp.optimizer`.
        params: a tree of Params with `storage="ref"`. For `optax.lookahead`, pass
            `optax.LookaheadParams(params, copy.deepcopy(params))`, and read `params` in the loss.
        step_counts: as in `hp.optimizer`.

    >>> w = hp.Param(1.0, storage="ref")
    >>> trainer = hp.Trainer(optax.sgd(0.25), {"w": w})
    >>> train = jax.jit(lambda x: trainer.step(lambda x: (w - x) ** 2, x))
    >>> print(train(3.0), w.value)
    4.0 2.0
    """

    def __init__(
        self, tx: optax.GradientTransformation, params: optax.Params, *, step_counts: StepCounts | None = None
    ) -> None:
        self._tx = fixed_layout.FixedLayout(tx, "Trainer", step_counts)
        self.params = params
        self._sites = Sites(params)
        self._left_out = list(filter(_is_left_out, self._sites.parameters))
        chosen = [site for site in self._sites.parameters if not _is_left_out(site)]
        self._own = self._sites.unambiguous(chosen)
        _check(chosen)
        if isinstance(params, optax.LookaheadParams) and _share_refs(*map(Sites, params)):
            raise ValueError(
                "the fast and the slow params are the same Refs. "
                "Use optax.LookaheadParams(params, copy.deepcopy(params))."
            )
        self._labelled = Sites(one_copy(params))
        snapshot = self._snapshot({})
        with selecting_in(self._labelled):
            raws, state = [param.raw for param in snapshot], self._tx.init(self._tree(snapshot))
        self._former = self._follow_originals()
        self._state = jax.tree.map(lambda x: jax.new_ref(beside(jnp.asarray(x), raws)), state)

    def _follow_originals(self) -> dict[Site, weakref.ref[Any]]:
        """Have each frozen copy share the numbers of its original again, which another Trainer may train.

        Returns their former Refs. A function that was compiled earlier still reads those, so `step` writes them too.
        """
        former, own = {}, {site.identity for site in self._own}
        for site in self._own:
            value, flags = refs_of(site.leaf)
            original = ref_copies.source_of(value)
            if original is not None and id(original) not in own and is_frozen(flags) and _are_equal(value, original):
                former[site] = weakref.ref(value)
                share_value(site.leaf, original)
        return former

    @property
    def state(self) -> OptimizerState:
        """A copy of the optimizer state, as plain arrays. Assign one to restore it."""
        return jax.tree.map(lambda ref: ref[...], self._state)

    @state.setter
    def state(self, state: OptimizerState) -> None:
        state = self._tx.upgraded(state)
        if isinstance(state, OptimizerState) and not state.was_trainable:  # release 0.1 stored none for L-BFGS
            state = state._replace(was_trainable={path: ref[...] for path, ref in self._state.was_trainable.items()})
        ours, theirs = (
            {_paths.path_of(keys): jnp.shape(leaf) for keys, leaf in jax.tree.leaves_with_path(tree)}
            for tree in (self._state, state)
        )
        if ours != theirs:
            differing = sorted({path for path, _ in ours.items() ^ theirs.items()})
            raise ValueError(
                f"the state does not fit this Trainer: it differs at {differing[:5]}. Assign the `.state` of a "
                "Trainer with the same transformation and the same shapes of parameters."
            )
        self._write(state)

    def _write(self, state: OptimizerState) -> None:
        """Write all of `state`, or raise and write nothing. A Ref cannot change its dtype."""
        pairs = list(zip(jax.tree.leaves_with_path(self._state), jax.tree.leaves(state), strict=True))
        for (keys, ref), leaf in pairs:
            if _is_inexact(leaf) and not _is_inexact(ref):
                raise TypeError(
                    f"the Trainer's state at {_paths.path_of(keys)!r} began as {ref.dtype}, and would truncate the "
                    "floating-point number that it gets now. Start it as a float, as in weight_decay=0.0 for 0."
                )
        for (_, ref), leaf in pairs:
            ref[...] = jax.lax.stop_gradient(jnp.asarray(leaf, ref.dtype))

    def step(self, loss: Callable[..., Any], *args: object, has_aux: bool = False) -> Any:
        """Differentiate `loss(*args)` with respect to this Trainer's params, update them, and return the loss.

        Line searches get their `value`, `grad` and `value_fn`. No derivative flows through the new values.

        Args:
            loss: reads the params by closure. It is traced, as under `jax.jit`, so if it raises nothing has changed.
            *args: passed to `loss`.
            has_aux: `loss` returns `(loss, aux)` and so does this.

        Returns:
            What `loss` returned, before the update.
        """
        aux_static: list[Any] = []

        def traced() -> tuple[Any, list[Any]]:
            result = split_aux(loss(*args), has_aux)
            # A Ref cannot leave a trace, and strings and the like need not enter one.
            leaves, treedef = jax.tree.flatten(jax.tree.map(_by_value, result[1], is_leaf=is_site))
            aux_static[:] = treedef, [None if hasattr(leaf, "dtype") else leaf for leaf in leaves]
            return result[0], [leaf if hasattr(leaf, "dtype") else None for leaf in leaves]

        closure = Closure(traced)
        self._check_reads(closure.captured)
        values = closure.read()

        def run(raws: list[jax.Array]) -> tuple[jax.Array, Any]:
            given = {site.identity: raw for site, raw in zip(self._own, raws, strict=True)}
            result, writes = closure(
                [given.get(id(x), value) for x, value in zip(closure.captured, values, strict=True)]
            )
            return result[0], (result[1], writes)

        raws = [trained(site.leaf) for site in self._own]
        (value, (aux, writes)), grads = jax.value_and_grad(run, has_aux=True)(raws)

        # The loss may have assigned to a value, a flag or the optimizer's state. The step starts from there.
        assigned = {id(closure.captured[position]): x for position, x in writes.items()}
        snapshot = self._snapshot(assigned)
        params = self._tree(snapshot)
        state = jax.tree.map(lambda ref: assigned[id(ref)] if id(ref) in assigned else ref[...], self._state)

        def value_fn(params: optax.Params) -> jax.Array:
            return run([site.leaf.raw for site in Sites(params).parameters])[0]

        with selecting_in(self._labelled):
            updates, state = self._tx.update(self._tree(grads), state, params, value, value_fn)
        closure.commit(writes)
        self._write(state)
        stepped = Sites(optax.apply_updates(params, updates)).parameters
        for site, old, new in zip(self._own, snapshot, stepped, strict=True):
            site.leaf.raw = raw = jnp.where(old.trainable, trained(new.leaf), trained(old))  # sums flush subnormals
            if site in self._former and (ref := self._former[site]()) is not None:
                ref[...] = jax.lax.stop_gradient(raw)
        treedef, others = aux_static
        aux = treedef.unflatten(other if array is None else array for array, other in zip(aux, others, strict=True))
        return (value, aux) if has_aux else value

    def _check_reads(self, captured: Sequence[object]) -> None:
        """Raise if the loss, which closes over `captured`, reads a parameter that is meant to train and would not."""
        read = set(map(id, captured))
        unread = {ref_copies.family_of(refs_of(site.leaf)[0]): site for site in self._own if site.identity not in read}
        for ref in captured:
            family = ref_copies.family_of(ref)
            if family is not None and family in unread and not is_frozen(ref_copies.flags_of(ref)):
                raise ValueError(
                    f"the loss does not read this Trainer's Param at {unread[family].path!r}, but another that was "
                    "copied to or from it by hp.freeze, hp.unfreeze or hp.wrap, and which would not train. Read the "
                    "Trainer's Params in the loss, and assign to their `.frozen` or `.mask` to change their rules."
                )
        if read.isdisjoint(site.identity for site in self._own):
            raise ValueError(
                "the loss reads none of this Trainer's params, so nothing would train. It must reach the same "
                'Params by closure. Note that hp.freeze and hp.wrap(tree, storage="ref") return new ones.'
            )
        if released := [site for site in self._left_out if not _is_left_out(site)]:
            _check(released)

    def _snapshot(self, assigned: dict[int, jax.Array]) -> list[Param]:
        """The params as they will be once the Refs in `assigned`, by id, have their new contents."""
        now = (map_leaves(lambda x: assigned.get(id(x), x), site.leaf) for site in self._own)
        return [fixed_layout.snapshot(param, trained(param)) for param in now]

    def _tree(self, leaves: Sequence[object]) -> optax.Params:
        """The user's structure, with None at each further place of a shared Param."""
        by_site = dict(zip(self._own, leaves, strict=True))
        return self._sites.treedef.unflatten([by_site.get(site) for site in self._sites.all])


def _by_value(node: object) -> object:
    return by_value(node) if isinstance(node, Param) else node


def _is_inexact(x: object) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact)


def _are_equal(a: jax.Ref, b: jax.Ref) -> bool:
    with jax.core.eval_context():
        return bool(jnp.array_equal(a[...], b[...], equal_nan=True))


def _is_left_out(site: Site) -> bool:
    """The parts of a quantized weight, and a frozen part that is in no Ref, such as an adapter's base, get no state."""
    is_frozen_array = isinstance(site.leaf, Param) and not refs_of(site.leaf) and site.leaf.frozen
    return site.must_stay_frozen or (site.owner is not None and is_frozen_array)


def _share_refs(a: Sites, b: Sites) -> bool:
    return not {site.identity for site in a.parameters if not _is_left_out(site)}.isdisjoint(x.identity for x in b.all)


def _check(sites: list[Site]) -> None:
    if not sites:
        raise ValueError("Trainer got no parameters. Pass a Param or a pytree of them, such as a list or a dict.")
    for site in sites:
        if not (isinstance(site.leaf, Param) and refs_of(site.leaf)):
            raise TypeError(
                f"Trainer updates in place, but the parameter at {site.path!r} is not backed by a Ref. "
                'Use params = hp.wrap(params, storage="ref"), and read those in the loss.'
            )
