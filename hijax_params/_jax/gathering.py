"""Sending a weight's codes between devices, and not the floats that they stand for.

With automatic mesh axes, the partitioner lets a dequantized weight inherit the sharding of its codes, and gathers it
at the product. Behind a one-way barrier, the codes instead inherit the sharding that the product needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import batching, mlir

from .sharding import explicit_spec

_follow_p = Primitive("follow_consumer")


def is_partitioned(*arrays: jax.Array) -> bool:
    """Whether the partitioner decides where these arrays are."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    is_split = any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)
    return is_split and jax.config.jax_use_shardy_partitioner  # type: ignore[attr-defined]


def following(x: jax.Array) -> jax.Array:
    """`x`, sharded as the operations that use it need. It has no derivative."""
    return _as_bytes(_follow_p.bind, x)


def gathered(x: jax.Array, axes: Collection[str]) -> jax.Array:
    """`x`, no longer split along these explicit mesh axes."""
    spec = (tuple(name for name in jax.tree.leaves(names) if name not in axes) for names in explicit_spec(x))
    sharding = jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P(*spec))
    return _as_bytes(lambda x: jax.sharding.reshard(x, sharding), x) if any(explicit_spec(x)) else x


def _as_bytes(move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """XLA would widen 8-bit floats to send them."""
    x = jax.lax.stop_gradient(x)
    if jax.dtypes.itemsize_bits(x.dtype) != 8:
        return move(x)
    return jax.lax.bitcast_convert_type(move(jax.lax.bitcast_convert_type(x, jnp.uint8)), x.dtype)


def _lowering(context: mlir.LoweringRuleContext, x: mlir.ir.Value) -> list[mlir.ir.Value]:
    return [sdy.propagation_barrier(x, sdy.PropagationDirection.BACKWARD)]


_follow_p.def_impl(lambda x: x)
_follow_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_follow_p, _lowering)
batching.defvectorized(_follow_p)
