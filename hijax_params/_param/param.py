"""Param: a pytree node whose leaves are the numbers and whose aux data is the rules.

What must stay true: the leaves in a Param have been through their storage's `guard` whenever they are
differentiation tracers, so even code that takes them out with `jax.tree.leaves` cannot reach a held entry.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np

from .. import _storage
from .._jax import callers, pytrees, tracing
from .._jax.arraylike import read
from .._jax.patches import accept_as_operand
from .._jax.types import Booleans, Shape
from .._rules import mask_codes
from .._rules.bounds import BoundsLike
from .._rules.hooked import Hook, hooked_read
from .._rules.masks import MaskLike, as_booleans, broadcasts
from .._rules.rules import Rules, Subclass, as_flag
from .._storage import Leaves, Storage, storage_for
from ..constraints import Constraint
from . import custom_derivatives, guarded, products, pruned, releasing, subclasses
from .options import (
    OPTIONS,
    Options,
    StorageName,
    Value,
    as_array,
    check_option_names,
    checked_rules,
    in_dtype,
    raw_for,
)
from .printing import param_repr


class Param(custom_derivatives.Readable):
    """An array that carries its own training rules, which any `jax.grad` obeys.

    A Param reads as its `.value` in operators, indexing, array methods, `jnp` and `np.asarray`. `p.value = x`,
    `p[index] = x` and `p.raw = x` assign, also to held entries, and keep the shape and the dtype. A value is refused if
    it is outside its bounds, or outside its constraint or on its edge.

    A `custom_jvp` or `custom_vjp` function that only reads a Param as an array, or returns it unchanged, gets its
    value. That is one read, so the hook runs once, outside. One that maps over it, flattens it or returns it in a tree,
    as a solver does, gets the Param with its rules, and so do its other arguments that have the same rules.

    A subclass obeys every rule. JAX's transforms and the tree functions keep its class and its attributes, and do not
    call `__init__` again. The attributes are static data, so they must be hashable. A subclass cannot override `value`,
    `raw` or a rule, and `jax.export` cannot serialize it.

    Args:
        value: an array of a floating-point or complex dtype, which is kept.
        frozen: hold the whole parameter.
        mask: booleans that broadcast against the value. True means trainable.
        dynamic_mask: make the mask data, so that it may be traced, and is sliced by `scan`, `vmap` and `shard_map`.
        hook: a function from cotangent to cotangent, applied to each read in reverse mode. See `hp.hooks`.
        constraint: `.value` is then a function of the unconstrained `.raw`. See `hp.constraints`.
        storage: "array", "hijax", "ref" or "compact".
        bounds: `(lo, hi)`, closed, for each entry. `hp.optimizer` and `hp.Trainer` project each step into them. An end
            that the dtype cannot hold is rounded inwards.

    A gradient is a Param too. Read it with `.raw`:

    >>> w = hp.Param(jnp.array([1.0, 2.0]), mask=[True, False])
    >>> print(jax.grad(lambda w: jnp.sum(w**3))(w).raw)
    [3. 0.]
    """

    # `_unguarded` and `_trace` are set by the constructor and by assignments only: unflatten must stay cheap.
    __slots__ = ("__weakref__", "_stored", "_trace", "_unguarded")
    _stored: tuple[Leaves, Rules]

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        subclasses.check_class(cls, Param)
        _register(cls, lambda param: (param._leaves, param._rules))
        for register in subclasses.REGISTRARS:
            register(cls)

    def __init__(
        self,
        value: Value,
        *,
        frozen: bool = False,
        mask: MaskLike | None = None,
        dynamic_mask: bool = False,
        hook: Hook | None = None,
        constraint: Constraint | None = None,
        storage: StorageName = "array",
        bounds: BoundsLike | None = None,
    ) -> None:
        rules = checked_rules(frozen, dynamic_mask, hook, constraint, storage, bounds)
        self._start(*storage_for(rules).pack(raw_for(as_array(value), rules), rules, mask), None)

    def _start(self, leaves: Leaves, rules: Rules, before: Rules | None) -> Self:
        self._trace = tracing.current_trace()
        return self._set(leaves, rules, before)

    def _set(self, leaves: Leaves, rules: Rules, before: Rules | None) -> Self:
        if rules != before:
            releasing.note_rules(leaves, rules)
        self._stored, self._unguarded = (storage_for(rules).guard(leaves, rules), rules), leaves
        return self

    def _assign(self, leaves: Leaves, rules: Rules) -> None:
        """Change this object, unless the change belongs to a trace that the object would outlive."""
        if self._is_in_place:
            return
        now = tracing.current_trace()
        own = [getattr(self, "_trace", None), *map(tracing.trace_of, self._leaves)]
        if now not in own:
            new = filter(None, map(tracing.trace_of, self._storage.guard(leaves, rules)))
            around = [outer for trace in own for outer in tracing.outwards(trace)]
            leaks = any(trace not in around for trace in new)
            # In a compiled body, an assignment would happen once while tracing, even in a branch that is never taken.
            is_staged = tracing.staging_trace(now) not in (None, *map(tracing.staging_trace, own))
            if leaks or (is_staged and rules == self._rules and leaves is not self._source):
                raise TypeError(
                    "a traced function assigned to a Param from outside it, where the change would outlive its trace. "
                    'Use storage="ref" to assign in place, or pass the Param in and return it, '
                    "or make a new one with p.replace(...)."
                )
        self._set(leaves, rules, self._rules)

    @property
    def _leaves(self) -> Leaves:
        return self._stored[0]

    @property
    def _rules(self) -> Rules:
        if type(self) is Param:
            return self._stored[1]
        return self._stored[1].replace(subclass=subclasses.describe(self, Param.__slots__))

    @property
    def _storage(self) -> Storage:
        return storage_for(self._rules)

    @property
    def _is_in_place(self) -> bool:
        return bool(self._storage.refs(self._leaves))

    @property
    def _source(self) -> Leaves:
        """The leaves before this object's rules were applied, so that releasing it in a trace undoes freezing it."""
        return getattr(self, "_unguarded", self._leaves)

    def _checked(self, *, may_be_gradient: bool = False) -> Leaves:
        """The leaves, for code that goes by the mask. If a dynamic one is lost, this raises, or has NaN when traced."""
        return self._storage.checked(self._leaves, self._rules, may_be_gradient=may_be_gradient)

    def _check_new_numbers(self) -> None:
        """Traced numbers from outside have not met the mask, so it must be intact and must fit them."""
        if not self._rules.frozen and isinstance(self._leaves[0], tracing.Tracer) and not self._is_in_place:
            self._rules.trainable(self._storage.like(self._leaves))
            self._stored = self._checked(may_be_gradient=True), self._stored[1]

    # Reading

    @property
    def value(self) -> jax.Array:
        """The array that the model computes with. Assigning to it also changes held entries."""
        rules, storage = self._rules, self._storage
        if not (rules.hook or rules.constraint) or not (self._is_in_place or any(map(tracing.trace_of, self._leaves))):
            return self._present(storage.raw(self._leaves, rules), None)
        # A hook must not see held entries, and neither it nor a constraint suits a norm. So the mask must still fit.
        leaves = self._leaves if rules.frozen or not rules.hook else self._checked()
        return self._present(storage.raw(leaves, rules), storage.trainable(leaves, rules))

    @value.setter
    def value(self, value: Value) -> None:
        self.raw = raw_for(self._conform(value, self.shape), self._rules)

    def _present(self, raw: jax.Array, trainable: Booleans | None) -> jax.Array:
        hook, constraint = self._rules.hook, self._rules.constraint
        if (hook is None and constraint is None) or isinstance(raw, jax.ShapeDtypeStruct):
            return raw
        return hooked_read(raw if constraint is None else constraint.forward(raw), hook, trainable)

    @property
    def raw(self) -> jax.Array:
        """The stored numbers in the value's shape, before any constraint or hook. Read a gradient this way."""
        return self._storage.raw(self._leaves, self._rules)

    @raw.setter
    def raw(self, raw: Value) -> None:
        self._assign(self._storage.with_raw(self._source, self._rules, self._conform(raw, self.shape)), self._rules)
        self._check_new_numbers()

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.value)

    def __getitem__(self, index: object) -> jax.Array:
        part = products.specialized("take", self, index) if self._storage.packs_trainable else None
        return self.__jax_array__()[index] if part is None else part

    def __matmul__(self, other: Value) -> jax.Array:
        product = products.specialized("matmul", self, read(other)) if self._storage.packs_trainable else None
        return self.__jax_array__() @ read(other) if product is None else product

    def __setitem__(self, index: object, value: Value) -> None:
        raw = jnp.asarray(self._storage.unpack(self._source, self._rules))
        part = self._conform(value, None)
        if self.constraint or self._rules.bounds:  # their ends may differ by entry, so they need the whole shape
            inside = self.constraint.forward(jnp.zeros_like(raw)) if self.constraint else raw
            part = raw_for(inside.at[index].set(part), self._rules)[index]
        source, self.raw = self._source, raw.at[index].set(part)
        self._unguarded = releasing.cut_like(source, self._source)

    def _conform(self, value: Value, shape: Shape | None) -> jax.Array:
        """An assigned value, in this Param's dtype and broadcast to `shape`."""
        array = in_dtype(value, self.dtype)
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
        frozen = as_flag(frozen, "frozen")
        source = releasing.source_for(self._source, self._rules, {"frozen": frozen})
        self._assign(*self._storage.with_frozen(source, self._rules, frozen))

    @property
    def mask(self) -> Booleans | None:
        """Booleans that are True where an entry may train, or None. `frozen` does not change them.

        It raises if a dynamic mask is lost, or if the value was sliced and a static mask no longer lines up with it.
        """
        return self._storage.mask(self._leaves, self._rules)

    @mask.setter
    def mask(self, mask: MaskLike | None) -> None:
        source = releasing.source_for(self._source, self._rules, {"mask": mask})
        self._assign(*self._storage.with_mask(source, self._rules.replace(is_pruned=False), mask))

    @property
    def trainable(self) -> Booleans:
        """Booleans in the value's shape: True for each entry that is neither frozen nor masked out."""
        trainable = self._storage.trainable(self._checked(), self._rules)
        if trainable is None or isinstance(trainable, np.ndarray):
            return np.broadcast_to(True if trainable is None else trainable, self.shape)
        return trainable

    @property
    def dynamic_mask(self) -> bool:
        """Whether the mask is data, and not a part of the tree's structure."""
        return self._rules.dynamic_mask

    @property
    def hook(self) -> Hook | None:
        """The function that each read applies to its cotangent, or None."""
        return self._rules.hook

    @property
    def constraint(self) -> Constraint | None:
        """What turns `.raw` into `.value`, or None."""
        return self._rules.constraint

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        """`(lo, hi)`, which broadcast against the value, or None."""
        return None if self._rules.bounds is None else self._rules.bounds.pair

    @property
    def storage(self) -> StorageName:
        """How the numbers are laid out as pytree leaves."""
        return cast(StorageName, self._rules.storage)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self._storage.like(self._leaves))

    @property
    def dtype(self) -> np.dtype:
        return self._storage.like(self._leaves).dtype

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self._storage.like(self._leaves).sharding

    @property
    def _committed(self) -> bool:
        """`jax.lax.full_like` reads this beside `sharding`. Without it, the result would be bound to one device."""
        like = self._storage.like(self._leaves)
        return like.committed if isinstance(like, jax.Array) and not isinstance(like, tracing.Tracer) else True

    def replace(self, value: Value | None = None, *, raw: Value | None = None, **options: Unpack[Options]) -> Self:
        """Return a Param with new numbers or new options, and the rest as in this one.

        Args:
            value: a new `.value`, in any shape and dtype.
            raw: a new `.raw`, in the place of `value`.
            **options: the keywords of the constructor. A new constraint keeps `.value`.

        Returns:
            A Param of the same class. With ref storage it is a copy if it gets numbers, a flag or a mask. With only
            another hook it is a view, which shares all three.

        >>> hp.Param(jnp.ones(2), frozen=True).replace(value=jnp.zeros(3))
        Param([0., 0., 0.], dtype=float32, frozen=True)
        """
        check_option_names(options)
        if value is not None and raw is not None:
            raise ValueError("replace takes a value or a raw, but got both.")
        old, new = self._rules, self._rules_with(options)
        source = releasing.source_for(self._source, old, options)
        if value is not None or raw is not None:
            raw = as_array(raw) if value is None else raw_for(as_array(value), new)
            result = self._rebuilt(source, raw, new, options)
            result._check_new_numbers()
            return result
        if new.constraint == old.constraint and new.bounds in (None, old.bounds):
            return self._rebuilt(source, None, new, options)
        raw = self._storage.unpack(source, old)
        raw = raw_for(raw if old.constraint is None else old.constraint.forward(raw), new)
        return self._rebuilt(source, raw, new, options, is_own=True)

    def _rules_with(self, options: Options) -> Rules:
        """The checked rules after these changes, with no mask yet."""
        old, storage = self._rules, options.get("storage", self.storage)
        return checked_rules(
            options.get("frozen", old.frozen),
            options.get("dynamic_mask", old.dynamic_mask and _storage.takes_dynamic_masks(storage)),
            options.get("hook", old.hook),
            options.get("constraint", old.constraint),
            storage,
            options.get("bounds", self.bounds),
        ).replace(subclass=old.subclass)

    def _rebuilt(
        self, source: Leaves, raw: jax.Array | None, new: Rules, options: Options, *, is_own: bool = False
    ) -> Self:
        """A new Param with `raw`, or with the numbers of `source`. A `raw` that `is_own` was computed from those."""
        old, storage = self._rules, self._storage
        keeps_layout = raw is None or (raw.shape == self.shape and "mask" not in options and not self._is_in_place)
        if keeps_layout and storage_for(new) is storage:
            leaves = storage.copied(source) if options.keys() & {"frozen", "mask"} else source
            rules = new.replace(frozen=old.frozen, mask=old.mask)
            if raw is not None:
                leaves = storage.with_raw(leaves, rules, raw)
            if "mask" in options:
                leaves, rules = storage.with_mask(leaves, rules, options["mask"])
            if "frozen" in options:
                leaves, rules = storage.with_frozen(leaves, rules, new.frozen)
        else:
            leaves, rules = self._packed(storage.unpack(source, old) if raw is None else raw, new, options)
        if is_own or raw is None:
            leaves = releasing.cut_like(source, leaves)
        return _blank(rules)._start(leaves, rules.replace(is_pruned=old.is_pruned and rules.mask is old.mask), old)

    def _packed(self, raw: jax.Array, rules: Rules, options: Options) -> tuple[Leaves, Rules]:
        """New leaves for `raw`, with this Param's flag and mask unless `options` has others."""
        frozen = options.get("frozen", self.frozen)
        if "mask" not in options and self.dynamic_mask and not self._is_in_place:
            raw = self._storage.checked((raw, self._leaves[1]), rules)[0]
        mask = options["mask"] if "mask" in options else self.mask  # noqa: SIM401  (the old one may be unreadable)
        if self._is_in_place and any(isinstance(x, tracing.Tracer) for x in (frozen, mask)):
            # In a trace, the flag and the mask of a ref Param are data, and only a dynamic mask can hold them.
            mask = jnp.logical_not(frozen) & as_booleans(True if mask is None else mask, raw.shape)
            rules = rules.replace(frozen=False, dynamic_mask=True)
        else:
            rules = rules.replace(frozen=as_flag(frozen, "frozen"))
        return storage_for(rules).pack(raw, rules, mask)

    def _edited(self, edit: Callable[[jax.Array], jax.Array]) -> Self:
        """A new Param with `edit(numbers)`. They are those from before the rules, so a later release still works."""
        raw = edit(self._storage.unpack(self._source, self._rules))
        return self._rebuilt(self._source, raw, self._rules.replace(mask=None), {}, is_own=True)

    def copy(self) -> Self:
        """A Param with the same rules and numbers that shares nothing mutable with this one."""
        return self.replace(raw=self.raw) if self._is_in_place else copy.copy(self)

    def __copy__(self) -> Self:
        return _blank(self._rules)._start(self._source, self._rules, self._rules)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._edited(lambda raw: as_array(copy.deepcopy(raw, memo)))

    def __reduce__(self) -> tuple[Any, ...]:
        if has_no_mask(self):
            return without_mask, (self.replace(mask=None),)
        options = {name: getattr(self, name) for name in OPTIONS}
        return from_raw, (self.raw, options, self._rules.subclass, self._rules.is_pruned)

    def __repr__(self) -> str:
        return param_repr(self)

    def _reading(self) -> Rules | None:
        return self._rules if (self.hook or self.constraint) and not self._is_in_place else None

    def _as_read(self) -> Param:
        storage = "array" if self._is_in_place else self.storage
        return self.replace(self.value, hook=None, constraint=None, bounds=None, storage=storage)

    def _flatten(self) -> tuple[Leaves, Rules]:
        leaves, rules = self._leaves, self._rules
        # Equinox's filters leave None in the place of each Ref, and such a Param cannot be read.
        may_be_read = tracing.is_ref(leaves[0]) if self._is_in_place else rules.hook or rules.constraint
        if may_be_read and all(map(tracing.is_live, leaves)):
            caller = callers.flattener()
            if custom_derivatives.is_read(self, caller) or (self._is_in_place and caller.is_leafwise_primitive):
                return self._as_read()._flatten()
        return self._storage.flatten(leaves, rules), rules

    def _flatten_with_keys(self) -> tuple[list[tuple[object, object]], Rules]:
        leaves, rules = self._flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, storage_for(rules).keys), leaves, strict=True)), rules


def _blank(rules: Rules) -> Any:
    return object.__new__(Param) if rules.subclass is None else subclasses.instance_of(rules.subclass)


def from_raw(
    raw: Value, options: Mapping[str, Any], subclass: Subclass | None = None, is_pruned: bool = False
) -> Param:
    """Make a Param from its unconstrained numbers and any of its constructor's options. Pickles name this."""
    param = from_leaves(Rules.of(subclass=subclass), (as_array(raw),)).replace(raw=raw, **options)
    param._stored = param._leaves, param._rules.replace(is_pruned=is_pruned)
    return param


def has_no_mask(param: Param) -> bool:
    """Whether `param` has the leaf of a dynamic mask and no mask in it, as a gradient has, or an optimizer's moment."""
    return param.dynamic_mask and not param._is_in_place and mask_codes.is_absent(param._leaves[1])


def without_mask(param: Param) -> Param:
    """A Param with a dynamic mask, changed so that `has_no_mask` holds. Pickles name this."""
    return from_leaves(param._rules, (param._leaves[0], jnp.zeros_like(param._leaves[1])))


def from_leaves(rules: Rules, leaves: Iterable[Any]) -> Param:
    """Unflatten. Every derivative begins by calling this with its tracers, so this is where the rules go in."""
    param, leaves = _blank(rules), tuple(leaves)
    if all(map(tracing.is_live, leaves)):
        if tracing.is_gradient_input(leaves[0]) and not guarded.is_known(leaves, rules):
            if rules.is_pruned:
                pruned.check_zeros(leaves[0], rules)
            if rules.frozen:  # JAX then knows that nothing computed from it alone has a derivative
                leaves = jax.lax.stop_gradient(leaves)
        leaves = guarded.once(leaves, rules)
        if releasing.is_cut(leaves, rules):
            param._unguarded = releasing.Cut(leaves)
    param._stored = leaves, rules
    return param


def _from_results(rules: Rules, leaves: Leaves) -> Param:
    """Unflatten what a compiled function returns. Those arrays are concrete, and this runs at each call."""
    param = object.__new__(Param) if rules.subclass is None else _blank(rules)
    param._stored = leaves, rules
    return param


def _register(kind: type[Param], stored: Callable[[Param], tuple[Leaves, Rules]]) -> None:
    methods = pytrees.Methods(kind._flatten, from_leaves, kind._flatten_with_keys)
    pytrees.register(kind, methods, dispatch=pytrees.Methods(stored, _from_results))
    accept_as_operand(kind)


_register(Param, operator.attrgetter("_stored"))  # a jitted call then enters no Python for the Params that it takes
