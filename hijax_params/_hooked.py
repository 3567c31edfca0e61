"""The primitive that runs a hook: an identity whose transpose is the hook.

Its derivative is the same primitive on the tangent. So forward mode passes through it, and each reverse path meets
the hook once, however JAX came to transpose it (`jax.checkpoint` and `scan` do not use a primitive's vjp rule).
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import _compat
from ._hiprim import Passthrough
from ._hold import hold
from .hooks import Hook


def hooked(x: Any, hook: Hook | None) -> Any:
    """Return `x`, with `hook` applied to its cotangent."""
    if hook is None or not isinstance(x, _compat.Tracer):
        return x
    if _compat.HI_PRIMITIVES_DISPATCH_FAST:
        return Hooked(jax.typeof(x), hook)(x)
    return _hook_p.bind(x, hook=hook)


def hooked_read(x: Any, hook: Hook | None, trainable: Any) -> Any:
    """`x` is held already, so the hook cannot revive an entry. Holding again keeps it from seeing one."""
    return hold(hooked(x, hook), trainable)


def _run(hook: Hook, cotangent: Any) -> Any:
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

    def __call__(self, cotangent: Any) -> Any:
        return jax.vmap(lambda member: _run(self.hook, member), self.axis, self.axis)(cotangent)


def _batch(args: Any, axes: Any, *, hook: Hook) -> tuple[Any, int | None]:
    (x,), (axis,) = args, axes
    return hooked(x, hook if axis is None else _Mapped(hook, axis)), axis


class Hooked(Passthrough):
    def __init__(self, array_type: Any, hook: Hook) -> None:
        super().__init__(array_type, array_type, hook=hook)

    def expand(self, x: Any) -> Any:
        # Not plain `x`: JAX expands hijax early in places (Refs under scan), and may differentiate afterwards.
        return _hook_p.bind(x, hook=self.hook)

    def push(self, tangent: Any) -> Any:
        return hooked(tangent, self.hook)

    def pull(self, cotangent: Any) -> Any:
        return _run(self.hook, cotangent)

    def batch(self, axis_data: Any, args: Any, axes: Any) -> tuple[Any, int | None]:
        return _batch(args, axes, hook=self.hook)


# The ordinary primitive beneath the hijax one.
_hook_p = Primitive("hook")
_hook_p.def_impl(lambda x, *, hook: x)
_hook_p.def_abstract_eval(lambda x, *, hook: x)
mlir.register_lowering(_hook_p, lambda context, x, *, hook: [x])
ad.deflinear2(_hook_p, lambda cotangent, x, *, hook: [_run(hook, cotangent)])
batching.fancy_primitive_batchers[_hook_p] = lambda axis_data, args, axes, *, hook: _batch(args, axes, hook=hook)
