"""The base of a delta: a tree or a checkpoint, as tensors that are found by name and checked by digest."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._trees import paths as _paths
from .. import errors, pytrees, reader
from ..tensors import DTYPES, Tensor, to_host
from . import manifest
from .manifest import Checkpoint, Node
from .serialize import serialize


class Base:
    """`files` and `label` are those of a checkpoint. A tree has none."""

    def __init__(self, tensors: Mapping[str, Tensor], files: list[Path], label: str | None) -> None:
        self.tensors, self.files, self.label = tensors, files, label
        self._digests: dict[tuple[str, str], str] = {}
        self._by_keys = {_keys(name): name for name in tensors}
        self._by_end: dict[tuple[str, ...], str | None] = {}  # None for an end that several names have
        for keys, name in self._by_keys.items():
            for start in range(1, len(keys)):
                self._by_end[keys[start:]] = None if keys[start:] in self._by_end else name

    def read(self, name: str, dtype: str) -> np.ndarray:
        with np.errstate(all="ignore"), _paths.at(name):
            return to_host(self.tensors[name].fetch()).astype(DTYPES[dtype], copy=False)

    def namesake(self, name: str, tensor: Tensor) -> str | None:
        """The tensor whose name has the longest end in common with `name`, as a run nests its params under a prefix.

        It may have another size, as before a table grew.
        """
        ends = [keys[start:] for keys in [_keys(name)] for start in range(len(keys))]
        names = [name] if name in self.tensors else [self._by_keys.get(end, self._by_end.get(end)) for end in ends]
        fitting = (n for n in names if n is not None and len(self.tensors[n].shape) == len(tensor.shape))
        return next((n for n in fitting if self._converts(n, tensor.dtype)), None)

    def record(self, name: str, dtype: str) -> Node:
        """What a delta notes of a tensor, to know it again."""
        return {"name": name, "dtype": dtype, "shape": self.tensors[name].shape, "sha256": self._digest(name, dtype)}

    def named(self, record: Node) -> str | None:
        return record["name"] if record["name"] in self.tensors else self._by_keys.get(_keys(record["name"]))

    def find(self, record: Node) -> str | None:
        """The tensor with the recorded digest: the one of that name, or if there is none, any."""
        shape, dtype, name = tuple(record["shape"]), record["dtype"], self.named(record)
        alike = (n for n in (self.tensors if name is None else [name]) if self.tensors[n].shape == shape)
        return next((n for n in alike if self._converts(n, dtype) and self._digest(n, dtype) == record["sha256"]), None)

    def _digest(self, name: str, dtype: str) -> str:
        if (name, dtype) not in self._digests:
            data = self.read(name, dtype).reshape(-1).view(np.uint8).data
            self._digests[name, dtype] = hashlib.sha256(data).hexdigest()[:32]
        return self._digests[name, dtype]

    def _converts(self, name: str, dtype: str) -> bool:
        """A base in half precision serves a tree that was cast on loading."""
        theirs = self.tensors[name].dtype
        return theirs == dtype or all(jnp.issubdtype(DTYPES[x], jnp.floating) for x in (theirs, dtype))


def _keys(name: str) -> tuple[str, ...]:
    """`lora` moves a weight to the part `base`."""
    return tuple(key for key in re.split(r"[./]", name) if key != "base")


@contextlib.contextmanager
def opened(base: Any, saved: object = None) -> Iterator[Base]:
    """`saved` is the tree that is about to be saved against `base`."""
    if not reader.is_path(base):
        try:
            described = serialize(base, _changing_with(saved, base))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the base cannot be read ({error}) Pass a copy that no step donates, or the checkpoint's path."
            ) from error
        yield Base(numbers(described), [], None)
        return
    path = reader.local_path(base)
    with contextlib.ExitStack() as stack:
        with errors.loading(f"the base {path!r}"):
            source = stack.enter_context(reader.opened(path))
            if checkpoint := manifest.of_source(source):
                checkpoint.refuse_delta()
        tensors = numbers(checkpoint) if checkpoint else source.tensors
        known = {name: tensor for name, tensor in tensors.items() if tensor.dtype in DTYPES}
        yield Base(known, source.files, os.path.basename(os.path.abspath(path)))


def numbers(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {name: checkpoint.tensors[name] for name in checkpoint.number_names()}


def _changing_with(tree: object, base: object) -> set[int]:
    """The ids of what `base` shares with `tree` and training changes in place. It no longer has the old numbers."""
    if tree is None:
        return set()
    ours = {pytrees.cell(boxed, leaf) for _, boxed, leaf in pytrees.leaves(tree)} - {None}
    shared = {
        _paths.join(keys): id(boxed) for keys, boxed, leaf in pytrees.leaves(base) if pytrees.cell(boxed, leaf) in ours
    }
    if shared:
        warnings.warn(
            f"the base shares {errors.some(list(shared))} with the tree, and changes with it in place. These are saved "
            "whole. For a small file pass the checkpoint's path, or a copy made before training: copy.deepcopy(tree).",
            stacklevel=6,
        )
    return set(shared.values())
