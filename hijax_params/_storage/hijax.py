"""`storage="hijax"`: the leaf's own type carries the rules, so they follow it out of the Param."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat
from .._hitype import box, type_of, unbox
from .._hold import hold, is_recording
from .._rules import NOTHING, Rules
from .._slicing import line_up
from .array import ArrayStorage, Leaves


class _Boxed(tuple[Any]):
    """The one leaf, with the ordinary array in it at hand.

    Reading the Param then puts no hijax value into a closure, where JAX's solvers could not differentiate it.
    """

    array: Any

    @classmethod
    def of(cls, leaf: Any, array: Any) -> _Boxed:
        leaves = cls((leaf,))
        leaves.array = array
        return leaves


class HijaxStorage(ArrayStorage):
    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        raw = self.unpack(leaves, rules)
        if not (isinstance(raw, jax.Array | np.ndarray) and jnp.issubdtype(raw.dtype, jnp.inexact)):
            return leaves
        if rules.mask is not None and line_up(rules.mask, raw) is None:  # a norm, say, which the mask is not about
            return (hold(raw, NOTHING if rules.frozen else None),)
        return _Boxed.of(box(raw, rules), raw)

    def flatten(self, leaves: Leaves) -> Leaves:
        if _compat.tree_caller() == "arrays_only":
            return (unbox(leaves[0]),)
        if is_recording() and isinstance(leaves, _Boxed) and (ruled := type_of(leaves[0])) is not None:
            # So that a traced closure captures the array only, however it reads the Param.
            return (box(leaves.array, ruled.rules),)
        return leaves

    def unflatten(self, leaves: Leaves, rules: Rules) -> Leaves:
        (leaf,) = leaves
        if _compat.is_differentiated(leaf):
            return super().unflatten(leaves, rules)
        if not _compat.is_live(leaf):
            return leaves
        ruled = type_of(leaf)
        if ruled is not None and ruled.rules is rules:
            return _Boxed.of(leaf, unbox(leaf))
        # Arithmetic on the leaf gives an ordinary array, as in `optax.apply_updates`. It gets its type back here.
        return self.guard(leaves, rules)

    def unpack(self, leaves: Leaves, rules: Rules) -> Any:
        return leaves.array if isinstance(leaves, _Boxed) else unbox(leaves[0])

    def raw(self, leaves: Leaves, rules: Rules) -> Any:
        return self._held(self.unpack(leaves, rules), leaves, rules)
