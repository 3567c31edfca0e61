"""The rules for equations with a body. Each calls JAX's own function again, on a body that runs the interpreter."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, primitives
from jax.sharding import NamedSharding

from .._jax import equations, programs
from .._jax.primitives import shard_map_p
from .._jax.tracing import current_trace
from . import report
from .body_moves import IntoBody, Layers, Operand, Shard
from .interpreter import Slot, Tracked, computed, evaluate, rule, tracked, untracked
from .structure import Value, moved, trained_layers

_MOST_RUNS = 8  # each run of layers is a loop to compile, so only this many of the longest get one of their own


@rule(primitives.jit_p, primitives.closed_call_p)
def _call(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    if equation.primitive is primitives.jit_p and programs.places_arrays(equation):
        return None
    return evaluate(equations.bodies(equation)[0], operands)


class _Returns:
    """Passes a weight that a body returns unchanged around that body. NNX's transforms return all their weights."""

    def __init__(self, equation: JaxprEqn) -> None:
        self._equation, self._sources = equation, dict[int, int]()

    def leaving(self, results: Sequence[Slot], inputs: Sequence[Slot]) -> list[jax.Array | None]:
        """What the body is to return: arrays, and None for each structure that is one of its `inputs`."""
        places = {id(x): i for i, x in enumerate(inputs) if isinstance(x, Tracked)}
        self._sources = {i: places[id(x)] for i, x in enumerate(results) if id(x) in places}
        return [None if i in self._sources else computed(x, self._equation) for i, x in enumerate(results)]

    def outside(self, results: Sequence[Any], operands: Sequence[Slot]) -> list[Slot]:
        """The results of the equation, with its `operands` in the place of each None."""
        return [operands[self._sources[i]] if i in self._sources else x for i, x in enumerate(results)]


@rule(*equations.CHECKPOINTS)
def _checkpoint(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    if equation.params.get("differentiated"):  # a backward pass inside the function, which cannot be called anew
        return None
    outside, returns = current_trace(), _Returns(equation)

    def brought_in(x: Slot) -> Slot:
        """A new slot, so that a dense weight is built inside and not kept. One from outside a loop is built once."""
        return Tracked(x.structure, x.path) if isinstance(x, Tracked) and x.trace is outside and x.array is None else x

    def body() -> list[jax.Array | None]:
        inputs = list(map(brought_in, operands))
        return returns.leaving(evaluate(equations.bodies(equation)[0], inputs), inputs)

    return returns.outside(programs.checkpoint_like(equation, body)(), operands)


@rule(primitives.cond_p)
def _cond(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    def branch(body: equations.Body) -> list[jax.Array]:
        return computed(evaluate(body, operands[1:]), equation)

    branches = [functools.partial(branch, body) for body in equations.bodies(equation)]
    return None if equation.params.get("branches_platforms") else jax.lax.switch(operands[0], branches)


@rule(primitives.while_p)
def _while(equation: JaxprEqn, operands: list[Slot]) -> list[Slot]:
    """Only the loop's constants stay structures. JAX has made constants of the weights that it carries unchanged."""
    test, body = equations.bodies(equation)

    def results(part: equations.Body, carry: list[jax.Array]) -> list[jax.Array]:
        return computed(evaluate(part, [*(operands[i] for i in part.shared), *carry]), equation)

    def step(carry: list[jax.Array]) -> list[jax.Array]:
        new = results(body, carry)
        if not cast(ShapedArray, test.jaxpr.outvars[0].aval).shape:
            return new
        (goes_on,) = results(test, carry)  # under `vmap`, each example stops by itself
        leading = range(goes_on.ndim)
        pairs = zip(new, carry, strict=True)
        return [jnp.where(jax.lax.broadcast_in_dim(goes_on, x.shape, leading), x, old) for x, old in pairs]

    carry = computed(operands[body.shared.stop :], equation)
    return jax.lax.while_loop(lambda carry: jnp.any(results(test, carry)[0]), step, carry)


def _enter(
    equation: JaxprEqn, slots: Sequence[Slot], moves: Sequence[IntoBody]
) -> tuple[list[Operand], Callable[[Sequence[jax.Array]], list[Slot]]]:
    """The arrays that a body needs for `slots`, and a function from what it gets of them to its own slots."""
    values: list[Value] = []
    for slot, move in zip(slots, moves, strict=True):
        value = moved(untracked(slot), move)
        values.append(move.on(computed(slot, equation)) if value is None else value)
    operands = list(dict.fromkeys(x for x in jax.tree.leaves(values) if isinstance(x, Operand)))

    def inside(arrays: Sequence[jax.Array]) -> list[Slot]:
        given = dict(zip(operands, arrays, strict=True))
        filled = jax.tree.map(lambda x: given[x] if isinstance(x, Operand) else x, values)
        return [tracked(value, getattr(slot, "path", "")) for value, slot in zip(filled, slots, strict=True)]

    return operands, inside


def _has_only_arrays(variables: Sequence[Any]) -> bool:
    return all(isinstance(var.aval, ShapedArray) for var in variables)


def _runs(length: int, patterns: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """The *runs*: stretches of layers in which the same stacks train. Short ones are joined, but not at the ends."""
    changes = {int(i) + 1 for pattern in patterns for i in np.flatnonzero(pattern[1:] != pattern[:-1])}
    runs = list(itertools.pairwise(sorted({0, length, *changes})))
    longest = sorted(runs[1:-1], key=lambda run: run[0] - run[1])[:_MOST_RUNS]
    return list(itertools.pairwise(sorted({*runs[0], *runs[-1], *itertools.chain(*longest)})))


@rule(primitives.scan_p)
def _scan(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    """One loop for each run of layers. A loop in which nothing has a derivative gets no backward pass from JAX."""
    (shared, carried), params = equations.scan_counts(equation), equation.params
    if not params["length"] or not _has_only_arrays([*equation.invars[shared:], *equation.outvars]):
        return None
    constants, carry, stacks = operands[:shared], operands[shared : shared + carried], operands[shared + carried :]
    patterns = [trained_layers(params["length"], untracked(stack)) for stack in stacks]
    runs = _runs(params["length"], list(itertools.chain(*patterns)))
    for stack, its_patterns in zip(stacks, patterns, strict=True):
        held = {i for pattern in its_patterns for run in runs if not pattern[slice(*run)].any() for i in range(*run)}
        if held and isinstance(stack, Tracked):
            report.made_cheap(stack.path, f"scan ({len(held)} of {params['length']} layers held)")

    def loop(carry: list[jax.Array], start: int, stop: int) -> tuple[list[jax.Array], list[Slot]]:
        sliced, inside = _enter(equation, stacks, [Layers(start, stop)] * len(stacks))
        returns = _Returns(equation)

        def body(carry: list[jax.Array], arrays: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array | None]]:
            layers = inside(arrays)
            results = evaluate(equations.bodies(equation)[0], [*constants, *carry, *layers])
            return computed(results[:carried], equation), returns.leaving(results[carried:], layers)

        arrays = [operand.array for operand in sliced]
        carry, outputs = jax.lax.scan(body, carry, arrays, stop - start, params["reverse"], params["unroll"])
        return carry, returns.outside(outputs, stacks)

    carry, outputs = computed(carry, equation), {}
    for run in reversed(runs) if params["reverse"] else runs:
        carry, outputs[run] = loop(carry, *run)  # type: ignore[arg-type, assignment]
    return [*carry, *map(_joined, zip(*(outputs[run] for run in runs), strict=True))]


def _joined(pieces: Sequence[Any]) -> Slot:
    """A stacked output from those of the runs. One that a run has handed back whole is the same for all."""
    whole = next((piece for piece in pieces if isinstance(piece, Tracked)), None)
    return whole or (pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces))


@rule(shard_map_p)
def _shard_map(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    params = equation.params
    if not _has_only_arrays(equation.invars) or any(spec.unreduced or spec.reduced for spec in params["in_specs"]):
        return None
    moves = [Shard(NamedSharding(params["mesh"], spec)) for spec in params["in_specs"]]
    split, inside = _enter(equation, operands, moves)

    def body(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(computed(evaluate(equations.bodies(equation)[0], inside(arrays)), equation))

    options = {name: params[name] for name in ("mesh", "out_specs", "check_vma")}
    specs, names = tuple(operand.spec for operand in split), params["newly_manual_axes"]
    mapped = jax.shard_map(body, in_specs=specs, axis_names=names, **options)
    return jax.jit(mapped)(*(operand.array for operand in split))
