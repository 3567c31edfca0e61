"""Which axes of a weight are its inputs and its layers: as the user states them, or as a traced model shows."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from .._jax import programs
from .._jax.batching import mapped_axes_shown
from .._jax.sharding import explicit_spec
from .._jax.types import Shape, T
from .._param import Derived, Param
from .._specialize.uses import Use, deciding, same_axes, uses_in
from .._trees.reading import Reader
from .._trees.sites import Site, Sites
from ..derived._lora import WeightAxes

AxesLike = int | Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class Stated:
    """The axes that the user has passed to `lora`. None means that an argument was left out."""

    in_axes: AxesLike
    stacked: AxesLike

    def layers(self, shape: Shape) -> tuple[int, ...]:
        is_count = isinstance(self.stacked, numbers.Integral) and self.stacked >= 0  # type: ignore[operator]
        layers = _among(range(self.stacked) if is_count else () if self.stacked is None else self.stacked, shape)  # type: ignore[arg-type]
        if layers is None:
            raise ValueError(
                f"stacked={self.stacked!r} does not fit the shape {shape}. It is the number of leading axes that are "
                "layers, or a tuple of different axes."
            )
        return layers

    def inputs(self, shape: Shape) -> tuple[int, ...] | None:
        return _among(np.ravel(np.asarray(self.in_axes)).tolist(), shape)

    def axes(self, shape: Shape) -> WeightAxes:
        """With the defaults for what is not stated: no layers, and all axes but the last as inputs."""
        layers = self.layers(shape)
        own = tuple(axis for axis in range(len(shape)) if axis not in layers)
        if len(own) < 2:
            raise ValueError(
                f"the shape is {shape}{f' with {len(layers)} for layers' if layers else ''}, but an adapter needs "
                "inputs and outputs. Select only the matrices, as with '*/kernel', and train a bias or a scale with "
                "hp.unfreeze."
            )
        inputs = own[:-1] if self.in_axes is None else self.inputs(shape)
        if not (inputs and set(inputs) < set(own)):
            raise ValueError(
                f"in_axes={self.in_axes!r} does not fit the shape {shape}. Name different axes among {own}, which are "
                "those of one layer, and leave at least one for the outputs."
            )
        return WeightAxes.of(len(shape), layers, inputs)

    def allows(self, use: Use, shape: Shape) -> bool:
        return (self.in_axes is None or self.inputs(shape) == use.inputs) and (
            self.stacked is None or self.layers(shape) == use.layers
        )


def _among(axes: object, shape: Shape) -> tuple[int, ...] | None:
    """`axes` in rising order and counted from the front, or None unless they are different axes of `shape`."""
    valid = range(-len(shape), len(shape))
    if not (isinstance(axes, Sequence) and all(isinstance(x, numbers.Integral) and x in valid for x in axes)):
        return None
    found = sorted({int(axis) % len(shape) for axis in axes})
    return tuple(found) if len(found) == len(axes) else None


def traced_uses(sites: Sites[T], weights: Sequence[Site], model: Callable[[T], object]) -> dict[Hashable, list[Use]]:
    """What `model` does with each of `weights`, by its `view`. What it does with another tie counts for the target."""
    if not callable(model):
        raise TypeError(
            f"used_by is a {type(model).__name__}, but it must be a function of the tree, such as "
            "lambda params: loss(params, batch)."
        )
    first = {site.view: site for site in reversed(weights)}
    ruled = [site for site in sites.weights if site.view in first or isinstance(site.leaf, Param | Derived)]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        reader = _Replacing(sites, dict(zip(first, arrays, strict=True)))
        copy = sites.map(reader.value, ruled)  # with state of its own, so the model changes none of the caller's
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(copy)):
            copy = jax.tree.map(_filled, copy)
        return [leaf for leaf in jax.tree.leaves(model(copy)) if isinstance(leaf, jax.Array)]

    types = jax.eval_shape(lambda: [_filled(Reader(sites).value(site)) for site in first.values()])
    with mapped_axes_shown():
        return uses_in(programs.without_dead_code(jax.make_jaxpr(run)(*types)), dict(enumerate(first)))


class _Replacing(Reader):
    def __init__(self, sites: Sites[T], values: Mapping[Hashable, jax.Array]) -> None:
        super().__init__(sites)
        self._given = values

    def value(self, site: Site) -> jax.Array:
        return self._given[site.view] if site.view in self._given else _filled(super().value(site))


def _filled(leaf: Any) -> Any:
    """An array in the place of a shape."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    spec = explicit_spec(leaf)
    return jnp.zeros(leaf.shape, leaf.dtype, out_sharding=PartitionSpec(*spec) if any(spec) else None)


def is_table(uses: Sequence[Use]) -> bool:
    return any(use.kind == "lookup" for use in deciding(uses))


def agreed_use(uses: Sequence[Use], shape: Shape, stated: Stated) -> Use:
    """The one way in which a weight is used. What the user has stated chooses among several."""
    found = deciding(uses)
    by_hand = "Leave it out of `where`, or adapt it in a call without used_by, with its in_axes and stacked."
    if not found:
        raise ValueError(
            f"no result of used_by depends on a matrix product, a convolution or a lookup with this weight. {by_hand}"
        )
    if found[0].kind == "hidden":
        raise ValueError(f"used_by gives this weight to a kernel that cannot be read, {found[0]}. {by_hand}")
    if not (allowed := [use for use in found if stated.allows(use, shape)]):
        raise ValueError(f"used_by uses this weight with {found[0]}. Remove the in_axes or stacked that you passed.")
    first = min(allowed, key=lambda use: use.kind != "lookup")
    if {*first.inputs} & {*first.outputs}:
        raise ValueError(f"used_by splits an axis of this weight into inputs and outputs: {first}. {by_hand}")
    for use in allowed:
        # A table that is also the model's head has its inputs along the rows, as in PEFT.
        is_head = first.kind == "lookup" and use.kind == "product" and same_axes(shape, use.inputs, first.outputs)
        has_inputs = is_head or same_axes(shape, use.inputs, first.inputs)
        if not (has_inputs and same_axes(shape, use.layers, first.layers)):
            raise ValueError(
                f"used_by uses this weight in two ways: with {first}, and with {use}. Leave it out of `where`, or "
                "adapt it in a call of its own, with the in_axes and stacked that you mean."
            )
    return first
