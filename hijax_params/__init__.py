"""Parameters that carry their own training rules, which any `jax.grad` obeys."""

from . import _export, constraints, hooks  # noqa: F401  (`_export` registers Param with `jax.export`)
from ._optimizer import OptimizerState, optimizer
from ._param import Param, is_param
from ._ravel import ravel
from ._summary import summary
from ._trainer import Trainer
from ._tree import combine, freeze, partition, unfreeze, unwrap, wrap

__version__ = "0.1.0"

__all__ = [
    "OptimizerState",
    "Param",
    "Trainer",
    "combine",
    "constraints",
    "freeze",
    "hooks",
    "is_param",
    "optimizer",
    "partition",
    "ravel",
    "summary",
    "unfreeze",
    "unwrap",
    "wrap",
]
