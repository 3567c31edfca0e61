"""Keeping XLA from computing on constants before the operand that they are for is there.

A barrier does that. Before jax 0.12, the CPU compiler merges and orders operations as if it were not there, so the
constants also get a dependency on the operand that it cannot see through.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_DROPS_BARRIERS = jax.__version_info__ < (0, 12)

_wait_p = Primitive("wait")  # its first operand, once the second is there


def together(x: jax.Array, *constants: jax.Array) -> list[jax.Array]:
    """The same arrays, with no derivative for `constants`."""
    x, *rest = jax.lax.optimization_barrier((x, *constants))
    rest = list(map(jax.lax.stop_gradient, rest))
    # The smallest one holds up whatever is made from all. One that is used as it is would be copied for nothing.
    if _DROPS_BARRIERS and (len(rest) > 1 or rest[0].dtype != x.dtype):
        smallest = min(range(len(rest)), key=lambda i: rest[i].size)
        rest[smallest] = _wait_p.bind(rest[smallest], x)
    return [x, *rest]


def _same(constant: ShapedArray, x: ShapedArray) -> ShapedArray:
    return constant


def _dependent(constant: jax.Array, x: jax.Array) -> jax.Array:
    total = x.sum()
    return jnp.where((total == total) | jnp.isnan(total), constant, jnp.zeros_like(constant))


_wait_p.def_impl(_same)
_wait_p.def_abstract_eval(_same)
mlir.register_lowering(_wait_p, lambda context, constant, x: [constant])
mlir.register_lowering(_wait_p, mlir.lower_fun(_dependent, multiple_results=False), platform="cpu")
ad.defjvp(_wait_p, None, None)
batching.primitive_batchers[_wait_p] = lambda operands, axes: (_wait_p.bind(*operands), axes[0])
