"""Tracing so that the program shows which axes `vmap` has mapped.

JAX turns a mapped axis of one operand of a product into an ordinary one, so mapped experts that share their input
look like the heads of one weight. If the other operand is mapped too, the axis is a batch axis of the product.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import primitives
from jax.interpreters import batching

_IS_ON = contextvars.ContextVar("mapped_axes_shown", default=False)  # other threads get the stock rules
_LOCK = threading.RLock()
# The operands that may be weights. A convolution's is its second.
_WEIGHTS = {primitives.dot_general_p: (0, 1), primitives.conv_general_dilated_p: (1,)}


def _mapping_both(
    stock: Callable[..., object],
    weights: Sequence[int],
    axis: Any,
    operands: Sequence[jax.Array],
    mapped: Sequence[int | None],
    **params: object,
) -> object:
    if _IS_ON.get() and any(mapped[i] is not None for i in weights):
        pairs = zip(operands, mapped, strict=True)
        operands = [batching.bdim_at_front(x, at, axis.size, axis.explicit_mesh_axis) for x, at in pairs]
        mapped = (0, 0)
    return stock(axis, operands, mapped, **params)


@contextlib.contextmanager
def mapped_axes_shown() -> Iterator[None]:
    """For a trace that is only read. The metadata keeps its programs apart from all others in JAX's caches."""
    rules = batching.fancy_primitive_batchers
    with _LOCK, set_xla_metadata(mapped_axes_shown=True):
        stock, token = {primitive: rules[primitive] for primitive in _WEIGHTS}, _IS_ON.set(True)
        rules.update({key: functools.partial(_mapping_both, stock[key], _WEIGHTS[key]) for key in stock})
        try:
            yield
        finally:
            rules.update(stock)
            _IS_ON.reset(token)
