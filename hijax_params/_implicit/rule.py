"""A user's rule as a `jax.custom_vjp`.

The rule and its backward function are both traced at the call. So each of them may close over tracers, and nothing of
the user's runs later, when JAX gets to the derivative and a framework's context is gone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import tracing
from .._jax.types import T
from .._rules.hold import refuse_derivative
from .._storage import hitype
from .arguments import Rule, Signature
from .lifted import Body, Lifted, is_inexact
from .structures import describe, fit, misfit

Arrays = list[jax.Array]


def checked(result: tuple[T, Callable[[Any], object]]) -> tuple[T, Callable[[Any], object]]:
    """The result of a rule, checked to be `(output, backward)`."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])):
        raise TypeError(
            f"the rule must return (output, backward), as jax.vjp does, but it returned {describe(result)}."
        )
    return result


def pulling(
    rule: Rule[T], params: Arrays, arrays: Arrays, signature: Signature
) -> tuple[T, Callable[..., Any], Arrays]:
    """Call `rule`. Returns its output, its backward function on lists of arrays, and an example of such a list."""
    inputs = (params, *signature.filled(arrays)[0])
    output, backward = checked(rule(list(params), *inputs[1:]))
    leaves, treedef = jax.tree.flatten(output)

    def pull(cotangents: Arrays) -> tuple[Arrays, Arrays]:
        given = iter(cotangents)
        cotangent = [next(given) if is_inexact(x) else np.zeros(jnp.shape(x), jax.dtypes.float0) for x in leaves]
        returned = backward(treedef.unflatten(cotangent))
        found = None if returned is None else fit(returned, inputs, gradient=True)
        if found is None:
            raise misfit("backward returned", returned, "(d_params, *d_args)", inputs)
        return found[: len(params)], signature.traced(found[len(params) :])

    return output, pull, [hitype.unbox(x) for x in leaves if is_inexact(x)]


def with_rule(rule: Rule[T], params: Arrays, arrays: Arrays, signature: Signature, known: Iterable[object]) -> T:
    """The output of `rule(params, *args)`, with its derivative. `known` is what the rule's `apply` closes over."""
    backwards: list[Body] = []

    def forward(params: Arrays, arrays: Arrays) -> tuple[T, Arrays]:
        output, pull, example = pulling(rule, params, arrays, signature)
        pulled = Lifted(lambda cotangents: (pull(cotangents), None), example)
        if pulled.body.writes:
            raise TypeError("backward assigns to a Ref, which a derivative cannot do. Assign in `fn` or in the rule.")
        backwards.append(pulled.body)
        return output, pulled.values

    traced = Lifted(forward, params, arrays)
    body, (backward,) = traced.body, backwards
    inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in traced.out_types[: len(body.main_outputs)]]

    def forward_pass(*inputs: Arrays) -> tuple[Arrays, Arrays]:
        output, residuals = body.whole(*inputs)[0]
        return jax.tree.leaves(output), residuals

    def backward_pass(residuals: Arrays, cotangents: Arrays) -> tuple[Any, ...]:
        return None, *backward.main(residuals, [x for x, wanted in zip(cotangents, inexact, strict=True) if wanted])

    primitive = jax.custom_vjp(lambda *inputs: jax.tree.leaves(body.main(*inputs)))
    primitive.defvjp(forward_pass, backward_pass)

    values, accounted_for = list(traced.values), set(map(id, [*known, *arrays]))
    for at in traced.feeding_main():
        if isinstance(values[at], tracing.Tracer) and id(values[at]) not in accounted_for:
            values[at] = refuse_derivative(
                values[at],
                f"the rule's output depends on a differentiated {jax.typeof(values[at])} that the rule closes over and "
                "`fn` does not, so backward has no place for its gradient. Pass it as an argument, or apply "
                "jax.lax.stop_gradient to it outside the rule.",
            )
    leaves = primitive(*jax.tree.map(tracing.without_numpy, (values, params, arrays)))
    if body.writes:
        traced.commit(body.whole(*jax.lax.stop_gradient((traced.values, params, arrays)))[1])
    return body.main_treedef.unflatten(leaves)
