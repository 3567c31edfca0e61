"""What is wrong with a checkpoint is collected, and told in one list of a length that can be read."""

from __future__ import annotations

from collections.abc import Sequence

_SHOWN = 20


class Mismatch(Exception):
    """What is wrong at one path."""


def listing(heading: str, problems: Sequence[str]) -> str:
    return "\n  ".join([f"{heading}:", *_cut(problems)])


def some(names: Sequence[str]) -> str:
    return ", ".join(_cut([repr(name) for name in names])) or "nothing"


def _cut(lines: Sequence[str]) -> list[str]:
    return [*lines[:_SHOWN], *([f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else [])]
