"""All that importing the backend changes in Flax: three wrappers, which do nothing for variables without rules.

Flax reaches a variable through the same few methods for opposite purposes, so the variable alone cannot tell loading
weights from bringing back what a transform changed. Two of the names are private, and the import fails without them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from flax import nnx
from flax.nnx import graphlib

from .. import _param as core
from . import _hijax
from ._variable import CARRYING, Ruled, adopt, contents

_stock_update = graphlib._graph_update_dynamic
_stock_update_from_state = nnx.Variable.update_from_state
_stock_flatten = graphlib.SplitContext.flatten


def _has_rules(node: object) -> bool:
    return isinstance(node, Ruled) or (isinstance(node, nnx.Param) and isinstance(node.get_raw_value(), core.Param))


def _meets_rules(node: object, new: object) -> bool:
    is_empty = isinstance(new, Mapping) and not new
    return isinstance(node, nnx.Variable) and not is_empty and (_has_rules(node) or isinstance(new, Ruled))


def _load(variable: nnx.Variable, new: Any) -> None:
    ordinary = _hijax.opened(variable)
    if _has_rules(ordinary):
        adopt(ordinary, contents(ordinary))._load(new)
    else:
        _update_from_state(ordinary, new)
    _hijax.put_back(variable, ordinary)


@functools.wraps(_stock_update)
def _update(node: object, state: Any) -> None:
    """One level of `nnx.update`, which adds the rules of `state` where a transform's results would replace them."""
    if isinstance(node, nnx.Variable):
        (_load if _meets_rules(node, state) else _stock_update)(node, state)
        return
    kind = graphlib.get_node_impl(node)
    children = kind.node_dict(node) if kind else {}
    ruled = {key: child for key, child in children.items() if key in state and _meets_rules(child, state[key])}
    _stock_update(node, {key: new for key, new in state.items() if key not in ruled} if ruled else state)
    for key, child in ruled.items():
        _load(child, state[key])


@functools.wraps(_stock_update_from_state)
def _update_from_state(self: nnx.Variable, variable_state: nnx.Variable) -> None:
    """A stock variable would copy the rules as metadata and ignore them, so it takes on our class first."""
    if isinstance(variable_state, Ruled):
        return Ruled.update_from_state(adopt(self, contents(variable_state)), variable_state)
    return _stock_update_from_state(self, variable_state)


@functools.wraps(_stock_flatten)
def _flatten(*args: Any, **kwargs: Any) -> object:
    """Graph-mode jit brings values back and metadata not, so there the rules travel in the value."""
    token = CARRYING.set(True)
    try:
        return _stock_flatten(*args, **kwargs)
    finally:
        CARRYING.reset(token)


graphlib._graph_update_dynamic = _update
nnx.Variable.update_from_state = _update_from_state  # type: ignore[method-assign]
graphlib.SplitContext.flatten = _flatten  # type: ignore[method-assign, assignment]
