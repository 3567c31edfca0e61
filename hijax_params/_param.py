"""Param: a pytree node whose leaves are the numbers and whose aux data is the rules.

What must stay true: the leaves in a Param have been through their storage's `guard` whenever they are
differentiation tracers, so even code that takes them out with `jax.tree.leaves` cannot reach a held entry.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _compat, _paths, _storage
from ._arraylike import ArrayLike, read
from ._builtin import Builtin
from ._hold import hold
from ._hooked import hooked
from ._masks import broadcasts
from ._options import OPTIONS, as_array, check_option_names, checked_rules, to_raw
from ._rules import NOTHING, Rules, as_flag, describe
from ._slicing import SlicedMaskError
from ._storage import ArrayStorage, Leaves, storage_for
from .constraints import Constraint
from .hooks import Hook


class Param(ArrayLike):
    """An array that carries its own training rules, which any `jax.grad` obeys.

    Args:
        value: an array of a floating-point or complex dtype, which is kept.
        frozen: hold the whole parameter.
        mask: booleans that broadcast against the value. True means trainable.
        dynamic_mask: make the mask data, so that it may be traced, and is sliced by `scan`, `vmap` and `shard_map`.
        hook: a function from cotangent to cotangent, applied to each read in reverse mode. See `hp.hooks`.
        constraint: `.value` is then a function of the unconstrained `.raw`. See `hp.constraints`.
        storage: "array", "hijax", "ref" or "compact".

    A gradient is a Param too. Read it with `.raw`:

    >>> w = hp.Param(jnp.array([1.0, 2.0]), mask=[True, False])
    >>> print(jax.grad(lambda w: jnp.sum(w**3))(w).raw)
    [3. 0.]
    """

    # `_unguarded` and `_trace` are set by the constructor and by assignments only: unflatten must stay cheap.
    __slots__ = ("__weakref__", "_flat", "_trace", "_unguarded")
    _flat: tuple[Any, Rules]  # what flattening returns, so that it needs no call into Python

    def __init__(
        self,
        value: Any,
        *,
        frozen: bool = False,
        mask: Any = None,
        dynamic_mask: bool = False,
        hook: Hook | None = None,
        constraint: Constraint | None = None,
        storage: str = "array",
    ) -> None:
        rules = checked_rules(frozen, dynamic_mask, hook, constraint, storage)
        self._start(*storage_for(rules).pack(to_raw(as_array(value), constraint), rules, mask))

    def _start(self, leaves: Leaves, rules: Rules) -> Param:
        self._trace = _compat.current_trace()
        return self._set(leaves, rules)

    def _set(self, leaves: Leaves, rules: Rules) -> Param:
        self._flat, self._unguarded = _flat(storage_for(rules).guard(leaves, rules), rules), leaves
        return self

    def _assign(self, leaves: Leaves, rules: Rules) -> None:
        if self._storage.in_place:
            return
        traces = [_compat.trace_of(leaf) for leaf in self._leaves] + [getattr(self, "_trace", None)]
        for trace in filter(None, map(_compat.trace_of, leaves)):
            if trace not in traces and _compat.current_trace() not in traces and not _compat.encloses(trace, traces):
                raise TypeError(
                    "a traced value was assigned to a Param from outside the traced function, where it would outlive "
                    'its trace. Use storage="ref" to assign in place, or pass the Param in and return it, '
                    "or make a new one with p.replace(value=...)."
                )
        self._set(leaves, rules)

    @property
    def _leaves(self) -> Leaves:
        leaves = self._flat[0]
        return leaves.leaves if type(leaves) is _OnRequest else leaves

    @property
    def _rules(self) -> Rules:
        return self._flat[1]

    @property
    def _storage(self) -> ArrayStorage:
        return storage_for(self._rules)

    @property
    def _source(self) -> Leaves:
        """The leaves before this object's rules were applied, so that releasing it in a trace undoes freezing it."""
        return getattr(self, "_unguarded", self._leaves)

    # Reading

    @property
    def value(self) -> jax.Array:
        """The array that the model computes with. Assigning to it also changes held entries."""
        rules, storage = self._rules, self._storage
        try:
            raw = storage.raw(self._leaves, rules)
            is_traced = isinstance(raw, _compat.Tracer)
            if is_traced and (rules.mask or rules.hook or rules.constraint):
                return self._present(raw, storage.trainable(self._leaves, rules))
        except SlicedMaskError as error:
            _paths.name_in(error, _paths.find_in_callers(self))
            raise
        return self._present(raw, None)

    @value.setter
    def value(self, value: Any) -> None:
        self.raw = to_raw(self._conform(value, self.shape), self.constraint)

    def _present(self, raw: Any, trainable: Any) -> Any:
        hook, constraint = self._rules.hook, self._rules.constraint
        if (hook is None and constraint is None) or isinstance(raw, jax.ShapeDtypeStruct):
            return raw
        # `raw` is held already, so the hook cannot revive an entry. Holding again keeps it from seeing one.
        return hold(hooked(raw if constraint is None else constraint.forward(raw), hook), trainable)

    @property
    def raw(self) -> jax.Array:
        """The stored numbers in the value's shape, before any constraint or hook. Read a gradient this way."""
        return self._storage.raw(self._leaves, self._rules)

    @raw.setter
    def raw(self, raw: Any) -> None:
        self._assign(self._storage.with_raw(self._source, self._rules, self._conform(raw, self.shape)), self._rules)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.value)

    def _shortcut(self, method: Any, operand: Any) -> Any | None:
        """Let the storage read a part of the value. A user's own hook expects the whole value's cotangent."""
        if self.hook is not None and not isinstance(self.hook, Builtin):
            return None
        trainable = NOTHING if self._rules.frozen else None
        return method(self._leaves, self._rules, operand, lambda raw: self._present(raw, trainable))

    def __getitem__(self, index: Any) -> jax.Array:
        part = self._shortcut(self._storage.take, index)
        return self.__jax_array__()[index] if part is None else part

    def __matmul__(self, other: Any) -> jax.Array:
        other = read(other)
        product = self._shortcut(self._storage.matmul, other)
        return self.__jax_array__() @ other if product is None else product

    def __setitem__(self, index: Any, value: Any) -> None:
        raw = jnp.asarray(self._storage.unpack(self._source, self._rules))
        self.raw = raw.at[index].set(to_raw(self._conform(value, None), self.constraint))

    def _conform(self, value: Any, shape: tuple[int, ...] | None) -> jax.Array:
        """An assigned value, in this Param's dtype and broadcast to `shape`."""
        array = jnp.asarray(read(value))
        if jnp.iscomplexobj(array) and not jnp.issubdtype(self.dtype, jnp.complexfloating):
            raise TypeError(f"a {array.dtype} value does not fit a {self.dtype} Param. Assign its `.real`.")
        array = jax.lax.convert_element_type(array, self.dtype)
        if shape is None or array.shape == shape:
            return array
        if not broadcasts(array.shape, shape):
            raise ValueError(
                f"a value of shape {array.shape} does not fit a Param of shape {shape}. "
                "To change the shape, make a new Param with p.replace(value=...)."
            )
        return jnp.broadcast_to(array, shape)

    # Options

    @property
    def frozen(self) -> bool:
        """Whether the whole parameter is held. Setting it affects every later read, also inside `jax.grad`."""
        return self._storage.frozen(self._leaves, self._rules)

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._assign(*self._storage.with_frozen(self._source, self._rules, as_flag(frozen, "frozen")))

    @property
    def mask(self) -> Any:
        """Booleans that are True where an entry may train, or None. `frozen` does not change them."""
        return self._storage.mask(self._leaves, self._rules)

    @mask.setter
    def mask(self, mask: Any) -> None:
        self._assign(*self._storage.with_mask(self._source, self._rules, mask))

    @property
    def trainable(self) -> Any:
        """Booleans in the value's shape: True for each entry that is neither frozen nor masked out."""
        trainable = self._storage.trainable(self._leaves, self._rules)
        if trainable is None or isinstance(trainable, np.ndarray):
            return np.broadcast_to(True if trainable is None else trainable, self.shape)
        return trainable

    @property
    def dynamic_mask(self) -> bool:
        return self._rules.dynamic_mask

    @property
    def hook(self) -> Hook | None:
        return self._rules.hook

    @property
    def constraint(self) -> Constraint | None:
        return self._rules.constraint

    @property
    def storage(self) -> str:
        return self._rules.storage

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self._storage.like(self._leaves))

    @property
    def dtype(self) -> Any:
        return self._storage.like(self._leaves).dtype

    @property
    def sharding(self) -> Any:
        return self._storage.like(self._leaves).sharding

    def replace(self, value: Any = None, *, raw: Any = None, **options: Any) -> Param:
        """Return a Param with a new `value` or `raw` or new options, and the rest as in this one.

        A new constraint keeps `.value`. With ref storage and no new numbers, both Params share one Ref.

        >>> hp.Param(jnp.ones(2), frozen=True).replace(value=jnp.zeros(3))
        Param([0., 0., 0.], dtype=float32, frozen=True)
        """
        check_option_names(options)
        if value is not None and raw is not None:
            raise TypeError("replace got both value= and raw=. Pass one of them.")
        old, storage = self._rules, self._storage
        name = options.get("storage", old.storage)
        new = checked_rules(
            options.get("frozen", old.frozen),
            options.get("dynamic_mask", old.dynamic_mask and _storage.takes_dynamic_masks(name)),
            options.get("hook", old.hook),
            options.get("constraint", old.constraint),
            name,
        )
        if value is None and raw is None and storage_for(new) is storage and new.constraint == old.constraint:
            leaves, rules = storage.fork(self._source), new.replace(frozen=old.frozen, mask=old.mask)
            if "mask" in options:
                leaves, rules = storage.with_mask(leaves, rules, options["mask"])
            if "frozen" in options:
                leaves, rules = storage.with_frozen(leaves, rules, new.frozen)
            return object.__new__(Param)._start(leaves, rules)

        if value is not None:
            raw = to_raw(as_array(value), new.constraint)
        elif raw is not None:
            raw = as_array(raw)
        else:
            raw = storage.unpack(self._source, old)
            if new.constraint != old.constraint:
                raw = to_raw(raw if old.constraint is None else old.constraint.forward(raw), new.constraint)
        if "frozen" not in options:
            new = new.replace(frozen=as_flag(self.frozen, "frozen"))
        mask = options["mask"] if "mask" in options else self.mask  # noqa: SIM401  (the old one may be unreadable)
        return object.__new__(Param)._start(*storage_for(new).pack(raw, new, mask))

    def copy(self) -> Param:
        """A Param with the same rules and numbers that shares nothing mutable with this one."""
        return self.replace(raw=self.raw) if self._storage.in_place else copy.copy(self)

    def __copy__(self) -> Param:
        return object.__new__(Param)._start(self._source, self._rules)

    def __deepcopy__(self, memo: dict[int, Any]) -> Param:
        return self.replace(raw=copy.deepcopy(self.raw, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_raw, (self.raw, {name: getattr(self, name) for name in OPTIONS})

    def __repr__(self) -> str:
        options = self._rules.fields()
        if not all(isinstance(leaf, jax.Array | np.ndarray | ArrayLike | jax.Ref) for leaf in self._leaves):
            return f"Param({', '.join([*map(repr, self._leaves), *describe(options)])})"
        try:
            value, mask = np.asarray(self.value), self.mask
            numbers = np.array2string(value, separator=", ", prefix="Param(", threshold=24, edgeitems=2, precision=6)
            shape = [f"shape={value.shape}"] if value.size > 24 or not value.size else []
            if options["mask"] is None and mask is not None:
                options["mask"] = _Text(f"{np.count_nonzero(mask)}/{mask.size}")
            parts = [numbers, *shape, f"dtype={self.dtype}", *describe(options | {"frozen": self.frozen})]
        except (TypeError, ValueError, RuntimeError):  # traced, donated, on other hosts, or not a value any more
            parts = [f"{self.dtype}{list(self.shape)}", *describe(self._rules.fields())]
        return f"Param({', '.join(parts)})"


class _Text(str):
    __repr__ = str.__str__


def from_raw(raw: Any, options: dict[str, Any]) -> Param:
    """Make a Param from its unconstrained numbers and any of its constructor's options. Pickles name this."""
    return Param(raw).replace(raw=raw, **options)


@dataclasses.dataclass(slots=True)
class _OnRequest:
    """Leaves that their storage hands out anew each time that JAX flattens the Param."""

    leaves: Leaves
    storage: ArrayStorage

    def __iter__(self) -> Iterator[Any]:
        yield from self.storage.flatten(self.leaves)


def _flat(leaves: Leaves, rules: Rules) -> tuple[Any, Rules]:
    storage = storage_for(rules)
    return leaves if type(storage).flatten is ArrayStorage.flatten else _OnRequest(leaves, storage), rules


def from_leaves(rules: Rules, leaves: Any) -> Param:
    """Unflatten. jit calls this for each Param that it returns, at each call."""
    param = _new(Param)
    if type(leaves[0]) is _CONCRETE_ARRAY and rules.storage == "array":
        param._flat = leaves, rules
    else:
        param._flat = _flat(storage_for(rules).unflatten(tuple(leaves), rules), rules)
    return param


def _flatten_with_keys(param: Param) -> tuple[list[tuple[Any, Any]], Rules]:
    keys = map(jax.tree_util.GetAttrKey, param._storage.keys)
    return list(zip(keys, param._leaves, strict=True)), param._rules


_new, _CONCRETE_ARRAY = object.__new__, _compat.CONCRETE_ARRAY
jax.tree_util.register_pytree_with_keys(Param, _flatten_with_keys, from_leaves, operator.attrgetter("_flat"))
