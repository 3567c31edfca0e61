"""How the weights of a tree correspond to another tool's tensors: `rename`, `stacked` and `transpose`.

A *path* is a place in the tree, and a *name* is what the other tool calls a tensor. A *piece* is what one tensor holds:
a whole weight, or one layer of a stacked one. Everything here works in both directions, so the arguments that load a
checkpoint also write it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._jax.types import Shape
from ..._trees import paths as _paths
from ..._trees import selection
from ..._trees.sites import Sites, Where
from ..tensors import Array
from .names import dotted

Rename = Callable[[str], str | None] | Mapping[str, str | None] | None
Stacked = str | Sequence[str] | Mapping[str, int] | None
Transpose = Where | Mapping[Any, str]


@dataclasses.dataclass(frozen=True)
class Axes:
    """How a piece of `shape` is rearranged into its tensor. Each axis of the tensor joins one of the `groups`."""

    shape: Shape
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shape: Shape, pattern: str | None) -> Axes:
        """From a pattern such as `in heads dim -> (heads dim) in`. None leaves the piece as it is."""
        if pattern is None:
            return cls(shape, tuple((axis,) for axis in range(len(shape))))
        sides = re.fullmatch(r"([\w\s]*)->((?:[\w\s]|\([\w\s]*\))*)", pattern)
        ours, theirs = (sides[1].split(), re.findall(r"\(.*?\)|\w+", sides[2])) if sides else ([], [])
        groups = [group.strip("()").split() for group in theirs]
        if not sides or sorted(set(ours)) != sorted(ours) or sorted(ours) != sorted(itertools.chain(*groups)):
            raise ValueError(
                f"transpose has the pattern {pattern!r}. Name each axis once on each side, the tree's first, "
                "as in 'in heads dim -> (heads dim) in'."
            )
        if len(ours) != len(shape):
            raise ValueError(
                f"transpose has the pattern {pattern!r} for a weight of shape {shape}. Give one that names each axis, "
                "as in transpose={'conv/kernel': 'h w in out -> out in h w'}, or pass stacked= if it has layers."
            )
        return cls(shape, tuple(tuple(map(ours.index, group)) for group in groups))

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(itertools.chain(*self.groups))

    @property
    def tensor_shape(self) -> Shape:
        return tuple(math.prod(self.shape[axis] for axis in group) for group in self.groups)

    @property
    def is_identity(self) -> bool:
        return self.groups == tuple((axis,) for axis in range(len(self.shape)))

    def to_tensor(self, piece: Array) -> Array:
        return piece if self.is_identity else piece.transpose(self.order).reshape(self.tensor_shape)

    def to_piece(self, tensor: Array) -> Array:
        if self.is_identity:
            return tensor
        order = self.order
        return tensor.reshape([self.shape[axis] for axis in order]).transpose([order.index(i) for i in sorted(order)])


class Layout:
    """The arguments `rename`, `stacked` and `transpose`, checked against the paths of one tree."""

    def __init__(self, sites: Sites[Any], rename: Rename, stacked: Stacked, transpose: Transpose) -> None:
        paths = [site.path for site in (*sites.all, *sites.derived)]
        # The keys of a flat dict are names already, so they are saved unchanged.
        self._keys = set(paths) & set(sites.tree) if isinstance(sites.tree, Mapping) else set()
        self._rename = _checked_rename(rename)
        entries = list(rename.items()) if isinstance(rename, Mapping) else []
        self._to_path, self._to_name = (
            _RenameTable(entries),
            _RenameTable([(new, old) for old, new in entries if new is not None]),
        )
        self._stacked = _checked_stacked(stacked, paths)
        patterns = transpose.items() if isinstance(transpose, Mapping) else [(transpose, None)] if transpose else []
        self._patterns: dict[str, str | None] = {}
        for where, pattern in patterns:
            for site in selection.weights(sites, where):
                self._patterns.setdefault(site.path, pattern)

    def path(self, name: str) -> str | None:
        """The path of the piece that a tensor holds, or None to skip it."""
        if not isinstance(self._rename, Mapping):
            return self._called(name)
        return self._to_path.get(name, name)

    def name(self, path: str) -> str | None:
        """The name of the tensor for a piece, or None to skip it."""
        if not isinstance(self._rename, Mapping):
            name = self._called(path)
            return name if name is None or (name == path and path in self._keys) else dotted(name) or "value"
        name = self._to_name.get(path, path if path in self._keys else dotted(path)) or "value"
        back = self.path(name)
        if back is not None and dotted(back) != dotted(path):
            raise ValueError(
                f"rename gives {path!r} the name {name!r}, which it would load as {back!r}. "
                "Give it an entry of its own."
            )
        return None if back is None else name

    def is_transposed(self, path: str) -> bool:
        """Whether `transpose` selects this weight, even with a pattern that leaves it as it is."""
        return path in self._patterns

    def _called(self, text: str) -> str | None:
        result = self._rename(text) if callable(self._rename) else text
        if not isinstance(result, str | None):
            raise TypeError(f"rename({text!r}) returned {result!r}. Return a string, or None to skip it.")
        return result

    def pieces(self, path: str, shape: Shape) -> tuple[tuple[int, ...], dict[Shape, str], Axes]:
        """A weight's axes of layers, the path of each piece by its index on those, and how a piece is arranged."""
        ends = [(end, axis) for glob, axis in self._stacked.items() if (end := _end_of_match(path, glob)) is not None]
        ends.sort(key=lambda pair: pair[0])
        cuts = [end for end, _ in ends]
        layer_axes = _checked_axes([i if axis is None else axis for i, (_, axis) in enumerate(ends)], shape)
        segments = [path[start:end] for start, end in itertools.pairwise([0, *cuts, len(path)])]
        marks = [path[cut : cut + 1] or "/" for cut in cuts]  # the separator that the path has there
        paths = {
            index: segments[0] + "".join(map("{}{}{}".format, marks, index, segments[1:]))
            for index in itertools.product(*(range(shape[axis]) for axis in layer_axes))
        }
        shape = tuple(size for axis, size in enumerate(shape) if axis not in layer_axes)
        pattern = self._patterns.get(path)
        if pattern is None and path in self._patterns and len(shape) > 1:  # a bias beside a kernel stays as it is
            pattern = "in out -> out in"
        return layer_axes, paths, Axes.of(shape, pattern)


def _checked_rename(rename: Rename) -> Rename:
    if not isinstance(rename, Mapping):
        if rename is not None and not callable(rename):
            raise TypeError(f"rename is a {type(rename).__name__}. Pass a function, or a dict from names to paths.")
        return rename
    for name, path in rename.items():
        if not (isinstance(name, str) and isinstance(path, str | None)):
            raise TypeError(f"rename has the entry {name!r}: {path!r}. Map a name to a path, or to None to skip it.")
        if path is not None and name.count("*") != path.count("*"):
            raise ValueError(f"rename has the entry {name!r}: {path!r}. Give both sides the same number of `*`.")
    return rename


class _RenameTable:
    """One direction of a `rename` dict. An entry without `*` is tried first, and then the others in order."""

    def __init__(self, entries: Sequence[tuple[str, str | None]]) -> None:
        self._exact = {dotted(old): new for old, new in reversed(entries) if "*" not in old}
        self._patterns = [
            (re.compile("(.*)".join(map(re.escape, dotted(old).split("*")))), new) for old, new in entries if "*" in old
        ]

    def get(self, text: str, default: str) -> str | None:
        if (text := dotted(text)) in self._exact:
            return self._exact[text]
        for pattern, new in self._patterns:
            if match := pattern.fullmatch(text):
                return new and "".join(itertools.chain(*zip(new.split("*"), (*match.groups(), ""), strict=True)))
        return default


def _checked_stacked(stacked: Stacked, paths: list[str]) -> dict[str, int | None]:
    """The axis of the layers under each glob. None stands for the first axis that no shorter path has taken."""
    given = [stacked] if isinstance(stacked, str) else [] if stacked is None else stacked
    axes = given if isinstance(given, Mapping) else {}
    are_paths = isinstance(given, list | tuple | Mapping) and all(isinstance(glob, str) for glob in given)
    if not (are_paths and all(type(axis) is int for axis in axes.values())):
        raise TypeError(
            f"stacked={stacked!r} must be the path under which the layers are, a list of such paths, or a dict from "
            "each to the axis of its layers."
        )
    globs = {dotted(glob).removesuffix(".*").removesuffix("."): axes.get(glob) for glob in given}
    for glob in globs:
        if all(_end_of_match(path, glob) is None for path in paths):
            raise ValueError(f"stacked={glob!r} is not the start of any path. {_paths.nearest(glob, paths)}")
    return globs


def _checked_axes(axes: list[int], shape: Shape) -> tuple[int, ...]:
    for axis in axes:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"stacked= takes in this array, but its shape {shape} has no axis {axis} for the layers.")
    found = tuple(axis % len(shape) for axis in axes)
    if len(set(found)) < len(found):
        raise ValueError("stacked= gives two of its paths the same axis here. Count the axes of the whole array.")
    return found


def _end_of_match(path: str, glob: str) -> int | None:
    """The length of the shortest run of whole keys at the start of `path` that matches `glob`, or None."""
    text = dotted(path)
    return next((end.start() for end in re.finditer(r"\.|$", text) if _paths.matches(text[: end.start()], glob)), None)
