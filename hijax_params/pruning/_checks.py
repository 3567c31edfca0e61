"""Checks on numbers that may be traced. Pruning cannot be undone, so a bad one must not pass under jit either."""

from __future__ import annotations

import logging
from typing import Any

import jax
import numpy as np

from .. import _paths
from .._compat import Tracer
from .._hold import tied
from .._sharding import spans_devices
from .._sites import Site


def require(condition: Any, fraction: Any, message: str, site: Site | None = None) -> Any:
    """Return `fraction`, or raise `message.format(fraction)`: now if `condition` is known, or else at run time.

    A program on several devices cannot raise: one device would stop, and the others would wait for it for ever.
    It logs the error, and goes on with a fraction of zero, which prunes nothing.
    """
    is_traced = isinstance(condition, Tracer)
    can_raise = not (is_traced and spans_devices(condition, *([] if site is None else [site.param.raw])))
    path = "" if site is None else site.path

    def checked(condition: Any, fraction: Any) -> Any:
        if condition:
            return fraction
        error = ValueError(message.format(np.asarray(fraction)[()]))
        _paths.name_in(error, path)
        if can_raise:
            raise error
        logging.getLogger("hijax_params").error("Nothing was pruned: %s", error)
        return np.zeros_like(fraction)

    if not is_traced:
        return checked(condition, fraction)
    fraction = tied(fraction, condition)

    def on_host() -> Any:
        like = jax.ShapeDtypeStruct((), fraction.dtype)
        return tied(jax.pure_callback(checked, like, condition, fraction, vmap_method="sequential"), fraction == 0)

    # The callback tests the condition again, because vmap runs both branches.
    return jax.lax.cond(condition, lambda: fraction, on_host)
