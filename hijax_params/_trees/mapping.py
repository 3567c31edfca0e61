"""`map`: arithmetic on whole trees that cannot harm a rule."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.types import T
from .._param import Param, in_dtype, pattern_of
from . import paths as _paths
from .sites import Site, Sites


def map(f: Callable[..., ArrayLike], tree: T, *rest: object) -> T:
    """Return `tree` with `f(raw, *others)` in each parameter's trainable entries: for averages, noise and steps.

    `f` gets each parameter's whole `.raw`, once, whatever its storage, and never a mask. The others are found by path
    in `rest`, which may have other rules or none. The result has the rules, shapes and dtypes of `tree`, and its held
    entries bit for bit. It is not projected into bounds. Integers, keys and quantized weights are left alone.

    >>> online = {"w": hp.Param(jnp.array([4.0, 4.0]), mask=[True, False])}
    >>> print(hp.map(lambda w, target: (w + target) / 2, online, {"w": jnp.zeros(2)})["w"].value)
    [2. 4.]
    """
    sites = Sites(tree)
    others = [_matched(sites, Sites(other), number) for number, other in enumerate(rest, start=2)]

    def mapped(site: Site) -> object:
        param = site.param
        if param.frozen is True and (site.must_stay_frozen or any(site not in other for other in others)):
            return site.copy_of_leaf()
        raw = param.raw
        new = in_dtype(f(raw, *(_numbers(other[site]) for other in others)), param.dtype)
        if new.shape != raw.shape:
            raise ValueError(
                f"the function returned shape {new.shape} for a parameter of shape {raw.shape}, and hp.map keeps "
                "shapes. To reduce or reshape, use jax.tree.map on hp.unwrap(tree, raw=True)."
            )
        if not isinstance(site.leaf, Param):
            return new
        if param.frozen is True:
            return site.copy_of_leaf()
        trainable = pattern_of(param)
        return param.replace(raw=new if trainable is None else jnp.where(trainable, new, raw))

    return sites.map(mapped, sites.parameters)


def _numbers(leaf: object) -> object:
    return leaf.raw if isinstance(leaf, Param) else leaf


def _matched(sites: Sites[T], other: Sites[object], number: int) -> dict[Site, object]:
    """What `other` has for each site. It may lack frozen parameters, as the first part of `hp.partition` does."""
    ours, theirs = ([site.path for site in each.all] for each in (sites, other))
    if ours == theirs:
        return {site: found.leaf for site, found in zip(sites.all, other.all, strict=True)}
    by_path, known = {site.path: site.leaf for site in other.all}, set(ours)
    missing = [site.path for site in sites.distinct() if site.path not in by_path and site.param.frozen is not True]
    extra = [site.path for site in other.parameters if site.path not in known]
    if missing or extra:
        which = f"has nothing at {missing[0]!r}" if missing else f"has {extra[0]!r}, which the first has not"
        near = _paths.nearest(missing[0], theirs) if missing else _paths.nearest(extra[0], ours)
        raise ValueError(f"tree {number} of hp.map {which}. {near}")
    return {site: by_path[site.path] for site in sites.all if site.path in by_path}
