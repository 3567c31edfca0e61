"""Deltas: each tensor as a patch over a tensor of the base or over a constant, wherever that is smaller.

Only numbers are compared, and never rules, so what trained and was frozen later is kept. A constant serves for masks,
and for optimizer state that is zero where entries are held.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from ..._trees import paths as _paths
from .. import manifest
from ..manifest import Node
from ..problems import listing
from ..tensors import DTYPES, Tensor, to_host
from . import patches
from .bases import Base, sample
from .describe import free_name
from .patches import Patch

_SMALL = 128  # in bytes: a tensor of this size may equal another by chance, and is not worth a search


def against(base: Base, tree: Node, tensors: Mapping[str, Tensor]) -> tuple[Node, dict[str, Tensor]]:
    """The manifest of a delta, and the tensors that its file holds."""
    whole = dict(tensors)
    for node in manifest.nodes(tree):
        if isinstance(node.get("constraint"), list):  # the value follows from the raw numbers
            del whole[node["tensor"]]
            node["tensor"] = node["raw"]
    stored: dict[str, Tensor] = {}
    patched: dict[str, Node] = {}
    used: dict[tuple[str, str], int] = {}
    numbers = {node.get(field) for node in manifest.nodes(tree) for field in ("tensor", "raw")}  # the rest are rules
    for name, tensor in whole.items():
        namesake = base.namesake(name, tensor) if name in numbers else None
        if namesake is not None:  # even if all of it has changed, it tells this base from another
            used.setdefault((namesake, tensor.dtype), len(used))
        with _paths.at(name):
            over, patch = _smallest(to_host(tensor.fetch()), base if name in numbers else None, namesake)
        if patch is None:
            stored[name] = tensor
            continue
        entry = patched[name] = manifest.entry(tensor)
        entry["over"] = over.hex() if isinstance(over, bytes) else used.setdefault((over, tensor.dtype), len(used))
        for field, part in _parts(tensor, patch).items():
            entry[field] = free_name(f"{name}:{field}", collections.ChainMap(whole, stored))
            stored[entry[field]] = part
    result = manifest.of(tree, stored)
    result["tensors"] |= patched
    return result | {"version": 2, "base": {"name": base.label, "tensors": [base.record(*key) for key in used]}}, stored


def _smallest(array: np.ndarray, base: Base | None, namesake: str | None) -> tuple[str | bytes, Patch | None]:
    """The name or the constant over which `array` is smallest, with its patch. None if it is smallest as it is."""

    def references() -> Iterator[str | bytes | None]:
        yield namesake
        if array.nbytes > _SMALL:
            ((constant, count),) = collections.Counter(entries := sample(array)).most_common(1)
            yield constant if count >= len(entries) / 4 else None
            yield base.lookalike(array) if base is not None and size > array.nbytes / 2 else None

    best: tuple[str | bytes, Patch | None] = "", None
    size, tried = array.nbytes, set()
    for over in references():
        if over is None or over in tried or not size:
            continue
        tried.add(over)
        reference = _reference(over, array.dtype.name, base)
        if reference.ndim and reference.shape != array.shape:
            reference = patches.resized(reference, array.shape)
        if (patch := patches.between(array, reference)).nbytes < size:
            best, size = (over, patch), patch.nbytes
    return best


def _reference(over: str | bytes, dtype: str, base: Base | None) -> np.ndarray:
    if isinstance(over, bytes):
        return np.frombuffer(over, DTYPES[dtype]).reshape(())
    assert base is not None
    return base.read(over, dtype)


def _parts(tensor: Tensor, patch: Patch) -> dict[str, Tensor]:
    if not patch.nbytes:
        return {}
    return {
        "at": Tensor(patch.at.dtype.name, patch.at.shape, lambda: patch.at),
        "rows": Tensor(tensor.dtype, patch.shape, lambda: patches.rows_of(to_host(tensor.fetch()), patch)),
    }


def applied(delta: Node, stored: Mapping[str, Tensor], base: Base | None) -> dict[str, Tensor]:
    """All the tensors of a delta. Its base is checked now, and they are put together when they are fetched."""
    patched = {name: entry for name, entry in delta["tensors"].items() if "over" in entry}
    needed = {entry["over"] for entry in patched.values() if isinstance(entry["over"], int)}
    saved_over = f"the base {delta['base']['name']!r}" if delta["base"]["name"] else "a base"
    if base is None and needed:
        raise ValueError(f"it holds only what differs from {saved_over}. Pass that tree or checkpoint as base=.")
    names, problems = {}, []
    for i, record in enumerate(delta["base"]["tensors"] if base else ()):
        assert base is not None
        is_there = base.named(record) is not None
        if (is_there or i in needed) and (name := base.find(record)) is not None:
            names[i] = name
        elif is_there or i in needed:
            problems.append(
                f"{record['name']!r}: {'has other numbers' if is_there else 'is not there, under any name'}"
            )
    if problems:
        given = repr(base.label) if base and base.label else "the tree"
        raise ValueError(listing(f"it was saved against {saved_over}, and {given} given as base= is another", problems))

    def fetch(entry: Node) -> np.ndarray:
        over = names[entry["over"]] if isinstance(entry["over"], int) else bytes.fromhex(entry["over"])
        array = patches.resized(_reference(over, entry["dtype"], base), tuple(entry["shape"]))
        if "at" in entry:
            patches.apply(array, *(np.asarray(stored[entry[field]].fetch()) for field in ("at", "rows")))
        return array

    return dict(stored) | {
        name: Tensor(entry["dtype"], tuple(entry["shape"]), functools.partial(fetch, entry))
        for name, entry in patched.items()
    }
