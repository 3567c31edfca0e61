"""The primitives that JAX gives no public name. Each is read from the program of the public function that binds it."""

from __future__ import annotations

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

_MATRIX = jax.ShapeDtypeStruct((2, 2), np.float32)


def _of_ragged_dot() -> Primitive:
    experts, sizes = jax.ShapeDtypeStruct((1, 2, 2), np.float32), jax.ShapeDtypeStruct((1,), np.int32)
    return jax.make_jaxpr(jax.lax.ragged_dot)(_MATRIX, experts, sizes).eqns[-1].primitive


def _of_sharding() -> tuple[Primitive, Primitive, Primitive]:
    def program(x: jax.Array) -> jax.Array:
        varied = jax.shard_map(lambda x: jax.lax.pcast(x, "i", to="varying"), out_specs=PartitionSpec("i"))(x)
        return jax.sharding.reshard(varied, PartitionSpec())

    with jax.sharding.use_abstract_mesh(AbstractMesh((2,), ("i",), (AxisType.Explicit,))):
        mapped, resharded = jax.make_jaxpr(program)(_MATRIX).eqns
    return mapped.primitive, mapped.params["jaxpr"].eqns[-1].primitive, resharded.primitive


with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # the library may be imported under a mesh of the user's
    ragged_dot_p = _of_ragged_dot()
    shard_map_p, pvary_p, reshard_p = _of_sharding()
