"""Every private name of JAX that the library uses.

Each is looked up when it is needed, so a JAX that lacks one breaks only the feature that the table names. Four
attributes are private too: a tracer's `_trace`, an array's `_split` and `_committed`, and the parameter `_prim` of a
hijax equation.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax

_FAST_CALLS = "the speed of a jitted call"
_OPERANDS = "passing a Param to jax.lax"
_CLOSURES = "differentiating a closure, as Trainer, custom_gradient and fixed_point do"
_UPGRADES = "reading a program that has hijax primitives, as JAX's upgrade flags make"
_ODEINT = "a Param in the state of odeint"

# By name: its module in `jax`, and the feature that needs it.
NAMES = {
    "_all_registries": ("_src.tree_util", _FAST_CALLS),
    "dispatch_registry": ("_src.tree_util", _FAST_CALLS),
    "tracing_registry": ("_src.tree_util", "passing a tie from hp.ravel to a jitted function"),
    "pytype_aval_mappings": ("_src.core", _OPERANDS),
    "register_canonicalize_value_handler": ("_src.dtypes", _OPERANDS),
    "canonicalize_value": ("_src.dtypes", _OPERANDS),
    "asarray": ("_src.lax.lax", _OPERANDS),
    "ArrayImpl": ("_src.array", "the cheap product `x @ w` of a derived weight"),
    "convert_constvars_jaxpr": ("_src.interpreters.partial_eval", _CLOSURES),
    "discharge_state": ("_src.state.discharge", _CLOSURES),
    "ReadEffect": ("_src.state.types", _CLOSURES),
    "call_hi_primitive_p": ("_src.hijax", _UPGRADES),
    "RematTraced": ("_src.ad_checkpoint", _UPGRADES),
    "CustomJVPTraced": ("_src.hijax", _UPGRADES),
    "CustomVJPTraced": ("_src.hijax", _UPGRADES),
    "NamedAxisEffect": ("_src.core", "a collective inside custom_gradient or fixed_point"),
    "rules": ("_src.interpreters.remat", "hp.specialize with a policy of jax.checkpoint under the flag jax_remat3"),
    "_check_vma": ("_src.config", "a static mask inside shard_map"),
    "global_state": ("_src.distributed", "saving from several processes"),
    "_odeint_wrapper": ("experimental.ode", _ODEINT),
    "custom_derivatives": ("experimental.ode", _ODEINT),
}


def find(name: str) -> Any:
    """The object of that name, or None if this JAX lacks it."""
    return getattr(_module(name), name, None)


@functools.cache
def require(name: str) -> Any:
    """The object of that name, or an error that names the feature which cannot do without it."""
    if (found := find(name)) is None:
        module, feature = NAMES[name]
        raise NotImplementedError(
            f"jax {jax.__version__} has no jax.{module}.{name}, which hijax_params needs for {feature}. "
            "Upgrade hijax_params, or install an earlier jax."
        )
    return found


def replace(name: str, new: object) -> None:
    """Put `new` in the place of a name that `find` has found."""
    setattr(_module(name), name, new)


def _module(name: str) -> object:
    try:
        return importlib.import_module(f"jax.{NAMES[name][0]}")
    except ImportError:
        return None
