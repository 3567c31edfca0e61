"""The Flax linen backend. Importing it makes Param a variable box, so `model.apply` takes Params as it is."""

from .._extras import require

require("flax.linen", "flax")

from jax.extend.source_info_util import register_exclusion

from .._files.external.backends import load_weights
from . import _derived, _partitioned, _serialization, _ties  # noqa: F401  (they register with Flax, or wrap it)
from ._box import with_rules
from ._implicit import custom_gradient, fixed_point
from ._statistics import frozen_statistics

# The wrappers are on the stack of plain Flax code, whose equations must keep their own source lines.
register_exclusion(__path__[0])

__all__ = ["custom_gradient", "fixed_point", "frozen_statistics", "load_weights", "with_rules"]
