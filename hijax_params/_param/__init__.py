"""The pytree node, and the operations on it that the layers above may use. They touch none of its private members.

Pickles name `from_raw` and `Param` in this module.
"""

from . import export  # noqa: F401  (it registers Param with `jax.export`)
from .derived import Derived, Tie
from .operations import (
    Edits,
    by_value,
    ends_of,
    like,
    map_leaves,
    mark_as_update,
    pattern_of,
    refs_of,
    rules_of,
    trained,
    with_trained,
)
from .param import Param, from_leaves, from_raw

__all__ = [
    "Derived",
    "Edits",
    "Param",
    "Tie",
    "by_value",
    "ends_of",
    "from_leaves",
    "from_raw",
    "like",
    "map_leaves",
    "mark_as_update",
    "pattern_of",
    "refs_of",
    "rules_of",
    "trained",
    "with_trained",
]
