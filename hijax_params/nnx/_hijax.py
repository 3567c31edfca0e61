"""NNX's own hijax mode, in which a variable is one opaque JAX value around the leaves of an ordinary one.

Each method of it unflattens the ordinary variable, calls that, and takes any change of a leaf for an assignment, which
a transform forbids. So the leaves wait in a `Packed`, where nothing touches them, and each read applies the rules.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import flax
import jax
from flax import nnx
from flax.nnx import variablelib
from flax.nnx.variablelib import HijaxVariable

from .. import _param as core
from .._storage import hitype

V = TypeVar("V", bound=nnx.Variable)
_DIFFERENTIATES = "has_qdd" not in HijaxVariable.__slots__  # a variable that changes in a trace has no derivative


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    leaves: list[jax.Array]
    treedef: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, param: core.Param | core.Derived) -> Packed:
        leaves, treedef = jax.tree.flatten(param)
        if any(map(core.refs_of, leaves)):
            raise TypeError('a variable with hijax=True cannot hold Refs. Use another storage than "ref".')
        return cls(list(map(hitype.unbox, leaves)), treedef)

    def unpack(self) -> core.Param | core.Derived:
        return self.treedef.unflatten(self.leaves)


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


def closed(variable: V) -> V:
    """The inverse of `opened`."""
    return variablelib._new_hijax_from_variable(variable) if variable.hijax else variable  # type: ignore[return-value]


def put_back(variable: nnx.Variable, changed: nnx.Variable) -> None:
    """Give `variable` what has become of `opened(variable)`, its class included."""
    if isinstance(variable, HijaxVariable):
        if type(variable) is HijaxVariable:  # for a tracer, Flax raises below
            object.__setattr__(variable, "_var_type", type(changed))
        variablelib._set_hijax_state(variable, changed)
