"""Param as one of linen's variable boxes: how it is read, assigned, stacked and shown.

`nn.scan` and `nn.vmap` call `remove_axis` on the still stacked value, and `add_axis` on the value that they have
stacked again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
import yaml
from flax import struct
from flax.core import meta

from .._jax.arraylike import read
from .._param import Param, from_raw, like, refs_of, rules_of
from .._param.options import Options, Value
from .._rules.rules import Rules, describe
from .._trees import weights
from .._trees.frameworks import WRAPPERS


def _replace_boxed(param: Param, value: Value) -> Param:
    """An assignment. `nn.DenseGeneral` also uses it to reshape a new kernel, whose mask must then follow."""
    value, mask = read(value), param.mask
    shape = np.shape(value)
    if mask is None or shape == param.shape or math.prod(shape) != param.size:
        return param.replace(value=value)
    broadcast = np.broadcast_to if isinstance(mask, np.ndarray) else jnp.broadcast_to
    return param.replace(value=value, mask=broadcast(mask, param.shape).reshape(shape))


def _add_axis(param: Param, index: int, params: object) -> Param:
    """A static mask gets here only with a Param that was created in each layer, so it is the mask of one layer."""
    mask = rules_of(param).mask
    return param if mask is None else param.replace(mask=np.expand_dims(mask.pattern, index))


def _remove_axis(param: Param, index: int, params: object) -> Param | Sliceable:
    rules = rules_of(param)
    if rules.mask is None and rules.storage == Rules.of().storage:
        return param
    options: dict[str, Any] = {"hook": rules.hook, "constraint": rules.constraint, "frozen": rules.frozen}
    # `raw` is held already. A mask has to go along only to hide held entries from a hook, or to come back as data.
    if rules.hook is not None or refs_of(param):
        options |= {"mask": param.trainable, "dynamic_mask": True}
    sliceable = from_raw(param.raw, options)
    return sliceable if refs_of(param) else Sliceable(sliceable, rules)


class Sliceable(struct.PyTreeNode, meta.AxisMetadata):
    """Stands in for a Param that cannot be sliced, from the outermost `remove_axis` to its `add_axis`."""

    param: Param
    rules: Rules = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False, default=1)

    def unbox(self) -> Param:
        return self.param

    def replace_boxed(self, val: Any) -> Sliceable:
        return self.replace(param=val)

    def remove_axis(self, index: int, params: object) -> Sliceable:
        return self.replace(depth=self.depth + 1)

    def add_axis(self, index: int, params: object) -> Any:
        if self.depth > 1:
            return self.replace(depth=self.depth - 1)
        return from_raw(self.param.raw, self.rules.options())


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    """linen tells only the outermost box about an axis. A Param inside `nn.Partitioned` must hear of it too."""

    @functools.wraps(method)
    def passing_on(self: meta.Partitioned, index: int, params: object) -> meta.Partitioned:
        box = method(self, index, params)
        if not isinstance(box.value, Param | Sliceable):
            return box
        return box.replace(value=getattr(box.value, method.__name__)(index, params))

    return passing_on


def _table_cell(dumper: yaml.SafeDumper, param: Param) -> yaml.Node:
    """`nn.tabulate` puts the text of each leaf in its place, and prints the tree as YAML."""
    rules = describe(rules_of(param).fields())
    return dumper.represent_str(" ".join([str(like(param)), *rules]))


def with_rules(init: Callable[..., Any], **options: Unpack[Options]) -> Callable[..., Any]:
    """Return an initializer that makes a Param with these options, to declare its rules where it is created.

    It goes inside or around `nn.with_partitioning`. Under `nn.scan` or `nn.vmap`, a mask is that of one layer.

    >>> import flax.linen as nn
    >>> layer = nn.Dense(2, bias_init=with_rules(nn.initializers.ones, frozen=True))
    >>> layer.init(jax.random.key(0), jnp.ones(1))["params"]["bias"]
    Param([1., 1.], dtype=float32, frozen=True)
    """
    # At each `apply`, linen traces the initializer again and compares the shape of its first leaf with the value's.
    if options.get("storage", Rules.of().storage) != Rules.of().storage:
        raise ValueError(
            f"a linen initializer cannot return storage={options['storage']!r}. "
            "Set it after init, with hp.wrap(variables, where, storage=...)."
        )
    return weights.with_rules(init, **options)


_METHODS = {
    "unbox": lambda param: param.value,
    "replace_boxed": _replace_boxed,
    "add_axis": _add_axis,
    "remove_axis": _remove_axis,
}
for _name, _method in _METHODS.items():
    setattr(Param, _name, _method)
meta.AxisMetadata.register(Param)

for _name in ("add_axis", "remove_axis"):
    setattr(meta.Partitioned, _name, _passing_on(getattr(meta.Partitioned, _name)))
WRAPPERS.add(meta.Partitioned)

yaml.SafeDumper.add_representer(Param, _table_cell)
