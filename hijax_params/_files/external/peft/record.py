"""Our record in the header of an adapter's weights: what PEFT's format cannot say of the tree that was saved."""

from __future__ import annotations

import math
from collections.abc import Mapping

import msgspec

from ... import jsonio

KEY = "hijax_params.adapter"


class Original(msgspec.Struct, frozen=True):
    """A module's adapter as the saved tree had it. The file itself has one rank and one alpha for all modules."""

    name: str  # of the weight's tensor
    rank: int
    alpha: float
    is_input: list[bool] | None  # for each axis of the weight's tensor. None if the weight's name tells
    is_flipped: bool  # whether the tree's adapter had its inputs and outputs the other way round
    inputs_from: str
    frozen: list[str]  # the names of its frozen parts

    def __post_init__(self) -> None:
        if self.rank < 1 or not 0 < abs(self.alpha) < math.inf:
            raise ValueError(f"an adapter cannot have rank {self.rank} and alpha {self.alpha}")
        if self.is_input is not None and set(self.is_input) != {True, False}:
            raise ValueError(f"{self.is_input!r:.60} does not divide a weight's axes into inputs and outputs")


class Record(msgspec.Struct, frozen=True):
    """It is empty for the files of other tools."""

    modules: dict[str, Original] = {}
    frozen: list[str] | None = None  # the tensors that were saved whole and did not train

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Record:
        what = "record of the saved tree"
        return jsonio.checked(jsonio.parse_json(metadata.get(KEY, "{}"), what), cls, f"its {what}")

    def as_metadata(self) -> dict[str, str]:
        return {KEY: msgspec.json.encode(self).decode()}
