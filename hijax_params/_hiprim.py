"""The derivative rules that all our hijax primitives share.

Each of them has one operand and is an identity on its numbers, so its derivative needs no residuals.
"""

from __future__ import annotations

from typing import Any

from jax.experimental.hijax import Zero

from . import _compat


class Passthrough(_compat.HiPrim):
    """Subclasses give `expand`, `batch` and the two directions of their derivative."""

    def __init__(self, operand_type: Any, result_type: Any, **params: Any) -> None:
        self.in_avals, self.out_aval, self.params = (operand_type,), result_type, params
        super().__init__()

    def push(self, tangent: Any) -> Any:
        raise NotImplementedError

    def pull(self, cotangent: Any) -> Any:
        raise NotImplementedError

    def jvp(self, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        return self(*primals), self.linearized(None, *tangents)

    def lin(self, nonzeros: Any, x: Any) -> tuple[Any, None]:
        return self(x), None

    vjp_fwd = lin

    def linearized(self, residuals: None, tangent: Any) -> Any:
        return Zero(self.out_aval.to_tangent_aval()) if isinstance(tangent, Zero) else self.push(tangent)

    def vjp_bwd(self, residuals: None, cotangent: Any, accumulator: Any) -> None:
        self.transpose(cotangent, accumulator)

    def transpose(self, cotangent: Any, accumulator: Any) -> None:
        if not isinstance(cotangent, Zero):
            _compat.accumulate(accumulator, self.pull(cotangent))

    # jax 0.10 leaves the types out of equality, and its caches would mix up operands of different shapes.
    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.in_avals, self.out_aval, tuple(self.params.items())
