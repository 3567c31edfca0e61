"""LoRA adapters in the files of Hugging Face's PEFT."""

from .load import load_adapter
from .save import save_adapter

__all__ = ["load_adapter", "save_adapter"]
