"""`lora`: putting low-rank adapters on the weights of a tree."""

from __future__ import annotations

import copy
import math
import numbers
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import Spec, placed_like, spec_of
from .._jax.tracing import Tracer
from .._jax.types import Shape, T
from .._param import Derived, Param, Tie, like, refs_of
from .._trees import frameworks, selection
from .._trees.reading import Reader
from .._trees.sites import Site, Sites, Where
from ._low_rank import Lora, WeightAxes


def lora(
    tree: T,
    where: Where,
    *,
    rank: int,
    key: jax.Array,
    alpha: float | None = None,
    dora: bool = False,
    in_axes: int | Sequence[int] | None = None,
    stacked: int | Sequence[int] | None = None,
) -> T:
    """Return `tree` with each selected weight as `base + alpha / rank * a @ b`. Other leaves stay as they were.

    `base` is the weight, frozen. `a` (inputs by rank) is random and `b` (rank by outputs) is zero, so the model starts
    equal to the base. Both are float32 or wider, and are sharded as the weight is. A pruned weight gets a further part,
    `mask`, and keeps its zeros.

    Args:
        alpha: `rank` by default.
        dora: also train the `length` of each output's weights, with the gradient that PEFT's DoRA has.
        in_axes: the weight's input axes. By default all but the last, as in Flax and Haiku; pass -1 for PyTorch's and
            Equinox's layout.
        stacked: how many leading axes are layers, or a tuple of the axes that are. Each layer gets its own factors.

    >>> params = hp.lora({"w": jnp.ones((4, 3))}, "w", rank=2, key=jax.random.key(0))
    >>> print({name: part.shape for name, part in params["w"].parts.items()}, hp.summary(params).trainable)
    {'a': (4, 2), 'b': (2, 3), 'base': (4, 3)} 14
    """

    def adapted(site: Site) -> Derived:
        _check(site, rank, alpha)
        axes = _stated_axes(np.shape(site.leaf), in_axes, stacked)
        inputs_from = "default" if in_axes is None else "given"
        formula = Lora.along(axes, rank if alpha is None else alpha, inputs_from, stacked is None)
        weight = site.leaf if isinstance(site.leaf, Derived) else site.param
        parts = initial_factors(axes, weight, rank, key_for(key, site.path))
        if (kept := _unpruned(site, sites)) is not None:
            parts["mask"] = kept.astype(jnp.bfloat16)
        if dora:
            value = Reader(sites).value(site)
            if isinstance(value, jax.ShapeDtypeStruct):
                parts["length"] = jax.ShapeDtypeStruct(axes.length_shape(weight.shape), parts["a"].dtype)
            else:
                parts["length"] = formula.starting_length(base=jnp.asarray(value), **parts)
        return adapter(formula, weight, parts)

    sites = Sites(tree)
    return frameworks.linked(sites.map(adapted, selection.weights(sites, where)))


def key_for(key: jax.Array, path: str) -> jax.Array:
    """By path, so that adapting more weights leaves the factors of the others as they were."""
    return jax.random.fold_in(key, zlib.crc32(path.encode(errors="replace")))


def _check(site: Site, rank: int, alpha: float | None) -> None:
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or rank < 1:
        raise ValueError(f"rank={rank!r}, but an adapter's rank is a whole number of at least 1.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and math.isfinite(alpha) and alpha):
        raise ValueError(f"alpha={alpha!r}, but it must be a finite number other than zero, or None for the rank.")
    if any(isinstance(each.leaf.fn, Lora) for each in (*site.owners, *Sites(site.leaf).derived)):
        raise ValueError("this weight is adapted already. Leave it out of `where`, or call hp.merge on it first.")


def _stated_axes(shape: Shape, in_axes: int | Sequence[int] | None, stacked: int | Sequence[int] | None) -> WeightAxes:
    count = stacked or 0
    layers = _among(range(count) if isinstance(count, numbers.Integral) and count >= 0 else count, shape)  # type: ignore[operator]
    if layers is None:
        raise ValueError(
            f"stacked={stacked!r} does not fit the shape {shape}. It is the number of leading axes that are layers, "
            "or a tuple of different axes."
        )
    own = tuple(axis for axis in range(len(shape)) if axis not in layers)
    if len(own) < 2:
        raise ValueError(
            f"the shape is {shape}{f' with {len(layers)} for layers' if layers else ''}, but an adapter needs inputs "
            "and outputs. Select only the matrices, as with '*/kernel', and train a bias or a scale with hp.unfreeze."
        )
    inputs = own[:-1] if in_axes is None else _among(np.atleast_1d(in_axes).tolist(), shape)
    if not (inputs and set(inputs) < set(own)):
        raise ValueError(
            f"in_axes={in_axes!r} does not fit the shape {shape}. Name different axes among {own}, which are "
            "those of one layer, and leave at least one for the outputs."
        )
    return WeightAxes.of(len(shape), layers, inputs)


def _among(axes: object, shape: Shape) -> tuple[int, ...] | None:
    """`axes` in rising order and counted from the front, or None unless they are different axes of `shape`."""
    valid = range(-len(shape), len(shape))
    if not (isinstance(axes, Sequence) and all(isinstance(x, numbers.Integral) and x in valid for x in axes)):
        return None
    found = sorted({int(axis) % len(shape) for axis in axes})
    return tuple(found) if len(found) == len(axes) else None


def initial_factors(axes: WeightAxes, base: Param | Derived, rank: int, key: jax.Array) -> dict[str, jax.Array]:
    layers, inputs, outputs = axes.sizes(base.shape)
    dtype = base.dtype if base.itemsize >= 4 else jnp.dtype(jnp.float32)
    limit = max(inputs, 1) ** -0.5  # the range is PEFT's
    a = jax.random.uniform(key, (*layers, inputs, rank), jnp.finfo(dtype).dtype, -limit, limit).astype(dtype)
    return {"a": axes.layers_back(a), "b": axes.layers_back(jnp.zeros((*layers, rank, outputs), dtype))}


def _unpruned(site: Site, sites: Sites[T]) -> jax.Array | None:
    """False where the weight is pruned, which is masked out and zero. None if it is known to be so nowhere."""
    if site.is_tie and any(other.path == site.tied_to for other in (*sites.parameters, *sites.derived)):
        kept = _unpruned(Reader(sites).target(site), sites)
        return None if kept is None else site.leaf.fn.apply(kept.astype(jnp.float32)) != 0
    param = site.leaf
    if not isinstance(param, Param) or param.mask is None or isinstance(like(param), jax.ShapeDtypeStruct):
        return None
    kept = jnp.where(param.mask, True, param.value != 0)
    return kept if isinstance(kept, Tracer) or not kept.all() else None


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
