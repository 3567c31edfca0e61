"""All that importing the library changes in JAX. A program that runs without the library cannot tell.

- Primitives, and so all of `jax.lax`, take our types for arrays. JAX honours `__jax_array__` only in `jax.numpy`.
- `x @ w` lets a derived `w` do the product. JAX's operator would read its whole value first.
- Before jax 0.12.2, the derivative of a linear solve takes a frozen right-hand side, for which JAX would raise.
- `odeint` integrates the values of its state, as `odeint.py` explains.

A patch is left out if JAX lacks a private name that it needs.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import primitives
from jax.interpreters import ad

from . import private
from .arraylike import read

_ACCEPTED: set[type] = set()
_stock_asarray = private.find("asarray")
_stock_solve_jvp = ad.primitive_jvps[primitives.linear_solve_p]


def accept_as_operand(kind: type) -> None:
    """Let every primitive take a `kind` in the place of its `__jax_array__()`."""
    _ACCEPTED.add(kind)
    needed = [*map(private.find, ("register_canonicalize_value_handler", "canonicalize_value", "pytype_aval_mappings"))]
    if None not in needed:
        register, canonicalize, types = needed
        register(kind, lambda x: canonicalize(read(x)))
        types[kind] = lambda x: jax.typeof(read(x))


def defer_products_to(kind: type) -> None:
    """Let `array @ kind` reach `kind.__rmatmul__`."""

    def deferring(stock: Callable[[object, object], object]) -> Callable[[object, object], object]:
        return functools.wraps(stock)(lambda x, other: NotImplemented if isinstance(other, kind) else stock(x, other))

    owner: Any
    for owner in filter(None, (private.find("ArrayImpl"), jax.core.Tracer)):
        owner.__matmul__ = deferring(owner.__matmul__)


def _asarray(x: jax.typing.ArrayLike) -> jax.Array:
    """A dozen functions, such as `lax.split` and `lax.linalg.cholesky`, first call this helper. It has no registry."""
    return _stock_asarray(read(x) if type(x) in _ACCEPTED else x)


def _solve_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, const_lengths: Sequence[int], **params: object
) -> object:
    """JAX raises if the matrix and a part of the right-hand side have no tangent. That part gets one of zeros."""
    count = sum(const_lengths)
    others = [x for x in tangents if not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0]

    def filled(side: jax.Array, tangent: jax.Array) -> jax.Array:
        if not isinstance(tangent, ad.Zero):
            return tangent
        # The zeros are selected from another tangent, as JAX would drop constant ones again.
        return jnp.broadcast_to(jnp.where(False, others[0], 0).sum().real.astype(side.dtype), side.shape)

    if others and all(isinstance(x, ad.Zero) for x in tangents[: const_lengths[0]]):
        tangents = [*tangents[:count], *map(filled, primals[count:], tangents[count:])]
    return _stock_solve_jvp(primals, tangents, const_lengths=const_lengths, **params)


# The source line of an equation is then the user's, and never one of a patch or of an operator of Param.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)
if _stock_asarray is not None:
    private.replace("asarray", functools.wraps(_stock_asarray)(_asarray))
if jax.__version_info__ < (0, 12, 2):
    ad.primitive_jvps[primitives.linear_solve_p] = _solve_jvp
