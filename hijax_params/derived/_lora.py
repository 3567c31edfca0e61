"""Low-rank adapters: a frozen weight plus the product of two small factors."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.dtypes import is_integers
from .._jax.sharding import Spec, placed_like, spec_of
from .._jax.types import Shape, T
from .._param import Derived, Param, refs_of
from .._rules.formula import Formula
from .._trees import frameworks, selection
from .._trees.sites import Site, Sites, Where


@dataclasses.dataclass(frozen=True)
class Lora(Formula, name="lora"):
    """`base + alpha / rank * a @ b`. The factors are matrices, after any axes of layers, whatever the shape of `base`.

    `in_axes` count from the end, so they stay right when `scan` or `vmap` takes the layers apart.
    """

    alpha: float
    in_axes: tuple[int, ...]

    def out_axes(self, ndim: int) -> tuple[int, ...]:
        """The other axes of one layer's weight, which has `ndim` of them."""
        return tuple(axis for axis in range(-ndim, 0) if axis not in self.in_axes)

    def __call__(self, a: jax.Array, b: jax.Array, base: jax.Array) -> jax.Array:
        axes = (*self.in_axes, *self.out_axes(base.ndim - a.ndim + 2))
        flat = jnp.matmul(a, b, precision="highest")
        change = flat.reshape(*a.shape[:-2], *(base.shape[axis] for axis in axes))
        return self._sum(base, jnp.moveaxis(change, range(-len(axes), 0), axes), a)

    def _sum(self, base: jax.Array, change: jax.Array, a: jax.Array | Param) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            return (base + self.alpha / a.shape[-1] * change).astype(base.dtype)

    def _factors(self, a: Param, b: Param, base: Param | Derived) -> tuple[jax.Array, jax.Array] | None:
        """For a matrix, the two whose product is the change."""
        if base.ndim != 2:
            return None
        return (a.value, b.value) if self.in_axes == (-2,) else (b.T, a.T)

    def take(self, index: object, a: Param, b: Param, base: Param | Derived) -> jax.Array | None:
        factors = self._factors(a, b, base) if is_integers(index) else None
        return factors and self._sum(base[index], jnp.asarray(factors[0])[index] @ factors[1], a)

    def matmul(self, x: jax.Array, a: Param, b: Param, base: Param | Derived) -> jax.Array | None:
        factors = self._factors(a, b, base)
        return factors and self._sum(base @ x, factors[0] @ (factors[1] @ _widened(x, a)), a)

    def rmatmul(self, x: jax.Array, a: Param, b: Param, base: Param | Derived) -> jax.Array | None:
        factors = self._factors(a, b, base)
        return factors and self._sum(x @ base, _widened(x, a) @ factors[0] @ factors[1], a)

    def parts_for(self, value: jax.Array) -> dict[str, jax.Array]:
        return {"base": value}


def _widened(x: jax.Array, factor: Param) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return x.astype(jnp.promote_types(x.dtype, factor.dtype))


def lora(
    tree: T,
    where: Where,
    *,
    rank: int,
    key: jax.Array,
    alpha: float | None = None,
    in_axes: int | Sequence[int] | None = None,
    stacked: int = 0,
) -> T:
    """Return `tree` with each selected weight as `base + alpha / rank * a @ b`. Other leaves stay as they were.

    `base` is the weight, frozen. `a` (inputs by rank) is random and `b` (rank by outputs) is zero, so the model starts
    equal to the base. Both are float32 or wider, and are sharded as the weight is.

    Args:
        alpha: `rank` by default.
        in_axes: the weight's input axes. By default all but the last, as in Flax and Haiku; pass -1 for PyTorch's and
            Equinox's layout.
        stacked: how many leading axes are layers, each of which gets its own factors.

    >>> params = hp.lora({"w": jnp.ones((4, 3))}, "w", rank=2, key=jax.random.key(0))
    >>> print({name: part.shape for name, part in params["w"].parts.items()}, hp.summary(params).trainable)
    {'a': (4, 2), 'b': (2, 3), 'base': (4, 3)} 14
    """

    def adapted(site: Site) -> Derived:
        _check(site, rank, alpha, stacked)
        base = copy.copy(site.leaf) if isinstance(site.leaf, Derived) else site.param.replace(frozen=True)
        if isinstance(base, Derived) and not site.is_tie:  # a tie goes on following its target
            base.frozen = True
        formula = Lora(float(rank if alpha is None else alpha), _input_axes(in_axes, base.shape, stacked))
        inputs, outputs = formula.in_axes, formula.out_axes(base.ndim - stacked)
        layers, (fan_in, fan_out) = (
            base.shape[:stacked],
            (math.prod(base.shape[i] for i in x) for x in (inputs, outputs)),
        )
        dtype = base.dtype if base.itemsize >= 4 else jnp.dtype(jnp.float32)
        its_key, limit = key_for(key, site.path), max(fan_in, 1) ** -0.5  # the range is PEFT's
        a = jax.random.uniform(its_key, (*layers, fan_in, rank), jnp.finfo(dtype).dtype, -limit, limit).astype(dtype)
        b = jnp.zeros((*layers, rank, fan_out), dtype)

        numbers = max(_params_in(base), key=lambda param: param.size, default=None)
        if numbers is None or numbers.shape != base.shape:
            return Derived(formula, a=a, b=b, base=base)
        spec: Spec = spec_of(numbers.raw)
        a = placed_like(a, (*spec[:stacked], spec[inputs[0]], None), numbers.raw)
        b = placed_like(b, (*spec[:stacked], None, spec[outputs[0]]), numbers.raw)
        factors = {name: Param(x, storage="ref" if refs_of(numbers) else "array") for name, x in (("a", a), ("b", b))}
        return Derived(formula, base=base, **factors)

    sites = Sites(tree)
    return frameworks.linked(sites.map(adapted, selection.weights(sites, where)))


def key_for(key: jax.Array, path: str) -> jax.Array:
    """By path, so that adapting more weights leaves the factors of the others as they were."""
    return jax.random.fold_in(key, zlib.crc32(path.encode(errors="replace")))


def _params_in(weight: Param | Derived) -> list[Param]:
    return [site.leaf for site in Sites(weight).parameters]


def _check(site: Site, rank: int, alpha: float | None, stacked: int) -> None:
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or rank < 1:
        raise ValueError(f"rank={rank!r}, but an adapter's rank is a whole number of at least 1.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and math.isfinite(alpha) and alpha):
        raise ValueError(f"alpha={alpha!r}, but it must be a finite number other than zero, or None for the rank.")
    if not isinstance(stacked, numbers.Integral) or stacked < 0:
        raise ValueError(f"stacked={stacked!r}, but it is the number of leading axes that are layers: 0, 1, ...")
    if any(isinstance(each.leaf.fn, Lora) for each in (*site.owners, *Sites(site.leaf).derived)):
        raise ValueError("this weight is adapted already. Leave it out of `where`, or call hp.merge on it first.")
    if len(shape := np.shape(site.leaf)) - stacked < 2:
        raise ValueError(
            f"the shape is {shape}{f' with {stacked} for layers' if stacked else ''}, but an adapter needs inputs and "
            "outputs. Select only the matrices, as with '*/kernel', and train a bias or a scale with hp.unfreeze."
        )


def _input_axes(in_axes: int | Sequence[int] | None, shape: Shape, stacked: int) -> tuple[int, ...]:
    layer = range(stacked - len(shape), 0)
    given = layer[:-1] if in_axes is None else np.atleast_1d(in_axes).tolist()
    axes = sorted({axis - len(shape) if axis >= 0 else axis for axis in given})
    if not (0 < len(axes) == len(given) < len(layer) and all(axis in layer for axis in axes)):
        raise ValueError(
            f"in_axes={in_axes!r} does not fit the shape {shape}. Name different axes from {stacked} on, which are "
            "those of one layer, and leave at least one for the outputs."
        )
    return tuple(axes)
