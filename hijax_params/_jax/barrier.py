"""An optimization barrier, so that XLA cannot dequantize a weight before the operand of its product exists.

Before jax 0.12, the CPU compiler merges and orders operations as if a barrier were not there. There, the constants
also get a dependency on the operand that the compiler cannot see through.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_DROPS_BARRIERS = jax.__version_info__ < (0, 12)

_after_p = Primitive("after")  # returns its first operand, and is scheduled after the second is computed


def together(x: jax.Array, *constants: jax.Array) -> list[jax.Array]:
    """The same arrays, with no derivative for `constants`."""
    x, *rest = jax.lax.optimization_barrier((x, *constants))
    rest = list(map(jax.lax.stop_gradient, rest))
    # Making the smallest constant depend on `x` delays all that is computed from the constants together. A single
    # constant that needs no conversion is left alone, as the dependency would copy it.
    if _DROPS_BARRIERS and (len(rest) > 1 or rest[0].dtype != x.dtype):
        smallest = min(range(len(rest)), key=lambda i: rest[i].size)
        rest[smallest] = _after_p.bind(rest[smallest], x)
    return [x, *rest]


def _same(constant: ShapedArray, x: ShapedArray) -> ShapedArray:
    return constant


def _dependent(constant: jax.Array, x: jax.Array) -> jax.Array:
    total = x.sum()
    return jnp.where((total == total) | jnp.isnan(total), constant, jnp.zeros_like(constant))


_after_p.def_impl(_same)
_after_p.def_abstract_eval(_same)
mlir.register_lowering(_after_p, lambda context, constant, x: [constant])
mlir.register_lowering(_after_p, mlir.lower_fun(_dependent, multiple_results=False), platform="cpu")
ad.defjvp(_after_p, None, None)
batching.primitive_batchers[_after_p] = lambda operands, axes: (_after_p.bind(*operands), axes[0])
