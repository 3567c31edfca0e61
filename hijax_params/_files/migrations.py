"""What a checkpoint of an earlier format version needs in order to mean today what it meant then.

Later versions have otherwise only added kinds and fields. The earlier form of a function is read by
`_rules/formula.py`, because exported programs hold it too.
"""

from __future__ import annotations

from .._param import Param, has_no_mask
from . import pytrees
from .checkpoints import manifest
from .checkpoints.manifest import Node
from .external.model import is_abstract


def migrate(node: Node, like: object, version: int) -> None:
    """Change `node`, which is about to be restored beside `like`."""
    if version < 3 and _holds_only_moments(like):
        # A gradient or a moment of a Param with a dynamic mask had that mask too. Now it has none.
        for below in manifest.nodes(node):
            if below.get("kind") == "param" and below["dynamic_mask"] and below["storage"] != "ref":
                below.pop("mask", None)


def _holds_only_moments(like: object) -> bool:
    """A concrete Param says whether it is one. Any other in the state of a stock optimizer is taken for one."""
    if isinstance(like, Param):
        return has_no_mask(like)
    if not (type(like).__module__.startswith("optax.") and type(like).__name__.endswith("State")):
        return False
    params = (leaf for _, _, leaf in pytrees.leaves(like) if isinstance(leaf, Param))
    return not any(param.dynamic_mask and not is_abstract(param) for param in params)
