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
from . import paths as _paths
from .reading import with_readable_ties
from .sites import Site, Sites


class Unravel(Generic[T]):
    """Call it on a vector to get the tree with those numbers in its trainable entries."""

    def __init__(self, tree: T) -> None:
        self._sites = Sites(tree)
        if not self._sites.parameters and (other := next(filter(Site.as_candidate, self._sites.all), None)):
            kind = type(other.node).__name__
            raise ValueError(
                f"the tree has no parameters, as the {kind} at {other.path!r} is not an nnx.Param. "
                f"To make it one for hp.ravel, pass hp.wrap(tree, {kind})."
            )
        self._params: dict[Site, Param] = {}
        self._positions: dict[Site, np.ndarray] = {}
        for site in self._sites.unambiguous():
            with _paths.at(site.path):
                param = by_value(site.param)
                self._params[site], self._positions[site] = param, _trainable_positions(param)
        self._ends = np.cumsum([0, *map(len, self._positions.values())])

    def __reduce__(self) -> tuple[object, ...]:
        return Unravel, (self._sites.map(self._snapshot, self._params),)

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

    def values(self, vector: ArrayLike) -> jax.Array:
        """`vector` in the units of `.value`: the numbers that the rows of `hp.covariance` are about."""
        filled = {site: self._filled(site, part) for site, part in self._split(vector).items()}
        return self._gathered({site: param.replace(hook=None).value for site, param in filled.items()})

    @functools.cached_property
    def bounds(self) -> list[tuple[float, float]]:
        """`(lo, hi)` for each position of the vector, as SciPy and iminuit take them. An open end is infinite."""
        found: list[tuple[float, float]] = []
        for site, positions in self._positions.items():
            param, bounds = self._params[site], rules_of(site.leaf).bounds
            ends = (-np.inf, np.inf) if bounds is None else bounds.ends(like(param))
            lo, hi = (np.broadcast_to(end, param.shape).flat[positions].astype(float).tolist() for end in ends)
            found += zip(lo, hi, strict=True)
        return found

    def _gathered(self, arrays: dict[Site, jax.Array]) -> jax.Array:
        return _joined([_whole(arrays[site]).ravel()[positions] for site, positions in self._positions.items()])

    def _vector(self) -> jax.Array:
        return self._gathered({site: param.raw for site, param in self._params.items()})

    def _split(self, vector: ArrayLike) -> dict[Site, jax.Array]:
        vector = jnp.asarray(vector)
        if vector.shape != (self._ends[-1],):
            raise ValueError(
                f"the vector has shape {vector.shape}, but the tree has {self._ends[-1]} trainable entries. "
                "After changing a flag or a mask, call hp.ravel again."
            )
        return {
            site: (part if jnp.issubdtype(param.dtype, jnp.complexfloating) else part.real).astype(param.dtype)
            for (site, param), part in zip(self._params.items(), jnp.split(vector, self._ends[1:-1]), strict=False)
        }

    def _filled(self, site: Site, part: jax.Array) -> Param:
        param, positions = self._params[site], self._positions[site]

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
    return np.flatnonzero(trainable)


def ravel(tree: T) -> tuple[jax.Array, Unravel[T]]:
    """Return the trainable entries of `tree` as a vector, in tree order, and the function that puts one back.

    The entries are `.raw`, so a solver needs no bounds for constrained Params. `unravel.entries` names them,
    `unravel.bounds` has their `bounds=`, and `unravel.values(vector)` turns them into values.
    Ref Params come back with array storage, so that the result can
    be differentiated. A tie is not in the vector, and follows its target.

    >>> vector, unravel = hp.ravel({"w": hp.Param(jnp.array([1.0, 2.0]), mask=[False, True])})
    >>> print(vector, unravel(vector * 5)["w"].value, unravel.entries)
    [2.] [ 1. 10.] [('w', (1,))]
    """
    unravel = Unravel(tree)
    return unravel._vector(), unravel
