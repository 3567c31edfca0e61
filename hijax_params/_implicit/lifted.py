"""A closure made fit for a custom derivative: a pure body, and the ordinary arrays that it works on.

A Param's rules sit in its reads, and a custom derivative may skip the body, or differentiate it many times. So the
rules are lifted out of it. Refs and hijax values are read first. Each hooked read is done first, and the body gets
its result. The masks of the other reads are found, so that they can be applied to the inputs as well.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from .._jax import equations
from .._jax import steps as _steps
from .._jax.closure import Closure
from .._jax.steps import Slot, Step
from .._jax.types import Booleans
from .._rules.hold import EVERYTHING, hold, hold_p, recording_reads, trainable_under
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

    def _run(self, outputs: Sequence[Slot], values: Sequence[jax.Array], args: object) -> list[Any]:
        given = dict(zip(self.inputs, [*boxed(values, self.rules), *jax.tree.leaves(args)], strict=True))
        return _steps.run(self.steps, given, outputs, effects=True)

    def main(self, values: Sequence[jax.Array], *args: object) -> Any:
        """The first half of the function's result. Nothing is computed for the second, or for assignments."""
        return self.main_treedef.unflatten(self._run(self.main_outputs, values, args))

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
        treedef = closure.out_treedef
        self.body = Body(rest, [*slots, *arguments], rules, outputs, treedef, treedef.children()[0], writes)

    def feeding_main(self) -> list[int]:
        """The positions of the floating-point values that the first half of the result is computed from."""
        used = _steps.needed(self.body.steps, self.body.main_outputs, effects=False)[1]
        return [at for at, x in enumerate(self.values) if self.body.inputs[at] in used and is_inexact(x)]

    def parameters(self) -> dict[int, jax.Array]:
        """By position, the floating-point values that the first half of the result uses as numbers.

        An entry that each of those uses holds is held in the returned array too.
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

        parameters = {}
        for at, x in enumerate(self.values):
            if uses[at] and is_inexact(x):
                if body.inputs[at] not in reachable:
                    x = hold(x, NOTHING)
                elif all(uses[at]):
                    masks = (functools.reduce(operator.and_, map(trainable, guards)) for guards in uses[at])
                    x = hold(x, functools.reduce(operator.or_, masks))
                parameters[at] = x
        return parameters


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
