"""Gradient hooks: functions from cotangent to cotangent, for `Param(..., hook=)`.

A hook gets zeros at held entries, and what it returns there is discarded. That of a frozen Param may not be called at
all. With a constraint it gets the gradient of `.value`. If `vmap` maps over the Param, the hook sees one member at a
time. A weight that the batch shares has one read, whose gradient is the sum. `.raw` and `jax.tree.leaves` skip the
hook, except that a hijax leaf without a constraint carries it.

The hooks here compare by value, so equal Params never recompile, and they can be saved in a checkpoint.
"""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from ._jax.dtypes import at_least_32_bits
from ._rules.builtin import Builtin, as_number
from ._rules.hooked import Hook

__all__ = ["Hook", "clip", "clip_norm", "scale"]


@dataclasses.dataclass(frozen=True, repr=False)
class _Clip(Builtin, name="clip"):
    lo: float
    hi: float

    def __post_init__(self) -> None:
        if not self.lo <= self.hi:
            raise ValueError(f"clip needs lo <= hi, but got lo={self.lo} and hi={self.hi}. Swap them.")

    def __call__(self, cotangent: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(cotangent):
            return jax.lax.complex(self(cotangent.real), self(cotangent.imag))
        return jnp.clip(cotangent, self.lo, self.hi)


@dataclasses.dataclass(frozen=True, repr=False)
class _ClipNorm(Builtin, name="clip_norm"):
    max_norm: float

    def __post_init__(self) -> None:
        if not 0 < self.max_norm < math.inf:
            raise ValueError(f"clip_norm needs a positive, finite max_norm, but got {self.max_norm}.")

    def __call__(self, cotangent: jax.Array) -> jax.Array:
        wide = at_least_32_bits(cotangent)
        # Exploding gradients are what this hook is for, so their squares must not overflow.
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(wide), initial=self.max_norm))
        scaled, limit = wide / unit.astype(wide.dtype), self.max_norm / unit
        square = jnp.sum((scaled * scaled.conj()).real)
        too_long = square > limit**2
        norm = jnp.sqrt(jnp.where(too_long, square, 1))  # the root has no derivative at 0
        return jnp.where(too_long, scaled * (self.max_norm / norm).astype(wide.dtype), wide).astype(cotangent.dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class _Scale(Builtin, name="scale"):
    factor: float

    def __call__(self, cotangent: jax.Array) -> jax.Array:
        return cotangent * self.factor


def clip(lo: float, hi: float) -> Hook:
    """Clip each entry of the gradient, or each part of a complex one.

    Args:
        lo: the least value.
        hi: the greatest.

    Returns:
        A hook.

    >>> w = hp.Param(jnp.array([0.1, 2.0]), hook=hp.hooks.clip(-0.5, 0.5))
    >>> print(jax.grad(lambda w: (w**2).sum())(w).raw)
    [0.2 0.5]
    """
    return _Clip(as_number(lo, "lo"), as_number(hi, "hi"))


def clip_norm(max_norm: float) -> Hook:
    """Shorten the gradient if it is too long. Held entries do not count.

    Args:
        max_norm: the greatest Euclidean norm.

    Returns:
        A hook.

    >>> w = hp.Param(jnp.zeros(2), hook=hp.hooks.clip_norm(5))
    >>> print(jax.grad(lambda w: w @ jnp.array([0.0, 8.0]))(w).raw)
    [0. 5.]
    """
    return _ClipNorm(as_number(max_norm, "max_norm"))


def scale(factor: float) -> Hook:
    """Multiply the gradient by a number.

    Args:
        factor: the number. A negative one reverses the gradient.

    Returns:
        A hook.

    >>> print(jax.grad(lambda w: 3 * w)(hp.Param(1.0, hook=hp.hooks.scale(-1))).raw)
    -3.0
    """
    return _Scale(as_number(factor, "factor"))
