"""`Param`: an NNX variable around a core Param, which has all the rules. `Ruled` is the same for any kind of variable.

What must stay true: the variable's value slot holds a core Param or a Derived, and its metadata holds the Param's
rules, so that a GraphDef has them too. Where one plain array says everything else, Flax is shown that array, so that
States, checkpoints and optimizers look as they do for a stock model.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from flax import nnx
from flax.nnx.variablelib import VariableMeta
from flax.typing import MISSING, Missing

from .. import _param as core
from .. import pickles
from .._jax.tracing import Tracer
from .._jax.types import T
from .._param import OPTIONS, Value
from .._rules.rules import Rules
from .._storage import storage_for
from . import _assignment, _hijax
from ._assignment import Inner
from ._reading import Readable

R = TypeVar("R", bound="Ruled")
Metadata = dict[str, Any]
CARRYING = contextvars.ContextVar("CARRYING", default=False)  # whether graph-mode jit is taking the values out
_RULES = "training_rules"  # the key in the metadata
_ONE_ARRAY = storage_for(Rules.of())
_DERIVED = "derived"  # stands there for a Derived, whose parts have the rules
_SLOT = vars(nnx.Variable)["_raw_value"]


class _Released(Metadata):
    """The metadata of a variable that has had a rule taken off, which `nnx.update` then takes off its target too.

    Any other variable without that rule is just weights. The mark is a type so that it is no part of a tree
    structure, and a snapshot, such as `nnx.clone` makes, does not have it.
    """


def _is_one_array(rules: Rules) -> bool:
    return rules.constraint is rules.bounds is None and storage_for(rules) is _ONE_ARRAY


def _on_leaf(rules: Rules) -> Rules:
    """In NNX's hijax mode a leaf knows its rules, as in `jax.tree.map(jax.grad(f), model)`. So it has hijax storage."""
    return rules.replace(storage="hijax") if storage_for(rules) is _ONE_ARRAY else rules


def _assignable(name: str) -> Any:
    def assign(self: Ruled, value: object) -> None:
        value = _assignment.assigned(self._core, value) if name == "raw" else value
        self._change(lambda param: setattr(param, name, value), takes_derived=name == "frozen")

    return property(lambda self: getattr(self._core, name), assign, doc=getattr(core.Param, name).__doc__)


class _NeverOpaque(VariableMeta):
    """Flax's metaclass would turn a new variable with `hijax=True` into an opaque value. `_hijax.py` says why not."""

    __call__ = type.__call__


class Ruled(Readable[T], metaclass=_NeverOpaque):
    """A variable with rules. It adds no slot, because a stock variable becomes one in `adopt`."""

    def __init__(self, value: Value, **options_and_metadata: Any) -> None:
        super().__init__(value, **options_and_metadata)  # type: ignore[arg-type]
        _hijax.check_mode(self._var_metadata)
        value, options = _SLOT.__get__(self), _pop_options(self._var_metadata)
        _SLOT.__delete__(self)
        is_ours = isinstance(value, Inner)
        self._store(_assignment.with_options(value, None, options) if is_ours else core.Param(value, **options))

    @classmethod
    def _new(cls, value: object, metadata: Metadata) -> Self:
        """Unflatten and `nnx.merge` come through here, so this is where the rule goes in."""
        rules = metadata.get(_RULES)
        if not isinstance(value, Inner):
            rules = rules or Rules.of()
            if rules == _DERIVED:
                raise _assignment.parts_are_missing()
            value = core.from_leaves(rules, (value,)) if _is_one_array(rules) else _assignment.from_value(rules, value)
        elif metadata["hijax"] and isinstance(rules, Rules) and rules != core.rules_of(value) == _on_leaf(rules):
            value = core.from_leaves(rules, (core.like(value),))  # type: ignore[arg-type]
        _hijax.check_mode(metadata)
        return super()._new(value, metadata)  # type: ignore[arg-type, return-value]

    @classmethod
    def from_metadata(cls, value: object, attributes: Mapping[str, Any]) -> Self:
        variable = cls._new(value, dict(attributes))
        # A traced plain array has not been through the rules yet, and a Derived must not be shared with the caller.
        if isinstance(value, Tracer | core.Derived):
            variable._store(copy.copy(variable._core))
        return variable

    @property
    def _core(self) -> Inner:
        return _SLOT.__get__(self)

    def _store(self, param: Inner) -> None:
        if _assignment.removes_a_rule(_held_by(self), param):
            object.__setattr__(self, "_var_metadata", _Released(self._var_metadata))
        _SLOT.__set__(self, param)
        metadata, rules = self._var_metadata, core.rules_of(param)
        metadata[_RULES] = _DERIVED if isinstance(param, core.Derived) else rules
        # A stock variable's own flag follows the rule. One in a Ref or in parts may change unseen, so it gets no copy.
        if metadata.pop("frozen", MISSING) is not MISSING and metadata[_RULES] is rules and rules.storage != "ref":
            metadata["frozen"] = rules.frozen

    @property
    def _raw_value(self) -> Any:
        """The variable's child in a pytree."""
        stored = _SLOT.__get__(self)
        if self.hijax and isinstance(stored, core.Param):
            rules = core.rules_of(stored)
            return stored if _on_leaf(rules) is rules else core.from_leaves(_on_leaf(rules), (core.like(stored),))
        return _as_flax_sees(stored)

    @_raw_value.setter
    def _raw_value(self, value: object) -> None:
        if isinstance(value, Inner):
            self._store(value)
        elif isinstance(_held_by(self), Inner):
            self._store(_assignment.with_value(self._core, value))
        else:  # Flax's constructor, which has yet to shard it
            _SLOT.__set__(self, value)

    def _check_can_update(self) -> None:
        if not core.refs_of(self._core):
            super()._check_can_update()

    def _change(self, assign: Callable[[Any], None], *, takes_derived: bool = False) -> None:
        self._check_can_update()
        param = _assignment.writable(self._core)
        if isinstance(param, core.Derived) and not takes_derived:
            raise _assignment.parts_are_missing()
        assign(param)
        self._store(param)

    # Assigning

    @property
    def value(self) -> Any:
        """The same as `param[...]`."""
        return self[...]

    @value.setter
    def value(self, value: Any) -> None:
        self[...] = value

    raw = _assignable("raw")
    frozen = _assignable("frozen")
    mask = _assignable("mask")

    def set_value(self, value: Value, *, index: object = MISSING) -> None:  # type: ignore[override]
        if self._var_metadata.get("on_set_value"):
            hooked = nnx.Variable._new(value, self._var_metadata)
            hooked.set_value(value)
            value = hooked.get_raw_value()
        value = _assignment.assigned(self._core, value)
        if isinstance(index, Missing):
            self._check_can_update()
            self._store(_assignment.own(_assignment.with_value(self._core, value)))
        elif index is ...:
            self._change(lambda param: setattr(param, "value", value))
        else:
            self._change(lambda param: param.__setitem__(index, value))

    # Flax moves values and metadata through these methods. None of them may drop a rule.

    def get_raw_value(self) -> Any:  # type: ignore[misc]
        return self._core if CARRYING.get() else _as_flax_sees(self._core)

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        new = contents(variable_state)
        self._take(new if isinstance(new, Inner) else _assignment.with_value(self._core, new), variable_state)

    def _load(self, source: object) -> None:
        """What `nnx.update` does: it takes the numbers, and removes no rule unless it was taken off `source`."""
        new = contents(source) if isinstance(source, nnx.Variable) else source
        if not isinstance(new, Inner):
            new = _assignment.with_value(self._core, new)
        elif not isinstance(getattr(source, "_var_metadata", None), _Released):
            new = _assignment.with_rules_added(self._core, new)
        self._take(new, source if isinstance(source, nnx.Variable) else self)

    def _take(self, param: Inner, like: nnx.Variable) -> None:
        if like is not self:
            self._var_metadata = like.get_metadata() | {"hijax": self.hijax, "ref": False}
        self._store(_assignment.own(param))

    def copy_from(self, other: nnx.Variable) -> None:
        if type(other) is not type(self):
            raise ValueError(f"cannot copy from a {type(other).__name__} into a {type(self).__name__}.")
        self.update_from_state(other)

    def set_metadata(self, *args: Any, **kwargs: Any) -> None:
        self._check_can_update()
        namesakes = _pop_options(self._var_metadata)  # a stock variable's own metadata, from before it had rules
        try:
            super().set_metadata(*args, **kwargs)
            options = _pop_options(self._var_metadata)
        finally:
            self._var_metadata.update(namesakes)
        self._store(_assignment.with_options(self._core, None, options))

    def copy(self, value: Value | Missing = MISSING, *, _copy_ref: bool = True, **updates: Any) -> Self:  # type: ignore[override]
        """A new variable, with another `value` or `raw`, other options or other metadata, and the rest as here."""
        param, options = self._core, _pop_options(updates)
        if _copy_ref:
            param = _assignment.with_new_refs(param)
        if "raw" in updates:
            options["raw"] = updates.pop("raw")
        if options:
            param = _assignment.with_options(param, None if isinstance(value, Missing) else value, options)
        elif isinstance(value, Inner):
            param = _assignment.with_rules_added(param, value)
        elif not isinstance(value, Missing):
            param = _assignment.with_value(param, value)
        return _successor(type(self), self._core, param, self._var_metadata | updates)

    replace = to_state = copy  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # A class from `ruled_type` has no name to be imported by.
        stock = _STOCK_TYPES.get(type(self), type(self))
        return pickles.call, ("nnx.variable", stock, self._core, dict(self._var_metadata))

    def _shown(self) -> nnx.Variable:
        value, metadata = _as_flax_sees(self._core), _without_rules(self._var_metadata)
        if not isinstance(value, Inner):  # which prints its own options
            metadata |= _assignment.given(core.rules_of(self._core).fields())
        return _STOCK_TYPES.get(type(self), nnx.Param)._new(value, metadata)


class Param(Ruled[T], nnx.Param[T]):  # type: ignore[misc]
    """An `nnx.Param` with the options and the members of `hp.Param`. Other keywords are NNX metadata.

    It is generic and can be subclassed, as `nnx.Param` is and can. `nnx.grad` and `jax.grad` both obey it. A gradient
    is a Param too, which you read with `.raw`.

    Args:
        value: an array, an `hp.Param` or an `hp.Derived`.
        **options_and_metadata: the options of `hp.Param`, and any NNX metadata.

    >>> from flax import nnx
    >>> import hijax_params.nnx as hpx
    >>> layer = nnx.Dict(w=hpx.Param(jnp.ones(2), mask=[True, False]), b=hpx.Param(1.0))
    >>> layer.b.frozen = True
    >>> grads = nnx.grad(lambda layer: jnp.sum(3 * layer.w + layer.b))(layer)
    >>> print(grads["w"].raw, grads["b"].raw)
    [3. 0.] 0.0
    """


_STOCK_TYPES: dict[type, type[nnx.Variable]] = {Param: nnx.Param, Ruled: nnx.Variable}


@functools.cache
def ruled_type(stock: type[nnx.Variable]) -> type[Ruled]:
    """The class that has the rules, and that NNX's filters select just where they select a `stock`."""
    if issubclass(stock, Ruled):
        return stock
    base: type[Ruled] = Param if issubclass(stock, nnx.Param) else Ruled
    if stock is _STOCK_TYPES[base]:
        return base
    ruled = types.new_class(stock.__name__, (stock, base), exec_body=lambda body: body.update(__module__=__name__))
    _STOCK_TYPES[ruled] = stock
    return ruled


def adopt(variable: nnx.Variable, param: Inner) -> Ruled:
    """Make `variable` one of ours, around `param`. It stays the same object, since others may share it."""
    _hijax.check_mode(variable._var_metadata)
    object.__setattr__(variable, "__class__", ruled_type(type(variable)))
    assert isinstance(variable, Ruled)
    variable._store(param)
    return variable


def contents(variable: nnx.Variable) -> Any:
    """The core Param or Derived in any variable, or else its plain value."""
    variable = _hijax.opened(variable)
    if isinstance(variable, Ruled):
        return variable._core
    value = variable.get_raw_value()
    return value[...] if variable.ref else value


def around(like: nnx.Variable, leaf: object) -> nnx.Variable:
    """A new variable with the class and the metadata of `like`, which has rules if `leaf` is one of ours."""
    like = _hijax.opened(like)
    old, metadata = type(like), like._var_metadata
    if isinstance(leaf, Inner):
        return _successor(ruled_type(old), like._core if isinstance(like, Ruled) else leaf, leaf, copy.copy(metadata))
    return _hijax.closed(_STOCK_TYPES.get(old, old)._new(leaf, _without_rules(metadata)))


def _successor(kind: type[R], old: Inner, new: Inner, metadata: Metadata) -> R:
    """A variable around `new`. It is marked as released if `new` lacks a rule that `old` has."""
    if _assignment.removes_a_rule(old, new):
        metadata = _Released(metadata)
    metadata.pop(_RULES, None)
    return kind._new(_assignment.own(new), metadata)


def _restored(stock: type[nnx.Variable], param: Inner, metadata: Metadata) -> Ruled:
    """Pickles of release 0.1 name this."""
    return ruled_type(stock)._new(param, metadata)


pickles.register({"nnx.variable": _restored})


def _as_flax_sees(stored: object) -> object:
    return core.like(stored) if isinstance(stored, core.Param) and _is_one_array(core.rules_of(stored)) else stored


def _held_by(variable: Ruled) -> object:
    try:
        return _SLOT.__get__(variable)
    except AttributeError:
        return None


def _pop_options(keywords: Metadata) -> Metadata:
    return {name: keywords.pop(name) for name in OPTIONS if name in keywords}


def _without_rules(metadata: Metadata) -> Metadata:
    return {name: value for name, value in metadata.items() if name != _RULES}
