"""A function and what it closes over, taken apart so that the latter can be differentiated.

The function is traced once, and every constant of its jaxpr becomes an input: parameters, state, integers and keys.
Swapping Python objects while the function runs would not do, as jitted helpers inside it are not run again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, primitives

from . import equations, private
from .tracing import current_trace, is_ref, outwards, staging_trace


def split_aux(result: object, has_aux: bool, what: str = "loss") -> tuple[Any, Any]:
    """The result of a user's function as `(what, aux)`, with None for a missing aux."""
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux=True, the function must return a pair ({what}, aux).")
    return result[0], result[1]


def abandon_traces(inside: object) -> None:
    """Call this before raising an exception that is caught further out, where the trace `inside` runs.

    JAX never frees the constants of a trace that an exception has ended.
    """
    traces: list[Any] = list(outwards(current_trace()))
    for trace in traces[: traces.index(inside)] if inside in traces else ():
        for each in (trace, getattr(trace, "tangent_trace", None)):
            if each is not None and (staging := staging_trace(each)) is each:
                staging.invalidate()


class Closure:
    """`fn` made pure, for arguments with the structure and types of `args`.

    Attributes:
        captured: what `fn` closes over: arrays, tracers, hijax values and Refs.
        written: the positions in `captured` of the Refs that `fn` assigns to.
        jaxpr: from `captured` and the leaves of `args` to the leaves of the result, and then each Ref's last contents.
    """

    def __init__(self, fn: Callable[..., Any], *args: object) -> None:
        def flat(*args: object) -> list[Any]:  # a new function each time, so JAX cannot serve a stale trace
            leaves, self.out_treedef = jax.tree.flatten(fn(*args))
            return leaves

        traced = jax.make_jaxpr(flat)(*args)
        self.captured: list[Any] = list(traced.consts)
        _refuse_unreachable_refs(traced.jaxpr)
        self.jaxpr, self.written = _opened(traced)

    def read(self) -> list[Any]:
        """`captured`, with each Ref's present contents in its place."""
        return [x[...] if is_ref(x) else x for x in self.captured]

    def __call__(self, values: Sequence[Any], *args: object) -> tuple[Any, dict[int, Any]]:
        """Run on `values` in the place of `captured`. Returns the result, and the new contents of `written`."""
        leaves, writes = self.split(
            jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *values, *jax.tree.leaves(args))
        )
        return self.out_treedef.unflatten(leaves), writes

    def split(self, results: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        """Sort the outputs of `jaxpr` into the leaves of the result, and the new contents of `written`."""
        count = self.out_treedef.num_leaves
        refs = [position for position, x in enumerate(self.captured) if is_ref(x)]
        return list(results[:count]), {at: x for at, x in zip(refs, results[count:], strict=True) if at in self.written}

    def commit(self, writes: dict[int, Any]) -> None:
        """Carry out the assignments that a call returned."""
        for position, contents in writes.items():
            self.captured[position][...] = jax.lax.stop_gradient(contents)


def _opened(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, set[int]]:
    """The pure jaxpr of a traced closure, and which of its constants it writes."""
    jaxpr, reading = closed.jaxpr, private.require("ReadEffect")
    targets = [getattr(effect, "input", None) for effect in jaxpr.effects if not isinstance(effect, reading)]
    written = {i for i, var in enumerate(jaxpr.constvars) if any(var is target for target in targets)}
    opened = ClosedJaxpr(private.require("convert_constvars_jaxpr")(jaxpr), ())
    if any(map(is_ref, closed.consts)):
        opened = private.require("discharge_state")(_with_ordinary_checkpoints(opened), lower=False)
    return opened, written


def _is_hijax_checkpoint(equation: JaxprEqn) -> bool:
    return equations.operation(equation) is private.find("RematTraced")


def _with_ordinary_checkpoints(value: Any) -> Any:
    """A jaxpr, or another parameter of an equation. JAX cannot take the Refs out of the checkpoint of `jax_remat3`."""

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        if _is_hijax_checkpoint(equation) and _takes_refs(equation):
            params = {"prevent_cse": True, "differentiated": False} | equation.params["_prim"].params
            equation = equation.replace(primitive=primitives.remat_p, params=params)
        if not (_takes_refs(equation) and equations.contains(equation, _is_hijax_checkpoint)):
            return equation
        return equation.replace(params={name: _with_ordinary_checkpoints(x) for name, x in equation.params.items()})

    if isinstance(value, Jaxpr):
        return value.replace(eqns=list(map(rewritten, value.eqns)))
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_with_ordinary_checkpoints(value.jaxpr))
    return tuple(map(_with_ordinary_checkpoints, value)) if type(value) is tuple else value


def _takes_refs(equation: JaxprEqn) -> bool:
    return any(isinstance(var.aval, jax.ref.AbstractRef) for var in equation.invars)


def _refuse_unreachable_refs(jaxpr: Jaxpr) -> None:
    """JAX cannot turn a Ref into an array inside a primitive that brings its own derivative."""
    for equation in jaxpr.eqns:
        if _takes_refs(equation):
            if equations.brings_its_own_derivative(equation):
                raise TypeError(
                    "a function with a derivative of its own (custom_vjp_call, custom_jvp_call or a linear solve) "
                    'closes over a Ref or a Param with storage="ref", and JAX cannot differentiate that. '
                    "Read `p.value` outside, and use the array."
                )
            for inner in equations.inner_jaxprs(equation):
                _refuse_unreachable_refs(inner)
