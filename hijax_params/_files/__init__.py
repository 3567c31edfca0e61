"""Reading and writing: our own `checkpoints`, and `external` files. What the two share is at this level."""

from .checkpoints.save_load import load, save
from .checkpoints.state_dict import from_state, to_state
from .external.load import load_weights
from .external.peft import load_adapter, save_adapter
from .external.save import save_weights

__all__ = ["from_state", "load", "load_adapter", "load_weights", "save", "save_adapter", "save_weights", "to_state"]
