"""The base of a delta: a tree or a checkpoint, as tensors that are found by name and checked by digest."""

from __future__ import annotations

import contextlib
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
from ..tensors import DTYPES, Tensor, digest, to_host
from . import manifest
from .manifest import Checkpoint, Node
from .serialize import serialize


class Base:
    """The tensors of a base. `files` are the paths of its checkpoint and `label` is its name. A tree has neither."""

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

    def counterpart(self, name: str, tensor: Tensor) -> str | None:
        """The name of the base's tensor that a delta compares `tensor` with, or None.

        It is the one whose name has the longest ending in common with `name`, since a run nests its params under a
        prefix. It may have another size, as before a table grew.
        """
        ends = [keys[start:] for keys in [_keys(name)] for start in range(len(keys))]
        names = [name] if name in self.tensors else [self._by_keys.get(end, self._by_end.get(end)) for end in ends]
        fitting = (n for n in names if n is not None and len(self.tensors[n].shape) == len(tensor.shape))
        return next((n for n in fitting if self._converts(n, tensor.dtype)), None)

    def record(self, name: str, dtype: str) -> Node:
        """The entry by which a delta recognizes this tensor when it is loaded."""
        return {"name": name, "dtype": dtype, "shape": self.tensors[name].shape, "sha256": self._digest(name, dtype)}

    def named(self, record: Node) -> str | None:
        """The name of the tensor that has the recorded name, whatever its numbers are, or None."""
        return record["name"] if record["name"] in self.tensors else self._by_keys.get(_keys(record["name"]))

    def find(self, record: Node) -> str | None:
        """The name of the tensor with the recorded digest, or None. If one has the recorded name, it must be that."""
        shape, dtype, name = tuple(record["shape"]), record["dtype"], self.named(record)
        alike = (n for n in (self.tensors if name is None else [name]) if self.tensors[n].shape == shape)
        return next((n for n in alike if self._converts(n, dtype) and self._digest(n, dtype) == record["sha256"]), None)

    def _digest(self, name: str, dtype: str) -> str:
        if (name, dtype) not in self._digests:
            self._digests[name, dtype] = digest(self.read(name, dtype))[:32]
        return self._digests[name, dtype]

    def _converts(self, name: str, dtype: str) -> bool:
        """Whether the tensor can be read as `dtype`. A 16-bit base serves a tree that was cast on loading."""
        theirs = self.tensors[name].dtype
        return theirs == dtype or all(jnp.issubdtype(DTYPES[x], jnp.floating) for x in (theirs, dtype))


def _keys(name: str) -> tuple[str, ...]:
    """The keys of a name. `base` is left out, so that a weight has the same keys before and after `hp.lora`."""
    return tuple(key for key in re.split(r"[./]", name) if key != "base")


@contextlib.contextmanager
def opened(base: Any, saved: object = None) -> Iterator[Base]:
    """Open a tree or a path as a base. `saved` is the tree that is about to be saved against it, if any."""
    if not reader.is_path(base):
        try:
            checkpoint = serialize(base, _changing_with(saved, base))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the base cannot be read ({error}) Pass a copy that no step donates, or the checkpoint's path."
            ) from error
        yield Base(comparable_tensors(checkpoint), [], None)
        return
    path = reader.local_path(base)
    with contextlib.ExitStack() as stack:
        with errors.loading(f"the base {path!r}"):
            files = stack.enter_context(reader.opened(path))
            if stored := manifest.from_files(files):
                stored.refuse_delta()
        tensors = comparable_tensors(stored) if stored else files.tensors
        known = {name: tensor for name, tensor in tensors.items() if tensor.dtype in DTYPES}
        yield Base(known, files.paths, os.path.basename(os.path.abspath(path)))


def comparable_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {name: checkpoint.tensors[name] for name in checkpoint.number_names()}


def _changing_with(tree: object, base: object) -> set[int]:
    """The ids of the leaves that `base` shares with `tree` and that training changes in place.

    They no longer hold the base's numbers, so a delta over them would be empty and lose the training.
    """
    if tree is None:
        return set()
    ours = {pytrees.mutable_id(boxed, leaf) for _, boxed, leaf in pytrees.leaves(tree)} - {None}
    shared = {
        _paths.join(keys): id(boxed)
        for keys, boxed, leaf in pytrees.leaves(base)
        if pytrees.mutable_id(boxed, leaf) in ours
    }
    if shared:
        warnings.warn(
            f"the base shares {errors.some(list(shared))} with the tree, and changes with it in place. These are saved "
            "whole. For a small file pass the checkpoint's path, or a copy made before training: copy.deepcopy(tree).",
            stacklevel=6,
        )
    return set(shared.values())
