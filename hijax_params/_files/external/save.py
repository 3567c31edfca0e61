"""`save_weights`: plain values under the names and in the files that Hugging Face's loaders expect."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..._jax.types import Shape, T
from ..._trees import paths as _paths
from .. import pytrees, safetensors, shards
from ..checkpoints import manifest
from ..errors import listing
from ..reader import MODEL, PathLike, checked_path
from ..tensors import DTYPES, Tensor, check_range, require_numbers
from .layout import Rename, Stacked, Transpose
from .model import Model, Weight, has_trained_adapter
from .values import Values

MERGED = "hijax_params.merged"  # in the metadata: a line with the name of each tensor that includes an adapter's change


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
        tree: its random keys, functions and settings are left out.
        rename: the dict that `load_weights` was given, or a function from a path to its name, or to None to skip it.
        metadata: strings for the header of each file.
        max_shard_size: bytes, or text such as "5GB". Weights that exceed it are written as shards with an index.
        stacked: as for `load_weights`.
        transpose: as for `load_weights`.
        dtype: for the floating-point weights. Adapters are merged in it, as by `hp.merge`, and are rounded once.

    >>> hp.save_weights("model.safetensors", {"layers": {"w": hp.Param(jnp.ones((2, 3)))}}, stacked="layers")
    >>> list(hp.load("model.safetensors"))
    ['layers.0.w', 'layers.1.w']
    """
    path = checked_path(path, "save_weights(path, tree)")
    metadata, limit = _checked_metadata(metadata), _in_bytes(max_shard_size)
    model = Model(tree, rename, stacked, transpose)
    for site in model.sites.all:
        with _paths.at(site.path):
            pytrees.refuse_hidden_weights(site.leaf)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype={dtype!r} is not a floating-point dtype. Pass one, such as jnp.bfloat16.")
    values = Values(model.sites, dtype)
    by_weight = to_tensors(model, [weight for weight in model.weights.values() if weight.is_exported], values)
    tensors = {name: tensor for own in by_weight.values() for name, tensor in own.items()}
    if not tensors:
        raise ValueError("there are no weights to save: the tree has no arrays, or `rename` skips them all.")
    if merged := [name for name, tensor in tensors.items() if tensor.is_merged]:
        metadata = {**metadata, MERGED: "\n".join(merged)}
    file = Path(path.removesuffix(shards.INDEX))
    if file.is_dir() or not (file.suffix == shards.SUFFIX or file.is_file()):
        os.makedirs(file, exist_ok=True)
        file /= MODEL
    shards.write(file, tensors, metadata, limit)
    values.merger.warn()


def to_tensors(model: Model[T], weights: Iterable[Weight], values: Values) -> dict[Weight, dict[str, Tensor]]:
    """For each weight, the tensors of its pieces by name. They have the dtype of `values`, if that has one."""
    tensors: dict[Weight, dict[str, Tensor]] = {weight: {} for weight in weights}
    paths: dict[str, str] = {}
    for weight, own in tensors.items():
        with _paths.at(weight.site.path):
            jax.tree.map(require_numbers, weight.leaf)
            is_converted = values.dtype is not None and jnp.issubdtype(weight.dtype, jnp.floating)
            target, shape = np.dtype(values.dtype if is_converted else weight.dtype), weight.axes.tensor_shape
            if target.name not in DTYPES or safetensors.stored_as(target.name, shape)[0] != target.name:
                raise TypeError(f"safetensors has no dtype for {target}. Convert the array, or pass dtype=.")
            is_merged = has_trained_adapter(model.untied(weight.site).leaf)
        for index, path in weight.pieces.items():
            if (name := model.layout.name(path)) is None:
                continue
            if name in paths or name == safetensors.METADATA:
                raise ValueError(
                    f"{path!r} would be saved as {name!r}, like {paths.get(name, 'the header')!r}. Use rename=."
                )
            fetch = functools.partial(_piece, values, weight, index, target)
            own[name], paths[name] = Tensor(target.name, shape, fetch, is_merged=is_merged), path
    if problems := model.doubtful_squares({weight: name for weight, own in tensors.items() for name in own}):
        raise ValueError(listing("the weights cannot be saved", problems))
    return tensors


def _piece(values: Values, weight: Weight, index: Shape, dtype: np.dtype) -> np.ndarray:
    return np.asarray(weight.axes.to_tensor(check_range(values.piece(weight, index), dtype)), dtype, order="C")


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
