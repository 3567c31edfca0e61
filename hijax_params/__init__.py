"""Parameters that carry their own training rules, which any `jax.grad` obeys."""

from . import constraints, derived, hooks, pickles, pruning  # noqa: F401  (`pickles` has no public name)
from ._adapters import lora, mix_adapters, without_adapters
from ._files import from_state, load, load_adapter, load_weights, save, save_adapter, save_weights, to_state
from ._implicit import custom_gradient, fixed_point
from ._implicit.covariance import covariance
from ._optimizer import OptimizerState, labels, optimizer
from ._optimizer.trainer import Trainer
from ._param import Derived, Param
from ._specialize import jit, specialize
from ._trees.edits import combine, freeze, partition, unfreeze, unwrap, wrap
from ._trees.mapping import map
from ._trees.sites import is_param
from ._trees.tables import summary
from ._trees.vectors import ravel
from .derived import merge, quantize, tie

__version__ = "0.2.0"

__all__ = [
    "Derived",
    "OptimizerState",
    "Param",
    "Trainer",
    "combine",
    "constraints",
    "covariance",
    "custom_gradient",
    "derived",
    "fixed_point",
    "freeze",
    "from_state",
    "hooks",
    "is_param",
    "jit",
    "labels",
    "load",
    "load_adapter",
    "load_weights",
    "lora",
    "map",
    "merge",
    "mix_adapters",
    "optimizer",
    "partition",
    "pruning",
    "quantize",
    "ravel",
    "save",
    "save_adapter",
    "save_weights",
    "specialize",
    "summary",
    "tie",
    "to_state",
    "unfreeze",
    "unwrap",
    "without_adapters",
    "wrap",
]
