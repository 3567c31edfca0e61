"""Which results of a jaxpr are its own arguments again, for `hp.jit`.

What must stay true: a result is reported only if it has the numbers of that argument whatever the arguments are. An
equation that is not known here makes its results unknown, which only costs a copy.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from .._jax import equations, programs
from .._jax.equations import Body
from .._jax.primitives import pvary_p, shard_map_p
from .._rules.hold import hold_p
from .._storage.hitype import Box, Unbox


@dataclasses.dataclass(frozen=True)
class _Argument:
    """The numbers of the argument at `position`, in its own `dtype` or a wider one."""

    position: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _Filled:
    """An array whose entries are all this finite `number`."""

    number: complex


_Fact: TypeAlias = _Argument | _Filled | None
_ZERO = _Filled(0)

_IDENTITIES = {hold_p, Box, Unbox, primitives.stop_gradient_p, pvary_p}
_RESHAPES = {primitives.broadcast_in_dim_p, primitives.reshape_p, primitives.squeeze_p}


def forwarded(jaxpr: Jaxpr, constants: Sequence[object]) -> list[int | None]:
    """For each result, the position of the argument that it equals in numbers and in type, or None."""
    types = [var.aval for var in jaxpr.invars]
    arguments = [_Argument(i, x.dtype) if isinstance(x, ShapedArray) else None for i, x in enumerate(types)]
    facts = _facts(Body(jaxpr, constants, range(0)), arguments)
    return [
        fact.position if isinstance(fact, _Argument) and var.aval == types[fact.position] else None
        for fact, var in zip(facts, jaxpr.outvars, strict=True)
    ]


def _facts(body: Body, operands: Sequence[_Fact]) -> list[_Fact]:
    jaxpr = body.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, body.constants), *operands], strict=True))

    def read(atoms: Sequence[Any]) -> list[_Fact]:
        return [_constant(atom.val) if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=False))
    return read(jaxpr.outvars)


def _constant(value: object) -> _Fact:
    """Only scalars on the host are read. JAX makes an array of zeros by broadcasting one."""
    if not isinstance(value, int | float | complex | np.generic | np.ndarray) or np.ndim(value):
        return None
    number = complex(value) if np.asarray(value).dtype != jax.dtypes.float0 else np.nan  # type: ignore[arg-type]
    return _Filled(number) if np.isfinite(number) else None


def _common(*facts: _Fact) -> _Fact:
    return facts[0] if len(set(facts)) == 1 else None


def _results(equation: JaxprEqn, operands: list[_Fact]) -> list[_Fact]:
    primitive = equation.primitive
    if equations.is_call(equation):
        is_placed = primitive is primitives.jit_p and programs.places_arrays(equation)
        return [] if is_placed else _facts(equations.bodies(equation)[0], operands)
    if primitive is primitives.cond_p:
        return list(map(_common, *(_facts(branch, operands[1:]) for branch in equations.bodies(equation))))
    if primitive is primitives.scan_p:
        shared, carried = equations.scan_counts(equation)
        return _carried(equations.bodies(equation)[0], operands[:shared], operands[shared : shared + carried])
    if primitive is primitives.while_p:
        body = equations.bodies(equation)[1]
        return _carried(body, operands[body.shared.start : body.shared.stop], operands[body.shared.stop :])
    if primitive is shard_map_p:
        return _mapped(equation, operands)
    return [_result(equation, operands)] if any(operands) else []


def _carried(body: Body, constants: list[_Fact], carry: list[_Fact]) -> list[_Fact]:
    """What is true of a loop's carry at the start, and which no iteration makes false."""
    layers = [None] * (len(body.jaxpr.invars) - len(constants) - len(carry))
    while (after := list(map(_common, carry, _facts(body, [*constants, *carry, *layers])))) != carry:
        carry = after
    return carry


def _mapped(equation: JaxprEqn, operands: list[_Fact]) -> list[_Fact]:
    """A result is an operand again if each device returns its own block, and the blocks are joined as they were cut."""
    cuts = list(zip(operands, equation.params["in_specs"], strict=True))
    results = zip(_facts(equations.bodies(equation)[0], operands), equation.params["out_specs"], strict=True)
    return [fact if {cut for operand, cut in cuts if operand == fact} == {spec} else None for fact, spec in results]


def _result(equation: JaxprEqn, operands: list[_Fact]) -> _Fact:
    primitive, first = equations.operation(equation), operands[0]
    if primitive in _IDENTITIES:
        return first
    if primitive in _RESHAPES:
        return first if isinstance(first, _Filled) else None
    if primitive is primitives.convert_element_type_p:
        return _converted(first, equation.params["new_dtype"])
    if primitive is primitives.select_n_p:
        return operands[1 + int(first.number.real)] if first in (_ZERO, _Filled(1)) else _common(*operands[1:])
    if primitive is primitives.neg_p:
        return first if first == _ZERO else None
    if primitive is primitives.mul_p:
        return _ZERO if _ZERO in operands and all(isinstance(x, _Filled) for x in operands) else None
    if primitive in (primitives.add_p, primitives.sub_p) and operands[1] == _ZERO:
        return first
    return operands[1] if primitive is primitives.add_p and first == _ZERO else None


def _converted(fact: _Fact, dtype: np.dtype) -> _Fact:
    if isinstance(fact, _Argument):
        return fact if dtype == fact.dtype or _holds_all_of(dtype, fact.dtype) else None
    if fact is None or fact.number.imag or not (fact == _ZERO or jnp.issubdtype(dtype, jnp.floating)):
        return None
    with np.errstate(all="ignore"):
        return _constant(np.asarray(fact.number.real).astype(dtype))


def _holds_all_of(wide: np.dtype, narrow: np.dtype) -> bool:
    is_float = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (wide, narrow))
    return is_float and wide.itemsize > narrow.itemsize and jnp.finfo(wide).nexp >= jnp.finfo(narrow).nexp
