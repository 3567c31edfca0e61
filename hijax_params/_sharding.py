"""Keeping derived arrays on the devices of the array that they belong to. On one device all of this does nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ._compat import Tracer


def sharded_like(x: Any, like: Any) -> Any:
    """`x`, which has the shape of `like`, sharded as `like` is.

    With automatic axes, an array that jit builds from constants comes out whole on every device. Selecting on `like`
    lets the partitioner see that the two belong together, and XLA then removes the select.
    """
    if not (isinstance(like, Tracer) and jax.typeof(like).sharding.mesh.auto_axes):
        return x
    return jnp.where(like == 0, x, x)


def explicit_spec(x: Any) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that split it, or None."""
    return tuple(jax.typeof(x).sharding.spec)


def lookup_spec(table: Any, ids: Any) -> tuple[Any, ...]:
    """The split of `table[ids]`: that of the ids, and that of the table's other axes where the ids leave it free."""
    taken = set(jax.tree.leaves(explicit_spec(ids)))
    return (*explicit_spec(ids), *(None if taken & set(jax.tree.leaves(x)) else x for x in explicit_spec(table)[1:]))


def with_spec(function: Callable[..., Any], spec: Sequence[Any], *args: Any) -> Any:
    """`function(*args)`, split as `spec` says. Explicit axes refuse an indexing operation that is not told this."""
    if not any(any(explicit_spec(x)) for x in args):
        return function(*args)
    mesh = next(jax.typeof(x).sharding.mesh for x in args if any(explicit_spec(x)))
    return jax.sharding.auto_axes(
        function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, PartitionSpec(*spec))
    )(*args)


def beside(x: Any, others: Sequence[Any]) -> Any:
    """`x`, replicated over the mesh of `others` if it is on no mesh itself. One program cannot use Refs on both."""
    meshes = [y.sharding.mesh for y in (x, *others) if _is_on_mesh(y)]
    return x if _is_on_mesh(x) or not meshes else jax.device_put(x, NamedSharding(meshes[0], PartitionSpec()))


def _is_on_mesh(x: Any) -> bool:
    return not isinstance(x, Tracer) and isinstance(getattr(x, "sharding", None), NamedSharding)
