"""How a variable with rules is read and shown. Every route to its numbers goes through the core."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx import reprlib
from flax.typing import MISSING, Missing
from jax.typing import DTypeLike

from .. import _param as core
from .._jax.arraylike import METHODS, PROPERTIES, method, read
from .._jax.patches import accept_as_operand, defer_products_to
from .._jax.types import T
from .._param import OPTIONS
from . import _ties

_MEMBERS = {
    *OPTIONS,
    "raw",
    "trainable",
    "fn",
    "parts",
    "shape",
    "dtype",
    "ndim",
    "size",
    "itemsize",
    "nbytes",
    "sharding",
}


class _Deferred:
    """What JAX checks each operand of `@` against. `isinstance` of a variable's class is slow, and true of tracers."""

    __slots__ = ()


defer_products_to(_Deferred)


class Readable(nnx.Variable[T], _Deferred):
    """The reading half of `Ruled`, which implements `_core` and `_shown`."""

    __array_priority__ = core.Param.__array_priority__

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        accept_as_operand(cls)

    @property
    def _core(self) -> core.Param | core.Derived:
        raise NotImplementedError

    def _shown(self) -> nnx.Variable:
        """A stock variable to print in this one's place."""
        raise NotImplementedError

    def get_value(self, *, index: object = MISSING) -> Any:
        """With no index a Derived stays one, so that its products are cheap and a pure dict has its parts."""
        inner = _ties.readable(self._core, self)
        if self._var_metadata.get("on_get_value"):
            return nnx.Variable._new(inner.value, self._var_metadata).get_value(index=index)
        if isinstance(index, Missing):
            return inner if isinstance(inner, core.Derived) else inner.value
        return inner.value if index is ... else inner[index]

    def __jax_array__(self) -> jax.Array:
        return read(self.get_value())

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._core.shape

    def __len__(self) -> int:
        return len(self._core)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.get_value(), dtype=dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        # Flax would hand `.T`, `.sum` and the like to the stored array, past the hook and the constraint.
        if name in object.__getattribute__(self, "_var_metadata"):
            return self._var_metadata[name]
        if name in _MEMBERS or name in getattr(self._core, "__dict__", ()):  # a subclass of hp.Param has attributes
            return getattr(self._core, name)
        if name in METHODS:
            return method(name).__get__(self)
        if name in PROPERTIES or (not name.startswith("_") and hasattr(jax.Array, name)):
            return getattr(read(self), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __nnx_repr__(self) -> Iterator[reprlib.Object | reprlib.Attr]:
        return self._shown().__nnx_repr__()

    def __treescope_repr__(self, path: str | None, subtree_renderer: object) -> object:
        return self._shown().__treescope_repr__(path, subtree_renderer)
