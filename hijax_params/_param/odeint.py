"""Which parameters `odeint` must read before it integrates them: all whose leaves are not simply their values."""

from .._jax.odeint import read_in_odeint
from .._rules.rules import Rules
from .derived import Derived
from .param import Param


def _has_rules(node: object) -> bool:
    if isinstance(node, Param):
        return node._rules.replace(bounds=None, subclass=None) != Rules.of()
    return isinstance(node, Derived)


read_in_odeint(_has_rules)
