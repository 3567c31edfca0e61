"""Checkpoints that keep the rules: a manifest and some tensors, as one safetensors file or as a dict of arrays."""

from .files import load, save
from .states import from_state, to_state

__all__ = ["from_state", "load", "save", "to_state"]
