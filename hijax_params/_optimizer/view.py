"""The view: what the inner transformation sees of a tree, and the way back.

It has the user's own structure, with plain arrays for parameters, zeros at held entries, and an empty node for frozen
leaves and for all that is not a parameter.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._jax.types import Booleans
from .._param import (
    Param,
    checked,
    ends_of,
    like,
    pattern_of,
    projected,
    refs_of,
    rules_of,
    trained,
    with_trained,
)
from .._rules.hold import select
from .._rules.masks import broadcasts
from .._rules.rules import Rules
from .._storage import storage_for
from .._trees import paths as _paths
from .._trees.frameworks import is_site
from .._trees.sites import Site, Sites, is_param, open_node

# Not None, which some of optax takes for a leaf. Not `optax.MaskedNode`, which costs each jitted step a Python call.
ABSENT = ()


def is_absent(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode) or (type(node) is tuple and not node)


def one_copy(params: optax.Params) -> optax.Params:
    """Lookahead keeps two copies of the parameters. Its gradients and its moments have the structure of one."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


class View:
    """The view of one tree of params. Each list has an item for each site, which is None if the site does not train.

    Attributes:
        names: the paths, made unique.
        arrays: what the transformation sees, before held entries are zeroed.
        trainable: the mask of each array, or None if it has no held entry.
    """

    def __init__(self, params: optax.Params, as_stored: Collection[int] = ()) -> None:
        """Compact Params are seen with the rank of their value, except those at the positions `as_stored`."""
        self._slow = View(params.slow, as_stored) if isinstance(params, optax.LookaheadParams) else None
        self._as_stored = as_stored
        self.sites = Sites(one_copy(params))
        self.treedef = self.sites.treedef
        _refuse_stock_variables(self.sites)
        _refuse_shared(self.sites)
        self.names = _names([site.path for site in self.sites.all])
        self.arrays: list[Any] = [None] * len(self.sites.all)
        self.trainable: list[Any] = [None] * len(self.sites.all)
        for i, site in enumerate(self.sites.all):
            if isinstance(site.leaf, Param):
                with _paths.at(site.path):
                    array, self.trainable[i] = _trained(site.leaf)
                self.arrays[i] = None if array is None else self._seen(i, array)
            elif site.is_parameter:
                self.arrays[i] = self._seen(i, site.leaf if isinstance(site.leaf, jax.Array) else Param(site.leaf).raw)
        self._moving = [self._without_fixed(i) for i in range(len(self.arrays))]  # what this step may move

    def rules(self, i: int) -> Rules:
        return rules_of(self.sites.all[i].leaf)

    def _without_fixed(self, i: int) -> Booleans | None:
        """The trainable entries, less those that equal bounds fix. Their gradient must not reach a norm either."""
        leaf, bounds = self.sites.all[i].leaf, self.rules(i).bounds
        if self.arrays[i] is None or not (bounds and bounds.fixes_entries and (ends := ends_of(leaf))):
            return self.trainable[i]
        has_room = jnp.broadcast_to(ends[0] < ends[1], trained(leaf).shape)
        return select(self.trainable[i], self._seen(i, has_room), False)

    def _seen(self, i: int, stored: jax.Array) -> jax.Array:
        """From the shape and dtype of a Param's leaf to those of the view. `_stored` is the inverse."""
        stored = stored.astype(jnp.float32) if _is_small_float(stored) else stored
        return stored if i in self._as_stored else storage_for(self.rules(i)).unfolded(stored, self.rules(i))

    def _stored(self, i: int, seen: jax.Array) -> jax.Array:
        leaf = self.sites.all[i].leaf
        seen = seen.astype(leaf.dtype) if _is_small_float(leaf) else seen
        return seen if i in self._as_stored else storage_for(self.rules(i)).folded(seen, self.rules(i))

    def _tree(self, arrays: Sequence[jax.Array | None], masks: Sequence[Booleans | None]) -> optax.Params:
        pairs = zip(arrays, masks, strict=True)
        return self.treedef.unflatten([ABSENT if x is None else select(mask, x) for x, mask in pairs])

    def params(self) -> optax.Params:
        fast = self._tree(self.arrays, self.trainable)
        return fast if self._slow is None else optax.LookaheadParams(fast, self._slow.params())

    def hold_blocked(self, grads: optax.Updates) -> None:
        """Hold, for this step, each entry that is on a bound and whose gradient pushes it outwards.

        A line search expects the slope that the gradient promises, and such an entry would not deliver its part.
        """
        moving = list(self._moving)
        for i, grad in enumerate(self.treedef.flatten_up_to(self.grads(grads))):
            leaf = self.sites.all[i].leaf
            if self.arrays[i] is not None and (ends := ends_of(leaf)) is not None:
                on_lo, on_hi = self._seen(i, trained(leaf) <= ends[0]), self._seen(i, trained(leaf) >= ends[1])
                moving[i] = select(moving[i], ~(on_lo & (grad > 0) | on_hi & (grad < 0)), False)
        self._moving = moving

    def nodes_of(self, grads: optax.Updates) -> list[Any]:
        try:
            return self.treedef.flatten_up_to(grads)
        except ValueError as error:
            theirs, ours = ({site.path for site in sites.all} for sites in (Sites(grads), self.sites))
            raise ValueError(
                "the gradients do not have the structure of the params"
                + (f": only one of them has {sorted(ours ^ theirs)[:5]}" if ours != theirs else "")
                + ". Differentiate with respect to the tree that you pass to update."
            ) from error

    def grads(self, grads: optax.Updates) -> optax.Params:
        """The view of a gradient. Its own rules may be older than those of the params, which decide."""
        arrays = []
        for i, (node, array) in enumerate(zip(self.nodes_of(grads), self.arrays, strict=True)):
            grad = open_node(node)
            if array is None or grad is None:
                arrays.append(None if array is None else jnp.zeros_like(array))
            elif isinstance(grad, Param) and like(grad) is None:
                raise ValueError(
                    f"the gradient of the trainable Param at {self.sites.all[i].path!r} is None, as a filter "
                    "leaves it. Differentiate with respect to it, or freeze it if it is not to train."
                )
            elif isinstance(grad, Param) and _same_layout(rules_of(grad), self.rules(i)):
                arrays.append(self._seen(i, trained(grad)))
            else:
                dense = grad.raw if isinstance(grad, Param) else jnp.asarray(grad)
                arrays.append(self._seen(i, storage_for(self.rules(i)).to_trained(dense, self.rules(i))))
        return self._tree(arrays, self._moving)

    def is_like_params(self, tree: object) -> bool:
        return jax.tree.structure(tree, is_leaf=is_site) == self.treedef

    def updates(self, inner: optax.Params, grads: optax.Updates) -> optax.Params:
        """Updates with the structure and the rules of the params, which add nothing to a held entry."""
        if self._slow is not None and isinstance(inner, optax.LookaheadParams):
            return optax.LookaheadParams(self.updates(inner.fast, grads), self._slow.updates(inner.slow, grads))
        nodes: list[object] = []
        parts = zip(self.sites.all, self.treedef.flatten_up_to(inner), self.nodes_of(grads), strict=True)
        for i, (site, update, grad) in enumerate(parts):
            if grad is None and not is_site(site.node):  # Equinox's filtered gradients
                nodes.append(None)
            elif not site.is_parameter:
                nodes.append(jax.tree.map(_no_change, site.node))
            elif isinstance(site.leaf, Param):
                nodes.append(site.close(self._param_update(i, site.leaf, update)))
            else:
                nodes.append(site.close(None if is_absent(update) else self._stored(i, self._fitting(i, update))))
        return self.treedef.unflatten(nodes)

    def _param_update(self, i: int, param: Param, update: jax.Array) -> Param:
        if is_absent(update):
            return with_trained(param, _no_change(trained(param)), _no_change)
        array = self._stored(i, select(self._moving[i], self._fitting(i, update), _NO_CHANGE))
        if (ends := ends_of(param)) is not None:
            array = select(self.trainable[i], projected(trained(param), array, ends), _NO_CHANGE)
        array = trained(checked(with_trained(param, array)))  # NaN, if a traced dynamic mask is lost
        return with_trained(param, array, _no_change)

    def _fitting(self, i: int, update: jax.Array) -> jax.Array:
        # Adding an update of another shape would broadcast the parameter. Checked only here, as DP-SGD takes stacks.
        shape = self.arrays[i].shape
        if not broadcasts(np.shape(update), shape):
            raise ValueError(
                f"the update for {self.sites.all[i].path!r} has shape {np.shape(update)}, but the parameter has "
                f"{shape}. If the gradients are per example, average them first."
            )
        return update if np.shape(update) == shape else jnp.broadcast_to(update, shape)

    def clipped(self, i: int, seen: jax.Array) -> jax.Array:
        """An array of the view, moved into the bounds of its Param. The slope on a bound is 1, where `clip` has 1/2."""
        if (ends := ends_of(self.sites.all[i].leaf)) is None:
            return seen
        x = self._stored(i, seen)
        lo, hi = (end.astype(x.dtype) for end in ends)
        return self._seen(i, jnp.where(x < lo, lo, jnp.where(x > hi, hi, x)))

    def whole(self, inner: optax.Params) -> optax.Params:
        """The params, with the trainable entries taken from a view and kept in bounds: what a line search tries."""
        nodes: list[object] = []
        parts = zip(self.sites.all, self.treedef.flatten_up_to(inner), self.arrays, self._moving, strict=True)
        for i, (site, new, old, moving) in enumerate(parts):
            if old is None:
                nodes.append(site.node)
                continue
            new = self.clipped(i, new)
            new = self._stored(i, new if moving is None else jnp.where(moving, new, old))
            nodes.append(site.close(with_trained(site.leaf, new) if isinstance(site.leaf, Param) else new))
        return self.treedef.unflatten(nodes)


_NO_CHANGE = -0.0  # adding it keeps every number, and adding 0.0 would flip the sign of -0.0


def _is_small_float(leaf: object) -> bool:
    """8 bits or fewer. JAX promotes those with no other type, so the transformation gets them as float32."""
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)


def _no_change(leaf: object) -> jax.Array | int | None:
    if isinstance(leaf, int):
        return 0
    if not hasattr(leaf, "dtype") or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return None
    return jnp.full_like(jnp.asarray(leaf), _NO_CHANGE)


def _names(paths: list[str]) -> list[str]:
    """The paths, numbered where several places have the same one, as the keys "a/b" and "a", "b" do."""
    total, so_far = collections.Counter(paths), collections.Counter[str]()
    names = []
    for path in paths:
        so_far[path] += 1
        names.append(path if total[path] == 1 else f"{path}#{so_far[path]}")
    return names


def _same_layout(a: Rules, b: Rules) -> bool:
    return a.storage == b.storage and a.mask is b.mask


def _trained(param: Param) -> tuple[jax.Array | None, Booleans | None]:
    if refs_of(param):
        raise TypeError(
            'hp.optimizer returns updates, but a Param with storage="ref" is updated in place. '
            'Use hp.Trainer(tx, params), or hp.wrap(params, storage="array").'
        )
    if param.frozen:
        return None, None
    trainable = pattern_of(checked(param))
    return trained(param), None if storage_for(rules_of(param)).packs_trainable else trainable


def _refuse_stock_variables(sites: Sites) -> None:
    for site in sites.parameters:
        if isinstance(site.leaf, Param) and not is_param(site.node):
            raise TypeError(
                f"the stock variable at {site.path!r} has frozen=True in its metadata or holds an hp.Param, and its "
                "update could not be added to it. Convert it first, with model = hp.wrap(model)."
            )


def _refuse_shared(sites: Sites) -> None:
    first: dict[int, Site] = {}
    for site in sites.parameters:
        other = first.setdefault(site.identity, site)
        if other is not site:
            raise ValueError(
                f"one Param stands at both {other.path!r} and {site.path!r}. JAX would treat them as two, and they "
                f"would train apart. Tie them with hp.tie(params, {site.path!r}, to={other.path!r}), or use "
                'storage="ref" with hp.Trainer. If they are meant to be two, use p.copy().'
            )
