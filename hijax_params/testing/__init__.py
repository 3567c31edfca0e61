"""For your own tests: Hypothesis strategies, and assertions about a loss or a training step."""

from ._assertions import (
    assert_held_derivatives_zero,
    assert_held_unchanged,
    assert_same_as_unwrapped,
    assert_step_holds,
    assert_trainable_have_gradients,
)
from ._strategies import masks, params, trees

__all__ = [
    "assert_held_derivatives_zero",
    "assert_held_unchanged",
    "assert_same_as_unwrapped",
    "assert_step_holds",
    "assert_trainable_have_gradients",
    "masks",
    "params",
    "trees",
]
