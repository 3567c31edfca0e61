"""Checkpoints that other tools quantized. Each format has a file, whose `read` joins a weight's codes and scales.

What must stay true: codes never pass for weights. They are joined with their scales, or the source is refused.
"""

from .detection import dequantized
from .keep_codes import kept
from .own import OwnTensor

__all__ = ["OwnTensor", "dequantized", "kept"]
