"""The rule itself: a primitive that is an identity, and whose derivative is zero at held entries.

Applying it twice is harmless, and it can be applied to a tangent, because the function itself is linear.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._jax.sharding import vary_like
from .._jax.tracing import Tracer, is_differentiated
from .._jax.types import Booleans, T
from . import mask_codes

_RECORDING = contextvars.ContextVar("recording", default=False)


@contextlib.contextmanager
def recording_reads() -> Iterator[None]:
    """Inside this, each read of a Param applies its rules anew, so that a jaxpr shows them whatever surrounds it."""
    token = _RECORDING.set(True)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def is_guarded(leaf: object) -> bool:
    """Whether a read may skip the rules, because `leaf` traces a derivative and so met them when it was put in."""
    return is_differentiated(leaf) and not _RECORDING.get()


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A mask as a parameter of the primitive. As an operand it would be one more constant of each program."""

    trainable: np.ndarray

    def __repr__(self) -> str:
        return f"bool{list(self.trainable.shape)}"


EVERYTHING = Known(np.zeros((), bool))

hold_p = Primitive("hold")


def hold(x: T, trainable: Booleans | None) -> T:
    """Return `x`, with no derivative where `trainable` is False. None stands for "all trainable".

    The codes of a dynamic mask may stand for the booleans. Only the derivative looks at them: in a tree of tangents
    they are tangents too, and comparing them could not be transposed.
    """
    if trainable is None or not isinstance(x, Tracer):
        return x
    if not isinstance(trainable, Tracer) and trainable.ndim == 0 and trainable.dtype == bool:
        return x if trainable else hold_p.bind(x, known=EVERYTHING)
    if isinstance(trainable, np.ndarray):
        return hold_p.bind(x, known=Known(np.asarray(_as_booleans(trainable))))
    return hold_p.bind(vary_like(x, jax.typeof(trainable)), trainable, known=None)


def trainable_under(*mask: jax.Array, known: Known | None) -> Booleans:
    """The entries that an equation of the primitive lets train, from its further operands and its parameters."""
    return _as_booleans(*mask) if known is None else known.trainable


def _as_booleans(mask: Booleans) -> Booleans:
    return mask if mask.dtype == bool else mask_codes.trainable(mask)  # type: ignore[arg-type]


def select(trainable: Booleans | bool | None, x: jax.Array, fill: float = 0.0) -> jax.Array:
    """`x` at trainable entries and `fill` elsewhere. Multiplying instead would let NaN through."""
    return x if trainable is None else jnp.where(trainable, x, jnp.asarray(fill, x.dtype))


def _jvp(primals: list[jax.Array], tangents: list[Any], *, known: Known | None) -> tuple[jax.Array, object]:
    result, tangent = hold_p.bind(*primals, known=known), tangents[0]
    if isinstance(tangent, ad.Zero):
        return result, tangent
    if known is None and primals[1].dtype != bool and not isinstance(tangents[1], ad.Zero):
        # Guarding stops the derivative of the codes. These still have one, so no guard has checked them for it.
        tangent = mask_codes.checked(tangent, primals[1], may_be_gradient=True)
    return result, select(trainable_under(*primals[1:], known=known), tangent)


def _batch(operands: list[jax.Array], axes: list[int | None], *, known: Known | None) -> tuple[jax.Array, int]:
    """With the batch first, a mask still lines up with the last axes."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    x, *masks = operands
    x = batching.bdim_at_front(x, axes[0], size)
    if masks and axes[1] is not None:
        mask = jnp.moveaxis(masks[0], axes[1], 0)
        masks = [jnp.expand_dims(mask, range(1, 1 + x.ndim - mask.ndim))]
    return hold_p.bind(vary_like(x, *map(jax.typeof, masks)), *masks, known=known), 0


hold_p.def_impl(lambda x, *mask, known: x)
hold_p.def_abstract_eval(lambda x, *mask, known: x)
mlir.register_lowering(hold_p, lambda context, x, *mask, known: [x])
ad.primitive_jvps[hold_p] = _jvp
ad.primitive_transposes[hold_p] = lambda cotangent, x, *mask, known: [cotangent, *[None] * len(mask)]
batching.primitive_batchers[hold_p] = _batch


_refuse_p = Primitive("refuse_derivative")


def refuse_derivative(x: T, message: str, error: type[Exception] = TypeError) -> T:
    """Return `x`. A derivative that reaches it, now or later, raises `error(message)`."""
    return _refuse_p.bind(x, message=message, error=error) if isinstance(x, Tracer) else x


def _refuse(primals: list[Any], tangents: list[object], *, message: str, error: type[Exception]) -> tuple[Any, object]:
    if not isinstance(tangents[0], ad.Zero):
        raise error(message)
    return refuse_derivative(primals[0], message, error), tangents[0]


_refuse_p.def_impl(lambda x, **params: x)
_refuse_p.def_abstract_eval(lambda x, **params: x)
mlir.register_lowering(_refuse_p, lambda context, x, **params: [x])
ad.primitive_jvps[_refuse_p] = _refuse
ad.primitive_transposes[_refuse_p] = lambda cotangent, x, **params: _refuse([x], [None], **params)
batching.defvectorized(_refuse_p)
