"""Trees that share a base: the base itself, and weighted sums of their adapters."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.runtime_error import raise_if
from .._jax.types import T
from .._param import Derived
from .._trees import frameworks
from .._trees.reading import Reader
from .._trees.sites import Site, Sites
from ..derived._lora import Lora, adapter, axes_of, formula_of, gain, is_factor


def without_adapters(tree: T) -> T:
    """Return `tree` with each adapted weight as its base. Nothing is copied, so it costs nothing inside a loss.

    Weights that train beside the adapters, such as a new head, stay as they are now.

    Args:
        tree: a tree with adapters. One that has none raises, as its result would be the tree itself.

    Returns:
        A new tree, which shares the memory of the bases.

    >>> hp.without_adapters(hp.lora({"w": jnp.ones((1, 2))}, "w", rank=1, key=jax.random.key(0)))
    {'w': Param([[1., 1.]], dtype=float32, frozen=True)}
    """
    sites = Sites(tree)
    if not (adapted := _adapted(sites)):
        raise ValueError(
            "the tree has no adapter to take off. Under hp.specialize, and after hp.unwrap or hp.merge, its weights "
            "are plain arrays that include their adapters, so call hp.without_adapters before those."
        )
    bare = Sites(sites.map(lambda site: copy.copy(site.leaf.parts["base"]), adapted.values()))
    targets = {_bare_path(site): _bare_path(Reader(sites).target(site)) for site in sites.derived if site.is_tie}

    def retied(site: Site) -> Derived:
        return Derived(dataclasses.replace(site.leaf.fn, path=site.path, to=targets[site.path]))

    moved = [site for site in bare.derived if site.is_tie and site.tied_to != targets[site.path]]
    return frameworks.linked(bare.map(retied, moved))


def _adapted(sites: Sites[T]) -> dict[str, Site]:
    return {site.path: site for site in sites.derived if isinstance(site.leaf.fn, Lora)}


def _bare_path(site: Site) -> str:
    """The path that `site` has once a base stands in the place of its adapter."""
    for owner in site.owners:
        if isinstance(owner.leaf.fn, Lora):
            return (owner.path + site.path.removeprefix(f"{owner.path}/base".lstrip("/"))).lstrip("/")
    return site.path


def mix_adapters(trees: Sequence[T], weights: Sequence[ArrayLike] | jax.Array) -> T:
    """Return one tree in which the change of each weight is exactly the weighted sum of its changes in `trees`.

    The factors are put side by side, so the rank is the sum of theirs. Ranks and alphas may differ, any of the trees
    may have DoRA, and a weight need not be adapted in all of them.

    Args:
        trees: trees that differ in nothing but their adapters, which have the same axes.
        weights: a number for each tree. They may be traced, and need not sum to one.

    Returns:
        A tree like the first, which shares the memory of its bases. Its factors are new, and none of them is held,
        so that a gradient reaches `weights` through adapters that are frozen.

    >>> base = {"w": jnp.ones((4, 3))}
    >>> trees = [hp.lora(base, "w", rank=rank, key=jax.random.key(0)) for rank in (1, 2)]
    >>> hp.mix_adapters(trees, [0.7, 0.3])["w"].parts["a"].shape
    (4, 3)
    """
    if not (isinstance(trees, list | tuple) and trees and jnp.shape(jnp.asarray(weights)) == (len(trees),)):
        raise ValueError("mix_adapters takes a list of trees and a number for each, as in ([first, second], [1, 0.5]).")
    all_sites = [Sites(tree) for tree in trees]
    adapted = [_adapted(sites) for sites in all_sites]
    if not all(adapted):
        raise ValueError(
            f"tree {adapted.index({})} has no adapter. Mix the trees before hp.merge, hp.unwrap or hp.specialize."
        )
    sites, reader, shares = all_sites[0], Reader(all_sites[0]), jnp.asarray(weights)
    first, *others = map(_base_by_path, all_sites)
    for number, other in enumerate(others, 1):
        for path in sorted(first.keys() | other.keys()):
            message = (
                f"trees 0 and {number} differ at {path!r}, which is no adapter, so its change is not known. "
                "Give all trees the same weights there."
            )
            shares = _if_equal(first.get(path), other.get(path), message, shares)

    moving = set().union(*map(_following_adapters, all_sites))

    def mixed(site: Site) -> Derived:
        terms = [(shares[i], each[site.path].leaf) for i, each in enumerate(adapted) if site.path in each]
        if site.path in moving and any("length" in term.parts for _, term in terms):
            raise ValueError(
                "this weight has DoRA and is tied to another adapted weight, so no one adapter has the sum of its "
                "changes. Mix the merged weights instead, with hp.map on hp.merge of each tree."
            )
        base = reader.part(site, "base") if site.path in adapted[0] else site
        formula, parts = _sum(terms, lambda: reader.value(base))
        return adapter(formula, base.leaf if isinstance(base.leaf, Derived) else base.param, parts)

    paths = set().union(*adapted)
    return frameworks.linked(sites.map(mixed, [x for x in (*sites.derived, *sites.parameters) if x.path in paths]))


def _following_adapters(sites: Sites[T]) -> set[str]:
    """The paths of the weights that a tie makes depend on another weight's adapter."""
    reader = Reader(sites)
    return {_bare_path(x) for x in sites.derived if x.is_tie and any(map(is_factor, reader.sources(x)))}


def _base_by_path(sites: Sites[T]) -> dict[str, object]:
    """The numbers, functions and ties of a tree, without those of its adapters."""
    found: dict[str, object] = {}
    for site in (*sites.parameters, *sites.derived):
        if site.is_tie:
            found[_bare_path(site)] = site.tied_to, site.leaf.fn.fn
        elif site.is_parameter and not is_factor(site):
            found[_bare_path(site)] = site.param.value
        elif not (site.is_parameter or isinstance(site.leaf.fn, Lora)):
            found[_bare_path(site)] = site.leaf.fn
    return found


def _if_equal(ours: object, theirs: object, message: str, result: jax.Array) -> jax.Array:
    """`result`, or an error. Arrays that are traced are compared when the program runs."""
    if ours is theirs:
        return result
    if isinstance(ours, jax.Array) and isinstance(theirs, jax.Array) and ours.dtype == theirs.dtype:
        return raise_if(~jnp.array_equal(ours, theirs, equal_nan=True), lambda: ValueError(message), (), result)
    if isinstance(ours, jax.Array) or isinstance(theirs, jax.Array) or ours != theirs:
        raise ValueError(message)
    return result


@jax.numpy_dtype_promotion("standard")
def _sum(terms: list[tuple[jax.Array, Derived]], base: Callable[[], jax.Array]) -> tuple[Lora, dict[str, jax.Array]]:
    """The function and the parts of one adapter whose change is the sum of `share` times the change of each term.

    DoRA scales each output, the base's weights included. The sum scales the base by `total`, so it is DoRA again, and
    each `b` makes up for the difference between that and its own gain.
    """
    first = terms[0][1]
    shape, axes = first.shape, axes_of(first)
    mask = {"mask": first.parts["mask"].value} if "mask" in first.parts else {}
    has_dora = any("length" in term.parts for _, term in terms)
    downs, ups, total = [], [], jnp.ones(())
    for share, term in terms:
        parts = {name: part.value for name, part in term.parts.items() if name != "base"}
        if (other := axes_of(term)) != axes:
            raise ValueError(f"one adapter has {axes}, and another has {other}. Make them with the same arguments.")
        share = _if_equal(mask.get("mask"), parts.get("mask"), "the adapters keep different zeros of the base.", share)
        fn = formula_of(term)
        scale = share * fn.alpha / fn.rank(shape, parts["a"].shape)
        if (length := parts.pop("length", None)) is not None:
            own = axes.as_rows(gain(length, _norm(fn, base(), parts)), shape)
            scale, total = scale * own, total + share * (own - 1)
        downs.append(axes.layers_first(parts["a"]))
        ups.append((scale * axes.layers_first(parts["b"])).astype(parts["b"].dtype))
    a, b = jnp.concatenate(downs, -1), jnp.concatenate(ups, -2)
    formula = dataclasses.replace(formula_of(first), alpha=float(a.shape[-1]))
    total = jnp.where(total == 0, 2.0**-30, total)  # `b` is divided by it, and this much of the base is below rounding
    parts = {"a": axes.layers_back(a), "b": axes.layers_back((b / total).astype(b.dtype))}
    if has_dora:
        norm = _norm(formula, base(), parts | mask)
        parts["length"] = (axes.as_length(total, shape) * norm).astype(norm.dtype)
    return formula, parts | mask


def _norm(formula: Lora, base: jax.Array, parts: dict[str, jax.Array]) -> jax.Array:
    """DoRA's own norm has no derivative. This one must have none either, or the two would not cancel."""
    return jax.lax.stop_gradient(formula.starting_length(base=base, **parts))
