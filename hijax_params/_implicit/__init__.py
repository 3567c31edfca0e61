"""Custom and implicit derivatives of functions that close over parameters."""

from ._custom_gradient import custom_gradient
from ._fixed_point import fixed_point
from ._lifted import Lifted

__all__ = ["Lifted", "custom_gradient", "fixed_point"]
