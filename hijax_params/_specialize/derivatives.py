"""The two ways in which a derivative inside a function would go wrong if its program were rewritten.

A derivative with respect to a weight has been taken on a plain array, and so has seen none of its rules. And the rule
of a custom derivative is Python that runs later, when a value of the finished trace that it closes over is gone.
"""

from __future__ import annotations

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


@jax.tree_util.register_pytree_node_class
class _Watched(ArrayLike):
    """An array in a pytree node, which JAX rebuilds around a tracer of its own to differentiate with respect to it.

    The function must run as it did on arrays, so this passes for one in `isinstance`, and `w *= 2` gives a new array.
    """

    __class__ = jax.Array  # type: ignore[assignment]
    __iadd__, __isub__ = ArrayLike.__add__, ArrayLike.__sub__
    __imul__, __itruediv__ = ArrayLike.__mul__, ArrayLike.__truediv__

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


def weight_derivative(
    jaxpr: Jaxpr, function: Callable[..., object], types: Sequence[object], watched: Sequence[bool]
) -> str:
    """Why `function`, whose program is `jaxpr`, counts as differentiating an operand that is `watched`, or "".

    It is traced a second time to find out, but only if the program has a sign of a derivative. JAX names the equations
    of one. The derivative of the identity has no equations, and leaves its weight unread.
    """
    has_derivative = any("jvp(" in str(each.source_info.name_stack) for each in _all_equations(jaxpr, set()))
    read = {id(var) for equation in jaxpr.eqns for var in equation.invars}
    if not has_derivative and read.issuperset(map(id, jaxpr.invars)):
        return ""
    found = []

    def note() -> None:
        found.append("the function differentiates its weights")

    def run(*arrays: jax.Array) -> None:
        function(*(_Watched(x, note) if is_watched else x for x, is_watched in zip(arrays, watched, strict=True)))

    try:
        jax.eval_shape(run, *types)
    except Exception:  # it has run on arrays, so some of its code refuses a node, and what follows that is not known
        if has_derivative:
            found.append("the function takes a derivative, which may be with respect to its weights")
    return found[0] if found else ""


def stale_closure(program: Program[Any]) -> JaxprEqn | None:
    """The first custom derivative whose rule closes over a value of the program's trace."""
    if (trace := program.trace()) is None:  # nothing refers to it any more
        return None
    custom = filter(equations.has_custom_rule, _all_equations(program.jaxpr, set()))
    return next((equation for equation in custom if _closes_over(equation, trace)), None)


def _closes_over(equation: JaxprEqn, trace: object) -> bool:
    """Whether the rule of `equation` holds a value of `trace`. It is traced to find out.

    Only the last operand is differentiated. What a rule closes over comes first, and JAX refuses a derivative for that.
    """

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
