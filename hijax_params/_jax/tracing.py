"""Questions about tracers and traces that JAX's public interface does not answer."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax._src.interpreters import ad, batching, partial_eval

Tracer = jax.core.Tracer
CONCRETE_ARRAY: type = ArrayImpl
JAX_VERSION = jax.__version__


def is_differentiated(x: object) -> bool:
    """Whether the innermost transform that traces `x` is a derivative."""
    return isinstance(x, ad.JVPTracer | ad.LinearizeTracer)


def is_gradient_input(x: object) -> bool:
    """Whether `x` is an argument of a reverse-mode derivative, not something computed from one."""
    tangent = x.tangent if isinstance(x, ad.LinearizeTracer) else None
    return isinstance(tangent, partial_eval.DynamicJaxprTracer) and tangent.parent is None


def is_ref(x: object) -> bool:
    return isinstance(x, core.Ref) or (isinstance(x, Tracer) and isinstance(x.aval, jax.ref.AbstractRef))


def is_live(x: object) -> bool:
    """False for a tracer whose transform has ended."""
    return not isinstance(x, Tracer) or x._trace.is_valid()


def current_trace() -> object:
    return core.trace_ctx.trace


def trace_of(x: object) -> object:
    """The transform that traces `x`, or None for a concrete value."""
    return x._trace if isinstance(x, Tracer) else None


def outwards(trace: object) -> Iterator[object]:
    """`trace`, and each one that it runs inside."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_inside_derivative() -> bool:
    return any(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in outwards(current_trace()))


def staging_trace(trace: object) -> object:
    """The innermost `jit`, `scan`, `cond` or the like around `trace`: code there runs once, to be compiled."""
    return next((each for each in outwards(trace) if isinstance(each, partial_eval.DynamicJaxprTrace)), None)


def without_numpy(x: jax.Array) -> jax.Array:
    """`x`, or a copy if it is a NumPy array under `vmap`, on which `custom_vjp` fails in jax 0.12."""
    inner = x
    while isinstance(inner, batching.BatchTracer):
        inner = inner.val
    return x.copy() if inner is not x and isinstance(inner, np.ndarray) else x
