"""Parameters that stay in a set whose entries depend on each other. Leading axes are a batch."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.dtypes import at_least_32_bits
from .._jax.precision import highest_precision
from .._jax.runtime_error import raise_if
from .._param import Derived, Param
from .._rules.formula import Formula


def _start(x: ArrayLike | Param, ndim: int, what: str) -> tuple[jax.Array, float]:
    """`x` as an array in which to compute, and how far rounding may have put it from the set."""
    array = (x if isinstance(x, Param) else Param(x)).value
    if array.ndim < ndim or not array.size or jnp.iscomplexobj(array):
        raise ValueError(
            f"{what} needs real numbers and {ndim} or more axes, but got {array.dtype}{list(array.shape)}."
        )
    return array, math.sqrt(jnp.finfo(array.dtype).eps)


def _checked(is_inside: jax.Array, message: str, part: jax.Array) -> jax.Array:
    return raise_if(~jnp.all(is_inside), lambda: ValueError(message), (), part)


@dataclasses.dataclass(frozen=True)
class _Simplex(Formula, name="simplex"):
    """The last logit is always zero, so that each point has one set of them and a covariance exists."""

    def __call__(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, 1)]))

    def log_det(self, logits: jax.Array) -> jax.Array:
        """Of the map to all entries of the value but the last, for `unravel.log_det`."""
        return jnp.sum(jax.nn.log_softmax(jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, 1)])))

    def parts_for(self, value: ArrayLike) -> dict[str, jax.Array]:
        x, tolerance = _start(value, 1, "simplex")
        is_inside = jnp.all(x > 0, -1) & (jnp.abs(x.sum(-1) - 1) <= tolerance)
        message = (
            "a simplex starts at positive numbers that sum to 1 along the last axis. Pass x / x.sum(-1, keepdims=True)."
        )
        return {"logits": _checked(is_inside, message, jnp.log(x[..., :-1]) - jnp.log(x[..., -1:]))}


# JAX's derivative of QR multiplies matrices, at whatever precision is the default when the derivative is taken.
_qr = jax.custom_jvp(lambda x: jnp.linalg.qr(x))
_qr.defjvp(highest_precision()(lambda primals, tangents: jax.jvp(jnp.linalg.qr, primals, tangents)))


@dataclasses.dataclass(frozen=True)
class _Orthogonal(Formula, name="orthogonal"):
    def __call__(self, directions: jax.Array) -> jax.Array:
        if directions.shape[-2] < directions.shape[-1]:
            return self(directions.mT).mT
        q, r = _qr(at_least_32_bits(directions))
        # With a positive diagonal the factorization is unique, and is the identity on the set.
        return jnp.where(jnp.diagonal(r, 0, -2, -1)[..., None, :] < 0, -q, q).astype(directions.dtype)

    def parts_for(self, value: ArrayLike) -> dict[str, jax.Array]:
        x, tolerance = _start(value, 2, "orthogonal")
        message = "the matrix has neither orthonormal columns nor orthonormal rows. Start from jnp.linalg.qr(x)[0]."
        return {"directions": _checked(jnp.abs(self(x) - x) <= tolerance, message, x)}


@dataclasses.dataclass(frozen=True)
class _PositiveDefinite(Formula, name="positive_definite"):
    """`L @ L.T`. `lower` has the lower triangle of `L` row by row, with the logarithm of its diagonal."""

    def __call__(self, lower: jax.Array) -> jax.Array:
        size = math.isqrt(2 * lower.shape[-1])
        rows, columns = np.tril_indices(size)
        on_diagonal = np.broadcast_to(rows == columns, lower.shape)
        entries = jnp.where(on_diagonal, jnp.exp(jnp.where(on_diagonal, lower, 0)), lower)
        factor = jnp.zeros((*lower.shape[:-1], size, size), lower.dtype).at[..., rows, columns].set(entries)
        return jnp.matmul(factor, factor.mT, precision="highest")

    def log_det(self, lower: jax.Array) -> jax.Array:
        """Of the map to the lower triangle of the value, for `unravel.log_det`."""
        size = math.isqrt(2 * lower.shape[-1])
        log_diagonal = lower[..., np.flatnonzero(np.equal(*np.tril_indices(size)))]
        # The product has the determinant `prod(2 * L[i, i] ** (size - i))`, and `exp` adds one to each power.
        powers = np.broadcast_to(size + 1 - np.arange(size), log_diagonal.shape).astype(lower.dtype)
        return jnp.sum(powers * log_diagonal + math.log(2))

    def parts_for(self, value: ArrayLike) -> dict[str, jax.Array]:
        x, tolerance = _start(value, 2, "positive_definite")
        message = "the matrix is not symmetric and positive definite. Start from x @ x.T plus a little of the identity."
        if x.shape[-1] != x.shape[-2]:
            raise ValueError(message)
        rows, columns = np.tril_indices(x.shape[-1])
        entries = jnp.linalg.cholesky(at_least_32_bits(x))[..., rows, columns]
        on_diagonal = np.broadcast_to(rows == columns, entries.shape)
        lower = jnp.where(on_diagonal, jnp.log(jnp.where(on_diagonal, entries, 1)), entries).astype(x.dtype)
        is_symmetric = jnp.abs(x - x.mT) <= tolerance * jnp.max(jnp.abs(x))
        return {"lower": _checked(is_symmetric.all() & jnp.isfinite(lower), message, lower)}


SETS = (_Simplex, _Orthogonal, _PositiveDefinite)


def simplex(x: ArrayLike) -> Derived:
    """A parameter that starts at `x`, and stays positive with a sum of 1 along its last axis. Its part is `logits`.

    Args:
        x: positive numbers that sum to 1 along the last axis. Leading axes are a batch.

    Returns:
        A `Derived` whose value is `x`.

    >>> print(hp.derived.simplex(jnp.array([0.25, 0.75])).value.round(4))
    [0.25 0.75]
    """
    return Derived(_Simplex(), **_Simplex().parts_for(x))


def orthogonal(x: ArrayLike) -> Derived:
    """A matrix that starts at `x` and keeps orthonormal columns, or rows if it is wide. Its part is `directions`.

    The value is the Q of their QR factorization, so there are more numbers than degrees of freedom.

    Args:
        x: a matrix with orthonormal columns or rows. Leading axes are a batch.

    Returns:
        A `Derived` whose value is `x`.

    >>> print(hp.derived.orthogonal(jnp.array([[0.0], [-1.0]])).value[1])
    [-1.]
    """
    return Derived(_Orthogonal(), **_Orthogonal().parts_for(x))


def positive_definite(x: ArrayLike) -> Derived:
    """A matrix that starts at `x`, and stays symmetric and positive definite. Its part is `lower`.

    Args:
        x: a symmetric, positive definite matrix. Leading axes are a batch.

    Returns:
        A `Derived` whose value is `x`.

    >>> hp.derived.positive_definite(jnp.eye(3)).parts["lower"].shape
    (6,)
    """
    return Derived(_PositiveDefinite(), **_PositiveDefinite().parts_for(x))
