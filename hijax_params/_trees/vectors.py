"""The trainable entries of a tree as one vector, for solvers that know nothing of trees."""

from __future__ import annotations

import functools
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax import tracing
from .._jax.sharding import explicit_spec, with_spec
from .._jax.types import T
from .._param import Param, by_value, like, rules_of
from .._rules.unbounded import from_bounds, into_bounds
from . import paths as _paths
from .reading import with_readable_ties
from .sites import Site, Sites


class Unravel(Generic[T]):
    """The second result of `hp.ravel`. Call it on a vector to get the tree with those trainable entries."""

    def __init__(self, tree: T, unbounded: bool = False) -> None:
        self._sites, self._unbounded = Sites(tree), unbounded
        if not self._sites.parameters and (other := next(filter(Site.as_candidate, self._sites.all), None)):
            kind = type(other.node).__name__
            raise ValueError(
                f"the tree has no parameters, as the {kind} at {other.path!r} is not an nnx.Param. "
                f"To make it one for hp.ravel, pass hp.wrap(tree, {kind})."
            )
        self._params: dict[Site, Param] = {}
        self._positions: dict[Site, np.ndarray] = {}
        self._ends: dict[Site, tuple[np.ndarray, np.ndarray]] = {}  # of the trainable entries that have bounds
        for site in self._sites.unambiguous():
            with _paths.at(site.path):
                param = self._params[site] = by_value(site.param)
                positions = self._positions[site] = _trainable_positions(param)
                if positions.size and (bounds := rules_of(param).bounds):
                    lo, hi = (np.broadcast_to(end, param.shape).flat[positions] for end in bounds.ends(like(param)))
                    self._ends[site] = lo, hi
        self._offsets = np.cumsum([0, *map(len, self._positions.values())])

    def __reduce__(self) -> tuple[object, ...]:
        return Unravel, (self._sites.map(self._snapshot, self._params), self._unbounded)

    def _snapshot(self, site: Site) -> Param | jax.Array:
        return self._params[site] if isinstance(site.leaf, Param) else self._params[site].raw

    @functools.cached_property
    def entries(self) -> list[tuple[str, tuple[int, ...]]]:
        """For each position of the vector, the path of its parameter and its index in that parameter."""
        return [
            (site.path, tuple(map(int, np.unravel_index(position, self._params[site].shape))))
            for site, positions in self._positions.items()
            for position in positions
        ]

    @functools.cached_property
    def dtypes(self) -> list[np.dtype]:
        """For each position of the vector, the dtype of its parameter. The vector has the widest of them."""
        return [self._params[site].dtype for site, positions in self._positions.items() for _ in positions]

    @functools.cached_property
    def bounds(self) -> list[tuple[float, float]]:
        """`(lo, hi)` for each position of the vector, as SciPy and iminuit take them. An open end is infinite."""
        found: list[tuple[float, float]] = []
        for site, positions in self._positions.items():
            if site in self._ends and not self._unbounded:
                found += zip(*(end.astype(float).tolist() for end in self._ends[site]), strict=True)
            else:
                found += [(-np.inf, np.inf)] * len(positions)
        return found

    def values(self, vector: ArrayLike) -> jax.Array:
        """Convert a vector to the units of `.value`, which are those of `hp.covariance`.

        Args:
            vector: one number for each trainable entry.

        Returns:
            The values of those entries, in the same order.
        """
        return _joined([self._values(site, part) for site, part in self._split(vector).items()])

    def log_det(self, vector: ArrayLike) -> jax.Array:
        """The log-determinant of the map from `vector` to the values, which a sampler adds to its log-density.

        A density of the values then gives the right samples through constraints and `unbounded=True`. For a simplex the
        density is over all entries but the last, and for a positive definite matrix over its lower triangle. Other
        derived parameters raise, unless they are frozen.

        With `unbounded=True` several vectors have the same values. So judge convergence by `values(vector)`, and do not
        integrate over the vector for an evidence.

        Args:
            vector: one number for each trainable entry.

        Returns:
            A scalar, which is minus infinity outside the bounds.

        >>> vector, unravel = hp.ravel(hp.Param(3.0, constraint=hp.constraints.custom(jnp.exp, jnp.log)))
        >>> print(f"{jnp.exp(unravel.log_det(vector)):.3f}")
        3.000
        """
        parts, terms = self._split(vector), []
        for site, part in parts.items():
            if part.size and (site in self._ends or self._params[site].constraint):
                value, slope = jax.jvp(functools.partial(self._values, site), (part,), (jnp.ones_like(part),))
                # A complex entry is two real ones.
                terms.append(jnp.log(jnp.abs(slope)) * (2 if jnp.iscomplexobj(slope) else 1))
            if site in self._ends:
                terms[-1] = jnp.where((value < self._ends[site][0]) | (value > self._ends[site][1]), -np.inf, terms[-1])
        for owner in dict.fromkeys(owner for site, part in parts.items() if part.size for owner in site.owners):
            terms.append(self._log_det_of(owner, parts).ravel())
        return jnp.sum(_joined(terms))

    def _log_det_of(self, owner: Site, parts: dict[Site, jax.Array]) -> jax.Array:
        own = [site for site in parts if owner in site.owners]
        is_whole = all(site.owner is owner and parts[site].size == self._params[site].size for site in own)
        if not (is_whole and hasattr(owner.leaf.fn, "log_det")):
            raise ValueError(
                f"the log-determinant of the derived parameter at {owner.path!r} is not known. It is for a simplex or "
                "a positive definite matrix with no held entry. Otherwise sample the parts as ordinary Params, with a "
                "prior of their own, and compute the value inside the density."
            )
        (site,) = own
        return owner.leaf.fn.log_det(self._values(site, parts[site]).reshape(self._params[site].shape))

    def _values(self, site: Site, part: jax.Array) -> jax.Array:
        """The values of the trainable entries at `site`. A constraint may differ by entry, so it gets them all."""
        return self._part(site, self._filled(site, part).replace(hook=None).value)

    def _part(self, site: Site, array: jax.Array) -> jax.Array:
        return _whole(array).ravel()[self._positions[site]]

    def _vector(self) -> jax.Array:
        parts = {site: self._part(site, param.raw) for site, param in self._params.items()}
        if self._unbounded:
            parts |= {site: from_bounds(parts[site], *ends) for site, ends in self._ends.items()}
        return _joined(list(parts.values()))

    def _split(self, vector: ArrayLike) -> dict[Site, jax.Array]:
        vector = jnp.asarray(vector)
        if vector.shape != (self._offsets[-1],):
            raise ValueError(
                f"the vector has shape {vector.shape}, but the tree has {self._offsets[-1]} trainable entries. "
                "After changing a flag or a mask, call hp.ravel again."
            )
        return {
            site: (part if jnp.issubdtype(param.dtype, jnp.complexfloating) else part.real).astype(param.dtype)
            for (site, param), part in zip(self._params.items(), jnp.split(vector, self._offsets[1:-1]), strict=False)
        }

    def _filled(self, site: Site, part: jax.Array) -> Param:
        param, positions = self._params[site], self._positions[site]
        if self._unbounded and site in self._ends:
            part = into_bounds(part, *self._ends[site])

        def put(raw: jax.Array, part: jax.Array) -> jax.Array:
            return jnp.ravel(raw).at[positions].set(part, unique_indices=True).reshape(param.shape)

        return (
            param.replace(raw=with_spec(put, explicit_spec(param.raw), param.raw, part)) if part.size else param.copy()
        )

    def __call__(self, vector: ArrayLike) -> T:
        filled = {site: self._filled(site, part) for site, part in self._split(vector).items()}
        tree = self._sites.map(lambda site: filled[site] if isinstance(site.leaf, Param) else filled[site].raw, filled)
        return with_readable_ties(tree) if self._sites.derived else tree


def _whole(x: jax.Array) -> jax.Array:
    """`x` on every device, as the vector is."""
    return with_spec(jnp.asarray, (), x)


def _joined(parts: list[jax.Array]) -> jax.Array:
    parts = [part for part in parts if part.size]  # a held parameter has no say in the dtype
    with jax.numpy_dtype_promotion("standard"):
        return jnp.concatenate(parts) if parts else jnp.zeros(0)


def _trainable_positions(param: Param) -> np.ndarray:
    trainable = param.trainable
    if isinstance(trainable, tracing.Tracer):
        raise TypeError(
            "the mask is traced, so the length of the vector is not known. Call hp.ravel outside the traced "
            "function, or use a static mask."
        )
    if bounds := rules_of(param).bounds:
        trainable = trainable & np.not_equal(*bounds.ends(like(param)))
    return np.flatnonzero(trainable)


def ravel(tree: T, *, unbounded: bool = False) -> tuple[jax.Array, Unravel[T]]:
    """Return the trainable entries of `tree` as a vector, in tree order, and the function that puts one back.

    Args:
        tree: a tree of parameters, whose masks are not traced. A tie is not in the vector, and follows its target.
        unbounded: make every vector stand for values within their `bounds=`, for a solver or a sampler that takes
            none. A fit can still end on a bound. The slope on a bound is zero, so a free value starts at least
            1e-6 inside, or proportionally less in an interval that is narrower than 2.

    Returns:
        `(vector, unravel)`. The entries are `.raw`, so a constraint needs no bounds. `unravel(vector)` can be
        differentiated, so ref Params come back with array storage. `unravel.entries` names the entries,
        `unravel.bounds` has their bounds, and `unravel.values(vector)` turns them into values.

    >>> vector, unravel = hp.ravel({"w": hp.Param(jnp.array([1.0, 2.0]), mask=[False, True])})
    >>> print(vector, unravel(vector * 5)["w"].value, unravel.entries)
    [2.] [ 1. 10.] [('w', (1,))]
    """
    unravel = Unravel(tree, unbounded)
    return unravel._vector(), unravel
