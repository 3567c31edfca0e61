"""The built-in derived parameters. Each is `hp.Derived` with a function of its own, as a user could write it."""

from ._lora import Lora
from ._merge import merge
from ._quantize import quantize
from ._quantized import Quantized
from ._sets import orthogonal, positive_definite, simplex
from ._tie import tie

__all__ = ["Lora", "Quantized", "merge", "orthogonal", "positive_definite", "quantize", "simplex", "tie"]
