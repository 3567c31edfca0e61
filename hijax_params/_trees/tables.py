"""`summary`: what trains and what does not, as counts and as a table that stays short."""

from __future__ import annotations

import dataclasses
import html
import re
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import tracing
from .._param import Param, like, rules_of
from .._rules.rules import describe
from . import paths as _paths
from .sites import Site, Sites

_HEADER = ("path", "shape", "dtype", "rules", "total", "trainable", "held", "pruned")
_TEXT_COLUMNS = 4
_MAX_ROWS = 40


@dataclasses.dataclass(frozen=True)
class Row:
    path: str
    shape: str
    dtype: str
    rules: str
    total: int
    trainable: int
    pruned: int

    @property
    def held(self) -> int:
        return self.total - self.trainable

    def cells(self) -> list[str]:
        counts = (self.total, self.trainable, self.held, self.pruned)
        return [self.path, self.shape, self.dtype, self.rules, *(f"{count:,}" for count in counts)]


def _merged(path: str, rows: Sequence[Row]) -> Row:
    def common(column: str) -> str:
        values = {getattr(row, column) for row in rows}
        return values.pop() if len(values) == 1 else "mixed"

    total, trainable, pruned = (sum(getattr(row, name) for row in rows) for name in ("total", "trainable", "pruned"))
    return Row(path, common("shape"), common("dtype"), common("rules"), total, trainable, pruned)


def _foldings(depth: int) -> Iterator[Callable[[str], str]]:
    """Ever coarser names for a path: first without the numbers of its layers, then without its tail."""

    def unnumbered(path: str) -> str:
        return re.sub(r"\d+", "*", path)

    yield unnumbered
    for kept in range(depth, 0, -1):
        yield lambda path, kept=kept: re.sub(rf"^((?:[^/]*/){{{kept}}}).*", r"\1*", unnumbered(path))  # type: ignore[misc]


class Summary:
    """Counts of entries: `total`, `trainable`, `held`, and `pruned` (masked out and zero). `rows` has them by path."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = tuple(rows)
        self._sum = dataclasses.replace(_merged("total", rows), shape="", dtype="", rules="")
        self.total, self.trainable = self._sum.total, self._sum.trainable
        self.held, self.pruned = self._sum.held, self._sum.pruned

    def _shown(self, max_rows: int | None) -> Sequence[Row]:
        rows: Sequence[Row] = self.rows
        if max_rows is None or len(rows) <= max_rows:
            return rows
        for fold in _foldings(max(row.path.count("/") for row in rows)):
            # Frozen and trainable layers are never folded together: that difference is what the table is for.
            groups: dict[tuple[str, str], list[Row]] = {}
            for row in self.rows:
                groups.setdefault((fold(row.path), row.rules), []).append(row)
            rows = [
                group[0] if len(group) == 1 else _merged(f"{name} (x{len(group)})", group)
                for (name, _), group in groups.items()
            ]
            if len(rows) <= max_rows:
                return rows
        kept = max(max_rows - 1, 0)
        return [*rows[:kept], _merged(f"... ({len(rows) - kept} more)", rows[kept:])]

    def table(self, max_rows: int | None = _MAX_ROWS) -> str:
        """The table as text. Beyond `max_rows`, similar paths share a row; pass None to see every one."""
        lines = [list(_HEADER), *(row.cells() for row in self._shown(max_rows)), self._sum.cells()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = [
            "  ".join(
                cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(line, widths, strict=True))
            )
            for line in lines
        ]
        rule = "-" * len(text[0])
        return "\n".join([text[0], rule, *text[1:-1], rule, text[-1]])

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            sides = ["left"] * _TEXT_COLUMNS + ["right"] * (len(cells) - _TEXT_COLUMNS)
            parts = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line(row.cells(), "td") for row in self._shown(_MAX_ROWS))
        head, foot = line(_HEADER, "th"), line(self._sum.cells(), "th")
        return f"<table><thead>{head}</thead><tbody>{body}</tbody><tfoot>{foot}</tfoot></table>"


def _count(booleans: jax.Array | np.ndarray) -> int:
    if isinstance(booleans, tracing.Tracer):
        raise TypeError("summary counts entries, so it needs concrete values. Call it outside the traced function.")
    if isinstance(booleans, np.ndarray) or booleans.ndim == 0:
        return int(np.count_nonzero(booleans))
    # Summing one axis on the device keeps sharded arrays there; the rest is summed here, where it cannot overflow.
    per_row = jnp.sum(booleans, axis=-1)
    return int(per_row.sum() if booleans.size < 2**31 else np.asarray(per_row).sum(dtype=np.int64))


def _row(site: Site) -> Row:
    param: Param = site.param
    mask, is_abstract = param.mask, isinstance(like(param), jax.ShapeDtypeStruct)
    trainable = param.size if is_abstract and param.dynamic_mask and not param.frozen else _count(param.trainable)
    pruned = 0 if is_abstract or mask is None else _count(jnp.where(mask, False, param.value == 0))
    rules = ["frozen"] if param.frozen else []
    rules += [] if mask is None else ["dynamic mask" if param.dynamic_mask else "mask"]
    rules += describe(
        {"hook": param.hook, "constraint": param.constraint, "bounds": rules_of(param).bounds, "storage": param.storage}
    )
    shape = "x".join(map(str, param.shape)) or "scalar"
    return Row(site.path or "(root)", shape, str(param.dtype), ", ".join(rules), param.size, trainable, pruned)


def summary(tree: object) -> Summary:
    """Count the entries of `tree` by what happens to them. Print the result for a table by path.

    A Param that stands in two places is counted once.

    >>> hp.summary({"body": hp.Param(jnp.ones((2, 3)), frozen=True), "head": jnp.ones(3)})
    path   shape  dtype    rules   total  trainable  held  pruned
    -------------------------------------------------------------
    body   2x3    float32  frozen      6          0     6       0
    head   3      float32              3          3     0       0
    -------------------------------------------------------------
    total                              9          3     6       0
    """
    rows = []
    for site in Sites(tree).distinct():
        with _paths.at(site.path):
            rows.append(_row(site))
    return Summary(rows)
