"""Keeping new arrays on the devices of the array that they belong to. On one device all of this does nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from . import private
from .tracing import Tracer
from .types import Shaped, T

Spec = tuple[str | tuple[str, ...] | None, ...]


def sharded_like(x: jax.Array, like: object) -> jax.Array:
    """`x`, which has the shape of `like`, sharded as `like` is.

    With automatic axes, an array that jit builds from constants comes out whole on every device. Selecting on `like`
    lets the partitioner see that the two belong together, and XLA then removes the select.
    """
    if not (isinstance(like, Tracer) and jax.typeof(like).sharding.mesh.auto_axes):
        return x
    return jnp.where(like == 0, x, x)


def explicit_spec(x: object) -> Spec:
    """For each axis of `x`, the explicit mesh axes that split it, or None."""
    return tuple(jax.typeof(x).sharding.spec)


def lookup_spec(table: jax.Array, ids: jax.Array) -> Spec:
    """The split of `table[ids]`: that of the ids, and that of the table's other axes where the ids leave it free."""
    taken = set(jax.tree.leaves(explicit_spec(ids)))
    return (*explicit_spec(ids), *(None if taken & set(jax.tree.leaves(x)) else x for x in explicit_spec(table)[1:]))


def with_spec(function: Callable[..., jax.Array], spec: Spec, *args: object) -> jax.Array:
    """`function(*args)`, split as `spec` says. Explicit axes refuse an indexing operation that is not told this."""
    if not any(any(explicit_spec(x)) for x in args):
        return function(*args)
    mesh = next(jax.typeof(x).sharding.mesh for x in args if any(explicit_spec(x)))
    return jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, PartitionSpec(*spec))
    )(*args)


def beside(x: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
    """`x`, replicated over the mesh of `others` if it is on no mesh itself. One program cannot use Refs on both."""
    meshes = [y.sharding.mesh for y in (x, *others) if _is_on_mesh(y)]  # type: ignore[attr-defined]
    return x if _is_on_mesh(x) or not meshes else jax.device_put(x, NamedSharding(meshes[0], PartitionSpec()))


def _is_on_mesh(x: object) -> bool:
    return not isinstance(x, Tracer) and isinstance(getattr(x, "sharding", None), NamedSharding)


def varying_axes(x: object) -> frozenset[str]:
    """The axes of a `shard_map` along which `x` differs between devices, as far as its type says."""
    return jax.typeof(x).mat.varying


def varying_sizes(x: object) -> dict[str, int]:
    """The sizes of all `shard_map` axes along which `x` may differ between devices."""
    mesh = jax.sharding.get_abstract_mesh()
    is_tracked = not mesh.manual_axes or private.require("_check_vma").value
    return {name: mesh.shape[name] for name in (varying_axes(x) if is_tracked else mesh.manual_axes)}


def vary_like(x: T, *types: ShapedArray) -> T:
    """`x`, varying over each `shard_map` axis that one of `types` varies over, as a loop's carry must."""
    missing = {axis for like in types for axis in like.mat.varying} - varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def spec_of(x: Shaped) -> Spec:
    """For each axis of `x`, the mesh axes of any kind that are known to split it, or None."""
    spec = tuple(x.sharding.spec) if _is_on_mesh(x) else explicit_spec(x)  # type: ignore[union-attr]
    return (*spec, *[None] * (x.ndim - len(spec)))


def placed_like(x: jax.Array, spec: Spec, other: Shaped) -> jax.Array:
    """`x` on the devices of `other`, split as `spec` says along the axes that the devices divide."""
    sharding = jax.typeof(other).sharding if isinstance(other, Tracer) else getattr(other, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        is_committed = getattr(other, "committed", False) and not isinstance(x, Tracer)
        return jax.device_put(x, sharding) if is_committed else x
    counts = (math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names)) for names in spec)
    fitting = (None if size % count else names for size, count, names in zip(x.shape, counts, spec, strict=True))
    sharding = NamedSharding(sharding.mesh, PartitionSpec(*fitting))
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding)
    if isinstance(sharding.mesh, jax.sharding.Mesh):
        return jax.device_put(x, sharding)
    return jax.sharding.reshard(x, sharding) if any(sharding.spec) else x
