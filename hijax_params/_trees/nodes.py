"""One place in a tree, and what it holds.

A *site* is a place in a tree, with its path. It holds a *parameter* (a Param, or a bare floating-point array or
number) or something else, which is left alone. Paths and tree functions see through the boxes of `frameworks`.
The parts of a Derived are sites like any other. The Derived itself has a site beside them, which *owns* them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._param import Derived, Param, Tie, refs_of, view_of
from .._storage import hitype
from .frameworks import box_for


def is_param(x: object) -> bool:
    """Whether `x` is a Param. Pass it as `is_leaf=` to map over whole Params and not their bare leaves.

    Args:
        x: any object.

    Returns:
        True for an `hp.Param` and for a `hijax_params.nnx.Param`.

    >>> params = {"a": hp.Param(0.0, frozen=True), "b": hp.Param(0.0)}
    >>> grads = jax.tree.map(jax.grad(jnp.sin), params, is_leaf=hp.is_param)
    >>> print(grads["a"].raw, grads["b"].raw)
    0.0 1.0
    """
    box = box_for(x)
    return isinstance(x, Param) or (box is not None and box.is_param(x))


def is_differentiable(leaf: object) -> bool:
    """Python floats count, because `jax.grad` differentiates them and jit turns them into arrays."""
    if isinstance(leaf, Param | float | complex) or hitype.type_of(leaf) is not None:
        return True
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)) and jnp.issubdtype(
        leaf.dtype, jnp.inexact
    )


def open_node(node: object) -> Any:
    box = box_for(node)
    return node if box is None else box.open(node)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    path: str
    node: object  # what the tree holds here
    leaf: Any  # the same, out of its box
    is_setting: bool = False  # a Python number that is not a parameter
    owner: Site | None = None  # the site of the Derived that this is a part of

    @property
    def owners(self) -> list[Site]:
        """From the innermost out."""
        return [] if self.owner is None else [self.owner, *self.owner.owners]

    @property
    def is_tie(self) -> bool:
        return isinstance(self.leaf, Derived) and isinstance(self.leaf.fn, Tie)

    @property
    def tied_to(self) -> str:
        """The path that the tie here points to."""
        return self.leaf.fn.target(site.path for site in (self, *self.owners))

    @property
    def must_stay_frozen(self) -> bool:
        """True of the parts of a quantized weight, whose numbers mean nothing alone."""
        return self.owner is not None and hasattr(self.owner.leaf.fn, "frozen_because")

    @property
    def is_fixed_part(self) -> bool:
        """True of a part that is a pattern and not numbers, as the mask of an adapter on a pruned weight is."""
        derived = None if self.owner is None else self.owner.leaf
        return derived is not None and self.leaf is derived.parts.get(getattr(derived.fn, "fixed_part", ""), self)

    @property
    def is_parameter(self) -> bool:
        return is_differentiable(self.leaf) and not self.is_setting

    @property
    def param(self) -> Param:
        """The parameter as a Param. A bare array is a trainable one."""
        return self.leaf if isinstance(self.leaf, Param) else Param(self.leaf)

    @property
    def identity(self) -> int:
        """Equal for sites that hold one and the same mutable object. Equal bare arrays are separate parameters."""
        if isinstance(self.leaf, Param) and (refs := refs_of(self.leaf)):
            return id(refs[0])
        return id(self.node) if box_for(self.node) or isinstance(self.node, Param | Derived) else id(self)

    @property
    def view(self) -> Hashable:
        """As `identity`, but it tells apart the ref Params that share their numbers and have rules of their own."""
        return view_of(self.leaf) or self.identity

    def close(self, leaf: object) -> object:
        box = box_for(self.node)
        return leaf if box is None else box.close(self.node, leaf)

    def as_candidate(self) -> Site | None:
        """This site as a parameter, if it is one or a framework's filter can make it one."""
        if self.is_parameter:
            return self
        box = box_for(self.node)
        leaf = None if box is None else box.candidate(self.node)
        return None if leaf is None else dataclasses.replace(self, leaf=leaf)

    def copy(self, *, as_view: bool = False) -> object:
        """The node, to go into a new tree unchanged. A ref Param stays the object that it is."""
        if not self.is_parameter:
            box = box_for(self.node)
            return self.node if box is None else (box.view if as_view else box.copy)(self.node)
        return self.close(self.copy_of_leaf())

    def copy_of_leaf(self) -> object:
        return self.leaf.copy() if isinstance(self.leaf, Param) and not refs_of(self.leaf) else self.leaf
