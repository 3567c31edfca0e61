"""Storages: the ways of laying a parameter out as pytree leaves. One file each, listed here."""

from __future__ import annotations

from .._rules.rules import Rules
from .array import ArrayStorage
from .base import Leaves, Storage
from .compact import CompactStorage
from .dynamic import DynamicMaskStorage
from .hijax import HijaxStorage
from .ref import RefStorage

__all__ = ["NAMES", "Leaves", "Storage", "storage_for", "takes_dynamic_masks"]

_REF = RefStorage()

# By name, and by whether the mask is dynamic.
_STORAGES: dict[tuple[str, bool], Storage] = {
    ("array", False): ArrayStorage(),
    ("array", True): DynamicMaskStorage(),
    ("hijax", False): HijaxStorage(),
    ("ref", False): _REF,
    ("ref", True): _REF,
    ("compact", False): CompactStorage(),
}
NAMES = tuple(dict.fromkeys(name for name, _ in _STORAGES))


def takes_dynamic_masks(name: str) -> bool:
    return (name, True) in _STORAGES


def storage_for(rules: Rules) -> Storage:
    try:
        return _STORAGES[rules.storage, rules.dynamic_mask]
    except KeyError:
        if rules.storage not in NAMES:
            raise ValueError(f"storage={rules.storage!r} is unknown. Choose one of {NAMES}.") from None
        raise ValueError(
            f"storage={rules.storage!r} builds the mask into its leaves, so it cannot have dynamic_mask=True. "
            'Use storage="array" or "ref" for a dynamic mask.'
        ) from None
