"""`where`: which places of a tree a selector means. Each selector must mean at least one."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import jax.numpy as jnp

from . import frameworks
from . import paths as _paths
from .nodes import Site

Selector = str | re.Pattern[str] | Callable[[str, Any], bool] | Callable[..., object]  # the last is an NNX filter
Where = Selector | Collection[Selector] | None


class Sites(Protocol):
    """What selecting needs of `sites.Sites`."""

    tree: Any
    all: list[Site]
    derived: list[Site]
    parameters: list[Site]
    weights: list[Site]


def parameters(sites: Sites, where: Where) -> list[Site]:
    """The Params and arrays that `where` selects, by their own path or by that of a Derived that they are part of."""
    if where is None:
        return sites.parameters
    candidates = [found for site in sites.all if (found := site.as_candidate())]
    matched = _matched(sites, where, [sites.parameters], candidates)
    return [site for site in candidates if site.path in matched]


def weights(sites: Sites, where: Where) -> list[Site]:
    """As `parameters`, but a Derived is selected whole. A selector that means no such weight may mean a part."""
    if where is None:
        return sites.weights
    parts = [site for site in (*sites.derived, *sites.parameters) if site.owner]
    matched = _matched(sites, where, [sites.weights, parts], sites.weights)
    chosen = [site for site in (*sites.weights, *parts) if site.path in matched]
    return [site for site in chosen if not any(owner.path in matched for owner in site.owners)]


def whole_derived(sites: Sites, where: Where, chosen: Collection[Site]) -> list[Site]:
    """The Derived that `where` means as wholes, where it has `chosen` their parts."""
    owners = {owner for site in chosen for owner in site.owners}
    return [site for site in weights(sites, where) if site in owners] if owners else []


def refuse_whole(derived: Iterable[Site], what: str) -> None:
    for site in derived:
        raise ValueError(
            f"{site.path!r} is a derived parameter, so {what} would apply to each of its parts and not to its value. "
            f"Leave it out, select parts such as '{site.path}/{min(site.leaf.parts)}', or call hp.merge first."
        )


def _matched(sites: Sites, where: Where, pools: list[list[Site]], for_filters: list[Site]) -> set[str]:
    """The paths that `where` selects. Each of its selectors takes from the first pool in which it finds any."""
    if (filtered := frameworks.select(sites.tree, where)) is not None:
        below = tuple(f"{path}/" if path else "" for path in filtered)
        if found := {site.path for site in for_filters if f"{site.path}/".startswith(below)}:
            return found
        raise ValueError(f"the filter {where!r} selects no parameter. {_nearest(sites, '')}")
    if isinstance(where, list | tuple | set | frozenset):
        if not where:
            raise ValueError("`where` is an empty list, which selects nothing. Pass None to select everything.")
        # Whole paths need no search, so a long list of them stays linear.
        known = {site.path for site in pools[0] if not {"*", "?", "["} & set(site.path)}
        each = ({x} if isinstance(x, str) and x in known else _matched(sites, x, pools, for_filters) for x in where)
        return set().union(*each)
    if not (isinstance(where, str | re.Pattern) or callable(where)):
        raise TypeError(
            "`where` must be None, a glob, a regular expression, an NNX filter, a list of those or f(path, leaf), "
            f"but it is {where!r}."
        )
    for pool in pools:
        if found := _found(where, pool):
            return found
    if callable(where):
        raise ValueError(f"the function given as `where` selects nothing. {_nearest(sites, '')}")
    raise ValueError(f"where={where!r} {_why_not(sites, where)}")


def _found(selector: Selector, pool: Iterable[Site]) -> set[str]:
    if isinstance(selector, str):  # a glob that matches whole paths means those alone
        tests = [lambda path: _paths.matches(path, selector), lambda path: _paths.is_below(path, selector)]
    elif isinstance(selector, re.Pattern):
        tests = [lambda path: selector.search(path) is not None]
    else:
        return {site.path for site in pool if selector(site.path, site.leaf)}
    # A glob means a part by the part's own name only if it means no weight: `*/b` is Haiku's biases, if there are any.
    depths = (slice(-1, None), slice(None)) if isinstance(selector, str) else (slice(None),)
    results = (
        {site.path for site in pool if any(test(x.path) for x in (site, *site.owners)[depth])}
        for test in tests
        for depth in depths
    )
    return next(filter(None, results), set())


def _why_not(sites: Sites, selector: str | re.Pattern[str]) -> str:
    for site in (*sites.all, *sites.derived):
        if _found(selector, [site]):
            if site in sites.derived:
                return f"selects only the tie at {site.path!r}, which has no numbers. Select what it is tied to."
            if isinstance(site.leaf, int) or (
                hasattr(site.leaf, "dtype") and not jnp.issubdtype(site.leaf.dtype, jnp.inexact)
            ):
                kind = getattr(site.leaf, "dtype", type(site.leaf).__name__)
                return (
                    f"matches no parameter: {site.path!r} is an integer or a key ({kind}), which never trains. "
                    "To keep it from jax.grad, use hp.partition."
                )
    return f"matches no parameter. {_nearest(sites, selector if isinstance(selector, str) else selector.pattern)}"


def _nearest(sites: Sites, wanted: str) -> str:
    return _paths.nearest(wanted, [site.path for site in sites.parameters])
