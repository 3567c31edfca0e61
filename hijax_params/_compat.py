"""All that depends on a JAX version or on a private JAX name.

No other file imports `jax._src` or reads JAX's version, and a test keeps it so.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax._src import config, core, hijax, source_info_util
from jax._src.array import ArrayImpl
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.state import discharge
from jax._src.state import types as state_types

Tracer = jax.core.Tracer
CONCRETE_ARRAY: type = ArrayImpl

HiPrim: Any = getattr(hijax, "HiPrim", None) or getattr(hijax, "VJPHiPrimitive")  # noqa: B009

# In jax 0.10 one hijax primitive in a jitted function makes each call miss the fast dispatch path.
HI_PRIMITIVES_DISPATCH_FAST = hasattr(hijax, "HiPrim")

PRIVATE_ARRAY_METHODS = ("_split",)  # `jacrev` calls these on the leaves of a gradient

_DIFFERENTIATION_TRACERS = (ad.JVPTracer, ad.LinearizeTracer)


def is_differentiated(x: object) -> bool:
    """Whether the innermost transform that traces `x` is a derivative."""
    return isinstance(x, _DIFFERENTIATION_TRACERS)


def is_forward_mode(x: object) -> bool:
    return isinstance(x, ad.JVPTracer)


def is_gradient_input(x: object) -> bool:
    """Whether `x` is an argument of a reverse-mode derivative, not something computed from one."""
    tangent = x.tangent if isinstance(x, ad.LinearizeTracer) else None
    return isinstance(tangent, partial_eval.DynamicJaxprTracer) and tangent.parent is None


def current_trace() -> object:
    return core.trace_ctx.trace


def trace_of(x: object) -> object:
    """The transform that traces `x`, or None for a concrete value."""
    return x._trace if isinstance(x, Tracer) else None


def is_ref(x: object) -> bool:
    return isinstance(x, core.Ref) or (isinstance(x, Tracer) and isinstance(x.aval, state_types.AbstractRef))


# The functions whose flattening or unflattening of a Param needs a special answer, by what `tree_caller` calls them.
_TREE_CALLERS = {
    ("jax._src.api", "value_and_grad_f"): "derivative",
    ("jax._src.api", "jacfun"): "derivative",
    ("jax._src.api", "device_put"): "arrays_only",
    ("jax._src.custom_derivatives", "__call__"): "custom_derivative",
    ("jax._src.flatten_util", "unravel_pytree"): "user",
    ("jax._src.flatten_util", "ravel_pytree"): "arrays_only",
    ("jax._src.interpreters.batching", "flatten_fun_for_vmap"): "arrays_only",
    ("jax._src.lax.control_flow.conditionals", "cond"): "arrays_only",
    ("jax._src.lax.control_flow.conditionals", "_switch_internal"): "arrays_only",
    ("jax._src.shard_map", "wrapped"): "arrays_only",
}


def tree_caller() -> str:
    """Who is flattening or unflattening a Param now. The pytree protocol does not say, so the stack has to.

    - "derivative": `jax.grad` or a Jacobian, on the argument that it differentiates.
    - "custom_derivative": a `custom_jvp` or `custom_vjp` function, on its arguments.
    - "arrays_only": a function that cannot take a hijax value.
    - "tree_map", or else "transform" for the rest of JAX, and "user" for all other code.
    """
    is_map = False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module in ("jax._src.tree_util", "jax._src.tree", "jax._src.flattree"):
            is_map = is_map or function.startswith("tree_map")
        elif not module.startswith(("hijax_params._param", "hijax_params._storage", __name__)):
            otherwise = "tree_map" if is_map else "transform" if module.startswith("jax.") else "user"
            return _TREE_CALLERS.get((module, function), otherwise)
        frame = frame.f_back
    return "user"


def staging_trace(trace: object) -> object:
    """The innermost `jit`, `scan`, `cond` or the like around `trace`: code there runs once, to be compiled."""
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace


def varying_mesh_axes(x: Any) -> dict[str, int]:
    """The sizes of the `shard_map` axes along which `x` may differ between devices."""
    mesh = jax.sharding.get_abstract_mesh()
    names = jax.typeof(x).mat.varying if config._check_vma.value else mesh.manual_axes
    return {name: mesh.shape[name] for name in names}


def mapped_type(size: int, axis: int | None, aval: Any) -> Any:
    return core.mapped_aval(size, axis, aval)


def unmapped_type(size: int, axis: int | None, aval: Any) -> Any:
    return core.unmapped_aval(size, axis, aval)


def open_closure(closed: Any) -> tuple[Any, set[int]]:
    """Turn a traced closure into a pure jaxpr, and say which of its constants it writes.

    The jaxpr takes the constants and then the arguments, with an array in the place of each Ref. It returns
    the outputs and then the final value of each Ref.
    """
    jaxpr = closed.jaxpr
    writes = (state_types.WriteEffect, state_types.AccumEffect)
    targets = [effect.input for effect in jaxpr.effects if isinstance(effect, writes)]
    written = {i for i, var in enumerate(jaxpr.constvars) if any(var is target for target in targets)}
    opened = partial_eval.close_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr))
    if any(is_ref(const) for const in closed.consts):
        opened = discharge.discharge_state(opened, lower=False)
    return opened, written


def run_jaxpr(closed: Any, args: Sequence[Any]) -> list[Any]:
    return core.eval_jaxpr(closed.jaxpr, closed.consts, *args)


def accumulate(accumulator: Any, cotangent: Any) -> None:
    """Add to the cotangent of an operand, in the transpose rule of a hijax primitive."""
    if isinstance(accumulator, ad.GradAccum):
        accumulator.accum(cotangent)


def is_live(x: object) -> bool:
    """False for a tracer whose transform has ended."""
    return not isinstance(x, Tracer) or x._trace.is_valid()


def encloses(trace: Any, others: Sequence[Any]) -> bool:
    """Whether one of `others` runs inside `trace`."""
    for other in others:
        while other is not None:
            other = getattr(other, "parent_trace", None)
            if other is trace:
                return True
    return False


def bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Run one equation of a jaxpr."""
    primitive, source = equation.primitive, equation.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=name_stack), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def is_call(equation: Any) -> bool:
    """Whether `equation` only runs its body: `jit` and `checkpoint`."""
    return equation.primitive.name in ("jit", "remat2")


def bodies(equation: Any) -> list[tuple[Any, Sequence[Any], range]]:
    """The jaxprs in a call or in control flow, each with its constants.

    The range says which operands of `equation` the jaxpr gets unchanged, as its first inputs.
    """
    name, params, count = equation.primitive.name, equation.params, len(equation.invars)
    found = []
    if is_call(equation):
        found = [(params["jaxpr"], range(count))]
    elif name == "cond":
        found = [(branch, range(1, count)) for branch in params["branches"]]
    elif name == "scan":
        shared = params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])
        found = [(params["jaxpr"], range(shared))]
    elif name == "while":
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        found = [(params["cond_jaxpr"], range(split)), (params["body_jaxpr"], range(split, end))]
    return [(getattr(body, "jaxpr", body), getattr(body, "consts", ()), shared) for body, shared in found]


def operation(equation: Any) -> Any:
    """What `equation` does: its hijax primitive, the name of its `custom_jvp` or jitted function, or its own name."""
    name, params = equation.primitive.name, equation.params
    if name == "custom_jvp_call":
        return params["call_jaxpr"].jaxpr.debug_info.func_name
    return params["name"] if name == "jit" else params.get("_prim", name)


def named_axes(jaxpr: Any) -> set[Any]:
    return {effect.name for effect in jaxpr.effects if isinstance(effect, core.NamedAxisEffect)}


def vary_like(x: Any, *types: Any) -> Any:
    """`x`, varying over each `shard_map` axis that one of `types` varies over, as a loop's carry must."""
    missing = {axis for like in types for axis in like.mat.varying} - jax.typeof(x).mat.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def without_numpy(x: Any) -> Any:
    """`x`, or a copy if it is a NumPy array under `vmap`, on which `custom_vjp` fails in jax 0.12."""
    inner = x
    while isinstance(inner, batching.BatchTracer):
        inner = inner.val
    return x.copy() if inner is not x and isinstance(inner, np.ndarray) else x


def is_custom_jvp(equation: Any) -> bool:
    return equation.primitive.name == "custom_jvp_call"


def brings_its_own_derivative(equation: Any) -> bool:
    return is_custom_jvp(equation) or equation.primitive.name in ("custom_vjp_call", "custom_linear_solve")


def only_retypes(equation: Any) -> bool:
    return operation(equation) in ("convert_element_type", "pvary")


def is_where(equation: Any) -> bool:
    return operation(equation) == "_where"


def manual_type(x: Any) -> Any:
    """How `x` varies over the axes of a `shard_map`, as far as its type says."""
    return jax.typeof(x).mat
