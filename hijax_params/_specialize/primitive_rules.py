"""The rules for primitives without a body. Each turns its equation into moves or a product, for the structure to do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, primitives
from jax.lax import GatherScatterMode
from jax.sharding import NamedSharding, PartitionSpec

from .._jax import equations, programs
from .._jax.primitives import pvary_p, ragged_dot_p, reshard_p
from .._jax.types import Shape
from .._rules.hold import hold
from . import moves, report
from .interpreter import Slot, Tracked, arrays, computed, rule, tracked
from .moves import Move
from .products import Product
from .scaled import Scaled, has_wide_range
from .structure import Structure, Value, dense, moved

# From an equation's types before and after, its other operands and its params, to the moves that it makes.
ToMoves = Callable[..., Sequence[Move] | None]


def _after(value: Value | None, steps: Sequence[Move]) -> Value | None:
    for move in steps:
        value = None if value is None else moved(value, move)
    return value


def _types(equation: JaxprEqn) -> tuple[ShapedArray, ShapedArray]:
    return cast(ShapedArray, equation.invars[0].aval), cast(ShapedArray, equation.outvars[0].aval)


def _followed(equation: JaxprEqn, source: Tracked, steps: Sequence[Move]) -> Slot | None:
    """`source` after the moves. If that is computed later and has all the entries, it shares the source's array."""
    before, after = _types(equation)
    if not after.size or (value := _after(source.structure, steps)) is None:
        return None
    if isinstance(value, jax.Array) or after.size < before.size or len(equation.invars) + len(equation.outvars) > 2:
        return tracked(value, source.path)
    if after.dtype.itemsize > before.dtype.itemsize:  # the source's array would have rounded an adapter's change
        return tracked(value, source.path)
    return Tracked(value, source.path, lambda reader: equations.bind(equation, arrays([source], reader))[0])


def _move(*operations: equations.Operation) -> Callable[[ToMoves], ToMoves]:
    """Register a rule for primitives that only move the entries of their first operand."""

    def register(to_moves: ToMoves) -> ToMoves:
        @rule(*operations)
        def follow(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
            source, *others = operands
            steps = to_moves(*_types(equation), *others, **equation.params) if isinstance(source, Tracked) else None
            result = None if steps is None else _followed(equation, source, steps)  # type: ignore[arg-type]
            return None if result is None else [result]

        return to_moves

    return register


def _reshape(after: ShapedArray) -> Move:
    return moves.Reshape(after.shape, tuple(after.sharding.spec))


@_move(primitives.transpose_p)
def _transpose(before: ShapedArray, after: ShapedArray, permutation: Sequence[int]) -> list[Move]:
    return [moves.Transpose(tuple(permutation))]


@_move(primitives.reshape_p, primitives.squeeze_p, primitives.broadcast_in_dim_p)
def _same_entries(before: ShapedArray, after: ShapedArray, **params: Any) -> list[Move] | None:
    order = (
        params["dimensions"] if "new_sizes" in params else np.argsort(params.get("broadcast_dimensions", ())).tolist()
    )
    is_reordered = order is not None and list(order) != sorted(order)
    steps = [moves.Transpose(tuple(order)), _reshape(after)] if is_reordered else [_reshape(after)]
    return steps if before.size == after.size else None


@_move(primitives.convert_element_type_p)
def _convert(before: ShapedArray, after: ShapedArray, **params: object) -> list[Move] | None:
    """A cast to fewer than 16 bits, or to integers, is meant to round, so it gets the dense weight."""
    keeps_numbers = after.dtype.itemsize >= 2 and any(
        all(jnp.issubdtype(x.dtype, kind) for x in (before, after)) for kind in (jnp.floating, jnp.complexfloating)
    )
    return (
        [moves.Cast(after.dtype)]
        if keeps_numbers and not after.weak_type and before.sharding == after.sharding
        else None
    )


@_move(primitives.copy_p)
def _copy(before: ShapedArray, after: ShapedArray) -> list[Move]:
    return []


@_move(primitives.stop_gradient_p)
def _stop_gradient(before: ShapedArray, after: ShapedArray) -> list[Move]:
    return [moves.StopGradient()]


@_move(pvary_p)
def _vary(before: ShapedArray, after: ShapedArray, axes: Sequence[str], **params: object) -> list[Move]:
    return [moves.Vary(tuple(axes))]


@_move(primitives.sharding_constraint_p)
def _constraint(
    before: ShapedArray, after: ShapedArray, sharding: object, layout: object, **params: object
) -> list[Move] | None:
    return [moves.Constrain(sharding, False)] if isinstance(sharding, NamedSharding) and layout is None else None


@rule(reshard_p)
def _reshard(equation: JaxprEqn, operands: list[Any]) -> list[Slot] | None:
    (source,), (before, after) = operands, _types(equation)
    if before.sharding.mesh == after.sharding.mesh:
        result = _followed(equation, source, [moves.Constrain(after.sharding, True)])
        return None if result is None else [result]
    # The mesh changes on entering `auto_axes`, as in indexing with `out_sharding`. A deferred move could not run there.
    nodes = jax.tree.leaves(source.structure, is_leaf=lambda x: isinstance(x, Move))
    if after.sharding.mesh.explicit_axes or any(isinstance(x, Move) and not isinstance(x, moves.Cast) for x in nodes):
        return None
    return [tracked(jax.sharding.reshard(source.structure, after.sharding.update(spec=PartitionSpec())), source.path)]


@_move(primitives.slice_p)
def _slice(
    before: ShapedArray, after: ShapedArray, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> list[Move] | None:
    ends = zip(start_indices, limit_indices, strict=True)
    steps: list[Move] = [moves.Slice(i, *pair) for i, pair in enumerate(ends) if after.shape[i] < before.shape[i]]
    return steps if strides is None or set(strides) == {1} else None


@rule(primitives.dynamic_slice_p)
def _dynamic_slice(equation: JaxprEqn, operands: list[Any]) -> list[Slot] | None:
    (source, *starts), (before, after) = operands, _types(equation)
    cuts = [moves.DynamicSlice(i, starts[i], size) for i, size in enumerate(after.shape) if size < before.shape[i]]
    is_one = [cut.size for cut in cuts] == [1]
    # One layer of a stack stays a structure if it can. Otherwise it is a lookup, as one row of a table always is.
    result = None if is_one and before.ndim <= 2 else _followed(equation, source, cuts)
    if result is None and is_one:
        ids = jnp.clip(jnp.asarray(cuts[0].start, int), 0, before.shape[cuts[0].axis] - 1)[None]
        result = _looked_up(equation, source, moves.Take(cuts[0].axis, ids, tuple(after.sharding.spec)))
    return None if result is None else [result]


def _looked_up(equation: JaxprEqn, source: Tracked, take: moves.Take) -> jax.Array | None:
    if (rows := moved(source.structure, take)) is None:
        return None
    if isinstance(rows, Structure) and len(source.structure.shape) > 2:  # whole matrices, so this is a fallback
        return computed(Tracked(rows, source.path), equation)
    report.made_cheap(source.path, "lookup")
    report.used(source.path, rows, equation)
    return dense(rows)


@rule(jax.lax.split_p, jax.lax.unstack_p)
def _split(equation: JaxprEqn, operands: list[Any]) -> list[Slot] | None:
    axis, types = equation.params["axis"], [cast(ShapedArray, var.aval) for var in equation.outvars]
    ends = np.cumsum([0, *equation.params.get("sizes", [1] * len(types))]).tolist()
    pieces = [
        _after(operands[0].structure, [moves.Slice(axis, start, stop), _reshape(after)]) if stop > start else None
        for start, stop, after in zip(ends, ends[1:], types, strict=False)
    ]
    return None if any(x is None for x in pieces) else [tracked(x, operands[0].path) for x in pieces]  # type: ignore[arg-type]


@rule(primitives.gather_p)
def _lookup(equation: JaxprEqn, operands: list[Any]) -> list[Slot] | None:
    """A gather of whole slices along one axis."""
    (source, indices), (before, after), params = operands, _types(equation), equation.params
    numbers, sizes, mode = params["dimension_numbers"], params["slice_sizes"], params["mode"]
    cut = [axis for axis, size in enumerate(sizes) if size != before.shape[axis]]
    if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in numbers.start_index_map or numbers.operand_batching_dims:
        return None
    (axis,), indices = cut, jnp.asarray(indices, jnp.int32 if indices.dtype.itemsize < 4 else indices.dtype)
    last = np.array([before.shape[i] - sizes[i] for i in numbers.start_index_map], indices.dtype)
    clipped = jnp.clip(indices, 0, last.reshape(*[1] * (indices.ndim - 1), -1))

    # Where each axis of the lookup is in the result. One of size 1 may have been dropped.
    batch = [i for i in range(after.ndim) if i not in numbers.offset_dims]
    kept = (i for i in range(before.ndim) if i not in numbers.collapsed_slice_dims)
    offsets = dict(zip(kept, numbers.offset_dims, strict=True))
    places = [*map(offsets.get, range(axis)), *batch, *map(offsets.get, range(axis + 1, before.ndim))]
    spec = tuple(None if place is None else after.sharding.spec[place] for place in places)
    rows = _looked_up(equation, source, moves.Take(axis, clipped[..., numbers.start_index_map.index(axis)], spec))
    if rows is None:
        return None
    result = rows.transpose(sorted(range(len(places)), key=lambda i: places[i] or 0)).reshape(after.shape)
    in_range = jnp.expand_dims((clipped == indices).all(-1), numbers.offset_dims)
    if mode is GatherScatterMode.FILL_OR_DROP:
        return [jnp.where(in_range, result, jnp.asarray(params["fill_value"], after.dtype))]
    return [result if mode is GatherScatterMode.CLIP else hold(result, in_range)]  # a scatter drops what is outside


@rule(primitives.mul_p, primitives.div_p, primitives.neg_p)
def _scale(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    """A weight times, or divided by, a smaller array. If the result is needed dense, the equation computes it."""
    types, after = [cast(ShapedArray, var.aval) for var in equation.invars], _types(equation)[1]
    position = int(equation.primitive is primitives.mul_p and types[1].size > types[0].size)
    weight, before = operands[position], types.pop(position)
    if not (isinstance(weight, Tracked) and before == after and has_wide_range(after.dtype)):
        return None
    if any(other.size >= after.size for other in types):
        return None
    factor = jnp.asarray(computed(operands[1 - position], equation) if types else -1, after.dtype)
    factor = jax.lax.broadcast_to_rank(1 / factor if equation.primitive is primitives.div_p else factor, after.ndim)
    scaled = Scaled(weight.structure, factor)
    return [Tracked(scaled, weight.path, lambda reader: equations.bind(equation, arrays(operands, reader))[0])]


@rule(primitives.dot_general_p, primitives.conv_general_dilated_p, ragged_dot_p)
def _product(equation: JaxprEqn, operands: list[Slot]) -> list[Slot] | None:
    weights = {i: x for i, x in enumerate(operands) if isinstance(x, Tracked)}
    position = max(weights, key=lambda i: (not weights[i].structure.is_free, math.prod(weights[i].structure.shape), i))
    weight, (_, after) = weights[position], _types(equation)
    if after.sharding.spec.unreduced or after.sharding.spec.reduced or not jnp.issubdtype(after.dtype, jnp.inexact):
        return None
    other, *sizes = map(jnp.asarray, computed([operands[1 - position], *operands[2:]], equation))
    if (result := weight.structure.product(Product.of(equation, position, *sizes), other)) is None:
        return None
    report.made_cheap(weight.path, programs.name_of(equation))
    report.used(weight.path, weight.structure, equation)
    return [result]
