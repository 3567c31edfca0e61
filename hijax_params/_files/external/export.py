"""`save_weights`: plain values under the names and in the files that Hugging Face's loaders expect."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..._jax.types import Shape, T
from ..._param import Derived, Param, refs_of
from ..._trees import paths as _paths
from ..._trees.reading import Reader
from ..._trees.sites import Sites
from .. import atomic, container, manifest
from .. import nodes as kinds
from ..checkpoints.describe import numbers_of, require_numbers
from ..layout import Layout, Rename, Stacked, Transpose
from ..places import Place, is_layered, places
from ..sources import INDEX, MODEL, SHARD, PathLike, checked_path
from ..tensors import DTYPES, Array, Tensor, check_range, to_host

_SUFFIX = ".safetensors"


def save_weights(
    path: PathLike,
    tree: object,
    *,
    rename: Rename = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    stacked: Stacked = None,
    transpose: Transpose = None,
    dtype: DTypeLike | None = None,
) -> None:
    """Write the values of `tree` for other tools: merged, with no rules, and under dotted names.

    The earlier checkpoint is replaced as a whole, or not at all.

    Args:
        path: a file whose name ends in `.safetensors`, or a folder, which gets `model.safetensors`.
        rename: the dict that `load_weights` was given, or a function from a path to its name, or to None to skip it.
        metadata: strings for the header of each file.
        max_shard_size: bytes, or text such as "5GB". Weights that exceed it are written as shards with an index.
        stacked, transpose: as they were given to `load_weights`.
        dtype: convert floating-point weights to it.

    >>> hp.save_weights("model.safetensors", {"layers": {"w": hp.Param(jnp.ones((2, 3)))}}, stacked="layers")
    >>> list(hp.load("model.safetensors"))
    ['layers.0.w', 'layers.1.w']
    """
    path = checked_path(path, "save_weights(path, tree)")
    metadata, limit = _checked_metadata(metadata), _in_bytes(max_shard_size)
    layout = Layout(tree, rename, stacked, transpose)
    for site in layout.sites.all:
        with _paths.at(site.path):
            kinds.refuse_hidden_weights(site.leaf)
    tensors = exported([place for place in places(layout) if place.is_exported], layout, dtype)
    if not tensors:
        raise ValueError("there are no weights to save: the tree has no arrays, or `rename` skips them all.")
    file = Path(path.removesuffix(INDEX))
    if file.is_dir() or not (file.suffix == _SUFFIX or file.is_file()):
        os.makedirs(file, exist_ok=True)
        file /= MODEL
    stem = file.name.removesuffix(_SUFFIX)
    shards = _shards(tensors, limit)
    names = [f"{stem}-{i + 1:05}-of-{len(shards):05}{_SUFFIX}" for i in range(len(shards))]
    files: dict[str, atomic.Write] = {
        name: functools.partial(container.write, tensors=shard, metadata=metadata)
        for name, shard in zip(names if len(shards) > 1 else [file.name], shards, strict=True)
    }
    if len(shards) > 1:
        size = sum(container.stored_bytes(tensor.dtype, tensor.shape) for tensor in tensors.values())
        homes = {name: home for home, shard in zip(names, shards, strict=True) for name in shard}
        files[file.name + INDEX] = json_writer({"metadata": {"total_size": size}, "weight_map": homes})

    def is_earlier(name: str) -> bool:
        return name in (file.name, file.name + INDEX) or bool((shard := SHARD.fullmatch(name)) and shard[1] == stem)

    atomic.replace_all(file, files, is_earlier)


def json_writer(content: object) -> atomic.Write:
    data = json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
    return lambda file: file.write(data)


def exported(chosen: list[Place], layout: Layout[T], dtype: DTypeLike | None = None) -> dict[str, Tensor]:
    """A tensor for each piece of these places, by its name."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype={dtype!r} is not a floating-point dtype. Pass one, such as jnp.bfloat16.")
    value_of = _Values(layout.sites)
    tensors, paths = {}, dict[str, str]()
    for place in chosen:
        with _paths.at(place.site.path):
            jax.tree.map(require_numbers, place.leaf)
            target = np.dtype(dtype if dtype is not None and jnp.issubdtype(place.dtype, jnp.floating) else place.dtype)
            if target.name not in DTYPES or container.stored_as(target.name, place.axes.tensor_shape)[0] != target.name:
                raise TypeError(f"safetensors has no dtype for {target}. Convert the array, or pass dtype=.")
        for index, path in place.pieces.items():
            if (name := layout.name(path)) is None:
                continue
            if name in paths or name == container.METADATA:
                raise ValueError(
                    f"{path!r} would be saved as {name!r}, like {paths.get(name, 'the header')!r}. Use rename=."
                )
            fetch = functools.partial(_piece, value_of, place, index, target)
            tensors[name], paths[name] = Tensor(target.name, place.axes.tensor_shape, fetch), path
    return tensors


def _piece(value_of: _Values, place: Place, index: Shape, dtype: np.dtype) -> np.ndarray:
    return np.asarray(place.axes.to_tensor(check_range(value_of(place, index), dtype)), dtype, order="C")


class _Values:
    """The layers of a stack are written one after another, so a value is computed once and is then let go."""

    def __init__(self, sites: Sites[T]) -> None:
        self._sites = sites
        self._last: dict[Place, np.ndarray] = {}

    def __call__(self, place: Place, index: Shape) -> np.ndarray:
        if place not in self._last:
            self._last.clear()
            if index and isinstance(place.leaf, Derived) and is_layered(place.leaf, place.depth):
                return to_host(_layer(place.leaf, index))
            self._last[place] = to_host(self._whole(place))
        return np.asarray(self._last[place][index])

    def _whole(self, place: Place) -> Array:
        leaf = place.leaf
        if isinstance(leaf, Derived):
            return Reader(self._sites).value(place.site)
        if isinstance(leaf, Param):
            return numbers_of(leaf, leaf.constraint)
        return leaf[...] if refs_of(leaf) else np.asarray(leaf, place.dtype) if type(leaf) in kinds.NUMBERS else leaf


def _layer(leaf: Param | Derived, index: Shape) -> jax.Array:
    return leaf.value_from(lambda part: _layer(part, index)) if isinstance(leaf, Derived) else leaf[index]


def _shards(tensors: Mapping[str, Tensor], limit: float) -> list[dict[str, Tensor]]:
    """A tensor that exceeds the limit has a shard to itself."""
    shards: list[dict[str, Tensor]] = []
    room = -1.0
    for name, tensor in tensors.items():
        size = container.stored_bytes(tensor.dtype, tensor.shape)
        if size > room:
            shards.append({})
            room = limit
        shards[-1][name], room = tensor, room - size
    return shards


def _in_bytes(size: int | str | None) -> float:
    if size is None:
        return float("inf")
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if match is None or not float(match[1]):
        raise ValueError(f"max_shard_size={size!r} is not a size. Pass a number of bytes, or text such as '5GB'.")
    return float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
    for key, text in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise TypeError(f"metadata has the entry {key!r}: {text!r}, but safetensors keeps only strings. Use str().")
        if key == manifest.KEY:
            raise ValueError(f"metadata has the key {key!r}, which marks the files of hp.save. Use another.")
    return metadata or {}
