"""Running a jaxpr in which some values are structures.

An equation with a structure among its operands goes to the rule for its primitive. If there is no rule, or it returns
None, the operands are computed and the equation runs as it is. So no equation is bypassed by accident.

A *slot* is the value of a variable while the program runs: an array, or a `Tracked` structure.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from .._jax import equations, programs
from .._jax.equations import Body, Operation
from .._jax.tracing import current_trace, trace_of
from .._jax.types import T
from . import report
from .merged import Merged, is_still_a_weight
from .structure import Structure, Value, dense

_HALF_PRECISION = jnp.bfloat16, jnp.float16


class Tracked:
    """A structure in a running program, and the path of the weight that it came from."""

    def __init__(self, structure: Structure, path: str, compute: Callable[[JaxprEqn | None], jax.Array] | None = None):
        """If given, `compute` makes the array from the arrays of earlier slots, so that no weight is built twice."""
        self.structure, self.path, self.trace = structure, path, current_trace()
        self.array: jax.Array | None = None
        self._compute = compute

    def array_for(self, reader: JaxprEqn | None) -> jax.Array:
        """The array, for the equation `reader`. It is made once, in this slot's own trace, and so outside any loop."""
        if self._compute is None and not self.structure.is_free:
            report.fell_back(self.path, self.structure, reader)
        if self.array is None:
            with programs.in_trace(self.trace):
                self.array = self._compute(reader) if self._compute else self.structure.dense()
        return self.array


Slot: TypeAlias = jax.Array | Tracked
Rule = Callable[[JaxprEqn, list[Slot]], Sequence[Slot] | None]
RULES: dict[Operation, Rule] = {}


def rule(*operations: Operation) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def tracked(value: Value, path: str) -> Slot:
    return Tracked(value, path) if isinstance(value, Structure) else value


def untracked(slot: Slot) -> Value:
    return slot.structure if isinstance(slot, Tracked) else slot


def arrays(slots: Sequence[Slot], reader: JaxprEqn | None) -> list[jax.Array]:
    """As `computed`, but no rounding is reported. That is left to the slot that is computed from these."""
    return [x.array_for(reader) if isinstance(x, Tracked) else x for x in slots]


def computed(tree: Any, reader: JaxprEqn | None = None) -> Any:
    """`tree` with arrays in the place of its structures, for the equation `reader`."""
    slots, treedef = jax.tree.flatten(tree)
    results = arrays(slots, reader)
    for slot, result in zip(slots, results, strict=True):
        if isinstance(slot, Tracked):
            report.merged(slot.path, slot.structure, result.dtype, reader)
    return treedef.unflatten(results)


def evaluate(body: Body, operands: Sequence[Slot]) -> list[Slot]:
    jaxpr = body.jaxpr
    values: dict[object, Any] = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*body.constants, *operands], strict=True))
    last_reader = {id(var): equation for equation in jaxpr.eqns for var in equation.invars}
    last_reader.update(dict.fromkeys(map(id, jaxpr.outvars)))  # type: ignore[arg-type]

    def read(atoms: Sequence[object]) -> list[Slot]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
        for var in equation.invars:  # outside jit, these are arrays that take memory
            if last_reader[id(var)] is equation and not isinstance(var, Literal):
                values.pop(var, None)
    return read(jaxpr.outvars)


def _results(equation: JaxprEqn, operands: list[Slot]) -> Sequence[Slot]:
    if not any(isinstance(x, Tracked) for x in operands):
        return equations.bind(equation, operands)
    results = None
    if function := RULES.get(equations.operation(equation)):
        with equations.context_of(equation):
            results = function(equation, operands)
    return _without_rule(equation, operands) if results is None else results


def _without_rule(equation: JaxprEqn, operands: list[Slot]) -> Sequence[Slot]:
    results = list(equations.bind(equation, computed(operands, equation)))
    for weight in (x for x in operands if isinstance(x, Tracked) and x.structure.has_adapter):
        # A cast to fewer bits is there for its rounding.
        if equation.primitive is primitives.convert_element_type_p and results[0].dtype in _HALF_PRECISION:
            report.merged(weight.path, weight.structure, results[0].dtype, equation)
        if is_still_a_weight(equation, weight.structure, results):
            return [Tracked(Merged(results[0]), weight.path)]
    return results


def type_of(slot: Slot) -> jax.ShapeDtypeStruct:
    with report.muted():  # finding a type computes no weight
        return jax.eval_shape(dense, untracked(slot))


class Program(Generic[T]):
    """`function(*operands)`, traced with arrays in the place of the structures.

    Only those arrays are arguments of the trace. All other operands and results pass through untouched.

    With `as_constants`, the function gets the computed weights instead, which outlive the trace. They are found again
    among the program's constants, so `jit` drops each one that the rules make needless.
    """

    def __init__(self, function: Callable[..., T], operands: Sequence[Slot], *, as_constants: bool = False) -> None:
        slots = {i: x for i, x in enumerate(operands) if isinstance(x, Tracked)}
        with report.muted():
            constants = {i: slot.structure.dense() for i, slot in slots.items() if as_constants}
        self._arguments = {} if as_constants else slots

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            given, trace = constants | dict(zip(self._arguments, arrays, strict=True)), current_trace()
            leaves, self._treedef = jax.tree.flatten(function(*(given.get(i, x) for i, x in enumerate(operands))))
            self._untraced = [None if trace_of(x) is trace else x for x in leaves]
            self.trace = weakref.ref(trace)
            return [x for x in leaves if trace_of(x) is trace]

        self._closed = jax.make_jaxpr(flat)(*map(type_of, self._arguments.values()))
        self._by_constant = {id(array): (array, slots[i]) for i, array in constants.items()}

    @property
    def jaxpr(self) -> Jaxpr:
        return self._closed.jaxpr

    @functools.cached_property
    def body(self) -> Body:
        return programs.without_dead_code(self._closed)

    def run(self, finish: Callable[[list[Slot]], Any] = list) -> T:
        """The function's result, which may have structures. `finish` gets those of its leaves that were traced."""
        body = self.body
        constants = [self._by_constant[id(x)][1] if id(x) in self._by_constant else x for x in body.constants]
        results = iter(finish(evaluate(body._replace(constants=constants), list(self._arguments.values()))))
        return self._treedef.unflatten(next(results) if x is None else x for x in self._untraced)


def call(function: Callable[..., T], operands: Sequence[Slot], finish: Callable[[list[Slot]], Any] = list) -> T:
    """Run a function that is written for arrays on slots."""
    return Program(function, operands).run(finish)
