"""The Flax linen backend. Importing it makes Param a variable box, so `model.apply` takes Params as it is."""

from .._extras import require

require("flax.linen", "flax")

from .._weights import load_weights  # noqa: E402
from . import _serialization  # noqa: E402, F401  (registers with `flax.serialization`)
from ._box import with_rules  # noqa: E402
from ._implicit import custom_gradient, fixed_point  # noqa: E402
from ._statistics import frozen_statistics  # noqa: E402

__all__ = ["custom_gradient", "fixed_point", "frozen_statistics", "load_weights", "with_rules"]
