"""The `load_weights` of the NNX, linen and Haiku backends."""

from __future__ import annotations

from ..._jax.types import T
from ..._trees.paths import nearest
from .matching import Matcher
from .model import Model
from .source import added


def load_weights(tree: T, weights: object) -> T:
    """Return `tree` with the values of `weights`, and with its own rules, dtypes and shardings.

    This is `hp.load_weights` with `cast=True`, for weights that may cover a part of `tree`, nested or as
    `{path: array}`. Held entries are loaded too, so a pruned entry is then held at its new value. A ref Param is
    filled in place.

    Args:
        tree: what to load into.
        weights: a tree of arrays, or the path of a checkpoint.

    Returns:
        A new tree.

    >>> load_weights({"w": hp.Param(0.0, frozen=True), "b": 0.0}, {"w": 2.0})
    {'b': 0.0, 'w': Param(2., dtype=float32, frozen=True)}
    """
    matcher = Matcher(Model(tree), cast=True, keep_numbers=False)
    with added(matcher, weights):
        for name in matcher.extra:
            near = nearest(name, [site.path for site in matcher.model.weights])
            raise ValueError(f"the weights have the path {name!r}, which is not in the tree. {near}")
        matcher.check([], [])
        return matcher.load()
