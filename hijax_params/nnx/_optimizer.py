"""`Optimizer`: `hp.optimizer` with the interface of `nnx.Optimizer`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.nnx.filterlib import Filter

from .._jax.tracing import Tracer
from .._jax.types import T
from .._optimizer import OptimizerState, introspection, optimizer
from .._optimizer.step_counts import StepCounts
from .._param import Derived, Param, map_leaves
from .._trees import paths as _paths
from ._assignment import Inner, for_params
from ._box import filtering
from ._variable import contents

Ties = tuple[tuple[str, ...], ...]  # for each shared variable, all its paths

_SHARDING = ("out_sharding", "sharding_rules", "mesh", "eager_sharding")  # the metadata that Flax shards a value by


def _has_trainable(held: object) -> bool:
    """Whether a variable's contents have numbers that are not frozen. A tie has none."""
    leaves = jax.tree.leaves(held, is_leaf=lambda x: isinstance(x, Param))
    return not all(isinstance(x, Param) and x.frozen is True for x in leaves)


def _is_whole(node: object) -> bool:
    return isinstance(node, nnx.Variable | Param | Derived)


def _by_path(tree: object) -> dict[str, Any]:
    return {_paths.path_of(keys): node for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_whole)}


def _distinct(nodes: list[T]) -> list[T]:
    """Each variable once. Bare arrays are separate even if they are one object."""
    return list({id(node) if isinstance(node, nnx.Variable) else -i: node for i, node in enumerate(nodes)}.values())


@dataclasses.dataclass(frozen=True)
class _Weight:
    """One thing to train, with all the places where it stands."""

    paths: tuple[str, ...]
    variables: list[nnx.Variable]  # several only where a JAX transform has made copies of a shared one

    def param(self) -> Inner | jax.Array:
        first, *copies = map(contents, self.variables)
        if not isinstance(first, Inner) and self.variables[0].get_metadata("frozen", False):
            raise TypeError(
                f"the stock variable at {self.paths[0]!r} has frozen=True in its metadata, which nnx.grad ignores. "
                f"Make that its rule, with model = hp.wrap(model, {type(self.variables[0]).__name__}), or leave it out "
                "with wrt=."
            )
        if any(jax.tree.structure(copy) != jax.tree.structure(first) for copy in copies):
            raise ValueError(
                f"{list(self.paths)} were one variable when the Optimizer was made, but now they have different "
                "rules. Set the rules on all of them, or make a new Optimizer if they are meant to be separate."
            )
        # A new object, as two variables may hold the same core Param without being tied.
        return for_params(lambda x: map_leaves(lambda leaf: leaf, x) if isinstance(x, Param) else x, first)

    def gradient(self, grads: Mapping[str, object]) -> object:
        """`nnx.grad` gives a shared variable one gradient, and `jax.grad` gives it a part at each path."""
        found = _distinct([grads[path] for path in self.paths if path in grads])
        parts = [contents(node) if isinstance(node, nnx.Variable) else node for node in found]
        if len(parts) > 1:
            dense = for_params(lambda part: part.raw if isinstance(part, Param) else part, parts)
            return functools.reduce(functools.partial(jax.tree.map, operator.add), dense)
        if not parts and _has_trainable(contents(self.variables[0])):
            raise ValueError(
                f"the gradients have nothing at {self.paths[0]!r}. Differentiate with respect to all that the "
                "Optimizer's wrt= selects. Only frozen parameters may be left out."
            )
        return parts[0] if parts else for_params(lambda _: None, contents(self.variables[0]))

    def sharded(self, moment: jax.Array) -> jax.Array:
        """Lay out a part of the optimizer state as the variable's metadata says, as `nnx.Optimizer` does."""
        variable = self.variables[0]
        metadata = {name: value for name, value in variable.get_metadata().items() if name in _SHARDING}
        if "optimizer_sharding" in variable.get_metadata():
            metadata["out_sharding"] = variable.optimizer_sharding
        elif not isinstance(moment, Tracer):  # it was made like the parameter, sharding included
            return moment
        if "out_sharding" not in metadata or jnp.shape(moment) != variable.shape:
            return moment
        return nnx.OptState(moment, hijax=False, ref=False, **metadata).get_value()

    def add(self, update: Inner | jax.Array) -> None:
        for variable in self.variables:
            old = contents(variable)
            if not _has_trainable(old):
                continue
            new = for_params(
                lambda x, dx: x if getattr(x, "frozen", False) else optax.apply_updates(x, dx), old, update
            )
            if variable.ref:
                variable[...] = new
            else:
                variable.set_raw_value(new)


class _Weights:
    """The variables of a model that `wrt` selects, each once, in the structure of `nnx.state(model, wrt)`."""

    def __init__(self, model: object, wrt: Filter, ties: Ties) -> None:
        state = nnx.state(model, nnx.All(nnx.Variable, wrt), graph=True)
        selected = _by_path(state)
        # A State has a shared variable at its first path only, and a pytree has it at all of them.
        everywhere = selected | _by_path(model)
        paths_of: dict[int, list[str]] = {}
        for path, node in everywhere.items():
            paths_of.setdefault(id(node), []).append(path)
        tied = {path: tie for tie in ties for path in tie if path in everywhere}
        self.by_path: dict[str, _Weight] = {}
        seen: set[str] = set()
        for path in selected:
            if path not in seen:
                roots = [other for other in tied.get(path, (path,)) if other in everywhere]
                paths = tuple(dict.fromkeys(other for root in roots for other in paths_of[id(everywhere[root])]))
                self.by_path[path] = _Weight(paths, _distinct([everywhere[other] for other in paths]))
                seen.update(paths)
        self.state = state
        if len(self.by_path) < len(selected):
            self.state = nnx.filter_state(state, lambda keys, _: "/".join(map(str, keys)) in self.by_path)
        self._treedef = jax.tree.structure(self.state, is_leaf=_is_whole)

    def ties(self) -> Ties:
        return tuple(weight.paths for weight in self.by_path.values() if len(weight.paths) > 1)

    def params(self) -> nnx.State:
        return self._treedef.unflatten([weight.param() for weight in self.by_path.values()])

    def gradients(self, grads: object) -> nnx.State:
        by_path = _by_path(grads)
        return self._treedef.unflatten([weight.gradient(by_path) for weight in self.by_path.values()])

    def sharded(self, state: OptimizerState) -> OptimizerState:
        # The weight of each array that `tx` sees, of which a Derived has several.
        seen = [for_params(lambda _, weight=weight: weight, weight.param()) for weight in self.by_path.values()]
        weights, structure = jax.tree.flatten(self._treedef.unflatten(seen))
        leaves, treedef = jax.tree.flatten(state.inner)
        owned = zip(leaves, introspection.owners(state.inner, structure), strict=True)
        return state._replace(inner=treedef.unflatten([x if i is None else weights[i].sharded(x) for x, i in owned]))

    def add(self, updates: object) -> None:
        for weight, update in zip(self.by_path.values(), self._treedef.flatten_up_to(updates), strict=True):
            weight.add(update)


class Optimizer(nnx.Optimizer):
    """As `nnx.Optimizer`, but held entries never move and have no influence on `tx`.

    It follows changes of `frozen` and of masks between steps, and keeps no state for frozen parameters. A shared
    variable trains as one. Which variables are shared is recorded here, so make a new Optimizer after untying two.
    The moments are sharded like their parameters, or by `optimizer_sharding`, but `nnx.get_partition_spec` does not
    describe them.

    Args:
        model: a module, or any tree of variables.
        tx: an optax transformation. It sees `nnx.state(model, wrt)` with plain arrays in it. Make its masks and labels
            with `hp.labels`, which takes NNX filters.
        wrt: a filter for the variables to train.
        step_counts: as in `hp.optimizer`.

    >>> from flax import nnx
    >>> import hijax_params.nnx as hpx
    >>> model = nnx.Dict(w=hpx.Param(jnp.ones(2), mask=[False, True]))
    >>> optimizer = hpx.Optimizer(model, optax.adamw(0.1, weight_decay=0.1))
    >>> _ = optimizer.update(model, nnx.grad(lambda model: model.w.sum())(model))
    >>> print([f"{x:.2f}" for x in model.w[...]])
    ['1.00', '0.89']
    """

    def __init__(
        self,
        model: object,
        tx: optax.GradientTransformation,
        *,
        wrt: Filter = nnx.Param,
        step_counts: StepCounts | None = None,
    ) -> None:
        tx = tx if step_counts is None else optimizer(tx, step_counts=step_counts)
        weights = _Weights(model, wrt, ())
        if not weights.by_path:
            raise ValueError(f"wrt={wrt!r} selects no variable of the {type(model).__name__}, so nothing would train.")
        self.tx, self.wrt, self.graph = tx, wrt, None
        self._ties = weights.ties()  # `jax.jit` turns a shared variable into copies, which must still train as one
        self.step = nnx.OptState(jnp.zeros((), jnp.uint32), hijax=False)
        with filtering(weights.state):
            state = optimizer(tx).init(weights.params())
        # Freezing changes the structure of the state. Inside one variable, every NNX transform can bring that back.
        self.opt_state = nnx.OptState(weights.sharded(state), hijax=False)

    def update(self, model: object, grads: object, /, **extra: object) -> nnx.State:
        """Take one step in place.

        Args:
            model: the model to change.
            grads: its gradient, from `nnx.grad` or from `jax.grad`.
            **extra: passed to `tx`. A `value_fn` gets a State, for `nnx.merge`.

        Returns:
            The updates that were added.
        """
        weights = _Weights(model, self.wrt, self._ties)
        if "grad" in extra:
            extra["grad"] = weights.gradients(extra["grad"])
        params, gradients = weights.params(), weights.gradients(grads)
        with filtering(weights.state):
            updates, state = optimizer(self.tx).update(gradients, self.opt_state.get_value(), params, **extra)
        # Check all variables first, so that a step which fails changes none.
        for variable in (self.opt_state, *(v for weight in weights.by_path.values() for v in weight.variables)):
            variable._check_can_update()
        weights.add(updates)
        self.opt_state.set_value(state)
        self.step[...] += 1
        return updates

    def adapt(self, model: object) -> None:
        """Fit the state to changed rules now, as the next `update` would. Call it before a scan that carries it.

        Args:
            model: the model, with its new rules.
        """
        weights = _Weights(model, self.wrt, self._ties)
        with filtering(weights.state):
            self.opt_state.set_value(optimizer(self.tx).adapt(self.opt_state.get_value(), weights.params()))
