"""Changing a tree: pruning it, and rewinding it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Booleans, T
from .._param import Edits, Param, checked, note_pruned, raw_for, refs_of, rules_of
from .._rules.masks import as_booleans
from .._storage import takes_dynamic_masks
from .._trees import paths as _paths
from .._trees.sites import Site, Sites, by_path
from ._entries import Entries, array_for, raw_zero
from ._select import Masks


def changed(sites: Sites[T], chosen: Iterable[Site], change: Callable[[Site], tuple[Any, Any]]) -> T:
    """The tree with `raw, mask = change(site)` at the chosen sites. A mask of None leaves it as it is.

    Ref Params change in place, and only once every change is known to be valid.
    """

    def new(site: Site) -> object:
        param, (raw, mask) = site.param, change(site)
        if mask is None:
            return edits.put(site.leaf, raw)
        if isinstance(mask, Tracer) and not takes_dynamic_masks(param.storage):
            raise TypeError(
                f"storage={param.storage!r} has a static mask, but the new mask is traced. Prune outside jit, "
                'or use hp.wrap(tree, storage="array") while the masks change.'
            )
        dynamic = takes_dynamic_masks(param.storage) and (param.dynamic_mask or _is_data(mask))
        result = edits.put(param, raw, mask=mask, dynamic_mask=dynamic)
        note_pruned(result)
        return result

    with Edits() as edits:
        return sites.map(new, sites.unambiguous(chosen))


def _is_data(mask: Booleans) -> bool:
    """Whether `mask` is traced, or spread over devices, from which a static mask would have to be gathered."""
    return isinstance(mask, Tracer) or (isinstance(mask, jax.Array) and not mask.is_fully_replicated)


def _both(first: Booleans, second: Booleans) -> Booleans:
    """Known masks stay known inside jit."""
    with jax.numpy_rank_promotion("allow"):
        return first & second if _is_data(first) or _is_data(second) else np.asarray(first) & np.asarray(second)


def apply(tree: T, masks: object) -> T:
    """Return `tree` with every entry that is False in `masks` set to zero and held. Nothing is released.

    Args:
        tree: the parameters. A ref Param is changed in place.
        masks: `{path: mask}`, or masks that are nested like `tree`. A False prunes a frozen or held entry too.

    Returns:
        The tree with static masks. A mask is dynamic if the Param's already is, or if the new one is traced or spread
        over devices.

    >>> hp.pruning.apply({"w": jnp.array([1.0, 2.0])}, {"w": [False, True]})
    {'w': Param([0., 2.], dtype=float32, mask=1/2)}
    """
    sites = Sites(tree)
    given = by_path(masks, sites, "masks")
    chosen = [site for site in sites.parameters if site.path in given]
    kept: dict[int, Any] = {}
    for site in chosen:
        with _paths.at(site.path):
            mask = as_booleans(given[site.path], site.param.shape)
        kept[site.identity] = _both(kept[site.identity], mask) if site.identity in kept else mask

    def pruned(site: Site) -> tuple[Any, Any]:
        param, mask = site.param, kept[site.identity]
        old = param.mask
        return jnp.where(mask, checked(param).raw, raw_zero(param)), mask if old is None else _both(old, mask)

    return changed(sites, chosen, pruned)


def masks_of(tree: T) -> Masks:
    """The pruning that `tree` has, to `apply` to another tree.

    Args:
        tree: the parameters.

    Returns:
        `{path: mask}` for each masked Param. Unlike `.mask`, it is True at an entry that is held at a nonzero value,
        which `apply` must not zero.

    >>> print(hp.pruning.masks_of({"w": hp.Param(jnp.array([0.0, 5.0, 0.0]), mask=[0, 0, 1])})["w"])
    [False  True  True]
    """
    masks = {}
    for site in Sites(tree).parameters:
        with _paths.at(site.path):
            if isinstance(site.leaf, Param) and site.leaf.mask is not None:
                masks[site.path] = ~Entries.of(site.leaf).pruned
    return masks


def rewind(tree: T, initial: object) -> T:
    """Return `tree` with the values of `initial`, except that its pruned entries stay zero.

    Args:
        tree: the pruned parameters. A ref Param is changed in place.
        initial: the values to go back to, by path or nested like `tree`. For ref Params it must be a copy, such as
            `hp.unwrap(tree)` from before training.

    Returns:
        A tree with all the rules of `tree`. Start the optimizer afresh for it.

    >>> trained = hp.pruning.apply({"w": jnp.array([5.0, 6.0])}, {"w": [False, True]})
    >>> print(hp.pruning.rewind(trained, {"w": jnp.array([1.0, 2.0])})["w"].value)
    [0. 2.]
    """
    sites = Sites(tree)
    starts = by_path(initial, sites, "initial values")

    def rewound(site: Site) -> tuple[Any, None]:
        param, start = site.param, starts.get(site.path)
        if any(ours is theirs for ours in refs_of(param)[:1] for theirs in refs_of(start)):
            raise ValueError("the initial tree shares its Ref with this one. Keep hp.unwrap(tree) before training.")
        is_raw = isinstance(start, Param) and param.constraint is not None and start.constraint == param.constraint
        given = {site.path: start.value} if isinstance(start, Param) and not is_raw else starts
        array = jax.lax.convert_element_type(array_for(site, given, "initial values"), param.dtype)
        return jnp.where(
            Entries.of(param).pruned, param.raw, array if is_raw else raw_for(array, rules_of(param), is_saved=True)
        ), None

    return changed(sites, sites.parameters, rewound)
