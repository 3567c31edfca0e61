"""The derivative rules that all our hijax primitives share.

Each has one operand and is an identity on its numbers. Its derivative needs no residuals, and is its own transpose.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
from jax.core import AbstractValue
from jax.experimental import hijax
from jax.experimental.hijax import Zero

HiPrim: Any = getattr(hijax, "HiPrim", None) or getattr(hijax, "VJPHiPrimitive")  # noqa: B009
HiType: Any = hijax.HiType  # its annotations allow no tangent that is an ordinary array

PRIVATE_ARRAY_METHODS = ("_split",)  # `jacrev` calls these on the leaves of a gradient


class Passthrough(HiPrim):
    """Subclasses give `expand`, `batch`, and their derivative as `push`."""

    def __init__(self, operand_type: AbstractValue, result_type: AbstractValue, **params: Hashable) -> None:
        self.in_avals, self.out_aval, self.params = (operand_type,), result_type, params
        super().__init__()

    def jvp(self, primals: tuple[jax.Array], tangents: tuple[jax.Array | Zero]) -> tuple[jax.Array, jax.Array | Zero]:
        return self(*primals), self.linearized(None, *tangents)

    def lin(self, nonzeros: tuple[bool], x: jax.Array) -> tuple[jax.Array, None]:
        return self(x), None

    vjp_fwd = lin

    def linearized(self, residuals: None, tangent: jax.Array | Zero) -> jax.Array | Zero:
        return Zero(self.out_aval.to_tangent_aval()) if isinstance(tangent, Zero) else self.push(tangent)

    def vjp_bwd(self, residuals: None, cotangent: jax.Array | Zero, accumulator: object) -> None:
        self.transpose(cotangent, accumulator)

    def transpose(self, cotangent: jax.Array | Zero, accumulator: object) -> None:
        if not isinstance(cotangent, Zero) and hasattr(accumulator, "accum"):
            accumulator.accum(self.push(cotangent))

    # jax 0.10 leaves the types out of equality, and its caches would mix up operands of different shapes.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Passthrough) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return type(self), self.in_avals, self.out_aval, tuple(self.params.items())
