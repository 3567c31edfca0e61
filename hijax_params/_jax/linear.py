"""A linear map whose matrix is made from constants at each use, so that the backward pass keeps only those.

`jax.checkpoint` does not suffice: XLA makes all the matrices of the forward pass at its start. Here a barrier delays
each matrix until its operand exists, and the operand is not kept for the backward pass.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import private
from .barrier import together
from .gathering import is_partitioned
from .sharding import sharded_like, vary_like

Function = Callable[..., jax.Array]

_linear_p = Primitive("linear_map")
_REMAT_RULES = private.find("rules") or {}  # only the flag `jax_remat3` reads them


def linear_map(function: Function, x: jax.Array, *constants: jax.Array) -> jax.Array:
    """`function(x, *constants)`, with no derivative for `constants`. Equal functions are traced once.

    With the keyword `follow=True`, the function must make its matrix from parts that are `gathering.following`.
    """
    # Nothing is done to the constants here: in a loop, JAX would keep the result of each iteration.
    return _linear_p.bind(vary_like(x, *map(jax.typeof, constants)), *constants, function=function)


@functools.partial(jax.jit, static_argnames="function")
def _run(*operands: jax.Array, function: Function) -> jax.Array:
    x, *constants = together(*operands)
    if not (any(each.dtype.itemsize == 1 for each in constants) and is_partitioned(*operands)):
        return function(x, *constants)
    # With `follow`, the sharding of the codes no longer reaches the result. A second, ordinary product passes it on to
    # the partitioner, and XLA then removes that product.
    ordinary = function(jax.lax.stop_gradient(x), *constants)
    return sharded_like(function(x, *constants, follow=True), ordinary)


def _result_type(*types: ShapedArray, function: Function) -> ShapedArray:
    return jax.make_jaxpr(functools.partial(_run, function=function))(*types).out_avals[0]  # type: ignore[return-value]


def _jvp(primals: list[jax.Array], tangents: list[Any], *, function: Function) -> tuple[jax.Array, object]:
    """The value is computed outside the primitive, so that a checkpoint's policy can see the product and save it."""
    result = _run(*primals, function=function)
    if isinstance(tangents[0], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _linear_p.bind(tangents[0], *primals[1:], function=function)


@dataclasses.dataclass(frozen=True)
class _Transposed:
    function: Function
    operand: ShapedArray

    def __call__(self, cotangent: jax.Array, *constants: jax.Array, **options: bool) -> jax.Array:
        return jax.linear_transpose(lambda x: self.function(x, *constants, **options), self.operand)(cotangent)[0]


def _transpose(cotangent: Any, x: Any, *constants: jax.Array, function: Function) -> list[jax.Array | None]:
    is_zero = isinstance(cotangent, ad.Zero)
    result = None if is_zero else _linear_p.bind(cotangent, *constants, function=_Transposed(function, x.aval))
    return [result, *[None] * len(constants)]


@dataclasses.dataclass(frozen=True)
class _Mapped:
    function: Function
    axes: tuple[int | None, ...]

    def __call__(self, *operands: jax.Array, **options: bool) -> jax.Array:
        return jax.vmap(functools.partial(self.function, **options), self.axes)(*operands)


def _batch(operands: list[jax.Array], axes: Sequence[int | None], *, function: Function) -> tuple[jax.Array, int]:
    return _linear_p.bind(*operands, function=_Mapped(function, tuple(axes))), 0


def _remat(context: object, *operands: jax.Array, function: Function) -> tuple[object, ...]:
    """The checkpoint of `jax_remat3` asks its policy before any derivative, so it must see the product too."""
    (call,) = jax.make_jaxpr(functools.partial(_run, function=function))(*operands).eqns
    (result,), *saved, again = _REMAT_RULES[call.primitive](context, *operands, **call.params)
    return result, *saved, lambda *args: again(*args)[0]


_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(_result_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
_REMAT_RULES[_linear_p] = _remat
