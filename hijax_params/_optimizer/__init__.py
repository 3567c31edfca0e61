"""The optimizer wrapper and Trainer. Under both, a held entry never moves and has no influence."""

from .param_labels import labels
from .state import Layout, OptimizerState, Seat
from .wrapper import Optimizer, optimizer

__all__ = ["Layout", "Optimizer", "OptimizerState", "Seat", "labels", "optimizer"]
