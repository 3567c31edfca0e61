"""What an equation of a jaxpr is, and which jaxprs it contains. Primitives are told apart by identity, never by name.

JAX's upgrade flags turn `checkpoint`, `custom_jvp` and `custom_vjp` into hijax primitives. Both forms are known here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, primitives

from . import private
from .primitives import pvary_p, shard_map_p
from .tracing import JAX_VERSION

Operation = Primitive | type
Wanted = Callable[[JaxprEqn], bool]


def _hijax_forms(*names: str) -> set[type]:
    return set(filter(None, map(private.find, names)))


CHECKPOINTS: set[Operation] = {primitives.remat_p, *_hijax_forms("RematTraced")}
_CALLS = {primitives.jit_p, primitives.closed_call_p, *CHECKPOINTS}
_CUSTOM: set[Operation] = {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}
_CUSTOM |= _hijax_forms("CustomJVPTraced", "CustomVJPTraced")
_CALL_HIJAX = private.find("call_hi_primitive_p")


class Body(NamedTuple):
    jaxpr: Jaxpr
    constants: Sequence[object]
    shared: range  # the operands of the equation that it gets unchanged, as its first inputs


def operation(equation: JaxprEqn) -> Operation:
    """The primitive of `equation`, or the class of its hijax primitive."""
    is_hijax = equation.primitive is _CALL_HIJAX
    return type(equation.params["_prim"]) if is_hijax else equation.primitive


def is_call(equation: JaxprEqn) -> bool:
    """Whether `equation` only runs its body: `jit` and `checkpoint`."""
    return operation(equation) in _CALLS


def has_custom_rule(equation: JaxprEqn) -> bool:
    """Whether `equation` calls a `custom_jvp` or a `custom_vjp`."""
    return operation(equation) in _CUSTOM


def brings_its_own_derivative(equation: JaxprEqn) -> bool:
    return has_custom_rule(equation) or equation.primitive is primitives.linear_solve_p


def only_retypes(equation: JaxprEqn) -> bool:
    return equation.primitive in (primitives.convert_element_type_p, pvary_p)


def inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr in the parameters of `equation`, whatever it does with them."""

    def found(value: object) -> Iterator[Jaxpr]:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield value
        elif isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from found(item)
        elif value is equation.params.get("_prim"):
            yield from found(getattr(value, "params", ()))
        else:
            yield from found(getattr(value, "jaxpr", ()))

    return list(found(equation.params))


def contains(equation: JaxprEqn, wanted: Wanted) -> bool:
    inner = (each for jaxpr in inner_jaxprs(equation) for each in jaxpr.eqns)
    return any(wanted(each) or contains(each, wanted) for each in inner)


def bodies(equation: JaxprEqn) -> list[Body]:
    """The jaxprs that `equation` runs. An unknown equation raises, so call this only if its contents matter."""
    kind, params, count = operation(equation), equation.params, len(equation.invars)
    jaxprs = inner_jaxprs(equation)
    if kind in _CALLS or kind in _CUSTOM:
        found = [(jaxprs[0], range(count))]
    elif kind is primitives.cond_p:
        found = [(branch, range(1, count)) for branch in jaxprs]
    elif kind is primitives.scan_p:
        found = [(params["jaxpr"], range(scan_counts(equation)[0]))]
    elif kind is primitives.while_p:
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        found = [(params["cond_jaxpr"], range(split)), (params["body_jaxpr"], range(split, end))]
    elif kind in (shard_map_p, primitives.linear_solve_p):
        found = [(jaxpr, range(0)) for jaxpr in jaxprs]
    else:
        raise NotImplementedError(
            f"a Param is read inside {getattr(kind, '__name__', kind)} (jax {JAX_VERSION}), which hijax_params cannot "
            "look into, so its rules could be missed. Read `p.value` outside it, and use the array."
        )
    return [Body(getattr(body, "jaxpr", body), getattr(body, "consts", ()), shared) for body, shared in found]


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """What is computed inside this has the source line, the names, the mesh and the metadata of `equation`."""
    source = equation.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=name_stack), equation.ctx.manager:
        yield


def bind(equation: JaxprEqn, operands: Sequence[object]) -> list[Any]:
    """Run one equation of a jaxpr."""
    primitive = equation.primitive
    with context_of(equation):
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many are its carry. The rest are sliced."""
    params = equation.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def named_axes(jaxpr: Jaxpr) -> set[Hashable]:
    return {effect.name for effect in jaxpr.effects if isinstance(effect, private.require("NamedAxisEffect"))}
