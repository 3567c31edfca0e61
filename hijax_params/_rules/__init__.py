"""The rules as static data, and the primitives that make derivatives obey them."""

from .rules import Rules  # pickles name it here

__all__ = ["Rules"]
