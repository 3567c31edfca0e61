"""Errors that depend on numbers, raised eagerly and from compiled code alike.

JAX does not promise that an exception in a callback reaches the caller, so a result that fails is NaN as well.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .sharding import vary_like
from .tracing import Tracer
from .types import T


def raise_if(failed: jax.Array, error: Callable[..., Exception], details: tuple[object, ...], result: T) -> T:
    """Return `result`, or raise `error(*details)` if the scalar `failed` is true. `error` gets NumPy arrays.

    The leaves of `result` are multiplied by a 1 that comes out of the check. XLA can therefore drop the check only
    if neither they nor their derivatives are used. Compiled code leaves the device only when it fails.
    """
    failed, details = jax.lax.stop_gradient((failed, details))
    if not any(isinstance(x, Tracer) for x in (failed, *details)):
        if failed:
            raise error(*map(np.asarray, details))
        return result

    def report(one: np.ndarray, failed: np.ndarray, *details: np.ndarray) -> None:
        first = np.unravel_index(np.argmax(failed), np.shape(failed))  # the axes are those of `vmap`
        raise error(*(np.asarray(x)[first] for x in details))

    def check(failed: jax.Array, *details: object) -> jax.Array:
        def fail(one: jax.Array) -> jax.Array:
            # The callback takes the loop's carry, or XLA would move it out of the loop and always call it.
            answer = jax.pure_callback(report, jax.typeof(one), one, failed, *details, vmap_method="broadcast_all")
            return one * answer * jnp.nan

        # Not `cond`, which under `vmap` would call the host whether or not any member has failed.
        start = vary_like(jnp.ones((), jnp.float32), jax.typeof(failed))
        return jax.lax.while_loop(lambda one: failed & (one == 1), fail, start)

    one = _on_each_device(check, failed, *jax.tree.leaves(result))(failed, *details)
    return jax.tree.map(lambda x: x * one.astype(x.dtype), result)


def _on_each_device(check: Callable[..., jax.Array], *arrays: object) -> Callable[..., jax.Array]:
    """A callback would run on one device of a mesh, and the others would wait for ever for the one that has raised."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if mesh.size > 1), None)
    if mesh is None or mesh.manual_axes:
        return check
    return jax.shard_map(check, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
