"""Pruning: choose entries with a criterion, then `apply` the masks to zero and hold them.

A *pruned* entry is one that its mask holds and whose value is zero. There is no second kind of mask, so `jax.grad`
and `hp.optimizer` keep it at zero.
"""

from ._apply import apply, masks_of, rewind
from ._criteria import by_scores, grasp, magnitude, random, snip
from ._gradients import dense_gradient
from ._patterns import channels, n_of_m, rows
from ._regrow import regrow
from ._schedule import cubic_schedule

__all__ = [
    "apply",
    "by_scores",
    "channels",
    "cubic_schedule",
    "dense_gradient",
    "grasp",
    "magnitude",
    "masks_of",
    "n_of_m",
    "random",
    "regrow",
    "rewind",
    "rows",
    "snip",
]
