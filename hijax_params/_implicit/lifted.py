"""A closure made fit for a custom derivative: a pure body, and the ordinary arrays that it works on.

A Param's rules sit in its reads, and a custom derivative may skip the body, or differentiate it many times. So the
rules are lifted out of it. Refs and hijax values are read first. Each hooked read is done first, and the body gets
its result. The masks of the other reads are found, so that they can be applied to the inputs as well.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from .._jax import equations
from .._jax import steps as _steps
from .._jax.closure import Closure
from .._jax.steps import Slot, Step
from .._jax.types import Booleans
from .._rules.hold import EVERYTHING, hold_p, recording_reads, trainable_under
from .._rules.hooked import hook_p
from .._rules.rules import NOTHING, Rules
from .._storage import hitype


def is_inexact(x: object) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def unboxed(values: Sequence[object]) -> tuple[list[jax.Array], list[Rules | None]]:
    """`values` as ordinary arrays, and what `boxed` needs to give hijax values their types back."""
    return list(map(hitype.unbox, values)), [getattr(hitype.type_of(x), "rules", None) for x in values]


def boxed(arrays: Iterable[jax.Array], rules: Iterable[Rules | None]) -> list[object]:
    return [x if rule is None else hitype.box(x, rule) for x, rule in zip(arrays, rules, strict=True)]


@dataclasses.dataclass(frozen=True)
class Body:
    """The pure function. It holds no tracer, so JAX may keep it and call it after the present trace has ended."""

    steps: list[Step]
    inputs: list[Slot]  # the lifted values, and then the arguments
    rules: list[Rules | None]  # of each lifted value
    outputs: list[Slot]
    treedef: jax.tree_util.PyTreeDef
    main_treedef: jax.tree_util.PyTreeDef
    writes: dict[int, Slot]

    @property
    def main_outputs(self) -> list[Slot]:
        return self.outputs[: self.main_treedef.num_leaves]

    def _run(
        self, outputs: Sequence[Slot], values: Sequence[jax.Array], args: object, *, effects: bool = True
    ) -> list[Any]:
        given = dict(zip(self.inputs, [*boxed(values, self.rules), *jax.tree.leaves(args)], strict=True))
        return _steps.run(self.steps, given, outputs, effects=effects)

    def main(self, values: Sequence[jax.Array], *args: object) -> Any:
        """The `main` of the function's result. Nothing is computed for `extra`, or for assignments."""
        return self.main_treedef.unflatten(self._run(self.main_outputs, values, args))

    def extra(self, values: Sequence[jax.Array], *args: object) -> Any:
        """The `extra` of the function's result, with no print or other side effect."""
        outputs = self.outputs[len(self.main_outputs) :]
        return self.treedef.children()[1].unflatten(self._run(outputs, values, args, effects=False))

    def whole(self, values: Sequence[jax.Array], *args: object) -> tuple[Any, dict[int, jax.Array]]:
        """The function's result, and its assignments for `Lifted.commit`."""
        results, count = self._run([*self.outputs, *self.writes.values()], values, args), len(self.outputs)
        return self.treedef.unflatten(results[:count]), dict(zip(self.writes, results[count:], strict=True))


class Lifted:
    """`fn`, which returns a pair `(main, extra)`, traced for arguments like `args`.

    Attributes:
        values: the arrays that `body` takes in the place of what `fn` closes over.
        out_types: the types of the leaves of the result.
        named_axes: the axes of `vmap` and `shard_map` that the collectives in `fn` run over.
    """

    def __init__(self, fn: Callable[..., tuple[object, object]], *args: object) -> None:
        with recording_reads():
            closure = Closure(fn, *args)
        self.commit, self.out_types = closure.commit, closure.split(closure.jaxpr.out_avals)[0]
        self.named_axes = equations.named_axes(closure.jaxpr)

        captured = dict(zip(_steps.new_slots(len(closure.captured)), closure.read(), strict=True))
        arguments = _steps.new_slots(len(jax.tree.leaves(args)))
        steps, results = _steps.steps_of(closure.jaxpr.jaxpr, closure.jaxpr.consts, [*captured, *arguments])
        outputs, writes = closure.split(results)

        steps = _steps.opened(steps, _is_hook)
        known = _steps.computable(steps, captured)
        reads = [step.outputs[0] for step in steps if _is_hook(step.equation) and step.outputs[0] in known]
        rest = [step for step in steps if not (_is_hook(step.equation) and step.outputs[0] in known)]
        rest, used = _steps.needed(rest, [*outputs, *writes.values()], effects=True)

        slots = [slot for slot in [*captured, *reads] if slot in used]
        self.values, rules = unboxed(_steps.run(steps, captured, slots, effects=False))
        self._steps, self._captured = steps, dict(zip(captured, closure.captured, strict=True))
        treedef = closure.out_treedef
        self.body = Body(rest, [*slots, *arguments], rules, outputs, treedef, treedef.children()[0], writes)

    @functools.cached_property
    def _sources(self) -> dict[Slot, dict[Slot, None]]:
        return _steps.sources(self._steps, self._captured)

    def sources(self, slot: Slot) -> list[Hashable]:
        """What `slot` is computed from, as keys that are equal in each trace that closes over the same objects."""
        return [_identity(self._captured[source]) for source in self._sources.get(slot, ())]

    def keys(self) -> list[Hashable]:
        """For each of `values`, a key that the same value has in another trace too."""
        keys, seen = list[Hashable](), collections.Counter[Hashable]()
        for slot in self.body.inputs[: len(self.values)]:
            steps = [] if slot in self._captured else _steps.needed(self._steps, [slot], effects=False)[0]
            key = (*self.sources(slot), *map(str, steps))
            keys.append((key, seen[key]))
            seen[key] += 1
        return keys

    def feeding_main(self) -> list[int]:
        """The positions of the floating-point values that `main` is computed from."""
        used = _steps.needed(self.body.steps, self.body.main_outputs, effects=False)[1]
        return [at for at, x in enumerate(self.values) if self.body.inputs[at] in used and is_inexact(x)]

    def parameters(self) -> dict[int, Booleans | None]:
        """By position, the floating-point values that `main` uses as numbers, and not as a mask.

        With each come the entries that one of those uses lets train, or None for all of them.
        """
        body = self.body
        given = dict(zip(body.inputs, boxed(self.values, body.rules), strict=False))
        steps = _steps.opened(body.steps, _is_hold, control_flow=True)
        steps = _steps.needed(steps, body.main_outputs, effects=True)[0]
        uses = _uses(steps, list(given), body.main_outputs)
        unfrozen = [step for step in steps if not _holds_everything(step.equation)]
        reachable = _steps.needed(unfrozen, body.main_outputs, effects=False)[1]

        def trainable(guard: Step) -> Booleans:
            assert guard.equation is not None
            return trainable_under(*_steps.run(steps, given, guard.inputs[1:], effects=False), **guard.equation.params)

        def union(at: int) -> Booleans | None:
            if body.inputs[at] not in reachable:
                return NOTHING
            masks = (functools.reduce(operator.and_, map(trainable, guards)) for guards in uses[at])
            return functools.reduce(operator.or_, masks) if all(uses[at]) else None

        return {at: union(at) for at, x in enumerate(self.values) if uses[at] and is_inexact(x)}


def _identity(captured: object) -> Hashable:
    """JAX copies a NumPy array each time that it captures one."""
    return (captured.dtype, captured.shape, captured.tobytes()) if isinstance(captured, np.ndarray) else id(captured)


def _is_hold(equation: JaxprEqn | None) -> bool:
    return equation is not None and equation.primitive is hold_p


def _holds_everything(equation: JaxprEqn | None) -> bool:
    return equation is not None and _is_hold(equation) and equation.params["known"] is EVERYTHING


def _is_hook(equation: JaxprEqn | None) -> bool:
    return equation is not None and equation.primitive is hook_p


def _passed_through(step: Step) -> Slot | None:
    """The input of `step` that has the same numbers as its output, if it is a step that reading a Param takes."""
    if step.equation is None or equations.only_retypes(step.equation):
        return step.inputs[0]
    is_ours = equations.operation(step.equation) in (hold_p, hook_p, hitype.Box, hitype.Unbox)
    return step.inputs[0] if is_ours else None


def _uses(steps: Sequence[Step], sources: Sequence[Slot], outputs: Sequence[Slot]) -> list[list[tuple[Step, ...]]]:
    """For each of `sources` and each use of it as numbers, the holds that it passed on its way there."""
    known = _steps.computable(steps, sources)
    routes: dict[Slot, tuple[int, tuple[Step, ...]]] = {slot: (at, ()) for at, slot in enumerate(sources)}
    ends, marks = list(outputs), []
    for step in steps:
        source = _passed_through(step)
        if source is None:
            ends += step.inputs
            continue
        is_hold = _is_hold(step.equation)
        marks += step.inputs[1:] if is_hold else []
        if source in routes:
            at, guards = routes[source]
            routes[step.outputs[0]] = at, ((*guards, step) if is_hold and known.issuperset(step.inputs) else guards)

    uses: list[dict[tuple[int, ...], tuple[Step, ...]]] = [{} for _ in sources]
    masks = {routes[slot][0] for slot in marks if slot in routes}  # a dynamic mask is floating-point too
    for at, guards in (routes[slot] for slot in ends if slot in routes):
        if at not in masks:
            uses[at][tuple(map(id, guards))] = guards
    return [list(distinct.values()) for distinct in uses]
