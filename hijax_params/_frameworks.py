"""What the walk over a tree knows of frameworks, without importing one.

A *box* is a framework's own node around a parameter, which the tree functions open and close. A *wrapper* is a node
that stays in the structure and is only left out of paths. The backends register both. This is the one place where a
lower layer loads a higher one, by name.
"""

from __future__ import annotations

import abc
import importlib
import sys
from typing import Any

import jax

from ._param import Param

Tree = Any


class BoxHandler(abc.ABC):
    """How a backend opens and closes one type of box. Register it with `register_box`."""

    @abc.abstractmethod
    def open(self, node: Any) -> Any:
        """The Param or array in `node`. If it holds no parameter, `node` itself."""

    @abc.abstractmethod
    def close(self, node: Any, leaf: Any) -> Any:
        """A new box like `node`, around the Param or array `leaf`."""

    def copy(self, node: Any) -> Any:
        """A box that holds no parameter, as it goes into a new tree. A mutable one must not be shared."""
        return node

    def is_param(self, node: Any) -> bool:
        """Whether `node` has the members of a Param itself."""
        return False


_BOXES: dict[type, BoxHandler] = {}
_WRAPPERS: set[type] = set()

# A framework's trees can exist only once it has been imported; its backend is then loaded to register its boxes.
_BACKENDS = {"flax.linen": "hijax_params.linen", "flax.nnx": "hijax_params.nnx"}


def register_box(node_type: type, box: BoxHandler) -> None:
    _BOXES[node_type] = box


def register_wrapper(node_type: type) -> None:
    """Leave a node with one child out of paths. Unlike a box, it stays in the structure, as in optimizer state."""
    _WRAPPERS.add(node_type)


def box_for(node: Any) -> BoxHandler | None:
    return next((_BOXES[base] for base in type(node).__mro__ if base in _BOXES), None)


def is_site(node: Any) -> bool:
    """For `is_leaf=`: stop at Params and at boxes."""
    return isinstance(node, Param) or box_for(node) is not None


def is_wrapper(node: Any) -> bool:
    return isinstance(node, tuple(_WRAPPERS))


def load_backends() -> None:
    for framework, backend in _BACKENDS.items():
        if framework in sys.modules and backend not in sys.modules:
            importlib.import_module(backend)


def is_statistic(path: str) -> bool:
    """Whether `path` is in linen's collection of running averages, which are arrays like any parameter."""
    return path.startswith("batch_stats/")


def inside_equinox(tree: Tree) -> list[bool]:
    """For each site, whether it is in an Equinox module, where a Python float is a setting, as Dropout's rate is."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: is_site(node) or isinstance(node, module))
    return [isinstance(node, module) for node in nodes for _ in jax.tree.leaves(node, is_leaf=is_site)]
