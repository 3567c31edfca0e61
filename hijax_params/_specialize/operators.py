"""`x @ w`, `w @ x` and `w[ids]` outside `specialize`. Each is a program of one operation for the interpreter."""

from __future__ import annotations

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from .._jax.dtypes import is_integers
from .._jax.sharding import lookup_spec
from .._param import Derived, Param, products
from . import report
from .custom import Custom
from .interpreter import call, computed, tracked, untracked
from .structure import Structure, Value
from .weights import is_built_in, slot_of

Operation = Callable[[jax.Array, jax.Array], jax.Array]


def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    spec = lookup_spec(table, ids)
    return table.at[ids].get(out_sharding=PartitionSpec(*spec)) if any(spec) else table[ids]


def _rmatmul(weight: jax.Array, x: jax.Array) -> jax.Array:
    return x @ weight


def _interpreted(operation: Operation, weight: Value, operand: jax.Array) -> jax.Array:
    return call(operation, [tracked(weight, ""), operand], computed)


_compiled = jax.jit(_interpreted, static_argnums=0, inline=True)  # so that a call outside jit is traced only once


def _applied(operation: Operation, weight: Param | Derived, operand: jax.Array) -> jax.Array:
    with report.muted():  # this weight is no argument of a function that is being explained
        value = untracked(slot_of(weight))
        if not isinstance(value, Structure):
            return operation(value, operand)
        is_users = any(isinstance(inner, Custom) for inner in value.with_inner())  # its function may hold tracers
        return (_interpreted if is_users else _compiled)(operation, value, operand)


def _specialized(name: products.Name, weight: Param | Derived, operand: object) -> jax.Array | None:
    if isinstance(weight, Derived) and not is_built_in(weight):
        return None
    if name != "take":
        return _applied(operator.matmul if name == "matmul" else _rmatmul, weight, jnp.asarray(operand))
    ids, *rest = operand if isinstance(operand, tuple) and operand else (operand,)
    if not (weight.ndim and is_integers(ids) and all(isinstance(part, slice) or part is ... for part in rest)):
        return None
    return _applied(_take, weight, jnp.asarray(ids))[(*[slice(None)] * jnp.ndim(ids), *rest)]


products.specialized = _specialized
