"""One run of `init` or `apply`, as the code inside it needs to know it.

Haiku gets plain arrays. The Params that they were read from are kept here.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import ClassVar

import haiku as hk
import jax

from .._trees.edits import unwrap
from ._flat_params import Bundles, Leaf, NextGetter
from ._init_record import InitRecord
from ._slots import Slots


class Run:
    """`params` and `state` are as the caller gave them, and `values` is what Haiku gets for `params`."""

    _current: ClassVar[contextvars.ContextVar[Run | None]] = contextvars.ContextVar("haiku_run", default=None)

    def __init__(self, params: Bundles | None = None, state: Bundles | None = None) -> None:
        self.params, self.state, self.values = params, state, unwrap(params)
        self.training: InitRecord | Slots | None = None  # what writes parameters, in a transform with state
        self.uncast: jax.Array | None = None  # during a read: the parameter before the model's own getters cast it

    @classmethod
    def current(cls) -> Run | None:
        return cls._current.get()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = self._current.set(self)
        try:
            yield
        finally:
            self._current.reset(token)

    def getter(self, next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        outer, self.uncast = self.uncast, value
        try:
            return next_getter(value)
        finally:
            self.uncast = outer

    def is_innermost(self) -> bool:
        """False inside a nested transform, as in `hk.layer_stack`. It shares our getters, but has names of its own."""
        theirs, ours = hk.get_params(), self.values or {}
        return theirs.keys() == ours.keys() and all(
            theirs[module].get(name) is value for module, bundle in ours.items() for name, value in bundle.items()
        )

    def given(self, context: hk.GetterContext) -> Leaf | None:
        """The caller's Param or array for the parameter that is being read, or None."""
        found = (self.params or {}).get(context.module_name, {}).get(context.name)
        return found if found is not None and self.is_innermost() else None


def writer(function: str) -> InitRecord | Slots:
    """What `function` writes parameters through: the InitRecord in `init`, and the Slots in `apply`."""
    run = Run.current()
    if run is None or run.training is None:
        raise ValueError(
            f"{function} keeps the new parameters in Haiku's state. Transform the function with "
            "hijax_params.haiku.transform_with_state or multi_transform_with_state."
        )
    return run.training
