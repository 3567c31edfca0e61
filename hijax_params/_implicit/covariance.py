"""`covariance`: the uncertainty of a fit, from the curvature of its negative log-likelihood."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.dtypes import at_least_32_bits
from .._jax.precision import highest_precision
from .._jax.runtime_error import raise_if
from .._jax.types import T
from .._param import Param, by_value, rules_of
from .._trees.sites import Site, Sites
from .._trees.vectors import Unravel, ravel
from ..constraints import Constraint

Entry = tuple[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class _Tangent(Constraint):
    """A constraint's value and slope, with no curvature. Near an end, that curvature would swamp the likelihood's."""

    constraint: Constraint
    is_flat: bool = False  # with no slope either, so that a gradient shows only the direct reads of `.raw`

    def forward(self, raw: jax.Array) -> jax.Array:
        here = jax.lax.stop_gradient(raw)
        value, slope = jax.jvp(self.constraint.forward, (here,), (jnp.ones_like(here),))
        return value if self.is_flat else value + slope * (raw - here)

    def inverse(self, value: jax.Array) -> jax.Array:
        return self.constraint.inverse(value)


@highest_precision()  # the inverse magnifies each rounding error of the Hessian
def covariance(nll: Callable[[T], ArrayLike], tree: T) -> jax.Array:
    """Return the inverse Hessian of `nll(tree)` over the trainable entries, in the units of `.value`.

    Held entries count as known exactly, and hooks are ignored. Matrix products run at the highest precision, unless
    you have chosen one. Under `jit` an error comes inside JAX's own runtime error, and the result is NaN.

    Args:
        nll: a negative log-likelihood, such as half a chi-square.
        tree: the parameters, at the minimum of `nll`.

    Returns:
        A square array, whose row `i` belongs to `hp.ravel(tree)[1].entries[i]`.

    Raises:
        ValueError: if a value is outside its bounds.
        np.linalg.LinAlgError: if `nll` is not finite, or its Hessian is singular, indefinite or not finite. It names
            the parameters involved.

    >>> fit = {"mean": 1.0, "offset": hp.Param(0.0, frozen=True)}
    >>> print(hp.covariance(lambda p: ((p["mean"] + p["offset"] - 1) / 0.5) ** 2 / 2, fit))
    [[0.25]]
    """
    sites = Sites(tree)
    params = [site for site in sites.unambiguous() if isinstance(site.leaf, Param)]

    def raveled(stand_in: Callable[[Constraint], Constraint]) -> tuple[jax.Array, Unravel[T]]:
        def changed(site: Site) -> Param:
            param = by_value(site.leaf)
            return param.replace(raw=param.raw, hook=None, constraint=param.constraint and stand_in(param.constraint))

        return ravel(sites.map(changed, params))

    raw, unravel = raveled(_Tangent)
    if jnp.iscomplexobj(raw):
        names = _names(
            [entry for entry, dtype in zip(unravel.entries, unravel.dtypes, strict=True) if dtype.kind == "c"]
        )
        raise TypeError(f"covariance needs real parameters, not the complex {names}. Fit the two parts separately.")

    def if_within_bounds(result: jax.Array) -> jax.Array:
        advice = "Give the solver `unravel.bounds`, or fit over hp.ravel(tree, unbounded=True)."
        for site in params:
            if bounds := rules_of(site.leaf).bounds:
                result = bounds.checked(site.leaf.raw, result, _names([(site.path, ())]), advice)
        return result

    if not raw.size:
        return if_within_bounds(jnp.zeros((0, 0), raw.dtype))

    def objective(raw: jax.Array, unravel: Unravel[T] = unravel) -> jax.Array:
        result = jnp.asarray(nll(unravel(raw)))
        if result.shape:
            raise TypeError(f"`nll` must return one number, but it returned shape {result.shape}. Sum over the data.")
        return result

    def slopes(raw: jax.Array) -> jax.Array:  # a constraint acts on each entry alone
        return jax.jvp(raveled(lambda constraint: constraint)[1].values, (raw,), (jnp.ones_like(raw),))[1]

    # The logarithm of a negative rate is NaN, but its derivatives are finite.
    hessian = if_within_bounds(jnp.where(jnp.isfinite(objective(raw)), jax.hessian(objective)(raw), jnp.nan))
    slope, bend, gradient = jnp.ones_like(raw), jnp.zeros_like(raw), jnp.zeros_like(raw)
    if any(site.leaf.constraint for site in params):
        slope, bend = jax.lax.stop_gradient(jax.jvp(slopes, (raw,), (jnp.ones_like(raw),)))
        gradient = jax.grad(objective)(raw, raveled(functools.partial(_Tangent, is_flat=True))[1])
    eps = max(float(jnp.finfo(dtype).eps) for dtype in set(unravel.dtypes))
    inverse, failed, details = _invert(hessian, gradient, slope, bend, eps)
    return raise_if(failed, lambda *details: _explain(unravel.entries, *details), details, inverse)


@jax.jit
def _invert(
    hessian: jax.Array, gradient: jax.Array, slope: jax.Array, bend: jax.Array, eps: ArrayLike
) -> tuple[Any, Any, tuple[Any, ...]]:
    """From derivatives with respect to `.raw`, and those of `.value`, to the inverse Hessian in `.value`."""
    hessian, gradient, slope, bend = map(at_least_32_bits, (hessian, gradient, slope, bend))
    # `gradient` is that of direct reads of `.raw`, which is a curved function of the value.
    hessian = (hessian + hessian.T) / 2 - jnp.diag(gradient * bend / slope)
    finite = jnp.isfinite(hessian)

    # With a unit diagonal, the test for singularity does not depend on the parameters' units.
    diagonal = jnp.abs(jnp.diag(hessian))
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = jnp.where(finite.all(), hessian * scale[None] * scale[:, None], jnp.eye(len(scale), dtype=scale.dtype))
    curvatures, directions = jnp.linalg.eigh(jax.lax.stop_gradient(scaled))
    noise = 16.0 * eps * jnp.max(jnp.abs(curvatures))

    unit = scale * slope
    inverse = jnp.linalg.inv(scaled) * unit[None] * unit[:, None]
    failed = ~finite.all() | (curvatures[0] <= noise)
    return (inverse + inverse.T) / 2, failed, (finite, curvatures, directions, noise)


def _explain(
    entries: Sequence[Entry], finite: np.ndarray, curvatures: np.ndarray, directions: np.ndarray, noise: np.ndarray
) -> Exception:
    def names(involved: np.ndarray) -> str:
        return _names([entries[row] for row in np.flatnonzero(involved).tolist()])

    def along(chosen: np.ndarray) -> str:
        weights = np.linalg.norm(directions[:, chosen], axis=1)
        return names(weights > weights.max() / 20)

    if not finite.all():
        involved = ~finite.all(axis=1) if finite.diagonal().all() else ~finite.diagonal()
        message = (
            f"is not finite at {names(involved)}. Check `nll` for NaN there, and freeze a parameter that has reached "
            "the edge of its constraint, or give it bounds= instead."
        )
    elif curvatures[0] < -noise:
        message = (
            f"is not positive definite: `nll` curves downwards along {along(curvatures < -noise)}, so this is not a "
            "minimum. Minimize `nll` first, and check its sign. If the fit has ended on a bound, freeze that "
            "parameter, and any that has no effect there. If the data cannot tell these apart, freeze one."
        )
    else:
        message = (
            f"is singular: `nll` does not determine {along(curvatures <= noise)}, alone or in combination. Freeze one "
            "of them or add a prior, and check that `nll` reads them from its argument. If they are only strongly "
            "correlated, use float64."
        )
    return np.linalg.LinAlgError(f"the Hessian {message}")


def _names(entries: Sequence[Entry], limit: int = 12) -> str:
    names = [repr(path + (str(list(index)) if index else "") or "the parameter") for path, index in entries[:limit]]
    return ", ".join(names) + (f" and {len(entries) - limit} more" if len(entries) > limit else "")
