"""Deltas: checkpoints that store each tensor as a patch, over a tensor of the base or over a constant.

A tensor is stored whole wherever that is smaller. Only numbers are compared, and never rules, so a weight that trained
and was frozen later is kept. A constant serves for masks, and for optimizer state that is zero where entries are held.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..._trees import paths as _paths
from .. import reader, shards
from ..errors import listing
from ..tensors import DTYPES, Tensor, to_host
from . import delta_patch, manifest
from .delta_base import Base
from .delta_patch import Patch
from .manifest import Checkpoint, Node
from .serialize import free_name

_SMALL = 128  # in bytes: a constant is not worth a search in a tensor of this size
# A few bytes of manifest can claim any size. Adam's state and the masks of a real run take under 16 times its base.
_MAX_GROWTH, _MAX_EXTRA_BYTES = 16, 64 * 2**30


def make_delta(base: Base, checkpoint: Checkpoint) -> Checkpoint:
    """The delta of `checkpoint` against `base`. The nodes of `checkpoint` are changed and reused."""
    whole = dict(checkpoint.tensors)
    for node in manifest.nodes(checkpoint.tree):
        if "name" in node.get("constraint", ()):  # a built-in constraint gives the value from the raw numbers
            del whole[node["tensor"]]
            node["tensor"] = node["raw"]
    numbers = set(checkpoint.number_names())
    stored: dict[str, Tensor] = {}
    patched: dict[str, Node] = {}
    used: dict[tuple[str, str], int] = {}  # the place of each of the base's tensors in the delta's list
    for name, tensor in whole.items():
        counterpart = base.counterpart(name, tensor) if name in numbers else None
        if counterpart is not None:  # it is recorded even if all of it has changed, so that another base is noticed
            used.setdefault((counterpart, tensor.dtype), len(used))
        with _paths.at(name):
            smallest = _smallest(to_host(tensor.fetch()), base, counterpart)
        if smallest is None:
            stored[name] = tensor
            continue
        over, patch = smallest
        entry = patched[name] = {"dtype": tensor.dtype, "shape": tensor.shape}
        entry["over"] = over.hex() if isinstance(over, bytes) else used[over, tensor.dtype]
        for field, part in _parts(tensor, patch).items():
            entry[field] = free_name(f"{name}:{field}", collections.ChainMap(whole, stored))
            stored[entry[field]] = part
    _check_growth(patched, base)
    records = [base.record(*key) for key in used]
    return Checkpoint(checkpoint.tree, stored, patched, {"name": base.label, "tensors": records})


def _smallest(array: np.ndarray, base: Base, counterpart: str | None) -> tuple[str | bytes, Patch] | None:
    """The smallest patch for `array`, with the name or the constant that it is over. None if no patch saves room."""
    best, size = None, array.nbytes
    for over in (counterpart, delta_patch.common_entry(array) if array.nbytes > _SMALL else None):
        if over is None or not size:
            continue
        reference = _reference(over, array.dtype.name, base)
        if reference.ndim and reference.shape != array.shape:
            reference = delta_patch.resized(reference, array.shape)
        if (patch := delta_patch.between(array, reference)).nbytes < size:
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
        "rows": Tensor(tensor.dtype, patch.shape, lambda: delta_patch.rows_of(to_host(tensor.fetch()), patch)),
    }


def _check_growth(patched: Mapping[str, Node], base: Base | None) -> None:
    size = sum(math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize for entry in patched.values())
    if size > _MAX_EXTRA_BYTES + _MAX_GROWTH * sum(x.nbytes for x in (base.tensors.values() if base else ())):
        raise ValueError(
            f"the delta stands for {size:,} bytes, and the limit is {_MAX_EXTRA_BYTES // 2**30} GiB more than "
            f"{_MAX_GROWTH} times its base. Save so large a tree without base=."
        )


def safe_to_replace(path: Path, base: Base) -> Base:
    """Return the part of `base` that outlasts a delta's replacing `path`, or raise if the file there may be the base.

    A base that is a tree does not say where its numbers came from, so they may have come from `path`.
    """
    present = [file for file in (path, shards.index_for(path)) if file.is_file()]  # a file would hide the index
    if any(file.samefile(other) for file in base.files for other in present):
        raise ValueError(f"{str(path)!r} is the base, without which the new file could not be read. Pass another path.")
    if base.files or not present or not present[0].stat().st_size:  # `tempfile.mkstemp` makes an empty file
        return base
    # A file that cannot be read here may still be the base: a pickle, or a checkpoint of a newer release.
    with contextlib.suppress(ValueError), reader.opened(os.fspath(present[0])) as files:
        if (earlier := manifest.from_files(files)) and earlier.base is not None:
            only_there = _taken_from(earlier, base)
            return Base({name: x for name, x in base.tensors.items() if name not in only_there}, [], None)
    raise ValueError(
        f"{str(path)!r} is not a delta, so it may be the only copy of the base that the new file needs. "
        "Pass another path, pass the path of the base as base=, or delete the file first."
    )


def _taken_from(delta: Checkpoint, base: Base) -> set[str]:
    """The names of the tensors of `base` whose numbers come from `delta`, as in a tree that was loaded from it."""
    taken = set()
    for name in delta.number_names():
        entry = delta.patched.get(name)
        tensor = delta.tensors[name] if entry is None else _patched(delta, entry, None, base)
        counterpart = base.counterpart(name, tensor)
        if counterpart is None or base.tensors[counterpart].shape != tensor.shape:
            continue
        if entry is not None and isinstance(entry["over"], int):
            assert delta.base is not None
            if base.record(counterpart, tensor.dtype)["sha256"] == delta.base["tensors"][entry["over"]]["sha256"]:
                continue  # this tensor is still that of the earlier delta's base
            tensor = _patched(delta, entry, counterpart, base)  # equal to the base's if that has the patch already
            if "at" not in entry:
                continue
        if np.array_equal(
            delta_patch.bits(to_host(tensor.fetch())), delta_patch.bits(base.read(counterpart, tensor.dtype))
        ):
            taken.add(counterpart)
    return taken


def apply_delta(delta: Checkpoint, base: Base | None) -> Checkpoint:
    """The whole checkpoint. The base is checked now, and each tensor is put together when it is fetched."""
    assert delta.base is not None
    needed = {entry["over"] for entry in delta.patched.values() if isinstance(entry["over"], int)}
    saved_over = f"the base {delta.base['name']!r}" if delta.base["name"] else "a base"
    if base is None and needed:
        raise ValueError(f"it holds only what differs from {saved_over}. Pass that tree or checkpoint as base=.")
    _check_growth(delta.patched, base)
    names, problems = {}, []
    for i, record in enumerate(delta.base["tensors"]):
        if base is not None and (i in needed or base.named(record) is not None):
            names[i] = base.find(record)
            fault = "is not there, under any name" if base.named(record) is None else "has other numbers"
            problems += [f"{record['name']!r}: {fault}"] if names[i] is None else []
    if problems:
        given = repr(base.label) if base and base.label else "the tree"
        raise ValueError(listing(f"it was saved against {saved_over}, and {given} given as base= is another", problems))
    rebuilt = {name: _patched(delta, entry, names.get(entry["over"]), base) for name, entry in delta.patched.items()}
    return Checkpoint(delta.tree, {**delta.tensors, **rebuilt}, version=delta.version)


def _patched(delta: Checkpoint, entry: Node, name: str | None, base: Base | None) -> Tensor:
    """The tensor of `entry`, over the base's tensor `name`, or over its constant."""
    return Tensor(entry["dtype"], tuple(entry["shape"]), functools.partial(_fetch, delta, entry, name, base))


def _fetch(delta: Checkpoint, entry: Node, name: str | None, base: Base | None) -> np.ndarray:
    over = bytes.fromhex(entry["over"]) if name is None else name
    array = delta_patch.resized(_reference(over, entry["dtype"], base), tuple(entry["shape"]))
    if "at" in entry:
        delta_patch.apply(array, *(np.asarray(delta.tensors[entry[field]].fetch()) for field in ("at", "rows")))
    return array
