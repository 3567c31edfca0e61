"""All that importing the library changes in JAX. None of it changes a result on JAX's own types.

- Primitives, and so all of `jax.lax`, take our types for arrays. JAX honours `__jax_array__` only in `jax.numpy`.
- `x @ w` lets a derived `w` do the product. JAX's operator would read its whole value first.
- The error of `jax.grad` about an integer leaf gets a note on what to do with a model's integer buffers.
- Before jax 0.12.2, a linear solve gets the tangents that its derivative lacks, for which JAX would raise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax._src import api, core, dtypes
from jax._src.lax import lax
from jax.extend.core import primitives
from jax.interpreters import ad

from .arraylike import read
from .tracing import CONCRETE_ARRAY

_ACCEPTED: set[type] = set()
_stock_asarray, _stock_check = lax.asarray, api._check_input_dtype_grad
_stock_solve_jvp = ad.primitive_jvps[primitives.linear_solve_p]


def accept_as_operand(kind: type) -> None:
    """Let every primitive take a `kind` in the place of its `__jax_array__()`."""
    _ACCEPTED.add(kind)
    dtypes.register_canonicalize_value_handler(kind, lambda x: dtypes.canonicalize_value(read(x)))
    core.pytype_aval_mappings[kind] = lambda x: jax.typeof(read(x))


def defer_products_to(kind: type) -> None:
    """Let `array @ kind` reach `kind.__rmatmul__`."""

    def deferring(stock: Callable[[object, object], object]) -> Callable[[object, object], object]:
        return functools.wraps(stock)(lambda x, other: NotImplemented if isinstance(other, kind) else stock(x, other))

    for owner in (CONCRETE_ARRAY, jax.core.Tracer):
        owner.__matmul__ = deferring(owner.__matmul__)  # type: ignore[attr-defined, operator]


# A dozen functions, such as `lax.split` and `lax.linalg.cholesky`, first call this helper, which has no registry.
@functools.wraps(_stock_asarray)
def _asarray(x: jax.typing.ArrayLike) -> jax.Array:
    return _stock_asarray(read(x) if type(x) in _ACCEPTED else x)


def _check_differentiable(holomorphic: bool, allow_int: bool, leaf: object) -> None:
    try:
        _stock_check(holomorphic, allow_int, leaf)
    except TypeError as error:
        if "allow_int" in str(error):
            error.add_note(
                "If this is a model's integer buffer, leave it out: trainable, rest = hp.partition(params). "
                "Differentiate `trainable`, and call hp.combine(trainable, rest) in the loss."
            )
        raise


def _solve_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, const_lengths: Sequence[int], **params: object
) -> object:
    """A right-hand side made from frozen weights has no tangent. It gets zeros that are selected from another one,
    as JAX would drop constant zeros again."""
    count = sum(const_lengths)
    others = [x for x in tangents if not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0]

    def filled(side: jax.Array, tangent: jax.Array) -> jax.Array:
        if not (isinstance(tangent, ad.Zero) and others):
            return tangent
        return jnp.broadcast_to(jnp.where(False, others[0], 0).sum().real.astype(side.dtype), side.shape)

    sides = map(filled, primals[count:], tangents[count:])
    return _stock_solve_jvp(primals, [*tangents[:count], *sides], const_lengths=const_lengths, **params)


lax.asarray, api._check_input_dtype_grad = _asarray, _check_differentiable  # type: ignore[assignment]
if jax.__version_info__ < (0, 12, 2):
    ad.primitive_jvps[primitives.linear_solve_p] = _solve_jvp
