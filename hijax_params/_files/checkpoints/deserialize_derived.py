"""Loading a Derived from a checkpoint: its function, and what each of its parts takes from `like`.

The checkpoint decides what is derived, as it decides the rules. So `like` may have a plain weight in its place.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from ..._param import Derived, Param, refs_of, with_parts
from ..._rules import formula
from ..._trees.sites import Sites
from .. import pytrees
from ..errors import Mismatch
from ..loader import sharding_of
from ..tensors import DTYPES, Tensor, type_text
from . import manifest
from .manifest import NO_LIKE, Node


def function_and_templates(
    node: Node, like: Any, tensors: Mapping[str, Tensor]
) -> tuple[formula.Function, dict[str, object]]:
    """The function of the saved Derived, and the template of each part. It raises `Mismatch` if `like` does not fit."""
    if node["kind"] != "derived":
        raise Mismatch("only `like` has a derived parameter here. To put plain weights into one, use hp.load_weights")
    fn, parts = _function(node, like), dict(manifest.children(node))
    # An optimizer's state mirrors a tie, and has an empty place for a frozen weight. Neither holds anything.
    is_empty = not any("tensor" in x for x in manifest.nodes(node)) and not any(pytrees.leaves(like))
    if like is NO_LIKE or (is_empty and not isinstance(like, Derived)):
        return fn, dict.fromkeys(parts, NO_LIKE)
    is_alike = isinstance(like, Derived) and like.parts.keys() == parts.keys()
    if not (is_alike and fn == like.fn) and any(refs_of(site.leaf) for site in Sites(like).all):
        raise Mismatch(
            f"{fn!r} in the checkpoint, {getattr(like, 'fn', 'a Ref')!r} in `like`. Refs are filled in place, where "
            'this cannot change. Derive it in the same way, or pass like=hp.wrap(like, storage="array")'
        )
    if is_alike and parts:
        return fn, dict(like.parts)
    if not isinstance(like, (Param, Derived, float, *pytrees.ARRAYS)):
        raise Mismatch(f"a derived parameter in the checkpoint, a {type(like).__name__} in `like`")
    types = {name: _abstract(part, tensors) for name, part in parts.items()}
    saved, given = with_parts(fn, types), Param(like) if isinstance(like, float) else like
    if (saved.shape, saved.dtype) != (given.shape, given.dtype):
        raise Mismatch(
            f"{type_text(saved.dtype, saved.shape)} in the checkpoint, {type_text(given.dtype, given.shape)} in `like`"
        )

    def template(name: str) -> object:
        """A part of the weight's own shape takes its sharding. An adapter's base takes its hook and constraint too."""
        if types[name].shape != given.shape or isinstance(like, Derived):
            return NO_LIKE
        if types[name].dtype == given.dtype and name == "base":
            return like
        return jax.ShapeDtypeStruct(given.shape, types[name].dtype, sharding=sharding_of(like))

    return fn, {name: template(name) for name in parts}


def _function(node: Node, like: object) -> formula.Function:
    try:
        return formula.decode(node["fn"], like.fn if isinstance(like, Derived) else None)
    except ValueError as error:
        raise Mismatch(str(error)) from error


def _abstract(node: Node, tensors: Mapping[str, Tensor]) -> Derived | jax.ShapeDtypeStruct:
    """The shape and dtype of a saved part."""
    if node["kind"] == "derived":
        parts = {name: _abstract(part, tensors) for name, part in manifest.children(node)}
        return with_parts(_function(node, None), parts)
    if node["kind"] != "param":  # a map has put something else in its place, as in an optimizer's state
        raise Mismatch("only the checkpoint has a derived parameter here. Derive that of `like` in the same way")
    return jax.ShapeDtypeStruct(tensors[node["tensor"]].shape, DTYPES[tensors[node["tensor"]].dtype])
