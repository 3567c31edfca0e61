"""Derived as one of linen's variable boxes. Its axes are those of its parts, and linen reads its value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import yaml
from flax import serialization
from flax.core import Scope, meta

from .._files.external.backends import load_weights
from .._param import Derived, with_parts


def _map_parts(function: Callable[[Any], object], derived: Derived) -> Derived:
    return with_parts(derived.fn, {name: function(part) for name, part in derived.parts.items()})


def _unbox(derived: Derived) -> jax.Array:
    """In a stack, a part may be in a box of its own."""
    derived.check()
    return (_map_parts(meta.unbox, derived) if derived.parts else derived).value


def _replace_boxed(derived: Derived, value: jax.Array) -> Derived:
    if value.shape != derived.shape:
        raise ValueError(
            f"a Derived of shape {derived.shape} cannot take the shape {value.shape}. nn.DenseGeneral and attention "
            "reshape what their initializer returns, so derive their kernels after init."
        )
    return load_weights({"value": derived}, {"value": value})["value"]


def _add_axis(derived: Derived, index: int, params: dict[object, object]) -> Derived:
    return with_parts(derived.fn, meta.add_axis(derived.parts, index, params))


def _remove_axis(derived: Derived, index: int, params: dict[object, object]) -> Derived:
    shapes = {name: part.shape for name, part in jax.eval_shape(lambda: meta.unbox(derived.parts)).items()}
    if len({shape[index:][:1] for shape in shapes.values()}) > 1:
        raise ValueError(
            f"linen slices axis {index} of a Derived whose parts do not share it: {shapes}. Each layer needs parts of "
            "its own, which hp.lora makes with stacked=1."
        )
    return with_parts(derived.fn, meta.remove_axis(derived.parts, index, params))


def _comparing_values(param: Callable[..., object]) -> Callable[..., Any]:
    """At each `apply`, linen compares the value's shape with that of the first leaf that the initializer makes."""

    @functools.wraps(param)
    def comparing_values(
        self: Scope, name: str, init_fn: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        def values(*args: object, **kwargs: object) -> object:
            return meta.map_axis_meta(read, init_fn(*args, **kwargs))

        def read(box: object) -> object:
            inner = box.value if isinstance(box, meta.Partitioned) else box
            return _unbox(inner) if isinstance(inner, Derived) else box

        is_check = kwargs.get("unbox", True) and self.has_variable("params", name)
        return param(self, name, values if is_check else init_fn, *args, **kwargs)

    return comparing_values


def _state(derived: Derived) -> dict[str, object]:
    """The parts, since training could not resume from the value."""
    return serialization.to_state_dict(derived.parts)


def _restore(target: Derived, state: Any) -> Derived:
    if isinstance(state, dict):
        return with_parts(target.fn, serialization.from_state_dict(target.parts, state))
    path = serialization.current_path().removeprefix("./")
    return load_weights({path: target}, {path: state})[path]


def _table_cell(dumper: yaml.SafeDumper, derived: Derived) -> yaml.Node:
    return dumper.represent_dict(derived.parts)


_METHODS = {"unbox": _unbox, "replace_boxed": _replace_boxed, "add_axis": _add_axis, "remove_axis": _remove_axis}
for _name, _method in _METHODS.items():
    setattr(Derived, _name, _method)
meta.AxisMetadata.register(Derived)

Scope.param = _comparing_values(Scope.param)  # type: ignore[method-assign]
serialization.register_serialization_state(Derived, _state, _restore)
yaml.SafeDumper.add_representer(Derived, _table_cell)
