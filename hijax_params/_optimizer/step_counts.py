"""Step counts. A *clock* is one that says how old a parameter's state is, as Adam's does for its bias correction.

optax has one of each for all parameters. Here they are a *table*, with a column for each clock and a row for each age
that a parameter has. Counts that drive schedules are not clocks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import PyTreeDef

from .._jax.tracing import Tracer
from .._jax.types import T
from .._trees import walk
from . import introspection
from .age_interpreter import Ages, Value

StepCounts = Mapping[type, str | Sequence[str]]
Update = Callable[[optax.Updates, optax.OptState], tuple[optax.Updates, optax.OptState]]

# By class name, because optax does not export all of these. The tests check the list against all of optax.
_OF_OPTAX = {
    "EmaState": ("count",),
    "FactoredState": ("count",),
    "GaLoreState": ("count",),
    "MadgradState": ("count",),
    "MomoAdamState": ("count",),
    "MuonState": ("count",),
    "ScaleByAdamState": ("count",),
    "ScaleByAdanState": ("t",),
    "ScaleByAdemamixState": ("count", "count_m2"),
    "ScaleByAmsgradState": ("count",),
    "ScaleByBeliefState": ("count",),
    "ScaleByNovogradState": ("count",),
    "ScaleByOptimisticGradientState": ("is_initial_step",),
    "ScaleByRStdDevWithCountState": ("count",),
    "ScaleByRmsWithCountState": ("count",),
    "ScaleBySimplifiedAdEMAMixState": ("t",),
    "ScheduleFreeState": ("weight_sum",),  # the weight of the steps that have been averaged so far
    "SophiaState": ("count",),
}


class _Clock(NamedTuple):
    """All positions are among the leaves of the whole state."""

    kind: type
    positions: list[int]  # several where GaLore and the Adam inside it count the same steps
    siblings: range  # the leaves of the state that it is a field of


def _fields_in_optax(node: object) -> tuple[str, ...]:
    return _OF_OPTAX.get(type(node).__name__, ()) if type(node).__module__.startswith("optax.") else ()


def _is_galore(node: object) -> bool:
    return bool(_fields_in_optax(node)) and type(node).__name__ == "GaLoreState"


@dataclasses.dataclass(frozen=True)
class Clocks:
    """Which leaves of a state are clocks: those of optax, and those that the user has named."""

    named: Mapping[type, tuple[str, ...]]

    @classmethod
    def of(cls, step_counts: StepCounts | None) -> Clocks:
        given = {} if step_counts is None else step_counts
        if not isinstance(given, Mapping) or not all(isinstance(kind, type) for kind in given):
            raise TypeError(
                f"step_counts must map the class of a state to the names of its counts, but it is {step_counts!r}. "
                'Write it as step_counts={MyState: "count"}.'
            )
        return cls({kind: (names,) if isinstance(names, str) else tuple(names) for kind, names in given.items()})

    def _fields(self, node: object) -> tuple[str, ...]:
        fields = self.named.get(type(node), _fields_in_optax(node))
        if isinstance(node, Mapping):  # the moments are dicts too, and a parameter may have any name
            return tuple(name for name in fields if name in node and _is_integer(node[name]))
        return fields

    def find(self, state: optax.OptState, start: int = 0) -> Iterator[_Clock]:
        """The clocks of `state`, in the order of a table's columns. `start` is the position of its first leaf."""
        for node in jax.tree.leaves(state, is_leaf=lambda node: bool(self._fields(node))):
            siblings = range(start, start + len(jax.tree.leaves(node)))
            if (fields := self._fields(node)) and (level := walk.branch(node)):
                scalars, nested = dict[object, int](), list[_Clock]()
                for key, child in level.children:
                    scalars |= {key: start} if jax.tree_util.all_leaves([child]) and not np.ndim(child) else {}
                    nested += self.find(child, start)
                    start += len(jax.tree.leaves(child))
                if missing := set(fields) - scalars.keys():
                    raise ValueError(
                        f"{type(node).__name__} has no scalar {min(missing)!r} to count steps in. Its scalars are "
                        f"{list(scalars)}. Name one of those in step_counts, and step a stack of states under vmap."
                    )
                same = [at for clock in nested for at in clock.positions] if _is_galore(node) else []
                yield from (_Clock(type(node), [scalars[name], *same], siblings) for name in fields)
                yield from () if same else nested
            start = siblings.stop

    def check(self, state: optax.OptState) -> None:
        """Raise if the user has named a count that `state` lacks."""
        for kind in {kind for kind, names in self.named.items() if names} - {clock.kind for clock in self.find(state)}:
            raise ValueError(
                f"step_counts names {list(self.named[kind])} of {kind.__name__}, but the state has no such count. "
                "Use the class that the transformation's `init` returns, and the name of its field."
            )

    def read(self, state: optax.OptState) -> list[jax.Array]:
        leaves = jax.tree.leaves(state)
        return [jnp.asarray(leaves[clock.positions[0]]) for clock in self.find(state)]

    def written(self, state: T, row: Sequence[jax.Array] | jax.Array) -> T:
        leaves, treedef = jax.tree.flatten(state)
        for column, clock in enumerate(self.expect(state, len(row))):
            for at in clock.positions:
                leaves[at] = jnp.array(row[column], jnp.result_type(leaves[at]))
        return treedef.unflatten(leaves)

    def expect(self, state: optax.OptState, count: int) -> list[_Clock]:
        """The clocks of `state`. Raises unless there are `count` of them, as in the table that goes with it."""
        found = list(self.find(state))
        if len(found) != count:
            raise ValueError(
                f"the state keeps {count} step counts for each parameter, but this optimizer has {len(found)}. "
                "Pass the step_counts= that the state was made with, or start with a new state."
            )
        return found

    def step(
        self,
        update: Update,
        grads: optax.Updates,
        state: optax.OptState,
        treedef: PyTreeDef,
        table: jax.Array,
        rows: Sequence[int],
    ) -> tuple[optax.Updates, optax.OptState, jax.Array]:
        """`update(grads, state)`, in which the parameter at position `i` of `treedef` has the clocks `table[rows[i]]`.

        Returns the next table too. A result that belongs to no parameter is computed with the first row.
        """
        clocks = self.expect(state, table.shape[1])
        if not isinstance(table, Tracer) and (np.asarray(table) == np.asarray(table)[:1]).all():
            updates, state = update(grads, self.written(state, table[0]))
            return updates, state, jnp.broadcast_to(as_row(self.read(state)).astype(table.dtype), table.shape)

        sources = zip(jax.tree.leaves(grads), introspection.owners(grads, treedef), strict=True)
        given = [Value(leaf, source=owner) for leaf, owner in sources]
        leaves, owners = jax.tree.leaves(state), introspection.owners(state, treedef)
        values = [Value(leaf, source=owner) for leaf, owner in zip(leaves, owners, strict=True)]
        for column, clock in enumerate(clocks):
            for at in clock.siblings:
                if (owner := owners[at]) is not None:
                    values[at] = values[at]._replace(moments={**values[at].moments, column: owner})
            for at in clock.positions:
                values[at] = Value(table[:, column].astype(jnp.result_type(leaves[at])), frozenset({column}))

        ages = Ages(rows)
        results, shapes = ages.call(update, (grads, state), given + values)
        owners = [owner for part in shapes for owner in introspection.owners(part, treedef)]
        arrays = [ages.of(owner, result) for owner, result in zip(owners, results, strict=True)]
        start = len(jax.tree.leaves(shapes[0]))
        columns = [jnp.array(results[start + clock.positions[0]].array, table.dtype) for clock in self.find(shapes[1])]
        table = jnp.stack([jnp.broadcast_to(column, len(table)) for column in columns], axis=1)
        updates, state = jax.tree.structure(shapes).unflatten(arrays)
        return updates, state, table


def as_row(clocks: Sequence[jax.Array]) -> jax.Array:
    """The clocks in one array, which is floating-point if one of them is."""
    dtype = float if any(jnp.issubdtype(clock.dtype, jnp.floating) for clock in clocks) else int
    return jnp.array([clock.astype(dtype) for clock in clocks], dtype)


def _is_integer(leaf: object) -> bool:
    return isinstance(leaf, int) or jnp.issubdtype(getattr(leaf, "dtype", float), jnp.integer)
