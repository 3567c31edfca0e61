"""Checks on numbers that may be traced. Pruning cannot be undone, so a bad one must not pass under jit either."""

from __future__ import annotations

from .._jax.runtime_error import raise_if
from .._jax.tracing import Tracer
from .._jax.types import Booleans, T
from .._trees import paths as _paths
from .._trees.sites import Site


def require(condition: Booleans, fraction: T, message: str, site: Site | None = None) -> T:
    """Return `fraction`, or raise `message.format(fraction)`: now if `condition` is known, or else at run time."""
    path = "" if site is None else site.path

    def error(fraction: object) -> ValueError:
        failure = ValueError(message.format(str(fraction)))
        _paths.name_in(failure, path)
        return failure

    if not isinstance(condition, Tracer):  # a constant is checked now, also while jit traces
        if not condition:
            raise error(fraction)
        return fraction
    # `raise_if` needs the mesh that the program runs on. The parameter's type has it, and a scalar's does not.
    beside = None if site is None else site.param.raw
    return raise_if(~condition, error, (fraction,), (fraction, beside))[0]
