"""Putting adapters on a tree, taking them off and mixing them. An adapted weight itself is in `derived/`."""

from .lora import lora
from .mixing import mix_adapters, without_adapters

__all__ = ["lora", "mix_adapters", "without_adapters"]
