"""The dataclasses of this folder are pytrees, so that they can pass through `jit` and into loops."""

from __future__ import annotations

import dataclasses
from typing import Any, dataclass_transform

import jax

from .._jax.types import T


def static(**options: Any) -> Any:
    """A field of a `node` that holds no arrays."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def node(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
