"""The built-in derived parameters. Each is `hp.Derived` with a function of its own, as a user could write it."""

from ._lora import Lora, lora
from ._quantize import Quantized, quantize
from ._sets import orthogonal, positive_definite, simplex
from ._tie import merge, tie

__all__ = ["Lora", "Quantized", "lora", "merge", "orthogonal", "positive_definite", "quantize", "simplex", "tie"]
