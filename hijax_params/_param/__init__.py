"""The pytree node, and the operations on it that the layers above may use. They touch none of its private members.

Pickles name `from_raw` and `Param` in this module.
"""

from . import export, odeint  # noqa: F401  (they register Param with `jax.export` and with `odeint`)
from .derived import Derived, resolved, with_parts
from .operations import (
    Edits,
    by_value,
    check_pruned,
    checked,
    edited,
    ends_of,
    like,
    map_leaves,
    note_pruned,
    pattern_of,
    refs_of,
    rules_of,
    share_value,
    trained,
    view_of,
    with_trained,
)
from .options import OPTIONS, Options, StorageName, Value, as_array, check_option_names, in_dtype, raw_for
from .param import Param, from_leaves, from_raw, has_no_mask, without_mask
from .projection import Ends, projected
from .tie import Tie

__all__ = [
    "OPTIONS",
    "Derived",
    "Edits",
    "Ends",
    "Options",
    "Param",
    "StorageName",
    "Tie",
    "Value",
    "as_array",
    "by_value",
    "check_option_names",
    "check_pruned",
    "checked",
    "edited",
    "ends_of",
    "from_leaves",
    "from_raw",
    "has_no_mask",
    "in_dtype",
    "like",
    "map_leaves",
    "note_pruned",
    "pattern_of",
    "projected",
    "raw_for",
    "refs_of",
    "resolved",
    "rules_of",
    "share_value",
    "trained",
    "view_of",
    "with_parts",
    "with_trained",
    "without_mask",
]
