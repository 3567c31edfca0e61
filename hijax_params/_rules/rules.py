"""The rules of a parameter: all its options, which are its static aux data.

Equal rules are one object, so jit compares them by identity, with no call into Python.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Booleans, Shaped, T
from . import slicing
from .bounds import Bounds
from .hold import hold
from .masks import StaticMask

if TYPE_CHECKING:
    from ..constraints import Constraint
    from .hooked import Hook

NOTHING = np.zeros((), bool)  # the mask of a frozen leaf
NOTHING.flags.writeable = False

_OPTIONS = ("storage", "frozen", "mask", "dynamic_mask", "hook", "constraint", "bounds")


class Subclass(NamedTuple):
    """A user's subclass of Param, and the attributes of one instance."""

    kind: type
    attributes: tuple[tuple[str, Hashable, Hashable], ...]  # with their types, as 1, 1.0 and True are equal

    def __repr__(self) -> str:
        return f"{self.kind.__name__}({', '.join(f'{name}={value!r}' for name, _, value in self.attributes)})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rules:
    """Make these with `Rules.of` or `replace`, which intern them."""

    storage: str
    frozen: bool
    mask: StaticMask | None
    dynamic_mask: bool
    hook: Hook | None
    constraint: Constraint | None
    bounds: Bounds | None
    subclass: Subclass | None
    # Whether pruning made the mask, so that the held entries were zeros. It serves only a check, so rules that differ
    # in nothing else are equal, and their trees have one structure.
    is_pruned: bool

    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Rules]] = weakref.WeakValueDictionary()

    @classmethod
    def of(
        cls,
        storage: str = "array",
        frozen: bool = False,
        mask: StaticMask | None = None,
        dynamic_mask: bool = False,
        hook: Hook | None = None,
        constraint: Constraint | None = None,
        bounds: Bounds | None = None,
        subclass: Subclass | None = None,
        is_pruned: bool = False,
    ) -> Rules:
        fields = (storage, frozen, mask, dynamic_mask, hook, constraint, bounds, subclass, is_pruned and bool(mask))
        return cls._interned.get(fields) or cls._interned.setdefault(fields, cls(*fields))

    def fields(self) -> dict[str, Any]:
        """The options of Param, as they are stored."""
        return {name: getattr(self, name) for name in _OPTIONS}

    def options(self) -> dict[str, Any]:
        """The same as the keywords of Param."""
        return self.fields() | {"mask": self.mask and self.mask.array, "bounds": self.bounds and self.bounds.pair}

    def replace(self, **changes: Any) -> Rules:
        fields = {**self.fields(), "subclass": self.subclass, "is_pruned": self.is_pruned, **changes}
        return Rules.of(**fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and (self is other or self._compared == other._compared)

    def __hash__(self) -> int:
        return hash(self._compared)

    @functools.cached_property
    def _compared(self) -> tuple[object, ...]:
        return *self.fields().values(), self.subclass

    def __reduce__(self) -> tuple[Any, ...]:
        return Rules.of, (*self._compared, self.is_pruned)

    def trainable(self, leaf: Shaped, *, strict: bool = True) -> Booleans | None:
        """The entries of `leaf` that the flag and the static mask let train, or None for all of them.

        A mask that does not line up with the leaf is an error if `strict`, and is skipped otherwise.
        """
        if self.frozen:
            return NOTHING
        if self.mask is None:
            return None
        return (slicing.require if strict else slicing.line_up)(self.mask, leaf)

    def held(self, leaf: T) -> T:
        """`leaf`, with no derivative at the entries that the flag and the static mask hold."""
        if self.frozen:
            return hold(leaf, NOTHING)
        return cast(T, slicing.held(leaf, self.mask)) if self.mask and isinstance(leaf, Tracer) else leaf

    def __repr__(self) -> str:
        return f"Rules({', '.join([*describe(self.fields()), *map(repr, filter(None, [self.subclass]))])})"


def describe(options: dict[str, Any]) -> list[str]:
    """`name=value` for each option that is not at its default."""
    defaults = Rules.of().fields()
    return [
        f"{name}={getattr(value, '__name__', None) or repr(value)}"
        for name, value in options.items()
        if value is not defaults[name] and not (name == "storage" and value == "array")
    ]


def as_flag(flag: object, name: str) -> bool:
    if isinstance(flag, Tracer):
        raise TypeError(
            f"`{name}` is traced, but it must be known when JAX traces the function. To freeze on a traced "
            "condition, use a scalar dynamic mask: Param(value, mask=~condition, dynamic_mask=True)."
        )
    if np.asarray(flag).ndim != 0 or np.asarray(flag).dtype.kind not in "biu" or np.asarray(flag) not in (0, 1):
        raise TypeError(f"`{name}` must be True or False, but it is {flag!r}. To hold single entries, pass mask=.")
    return bool(flag)
