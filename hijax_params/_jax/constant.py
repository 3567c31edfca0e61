"""Computing something from arrays that derivatives and transposes both take for a constant.

`stop_gradient` cannot be transposed, and solvers transpose functions of whole trees.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from .sharding import vary_like

Function = Callable[..., jax.Array]

_constant_p = Primitive("as_constant")


def as_constant(function: Function, dtype: DTypeLike, *operands: jax.Array) -> jax.Array:
    """`function(*operands)`, which must have the shape of the first operand and this dtype."""
    types = list(map(jax.typeof, operands))
    return _constant_p.bind(*(vary_like(x, *types) for x in operands), function=function, dtype=jnp.dtype(dtype))


def _result_type(first: ShapedArray, *others: ShapedArray, function: Function, dtype: DTypeLike) -> ShapedArray:
    return first.update(dtype=dtype, weak_type=False)


def _run(*operands: jax.Array, function: Function, dtype: DTypeLike) -> jax.Array:
    return function(*operands)


def _jvp(primals: list[jax.Array], tangents: object, **params: object) -> tuple[jax.Array, ad.Zero]:
    result = _constant_p.bind(*primals, **params)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _batch(operands: list[jax.Array], axes: list[int | None], *, function: Function, dtype: DTypeLike) -> object:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    stacked = (batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True))
    return as_constant(jax.vmap(function), dtype, *stacked), 0


_constant_p.def_impl(_run)
_constant_p.def_abstract_eval(_result_type)
mlir.register_lowering(_constant_p, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_constant_p] = _jvp
ad.primitive_transposes[_constant_p] = lambda cotangent, *operands, **params: [None] * len(operands)
batching.primitive_batchers[_constant_p] = _batch
