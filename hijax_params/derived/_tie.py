"""Tying one parameter to another."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import T
from .._param import Derived, Param, Tie, pattern_of
from .._trees import frameworks
from .._trees import paths as _paths
from .._trees.reading import Reader
from .._trees.sites import Site, Sites
from ._lora import is_factor
from ._sets import SETS


def tie(tree: T, path: str, *, to: str, fn: Callable[[jax.Array], jax.Array] | None = None) -> T:
    """Return `tree` with the parameter at `path` replaced by the one at `to`, through `fn`.

    The tie has no leaf, so it survives `jit`, and its gradient goes to its target. `unwrap`, `specialize`, `ravel` and
    the backends resolve it. A direct read raises.

    Args:
        tree: a tree that has both parameters.
        path: the parameter to replace. From now on it obeys the rules of its target.
        to: the path of the target.
        fn: from the target's value to this one's.

    Returns:
        A new tree.

    Raises:
        ValueError: if the parameter at `path` has a rule that the target would not keep for it.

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
        if lost := _lost_rules(Reader(sites), site, target, fn):
            raise ValueError(
                f"a tie obeys only the rules of its target, so tying it to {target.path!r} would drop its "
                f"{' and '.join(lost)}. Give the target a rule that covers both, and remove this one with hp.wrap or "
                "hp.unfreeze. To freeze or adapt a model, tie first."
            )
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


def _lost_rules(reader: Reader, source: Site, target: Site, fn: object) -> list[str]:
    """The rules of `source` that its value could break once it is `fn` of the value of `target`."""
    if source.is_tie or source.identity == target.identity:
        return []
    target_params = [site.param for site in reader.sources(target)]
    # Training an adapter does not break the frozen flag of its base, at either end of the tie.
    bases = [site for site in reader.sources(target) if not is_factor(site)]
    is_still = all(site.param.frozen is True for site in bases)
    if isinstance(source.leaf, Derived):
        if fn is None and jax.tree.structure(source.leaf) == jax.tree.structure(target.leaf):
            return []
        parts = [site.param for site in reader.sources(source)]
        lost = {
            "frozen flag": all(part.frozen is True for part in parts) and not is_still,
            "constraint": isinstance(source.leaf.fn, SETS) or any(part.constraint for part in parts),
            "bounds": any(part.bounds for part in parts),
            "hook": any(part.hook for part in parts),
            "mask": any(part.mask is not None for part in parts) and not is_still,
        }
    else:
        # Of any other function, it is not known what it does to an entry or to an interval.
        is_move = target.is_parameter and (fn is None or fn is jnp.transpose)
        ours, theirs = source.param, target.param if is_move else None

        def move(x: np.ndarray) -> np.ndarray:
            return np.asarray(x) if fn is None else np.transpose(x)

        holds_as_much = is_still or _holds_as_much(theirs, ours, move)
        lost = {
            "frozen flag" if ours.frozen is True else "mask": not holds_as_much,
            "constraint": ours.constraint is not None and (theirs is None or theirs.constraint != ours.constraint),
            "bounds": not _bounds_as_tightly(theirs, ours, move),
            "hook": ours.hook is not None and any(param.hook != ours.hook for param in target_params),
        }
    return [name for name, is_lost in lost.items() if is_lost]


def _holds_as_much(theirs: Param | None, ours: Param, move: Callable[[np.ndarray], np.ndarray]) -> bool:
    if pattern_of(ours) is None:
        return True
    if isinstance(ours.trainable, Tracer) or (theirs is not None and isinstance(theirs.trainable, Tracer)):
        return False
    moving = True if theirs is None else move(np.asarray(theirs.trainable))
    return not np.any(moving & ~np.asarray(ours.trainable))


def _bounds_as_tightly(theirs: Param | None, ours: Param, move: Callable[[np.ndarray], np.ndarray]) -> bool:
    if ours.bounds is None:
        return True
    if theirs is None or theirs.bounds is None:
        return False
    lo, hi = (move(np.broadcast_to(end, theirs.shape)) for end in theirs.bounds)
    return bool(np.all((lo >= ours.bounds[0]) & (hi <= ours.bounds[1])))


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
