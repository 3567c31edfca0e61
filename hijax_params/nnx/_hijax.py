"""NNX's own hijax mode, in which a stock variable is one opaque JAX value around an ordinary variable.

A variable with rules never becomes such a value, even with `hijax=True`. It would be one leaf, which arithmetic under
`jax.tree.map` replaces by a bare array, so a solver would drop its rules at the first step. It stays a pytree node.
"""

from __future__ import annotations

from collections.abc import Mapping

import flax
from flax import nnx
from flax.nnx import graphlib, variablelib
from flax.nnx.variablelib import HijaxVariable

_DIFFERENTIATES = "has_qdd" not in HijaxVariable.__slots__  # a variable that changes in a trace has no derivative


def check_mode(metadata: Mapping[str, object]) -> None:
    """Refuse the kinds of variable whose stock layers have no gradient either."""
    if metadata["ref"]:
        raise TypeError(
            "a parameter with NNX's own ref=True cannot have rules. Convert the model with "
            'nnx.with_vars(model, hijax=False, ref=False), and use storage="ref" instead.'
        )
    if metadata["hijax"] and not _DIFFERENTIATES:
        raise TypeError(
            f"rules on a parameter with hijax=True need flax 0.12.9 or later: flax {flax.__version__} cannot "
            "differentiate one. Upgrade, or convert the model with nnx.with_vars(model, hijax=False)."
        )


def opened(variable: nnx.Variable) -> nnx.Variable:
    """A copy of the ordinary variable inside a hijax one. Any other variable as it is."""
    return variablelib._get_hijax_state(variable) if isinstance(variable, HijaxVariable) else variable


def closed(variable: nnx.Variable) -> nnx.Variable:
    """The inverse of `opened`, for a variable without rules."""
    return variablelib._new_hijax_from_variable(variable) if variable.hijax else variable  # type: ignore[return-value]


def replace_variables(model: object, successors: Mapping[int, nnx.Variable]) -> None:
    """Put each successor at every place of `model` where the variable with its id stands."""
    for _, parent in list(nnx.iter_graph([model], graph=True)):
        kind = graphlib.get_node_impl(parent)
        for key, child in kind.node_dict(parent).items() if kind else ():
            if id(child) not in successors:
                continue
            if child is model or not (kind and kind.set_key):
                raise TypeError(
                    "a stock variable with hijax=True cannot take rules in place, and this one is alone or in an "
                    "immutable container, where it cannot be replaced. Call model = hp.wrap(model) first."
                )
            if isinstance(parent, nnx.Pytree):  # whose `set_key` would update the old variable
                setattr(parent, str(key), successors[id(child)])
            else:
                kind.set_key(parent, key, successors[id(child)])
