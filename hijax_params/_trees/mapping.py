"""`map`: arithmetic on whole trees that cannot harm a rule, and never mixes numbers that mean different things."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.tracing import Tracer
from .._jax.types import T
from .._param import Param, checked, edited, in_dtype, pattern_of, rules_of
from ..constraints import Constraint
from . import paths as _paths
from .sites import Site, Sites

# The arrays that `unwrap(tree, raw=True)` took out of constrained Params, by their id and that constraint.
_UNWRAPPED_RAWS = weakref.WeakValueDictionary[tuple[int, Constraint | None], jax.Array]()


def unwrapped_raw(param: Param) -> jax.Array:
    """`param.raw`, which `map` will accept beside a Param with the same constraint. It refuses other bare arrays."""
    raw = param.raw
    return _UNWRAPPED_RAWS.setdefault((id(raw), param.constraint), raw) if param.constraint else raw


def map(f: Callable[..., ArrayLike], tree: T, *rest: object, held: bool = False) -> T:
    """Return `tree` with `f(raw, *others)` in each parameter's trainable entries: for averages, noise and steps.

    Args:
        f: gets each parameter's whole `.raw`, once, whatever its storage, and never a mask.
        tree: gives the result its rules, shapes and dtypes. Integers, keys and quantized weights are left alone.
        *rest: trees that are matched with `tree` by path. Their flags, masks, hooks and bounds may differ, and they
            may lack what is frozen in `tree`. Their constraints and derived functions must be the same.
        held: change frozen and masked entries too, as a target network needs. They stay held in the result.

    Returns:
        A new tree, which is not projected into bounds. Without `held`, its held entries keep their bits.

    Raises:
        ValueError: if nothing in `tree` can change, or if the trees' `.raw` mean different things. Beside a constrained
            Param a bare array could be a value, so it must come straight from `unwrap(other, raw=True)`.

    >>> target, online = hp.freeze({"w": jnp.zeros(2)}), {"w": jnp.ones(2)}
    >>> print(hp.map(lambda old, new: old + (new - old) / 4, target, online, held=True)["w"].value)
    [0.25 0.25]
    """
    sites = Sites(tree)
    others = [_matched(sites, Sites(other), number, held) for number, other in enumerate(rest, start=2)]
    numbers = {site for site in sites.parameters if not (site.must_stay_frozen or site.is_fixed_part)}
    changing = {site for site in numbers if held or _may_train(site.param)}
    if sites.all and not (held or changing):
        raise ValueError(
            "hp.map changes only trainable entries, and the first tree has none. To change held entries, as for a "
            "target network, pass held=True. Quantized weights and state that is no parameter never change."
        )

    def mapped(site: Site) -> object:
        param = site.param
        if site not in numbers or any(site not in other for other in others):
            return site.copy_of_leaf()
        if site in changing:
            _check_meanings([site, *(other[site] for other in others)])
        raw = (param if held else checked(param, may_be_gradient=True)).raw
        new = in_dtype(f(raw, *(_numbers(other[site].leaf) for other in others)), param.dtype)
        if new.shape != raw.shape:
            raise ValueError(
                f"the function returned shape {new.shape} for a parameter of shape {raw.shape}, and hp.map keeps "
                "shapes. To reduce or reshape, use jax.tree.map on hp.unwrap(tree, raw=True)."
            )
        if not isinstance(site.leaf, Param):
            return new
        if held or (trainable := pattern_of(param)) is None:
            return param.replace(raw=new)
        if param.frozen is True:
            return site.copy_of_leaf()
        return edited(param, lambda old: jnp.where(trainable, new, old))

    for number, other in enumerate(others, start=2):
        _check_shared([site for site in sites.parameters if site in changing and site in other], other, number)
    return sites.map(mapped, sites.parameters)


def _may_train(param: Param) -> bool:
    pattern = pattern_of(param)
    return pattern is None or isinstance(pattern, Tracer) or bool(np.any(np.asarray(pattern)))


def _numbers(leaf: object) -> object:
    return leaf.raw if isinstance(leaf, Param) else leaf


def _check_meanings(matches: list[Site]) -> None:
    """Raise unless the sites, one from each tree, all get their values from their `.raw` in the same way."""
    first, ours = matches[0], rules_of(matches[0].leaf).constraint
    for number, site in enumerate(matches[1:], start=2):
        theirs = rules_of(site.leaf).constraint
        if ours != theirs and (id(site.leaf), ours) not in _UNWRAPPED_RAWS:
            raise ValueError(
                f"hp.map computes on `.raw`, but the constraint is {ours} in tree 1 and {theirs} in tree {number}. "
                "To compute on values, pass hp.unwrap of each tree. Otherwise give both the same constraint: pass a "
                "gradient as it is, and other numbers as p.replace(value=x) or p.replace(raw=x)."
            )
    # A plain dict of parts, as `unwrap(tree, raw=True)` gives, has no function to compare.
    parts = [site for site in matches if site.owner is not None]
    for site in parts[1:]:
        a, b = ([owner.leaf.fn for owner in each.owners] for each in (parts[0], site))
        shapes = zip(np.shape(first.leaf)[::-1], np.shape(site.leaf)[::-1], strict=False)
        if a != b or any(x != y for x, y in shapes):
            raise ValueError(
                f"hp.map computes on the parts of a derived parameter, but this one has shape {np.shape(first.leaf)} "
                f"in {a} in one tree, and {np.shape(site.leaf)} in {b} in another. To compute on values, pass "
                "hp.merge of each tree. To combine adapters, use hp.mix_adapters."
            )


def _check_shared(sites: list[Site], other: dict[Site, Site], number: int) -> None:
    """A Param in two places is mapped once, which would drop the second of two gradients."""
    first: dict[Hashable, Site] = {}
    for site in sites:
        ours = first.setdefault(site.view, site)
        if other[ours].view == other[site].view or other[ours].leaf is other[site].leaf:
            continue
        a, b = _numbers(other[ours].leaf), _numbers(other[site].leaf)
        if isinstance(a, Tracer) or isinstance(b, Tracer) or not np.array_equal(a, b):  # type: ignore[arg-type]
            raise ValueError(
                f"one Param stands at {ours.path!r} and at {site.path!r}, but tree {number} of hp.map has separate "
                "numbers for each. To make them one parameter, use hp.tie. To make them two, put p.copy() in one place."
            )


def _matched(sites: Sites[T], other: Sites[object], number: int, held: bool) -> dict[Site, Site]:
    """What `other` has for each site. It may lack frozen parameters, as the first part of `hp.partition` does."""
    ours, theirs = ([site.path for site in each.all] for each in (sites, other))
    if ours == theirs:
        return dict(zip(sites.all, other.all, strict=True))
    by_path, known = {site.path: site for site in other.all}, set(ours)
    first_places = {site.view: site for site in reversed(sites.parameters) if not site.must_stay_frozen}.values()
    missing = [s.path for s in reversed(first_places) if s.path not in by_path and (held or s.param.frozen is not True)]
    extra = [site.path for site in other.parameters if site.path not in known]
    if missing or extra:
        which = f"has nothing at {missing[0]!r}" if missing else f"has {extra[0]!r}, which the first has not"
        near = _paths.nearest(missing[0], theirs) if missing else _paths.nearest(extra[0], ours)
        raise ValueError(f"tree {number} of hp.map {which}. {near}")
    return {site: by_path[site.path] for site in sites.all if site.path in by_path}
