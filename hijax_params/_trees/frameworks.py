"""The nodes of frameworks that a walk over a tree treats specially. The backends register them here.

A *box* is a framework's own node around a parameter, which the tree functions open and close. A *wrapper* is a node
that stays in the structure and is only left out of paths. A *module* is a mutable container, which stays one object if
it stands in two places. This is the one file where a lower layer loads a higher one, by name.
"""

from __future__ import annotations

import abc
import importlib
import sys
from typing import Any

from .._jax.tracing import Tracer
from .._jax.types import T
from .._param import Derived, Param


class BoxHandler(abc.ABC):
    """How a backend opens and closes one type of box."""

    @abc.abstractmethod
    def open(self, node: Any) -> object:
        """The Param, Derived or array in `node`. If it holds no parameter, `node` itself."""

    @abc.abstractmethod
    def close(self, node: Any, leaf: object) -> object:
        """A new box like `node`, around the Param, Derived or array `leaf`."""

    @abc.abstractmethod
    def copy(self, node: Any) -> object:
        """A box that holds no parameter, as it goes into a new tree. A mutable one must not be shared."""

    @abc.abstractmethod
    def is_param(self, node: object) -> bool:
        """Whether `node` has the members of a Param itself."""

    def view(self, node: Any) -> object:
        """As `copy`, for the result of `hp.unwrap`, through which the model's state may go on changing."""
        return self.copy(node)

    def plain(self, node: Any) -> object | None:
        """A copy of a mutable box that holds no parameter, as an ordinary pytree of arrays. None if it is immutable."""
        return None

    def assign(self, node: Any, plain: Any) -> None:
        """Give `node` itself what a model has made of `self.plain(node)`."""
        raise NotImplementedError

    def link(self, tree: object) -> None:
        """Let the ties in a new `tree` find their targets, if the framework has no call that could resolve them."""
        return

    def candidate(self, node: Any) -> object | None:
        """The array in a box that holds no parameter, if the framework's own filter can make it one."""
        return None

    def select(self, tree: object, where: object) -> set[str] | None:
        """The paths of what the framework selects with `where`. None if that is not one of its filters."""
        return None


BOXES: dict[type, BoxHandler] = {}
WRAPPERS: set[type] = set()
MODULES: dict[type, str] = {}  # each with the error's advice for an instance that is not a pytree

# A framework's trees can exist only once it has been imported; its backend is then loaded to register its boxes.
_BACKENDS = {"flax.linen": "hijax_params.linen", "flax.nnx": "hijax_params.nnx"}


def load_backends() -> None:
    for framework, backend in _BACKENDS.items():
        if framework in sys.modules and backend not in sys.modules:
            importlib.import_module(backend)


def box_for(node: object) -> BoxHandler | None:
    kind = type(node.aval if isinstance(node, Tracer) else node)  # a box that is a hijax value is traced whole
    return next((BOXES[base] for base in kind.__mro__ if base in BOXES), None)


def select(tree: object, where: object) -> set[str] | None:
    """The paths that a framework's own filter selects, or None if `where` is no such filter."""
    return next((paths for box in BOXES.values() if (paths := box.select(tree, where)) is not None), None)


def linked(tree: T) -> T:
    for box in set(BOXES.values()):
        box.link(tree)
    return tree


def is_site(node: object) -> bool:
    """For `is_leaf=`: stop at Params and at boxes. A box around a Derived stays in the structure, as a wrapper does."""
    return isinstance(node, Param) or ((box := box_for(node)) is not None and not isinstance(box.open(node), Derived))


def is_wrapper(node: object) -> bool:
    return isinstance(node, tuple(WRAPPERS))


def is_module(node: object) -> bool:
    return isinstance(node, tuple(MODULES))


def refuse_opaque(leaf: object) -> None:
    for module_type, way_out in MODULES.items():
        if isinstance(leaf, module_type):
            raise TypeError(f"{type(leaf).__name__} is not a pytree, so its parameters cannot be seen. {way_out}")


def is_statistic(path: str) -> bool:
    """Whether `path` is in linen's collection of running averages, which are arrays like any parameter."""
    return path.startswith("batch_stats/")


def has_settings(node: object) -> bool:
    """Whether `node` is an Equinox module, where a Python float is a setting, as Dropout's rate is."""
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))
