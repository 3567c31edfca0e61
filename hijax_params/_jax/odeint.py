"""A patch of `jax.experimental.ode.odeint`, which changes nothing for a state of plain arrays.

`odeint` adds the flattened slope to the flattened state, and never compares their structures. A slope that is computed
from values would be added to the stored numbers. So unless the slope has the state's own Params, as that of a
gradient flow has, the state is read first. The patch replaces two names that `odeint` looks up at each call.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax

from . import private
from .arraylike import read


@dataclasses.dataclass(frozen=True)
class _OnValues:
    """Dynamics that were traced with the values of the state, and those values."""

    dynamics: Callable[..., Any]
    state: object


def read_in_odeint(has_rules: Callable[[object], bool]) -> None:
    """Have `odeint` integrate the values of the nodes for which `has_rules` is true."""
    stock_solve = private.find("_odeint_wrapper")
    if stock_solve is None or private.find("custom_derivatives") is None:
        return

    def ruled(tree: object) -> list[object]:
        return [jax.tree.structure(node) for node in jax.tree.leaves(tree, is_leaf=has_rules) if has_rules(node)]

    def closure_convert(dynamics: Callable[..., Any], state: object, *args: object) -> tuple[object, object]:
        if not ruled(state) or (in_slope := ruled(jax.eval_shape(dynamics, state, *args))) == ruled(state):
            return jax.closure_convert(dynamics, state, *args)
        if in_slope:
            raise TypeError(
                "the dynamics given to odeint return Params, but not one like each Param of the state, so their "
                "numbers could not be added. Integrate hp.unwrap(y0), and return plain arrays."
            )
        state = jax.tree.map(read, state, is_leaf=has_rules)
        converted, constants = jax.closure_convert(dynamics, state, *args)
        return _OnValues(converted, state), constants

    def solve(dynamics: Any, rtol: float, atol: float, steps: float, step: float, state: object, *rest: object) -> Any:
        if isinstance(dynamics, _OnValues):
            dynamics, state = dynamics.dynamics, dynamics.state
        return stock_solve(dynamics, rtol, atol, steps, step, state, *rest)

    private.replace("custom_derivatives", types.SimpleNamespace(closure_convert=closure_convert))
    private.replace("_odeint_wrapper", solve)
