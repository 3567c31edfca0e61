"""The primitive that runs a hook: an identity whose transpose is the hook.

Its derivative is the same primitive on the tangent. So forward mode passes through it, and each reverse path meets
the hook once, however JAX came to transpose it (`jax.checkpoint` and `scan` do not use a primitive's vjp rule).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._jax.tracing import Tracer
from .._jax.types import Booleans
from .hold import hold

Hook = Callable[[jax.Array], jax.Array]


def hooked(x: jax.Array, hook: Hook | None) -> jax.Array:
    """Return `x`, with `hook` applied to its cotangent."""
    return hook_p.bind(x, hook=hook) if hook is not None and isinstance(x, Tracer) else x


def hooked_read(x: jax.Array, hook: Hook | None, trainable: Booleans | None) -> jax.Array:
    """`x` is held already, so the hook cannot revive an entry. Holding again keeps it from seeing one."""
    return hold(hooked(x, hook), trainable)


def _run(hook: Hook, cotangent: jax.Array) -> jax.Array:
    result = hook(cotangent)
    expected = (cotangent.shape, cotangent.dtype)
    if (getattr(result, "shape", None), getattr(result, "dtype", None)) != expected:
        got = jax.typeof(result) if hasattr(result, "dtype") else repr(result)
        raise TypeError(
            f"the hook {getattr(hook, '__name__', repr(hook))} received {jax.typeof(cotangent)} and returned {got}. "
            "A hook must return an array with the shape and dtype of its argument."
        )
    return result


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """Under vmap, a hook still sees one member of the batch at a time."""

    hook: Hook
    axis: int

    def __call__(self, cotangent: jax.Array) -> jax.Array:
        return jax.vmap(lambda member: _run(self.hook, member), self.axis, self.axis)(cotangent)


def _batch(args: tuple[jax.Array], axes: tuple[int], *, hook: Hook) -> tuple[jax.Array, int]:
    (x,), (axis,) = args, axes
    return hooked(x, _Mapped(hook, axis)), axis


hook_p = Primitive("hook")
hook_p.def_impl(lambda x, *, hook: x)
hook_p.def_abstract_eval(lambda x, *, hook: x)
mlir.register_lowering(hook_p, lambda context, x, *, hook: [x])
ad.deflinear2(hook_p, lambda cotangent, x, *, hook: [_run(hook, cotangent)])
batching.primitive_batchers[hook_p] = _batch
