"""Making an adapted weight: its first factors, and the Params that hold its parts."""

from __future__ import annotations

import copy
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import Spec, placed_like, spec_of
from .._param import Derived, Param, Tie, refs_of
from .._trees.sites import Sites
from ._low_rank import Lora, WeightAxes


def key_for(key: jax.Array, path: str) -> jax.Array:
    """By path, so that adapting more weights leaves the factors of the others as they were."""
    return jax.random.fold_in(key, zlib.crc32(path.encode(errors="replace")))


def initial_factors(axes: WeightAxes, base: Param | Derived, rank: int, key: jax.Array) -> dict[str, jax.Array]:
    layers, inputs, outputs = axes.sizes(base.shape)
    dtype = base.dtype if base.itemsize >= 4 else jnp.dtype(jnp.float32)
    limit = max(inputs, 1) ** -0.5  # the range is PEFT's
    a = jax.random.uniform(key, (*layers, inputs, rank), jnp.finfo(dtype).dtype, -limit, limit).astype(dtype)
    return {"a": axes.layers_back(a), "b": axes.layers_back(jnp.zeros((*layers, rank, outputs), dtype))}


def adapter(formula: Lora, weight: Param | Derived, parts: dict[str, jax.Array]) -> Derived:
    """`weight` as the frozen base of these other parts, which are sharded and stored as its numbers are."""
    base = copy.copy(weight) if isinstance(weight, Derived) else weight.replace(frozen=True)
    if isinstance(base, Derived) and not isinstance(base.fn, Tie):  # a tie goes on following its target
        base.frozen = True
    numbers = max((site.leaf for site in Sites(base).parameters), key=lambda param: param.size, default=None)
    if numbers is not None and numbers.ndim == base.ndim:
        specs = _specs(formula.axes(base.shape, parts["a"].shape), spec_of(numbers.raw))
        parts = {name: placed_like(x, specs[name], numbers.raw) for name, x in parts.items()}
    storage = "ref" if refs_of(numbers) else "array"
    params = {name: Param(x, storage=storage) for name, x in parts.items()}
    if "mask" in params:  # a mask of its own goes on holding this part after the whole weight is released
        params["mask"] = params["mask"].replace(frozen=True, mask=False)
    return Derived(formula, base=base, **params)


def _specs(axes: WeightAxes, weight: Spec) -> dict[str, Spec]:
    def factor(rows: object, columns: object) -> Spec:
        spec = (*(weight[axis] for axis in axes.layers), rows, columns)
        return tuple(spec[axis] for axis in np.argsort(axes.order_in(len(spec))))

    a, b = factor(weight[axes.inputs[0]], None), factor(None, weight[axes.outputs[0]])
    return {"a": a, "b": b, "length": (*b[:-2], b[-1]) if axes.layers_lead else b, "mask": weight}
