"""The solvers behind `fixed_point`, and the one measure of convergence that judges them. None is differentiated."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import gmres

from .._jax.dtypes import at_least_32_bits
from .._jax.sharding import varying_sizes
from .._jax.types import T

Solver = Callable[[Callable[[T], T], T], T]

_State = tuple[T, jax.Array, jax.Array, jax.Array]  # the iterate, the last two residuals and the count of steps
_RESTART = 20  # GMRES keeps this many vectors


class FixedPointInfo(NamedTuple):
    """How a solve went. `steps` counts the calls of `fn`, and is None with your own solver."""

    converged: jax.Array
    steps: jax.Array | None
    residual: jax.Array


@dataclasses.dataclass(frozen=True)
class Limits:
    """When a solve stops. It has converged at `tol`, and goes on towards `goal` for as long as each step improves it.

    Sizes are maxima over the named `axes` too. The members along them may exchange numbers in each step, so they must
    agree on a scale and on when to stop. The default `tol` and `goal` suit the finest dtype among the leaves, and
    `slack` loosens them for the others.
    """

    tol: float
    goal: float
    atol: float
    eps: float
    max_steps: int
    axes: tuple[Hashable, ...]
    finest: float | None  # the smallest eps, unless the user chose `tol`

    @classmethod
    def of(cls, z: object, tol: float | None, atol: float, max_steps: int, axes: Iterable[Hashable]) -> Limits:
        leaves = jax.tree.leaves(z)
        eps = [float(jnp.finfo(leaf.dtype).eps) for leaf in leaves]
        axes = tuple(sorted({*axes, *varying_sizes(leaves[0])}, key=str))
        return cls(tol or min(eps) ** 0.75, tol or min(eps), atol, max(eps), max_steps, axes, None if tol else min(eps))

    def slack(self, eps: float | np.floating) -> float:
        """How many times larger than `tol` the residual of a leaf with this precision may be."""
        return 1.0 if self.finest is None else (float(eps) / self.finest) ** 0.75

    def relative(self, change: jax.Array, scale: jax.Array) -> jax.Array:
        size = self.size(change)
        return jnp.where(size == 0, 0, size / (scale * self.slack(jnp.finfo(change.dtype).eps)))

    def size(self, tree: object) -> jax.Array:
        return _worst(jax.tree.map(lambda x: _size(x, self.axes), tree))


@functools.partial(jax.jit, static_argnums=1)
def _size(x: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """The largest magnitude, or NaN if there is one: XLA's maximum may skip it. There is no square to overflow."""
    magnitude = at_least_32_bits(jnp.abs(x))
    size = jnp.max(jnp.where(jnp.isnan(magnitude), jnp.inf, magnitude), initial=0)
    size = jax.lax.pmax(size, axes) if axes else size
    return jnp.where(jnp.isinf(size), jnp.nan, size)


def _worst(sizes: object) -> jax.Array:
    return functools.reduce(jnp.maximum, jax.tree.leaves(sizes))


def _minus(a: T, b: T) -> T:
    return jax.tree.map(jnp.subtract, a, b)


def _iterate(step: Callable[[T], tuple[T, jax.Array]], start: T, limits: Limits) -> tuple[T, FixedPointInfo]:
    """Repeat `step`, which returns the next iterate and the residual of the present one. NaN ends the loop."""

    def unfinished(state: _State[T]) -> jax.Array:
        _, residual, before, steps = state
        improving = (residual > limits.goal) & (residual < before)
        return ((residual > limits.tol) | improving) & (steps < limits.max_steps)

    def advance(state: _State[T]) -> _State[T]:
        x, before, _, steps = state
        x, residual = step(x)
        return x, residual.astype(before.dtype), before, steps + 1

    unknown = jnp.full((), jnp.inf, jax.eval_shape(limits.size, start).dtype)
    x, residual, _, steps = jax.lax.while_loop(unfinished, advance, (start, unknown, unknown, jnp.int32(0)))
    return x, FixedPointInfo(residual <= limits.tol, steps, residual)


@jax.numpy_dtype_promotion("standard")  # leaves and their sizes may differ in precision
def find_fixed_point(fn: Callable[[T], T], z0: T, limits: Limits, solver: Solver[T] | None) -> tuple[T, FixedPointInfo]:
    """The residual is `|fn(z) - z| / |z|` in the worst leaf."""
    # A leaf that tends to zero has no size to be measured against, so it counts as zero once it is far below its start.
    floors = jax.tree.map(lambda x: limits.eps**3 * limits.size(x), z0)

    def relative(old: jax.Array, new: jax.Array, floor: jax.Array) -> jax.Array:
        return limits.relative(new - old, jnp.maximum(limits.size(new), floor) + limits.atol / limits.tol)

    def step(z: T) -> tuple[T, jax.Array]:
        new = fn(z)
        return new, _worst(jax.tree.map(relative, z, new, floors))

    if solver is None:
        return _iterate(step, z0, limits)
    z = solver(fn, z0)
    residual = step(z)[1]
    return z, FixedPointInfo(residual <= limits.tol, None, residual)


@jax.numpy_dtype_promotion("standard")
def solve_linear(matvec: Callable[[T], T], b: T, limits: Limits, solver: Solver[T] | str) -> tuple[T, FixedPointInfo]:
    """Solve `matvec(u) = b`, where `matvec(u)` is `u` minus the Jacobian's or its transpose's product with `u`."""
    size = limits.size(b)
    # With `b` scaled by a power of two, tiny and huge right sides take the same steps as any other.
    exponent = jnp.clip(jnp.frexp(size)[1], jnp.finfo(size.dtype).minexp + 1, jnp.finfo(size.dtype).maxexp - 2)
    unit = jnp.ldexp(jnp.ones_like(size), exponent)
    is_regular = size > 0  # zero gives zero; a NaN or an overflow that came from elsewhere is passed on
    b = jax.tree.map(lambda x: jnp.where(is_regular, x / unit, 0).astype(x.dtype), b)
    b_size = jnp.where(is_regular, size / unit, 1)

    def measured(u: T) -> tuple[T, jax.Array]:
        remainder = _minus(b, matvec(u))
        # Rounding errors grow with `u`. The scale is capped, because `u` grows without bound in a singular system.
        scale = jnp.clip(limits.size(u), b_size, b_size * limits.tol**-0.5)
        return remainder, jnp.where(is_regular, limits.size(remainder) / (scale * limits.slack(limits.eps)), 0)

    def iteration(u: T) -> tuple[T, jax.Array]:
        remainder, residual = measured(u)
        # A leaf that is small beside the others must converge too, as its part of the gradient may be all that counts.
        scales = jax.tree.map(lambda u, b: jnp.maximum(limits.size([u, b]), limits.eps**3 * b_size), u, b)
        by_leaf = _worst(jax.tree.map(limits.relative, remainder, scales))
        return jax.tree.map(jnp.add, u, remainder), jnp.maximum(residual, jnp.where(is_regular, by_leaf, 0))

    restart = min(_RESTART, limits.max_steps)

    def gmres_cycle(u: T) -> tuple[T, jax.Array]:
        u = gmres(matvec, b, u, tol=limits.eps, restart=restart, maxiter=1, solve_method="incremental")[0]
        return u, measured(u)[1]

    if solver == "iteration":
        u, info = _iterate(iteration, b, limits)
        if len(jax.tree.leaves(b)) > 1:  # a leaf that is all rounding error never settles, and that is no failure
            info = info._replace(converged=info.converged | (measured(u)[1] <= limits.tol))
    elif solver == "gmres":
        u, info = _iterate(gmres_cycle, b, dataclasses.replace(limits, max_steps=limits.max_steps // restart))
        info = info._replace(steps=None)
    else:
        assert callable(solver)
        u = solver(matvec, b)
        residual = measured(u)[1]
        info = FixedPointInfo(residual <= limits.tol, None, residual)
    return jax.tree.map(lambda x: jnp.where(is_regular, x * unit, size).astype(x.dtype), u), info
