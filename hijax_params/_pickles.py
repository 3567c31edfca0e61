"""Pickles name the module of each class. These are the names in released pickles that no module has any more."""

import sys

from ._implicit import iteration
from ._rules import masks
from ._storage import hitype
from ._trees import tables

for _name, _module in {
    "_masks": masks,
    "_hitype": hitype,
    "_summary": tables,
    "_implicit._iteration": iteration,
}.items():
    sys.modules[f"{__package__}.{_name}"] = _module
