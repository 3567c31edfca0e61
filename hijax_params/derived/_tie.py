"""Tying one parameter to another."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from .._jax.types import T
from .._param import Derived, Tie
from .._trees import frameworks
from .._trees import paths as _paths
from .._trees.reading import Reader
from .._trees.sites import Site, Sites


def tie(tree: T, path: str, *, to: str, fn: Callable[[jax.Array], jax.Array] | None = None) -> T:
    """Return `tree` with the parameter at `path` replaced by the one at `to`, through `fn`.

    The tie has no leaf, so it survives `jit`, and its gradient goes to its target. `unwrap`, `specialize`, `ravel` and
    the backends resolve it. A direct read raises.

    >>> params = hp.tie({"embed": jnp.ones((3, 2)), "head": jnp.zeros((2, 3))}, "head", to="embed", fn=jnp.transpose)
    >>> print(jax.grad(lambda params: hp.unwrap(params)["head"][0].sum())(params)["embed"][0])
    [1. 0.]
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"fn={fn!r} is not a function. Pass one from the target's value to this one's, or None.")
    sites = Sites(tree)
    source, target = _one(sites, path, "path"), _one(sites, to, "to")

    def tied(site: Site) -> Derived:
        old, given = (each.leaf if isinstance(each.leaf, Derived) else each.param for each in (site, target))
        new = jax.eval_shape(fn or (lambda x: x), jax.ShapeDtypeStruct(given.shape, given.dtype))
        if np.shape(new) != old.shape:
            hint = "fn=jnp.transpose" if np.shape(new) == old.shape[::-1] else "an fn that gives this shape"
            raise ValueError(f"it has shape {old.shape}, but {target.path!r} gives {np.shape(new)}. Pass {hint}.")
        return Derived(Tie(site.path, target.path, fn, new.shape, new.dtype.name))

    if source.identity == target.identity and source is not target:
        if source.owner or not source.is_parameter:
            raise ValueError(f"{path!r} and {to!r} are one Derived. Put a plain array at the first, and tie that.")
        result = _untangled(sites, source, tied(source))
    else:
        result = sites.map(tied, [source])
    new_sites = Sites(result)
    # This finds a cycle, and a tie whose target was a part of what has been replaced.
    jax.eval_shape(lambda: [np.ndim(Reader(new_sites).value(site)) for site in new_sites.derived if site.is_tie])
    return frameworks.linked(result)


def _one(sites: Sites[T], path: str, name: str) -> Site:
    everything = [*sites.parameters, *sites.derived]
    if not isinstance(path, str):
        raise TypeError(f"{name}={path!r}, but a tie joins two whole paths, such as 'embed/table'.")
    found = [site for site in everything if site.path == path]
    found = found or [site for site in everything if site.path.replace(".", "/") == path.replace(".", "/")]
    if len(found) != 1:
        state = "is the path of several parameters. Rename a key." if found else "is not the path of a parameter."
        raise ValueError(f"{name}={path!r} {state} {_paths.nearest(path, [site.path for site in everything])}")
    return found[0]


def _untangled(sites: Sites[T], source: Site, new: Derived) -> T:
    """One object stands at both ends of the tie, and only one of its places is to change."""
    copies = sites.treedef.flatten_up_to(sites.map(lambda site: site.leaf, ()))
    return sites.unflatten(
        source.close(new) if site is source else node for site, node in zip(sites.all, copies, strict=True)
    )
