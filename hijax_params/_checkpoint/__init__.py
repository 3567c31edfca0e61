"""Checkpoints that keep the rules: a manifest and some tensors, as one safetensors file or as a dict of arrays."""

from .adapters import load_adapter, save_adapter
from .export import save_weights
from .files import load, save
from .states import from_state, to_state
from .weights import load_weights

__all__ = ["from_state", "load", "load_adapter", "load_weights", "save", "save_adapter", "save_weights", "to_state"]
