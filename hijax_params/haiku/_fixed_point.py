"""Fixed points of functions that use Haiku's parameters, state and keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .. import _implicit
from .._jax.types import T
from .._trees.edits import unwrap
from ._dry_run import dry_run, prepare


def fixed_point(fn: Callable[[T], object], z0: T, **options: Any) -> Any:
    """`hp.fixed_point` for an `fn` that calls or creates modules, and uses state and keys.

    Each step sees the same keys and the old state, which advances once, at the solution. During `init` a solve that
    does not converge is no error.

    Args:
        fn: from a pytree like `z0` to another. It needs no `hk.lift`.
        z0: the first guess.
        **options: those of `hp.fixed_point`.

    Returns:
        What `hp.fixed_point` returns.

    >>> import haiku as hk
    >>> def solution():
    ...     return fixed_point(lambda z: hk.get_parameter("a", [], init=jnp.zeros) * z + 1, 0.0)
    >>> z, slope = jax.value_and_grad(hk.transform(solution).apply)({"~": {"a": jnp.array(0.5)}}, None)
    >>> print(f"{z:.3f} {slope['~']['a']:.3f}")
    2.000 4.000
    """
    z0 = jax.tree.map(jnp.asarray, unwrap(z0))
    prepare(fn, z0)
    if hk.running_init():
        options["truncate"] = True
    result = _implicit.fixed_point(functools.partial(dry_run, fn), z0, **options)
    fn(_implicit.solution_in(result, options))
    return result
