"""Our own quantized weights, as the source for a tree that has a plain weight there, or codes of another kind."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ....derived import Quantized
from ...tensors import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnTensor(Tensor):
    formula: Quantized
    parts: Mapping[str, Tensor]

    @classmethod
    def of(cls, formula: Quantized, parts: Mapping[str, Tensor]) -> OwnTensor:
        def fetch() -> jax.Array:
            return formula(**{name: jnp.asarray(part.fetch()) for name, part in parts.items()})

        value = jax.eval_shape(formula, **{name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in parts.items()})
        return cls(value.dtype.name, value.shape, fetch, formula=formula, parts=parts)
