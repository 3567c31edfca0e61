"""Matching the tensors of a source with the pieces of a tree, and then reading them one at a time.

All names, shapes and dtypes are checked before any numbers are read, and no Ref is written until all have been read.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arraylike import read
from .._jax.types import Shape, T
from .._param import Edits, Param, refs_of
from .._trees import paths as _paths
from .._trees.walk import Keys, unboxed
from . import container, filling, manifest, sources
from . import nodes as kinds
from .layout import Layout, dotted
from .places import Place, places
from .problems import listing
from .tensors import DTYPES, Array, Mover, Tensor


class Loader(Generic[T]):
    def __init__(self, layout: Layout[T], cast: bool) -> None:
        self.layout, self.cast = layout, cast
        self.places = places(layout)
        self.extra: list[str] = []
        self.problems: list[str] = []
        self.given: dict[Place, dict[Shape, Tensor]] = collections.defaultdict(dict)
        self._names: dict[tuple[Place, Shape], str] = {}
        self._pieces: dict[str, list[tuple[Place, Shape]]] = collections.defaultdict(list)
        for place in self.places:
            for index, path in place.pieces.items():
                self._pieces[dotted(path)].append((place, index))

    @contextlib.contextmanager
    def offered(self, source: Any) -> Iterator[None]:
        """Offer all that `source` holds. Its files stay open in the block."""
        if not sources.is_path(source):
            self._offer_tree(source, ())
            yield
            return
        path = os.fsdecode(source)
        with sources.loading(repr(path)), sources.opened(path) as found:
            for name, tensor in _values(found).items():
                self.offer(name, self.layout.path(name), tensor)
            yield

    def _offer_tree(self, node: object, keys: Keys) -> None:
        content, name = unboxed(node)[0], _paths.join(keys)
        level = kinds.branch(content)
        if level is not None and not self._is_array(content, name):
            for key, child in level.children:
                self._offer_tree(child, (*keys, key))
        elif kinds.external_text(content) is None and (path := self.layout.path(name)) is not None:
            with _paths.at(name):
                if dotted(path) in self._pieces or not isinstance(content, str):
                    self.offer(name, path, _as_tensor(content))

    def _is_array(self, content: Any, name: str) -> bool:
        """Nested lists at the path of a weight are one array."""
        if type(content) not in (list, tuple) or any(isinstance(x, dict) for x in content):
            return False
        try:
            return dotted(self.layout.path(name) or name) in self._pieces
        except LookupError:  # `rename` knows the names of the entries
            return False

    def find(self, path: str) -> list[tuple[Place, Shape]]:
        found = self._pieces.get(dotted(path), [])
        return [(place, index) for place, index in found if place.pieces[index] == path] or found

    def offer(self, name: str, path: str | None, tensor: Tensor) -> None:
        if path is None:
            return
        if not (found := self.find(path)):
            self.extra.append(name)
            return
        place, index = found[0]
        first = self._names.setdefault((place, index), name)
        problem = filling.misfit(place, container.readable(name, tensor), self.cast)
        if len(found) > 1:
            problem = "several places in the tree have this path. Rename a key."
        elif index in self.given[place]:
            problem = f"both {first!r} and {name!r} would load here. Skip one with rename=."
        if problem:
            origin = "" if dotted(name) == dotted(path) else f" (from {name!r})"
            self.problems.append(f"at {place.pieces[index]!r}{origin}: {problem}")
        self.given[place][index] = tensor

    def missing(self) -> list[str]:
        """The pieces that nothing was offered for. One name is enough for a parameter that stands in two places."""
        has = {(place.site.identity, index) for place, pieces in self.given.items() for index in pieces}
        return [
            path
            for place in self.places
            for index, path in place.pieces.items()
            if (place.site.identity, index) not in has and place.is_weight
        ]

    def check(self, missing: list[str], extra: list[str]) -> None:
        """Raise one error for all that is wrong."""
        problems = self.problems + [
            f"at {place.site.path!r}: {problem}"
            for place, pieces in self.given.items()
            if (problem := filling.lacks_numbers(place, pieces))
        ]
        parts = [listing("the weights do not fit the tree", problems)] if problems else []
        parts += [listing("the source lacks", list(map(repr, missing)))] if missing else []
        parts += [listing("the tree has no place for", list(map(repr, extra)))] if extra else []
        if missing or extra:
            parts.append("Map or skip names with rename=, or load the rest with strict=False.")
        if parts:
            raise ValueError(parts[0].replace(":\n  ", ": ") if len(problems) == len(parts) == 1 else "\n".join(parts))

    def load(self) -> T:
        first: dict[int, Place] = {}
        for place in sorted(self.given, key=lambda place: -len(self.given[place])):
            if (other := first.setdefault(place.site.identity, place)) is not place:
                self._require_equal(other, place)
        # Converting a large array takes room, of which there is most before the others are loaded.
        chosen = {place.site: place for place in sorted(first.values(), key=lambda place: -math.prod(place.shape))}
        mover = Mover()
        with Edits() as edits:
            return self.layout.sites.map(
                lambda site: filling.filled(chosen[site], self.given[chosen[site]], self.cast, edits, mover), chosen
            )

    def _require_equal(self, a: Place, b: Place) -> None:
        for index, tensor in self.given[b].items():
            theirs = self.given[a].get(index)
            if theirs is None or not np.array_equal(
                a.axes.to_piece(theirs.fetch()), b.axes.to_piece(tensor.fetch()), equal_nan=True
            ):
                first, second = sorted([a.site.path, b.site.path])
                raise ValueError(f"{first!r} and {second!r} are one parameter, but their weights differ. Pass one.")


def _values(source: sources.Source) -> dict[str, Tensor]:
    """The tensors of a file that are values. One that `save` wrote has masks, raw numbers and random keys too."""
    if source.manifest is None:
        return source.tensors
    source.refuse_delta()
    values = {}
    for node in manifest.nodes(source.manifest["tree"]):
        if "tensor" in node and "key" not in node:
            tensor = source.tensors[node["tensor"]]
            values[node["tensor"]] = Tensor(tensor.dtype, tensor.shape, tensor.fetch, node.get("form") == "python")
    return values


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError("the source has only a shape here, and no numbers. The tree comes first, and then the source.")
    if isinstance(leaf, Param | jax.Array) or refs_of(leaf):
        return Tensor(leaf.dtype.name, leaf.shape, lambda: leaf[...] if isinstance(leaf, jax.Ref) else read(leaf))
    is_number = type(leaf) in (*kinds.NUMBERS, list, tuple)
    is_traced = is_number and any(isinstance(x, jax.Array) for x in jax.tree.leaves(leaf))
    array: Array = jnp.asarray(leaf) if is_traced else np.asarray(read(leaf)).view()
    if array.dtype.name not in DTYPES:
        raise TypeError(f"the source has a {type(leaf).__name__} of {array.dtype} here. Pass an array of numbers.")
    if isinstance(array, np.ndarray):
        array.flags.writeable = False  # so it is copied, since its owner may edit it later
    return Tensor(array.dtype.name, array.shape, lambda: array, is_number)
