"""An adapted weight: its function, how its parts line up with the weight's axes, and how those parts are made.

The parts have their axes of layers where the weight has them, so whatever slices the weight's layers slices theirs.
One function must therefore be right for a stack and for each layer of it, and no field counts the layers.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import zlib
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import Spec, placed_like, spec_of
from .._jax.types import Shape
from .._param import Derived, Param, Tie, refs_of
from .._rules.formula import Formula
from .._trees.reading import Reader
from .._trees.sites import Site, Sites

Array = TypeVar("Array", jax.Array, np.ndarray)


class WeightAxes(NamedTuple):
    """What each axis of a weight is for. All three are in rising order, and none is negative."""

    layers: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, ndim: int, layers: tuple[int, ...], inputs: tuple[int, ...]) -> WeightAxes:
        return cls(layers, inputs, tuple(axis for axis in range(ndim) if axis not in (*layers, *inputs)))

    @property
    def layers_lead(self) -> bool:
        return self.layers == tuple(range(len(self.layers)))

    def order_in(self, ndim: int) -> list[int]:
        """The axes of a part, with those of the layers first. A part that is too short has them at its end."""
        layers = [min(axis, ndim - len(self.layers) + i) for i, axis in enumerate(self.layers)]
        return [*layers, *(axis for axis in range(ndim) if axis not in layers)]

    def layers_first(self, part: Array) -> Array:
        """A part as it would be if the layers were the weight's first axes."""
        return part.transpose(self.order_in(part.ndim))

    def layers_back(self, part: Array) -> Array:
        """The inverse of `layers_first`."""
        return part.transpose(np.argsort(self.order_in(part.ndim)).tolist())

    def sizes(self, shape: Shape) -> tuple[Shape, int, int]:
        """The shape of the layers, and how many inputs and outputs each has."""
        inputs, outputs = (math.prod(shape[axis] for axis in side) for side in (self.inputs, self.outputs))
        return tuple(shape[axis] for axis in self.layers), inputs, outputs

    def length_shape(self, shape: Shape) -> Shape:
        """The shape of DoRA's `length`. Unless the layers lead, a 1 where `b` has the rank keeps them in place."""
        layers, _, outputs = self.sizes(shape)
        if self.layers_lead:
            return (*layers, outputs)
        return tuple((*layers, 1, outputs)[axis] for axis in np.argsort(self.order_in(len(layers) + 2)))

    def as_rows(self, length: jax.Array, shape: Shape) -> jax.Array:
        """DoRA's `length` as layers by 1 by outputs."""
        layers, _, outputs = self.sizes(shape)
        return self.layers_first(length).reshape(*layers, 1, outputs)

    def as_length(self, rows: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of `as_rows`."""
        return self.layers_back(rows).reshape(self.length_shape(shape))

    def spread(self, matrices: jax.Array, shape: Shape) -> jax.Array:
        """From layers by inputs by outputs to the axes of a weight of this shape."""
        order = (*self.layers, *self.inputs, *self.outputs)
        return matrices.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    def per_output(self, length: jax.Array, shape: Shape) -> jax.Array:
        """DoRA's `length` with the axes of a weight of this shape, and size 1 along its inputs."""
        thin = tuple(1 if axis in self.inputs else size for axis, size in enumerate(shape))
        return self.spread(self.layers_first(length), thin)


@dataclasses.dataclass(frozen=True)
class Lora(Formula, name="lora"):
    """`base + alpha / rank * a @ b`. For each layer `a` is inputs by rank and `b` is rank by outputs.

    Two more parts are optional. `mask` has the weight's shape, and the change is zero wherever it is. `length` makes
    it DoRA: the weights of each output are scaled to that length, and their norm counts as a constant in derivatives.

    Attributes:
        in_axes: the inputs among the axes of one layer, counted from the end.
        layer_axes: the axes of layers in the whole stack. Empty if they are its first, however many those are.
        inputs_from: how `hp.lora` knew the inputs: "default", "given", or the use that `used_by` showed, which is
            "product", "lookup", "lookup and product" (a table that is also the head) or "grouped" (a convolution in
            groups). Empty if that was not recorded.
        default_layers: whether it assumed that there are no layers. This and `inputs_from` say nothing about the
            value, so equality ignores them.
    """

    alpha: float
    in_axes: tuple[int, ...]
    layer_axes: tuple[int, ...] = ()
    inputs_from: str = dataclasses.field(default="", compare=False, repr=False)
    default_layers: bool = dataclasses.field(default=False, compare=False, repr=False)

    fixed_part = "mask"  # no mask or index for the whole weight releases it

    @classmethod
    def along(cls, axes: WeightAxes, alpha: float, inputs_from: str = "given", default_layers: bool = False) -> Lora:
        own = sorted((*axes.inputs, *axes.outputs))
        in_axes = tuple(own.index(axis) - len(own) for axis in axes.inputs)
        return cls(float(alpha), in_axes, () if axes.layers_lead else axes.layers, inputs_from, default_layers)

    def axes(self, shape: Shape, a_shape: Shape) -> WeightAxes:
        """The axes of a weight of this shape. Any layers that were stacked onto it since it was adapted come first."""
        count = len(a_shape) - 2
        if 0 < count < len(self.layer_axes):
            raise ValueError(
                f"this adapter has layers along the axes {self.layer_axes}, and cannot tell which of them were sliced "
                "away. Call hp.unwrap in the loss, or use hp.specialize(loss)."
            )
        added = count - len(self.layer_axes)
        layers = (*range(added), *(axis + added for axis in self.layer_axes)) if count else ()
        own = [axis for axis in range(len(shape)) if axis not in layers]
        fits = len(own) > len(self.in_axes) and -len(own) <= min(self.in_axes) and len(own) + count == len(shape)
        axes = WeightAxes.of(len(shape), layers, tuple(own[axis] for axis in self.in_axes) if fits else ())
        stack, inputs, _ = axes.sizes(shape) if fits else ((), 0, 0)
        if not fits or tuple(a_shape[axis] for axis in axes.order_in(len(a_shape))[:-1]) != (*stack, inputs):
            raise _misfit(a_shape, shape)
        return axes

    def layers_of(self, a: Param, base: Param | Derived, **others: Param) -> tuple[int, ...]:
        return self.axes(base.shape, a.shape).layers

    def rank(self, shape: Shape, a_shape: Shape) -> int:
        return a_shape[self.axes(shape, a_shape).order_in(len(a_shape))[-1]]

    def __call__(
        self,
        a: jax.Array,
        b: jax.Array,
        base: jax.Array,
        length: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        value = self._direction(a, b, base, mask)
        if length is not None:
            axes = self.axes(base.shape, a.shape)
            norm = jnp.linalg.vector_norm(jax.lax.stop_gradient(value), axis=axes.inputs, keepdims=True)
            with jax.numpy_dtype_promotion("standard"):
                value = value * gain(axes.per_output(length, base.shape), norm)
        return value.astype(base.dtype)

    def _direction(self, a: jax.Array, b: jax.Array, base: jax.Array, mask: jax.Array | None) -> jax.Array:
        """The base plus the change, in the wider of their dtypes."""
        if base.dtype.itemsize < 2:
            raise TypeError(
                f"a base of {base.dtype} would round an adapter's change away. Cast it to bfloat16 or wider, and "
                "then call hp.quantize, which stores it in as few bytes."
            )
        axes = self.axes(base.shape, a.shape)
        (layers, _, outputs), rank = axes.sizes(base.shape), self.rank(base.shape, a.shape)
        if b.ndim != a.ndim or axes.layers_first(b).shape != (*layers, rank, outputs):
            raise _misfit(b.shape, base.shape)
        change = jnp.matmul(axes.layers_first(a), axes.layers_first(b), precision="highest")
        change = self.alpha / rank * axes.spread(change, base.shape)
        with jax.numpy_dtype_promotion("standard"):
            return base + (change if mask is None else jnp.where(mask != 0, change, 0))

    def starting_length(self, a: jax.Array, b: jax.Array, base: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """The `length` with which DoRA has the value that plain LoRA has."""
        axes = self.axes(base.shape, a.shape)
        norm = jnp.linalg.vector_norm(self._direction(a, b, base, mask), axis=axes.inputs, keepdims=True)
        return axes.as_length(axes.as_rows(norm, base.shape), base.shape).astype(a.dtype)

    def parts_for(self, value: jax.Array) -> dict[str, jax.Array]:
        return {"base": value}


def _misfit(factor: Shape, base: Shape) -> ValueError:
    return ValueError(
        f"an adapter's factor of shape {factor} does not fit its base of shape {base}. Slice, stack or map "
        "all its parts along the same axis of layers, which hp.lora finds with used_by= or takes as stacked=."
    )


def gain(length: jax.Array, norm: jax.Array) -> jax.Array:
    """What DoRA multiplies the weights of an output by. Those that are all zero stay as they are."""
    return jnp.where(norm == 0, 1, length / jnp.where(norm == 0, 1, norm))


def formula_of(weight: Derived) -> Lora:
    assert isinstance(weight.fn, Lora)
    return weight.fn


def axes_of(weight: Derived) -> WeightAxes:
    """The axes of an adapted weight."""
    return formula_of(weight).axes(weight.shape, weight.parts["a"].shape)


def is_factor(site: Site) -> bool:
    """Whether `site` is a part of an adapter other than its base."""
    owner = site.owner.leaf if site.owner else None
    return owner is not None and isinstance(owner.fn, Lora) and site.leaf is not owner.parts["base"]


def length_at_start(reader: Reader, site: Site) -> jax.Array:
    """The length with which the DoRA weight at `site` has the value of plain LoRA."""
    parts = {name: reader.value(reader.part(site, name)) for name in site.leaf.parts if name != "length"}
    return formula_of(site.leaf).starting_length(**parts)


def is_untrained(reader: Reader, site: Site) -> jax.Array:
    """Whether the DoRA weight at `site` is as `hp.lora` made it, and so has the value of its base."""
    length, b = (site.leaf.parts[name].value for name in ("length", "b"))
    return ~b.any() & jnp.allclose(length, length_at_start(reader, site), atol=0)


def unpruned_entries(param: Param) -> jax.Array:
    """False where `param`, which has a mask, is pruned: masked out and zero."""
    assert param.mask is not None
    return jnp.where(param.mask, True, param.value != 0)


def key_for(key: jax.Array, path: str) -> jax.Array:
    """The key for one weight's factors. It follows from the path, so that adapting more weights changes no others."""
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
    params = {name: Param(x, storage="ref" if refs_of(numbers) else "array") for name, x in parts.items()}
    if "mask" in params:  # a mask of its own goes on holding this part after the whole weight is released
        params["mask"] = params["mask"].replace(frozen=True, mask=False)
    return Derived(formula, base=base, **params)


def _specs(axes: WeightAxes, weight: Spec) -> dict[str, Spec]:
    """How each part is split over the devices, given how the weight is."""

    def factor(matrix: Spec) -> Spec:
        spec = (*(weight[axis] for axis in axes.layers), *matrix)
        return tuple(spec[axis] for axis in np.argsort(axes.order_in(len(spec))))

    a, b = factor((weight[axes.inputs[0]], None)), factor((None, weight[axes.outputs[0]]))
    return {"a": a, "b": b, "length": (*b[:-2], b[-1]) if axes.layers_lead else b, "mask": weight}
