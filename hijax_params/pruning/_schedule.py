"""The schedule of gradual pruning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ._checks import require
from ._counts import checked_fraction


def cubic_schedule(
    initial: ArrayLike, final: ArrayLike, *, begin: int, end: int, every: int = 1
) -> Callable[[Any], jax.Array]:
    """Zhu and Gupta's schedule (arXiv 1710.01878): `final + (initial - final) * (1 - t) ** 3`, for `t` from 0 to 1.

    Args:
        initial: the sparsity at `begin`. Before that it is 0.
        final: the sparsity from `end` on.
        begin: the step at which `t` is 0.
        end: the step at which `t` is 1.
        every: `t` moves once in this many steps.

    Returns:
        A function from a step, which may be traced, to a sparsity.

    >>> schedule = hp.pruning.cubic_schedule(0.2, 0.8, begin=100, end=110)
    >>> print([f"{schedule(step):.3f}" for step in (99, 100, 105, 110)])
    ['0.000', '0.200', '0.725', '0.800']
    """
    initial, final = checked_fraction(initial, "initial sparsity"), checked_fraction(final, "final sparsity")
    if any(x != int(x) for x in (begin, end, every)):
        raise ValueError(f"the schedule counts whole steps, but got {begin=}, {end=} and {every=}. Round them.")
    begin, end, every = int(begin), int(end), int(every)
    if end < begin or every < 1:
        raise ValueError(f"the schedule needs begin <= end and every >= 1, but got {begin=}, {end=} and {every=}.")
    message = "the initial sparsity {} is above the final one, but pruning again revives nothing. Swap them."
    initial = require(initial <= final, initial, message)

    def schedule(step: ArrayLike) -> jax.Array:
        step = jnp.asarray(step)
        progress = ((step - begin) // every * every / max(end - begin, 1)).astype(jnp.float32)
        # Measured from `initial` and capped, so that rounding moves neither end.
        rising = jnp.minimum(initial + (final - initial) * (1 - (1 - progress) ** 3), final)
        return jnp.where(step < begin, 0, jnp.where(step >= end, final, rising))

    return schedule
