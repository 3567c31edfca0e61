"""Param as one of linen's variable boxes: how it is read, assigned, stacked and shown.

`nn.scan` and `nn.vmap` call `remove_axis` on the still stacked value, and `add_axis` on the value that they have
stacked again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
import yaml
from flax import struct
from flax.core import meta

from .._jax.arraylike import read
from .._param import Options, Param, Value, as_array, checked, from_raw, like, raw_for, refs_of, rules_of
from .._rules.rules import Rules, describe
from .._trees import initializers


def _replace_boxed(param: Param, value: Value) -> Param:
    """An assignment. `nn.DenseGeneral` also uses it to reshape a new kernel, whose mask and bounds must then follow."""
    value, rules = as_array(read(value)), rules_of(param)
    options: Options = {}
    if value.shape != param.shape and value.size == param.size:

        def reshaped(x: Any) -> Any:
            return (np if isinstance(x, np.ndarray) else jnp).broadcast_to(x, param.shape).reshape(value.shape)

        if param.mask is not None:
            options["mask"] = reshaped(param.mask)
        if ends := _ends_by_entry(rules):
            options["bounds"] = tuple(map(reshaped, ends))
            return param.replace(value=value, **options)
    return param.replace(raw=raw_for(value, rules, is_saved=True), **options)


def _ends_by_entry(rules: Rules) -> tuple[np.ndarray, ...]:
    """The bounds, unless they are the same for all entries and so fit any shape."""
    return rules.bounds.pair if rules.bounds is not None and rules.bounds.shape else ()


def _add_axis(param: Param, index: int, params: object) -> Param:
    """A Param has a static mask or bounds here only if each layer has just created it, so they fit one layer."""
    rules = rules_of(param)
    options: Options = {}
    if rules.mask is not None:
        options["mask"] = np.expand_dims(rules.mask.pattern, index)
    if ends := _ends_by_entry(rules):
        options["bounds"] = tuple(np.expand_dims(np.array(end, ndmin=param.ndim - 1), index) for end in ends)
    return param.replace(**options) if options else param


def _remove_axis(param: Param, index: int, params: object) -> Param | Sliceable:
    rules = rules_of(param)
    if rules.mask is None and not _ends_by_entry(rules) and rules.storage == Rules.of().storage:
        return param
    options: dict[str, Any] = {"hook": rules.hook, "constraint": rules.constraint, "frozen": rules.frozen}
    # `raw` is held already. A mask has to go along only to hide held entries from a hook, or to come back as data.
    if rules.hook is not None or rules.dynamic_mask or refs_of(param):
        mask = param.trainable if refs_of(param) else param.mask
        options |= {"mask": mask, "dynamic_mask": True}
    sliceable = from_raw(checked(param).raw, options, rules.subclass)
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
        mask = {"mask": self.param.mask} if self.rules.dynamic_mask else {}
        return from_raw(self.param.raw, self.rules.options() | mask, self.rules.subclass)


def _table_cell(dumper: yaml.SafeDumper, param: Param) -> yaml.Node:
    """`nn.tabulate` puts the text of each leaf in its place, and prints the tree as YAML."""
    rules = describe(rules_of(param).fields())
    return dumper.represent_str(" ".join([str(like(param)), *rules]))


def with_rules(init: Callable[..., Any], **options: Unpack[Options]) -> Callable[..., Any]:
    """Return an initializer that makes a Param with these options, to declare its rules where it is created.

    A mask or a bound must fit the shape that the initializer is asked for. Under `nn.scan` or `nn.vmap` that is one
    layer's, and in `nn.DenseGeneral` and attention it is the kernel flattened to a matrix. An initializer of your own
    may also return an `hp.Derived`, except in those two layers.

    Args:
        init: an initializer. `nn.with_partitioning` may go inside or around this function.
        **options: those of `hp.Param`, except `storage`.

    Returns:
        An initializer with the arguments of `init`.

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
    return initializers.with_rules(init, **options)


_METHODS = {
    "unbox": lambda param: param.value,
    "replace_boxed": _replace_boxed,
    "add_axis": _add_axis,
    "remove_axis": _remove_axis,
}
for _name, _method in _METHODS.items():
    setattr(Param, _name, _method)
meta.AxisMetadata.register(Param)

yaml.SafeDumper.add_multi_representer(Param, _table_cell)
