"""Parameters that carry their own training rules, which any `jax.grad` obeys."""

from . import _export, constraints, hooks, pruning  # noqa: F401  (`_export` registers Param with `jax.export`)
from ._checkpoint import from_state, load, save, to_state
from ._covariance import covariance
from ._implicit import custom_gradient, fixed_point
from ._optimizer import OptimizerState, optimizer
from ._param import Param
from ._ravel import ravel
from ._sites import is_param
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
    "covariance",
    "custom_gradient",
    "fixed_point",
    "freeze",
    "from_state",
    "hooks",
    "is_param",
    "load",
    "optimizer",
    "partition",
    "pruning",
    "ravel",
    "save",
    "summary",
    "to_state",
    "unfreeze",
    "unwrap",
    "wrap",
]
