"""What became of each weight, for `explain`. Nothing is recorded at other times."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from .._jax import programs
from .._jax.types import Shape


@dataclasses.dataclass
class Fate:
    kind: str
    cheap: dict[str, None] = dataclasses.field(default_factory=dict)
    dense: dict[str, None] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        uses = (f"{label} {', '.join(x)}" for label, x in (("cheap in", self.cheap), ("DENSE", self.dense)) if x)
        return "; ".join([self.kind, *uses])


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


def fell_back(path: str, shape: Shape, reader: JaxprEqn | None) -> None:
    if fate := _fate(path):
        line = "" if reader is None else programs.line_of(reader)
        where = "as a result" if reader is None else f"at {programs.name_of(reader)}"
        fate.dense[f"{list(shape)} {where}{f' ({line})' if line else ''}"] = None


def text(fates: dict[str, Fate]) -> str:
    """A line for each weight. Each path starts with its argument, which is left out if it is the same for all."""
    if not fates:
        return "Nothing to specialize: no argument has a frozen, masked or derived parameter."
    is_one_argument = len({path.partition("/")[0] for path in fates}) == 1 and all("/" in path for path in fates)
    rows = {path.partition("/")[2] if is_one_argument else path: fates[path] for path in sorted(fates)}
    return "\n".join(f"{path:{max(map(len, rows))}}  {fate}" for path, fate in rows.items())
