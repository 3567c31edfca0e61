"""The tree functions that set rules, and that take a tree apart by them.

Each returns a new tree, leaves integers, keys and non-arrays alone, and accepts a single Param as a tree.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.types import Booleans, Shape, T
from .._param import Derived, Options, Param, check_option_names, checked, edited, in_dtype, rules_of, with_parts
from .._rules.formula import Formula
from .._rules.masks import StaticMask, as_booleans
from .._rules.rules import as_flag
from . import paths as _paths
from . import selection
from .mapping import unwrapped_raw
from .reading import Reader, with_tie_types
from .sites import Site, Sites, Where


def wrap(tree: T, where: Where = None, **options: Unpack[Options]) -> T:
    """Return `tree` with the selected leaves as Params that have these options.

    Args:
        tree: any pytree, or a single Param or array.
        where: None (all), a path or a glob, a regular expression, an NNX filter, `f(path, leaf) -> bool`, or a list of
            those. A selector that matches nothing raises.
        **options: the keywords of `Param`. A new constraint takes the leaf as the constrained value.

    Returns:
        A new tree. A leaf that is a Param already keeps its other options.

    >>> hp.wrap({"w": jnp.ones(2), "step": 3}, mask=[True, False])
    {'step': 3, 'w': Param([1., 1.], dtype=float32, mask=1/2)}
    """
    check_option_names(options)

    def wrapped(site: Site) -> Param:
        own = options | {"mask": masks[site]} if site in masks else options
        return site.leaf.replace(**own) if isinstance(site.leaf, Param) else Param(site.leaf, **own)  # type: ignore[arg-type]

    sites = Sites(tree)
    chosen = sites.select(where)
    if options.get("bounds") is not None or options.get("constraint") is not None:
        selection.refuse_whole(selection.whole_derived(sites, where, chosen), "a constraint or bounds")
    mask = options.get("mask")
    masks = {} if mask is None else _by_layer(sites, where, chosen, lambda shape: as_booleans(mask, shape), "a mask")
    return sites.map(wrapped, chosen)


def freeze(tree: T, where: Where = None, *, index: object = None, dtype: DTypeLike | None = None) -> T:
    """Return `tree` with the selected parameters frozen.

    Args:
        tree: any pytree, or a single Param or array.
        where: which parameters, as in `wrap`. The default is all.
        index: hold only these entries of each, by a mask, as in `np.s_[:10]`.
        dtype: cast the selected parameters to it.

    Returns:
        A new tree. A mask is kept, and applies again after `unfreeze`.

    >>> hp.freeze({"w": jnp.ones(2), "b": jnp.ones(2)}, "w")["w"].frozen
    True
    >>> print(hp.freeze(jnp.ones(3), index=np.s_[:2]).mask)
    [False False  True]
    """
    return _set_held(tree, where, True, index, dtype)


def unfreeze(tree: T, where: Where = None, *, index: object = None, dtype: DTypeLike | None = None) -> T:
    """Return `tree` with the selected parameters released.

    Args:
        tree: any pytree, or a single Param or array.
        where: which parameters, as in `wrap`. The default is all.
        index: release only these entries of each, pruned ones included. The others stay as they were.
        dtype: cast the selected parameters to it. A bfloat16 weight barely moves at a small rate, so release it into
            float32.

    Returns:
        A new tree. Without `index`, its masks still hold.

    >>> hp.unfreeze(hp.Param(jnp.ones(3, jnp.bfloat16), frozen=True), index=-1, dtype=jnp.float32)
    Param([1., 1., 1.], dtype=float32, mask=1/3)
    """
    return _set_held(tree, where, False, index, dtype)


def _set_held(tree: T, where: Where, held: bool, index: object, dtype: DTypeLike | None) -> T:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype={jnp.dtype(dtype)} has no gradient. Pass a floating-point dtype, or use hp.quantize.")

    def changed(site: Site) -> Param:
        param = site.param
        if index is None or site.must_stay_frozen:
            param = param.replace(frozen=held)
        else:
            param = _with_entries(checked(param), picked[site] if site in picked else _picked(index, param.shape), held)
        return param if dtype is None or _casts_itself(site.owner) else _cast(param, dtype)

    sites = Sites(tree)
    chosen = sites.select(where)
    picked = {} if index is None else _by_layer(sites, where, chosen, functools.partial(_picked, index), "index=")
    result = sites.map(changed, chosen)
    if dtype is None:
        return result
    if owners := {site.owner for site in chosen if _casts_itself(site.owner)}:
        after = Sites(result)
        result = after.map(
            lambda site: with_parts(site.leaf.fn.astype(dtype), site.leaf.parts),
            [new for new, old in zip(after.derived, sites.derived, strict=True) if old in owners],
        )
    return with_tie_types(result)


def _casts_itself(derived: Site | None) -> bool:
    return derived is not None and hasattr(derived.leaf.fn, "astype")


def _by_layer(
    sites: Sites[T], where: Where, chosen: list[Site], pattern_for: Callable[[Shape], Booleans], what: str
) -> dict[Site, Booleans]:
    """A pattern for each part of the derived weights that `where` means as wholes, from that for the weight.

    An entry of a part is no entry of the value. Only along the axes of layers do the two agree.
    """
    found: dict[Site, Booleans] = {}
    for whole in selection.whole_derived(sites, where, chosen):
        if hasattr(whole.leaf.fn, "frozen_because"):
            continue
        parts = [site for site in chosen if whole in site.owners and not site.must_stay_frozen]
        with _paths.at(whole.path):
            pattern, shape, layers = pattern_for(whole.leaf.shape), whole.leaf.shape, _layer_axes(whole.leaf, parts)
            if isinstance(pattern, np.ndarray):
                pattern = StaticMask.of(pattern, shape).pattern  # with size 1 where it does not vary
            sizes = (1,) * (len(shape) - pattern.ndim) + pattern.shape
            selection.refuse_whole([whole] * any(sizes[i] > 1 for i in range(len(shape)) if i not in layers), what)
        for site in parts:
            # A part has its layers where the weight has them, or at its end if it has too few axes for that.
            ndim = site.param.ndim
            places = {min(axis, ndim - len(layers) + i): sizes[axis] for i, axis in enumerate(layers)}
            found[site] = (
                np.zeros((), bool) if site.is_fixed_part else pattern.reshape([places.get(i, 1) for i in range(ndim)])
            )
    return found


def _layer_axes(weight: Derived, parts: list[Site]) -> tuple[int, ...]:
    if hasattr(weight.fn, "layers_of"):
        return weight.fn.layers_of(**weight.parts)
    # A built-in function works on the last two axes of its parts. Of any other, the sizes are all that is known.
    shapes, own = [site.param.shape for site in parts], 2 if isinstance(weight.fn, Formula) else 1
    leading = range(min(getattr(weight.fn, "stacked", min(map(len, shapes), default=0) - own), weight.ndim))
    return tuple(itertools.takewhile(lambda axis: all(x[axis] == weight.shape[axis] for x in shapes), leading))


def _picked(index: object, shape: Shape) -> np.ndarray:
    """True at `index`, with size 1 along the last axes that it leaves whole, so a mask of layers stays small."""
    parts = index if isinstance(index, tuple) else (index,)
    is_leading = all(
        isinstance(part, slice) or (part is not ... and part is not None and np.ndim(part) < 2) for part in parts
    )
    picked = np.zeros([size if axis < len(parts) or not is_leading else 1 for axis, size in enumerate(shape)], bool)
    try:
        picked[parts] = True
    except IndexError as error:
        raise ValueError(f"index={index!r} does not fit the shape {shape}: {error}. Narrow `where`.") from error
    return picked


def _with_entries(param: Param, picked: Booleans, held: bool) -> Param:
    mask = np.True_ if param.mask is None else param.mask
    with jax.numpy_rank_promotion("allow"):
        if held:
            return param.replace(mask=mask & ~picked)
        if as_flag(param.frozen, "frozen"):
            return param.replace(frozen=False, mask=picked)
        return param.replace(mask=None if param.mask is None else mask | picked)


def _cast(param: Param, dtype: DTypeLike) -> Param:
    def cast(raw: jax.Array) -> jax.Array:
        if isinstance(raw, jax.ShapeDtypeStruct):
            return raw.update(dtype=dtype)
        new, bounds = in_dtype(raw, dtype), rules_of(param).bounds
        return new if bounds is None else jnp.where(bounds.outside(raw), new, bounds.clipped(new))

    return edited(param, cast)


def unwrap(tree: T, *, raw: bool = False) -> T:
    """Return `tree` with plain arrays: the `.value` of each Param, derived parameter and tie.

    It reads each parameter once, so a hook sees the sum over all uses.

    Args:
        tree: any pytree, or a single Param or array.
        raw: give each `.raw`, which is how a tree of gradients is read. A derived parameter is then a dict of its
            parts.

    Returns:
        A tree of arrays. Inside a differentiated function they obey the rules. Outside one they have none.

    >>> w = hp.Param(jnp.array([1.0, 2.0]), mask=[False, True])
    >>> print(hp.unwrap(jax.grad(lambda w: jax.nn.relu(hp.unwrap(w)).sum())(w), raw=True))
    [0. 1.]
    """
    sites = Sites(tree)
    ruled = [site for site in sites.weights if isinstance(site.leaf, Param | Derived)]
    return sites.map((lambda site: _raw(site.leaf)) if raw else Reader(sites).value, ruled, as_view=True)


def _raw(leaf: object) -> object:
    if isinstance(leaf, Derived):
        return {name: _raw(part) for name, part in leaf.parts.items()}
    return unwrapped_raw(leaf) if isinstance(leaf, Param) else leaf


def partition(tree: T) -> tuple[T, T]:
    """Split `tree` into what trains and what does not.

    Args:
        tree: any pytree, or a single Param or array.

    Returns:
        `(trainable, frozen)`, each with None in the other's places. Masked Params are in the first part. Integers and
        other non-parameters are in the second, so that the first can be given to `jax.grad`.

    >>> hp.partition({"w": hp.Param(1.0, frozen=True), "b": 2.0})[0]
    {'b': 2.0, 'w': None}
    """
    sites = Sites(tree)
    trains = []
    for site in sites.all:
        with _paths.at(site.path):
            is_frozen = isinstance(site.leaf, Param) and as_flag(site.leaf.frozen, "frozen")
        trains.append(site.is_parameter and not is_frozen)
    nodes = list(zip(sites.treedef.flatten_up_to(sites.map(lambda site: site.leaf, ())), trains, strict=True))
    return (
        sites.unflatten([node if trainable else None for node, trainable in nodes]),
        sites.unflatten([None if trainable else node for node, trainable in nodes]),
    )


def combine(a: T, b: T) -> T:
    """Rejoin the two parts of `partition`.

    Args:
        a: one part.
        b: the other, which has None wherever `a` has a value.

    Returns:
        The whole tree.

    >>> hp.combine({"w": None, "b": 2.0}, {"w": 1.0, "b": None})
    {'b': 2.0, 'w': 1.0}
    """
    sites = Sites(a, with_none=True)
    nodes = []
    for site, other in zip(sites.all, sites.treedef.flatten_up_to(b), strict=True):
        if site.node is not None and other is not None:
            raise ValueError(
                f"both trees have a value at {site.path!r}. One of them must have None there, "
                "as the two results of hp.partition do."
            )
        nodes.append(other if site.node is None else site.node)
    return Sites(sites.unflatten(nodes)).map(lambda site: site.leaf, ())
