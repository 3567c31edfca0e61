"""How the tree functions see NNX: an `nnx.Param` or a variable with rules is a box around a parameter.

Other variables are state. One of the user's own kind becomes a parameter when an NNX filter gives it rules.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import jax
from flax import nnx
from flax.nnx import filterlib
from flax.nnx.variablelib import AbstractVariable, HijaxVariable

from .._param import Derived, Param
from .._trees import paths
from .._trees.frameworks import BOXES, MODULES, BoxHandler
from .._trees.sites import is_differentiable
from . import _hijax, _ties
from ._assignment import with_options
from ._variable import Ruled, around, contents

_STATE = (nnx.BatchStat, nnx.Cache, nnx.Intermediate, nnx.RngState, nnx.OptState, nnx.metrics.MetricState)
with jax.core.eval_context():
    _NO_TRACE = nnx.tracers.current_jax_trace()

_VARIABLES = contextvars.ContextVar[nnx.State | None]("variables", default=None)


@contextlib.contextmanager
def filtering(state: nnx.State) -> Iterator[None]:
    """Inside this, a filter on bare arrays is run on `state`, which has their variables. `hp.labels` needs that."""
    token = _VARIABLES.set(state)
    try:
        yield
    finally:
        _VARIABLES.reset(token)


def _is_filter(where: object) -> bool:
    """A string or a plain function means what it does for any tree."""
    if isinstance(where, list | tuple):
        return bool(where) and all(map(_is_filter, where))
    if isinstance(where, type):
        return issubclass(where, nnx.Variable)
    return where is ... or type(where).__module__ == filterlib.__name__


def _with_own_flag(variable: nnx.Variable, leaf: object) -> object:
    """`frozen=True` in the metadata of a stock variable, as evermore's have, is taken over as the rule."""
    flag = not isinstance(variable, Ruled) and variable.get_metadata("frozen", False)
    if not flag:
        return leaf
    return with_options(leaf if isinstance(leaf, Param | Derived) else Param(leaf), None, {"frozen": flag})  # type: ignore[arg-type]


class _VariableBox(BoxHandler):
    def open(self, node: nnx.Variable) -> object:
        if not isinstance(node, nnx.Param) and not isinstance(node, Ruled):
            return node
        _hijax.check_mode(node.get_metadata())
        leaf = contents(node)
        if is_differentiable(leaf) or isinstance(leaf, Derived):
            return _with_own_flag(node, leaf)
        if any(map(is_differentiable, jax.tree.leaves(leaf))):
            raise TypeError(
                f"this nnx.Param holds a {type(leaf).__name__} of arrays, but rules belong to one array. "
                "Give each array an nnx.Param of its own."
            )
        return node

    def close(self, node: nnx.Variable, leaf: object) -> object:
        if isinstance(leaf, dict):  # the parts of a Derived, from `unwrap(raw=True)`
            return {name: self.close(node, part) for name, part in leaf.items()}
        return around(node, leaf)

    def copy(self, node: nnx.Variable) -> object:
        return node.copy()

    def view(self, node: nnx.Variable) -> object:
        # A copy that is made in a trace ends with it, and the new statistics and keys would be lost.
        return node.copy() if nnx.tracers.current_jax_trace() == _NO_TRACE else node

    def is_param(self, node: object) -> bool:
        return isinstance(node, Ruled) and not isinstance(contents(node), Derived)

    def plain(self, node: nnx.Variable) -> nnx.Variable:
        node = _hijax.opened(node)
        return type(node)._new(contents(node), node._var_metadata | {"hijax": False, "ref": False})

    def assign(self, node: nnx.Variable, plain: nnx.Variable) -> None:
        if node.ref:
            _hijax.opened(node).get_raw_value()[...] = plain.get_raw_value()
        else:
            node.set_raw_value(plain.get_raw_value())

    def link(self, tree: object) -> None:
        _ties.link(tree)

    def candidate(self, node: nnx.Variable) -> object | None:
        if isinstance(node, _STATE) or not is_differentiable(leaf := contents(node)):
            return None
        return _with_own_flag(node, leaf)

    def select(self, tree: object, where: object) -> set[str] | None:
        if not _is_filter(where):
            return None
        is_selected = filterlib.to_predicate(where)  # type: ignore[arg-type]
        _, flat = nnx.graphlib.flatten(tree, graph=True)
        if (variables := _VARIABLES.get()) and not any(isinstance(node, nnx.Variable) for _, node in flat):
            flat = nnx.to_flat_state(variables)
        return {paths.join(keys) for keys, node in flat if is_selected(keys, node)}


BOXES[nnx.Variable] = BOXES[HijaxVariable] = BOXES[AbstractVariable] = _VariableBox()
MODULES[nnx.Pytree] = "Pass the state of nnx.split(model) instead, and give the result to nnx.merge."
