"""The Flax linen backend. Importing it makes Param a variable box, so `model.apply` takes Params as it is."""

from .._extras import require

require("flax.linen", "flax")

from .._files.external.backends import load_weights
from . import _derived, _partitioned, _serialization, _ties  # noqa: F401  (they register with Flax, or wrap it)
from ._box import with_rules
from ._implicit import custom_gradient, fixed_point
from ._statistics import frozen_statistics

__all__ = ["custom_gradient", "fixed_point", "frozen_statistics", "load_weights", "with_rules"]
