"""Facts about tracers and traces that JAX's public interface does not give."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace
from jax.interpreters import ad
from jax.interpreters.partial_eval import DynamicJaxprTracer

Tracer = jax.core.Tracer
JAX_VERSION = jax.__version__


def _classes(transform: Callable[[Any], Any], shape: tuple[int, ...] = ()) -> tuple[Any, Any]:
    """The classes of the tracer and of the trace that `transform` runs a function with. JAX does not export them."""
    found = []

    def function(x: Any) -> Any:
        found.append((type(x), type(x._trace)))
        return x

    jax.eval_shape(transform(function), jax.ShapeDtypeStruct(shape, np.float32))
    return found[0]


_ReverseTracer, _ReverseTrace = _classes(jax.grad)
_, _StagingTrace = _classes(lambda function: function)
_BatchTracer, _ = _classes(jax.vmap, (1,))


def is_differentiated(x: object) -> bool:
    """Whether the innermost transform that traces `x` is a derivative."""
    return isinstance(x, ad.JVPTracer | _ReverseTracer)


def is_forward_mode(x: object) -> bool:
    """Whether a forward-mode derivative traces `x`. Its arguments cannot be told from what is computed from them."""
    return isinstance(x, ad.JVPTracer)


def is_gradient_input(x: Any) -> bool:
    """Whether `x` is an argument of a reverse-mode derivative, not something computed from one."""
    tangent = x.tangent if isinstance(x, _ReverseTracer) else None
    return isinstance(tangent, DynamicJaxprTracer) and tangent.parent is None


def primal_of(x: Any) -> Any:
    """`x` without the derivatives that trace it. It is concrete unless another transform traces it too."""
    while is_differentiated(x):
        x = x.primal
    return x


def is_ref(x: object) -> bool:
    return isinstance(x.aval, jax.ref.AbstractRef) if isinstance(x, Tracer) else isinstance(x, jax.Ref)


def is_live(x: object) -> bool:
    """False for a tracer whose transform has ended."""
    return not isinstance(x, Tracer) or x._trace.is_valid()


def current_trace() -> object:
    return find_top_trace(())


def trace_of(x: object) -> object:
    """The transform that traces `x`, or None for a concrete value."""
    return x._trace if isinstance(x, Tracer) else None


def outwards(trace: object) -> Iterator[object]:
    """`trace`, and each one that it runs inside."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_derivative(trace: object) -> bool:
    return isinstance(trace, ad.JVPTrace | _ReverseTrace)


def is_inside_derivative() -> bool:
    return any(map(is_derivative, outwards(current_trace())))


def staging_trace(trace: object) -> Any:
    """The innermost `jit`, `scan`, `cond` or the like around `trace`: code there runs once, to be compiled."""
    return next((each for each in outwards(trace) if isinstance(each, _StagingTrace)), None)


def without_numpy(x: jax.Array) -> jax.Array:
    """`x`, or a copy if it is a NumPy array under `vmap`, on which `custom_vjp` fails in jax 0.12."""
    inner: Any = x
    while isinstance(inner, _BatchTracer):
        inner = inner.val
    return x.copy() if inner is not x and isinstance(inner, np.ndarray) else x
