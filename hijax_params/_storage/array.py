"""`storage="array"`: one ordinary leaf."""

from __future__ import annotations

import jax

from .._rules.hold import is_guarded
from .._rules.rules import Rules
from .base import Leaves, Storage


class ArrayStorage(Storage):
    def guard(self, leaves: Leaves, rules: Rules) -> Leaves:
        return (rules.held(leaves[0]),)

    def raw(self, leaves: Leaves, rules: Rules) -> jax.Array:
        # A differentiation tracer was guarded on its way in. Any other may be differentiated later.
        return leaves[0] if is_guarded(leaves[0]) else self.guard(leaves, rules)[0]
