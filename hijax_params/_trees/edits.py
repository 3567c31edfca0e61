"""The tree functions that set rules, and that take a tree apart by them.

Each returns a new tree, leaves integers, keys and non-arrays alone, and accepts a single Param as a tree.
"""

from __future__ import annotations

from typing import Unpack

from .._jax.types import T
from .._param import Param
from .._param.options import Options, check_option_names
from .._rules.rules import as_flag
from . import paths as _paths
from .sites import Site, Sites, Where


def wrap(tree: T, where: Where = None, **options: Unpack[Options]) -> T:
    """Return `tree` with the selected leaves as Params that have these options, and their other options as before.

    `where` is None (all), a glob in which `*` crosses `/`, a list of globs, or `f(path, leaf) -> bool`. One that
    matches nothing raises. A constraint takes the leaf as the constrained value.

    >>> hp.wrap({"w": jnp.ones(2), "step": 3}, mask=[True, False])
    {'step': 3, 'w': Param([1., 1.], dtype=float32, mask=1/2)}
    """
    check_option_names(options)

    def wrapped(site: Site) -> Param:
        return site.leaf.replace(**options) if isinstance(site.leaf, Param) else Param(site.leaf, **options)

    sites = Sites(tree)
    return sites.map(wrapped, sites.select(where))


def freeze(tree: T, where: Where = None) -> T:
    """Return `tree` with the selected parameters frozen.

    A mask is kept, and applies again after `unfreeze`.

    >>> hp.freeze({"w": jnp.ones(2), "b": jnp.ones(2)}, "w")["w"].frozen
    True
    """
    return wrap(tree, where, frozen=True)


def unfreeze(tree: T, where: Where = None) -> T:
    """Return `tree` with the selected parameters released. Their masks still hold.

    >>> hp.unfreeze(hp.Param(1.0, frozen=True)).frozen
    False
    """
    return wrap(tree, where, frozen=False)


def unwrap(tree: T, *, raw: bool = False) -> T:
    """Return `tree` with each Param's `.value` in its place: plain arrays.

    Inside a differentiated function the rules still hold. Outside one the result is plain arrays, which have no
    rules. It is one read, so a hook sees the sum over all uses. `raw=True` gives each `.raw`, which
    is how a tree of gradients is read.

    >>> w = hp.Param(jnp.array([1.0, 2.0]), mask=[False, True])
    >>> print(jax.grad(lambda w: jax.nn.relu(hp.unwrap(w)).sum())(w).raw)
    [0. 1.]
    """
    sites = Sites(tree)
    params = [site for site in sites.all if isinstance(site.leaf, Param)]
    return sites.map(lambda site: site.leaf.raw if raw else site.leaf.value, params, as_view=True)


def partition(tree: T) -> tuple[T, T]:
    """Split `tree` into `(trainable, frozen)`, each with None in the other's places.

    Masked Params are in the first part. Integers and other non-parameters are in the second, so that the first can
    be given to `jax.grad`.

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
