"""Lining a static mask up with a leaf that a transform has stacked, sliced or split.

`vmap`, `scan` and `shard_map` change the leaf and leave aux data alone, and broadcasting would hide that. A mask
is used only if there is exactly one way in which it can belong to the leaf.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.sharding import varying_sizes
from .._jax.tracing import is_derivative, is_gradient_input, outwards, trace_of
from .._jax.types import Booleans, Shape, Shaped
from .hold import hold, refuse_derivative
from .masks import StaticMask

# For each running trace, the masks that were applied in it to a leaf that they line up with.
_APPLIED: weakref.WeakKeyDictionary[object, set[StaticMask]] = weakref.WeakKeyDictionary()


class SlicedMaskError(ValueError):
    """A static mask no longer lines up with its value."""

    @classmethod
    def of(cls, mask: StaticMask, shape: Shape) -> SlicedMaskError:
        return cls(
            f"the static mask was made for a value of shape {mask.value_shape}, but the value now has shape "
            f"{tuple(shape)}. scan, vmap, shard_map and jax.tree.map slice a value and not its static mask. "
            "Pass dynamic_mask=True so that the mask is sliced too, or call hp.unwrap on the tree before slicing it."
        )


def is_whole(mask: StaticMask, shape: Shape) -> bool:
    """Whether `shape` is that of the value that `mask` was made for, or of a stack of such values."""
    return tuple(shape)[max(len(shape) - len(mask.value_shape), 0) :] == mask.value_shape


def line_up(mask: StaticMask, leaf: Shaped) -> Booleans | None:
    """The booleans that apply to `leaf`, or None if that is ambiguous."""
    shape, made_for = tuple(leaf.shape), mask.value_shape
    if is_whole(mask, shape):
        return mask.pattern
    if len(shape) < len(made_for):
        return _without_axes(mask, shape)
    return _local_block(mask, leaf) if len(shape) == len(made_for) else None


def require(mask: StaticMask, leaf: Shaped) -> Booleans:
    """As `line_up`, but ambiguity is an error."""
    trainable = line_up(mask, leaf)
    if trainable is None:
        raise SlicedMaskError.of(mask, leaf.shape)
    return trainable


def held(leaf: Any, mask: StaticMask) -> jax.Array:
    """The tracer `leaf`, with no derivative at the entries that `mask` holds.

    A slice or a norm of a leaf was held already if the mask was applied in this trace, or in one around it, so the mask
    need not line up with it. For any other leaf that the mask does not line up with, a derivative raises.
    """
    trace = trace_of(leaf)
    if (trainable := line_up(mask, leaf)) is not None:
        _APPLIED.setdefault(trace, set()).add(mask)
        return hold(leaf, trainable)
    # A derivative that began at this leaf, or since the mask was applied, has not met it yet.
    for each in () if is_gradient_input(leaf) else outwards(trace):
        if mask in _APPLIED.get(each, ()):
            return leaf
        if is_derivative(each):
            break
    return refuse_derivative(leaf, SlicedMaskError.of(mask, leaf.shape).args[0], SlicedMaskError)


def _without_axes(mask: StaticMask, shape: Shape) -> np.ndarray | None:
    """Each slice of a stack has the same mask, if the mask is constant along all axes that may have gone."""
    pattern, found = mask.pattern, set()
    for kept in itertools.combinations(range(pattern.ndim), len(shape)):
        if tuple(mask.value_shape[axis] for axis in kept) == shape:
            if any(size != 1 for axis, size in enumerate(pattern.shape) if axis not in kept):
                return None
            found.add(tuple(pattern.shape[axis] for axis in kept))
    return pattern.reshape(found.pop()) if len(found) == 1 else None


def _local_block(mask: StaticMask, leaf: Shaped) -> Booleans | None:
    """Inside `shard_map`, this device's part of the mask, if the shapes tell which mesh axis split which axis."""
    pattern = mask.pattern
    split = [axis for axis, size in enumerate(leaf.shape) if size != mask.value_shape[axis]]
    if all(pattern.shape[axis] == 1 for axis in split):
        return pattern
    sizes = {name: size for name, size in varying_sizes(leaf).items() if size > 1}

    def explains(assignment: tuple[int | None, ...]) -> bool:
        shape = list(leaf.shape)
        for axis, size in zip(assignment, sizes.values(), strict=True):
            if axis is not None:
                shape[axis] *= size
        return tuple(shape) == mask.value_shape

    assignments = list(filter(explains, itertools.product([None, *split], repeat=len(sizes))))
    if len(assignments) != 1 or any(assignments[0].count(axis) != 1 for axis in split):
        return None
    block = jnp.asarray(pattern)
    for name, axis in zip(sizes, assignments[0], strict=True):
        if axis is not None and pattern.shape[axis] != 1:
            size = leaf.shape[axis]
            block = jax.lax.dynamic_slice_in_dim(block, jax.lax.axis_index(name) * size, size, axis)
    return block
