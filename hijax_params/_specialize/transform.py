"""The transform itself: from a function's arguments to structures, and from a model's state back to its boxes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar, cast

import jax
import jax.numpy as jnp

from .._jax.types import T
from .._param import Derived, Param
from .._trees.frameworks import box_for
from .._trees.sites import Site, Sites
from . import report
from .interpreter import call, computed
from .weights import StructureReader

Result_co = TypeVar("Result_co", covariant=True)


class Specialized(Protocol[Result_co]):
    def __call__(self, *args: object, **kwargs: object) -> Result_co: ...

    def explain(self, *args: object, **kwargs: object) -> None:
        """Print, by path, what is made cheap for these arguments, and what is computed densely at which operation."""


def specialize(fn: Callable[..., T]) -> Specialized[T]:
    """Return `fn` on unwrapped arguments, rewritten so that its time and memory follow what trains.

    `fn` sees plain arrays, and is traced as under `jit`. Nothing dense is built or differentiated for an adapter, a
    quantized weight, a compact table or the held layers of a stack. Whatever has no rule is computed densely, and is
    still right. Differentiate the result, as in `jax.grad(hp.specialize(loss))`, and not the other way round.

    `.explain(*args)` prints what became of each weight. It computes nothing, so shapes will do for arrays.

    >>> params = hp.lora({"w": jnp.ones((4, 3))}, "w", rank=2, key=jax.random.key(0))
    >>> loss = hp.specialize(lambda params, x: jnp.sum(x @ params["w"]))
    >>> print(loss(params, jnp.ones(4)))
    12.0
    >>> loss.explain(params, jnp.ones(4))
    w  adapter; cheap in dot_general
    """
    if not callable(fn):
        raise TypeError(
            f"specialize takes a function, but got a {type(fn).__name__}. Write hp.specialize(loss)(params, batch)."
        )

    @functools.wraps(fn, updated=())
    def specialized(*args: object, **kwargs: object) -> T:
        result, changes = _run(fn, args, kwargs)
        for site, plain in changes.items():
            box_for(site.node).assign(site.node, plain)  # type: ignore[union-attr]
        return result

    def explain(*args: object, **kwargs: object) -> None:
        def rehearse() -> None:
            _run(fn, *jax.tree.map(_as_array, (args, kwargs)))

        with report.recording() as fates:
            jax.eval_shape(rehearse)
        print(report.text(fates))

    specialized.explain = explain  # type: ignore[attr-defined]
    return cast(Specialized[T], specialized)


def _as_array(leaf: object) -> object:
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _plain(site: Site) -> object | None:
    box = None if site.is_parameter else box_for(site.node)
    return box and box.plain(site.node)


def _is_same(box: object, other: object) -> bool:
    leaves, other_leaves = jax.tree.leaves(box), jax.tree.leaves(other)
    return len(leaves) == len(other_leaves) and all(map(operator.is_, leaves, other_leaves))


def _run(fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[T, dict[Site, object]]:
    """The result, and what has become of each box that `fn` has assigned to."""
    sites = Sites({str(i): arg for i, arg in enumerate(args)} | dict(kwargs))
    weights = sites.distinct(site for site in sites.weights if isinstance(site.leaf, Param | Derived))
    boxes = [(site, plain) for site in sites.distinct(sites.all) if (plain := _plain(site)) is not None]

    def on_arrays(*arrays: jax.Array) -> tuple[T, dict[int, object]]:
        tree = sites.map(dict(zip(weights, arrays, strict=True)).__getitem__, weights, as_view=True)
        # A box refuses an assignment from a trace that it was not made in, so `fn` gets new ones.
        new = {site.identity: jax.tree.map(lambda leaf: leaf, plain) for site, plain in boxes}
        if new:
            view = Sites(tree)
            tree = view.unflatten(new.get(site.identity, site.node) for site in view.all)
        result = fn(*(tree[str(i)] for i in range(len(args))), **{name: tree[name] for name in kwargs})
        after = ((new[site.identity], plain) for site, plain in boxes)
        return result, {i: box for i, (box, before) in enumerate(after) if not _is_same(box, before)}

    result, changes = call(on_arrays, list(map(StructureReader(sites).value, weights)), computed)
    return result, {boxes[i][0]: box for i, box in changes.items()}
