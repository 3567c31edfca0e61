"""The Haiku backend: transforms that accept and keep Params, and what modules can do inside them.

It uses Haiku's public API only.
"""

from .._extras import require

require("haiku", "haiku")

from .. import pickles
from .._files.external.backends import load_weights
from .._trees.initializers import with_rules
from ._custom_gradient import custom_gradient
from ._fixed_point import fixed_point
from ._get_set import get_params, set_params
from ._ownership import TrainingState
from ._slots import take_params
from ._statistics import frozen_statistics
from ._train import train
from ._transform import getter, multi_transform, multi_transform_with_state, transform, transform_with_state

pickles.register({"haiku.TrainingState": TrainingState})

__all__ = [
    "custom_gradient",
    "fixed_point",
    "frozen_statistics",
    "get_params",
    "getter",
    "load_weights",
    "multi_transform",
    "multi_transform_with_state",
    "set_params",
    "take_params",
    "train",
    "transform",
    "transform_with_state",
    "with_rules",
]
