"""`nn.Partitioned` around a Param or a Derived. Each wrapper here leaves a box around anything else as it was."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.core import meta

from .._param import Derived, Param
from .._trees.frameworks import WRAPPERS
from ..derived._quantized import is_split_like
from ._box import Sliceable


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    """linen tells only the outermost box about an axis. This passes the call on to a Param inside it."""

    @functools.wraps(method)
    def passing_on(self: meta.Partitioned, index: int, params: object) -> meta.Partitioned:
        box = method(self, index, params)
        if not isinstance(box.value, Param | Sliceable | Derived):
            return box
        return box.replace(value=getattr(box.value, method.__name__)(index, params))

    return passing_on


def _has_derived(box: meta.Partitioned) -> bool:
    return isinstance(box.value, Derived)


def _reading_first(unbox: Callable[..., object]) -> Callable[..., object]:
    """The names of a box are those of the value's axes, and do not fit the parts."""

    @functools.wraps(unbox)
    def reading_first(box: meta.Partitioned, *args: object, **kwargs: object) -> object:
        return unbox(box.replace(value=meta.unbox(box.value)) if _has_derived(box) else box, *args, **kwargs)

    return reading_first


def _keeping_derived(replace_boxed: Callable[..., meta.Partitioned]) -> Callable[..., meta.Partitioned]:
    @functools.wraps(replace_boxed)
    def keeping_derived(box: meta.Partitioned, val: jax.Array) -> meta.Partitioned:
        is_read = _has_derived(box) and not isinstance(val, Derived)
        return replace_boxed(box, meta.replace_boxed(box.value, val) if is_read else val)

    return keeping_derived


def _specs_by_part(get_partition_spec: Callable[[meta.Partitioned], jax.P]) -> Callable[[meta.Partitioned], object]:
    """A part with the value's shape is split as the value is, and the others are replicated."""

    @functools.wraps(get_partition_spec)
    def by_part(box: meta.Partitioned) -> object:
        spec = get_partition_spec(box)
        if not _has_derived(box):
            return spec
        shape = getattr(box.value, "shape", None)  # an optimizer's state lacks the frozen parts, and so a shape

        def spec_of(part: Param) -> jax.P:
            return spec if is_split_like(part, shape) else jax.P()

        return jax.tree.map(spec_of, box, is_leaf=lambda x: isinstance(x, Param))

    return by_part


def _shardings_by_part(get_sharding: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(get_sharding)
    def by_part(box: meta.Partitioned, mesh: jax.sharding.Mesh) -> object:
        if not _has_derived(box):
            return get_sharding(box, mesh)
        return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), box.get_partition_spec())

    return by_part


_WRAPPED: list[tuple[type, str, Callable[[Any], object]]] = [
    (meta.Partitioned, "add_axis", _passing_on),
    (meta.Partitioned, "remove_axis", _passing_on),
    (meta.Partitioned, "unbox", _reading_first),
    (nn.LogicallyPartitioned, "unbox", _reading_first),
    (meta.Partitioned, "replace_boxed", _keeping_derived),
    (meta.Partitioned, "get_partition_spec", _specs_by_part),
    (meta.Partitioned, "get_sharding", _shardings_by_part),
]
for _owner, _name, _wrap in _WRAPPED:
    setattr(_owner, _name, _wrap(getattr(_owner, _name)))
WRAPPERS.add(meta.Partitioned)
