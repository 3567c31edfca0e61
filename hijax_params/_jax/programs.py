"""What rewriting a traced program needs of JAX beyond its public names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import ad_checkpoint, ad_util, core, pjit, shard_map, source_info_util
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.sharding_impls import UnspecifiedValue
from jax.extend.core import JaxprEqn, primitives

from .equations import Body, operation

CHECKPOINTS = (primitives.remat_p, ad_checkpoint.RematTraced)
pvary_p = core.pvary_p
reshard_p = pjit.reshard_p
shard_map_p = shard_map.shard_map_p
split_p = lax.split_p
stop_gradient_p = ad_util.stop_gradient_p
unstack_p = lax.unstack_p


def traced(function: Callable[..., Sequence[object]], types: Sequence[jax.ShapeDtypeStruct]) -> Body:
    """The program of `function`, without what neither its results nor its side effects depend on."""
    closed = jax.make_jaxpr(function)(*types)
    opened = partial_eval.convert_constvars_jaxpr(closed.jaxpr)
    jaxpr, _ = partial_eval.dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=True)
    return Body(jaxpr, closed.consts, range(len(types)))


def in_trace(trace: Any) -> contextlib.AbstractContextManager[None]:
    """Compute in `trace`, which is the current one or lies around it. From a loop's body, that is before the loop."""
    return core.set_current_trace(trace)


def places_arrays(jit: JaxprEqn) -> bool:
    """Whether a call of `jit` says how its operands or its results are to be sharded or laid out."""
    shardings, layouts = ([*jit.params[f"in_{kind}"], *jit.params[f"out_{kind}"]] for kind in ("shardings", "layouts"))
    return not all(isinstance(x, UnspecifiedValue) for x in shardings) or any(x is not None for x in layouts)


def checkpoint_like(equation: JaxprEqn, function: Callable[[], Any]) -> Callable[[], Any]:
    """`function` under `jax.checkpoint`, with the options of `equation`."""
    params = equation.params["_prim"].params if "_prim" in equation.params else equation.params
    prevent_cse = any(jax.tree.leaves(params.get("prevent_cse", True)))
    return jax.checkpoint(function, policy=params["policy"], prevent_cse=prevent_cse)


def name_of(equation: JaxprEqn) -> str:
    """For people to read."""
    kind = operation(equation)
    return kind.__name__ if isinstance(kind, type) else str(kind)


def line_of(equation: JaxprEqn) -> str:
    """The file and the line of the user's code that `equation` came from, or an empty string."""
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return "" if frame is None else f"{os.path.basename(frame.file_name)}:{frame.start_line}"
