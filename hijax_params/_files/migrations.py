"""All that the files of earlier releases need in order to mean today what they meant then.

Other changes of the checkpoint format have only added kinds and fields. The earlier encoding of a function is read by
`_rules/formula.py`, because exported programs and Flax's state dicts hold it too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._optimizer.fixed_layout import OwnClocksState
from .._param import Param, has_no_mask
from . import jsonio, pytrees
from .checkpoints import manifest
from .checkpoints.manifest import NO_LIKE, Node
from .jsonio import Json

_ADAPTER_INPUTS = "hijax_params.inputs"  # in the metadata of the PEFT adapters that release 0.1 wrote


def migrate_node(node: Node, like: Any, version: int) -> object:
    """Update a node of a manifest in place, and return the template that it is to be loaded with."""
    if version < 3 and _holds_only_moments(like):
        # A gradient or a moment of a Param with a dynamic mask had that mask too. Now it has none.
        for below in manifest.nodes(node):
            if below.get("kind") == "param" and below["dynamic_mask"] and below["storage"] != "ref":
                below.pop("mask", None)
    if version < 3 and isinstance(like, OwnClocksState):
        # Some optimizers had fewer clocks. The table is loaded as it was saved, and `FixedLayout` completes it.
        return like._replace(clocks=NO_LIKE)
    return like


def _holds_only_moments(like: object) -> bool:
    """A concrete Param shows whether it is a moment. An abstract one counts as one inside the state of optax."""
    if isinstance(like, Param):
        return has_no_mask(like)
    if not (type(like).__module__.startswith("optax.") and type(like).__name__.endswith("State")):
        return False
    params = (leaf for _, _, leaf in pytrees.leaves(like) if isinstance(leaf, Param))
    return not any(param.dynamic_mask and not pytrees.is_abstract(param) for param in params)


def adapter_inputs(metadata: Mapping[str, str]) -> dict[str, list[bool]]:
    """All that release 0.1 recorded of an adapter: by the path of each weight, which axes of its tensor are inputs."""
    what = f"entry {_ADAPTER_INPUTS!r}"
    parsed = jsonio.parse_json(metadata.get(_ADAPTER_INPUTS, "{}"), what)
    return jsonio.checked(parsed, dict[str, list[bool]], f"its {what}")


def migrate_adapter_config(entries: Json, metadata: Mapping[str, str]) -> Json:
    """Release 0.1 wrote whole names as the keys of patterns. Anchor them, or they match the ends of longer names."""
    names = ("rank_pattern", "alpha_pattern") if _ADAPTER_INPUTS in metadata else ()
    patterns = {name: entries[name] for name in names if isinstance(entries.get(name), dict)}
    return entries | {name: {f"^{key}": number for key, number in old.items()} for name, old in patterns.items()}
