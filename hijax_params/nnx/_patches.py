"""The functions of Flax that importing the backend wraps. No wrapper does anything for variables without rules.

Flax reaches a variable through the same few methods for opposite purposes, so the variable alone cannot tell loading
weights from bringing back what a transform changed. Two of the names are private, and the import fails without them.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from flax.nnx import graphlib
from flax.nnx.variablelib import HijaxVariable

from .._optimizer import OptimizerState
from .._param import Param, rules_of
from .._trees import paths as _paths
from . import _hijax
from ._assignment import Inner
from ._variable import CARRYING, Ruled, adopt, contents

_stock_update = graphlib._graph_update_dynamic
_stock_update_from_state = nnx.Variable.update_from_state
_stock_flatten = graphlib.SplitContext.flatten
_stock_step = nnx.Optimizer.update

# During one `nnx.update`: by the id of each stock hijax variable that gets rules, the variable to put in its place.
_SUCCESSORS = contextvars.ContextVar[dict[int, nnx.Variable] | None]("successors", default=None)


def _has_rules(node: Any) -> bool:
    """It runs on each attribute of a stock model, so it avoids `isinstance`, which is Python code for a variable."""
    kind = type(node)
    return issubclass(kind, Ruled) or (issubclass(kind, nnx.Variable) and isinstance(node._raw_value, Inner))


def _needs_loading(variable: object, new: object) -> bool:
    return _has_rules(variable) or (type(variable) is HijaxVariable and _has_rules(new))


def _load(variable: Any, new: object, successors: dict[int, nnx.Variable]) -> None:
    if type(variable) is HijaxVariable:  # an opaque value cannot take on our class
        successors[id(variable)] = new.copy(hijax=True)  # type: ignore[attr-defined]
    elif not isinstance(new, Mapping) or new:  # Flax passes an empty State for a variable that it has seen already
        adopt(variable, contents(variable))._load(new)


@functools.wraps(_stock_update)
def _update(node: object, state: Any) -> None:
    """`nnx.update` adds the rules of `state`, where a transform's results replace them. Flax calls it at each level."""
    if (successors := _SUCCESSORS.get()) is None:
        token = _SUCCESSORS.set(successors := {})
        try:
            _update(node, state)
        finally:
            _SUCCESSORS.reset(token)
        return _hijax.replace_variables(node, successors) if successors else None
    if _needs_loading(node, state):
        return _load(node, state, successors)
    kind = graphlib.get_node_impl(node)
    attributes = vars(node).values() if isinstance(node, nnx.Pytree) else None  # quicker than Flax's flattening
    if kind and (attributes is None or any(_has_rules(x) or type(x) is HijaxVariable for x in attributes)):
        children = kind.node_dict(node)
        if loaded := [key for key, new in state.items() if _needs_loading(children.get(key), new)]:
            state = dict(state)
            for key in loaded:
                _load(children[key], state.pop(key), successors)
    return _stock_update(node, state)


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


def _is_our_state(node: object) -> bool:
    return isinstance(node, OptimizerState)


@functools.wraps(_stock_step)
def _step(self: nnx.Optimizer, model: object, /, *args: Any, **kwargs: Any) -> Any:
    """`nnx.Optimizer` gives its transformation bare arrays, so an `hp.optimizer` in it would move held entries."""
    if any(map(_is_our_state, jax.tree.leaves(self.opt_state, is_leaf=_is_our_state))):
        for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.All(Ruled, self.wrt), graph=True)):
            if isinstance(param := contents(variable), Param) and (rules_of(param).frozen or rules_of(param).mask):
                raise TypeError(
                    f"{_paths.join(keys)!r} is frozen or masked, but nnx.Optimizer hides that from hp.optimizer. "
                    "Use hijax_params.nnx.Optimizer(model, tx) in its place."
                )
    return _stock_step(self, model, *args, **kwargs)


graphlib._graph_update_dynamic = _update
nnx.Variable.update_from_state = _update_from_state  # type: ignore[method-assign]
graphlib.SplitContext.flatten = _flatten  # type: ignore[method-assign, assignment]
nnx.Optimizer.update = _step  # type: ignore[method-assign]
