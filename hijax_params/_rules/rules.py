"""The rules of a parameter: all its options, which are its static aux data.

Equal rules are one object, so jit compares them by identity, with no call into Python.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import Booleans, Shaped
from . import slicing
from .bounds import Bounds
from .masks import StaticMask

if TYPE_CHECKING:
    from ..constraints import Constraint
    from .hooked import Hook

NOTHING = np.zeros((), bool)  # the mask of a frozen leaf
NOTHING.flags.writeable = False

# The storages whose leaves depend on who flattens them, by name and `dynamic_mask`. `_storage` fills this in.
CALLER_DEPENDENT: set[tuple[str, bool]] = set()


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
    is_plain: bool = dataclasses.field(init=False)  # whether the leaves are the same whoever flattens the Param

    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Rules]] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        is_plain = (self.storage, self.dynamic_mask) not in CALLER_DEPENDENT and not (
            self.hook or self.constraint or self.bounds
        )
        object.__setattr__(self, "is_plain", is_plain)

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
    ) -> Rules:
        fields = (storage, frozen, mask, dynamic_mask, hook, constraint, bounds)
        return cls._interned.get(fields) or cls._interned.setdefault(fields, cls(*fields))

    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def options(self) -> dict[str, Any]:
        """The same as the keywords of Param."""
        return self.fields() | {"mask": self.mask and self.mask.array, "bounds": self.bounds and self.bounds.pair}

    def replace(self, **changes: Any) -> Rules:
        return Rules.of(**(self.fields() | changes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rules.of, tuple(self.fields().values())

    def trainable(self, leaf: Shaped, *, strict: bool = True) -> Booleans | None:
        """The entries of `leaf` that the flag and the static mask let train, or None for all of them.

        A mask that does not line up with the leaf is an error if `strict`, and is skipped otherwise.
        """
        if self.frozen:
            return NOTHING
        if self.mask is None:
            return None
        return (slicing.require if strict else slicing.line_up)(self.mask, leaf)

    def __repr__(self) -> str:
        return f"Rules({', '.join(describe(self.fields()))})"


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
