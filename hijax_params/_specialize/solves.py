"""Linear solves. What follows from frozen weights and held layers alone has no tangent.

jax 0.10 cannot differentiate a solve if a right-hand side has no tangent and another operand has one.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from .._jax import equations
from .._rules.hold import select
from .interpreter import Slot, computed, rule

Arrays = list[jax.Array]


@jax.custom_jvp
def _with_tangents(others: Arrays, sides: Arrays) -> Arrays:
    return sides


@_with_tangents.defjvp
def _jvp(primals: tuple[Arrays, Arrays], tangents: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
    """The zeros are selected from the other tangents, as JAX would drop constant ones."""
    floats = [x for x in jax.tree.leaves(tangents) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return primals[1], [
        side + sum(select(False, x).sum().real.astype(side.dtype) for x in floats) for side in tangents[1]
    ]


@rule(primitives.linear_solve_p)
def _linear_solve(equation: JaxprEqn, operands: list[Slot]) -> list[Slot]:
    arrays, count = computed(operands, equation), sum(equation.params["const_lengths"])
    return equations.bind(equation, [*arrays[:count], *_with_tangents(arrays[:count], arrays[count:])])
