"""Custom and implicit derivatives of functions that close over parameters, and what the backends build theirs on."""

from .arguments import Arguments, Rule, decorate
from .call import Call
from .custom import custom_gradient
from .equilibrium import fixed_point, solution_in
from .names import Name, Named, named_in

__all__ = [
    "Arguments",
    "Call",
    "Name",
    "Named",
    "Rule",
    "custom_gradient",
    "decorate",
    "fixed_point",
    "named_in",
    "solution_in",
]
