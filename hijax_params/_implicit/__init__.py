"""Custom and implicit derivatives of functions that close over parameters."""

from .custom import Rule, custom_gradient
from .equilibrium import fixed_point
from .lifted import Lifted

__all__ = ["Lifted", "Rule", "custom_gradient", "fixed_point"]
