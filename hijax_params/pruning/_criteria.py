"""Criteria: each gives a score to every entry, and returns masks that drop the lowest."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.dtypes import at_least_32_bits
from .._jax.types import T
from .._trees.sites import Site, Where, by_path
from ._entries import array_for
from ._gradients import at_paths, of_values
from ._patterns import Pattern
from ._select import Masks, Selection, Sparsity


def magnitude(
    tree: T,
    sparsity: Sparsity = None,
    *,
    where: Where = None,
    scope: str = "layer",
    pattern: Pattern | None = None,
) -> Masks:
    """Masks that drop the entries nearest to zero. Nothing changes until `apply`.

    The count is `round(sparsity * size)` at any size, with the sparsity read to seven decimals. Pruned entries stay
    pruned and count towards it. An entry that is held at a nonzero value counts towards the size and is never dropped,
    so the result falls short if too few others are left. Equal scores go in tree order and then in row-major order, on
    any number of devices.

    Args:
        tree: the parameters. A Param in two places counts once.
        sparsity: the share of all entries to be pruned, from 0 to 1, or `{glob: share}`. It may be traced.
        where: which parameters to prune. The default is all of them, biases included, but not linen's `batch_stats`.
        scope: "layer" brings each parameter to `sparsity`, and "global" ranks them together. Ranking 2**31 entries or
            more together needs `jax_enable_x64`.
        pattern: `n_of_m(n, m)`, `rows()` or `channels()`. The default is unstructured.

    Returns:
        `{path: mask}`, with False at each entry to prune. Frozen parameters get no mask.

    >>> print(hp.pruning.magnitude({"w": jnp.array([3.0, -1.0, 2.0, -4.0])}, 0.5)["w"])
    [ True False False  True]
    """
    return Selection(tree, sparsity, where, scope, pattern).masks(lambda site, value: jnp.abs(value))


def random(
    tree: T,
    sparsity: Sparsity = None,
    *,
    key: jax.Array,
    where: Where = None,
    scope: str = "layer",
    pattern: Pattern | None = None,
) -> Masks:
    """Masks that drop entries at random.

    Args:
        tree: the parameters.
        sparsity: as in `magnitude`.
        key: a random key. The draw for a parameter depends on it and on the parameter's path.
        where: as in `magnitude`.
        scope: as in `magnitude`.
        pattern: as in `magnitude`.

    Returns:
        `{path: mask}`, with False at each entry to prune.

    >>> print(hp.pruning.random({"w": jnp.ones(10)}, 0.3, key=jax.random.key(0))["w"].sum())
    7
    """
    selection = Selection(tree, sparsity, where, scope, pattern)

    def score(site: Site, value: jax.Array) -> jax.Array:
        own_key = jax.random.fold_in(key, jnp.uint32(zlib.crc32(site.path.encode())))
        return jax.random.uniform(own_key, selection.pattern.unit_shape(value.shape), jnp.float32)

    return selection.masks(score)


def by_scores(
    tree: T,
    sparsity: Sparsity = None,
    *,
    scores: object,
    where: Where = None,
    scope: str = "layer",
    pattern: Pattern | None = None,
) -> Masks:
    """Masks that drop the entries with the lowest of your own scores, so negative ones go first.

    Args:
        tree: the parameters.
        sparsity: as in `magnitude`.
        scores: `{path: array}`, or nested like `tree`. Each selected parameter needs real numbers in its shape.
        where: as in `magnitude`.
        scope: as in `magnitude`.
        pattern: as in `magnitude`.

    Returns:
        `{path: mask}`, with False at each entry to prune.

    >>> print(hp.pruning.by_scores({"w": jnp.ones(3)}, 1 / 3, scores={"w": jnp.array([0, -5, 2])})["w"])
    [ True False  True]
    """
    selection = Selection(tree, sparsity, where, scope, pattern)
    given = by_path(scores, selection.sites, "scores")

    def score(site: Site, value: jax.Array) -> jax.Array:
        array = array_for(site, given, "scores")
        if jnp.iscomplexobj(array):
            raise TypeError("the scores are complex, which have no order. Pass their abs().")
        return array

    return selection.masks(score)


def snip(
    tree: T,
    sparsity: Sparsity = None,
    *,
    loss: Callable[[T], ArrayLike],
    where: Where = None,
    scope: str = "layer",
    pattern: Pattern | None = None,
) -> Masks:
    """Masks that drop by SNIP's score `|w * g|`, where `g` is the gradient with respect to `.value`.

    The paper uses `scope="global"`.

    Args:
        tree: the parameters.
        sparsity: as in `magnitude`.
        loss: a function of the tree, whose Params then have no hook and no constraint: `.raw` is the value.
        where: as in `magnitude`.
        scope: as in `magnitude`.
        pattern: as in `magnitude`.

    Returns:
        `{path: mask}`, with False at each entry to prune.

    >>> loss = lambda tree: tree["w"] @ jnp.array([5.0, 1.0])
    >>> print(hp.pruning.snip({"w": jnp.array([1.0, 2.0])}, 0.5, loss=loss)["w"])
    [ True False]
    """
    selection = Selection(tree, sparsity, where, scope, pattern)
    function, values = of_values(loss, selection.sites)
    slopes = at_paths(jax.grad(function)(values), selection.sites)
    return selection.masks(lambda site, value: jnp.abs(_along(value, slopes[site.path])))


def grasp(
    tree: T,
    sparsity: Sparsity = None,
    *,
    loss: Callable[[T], ArrayLike],
    where: Where = None,
    scope: str = "layer",
    pattern: Pattern | None = None,
) -> Masks:
    """Masks that drop by GraSP's score `w * Hg`: the entries whose removal costs the gradient's norm the least.

    The gradient `g` and the Hessian `H` are with respect to `.value`, and over all that trains, so held entries add
    nothing to them. The paper uses `scope="global"`.

    Args:
        tree: the parameters.
        sparsity: as in `magnitude`.
        loss: a function of the tree, whose Params then have no hook and no constraint: `.raw` is the value.
        where: as in `magnitude`.
        scope: as in `magnitude`.
        pattern: as in `magnitude`.

    Returns:
        `{path: mask}`, with False at each entry to prune.

    >>> loss = lambda tree: tree["w"] ** 2 @ jnp.array([3.0, 1.0])
    >>> print(hp.pruning.grasp({"w": jnp.array([1.0, 2.0])}, 0.5, loss=loss)["w"])
    [ True False]
    """
    selection = Selection(tree, sparsity, where, scope, pattern)
    function, values = of_values(loss, selection.sites)
    # Reverse over reverse, because a loss with a `custom_vjp` has no forward mode.
    gradient, backward = jax.vjp(jax.grad(function), values)
    slopes = at_paths(backward(jax.tree.map(jnp.conj, gradient))[0], selection.sites)
    return selection.masks(lambda site, value: _along(value, slopes[site.path]))


def _along(value: jax.Array, slope: jax.Array) -> jax.Array:
    """The derivative with respect to a real factor on each entry. A half-precision product could underflow."""
    return jnp.real(at_least_32_bits(value) * at_least_32_bits(slope))
