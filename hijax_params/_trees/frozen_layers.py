"""When a layer counts as frozen, for the backends that then hold its batch statistics."""

from __future__ import annotations

from .._param import Param
from .._rules.rules import as_flag
from .sites import Sites


def is_frozen_layer(parameters: object, statistics: object) -> bool:
    """Whether all its parameters are frozen, or all its statistics, which is the way for a layer with no parameters."""
    for tree in (parameters, statistics):
        leaves = [site.leaf for site in Sites(tree).parameters]
        if leaves and all(isinstance(leaf, Param) and as_flag(leaf.frozen, "frozen") for leaf in leaves):
            return True
    return False
