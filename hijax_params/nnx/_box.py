"""How the tree functions see NNX: an `nnx.Param` is a box around a parameter, and other variables hold none."""

from __future__ import annotations

import jax
from flax import nnx
from flax.nnx.variablelib import HijaxVariable

from .._trees.frameworks import BOXES, MODULES, BoxHandler
from .._trees.sites import is_differentiable
from ._variable import Param, around, contents, refuse_stateful


class _VariableBox(BoxHandler):
    def open(self, node: nnx.Variable) -> object:
        if not isinstance(node, nnx.Param):
            return node
        refuse_stateful(node.get_metadata())
        leaf = contents(node)
        if is_differentiable(leaf):
            return leaf
        if any(map(is_differentiable, jax.tree.leaves(leaf))):
            raise TypeError(
                f"this nnx.Param holds a {type(leaf).__name__} of arrays, but rules belong to one array. "
                "Give each array an nnx.Param of its own."
            )
        return node

    def close(self, node: nnx.Variable, leaf: object) -> object:
        return around(node, leaf)

    def copy(self, node: nnx.Variable) -> object:
        return node.copy()

    def is_param(self, node: object) -> bool:
        return isinstance(node, Param)


BOXES[nnx.Variable] = BOXES[HijaxVariable] = _VariableBox()
MODULES[nnx.Pytree] = "Pass the state of nnx.split(model) instead, and give the result to nnx.merge."
