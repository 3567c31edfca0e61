"""The Flax linen backend. Importing it makes Param a variable box, so `model.apply` takes Params as it is."""

from .._extras import require

require("flax.linen", "flax")

from .._checkpoint.backends import load_weights
from . import _serialization  # noqa: F401  (registers with `flax.serialization`)
from ._box import with_rules
from ._implicit import custom_gradient, fixed_point
from ._statistics import frozen_statistics

__all__ = ["custom_gradient", "fixed_point", "frozen_statistics", "load_weights", "with_rules"]
