"""`labels`: optax's labels and masks, chosen by `where`.

optax calls them on what the transformation sees, which has nothing of a frozen leaf and only a part of a compact one.
So `hp.optimizer` keeps the real tree in a context variable while it calls optax.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import optax

from .._trees.sites import Sites
from .view import is_absent

_TREES = contextvars.ContextVar[tuple[Sites[Any], ...]]("trees", default=())


class LabelError(ValueError):
    """A `where` of `labels` that selects nothing."""


@contextlib.contextmanager
def selecting_in(sites: Sites[Any]) -> Iterator[None]:
    """Inside this, `labels` selects among `sites` for any tree of their structure. The outermost that fits counts."""
    token = _TREES.set((*_TREES.get(), sites))
    try:
        yield
    finally:
        _TREES.reset(token)


def labels(groups: Mapping[Any, Hashable], *, default: Hashable) -> Callable[[optax.Params], optax.Params]:
    """Label each parameter, for `optax.multi_transform`, or for `mask=` if the labels are booleans.

    optax's own mask functions get what the transformation sees: plain arrays, `()` for a frozen leaf, and the trainable
    entries of a compact Param. A ready-made tree of labels needs one label in the place of each Param or framework
    variable. This function needs no such care, and under our optimizers its `f(path, leaf)` gets the whole parameter.

    Args:
        groups: `{where: label}`. The first `where` that selects a parameter gives its label. Write several globs as a
            tuple. A `where` that selects nothing raises at `tx.init`, but one that selects only frozen leaves does not.
        default: the label of all other parameters.

    Returns:
        A function from the params to their labels, which optax calls.

    >>> params = hp.freeze({"stem": 1.0, "body": 1.0, "head": 1.0}, "stem")
    >>> groups = hp.labels({"head": "fast"}, default="slow")
    >>> tx = hp.optimizer(optax.multi_transform({"fast": optax.sgd(0.5), "slow": optax.sgd(0.25)}, groups))
    >>> updates, _ = tx.update(params, tx.init(params), params)
    >>> print(updates["body"], updates["head"])
    -0.25 -0.5
    """
    if not isinstance(groups, Mapping):
        raise TypeError(f'`groups` must be {{where: label}}, as in {{"*/bias": False}}, but it is {groups!r}.')
    groups = dict(groups)
    for label in (*groups.values(), default):
        if not (isinstance(label, Hashable) and jax.tree_util.all_leaves([label])):
            raise TypeError(
                f"the label {label!r} is not a string, a number or a boolean. `groups` is {{where: label}}."
            )

    def label_each(tree: optax.Params) -> optax.Params:
        sites, nodes, is_whole = _sites_of(tree)
        chosen: dict[int, Hashable] = {}
        for where, label in groups.items():
            try:
                chosen = {site.identity: label for site in sites.select(where)} | chosen
            except ValueError as error:
                if is_whole:
                    raise LabelError(f"in hp.labels, for the label {label!r}: {error}") from error
        pairs = zip(sites.all, nodes, strict=True)
        return sites.treedef.unflatten(x if is_absent(x) else chosen.get(site.identity, default) for site, x in pairs)

    return label_each


def _sites_of(tree: optax.Params) -> tuple[Sites[Any], list[object], bool]:
    """The sites to select among, what `tree` has at each, and whether they are all that the user's tree has."""
    for sites in _TREES.get():
        with contextlib.suppress(ValueError):
            nodes = sites.treedef.flatten_up_to(tree)
            if all(is_absent(node) or hasattr(node, "shape") for node in nodes):
                return sites, nodes, True
    # With stock optax, an outer mask may have taken away all that a selector matches.
    is_cut = any(isinstance(node, optax.MaskedNode) for node in jax.tree.leaves(tree, is_leaf=is_absent))
    sites = Sites(tree)
    return sites, [site.node for site in sites.all], not is_cut
