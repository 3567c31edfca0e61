"""DoRA: an adapted weight times a gain for each output, which is its length over its norm.

The norms have no derivative, so they are computed once, before the program. No loop or `checkpoint` in it repeats that.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import explicit_spec
from .._jax.types import Shape
from ..derived._lora import Lora, WeightAxes, gain
from .adapted import Adapted, adapted
from .moves import DynamicSlice, Move, Reshape, Transpose
from .nodes import node
from .products import widest
from .scaled import Scaled
from .structure import Structure, Value, dense, moved_or_computed, trained_layers


@node
class Gain(Structure):
    """`length / norm`. The division is deferred, so that the layers in which `length` is held are still known."""

    length: Value
    norm: jax.Array

    @property
    def shape(self) -> Shape:
        return self.norm.shape

    @property
    def is_free(self) -> bool:
        return True

    def dense(self) -> jax.Array:
        return gain(dense(self.length).astype(self.norm.dtype), self.norm)

    def moved(self, move: Move) -> Gain:
        return Gain(moved_or_computed(self.length, move), move.on(self.norm))

    def trained_layers(self) -> list[np.ndarray]:
        return trained_layers(self.shape[0], self.length)


def dora(formula: Lora, length: Value, **parts: Value) -> Scaled:
    direction = adapted(formula, **parts)
    axes = formula.axes(direction.shape, parts["a"].shape)
    order = (*axes.layers, *axes.inputs, *axes.outputs)
    moves = (
        Transpose(tuple(axes.order_in(len(length.shape)))),
        Reshape(tuple(1 if axis in axes.inputs else direction.shape[axis] for axis in order)),
        Transpose(tuple(np.argsort(order).tolist())),
    )
    norms = _norms(axes, jax.lax.stop_gradient(direction))
    return Scaled(direction, Gain(functools.reduce(moved_or_computed, moves, length), norms))


@functools.partial(jax.jit, static_argnums=0)
def _norms(axes: WeightAxes, weight: Adapted) -> jax.Array:
    """With size 1 along the inputs. A stack is taken one layer at a time, so that no wide copy of it is made."""
    if not (axes.layers and _has_own_layers(weight, axes.layers[0])):
        # XLA would build the merged weights of the whole model before it takes any norm. It moves nothing out of a
        # `cond`, so this one only keeps each merged weight beside its norm.
        norms = functools.partial(_norms_at_once, axes, weight)
        undefined = functools.partial(jax.lax.full_like, jax.eval_shape(norms), jnp.nan)
        return jax.lax.cond(jnp.isnan(dense(weight.a)).any(), undefined, norms)
    axis = axes.layers[0]

    def of_layer(index: jax.Array) -> jax.Array:
        layer = weight.moved(DynamicSlice(axis, index, 1))
        assert layer is not None
        return _norms_at_once(axes, layer).squeeze(axis)

    return jnp.moveaxis(jax.lax.map(of_layer, jnp.arange(weight.shape[axis])), 0, axis)


def _has_own_layers(weight: Adapted, axis: int) -> bool:
    """Whether a loop can take the layers along `axis` one by one. It cannot in a compact base, or across devices."""
    if explicit_spec(jax.eval_shape(dense, weight))[axis]:
        return False
    return jax.eval_shape(lambda index: weight.moved(DynamicSlice(axis, index, 1)), 0) is not None


def _norms_at_once(axes: WeightAxes, weight: Adapted) -> jax.Array:
    base, a = dense(weight.base), dense(weight.a)
    wide = dataclasses.replace(weight, base=base.astype(widest(base.dtype, a.dtype)))
    return jnp.linalg.vector_norm(wide.dense(), axis=axes.inputs, keepdims=True)
