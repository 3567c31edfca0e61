"""Reading a traced program and the parameters of its equations, for `hp.specialize`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, set_current_trace
from jax.interpreters import partial_eval
from jax.sharding import Sharding

from .equations import Body, operation


def without_dead_code(closed: ClosedJaxpr) -> Body:
    """A program without what neither its results nor its side effects depend on."""
    jaxpr, _, _ = partial_eval.dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    return Body(jaxpr, closed.consts, range(len(jaxpr.invars)))


def in_trace(trace: Any) -> contextlib.AbstractContextManager[None]:
    """Compute in `trace`, which is the current one or lies around it. From a loop's body, that is before the loop."""
    return set_current_trace(trace)


def places_arrays(jit: JaxprEqn) -> bool:
    """Whether a call of `jit` says how its operands or its results are to be sharded or laid out."""
    shardings, layouts = ([*jit.params[f"in_{kind}"], *jit.params[f"out_{kind}"]] for kind in ("shardings", "layouts"))
    return any(isinstance(x, Sharding) for x in shardings) or any(x is not None for x in layouts)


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
    found = re.match(r".*?:\d+(?=[: ])", source_info_util.summarize(equation.source_info))  # then the column and name
    return os.path.basename(found[0]) if found else ""
