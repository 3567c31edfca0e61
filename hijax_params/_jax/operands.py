"""Letting `jax.lax` take our types for arrays. JAX itself honours `__jax_array__` only in `jax.numpy`."""

from __future__ import annotations

import functools

import jax
from jax._src import core, dtypes
from jax._src.lax import lax

from .arraylike import read

_ACCEPTED: set[type] = set()
_stock_asarray = lax.asarray


def accept_as_operand(kind: type) -> None:
    """Let every primitive take a `kind` in the place of its `__jax_array__()`."""
    _ACCEPTED.add(kind)
    dtypes.register_canonicalize_value_handler(kind, lambda x: dtypes.canonicalize_value(read(x)))
    core.pytype_aval_mappings[kind] = lambda x: jax.typeof(read(x))


# A dozen functions, such as `lax.split` and `lax.linalg.cholesky`, first call this helper, which has no registry.
@functools.wraps(_stock_asarray)
def _asarray(x: jax.typing.ArrayLike) -> jax.Array:
    return _stock_asarray(read(x) if type(x) in _ACCEPTED else x)


lax.asarray = _asarray
