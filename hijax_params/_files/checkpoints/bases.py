"""The base of a delta: a tree or a checkpoint, seen as tensors that are known by their content.

Names only say where to look first, since a run nests its params, adapts them and renames them.
"""

from __future__ import annotations

import collections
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

from ..._jax.types import Shape
from ..._trees import paths as _paths
from .. import manifest, sources
from .. import nodes as kinds
from ..manifest import Node
from ..problems import some
from ..tensors import DTYPES, Tensor, to_host
from . import patches
from .describe import describe

_SAMPLES = 64


class Base:
    def __init__(self, tensors: Mapping[str, Tensor], files: list[Path], label: str | None) -> None:
        self.tensors, self.files, self.label = tensors, files, label
        self._by_keys = {_keys(name): name for name in tensors}
        self._by_shape = collections.defaultdict[Shape, list[str]](list)
        for name, tensor in tensors.items():
            self._by_shape[tensor.shape].append(name)
        self._digests: dict[tuple[str, str], str] = {}
        self._samples: dict[tuple[Shape, str], dict[tuple[int, bytes], str]] = {}
        self._by_digest: dict[tuple[Shape, str], dict[str, str]] = {}

    def read(self, name: str, dtype: str) -> np.ndarray:
        with np.errstate(all="ignore"), _paths.at(name):
            return to_host(self.tensors[name].fetch()).astype(DTYPES[dtype], copy=False)

    def digest(self, name: str, dtype: str) -> str:
        if (name, dtype) not in self._digests:
            data = self.read(name, dtype).reshape(-1).view(np.uint8).data
            self._digests[name, dtype] = hashlib.sha256(data).hexdigest()[:32]
        return self._digests[name, dtype]

    def converts(self, name: str, dtype: str) -> bool:
        """A base in half precision serves a tree that was cast on loading."""
        theirs = self.tensors[name].dtype
        return theirs == dtype or all(jnp.issubdtype(DTYPES[x], jnp.floating) for x in (theirs, dtype))

    def _alike(self, shape: Shape, dtype: str) -> list[str]:
        return [name for name in self._by_shape[shape] if self.converts(name, dtype)]

    def namesake(self, name: str, tensor: Tensor) -> str | None:
        """The tensor whose name is the longest end of `name`. It may have another size, as before a table grew."""
        keys = _keys(name)
        names = [name] if name in self.tensors else [self._by_keys.get(keys[i:]) for i in range(len(keys))]
        fitting = (n for n in names if n is not None and len(self.tensors[n].shape) == len(tensor.shape))
        return next((n for n in fitting if self.converts(n, tensor.dtype)), None)

    def lookalike(self, array: np.ndarray) -> str | None:
        """The tensor that agrees with `array` at most places of a sample, if one does at a quarter of them."""
        kind = array.shape, array.dtype.name
        if kind not in self._samples:
            names = self._alike(*kind)
            self._samples[kind] = {x: name for name in names for x in enumerate(sample(self.read(name, kind[1])))}
        votes = collections.Counter(self._samples[kind].get(x) for x in enumerate(sample(array)))
        return next((name for name, n in votes.most_common() if name is not None and n >= _SAMPLES / 4), None)

    def record(self, name: str, dtype: str) -> Node:
        return {"name": name, "dtype": dtype, "shape": self.tensors[name].shape, "sha256": self.digest(name, dtype)}

    def named(self, record: Node) -> str | None:
        return record["name"] if record["name"] in self.tensors else self._by_keys.get(_keys(record["name"]))

    def find(self, record: Node) -> str | None:
        """The tensor with the recorded content: the one of that name, or if there is none, any."""
        shape, dtype = kind = tuple(record["shape"]), record["dtype"]
        if (name := self.named(record)) is not None:
            fits = self.tensors[name].shape == shape and self.converts(name, dtype)
            return name if fits and self.digest(name, dtype) == record["sha256"] else None
        if kind not in self._by_digest:
            self._by_digest[kind] = {self.digest(name, dtype): name for name in self._alike(shape, dtype)}
        return self._by_digest[kind].get(record["sha256"])


def sample(array: np.ndarray) -> list[bytes]:
    """Some entries, from the same places of every array of this size. The golden ratio avoids any period."""
    places = (np.arange(_SAMPLES) * 0.6180339887498949 % 1 * array.size).astype(np.int64)
    return patches.bits(array).reshape(-1)[places].view(f"V{array.itemsize}").tolist()


def _keys(name: str) -> tuple[str, ...]:
    """`lora` moves a weight to the part `base`."""
    return tuple(key for key in re.split(r"[./]", name) if key != "base")


@contextlib.contextmanager
def opened(base: Any, saved: object = None) -> Iterator[Base]:
    """`saved` is the tree that is about to be saved against `base`."""
    if not sources.is_path(base):
        try:
            node, tensors = describe(base, _changing_with(saved, base))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the base cannot be read ({error}) Pass a copy that no step donates, or the checkpoint's path."
            ) from error
        yield Base(_numbers(node, tensors), [], None)
        return
    path = sources.as_text(base)
    with contextlib.ExitStack() as stack:
        with sources.loading(f"the base {path!r}"):
            source = stack.enter_context(sources.opened(path))
            source.refuse_delta()
        tensors = source.tensors if source.manifest is None else _numbers(source.manifest["tree"], source.tensors)
        known = {name: tensor for name, tensor in tensors.items() if tensor.dtype in DTYPES}
        yield Base(known, source.files, os.path.basename(os.path.abspath(path)))


def _numbers(tree: Node, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Masks are rules, which a delta holds itself. A constrained value is computed, and rounds by the device."""
    names = (node["raw" if "raw" in node else "tensor"] for node in manifest.nodes(tree) if "tensor" in node)
    return {name: tensors[name] for name in names}


def _changing_with(tree: object, base: object) -> set[int]:
    """The ids of what `base` shares with `tree` and training changes in place. It no longer has the old numbers."""
    if tree is None:
        return set()
    ours = {kinds.cell(boxed, leaf) for _, boxed, leaf in kinds.places(tree)} - {None}
    shared = {
        _paths.join(keys): id(boxed) for keys, boxed, leaf in kinds.places(base) if kinds.cell(boxed, leaf) in ours
    }
    if shared:
        warnings.warn(
            f"the base shares {some(list(shared))} with the tree, and changes with it in place. These are saved whole. "
            "For a small file pass the checkpoint's path, or a copy made before training: copy.deepcopy(tree).",
            stacklevel=5,
        )
    return set(shared.values())
