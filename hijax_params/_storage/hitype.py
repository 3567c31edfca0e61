"""The hijax type beneath `storage="hijax"`: an array whose JAX type carries its rules.

A value (`RuledArray`), its type (`RuledType`), and the primitives that go between it and an ordinary array.
Tangents are ordinary arrays, and the primitives' derivatives select the trainable entries.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, cast

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.experimental.hijax import aval_method, aval_property, register_hitype
from jax.extend.core import mapped_aval, unmapped_aval

from .._jax import arraylike
from .._jax.hiprim import PRIVATE_ARRAY_METHODS, HiType, Passthrough
from .._jax.tracing import Tracer
from .._rules.hold import hold, select
from .._rules.hooked import hooked_read
from .._rules.masks import StaticMask
from .._rules.rules import Rules, describe


class RuledArray(arraylike.ArrayLike):
    __slots__ = ("__weakref__", "array", "rules")

    def __init__(self, array: jax.Array, rules: Rules) -> None:
        self.array, self.rules = array, rules

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __jax_array__(self) -> jax.Array:
        return _read(self)

    def block_until_ready(self) -> RuledArray:
        self.array.block_until_ready()
        return self

    def __repr__(self) -> str:
        return f"RuledArray({', '.join([str(self.array), *_describe(self.rules)])})"


@dataclasses.dataclass(frozen=True, repr=False)
class RuledType(HiType):
    array_type: ShapedArray
    rules: Rules

    def _like(self, array_type: Any) -> RuledType:
        return RuledType(array_type, self.rules)

    def lo_ty(self) -> list[ShapedArray]:
        return [self.array_type]

    def lower_val(self, value: RuledArray) -> list[jax.Array]:
        return [_numbers(value)]

    def raise_val(self, *arrays: jax.Array) -> RuledArray:
        return RuledArray(arrays[0], self.rules)

    def to_tangent_aval(self) -> ShapedArray:
        return self.array_type.to_tangent_aval()

    def to_ct_aval(self) -> ShapedArray:
        return self.array_type.to_ct_aval()

    def normalize(self) -> AbstractValue:
        # A tree of tangents has the structure of its primals, so unflatten gives its leaves this type too.
        # JAX's type checks must let them stand in for arrays; the primitives below then accept both.
        return self.array_type.normalize()

    def dec_rank(self, size: int, axis: int | None) -> RuledType:
        return self._like(mapped_aval(size, axis, self.array_type))

    def inc_rank(self, size: int, axis: int | None) -> RuledType:
        return self._like(unmapped_aval(size, axis, self.array_type))

    def leading_axis_spec(self) -> int:
        return 0

    def shard(self, *args: Any) -> RuledType:
        return self._like(self.array_type.shard(*args))

    def unshard(self, *args: Any) -> RuledType:
        return self._like(self.array_type.unshard(*args))

    def nospec(self, *args: Any) -> jax.P:
        return self.array_type.nospec(*args)

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        array = self.array_type.str_short(short_dtypes, mesh_axis_types)
        return f"Param{{{', '.join([array, *_describe(self.rules)])}}}"

    __str__ = __repr__ = str_short


def _describe(rules: Rules) -> list[str]:
    return describe({"frozen": rules.frozen, "mask": rules.mask, "hook": rules.hook})


def type_of(x: object) -> RuledType | None:
    """The type of `x` if it is a ruled array or traces one."""
    if isinstance(x, RuledArray):
        return RuledType(jax.typeof(x.array), x.rules)
    return x.aval if isinstance(x, Tracer) and isinstance(x.aval, RuledType) else None


def box(array: jax.Array, rules: Rules) -> RuledArray:
    """Give an ordinary array the type that carries `rules`."""
    if not isinstance(array, Tracer):
        return RuledArray(array, rules)
    return Box(array, _lined_up(array, rules), rules)(array)


def unbox(x: Any) -> Any:
    """The ordinary array in `x`, with no derivative at held entries. Anything else is returned as it is."""
    if isinstance(x, RuledArray):
        return hold(x.array, x.rules.trainable(x.array, strict=False))
    ruled = type_of(x)
    return x if ruled is None else Unbox(x, _lined_up(x, ruled.rules))(x)


def _numbers(x: RuledArray | jax.Array) -> jax.Array:
    return x.array if isinstance(x, RuledArray) else x


def _read(x: object) -> jax.Array:
    ruled = type_of(x)
    assert ruled is not None
    rules, array = ruled.rules, unbox(x)
    if not isinstance(array, Tracer):
        return array
    trainable = rules.trainable(array)
    # The leaf is `.raw`. Under a constraint the hook belongs to `.value`, which is another number.
    hook = rules.hook if rules.constraint is None else None
    array = hold(array, trainable)
    return array if hook is None else hooked_read(array, hook, trainable)


def _array_type(x: object) -> ShapedArray:
    ruled = type_of(x)
    return jax.typeof(x) if ruled is None else ruled.array_type


class _Conversion(Passthrough):
    """`trainable` is a mask lined up with the operand when the primitive was made, or None."""

    def __init__(self, x: object, trainable: StaticMask | None, result_rules: Rules | None = None) -> None:
        array_type = _array_type(x)
        result_type = array_type if result_rules is None else RuledType(array_type, result_rules)
        super().__init__(jax.typeof(x), result_type, trainable=trainable)

    def push(self, tangent: jax.Array) -> jax.Array:
        return Select(tangent, self.trainable)(tangent)

    def batch(self, axis_data: object, args: tuple[jax.Array], axes: tuple[int | None]) -> tuple[jax.Array, int | None]:
        (x,), (axis,) = args, axes
        trainable = self.trainable
        if axis is not None and trainable is not None:
            trainable = StaticMask.of(np.expand_dims(trainable.pattern, axis), x.shape)
        return type(self)(x, trainable, getattr(self.out_aval, "rules", None))(x), axis


# Under jit because jax 0.10 drops a constant that `expand` makes inside shard_map, and cannot lower a NumPy result.


@functools.partial(jax.jit, static_argnums=1)
def _held(array: jax.Array, mask: StaticMask | None) -> jax.Array:
    return hold(array, None if mask is None else mask.pattern)


@functools.partial(jax.jit, static_argnums=1)
def _selected(tangent: jax.Array, mask: StaticMask | None) -> jax.Array:
    return select(None if mask is None else mask.pattern, tangent)


class Box(_Conversion):
    def expand(self, array: jax.Array) -> RuledArray:
        return RuledArray(_numbers(array), cast(RuledType, self.out_aval).rules)


class Unbox(_Conversion):
    def expand(self, x: RuledArray) -> jax.Array:
        return _held(_numbers(x), self.trainable)


class Select(_Conversion):
    """The derivative of the other two, and its own."""

    def expand(self, tangent: jax.Array) -> jax.Array:
        return _selected(_numbers(tangent), self.trainable)


def _lined_up(x: jax.Array, rules: Rules) -> StaticMask | None:
    if not rules.frozen and rules.mask is not None and rules.mask.value_shape == x.shape:
        return rules.mask
    trainable = rules.trainable(x, strict=False)
    # A device's block of a mask is traced. `_read` and Param apply that one to the ordinary array.
    return StaticMask.of(trainable, x.shape) if isinstance(trainable, np.ndarray) else None


register_hitype(RuledArray, type_of)

for _name in PRIVATE_ARRAY_METHODS:
    setattr(RuledArray, _name, property(arraylike.attribute(_name)))

# A tracer finds its attributes and operators on its type.
for _name in ("shape", "dtype", "ndim", "size", "sharding", "weak_type", "mat", "memory_space"):
    setattr(RuledType, _name, property(operator.attrgetter(f"array_type.{_name}")))
for _name, _function in {**arraylike.OPERATORS, "iter": lambda x: iter(_read(x)), "len": lambda x: x.shape[0]}.items():
    setattr(RuledType, f"_{_name}", staticmethod(_function))
for _name in arraylike.PROPERTIES:
    setattr(RuledType, _name, aval_property(arraylike.attribute(_name)))
for _name in (*arraylike.METHODS, *PRIVATE_ARRAY_METHODS):
    setattr(RuledType, _name, aval_method(arraylike.method(_name)))
RuledType.__jax_array__ = aval_method(_read)  # type: ignore[attr-defined]
