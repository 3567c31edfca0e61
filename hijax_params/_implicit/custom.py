"""`custom_gradient`: a backward pass of one's own, for a function that closes over its parameters.

`fn`, the rule and its backward function are all traced at the call. So each of them may close over tracers, and
nothing of the user's runs later, when JAX gets to the derivative and a framework's context is gone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import valid_jaxtype

from .._jax import tracing
from .._jax.arraylike import read
from .._jax.types import T
from .._storage import hitype
from .._trees.sites import is_param
from .lifted import Body, Lifted, boxed, is_inexact, unboxed

P = ParamSpec("P")
Rule = Callable[..., tuple[T, Callable[[Any], object]]]
Arrays = list[jax.Array]


def custom_gradient(fn: Callable[P, object], rule: Rule[T]) -> Callable[P, T]:
    """Return `fn` with the reverse-mode derivative that `rule` gives, also for the parameters that it closes over.

    `rule(apply, params, *args)` returns `(output, backward)`, and `backward(cotangent)` returns `(d_params, *d_args)`,
    as `jax.vjp` does. `params` is a list of the floating-point arrays that `fn` closes over, and `apply(params, *args)`
    is `fn` made pure. None stands for a gradient of zero. Whatever the rule returns, held entries get zero, and hooks
    run on the rest.

    The result is always the rule's `output`, with or without a derivative. Arguments are traced, as under `jax.jit`.
    If `fn` assigns to a Ref, that happens once, however often the rule calls `apply`.

    >>> def doubled(apply, params, x):
    ...     y, vjp = jax.vjp(apply, params, x)
    ...     def backward(dy):
    ...         d_params, dx = vjp(dy)
    ...         return jax.tree.map(lambda g: 2 * g, d_params), dx
    ...     return y, backward
    >>> def model(w, x):
    ...     return hp.custom_gradient(lambda x: w * x, doubled)(x)
    >>> dw, dx = jax.grad(model, argnums=(0, 1))(hp.Param(2.0), 3.0)
    >>> print(dw.raw, dx)
    6.0 2.0
    """
    if not (callable(fn) and callable(rule)):
        raise TypeError(f"custom_gradient(fn, rule) needs two functions, but got {fn!r} and {rule!r}.")

    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, treedef = jax.tree.flatten(args)
        _check_arguments(leaves)
        arrays, rules = unboxed(leaves)

        def as_args(arrays: Arrays) -> tuple[Any, ...]:
            return treedef.unflatten(boxed(arrays, rules))

        lifted = Lifted(lambda arrays: (fn(*as_args(arrays), **kwargs), None), arrays)
        parameters = lifted.parameters()

        def apply(params: Sequence[jax.Array], *given: object) -> object:
            params, given_arrays = _fitted((params, *given), (list(parameters.values()), *args), "apply was given")
            replaced = dict(zip(parameters, params, strict=True))
            return lifted.body.main([replaced.get(at, x) for at, x in enumerate(lifted.values)], given_arrays)

        output = _with_rule(lambda *inputs: rule(apply, *inputs), list(parameters.values()), arrays, as_args, lifted)
        if lifted.body.writes:
            lifted.commit(lifted.body.whole(*jax.lax.stop_gradient((lifted.values, arrays)))[1])
        return output

    return call


def _with_rule(
    rule: Rule[T], params: Arrays, arrays: Arrays, as_args: Callable[[Arrays], tuple[object, ...]], lifted: Lifted
) -> T:
    backwards: list[Body] = []

    def forward(params: Arrays, arrays: Arrays) -> tuple[T, Arrays]:
        inputs = (params, *as_args(arrays))
        result = rule(list(params), *inputs[1:])
        if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])):
            raise TypeError(
                f"the rule must return (output, backward), as jax.vjp does, but it returned {_describe(result)}."
            )
        output, backward = result
        leaves, treedef = jax.tree.flatten(output)

        def pull(cotangents: Arrays) -> tuple[object, None]:
            given = iter(cotangents)
            cotangent = [next(given) if is_inexact(x) else np.zeros(jnp.shape(x), jax.dtypes.float0) for x in leaves]
            return _fitted(backward(treedef.unflatten(cotangent)), inputs, "backward returned", gradient=True), None

        pulled = Lifted(pull, [hitype.unbox(x) for x in leaves if is_inexact(x)])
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

    values, accounted_for = list(traced.values), set(map(id, [*lifted.values, *arrays]))
    for at in traced.feeding_main():
        if isinstance(values[at], tracing.Tracer) and id(values[at]) not in accounted_for:
            values[at] = _not_differentiated(values[at])
    leaves = primitive(*jax.tree.map(tracing.without_numpy, (values, params, arrays)))
    if body.writes:
        traced.commit(body.whole(*jax.lax.stop_gradient((traced.values, params, arrays)))[1])
    return body.main_treedef.unflatten(leaves)


@jax.custom_jvp
def _not_differentiated(x: jax.Array) -> jax.Array:
    return x


@functools.partial(_not_differentiated.defjvp, symbolic_zeros=True)
def _refuse(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    if isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        return primals[0], tangents[0]
    raise TypeError(
        f"the rule's output depends on a differentiated {jax.typeof(primals[0])} that the rule closes over and `fn` "
        "does not, so backward has no place for its gradient. Pass it as an argument, or apply "
        "jax.lax.stop_gradient to it outside the rule."
    )


def _check_arguments(leaves: list[Any]) -> None:
    for leaf in leaves:
        if tracing.is_ref(leaf) or not (hitype.type_of(leaf) or valid_jaxtype(leaf)):
            raise TypeError(
                f"the arguments of a custom_gradient function must be arrays or pytrees of them, but one holds a "
                f"{'Ref' if tracing.is_ref(leaf) else type(leaf).__name__}. Let `fn` close over it instead."
            )


def _fitted(
    given: object, like: tuple[Any, ...], source: str, *, gradient: bool = False
) -> tuple[list[Any], list[Any]]:
    """The leaves of `given` for the params and for the arguments, checked against `like`: `(params, *args)`.

    A `gradient` may have None for any subtree, and anything for an integer. Those leaves become None.
    """

    def fit(given: Any, like: Any) -> list[Any] | None:
        leaves, treedef = jax.tree.flatten(like)
        if gradient and (given is None or (leaves and not any(map(is_inexact, leaves)))):
            return [None] * len(leaves)
        if gradient and is_param(like) and not is_param(given) and len(leaves) == 1:
            return fit(given, leaves[0])
        if treedef.num_nodes == 1 and leaves:
            array = hitype.unbox(read(given) if is_param(given) else given)
            if not (np.isscalar(array) or hasattr(array, "dtype")) or jnp.shape(array) != jnp.shape(like):
                return None
            dtype = jax.typeof(like).dtype
            if jnp.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
                return None
            return [jax.lax.convert_element_type(array, dtype) if is_inexact(like) else array]
        (ours, our_node), (theirs, their_node) = (_children(tree) for tree in (like, given))
        if our_node != their_node:
            return None
        parts = [fit(*pair) for pair in zip(theirs, ours, strict=True)]
        return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]

    leaves = None if given is None else fit(given, like)
    if leaves is None:
        names = "(d_params, *d_args)" if gradient else "(params, *args)"
        raise TypeError(
            f"{source}\n  {_describe(given)}\nbut {names} must look like\n  {_describe(like)}\n"
            "jax.tree.map over `params`, or jax.vjp(apply, params, *args), gives the right structure."
        )
    return leaves[: len(like[0])], leaves[len(like[0]) :]


def _children(tree: object) -> tuple[list[object], object]:
    """One level of `tree`. Lists and tuples count as the same."""
    tree = tuple(tree) if type(tree) is list else tree
    seen = iter([False])
    return jax.tree.flatten(tree, is_leaf=lambda _: next(seen, True))


class _Type:
    def __init__(self, leaf: Any) -> None:
        is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
        self.text = f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}" if is_array else type(leaf).__name__

    def __repr__(self) -> str:
        return self.text


def _describe(tree: object) -> str:
    return repr(jax.tree.map(_Type, tree))
