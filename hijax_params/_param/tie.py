"""Tie: the function of a Derived that has no parts, and is computed from another place in its tree."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import jax

from .._jax.types import Shape
from .._rules.formula import Formula, Function


@dataclasses.dataclass(frozen=True)
class Tie(Formula, name="tie"):
    """Both paths are from the root of the tree that `hp.tie` was given."""

    path: str
    to: str
    fn: Function | None
    shape: Shape
    dtype: str

    def __call__(self) -> jax.Array:
        raise TypeError(
            f"{self.path!r} is tied to {self.to!r} and has no numbers of its own, so it cannot be read alone. Call "
            "hp.unwrap on the whole tree inside the loss, or use hp.specialize(loss), hp.ravel or a backend's apply."
        )

    @property
    def label(self) -> str:
        return f"tied to {self.to!r}"

    def target(self, places: Iterable[str]) -> str:
        """The path of the target. `places` are the paths of this tie and of each Derived that has since taken it in.

        Its tree may have been nested, or had its root cut off.
        """
        for now in places:
            if f"/{now}".endswith(f"/{self.path}"):
                return now.removesuffix(self.path) + self.to
            if self.path.endswith(f"/{now}"):
                root = self.path.removesuffix(now)
                return self.to.removeprefix(root) if self.to.startswith(root) else f"../{self.to}"
        return self.to

    def apply(self, target: jax.Array) -> jax.Array:
        """The value, from that of the target. In a stack of trees, the function gets one member at a time."""
        if (fn := self.fn) is None:
            return target
        for _ in range(jax.eval_shape(fn, target).ndim - len(self.shape)):
            fn = jax.vmap(fn)
        return jax.eval_shape(fn, target) if isinstance(target, jax.ShapeDtypeStruct) else fn(target)
