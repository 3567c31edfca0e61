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
from flax.nnx.variablelib import HijaxVariable

from .. import _param as core
from . import _hijax
from ._variable import CARRYING, Ruled, adopt, contents

_stock_update = graphlib._graph_update_dynamic
_stock_update_from_state = nnx.Variable.update_from_state
_stock_flatten = graphlib.SplitContext.flatten


def _may_have_rules(node: Any) -> bool:
    """It runs on each attribute of a stock model, so it avoids `isinstance`, which is Python code for a variable."""
    kind = type(node)
    if issubclass(kind, nnx.Variable):
        return issubclass(kind, Ruled) or type(node._raw_value) in (core.Param, core.Derived)
    return kind is HijaxVariable


def _load(variable: nnx.Variable, new: object) -> None:
    ordinary = _hijax.opened(variable)
    if isinstance(old := contents(ordinary), core.Param | core.Derived) and not (isinstance(new, Mapping) and not new):
        adopt(ordinary, old)._load(new)
    else:
        _stock_update(ordinary, new)  # type: ignore[arg-type]
    _hijax.put_back(variable, ordinary)


@functools.wraps(_stock_update)
def _update(node: object, state: Any) -> None:
    """One level of `nnx.update`, which adds the rules of `state` where a transform's results would replace them."""
    if _may_have_rules(node):
        _load(node, state)  # type: ignore[arg-type]
        return
    kind = graphlib.get_node_impl(node)
    if kind and (not isinstance(node, nnx.Pytree) or any(map(_may_have_rules, vars(node).values()))):
        children, state = kind.node_dict(node), dict(state)
        for key in [key for key in state if _may_have_rules(children.get(key))]:
            _load(children[key], state.pop(key))  # type: ignore[arg-type]
    _stock_update(node, state)


@functools.wraps(_stock_update_from_state)
def _update_from_state(self: nnx.Variable, variable_state: nnx.Variable) -> None:
    """A stock variable would copy the rules as metadata and ignore them, so it takes on our class first."""
    if issubclass(variable_state.var_type, Ruled):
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
