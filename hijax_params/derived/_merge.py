"""Turning derived parameters back into ordinary ones, in a dtype that keeps what an adapter has learnt."""

from __future__ import annotations

import copy
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.tracing import Tracer
from .._jax.types import Booleans, T
from .._param import Derived, Param, refs_of
from .._param.options import StorageName
from .._trees import frameworks, selection
from .._trees import paths as _paths
from .._trees.reading import Reader
from .._trees.sites import Site, Sites, Where
from ._lora import Lora
from ._quantized import Quantized

_MUCH = 0.1  # the relative error in an adapter's change from which on merging warns


def merge(tree: T, where: Where = None, *, dtype: DTypeLike | None = None) -> T:
    """Return `tree` with each selected derived parameter as an ordinary Param of the same value.

    It is frozen if nothing in it trained, as with a quantized weight. A tie that is selected gets numbers of its own.
    An adapter on a pruned weight gives a pruned Param. All other masks of parts are dropped.

    Args:
        tree: any tree. What is not derived stays as it is.
        where: the derived parameters to merge. By default all.
        dtype: what to compute in and return. By default each keeps its own. Sixteen bits can round away much of a
            small adapter's change, and a warning then says how much.

    Returns:
        A new tree.

    >>> hp.merge(hp.lora({"w": jnp.ones((1, 2), jnp.bfloat16)}, "w", rank=1, key=jax.random.key(0)), dtype="float32")
    {'w': Param([[1., 1.]], dtype=float32)}
    """
    sites = Sites(tree)
    chosen = [site for site in selection.weights(sites, where) if isinstance(site.leaf, Derived)]
    if where is not None and not chosen:
        near = _paths.nearest(str(where), [site.path for site in sites.derived]) if sites.derived else ""
        raise ValueError(f"where={where!r} selects no derived parameter, so there is nothing to merge. {near}".strip())
    merger, reader = Merger(sites, dtype), Reader(sites)

    def merged(site: Site) -> Param:
        params = [source.param for source in reader.sources(site)]
        frozen, in_place = all(param.frozen is True for param in params), any(map(refs_of, params))
        mask = _unpruned(site.leaf)
        is_dynamic = isinstance(mask, Tracer) or (mask is not None and any(param.dynamic_mask for param in params))
        storage: StorageName = "ref" if in_place else "array"
        return Param(merger.value(site), frozen=frozen, mask=mask, dynamic_mask=is_dynamic, storage=storage)

    result = frameworks.linked(sites.map(merged, chosen))
    merger.warn()
    return result


def _unpruned(weight: Derived) -> Booleans | None:
    mask = weight.parts["mask"].value if isinstance(weight.fn, Lora) and "mask" in weight.parts else None
    return None if mask is None or isinstance(mask, jax.ShapeDtypeStruct) else mask != 0


class Merger:
    """Computes the weights of a tree one at a time, and keeps none. It records how rounding alters each adapter."""

    def __init__(self, sites: Sites[T], dtype: DTypeLike | None = None) -> None:
        if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"dtype={jnp.dtype(dtype)} cannot hold weights. Pass a floating-point dtype.")
        self._sites: Sites[Any] = sites
        self._dtype = None if dtype is None else jnp.dtype(dtype)
        self._errors: dict[str, tuple[float, np.dtype]] = {}

    def within(self, sites: Sites[T]) -> Merger:
        """A merger for another tree, such as one layer of this one. Both share one record of the rounding."""
        other = copy.copy(self)
        other._sites = sites
        return other

    def value(self, site: Site) -> jax.Array:
        """The weight at `site`, which is rounded only once."""
        dtype = site.leaf.dtype if self._dtype is None else self._dtype
        is_adapted = isinstance(site.leaf, Derived) and isinstance(site.leaf.fn, Lora)
        if self._dtype is None and not (is_adapted and dtype.itemsize < 4):
            return Reader(self._sites).value(site)
        if jnp.issubdtype(site.leaf.dtype, jnp.complexfloating):
            dtype = _wider(dtype, site.leaf.dtype)
        reader = _WideReader(self._sites, _wider(dtype, jnp.dtype(jnp.float32)))
        exact = reader.value(site)
        if is_adapted and dtype.itemsize < 4 and not isinstance(exact, Tracer | jax.ShapeDtypeStruct):
            error = _error_in_change(exact, reader.value(reader.part(site, "base")), dtype)
            self._errors[site.path] = 0.0 if isinstance(error, Tracer) else float(error), dtype
        return _cast(exact, dtype)

    def warn(self) -> None:
        """Warn if much of an adapter's change was lost. Call it from the public function that the user called."""
        if lossy := {path: found for path, found in self._errors.items() if found[0] > _MUCH}:
            path = max(lossy, key=lambda path: lossy[path][0])
            error, dtype = lossy[path]
            others = f", and by over {_MUCH:.0%} at {len(lossy) - 1} more" if len(lossy) > 1 else ""
            warnings.warn(
                f"rounding to {dtype} alters the adapter's change by {error:.0%} at {path!r}{others}. "
                "Pass dtype=jnp.float32 to keep it.",
                stacklevel=3,
            )


class _WideReader(Reader):
    """Reads in `dtype` whatever is narrower, before anything is computed from it."""

    def __init__(self, sites: Sites[T], dtype: np.dtype) -> None:
        super().__init__(sites)
        self._dtype = dtype

    def value(self, site: Site) -> jax.Array:
        value = super().value(site)
        return _cast(value, _wider(value.dtype, self._dtype))

    def _read(self, site: Site) -> jax.Array:
        """A quantized weight is read in its own dtype, as it was in training."""
        is_quantized = isinstance(site.leaf, Derived) and isinstance(site.leaf.fn, Quantized)
        return site.leaf.value if is_quantized else super()._read(site)


def _wider(dtype: np.dtype, other: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return other if dtype.itemsize < 2 else jnp.promote_types(dtype, other)


def _cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return x.update(dtype=dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(dtype)


@functools.partial(jax.jit, static_argnums=2)
def _error_in_change(merged: jax.Array, base: jax.Array, dtype: np.dtype) -> jax.Array:
    """The relative error of `merged - base` once both are rounded to `dtype`."""
    info = jnp.finfo(dtype)
    after, before = (jax.lax.reduce_precision(x, info.nexp, info.nmant) for x in (merged, base))
    size = jnp.linalg.vector_norm(merged - base)
    return jnp.linalg.vector_norm(after - before - (merged - base)) / jnp.where(size == 0, 1, size)
