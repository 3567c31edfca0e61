"""Reading and writing: our own `checkpoints`, and `external` files. What the two share is at this level."""

from .checkpoints.files import load, save
from .checkpoints.states import from_state, to_state
from .external.export import save_weights
from .external.load import load_weights
from .external.peft import load_adapter, save_adapter

__all__ = ["from_state", "load", "load_adapter", "load_weights", "save", "save_adapter", "save_weights", "to_state"]
