"""What became of each weight: for `explain`, and for the warning that a fallback has rounded an adapter."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from jax.extend.core import JaxprEqn

from .._jax import programs
from .structure import Structure, Value


@dataclasses.dataclass
class Outcome:
    """What happened to one weight. The dicts are ordered sets of phrases."""

    kind: str
    cheap: dict[str, None] = dataclasses.field(default_factory=dict)
    dense: dict[str, None] = dataclasses.field(default_factory=dict)
    rounded: dict[str, None] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        uses = {"cheap in": self.cheap, "DENSE": self.dense, "ROUNDED": self.rounded}
        return "; ".join([self.kind, *(f"{label} {', '.join(x)}" for label, x in uses.items() if x)])


_OUTCOMES = contextvars.ContextVar[dict[str, Outcome] | None]("outcomes", default=None)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Outcome]]:
    """Collect the outcomes, by path, of the weights that are read inside the block."""
    outcomes: dict[str, Outcome] = {}
    token = _OUTCOMES.set(outcomes)
    try:
        yield outcomes
    finally:
        _OUTCOMES.reset(token)


muted = recording  # for a block whose reports are to be thrown away


def _outcome(path: str) -> Outcome | None:
    return (_OUTCOMES.get() or {}).get(path)


def found(path: str, kind: str, dense_because: str = "") -> None:
    if (outcomes := _OUTCOMES.get()) is not None:
        outcomes[path] = Outcome(kind, dense={f"because {dense_because}": None} if dense_because else {})


def made_cheap(path: str, operation: str) -> None:
    if outcome := _outcome(path):
        outcome.cheap[operation] = None


def where(reader: JaxprEqn | None) -> str:
    if reader is None:
        return "as a result"
    line = programs.line_of(reader)
    return f"at {programs.name_of(reader)}{f' ({line})' if line else ''}"


def _largest(structure: Structure) -> Structure:
    """The largest array that computing `structure` builds. A slice across a quantized weight's blocks needs it all."""
    built = [structure, *(inner for inner in structure.with_inner() if not inner.is_free)]
    return max(built, key=lambda inner: math.prod(inner.shape))


def fell_back(path: str, structure: Structure, reader: JaxprEqn | None) -> None:
    if outcome := _outcome(path):
        outcome.dense[f"{list(_largest(structure).shape)} {where(reader)}"] = None


def not_rewritten(path: str, reason: str) -> None:
    if outcome := _outcome(path):
        outcome.dense[f"because {reason}"] = None


def used(path: str, piece: Value, reader: JaxprEqn) -> None:
    """Note that a rule has used a `piece` of a weight. That is a fallback if it builds more than the piece."""
    if isinstance(piece, Structure) and _largest(piece) is not piece:
        fell_back(path, piece, reader)


def merged(path: str, structure: Structure, dtype: np.dtype, reader: JaxprEqn | None) -> None:
    """Note that a structure has become an array of `dtype`, which may have rounded an adapter's change."""
    if (outcome := _outcome(path)) and dtype.itemsize < 4 and structure.has_adapter:
        outcome.rounded[f"to {dtype} {where(reader)}"] = None


def rounding_warning(outcomes: dict[str, Outcome]) -> str:
    """The message if an adapter was merged in 16 bits, or an empty string."""
    rounded = [
        f"{path!r} {next(iter(outcome.rounded))}" for path, outcome in _by_path(outcomes).items() if outcome.rounded
    ]
    if not rounded:
        return ""
    others = f", and {len(rounded) - 1} more" if len(rounded) > 1 else ""
    return (
        f"hp.specialize has no rule for a use of an adapted weight, and rounds the merged weight {rounded[0]}{others}. "
        "That loses much of a small adapter's change, which the other uses keep. Keep the weight in float32 from "
        "there on, or use it only in products and lookups. `.explain(*args)` lists each such use."
    )


def _by_path(outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
    """Each path starts with its argument, which is left out if it is the same for all."""
    is_one_argument = len({path.partition("/")[0] for path in outcomes}) == 1 and all("/" in path for path in outcomes)
    return {path.partition("/")[2] if is_one_argument else path: outcomes[path] for path in sorted(outcomes)}


def text(outcomes: dict[str, Outcome]) -> str:
    """A line for each weight."""
    if not outcomes:
        return "Nothing to specialize: no argument has a frozen, masked or derived parameter."
    rows = _by_path(outcomes)
    return "\n".join(f"{path:{max(map(len, rows))}}  {outcome}" for path, outcome in rows.items())
