"""`summary`: what trains and what does not, as counts and as a table that stays short."""

from __future__ import annotations

import collections
import dataclasses
import html
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import tracing
from .._param import Derived, Param, like, rules_of
from .._rules.rules import describe
from . import paths as _paths
from .sites import Site, Sites

_HEADER = ("path", "shape", "dtype", "rules", "total", "trainable", "held", "pruned", "bytes")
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
    nbytes: int = 0

    @property
    def held(self) -> int:
        return self.total - self.trainable

    def cells(self) -> list[str]:
        counts = (self.total, self.trainable, self.held, self.pruned, self.nbytes)
        return [_printable(self.path), self.shape, self.dtype, self.rules, *(f"{count:,}" for count in counts)]


def _merged(path: str, rows: Sequence[Row]) -> Row:
    def common(column: str) -> str:
        values = {getattr(row, column) for row in rows}
        return values.pop() if len(values) == 1 else "mixed"

    counts = (sum(getattr(row, name) for row in rows) for name in ("total", "trainable", "pruned", "nbytes"))
    return Row(path, common("shape"), common("dtype"), common("rules"), *counts)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _which(name: str, rows: Sequence[Row]) -> str:
    """The layers in a folded row, as in `[0-3,5]`: the first number of the path that differs between them."""
    columns = zip(*(re.findall(r"\d+", row.path)[: name.count("*")] for row in rows), strict=False)
    numbers = next((found for column in columns if len(found := sorted(set(map(int, column)))) > 1), [])
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f" [{','.join(texts if len(texts) <= 8 else [*texts[:4], '...', texts[-1]])}]" if texts else ""


def _foldings(depth: int) -> Iterator[Callable[[str], str]]:
    """Ever coarser names for a path: first without the numbers of its layers, then without its tail."""

    def unnumbered(path: str) -> str:
        return re.sub(r"\d+", "*", path)

    yield unnumbered
    for kept in range(depth, 0, -1):
        yield lambda path, kept=kept: re.sub(rf"^((?:[^/]*/){{{kept}}}).*", r"\1*", unnumbered(path))  # type: ignore[misc]


class Summary:
    """The result of `hp.summary`. It prints as a table, in which similar paths share a row beyond 40 rows.

    Attributes:
        total: the number of entries.
        trainable: those that train.
        held: those that do not.
        pruned: those that a mask holds at zero.
        nbytes: the bytes of the weights on the device, without masks or optimizer state.
        rows: the same for each path.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = tuple(rows)
        self._sum = dataclasses.replace(_merged("total", rows), shape="", dtype="", rules="")
        self.total, self.trainable = self._sum.total, self._sum.trainable
        self.held, self.pruned, self.nbytes = self._sum.held, self._sum.pruned, self._sum.nbytes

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
                group[0] if len(group) == 1 else _merged(f"{name} (x{len(group)}){_which(name, group)}", group)
                for (name, _), group in groups.items()
            ]
            if len(rows) <= max_rows:
                return rows
        kept = max(max_rows - 1, 0)
        return [*rows[:kept], _merged(f"... ({len(rows) - kept} more)", rows[kept:])]

    def table(self, max_rows: int | None = _MAX_ROWS) -> str:
        """The table as text.

        Args:
            max_rows: beyond this number, similar paths share a row. None shows every path.

        Returns:
            A line for each row, between the header and the totals.
        """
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


def _nbytes(size: int, dtype: np.dtype) -> int:
    """On the device. Whether a dtype of under 8 bits is packed depends on the backend and its version."""
    if jax.dtypes.itemsize_bits(dtype) >= 8:
        return size * dtype.itemsize
    with jax.ensure_compile_time_eval():
        narrow, byte = (jax.device_put(np.zeros(4096, x)).on_device_size_in_bytes() for x in (dtype, np.uint8))
    return -(-size * narrow // byte)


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
    return Row(
        site.path or "(root)",
        _shape(param.shape),
        str(param.dtype),
        ", ".join(rules),
        param.size,
        trainable,
        pruned,
        _nbytes(param.size, param.dtype),
    )


def _derived_row(site: Site, parts: Sequence[Site], inner: Sequence[Site]) -> Row:
    """One row for all its parts. A quantized weight counts as its entries, and its parts count in its bytes only."""
    rows = [_row(part) for part in parts]
    for i, part in enumerate(parts):
        rows[i] = dataclasses.replace(rows[i], pruned=0)  # a held zero in a part is no zero in the weight
        if part.must_stay_frozen:
            rows[i] = dataclasses.replace(rows[i], total=0)
        elif part.is_fixed_part:
            is_abstract = isinstance(part.param.raw, jax.ShapeDtypeStruct)
            rows[i] = dataclasses.replace(rows[i], total=0, pruned=0 if is_abstract else _count(part.param.raw == 0))
    quantized = {part.owner for part in parts if part.owner is not None and part.must_stay_frozen}
    rows += [Row("", "", "", "", each.leaf.size, 0, 0) for each in quantized]
    functions = (each.leaf.fn for each in (site, *inner))
    names = [
        getattr(fn, "label", None) or getattr(fn, "name", None) or getattr(fn, "__name__", "derived")
        for fn in functions
    ]
    is_masked = any(0 < row.trainable < row.total for row in rows)
    row = _merged(site.path or "(root)", rows)
    rules = ", ".join([*names, *(["frozen"] if parts and not row.trainable else ["mask"] if is_masked else [])])
    return dataclasses.replace(row, shape=_shape(site.leaf.shape), dtype=str(site.leaf.dtype), rules=rules)


def _is_buffer(leaf: object) -> bool:
    """Integer weights and indices take room like any others. A step count or a key is not worth a row."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and leaf.ndim > 0 and jnp.issubdtype(leaf.dtype, jnp.integer)  # type: ignore[attr-defined]


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def summary(tree: object) -> Summary:
    """Count the entries of `tree` by what happens to them.

    A Param that stands in two places is counted once. A derived parameter has one row for all its parts, and an array
    of integers counts as held.

    Args:
        tree: any pytree of concrete arrays, or of their shapes.

    Returns:
        The counts, which print as a table by path.

    >>> hp.summary({"body": hp.Param(jnp.ones((2, 3)), frozen=True), "head": jnp.ones(3)})
    path   shape  dtype    rules   total  trainable  held  pruned  bytes
    --------------------------------------------------------------------
    body   2x3    float32  frozen      6          0     6       0     24
    head   3      float32              3          3     0       0     12
    --------------------------------------------------------------------
    total                              9          3     6       0     36
    """
    sites, rows = Sites(tree), list[Row]()
    below = collections.defaultdict[Site, list[Site]](list)
    for site in (*sites.distinct(), *sites.derived):
        for owner in site.owners[-1:]:
            below[owner].append(site)
    for site in sites.distinct(sites.top):
        with _paths.at(site.path):
            if isinstance(site.leaf, Derived):
                parts, inner = ([x for x in below[site] if x.is_parameter is flag] for flag in (True, False))
                if any(part is None for each in (site, *inner) for part in each.leaf.parts.values()):
                    rows += map(_row, parts)  # one half of `partition` has no whole weight
                else:
                    rows.append(_derived_row(site, parts, inner))
            elif site.is_parameter:
                rows.append(_row(site))
            elif _is_buffer(x := site.leaf):
                nbytes = _nbytes(x.size, x.dtype)
                rows.append(Row(site.path, _shape(x.shape), str(x.dtype), "integer", x.size, 0, 0, nbytes))
    return Summary(rows)
