"""Constraints: `.value` is a function of the unconstrained `.raw`, for `Param(..., constraint=)`.

A constraint acts on each entry alone, so holding an entry of `.raw` holds the same entry of `.value`.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ._jax.tracing import Tracer
from ._rules.builtin import Builtin, as_number

__all__ = ["Constraint", "custom", "interval", "positive"]


class Constraint(abc.ABC):
    """An entry-wise bijection. Instances must be hashable; equal ones share compiled programs."""

    @abc.abstractmethod
    def forward(self, raw: jax.Array) -> jax.Array:
        """From `.raw` to `.value`."""

    @abc.abstractmethod
    def inverse(self, value: jax.Array) -> jax.Array:
        """From `.value` to `.raw`. It is not finite for a value outside the constraint."""

    def to_raw(self, value: jax.Array, *, on_edge: bool = False) -> jax.Array:
        """`inverse`, checked. A traced value cannot be checked, and becomes NaN or infinite if it is outside.

        Args:
            value: an array inside the constraint.
            on_edge: also accept an end, which a large raw number rounds to, and give such a number for it.

        Returns:
            The raw numbers.
        """
        if isinstance(self, Builtin) and jnp.iscomplexobj(value):
            raise TypeError(f"the constraint {self!r} needs real numbers, but the value is {value.dtype}.")
        raw = jnp.asarray(self.inverse(value))
        for far in (20, 40, 110, 750) if on_edge and raw.shape == value.shape else ():
            finite = jnp.clip(raw.real, -far, far).astype(raw.dtype)
            raw = jnp.where(jnp.isinf(raw) & (self.forward(finite) == value), finite, raw)
        back = jnp.asarray(self.forward(raw))
        for result in (raw, back):
            if (result.shape, result.dtype) != (value.shape, value.dtype):
                raise ValueError(
                    f"the constraint {self!r} turned {jax.typeof(value)} into {jax.typeof(result)}. "
                    "Both of its functions must act on each entry alone and keep the dtype."
                )
        if not isinstance(back, Tracer):
            valid = jnp.isfinite(raw) & self._round_trips(value, back)
            if not valid.all():
                raise ValueError(
                    f"the value {value[~valid].ravel()[0]} is outside the constraint {self!r}, or on its edge. "
                    "Start strictly inside it, or use bounds=(lo, hi), which a value may reach."
                )
            self._check_precision(value, back)
            if not isinstance(self, Builtin) and raw.size > 1:
                self._check_entrywise(raw, back)
        return raw

    def _check_precision(self, value: jax.Array, back: jax.Array) -> None:
        """A sigmoid or a softplus measures from an end, so a value that is small beside that end loses its digits."""
        size, error = jnp.abs(value), jnp.abs(back - value)
        largest = jnp.max(size, initial=0)
        lost = (error > math.sqrt(jnp.finfo(value.dtype).eps) * jnp.maximum(size, 1)) | (largest > 0) & (
            error > largest / 20
        )
        if lost.any():
            raise ValueError(
                f"the constraint {self!r} cannot hold the {value.dtype} value {value[lost].ravel()[0]!s}: it would "
                f"become {back[lost].ravel()[0]!s}. Use bounds=(lo, hi), which keeps the value itself."
            )

    def _check_entrywise(self, raw: jax.Array, value: jax.Array) -> None:
        """Moving some entries must leave the others alone, or masks and `covariance` would be silently wrong."""
        odd = jnp.arange(raw.size).reshape(raw.shape) % 2 == 1
        for moved in (odd, ~odd):
            if jnp.any((self.forward(jnp.where(moved, raw + 0.5, raw)) != value) & ~moved):
                raise ValueError(
                    f"the constraint {self!r} mixes entries, but it must act on each one alone. For an ordering or "
                    "a simplex, use hp.Derived or hp.derived.simplex."
                )

    def _round_trips(self, value: jax.Array, back: jax.Array) -> jax.Array | bool:
        # An inverse such as sqrt(abs(x)) is finite outside the range too.
        tolerance = math.sqrt(jnp.finfo(value.dtype).eps)
        return isinstance(self, Builtin) or jnp.isclose(back, value, rtol=tolerance, atol=tolerance)


def _softplus_inverse(y: jax.Array) -> jax.Array:
    return y + jnp.log(-jnp.expm1(-y))


@dataclasses.dataclass(frozen=True, repr=False)
class _Positive(Builtin, Constraint, name="positive"):
    def forward(self, raw: jax.Array) -> jax.Array:
        return jax.nn.softplus(raw)

    def inverse(self, value: jax.Array) -> jax.Array:
        return _softplus_inverse(value)


@dataclasses.dataclass(frozen=True, repr=False)
class _Interval(Builtin, Constraint, name="interval"):
    lo: float
    hi: float

    def __post_init__(self) -> None:
        if not self.lo < self.hi:
            raise ValueError(f"interval needs lo < hi, but got lo={self.lo} and hi={self.hi}.")
        if math.isinf(self.lo) and math.isinf(self.hi):
            raise ValueError("interval(-inf, inf) constrains nothing. Pass constraint=None.")

    def forward(self, raw: jax.Array) -> jax.Array:
        if math.isinf(self.hi):
            return self.lo + jax.nn.softplus(raw)
        if math.isinf(self.lo):
            return self.hi - jax.nn.softplus(-raw)
        # Measuring from the nearer end keeps precision there, and keeps rounding from crossing it.
        width = self.hi - self.lo
        return jnp.where(raw < 0, self.lo + width * jax.nn.sigmoid(raw), self.hi - width * jax.nn.sigmoid(-raw))

    def inverse(self, value: jax.Array) -> jax.Array:
        if math.isinf(self.hi):
            return _softplus_inverse(value - self.lo)
        if math.isinf(self.lo):
            return -_softplus_inverse(self.hi - value)
        return jnp.log(value - self.lo) - jnp.log(self.hi - value)


@dataclasses.dataclass(frozen=True, repr=False)
class _Custom(Constraint):
    to_value: Callable[[jax.Array], jax.Array]
    from_value: Callable[[jax.Array], jax.Array]

    def forward(self, raw: jax.Array) -> jax.Array:
        return self.to_value(raw)

    def inverse(self, value: jax.Array) -> jax.Array:
        return self.from_value(value)

    def __repr__(self) -> str:
        return f"custom({', '.join(getattr(f, '__name__', repr(f)) for f in (self.to_value, self.from_value))})"


def positive() -> Constraint:
    """Keep the value above zero.

    Returns:
        The constraint `value = softplus(raw)`.

    >>> print(hp.Param(jnp.log(2.0), constraint=hp.constraints.positive()).replace(raw=30.0).value)
    30.0
    """
    return _Positive()


def interval(lo: float, hi: float) -> Constraint:
    """Keep the value between two ends with a sigmoid, or with a softplus if one of them is infinite.

    Args:
        lo: the lower end, which the value never reaches.
        hi: the upper end, likewise.

    Returns:
        A constraint.

    >>> print(hp.Param(2.0, constraint=hp.constraints.interval(1, 3)).raw)
    0.0
    """
    return _Interval(as_number(lo, "lo"), as_number(hi, "hi"))


def custom(forward: Callable[[jax.Array], jax.Array], inverse: Callable[[jax.Array], jax.Array]) -> Constraint:
    """Your own constraint, from two functions that act on each entry alone.

    Args:
        forward: from `.raw` to `.value`.
        inverse: from `.value` to `.raw`.

    Returns:
        A constraint.

    >>> print(hp.Param(1.0, constraint=hp.constraints.custom(jnp.exp, jnp.log)).raw)
    0.0
    """
    if not (callable(forward) and callable(inverse)):
        raise TypeError(
            f"custom needs two functions, as in custom(jnp.exp, jnp.log), but got {forward!r}, {inverse!r}."
        )
    return _Custom(forward, inverse)
