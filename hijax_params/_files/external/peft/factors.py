"""Between our factors and PEFT's, for one module.

Ours are `a` (inputs by rank) and `b` (rank by outputs), flattened in the order of the tree's axes. PEFT's are `A` (rank
by inputs) and `B` (outputs by rank), flattened in the order of the tensor's, and a convolution's keep its axes. For a
tensor of experts, `A` has the rows of one expert after another, and the columns of `B` take the experts in turn.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...._jax.types import Shape
from ....derived._lora import WeightAxes
from ..model import Weight


@dataclasses.dataclass(frozen=True)
class Factoring:
    """A division of a weight's axes into inputs and outputs. With `has_experts`, its tensor's first axis is neither."""

    weight: Weight
    inputs: tuple[int, ...]
    has_experts: bool = False

    @classmethod
    def of(cls, weight: Weight, is_input: Sequence[bool], has_experts: bool = False) -> Factoring:
        """With the inputs along these axes of the tensor."""
        inputs = itertools.chain(*itertools.compress(tensor_axes(weight), is_input))
        return cls(weight, tuple(sorted(inputs)), has_experts)

    @classmethod
    def all_for(cls, weight: Weight, has_experts: bool = False) -> list[Factoring]:
        """With the outputs along the tensor's first axis, and then with each run of its first axes as the inputs."""
        count = len(weight.axes.groups) - has_experts
        runs = [[axis > 0 for axis in range(count)], *([True] * end for end in range(1, count))]
        return [cls.of(weight, [False] * has_experts + run, has_experts) for run in runs if count > 1]

    @property
    def axes(self) -> WeightAxes:
        return WeightAxes.of(len(self.weight.shape), tuple(sorted(self._layers)), self.inputs)

    @property
    def _layers(self) -> tuple[int, ...]:
        return (*self.weight.layer_axes, *(tensor_axes(self.weight)[0] if self.has_experts else ()))

    @property
    def flipped(self) -> Factoring:
        return dataclasses.replace(self, inputs=self.axes.outputs)

    @property
    def is_input(self) -> list[bool]:
        """For each axis of the tensor."""
        return [group[0] in self.inputs for group in tensor_axes(self.weight)]

    @property
    def inputs_first(self) -> bool:
        return self.is_input[self.has_experts]

    @property
    def is_convolution(self) -> bool:
        return len(self.is_input) > 2 and not self.has_experts and all(self.is_input[1:])

    @property
    def experts(self) -> int:
        return self.weight.axes.tensor_shape[0] if self.has_experts else 1

    @property
    def sizes(self) -> tuple[int, int]:
        """How many inputs and outputs there are."""
        return self.axes.sizes(self.weight.shape)[1:]

    def layer(self, part: np.ndarray, index: Shape) -> np.ndarray:
        """A view of the numbers of one module in a part of the adapter, with a first axis of experts."""
        order = [sorted(self._layers).index(axis) for axis in self._layers]
        piece = np.moveaxis(self.axes.layers_first(part), order, range(len(order)))[index]
        return piece if self.has_experts else piece[None]

    def _order(self, side: Iterable[int]) -> np.ndarray:
        """For each of the tensor's inputs or outputs, its number among the tree's."""
        side = list(side)
        sizes = [self.weight.shape[axis] for axis in side]
        order = [side.index(axis) for axis in itertools.chain(*tensor_axes(self.weight)) if axis in side]
        return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()

    def to_peft(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        down = a[:, self._order(self.inputs)].mT.reshape(-1, self.sizes[0])
        up = b.T[self._order(self.axes.outputs)].reshape(self.sizes[1], -1)
        if self.is_convolution:
            inputs = self.weight.axes.tensor_shape[1:]
            return down.reshape(-1, *inputs), up.reshape(*up.shape, *[1] * (len(inputs) - 1))
        return down, up

    def from_peft(self, down: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a, b = down.reshape(self.experts, -1, self.sizes[0]).mT, up.reshape(self.sizes[1], -1, self.experts)
        return a[:, np.argsort(self._order(self.inputs))], b[np.argsort(self._order(self.axes.outputs))].T

    def length_to_peft(self, length: np.ndarray) -> np.ndarray:
        length = length.ravel()[self._order(self.axes.outputs)]
        return length.reshape(1, -1, *[1] * (len(self.is_input) - 2)) if self.is_convolution else length

    def length_from_peft(self, length: np.ndarray) -> np.ndarray:
        return length.ravel()[np.argsort(self._order(self.axes.outputs))]


def tensor_axes(weight: Weight) -> list[tuple[int, ...]]:
    """For each axis of a weight's tensor, the axes of the weight that it is made of."""
    own = [axis for axis in range(len(weight.shape)) if axis not in weight.layer_axes]
    return [tuple(own[axis] for axis in group) for group in weight.axes.groups]
