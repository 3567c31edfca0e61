"""A jaxpr as a list of steps, which can be opened, cut and run in parts. JAX has no public way to do that.

A *slot* is any hashable object that stands for a value. Each slot is written by one step at most.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from . import equations

Slot = Hashable


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A slot that carries its value."""

    value: object


class Step(NamedTuple):
    equation: JaxprEqn | None  # None for a step that copies its one input
    inputs: list[Slot]
    outputs: list[Slot]

    @property
    def has_effects(self) -> bool:
        return self.equation is not None and bool(self.equation.effects)

    def __str__(self) -> str:
        """What it computes, whichever slots it has."""
        constants = [slot.value if isinstance(slot, Constant) else None for slot in self.inputs]
        return f"{self.equation and (self.equation.primitive, self.equation.params)} {constants}"


def new_slots(count: int) -> list[Slot]:
    return [object() for _ in range(count)]


def steps_of(jaxpr: Jaxpr, constants: Sequence[object], inputs: Sequence[Slot]) -> tuple[list[Step], list[Slot]]:
    """The steps of `jaxpr` on `inputs`, and the slots of its results."""
    slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(Constant, constants), *inputs], strict=True))

    def read(atoms: Iterable[Any]) -> list[Slot]:
        return [Constant(atom.val) if isinstance(atom, Literal) else slots[atom] for atom in atoms]

    steps = []
    for equation in jaxpr.eqns:
        steps.append(Step(equation, read(equation.invars), new_slots(len(equation.outvars))))
        slots.update(zip(equation.outvars, steps[-1].outputs, strict=True))
    return steps, read(jaxpr.outvars)


def opened(steps: Iterable[Step], wanted: equations.Wanted, *, control_flow: bool = False) -> list[Step]:
    """`steps`, with the body in the place of each call that contains a `wanted` equation.

    With `control_flow`, the bodies of loops, branches and custom derivatives are laid out too. That shows how they
    use their operands, but only the steps that `computable` finds can then be run.
    """
    result = []
    for step in steps:
        equation = step.equation
        bodies = equations.bodies(equation) if equation and equations.contains(equation, wanted) else None
        if equation is None or bodies is None or not (control_flow or equations.is_call(equation)):
            result.append(step)
            continue
        ends, passed_on = [], set[int]()
        for body, constants, shared in bodies:
            inputs = [step.inputs[position] for position in shared] + new_slots(len(body.invars) - len(shared))
            inner, outputs = steps_of(body, constants, inputs)
            result += opened(inner, wanted, control_flow=control_flow)
            ends += outputs
            passed_on.update(shared)
        if equations.is_call(equation):
            result += [Step(None, [end], [output]) for end, output in zip(ends, step.outputs, strict=True)]
        else:
            others = [slot for position, slot in enumerate(step.inputs) if position not in passed_on]
            result.append(Step(equation, [*others, *ends, *new_slots(1)], step.outputs))
    return result


def computable(steps: Iterable[Step], given: Iterable[Slot]) -> set[Slot]:
    """The slots that follow from `given` and constants alone, with no side effect."""
    known = set(given)
    for step in steps:
        known.update(slot for slot in step.inputs if isinstance(slot, Constant))
        if not step.has_effects and known.issuperset(step.inputs):
            known.update(step.outputs)
    return known


def sources(steps: Iterable[Step], given: Iterable[Slot]) -> dict[Slot, dict[Slot, None]]:
    """For each slot, those of `given` that it is computed from, in the order of the operands."""
    found = {slot: {slot: None} for slot in given}
    for step in steps:
        merged = {source: None for slot in step.inputs for source in found.get(slot, ())}
        found.update(dict.fromkeys(step.outputs, merged))
    return found


def needed(steps: Sequence[Step], outputs: Iterable[Slot], *, effects: bool) -> tuple[list[Step], set[Slot]]:
    """The steps that `outputs` depend on, and the slots that they read. With `effects`, prints and the like too."""
    kept, slots = [], set(outputs)
    for step in reversed(steps):
        if (effects and step.has_effects) or not slots.isdisjoint(step.outputs):
            kept.append(step)
            slots.update(step.inputs)
    return kept[::-1], slots


def run(steps: Sequence[Step], given: dict[Slot, Any], outputs: Sequence[Slot], *, effects: bool) -> list[Any]:
    """The values of `outputs`. Only the steps that they need are run."""
    values = dict(given)

    def read(slots: Iterable[Slot]) -> list[Any]:
        return [slot.value if isinstance(slot, Constant) else values[slot] for slot in slots]

    for step in needed(steps, outputs, effects=effects)[0]:
        operands = read(step.inputs)
        results = operands if step.equation is None else equations.bind(step.equation, operands)
        values.update(zip(step.outputs, results, strict=True))
    return read(outputs)
