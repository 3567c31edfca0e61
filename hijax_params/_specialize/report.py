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
class Fate:
    kind: str
    cheap: dict[str, None] = dataclasses.field(default_factory=dict)
    dense: dict[str, None] = dataclasses.field(default_factory=dict)
    rounded: dict[str, None] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        uses = {"cheap in": self.cheap, "DENSE": self.dense, "ROUNDED": self.rounded}
        return "; ".join([self.kind, *(f"{label} {', '.join(x)}" for label, x in uses.items() if x)])


_FATES = contextvars.ContextVar[dict[str, Fate] | None]("fates", default=None)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Fate]]:
    fates: dict[str, Fate] = {}
    token = _FATES.set(fates)
    try:
        yield fates
    finally:
        _FATES.reset(token)


def _fate(path: str) -> Fate | None:
    return (_FATES.get() or {}).get(path)


def found(path: str, kind: str, dense_because: str = "") -> None:
    if (fates := _FATES.get()) is not None:
        fates[path] = Fate(kind, dense={f"because {dense_because}": None} if dense_because else {})


def made_cheap(path: str, operation: str) -> None:
    if fate := _fate(path):
        fate.cheap[operation] = None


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
    if fate := _fate(path):
        fate.dense[f"{list(_largest(structure).shape)} {where(reader)}"] = None


def not_rewritten(path: str, reason: str) -> None:
    if fate := _fate(path):
        fate.dense[f"because {reason}"] = None


def used(path: str, piece: Value, reader: JaxprEqn) -> None:
    """A rule has used a `piece` of a weight, which is a fallback if more than that piece is built for it."""
    if isinstance(piece, Structure) and _largest(piece) is not piece:
        fell_back(path, piece, reader)


def merged(path: str, structure: Structure, dtype: np.dtype, reader: JaxprEqn | None) -> None:
    """A structure has become an array of `dtype`."""
    if (fate := _fate(path)) and dtype.itemsize < 4 and any(inner.is_adapter for inner in structure.with_inner()):
        fate.rounded[f"to {dtype} {where(reader)}"] = None


def rounding_warning(fates: dict[str, Fate]) -> str:
    """The message if an adapter was merged in 16 bits, or an empty string."""
    rounded = [f"{path!r} {next(iter(fate.rounded))}" for path, fate in _by_path(fates).items() if fate.rounded]
    if not rounded:
        return ""
    others = f", and {len(rounded) - 1} more" if len(rounded) > 1 else ""
    return (
        f"hp.specialize has no rule for a use of an adapted weight, and rounds the merged weight {rounded[0]}{others}. "
        "That loses much of a small adapter's change, which the other uses keep. Cast the weight to float32 before "
        "that operation, or use it only in products and lookups. `.explain(*args)` lists each such use."
    )


def _by_path(fates: dict[str, Fate]) -> dict[str, Fate]:
    """Each path starts with its argument, which is left out if it is the same for all."""
    is_one_argument = len({path.partition("/")[0] for path in fates}) == 1 and all("/" in path for path in fates)
    return {path.partition("/")[2] if is_one_argument else path: fates[path] for path in sorted(fates)}


def text(fates: dict[str, Fate]) -> str:
    """A line for each weight."""
    if not fates:
        return "Nothing to specialize: no argument has a frozen, masked or derived parameter."
    rows = _by_path(fates)
    return "\n".join(f"{path:{max(map(len, rows))}}  {fate}" for path, fate in rows.items())
