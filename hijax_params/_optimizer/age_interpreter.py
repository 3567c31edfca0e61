"""Running a transformation once, on parameters whose step counts differ.

Its jaxpr is replayed with a vector in the place of each clock, one number for each age. A value that is computed from
such a vector is *batched*: it has a version for each age. As soon as it is known to belong to one parameter, only that
parameter's version is kept. So whatever comes later, such as a global norm, sees each update as it really is.

A value belongs to a parameter if it was computed from that parameter's *moments* alone, which are its leaves in the
state that has the clock. If no moments went into the value, it belongs to its *source*: the parameter whose gradient
it was computed from. A value that belongs to no single parameter stays batched, and the caller picks its version.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, primitives
from jax.interpreters import ad

from .._jax import equations, steps
from .._jax.types import T

_SEVERAL = -1  # in the place of a parameter's position
_Pieces = tuple[tuple[int, int], ...]  # a vector that joins parameters, as `optax.flatten` does: which, and how long
_Source = int | _Pieces | None
_SCALING = (primitives.mul_p, primitives.div_p, primitives.select_n_p)


class Value(NamedTuple):
    array: jax.Array  # with a first axis of ages, if it is batched
    batched_by: frozenset[int] = frozenset()  # the clocks that it has a version for each age of
    moments: Mapping[int, int] = types.MappingProxyType({})  # for each clock, the parameter whose moments went into it
    source: _Source = None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.array)[bool(self.batched_by) :]

    def at(self, row: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(self.array, row, keepdims=False) if self.batched_by else self.array


class Ages:
    """The interpreter."""

    def __init__(self, rows: Sequence[int]) -> None:
        """`rows` has the age of each parameter, as an index into the first axis of a batched value."""
        # With its row as a constant, the update of each parameter would be a kernel of its own for XLA to compile.
        self._first, *self._rows = jax.lax.optimization_barrier([np.uint32(row) for row in (0, *rows)])

    def of(self, owner: int | None, value: Value) -> jax.Array:
        """The version of `value` for the parameter at position `owner`. For None it is that of the first age."""
        return value.at(self._first if owner is None else self._rows[owner])

    def call(self, function: Callable[..., T], args: tuple[object, ...], given: list[Value]) -> tuple[list[Value], T]:
        """The leaves and the shapes of `function(*args)`, with `given` in the place of the leaves of `args`."""
        try:
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        except jax.errors.JAXTypeError as error:
            error.add_note("After a late release the transformation is traced, also outside jit. Use jax.lax.cond.")
            raise
        return self._run(traced.jaxpr, traced.consts, given), shapes

    def _run(self, jaxpr: Jaxpr, constants: Sequence[object], given: Sequence[Value]) -> list[Value]:
        inputs = steps.new_slots(len(given))
        values = dict(zip(inputs, given, strict=True))
        program, outputs = steps.steps_of(jaxpr, constants, inputs)

        def read(slots: Sequence[steps.Slot]) -> list[Value]:
            return [Value(x.value) if isinstance(x, steps.Constant) else values[x] for x in slots]  # type: ignore[arg-type]

        for step in program:
            assert step.equation is not None
            values.update(zip(step.outputs, self._equation(step.equation, read(step.inputs)), strict=True))
        return read(outputs)

    def _equation(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        is_cond = equation.primitive is primitives.cond_p and "branches_platforms" not in equation.params
        if (is_cond or equations.is_call(equation)) and not _concerns_one(operands):
            bodies = equations.bodies(equation)
            return self._cond(bodies, *operands) if is_cond else self._run(*bodies[0][:2], operands)
        shape = getattr(equation.outvars[0].aval, "shape", None) if equation.outvars else None
        return self._apply(lambda *arrays: equations.bind(equation, arrays), equation.primitive, shape, operands)

    def _cond(self, branches: Sequence[equations.Body], index: Value, *operands: Value) -> list[Value]:
        """Run each branch that some age takes, and select among their results one by one."""
        results = [self._branch(body, jnp.any(index.array == i), operands) for i, body in enumerate(branches)]
        select = functools.partial(self._apply, lambda *arrays: [jax.lax.select_n(*arrays)], primitives.select_n_p)
        return [select(choices[0].shape, [index, *choices])[0] for choices in zip(*results, strict=True)]

    def _branch(self, body: equations.Body, is_taken: jax.Array, operands: Sequence[Value]) -> list[Value]:
        known: list[Value] = []  # what is known of the results. Their tracers must not leave the trace

        def run() -> list[jax.Array]:
            results = self._run(body.jaxpr, body.constants, operands)
            known.extend(result._replace(array=is_taken) for result in results)
            return [result.array for result in results]

        traced = jax.make_jaxpr(run)()
        arrays = jax.lax.cond(is_taken, jaxpr_as_fun(traced), lambda: list(map(ad.zeros_like_aval, traced.out_avals)))
        return [result._replace(array=array) for result, array in zip(known, arrays, strict=True)]

    def _apply(
        self,
        function: Callable[..., list[jax.Array]],
        primitive: Primitive,
        shape: tuple[int, ...] | None,
        operands: list[Value],
    ) -> list[Value]:
        batched_by = frozenset[int]().union(*(x.batched_by for x in operands))
        moments, source = _moments(operands), _source(primitive, shape, operands)
        owners = {moments.get(clock, source) for clock in batched_by} - {None, _SEVERAL}
        owner = owners.pop() if len(owners) == 1 else None
        if not batched_by:
            results = function(*(x.array for x in operands))
        elif isinstance(owner, int):
            results, batched_by = function(*(self.of(owner, x) for x in operands)), frozenset()
        elif owner is not None and all(x.shape in ((), shape) for x in operands):
            results, batched_by = function(*(self._by_piece(x, owner) for x in operands)), frozenset()
        else:
            results = jax.vmap(function, [0 if x.batched_by else None for x in operands])(*(x.array for x in operands))
        return [Value(result, batched_by, moments, source) for result in results]

    def _by_piece(self, value: Value, pieces: _Pieces) -> jax.Array:
        """A scalar or a joined vector as a vector, in which each piece is of its own parameter's age."""
        if not value.batched_by:
            return value.array
        ends = np.cumsum([size for _, size in pieces])
        whole = (jnp.broadcast_to(self.of(owner, value), ends[-1]) for owner, _ in pieces)
        return jnp.concatenate([x[end - size : end] for x, (_, size), end in zip(whole, pieces, ends, strict=True)])


def _moments(operands: Sequence[Value]) -> dict[int, int]:
    """`Value.moments` of a result."""
    joined: dict[int, int] = {}
    for clock, owner in (item for operand in operands for item in operand.moments.items()):
        joined[clock] = owner if joined.get(clock, owner) == owner else _SEVERAL
    return joined


def _concerns_one(operands: Sequence[Value]) -> bool:
    """Whether a call or a branch involves one parameter at most, so that it can be run as one operation."""
    owners = {x.source for x in operands} | {owner for x in operands for owner in x.moments.values()}
    owners -= {None}
    is_settled = not any(x.batched_by for x in operands) or not owners or any(x.moments for x in operands)
    return is_settled and len(owners) <= 1 and not any(isinstance(owner, tuple) for owner in owners)


def _source(primitive: Primitive, shape: tuple[int, ...] | None, operands: Sequence[Value]) -> _Source:
    """`Value.source` of a result."""
    sources = {x.source for x in operands} - {None}
    if primitive is primitives.concatenate_p and len(shape or ()) == 1 and len(sources) > 1:
        parts = [x.source if isinstance(x.source, tuple) else ((x.source, x.shape[0]),) for x in operands]
        pieces = tuple((i, size) for part in parts for i, size in part if i is not None and i != _SEVERAL)
        sources = {pieces}
    elif len(sources) > 1 and not primitive.multiple_results and (shape or primitive in _SCALING):
        sources -= {_SEVERAL}  # a gradient keeps its source when a global norm scales it, but a sum of norms has none
    source = _SEVERAL if len(sources) > 1 else next(iter(sources), None)
    return _SEVERAL if isinstance(source, tuple) and shape != (sum(size for _, size in source),) else source
