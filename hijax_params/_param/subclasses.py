"""What an instance of a user's subclass of Param has beyond a Param: its class, and its attributes.

Both are part of its rules, so whatever rebuilds a Param from those rebuilds the instance. `__init__` is not run again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from .._rules.rules import Subclass

_READS = ("value", "raw", "__jax_array__")
_RULES = ("frozen", "mask", "trainable", "dynamic_mask", "hook", "constraint", "bounds", "storage")
REGISTRARS: list[Callable[[type], None]] = []  # each new subclass is given to these


def register_all(kind: type[object], register: Callable[[type], None]) -> None:
    """Give `kind` and all its subclasses, later ones too, to a registry that goes by the exact type."""
    register(kind)
    for subclass in kind.__subclasses__():
        register_all(subclass, register)
    if register not in REGISTRARS:
        REGISTRARS.append(register)


def check_class(kind: type, base: type) -> None:
    """JAX's transforms and the optimizer would go around a subclass's own way of reading a value or a rule."""
    for name in (*_READS, *_RULES):
        if getattr(kind, name) is not getattr(base, name):
            fix = (
                "To compute the value from the stored numbers, pass constraint=hp.constraints.custom(forward, "
                "inverse), or use hp.Derived."
                if name in _READS
                else "Pass the rule in its constructor, as in super().__init__(value, frozen=True)."
            )
            raise TypeError(f"{kind.__name__} overrides `{name}`, which a subclass of hp.Param cannot do. {fix}")


def describe(instance: object, internal: Collection[str]) -> Subclass:
    """The class and the attributes of `instance`, apart from the `internal` ones that every Param has."""
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    attributes = {name: x for name, x in ((in_dict or {}) | in_slots).items() if name not in internal}
    for name, value in attributes.items():
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"the attribute {name!r} of this {type(instance).__name__} is a {type(value).__name__}. A Param's "
                "attributes are static data for JAX, so they must be hashable: use strings, numbers and tuples."
            ) from None
    return Subclass(type(instance), tuple((name, _types(x), x) for name, x in sorted(attributes.items())))


def _types(value: object) -> object:
    return (type(value), *map(_types, value)) if isinstance(value, tuple) else type(value)


def instance_of(subclass: Subclass) -> Any:
    instance: object = object.__new__(subclass.kind)
    for name, _, value in subclass.attributes:
        object.__setattr__(instance, name, value)
    return instance
