"""The backend for Flax NNX: a `Param` that is an `nnx.Param`, and an `Optimizer` that obeys it.

The tree functions, such as `hp.freeze`, accept NNX modules and States without an import of this module.
"""

from .._extras import require
from .._files.external.backends import load_weights

require("flax.nnx", "flax")

from . import _box, _patches  # noqa: F401  (they register NNX's variables with the tree functions, and wrap Flax)
from ._implicit import custom_gradient, fixed_point
from ._optimizer import Optimizer
from ._variable import Param

__all__ = ["Optimizer", "Param", "custom_gradient", "fixed_point", "load_weights"]
