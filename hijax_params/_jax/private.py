"""Every private name of JAX that the library uses.

Each is looked up when it is needed, so a JAX that lacks one breaks only the feature that the table names.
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

# By name: its module in `jax._src`, and the feature that needs it.
NAMES = {
    "_all_registries": ("tree_util", _FAST_CALLS),
    "dispatch_registry": ("tree_util", _FAST_CALLS),
    "tracing_registry": ("tree_util", "passing a tie from hp.ravel to a jitted function"),
    "pytype_aval_mappings": ("core", _OPERANDS),
    "register_canonicalize_value_handler": ("dtypes", _OPERANDS),
    "canonicalize_value": ("dtypes", _OPERANDS),
    "asarray": ("lax.lax", _OPERANDS),
    "ArrayImpl": ("array", "the cheap product `x @ w` of a derived weight"),
    "convert_constvars_jaxpr": ("interpreters.partial_eval", _CLOSURES),
    "discharge_state": ("state.discharge", _CLOSURES),
    "ReadEffect": ("state.types", _CLOSURES),
    "call_hi_primitive_p": ("hijax", _UPGRADES),
    "RematTraced": ("ad_checkpoint", _UPGRADES),
    "CustomJVPTraced": ("hijax", _UPGRADES),
    "CustomVJPTraced": ("hijax", _UPGRADES),
    "NamedAxisEffect": ("core", "a collective inside custom_gradient or fixed_point"),
    "rules": ("interpreters.remat", "hp.specialize with a policy of jax.checkpoint under the flag jax_remat3"),
    "_check_vma": ("config", "a static mask inside shard_map"),
    "global_state": ("distributed", "saving from several processes"),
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
            f"jax {jax.__version__} has no jax._src.{module}.{name}, which hijax_params needs for {feature}. "
            "Upgrade hijax_params, or install an earlier jax."
        )
    return found


def replace(name: str, new: object) -> None:
    """Put `new` in the place of a name that `find` has found."""
    setattr(_module(name), name, new)


def _module(name: str) -> object:
    try:
        return importlib.import_module(f"jax._src.{NAMES[name][0]}")
    except ImportError:
        return None
