"""Between our factors and PEFT's, for one layer.

Ours are `a` (inputs by rank) and `b` (rank by outputs), flattened in the order of the tree's axes. PEFT's are `A` (rank
by inputs) and `B` (outputs by rank), flattened in the order of the tensor's, and a convolution's keep its axes.

The inputs are those that `lora` was told, unless PEFT's layer is known to take them elsewhere: an embedding along the
tensor's first axis, and a head that is tied to it along the last. `first` says so, and is otherwise None.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...layout import Axes


class Factoring:
    def __init__(self, axes: Axes, in_axes: tuple[int, ...]) -> None:
        self.axes, self.in_axes = axes, tuple(sorted(axis % len(axes.shape) for axis in in_axes))
        self.out_axes = tuple(axis for axis in range(len(axes.shape)) if axis not in self.in_axes)
        self.is_input = [not set(group).isdisjoint(self.in_axes) for group in axes.groups]
        if any(len({axis in self.in_axes for axis in group}) > 1 for group in axes.groups):
            raise ValueError(
                f"transpose joins an input axis of the adapter {in_axes} with an output axis, so PEFT has no such "
                "factors. Give hp.lora the in_axes that the layer has."
            )
        self.inputs_first = self.is_input[0]

    @classmethod
    def all_for(cls, axes: Axes) -> list[Factoring]:
        """With the outputs along the tensor's first axis, and with each run of its first axes as the inputs."""
        runs = [axes.groups[1:], *(axes.groups[:end] for end in range(1, len(axes.groups)))]
        return [cls(axes, sum(run, ())) for run in runs if run]

    @classmethod
    def of(cls, axes: Axes, is_input: Sequence[bool]) -> Factoring:
        """With the inputs along these axes of the tensor."""
        return cls(axes, sum(itertools.compress(axes.groups, is_input), ()))

    def _is_flipped(self, first: bool | None) -> bool:
        return first is not None and first != self.inputs_first

    def sizes(self, first: bool | None) -> tuple[int, int]:
        """Of PEFT's inputs and outputs."""
        inputs, outputs = (math.prod(self.axes.shape[axis] for axis in x) for x in (self.in_axes, self.out_axes))
        return (outputs, inputs) if self._is_flipped(first) else (inputs, outputs)

    def _order(self, side: tuple[int, ...]) -> np.ndarray:
        """For each of the tensor's inputs or outputs, its number among the tree's."""
        sizes = [self.axes.shape[axis] for axis in side]
        order = [side.index(axis) for axis in self.axes.order if axis in side]
        return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()

    def to_peft(self, a: np.ndarray, b: np.ndarray, first: bool | None) -> tuple[np.ndarray, np.ndarray]:
        down, up = a[self._order(self.in_axes)].T, b.T[self._order(self.out_axes)]
        if self._is_flipped(first):
            return up.T, down.T
        if not self.inputs_first and all(self.is_input[1:]):
            inputs = self.axes.tensor_shape[1:]
            return down.reshape(len(down), *inputs), up.reshape(*up.shape, *[1] * (len(inputs) - 1))
        return down, up

    def from_peft(self, down: np.ndarray, up: np.ndarray, first: bool | None) -> tuple[np.ndarray, np.ndarray]:
        down, up = down.reshape(len(down), -1), up.reshape(len(up), -1)
        if self._is_flipped(first):
            down, up = up.T, down.T
        return down.T[np.argsort(self._order(self.in_axes))], up[np.argsort(self._order(self.out_axes))].T
