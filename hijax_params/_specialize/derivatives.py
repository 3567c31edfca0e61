"""The two ways in which a derivative inside a function would go wrong if its program were rewritten.

A derivative with respect to a weight has been taken on a plain array, and so has seen none of its rules. And the rule
of a custom derivative is Python that runs later, when a value of the finished trace that it closes over is gone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from .._jax import equations
from .._jax.arraylike import ArrayLike
from .._jax.patches import accept_as_operand
from .._jax.tracing import is_differentiated, trace_of
from .._jax.types import Shape
from .interpreter import Program


def _all_equations(jaxpr: Jaxpr, seen: set[int]) -> Iterator[JaxprEqn]:
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        for equation in jaxpr.eqns:
            yield equation
            for inner in equations.inner_jaxprs(equation):
                yield from _all_equations(inner, seen)


def may_differentiate(jaxpr: Jaxpr) -> bool:
    """A cheap first test. JAX names the equations of a derivative, but that of a scalar's identity has none."""
    if any("jvp(" in str(equation.source_info.name_stack) for equation in _all_equations(jaxpr, set())):
        return True
    read = {id(var) for equation in jaxpr.eqns for var in equation.invars}
    return any(id(var) not in read and not getattr(var.aval, "shape", ()) for var in jaxpr.invars)


@jax.tree_util.register_pytree_node_class
class _Watched(ArrayLike):
    """An array in a pytree node, which JAX rebuilds around a tracer of its own to differentiate with respect to it."""

    def __init__(self, array: jax.Array, note: Callable[[], None]) -> None:
        self._array, self._note = array, note

    def __jax_array__(self) -> jax.Array:
        return self._array

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    def tree_flatten(self) -> tuple[list[jax.Array], Callable[[], None]]:
        return [self._array], self._note

    @classmethod
    def tree_unflatten(cls, note: Callable[[], None], leaves: Sequence[jax.Array]) -> _Watched:
        if is_differentiated(leaves[0]):
            note()
        return cls(leaves[0], note)


accept_as_operand(_Watched)


def differentiates(function: Callable[..., object], types: Sequence[object], watched: Sequence[bool]) -> bool:
    """Whether `function`, on arrays of these types, takes a derivative with respect to one that is `watched`."""
    found = []

    def note() -> None:
        found.append(True)

    def run(*arrays: jax.Array) -> None:
        with contextlib.suppress(Exception):  # it has run on arrays, so only code that refuses a node can fail
            function(*(_Watched(x, note) if is_watched else x for x, is_watched in zip(arrays, watched, strict=True)))

    jax.eval_shape(run, *types)
    return bool(found)


def stale_closure(program: Program[Any]) -> JaxprEqn | None:
    """The first custom derivative whose rule closes over a value of the program's trace."""
    if (trace := program.trace()) is None:  # nothing refers to it any more
        return None
    custom = filter(equations.has_custom_rule, _all_equations(program.jaxpr, set()))
    return next((equation for equation in custom if _closes_over(equation, trace)), None)


def _closes_over(equation: JaxprEqn, trace: object) -> bool:
    """Traces the rule. What it closes over comes first among the operands, and JAX refuses a derivative for that."""

    def both_passes(*operands: jax.Array) -> None:
        last = max(i for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.inexact))

        def results(x: jax.Array) -> list[jax.Array]:
            outputs = equations.bind(equation, [*operands[:last], x, *operands[last + 1 :]])
            return [y for y in outputs if jnp.issubdtype(y.dtype, jnp.inexact)]

        outputs, backward = jax.vjp(results, operands[last])
        backward(outputs)

    try:
        closed = jax.make_jaxpr(both_passes)(*(var.aval for var in equation.invars))
    except Exception as error:  # a rule may also refuse a derivative that is never asked of it
        return isinstance(error, jax.errors.UnexpectedTracerError)
    inner = (jaxpr for each in _all_equations(closed.jaxpr, set()) for jaxpr in equations.inner_jaxprs(each))
    return any(trace_of(x) is trace for jaxpr in (closed, *inner) for x in getattr(jaxpr, "consts", ()))
