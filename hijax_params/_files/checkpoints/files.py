"""`save` and `load`: a checkpoint as one safetensors file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from .. import container, manifest
from ..atomic import replace
from ..sources import INDEX, PathLike, checked_path, loading, opened
from ..tensors import Tensor
from . import bases, deltas
from .describe import describe
from .foreign import restore_foreign
from .restore import restore


def save(path: PathLike, tree: object, *, base: object = None) -> None:
    """Write `tree`, with the rules of its Params, to one safetensors file.

    The file is replaced atomically: if the process dies or the disk fills, the earlier one stays whole. Other tools
    find each parameter's `.value` under its path. Functions, your own hooks and constraints among them, are not
    stored, and `load` takes them from `like`.

    With `base`, a tree or the path of a checkpoint, the file holds all rules but only the numbers that differ from it.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), frozen=True), "step": 3})
    >>> hp.load("model.safetensors")
    {'w': Param([1., 1.], dtype=float32, frozen=True), 'step': 3}
    """
    path = checked_path(path, "save(path, tree)")
    node, tensors = describe(tree)
    if base is None:
        return _write(path, manifest.of(node, tensors), tensors)
    with bases.opened(base, tree) as found:
        # A single file would also hide the index of the same name.
        if any(os.path.exists(x) and file.samefile(x) for file in found.files for x in (path, path + INDEX)):
            raise ValueError(f"{path!r} is the base, without which the new file could not be read. Pass another path.")
        _write(path, *deltas.against(found, node, tensors))


def _write(path: str, content: manifest.Node, tensors: Mapping[str, Tensor]) -> None:
    replace(path, lambda file: container.write(file, tensors, {manifest.KEY: manifest.encode(content)}))


def load(path: PathLike, like: object = None, *, base: object = None) -> Any:
    """Read a tree from a safetensors file. No code from the file runs, and no dtype is changed.

    Dicts, lists and tuples need no template. For anything else pass `like`, which may be abstract. It gives the
    structure, the sharding, and functions; the file gives the numbers and the rules. Ref Params in `like` are filled
    in place, so that a Trainer or a jitted closure that holds them sees the loaded state.

    A file from another tool loads as a flat dict of arrays, or into `like`, whose rules then stay. It may be
    sharded: pass its index or its folder. A file that was saved with `base` needs a base with the same numbers.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), mask=[True, False])})
    >>> hp.load("model.safetensors", like={"w": jnp.zeros(2)})
    {'w': Param([1., 1.], dtype=float32, mask=1/2)}
    """
    path = checked_path(path, "load(path, like)")
    with loading(repr(path)), opened(path) as source:
        if source.manifest is None:
            return restore_foreign({name: container.readable(name, x) for name, x in source.tensors.items()}, like)
        if "base" not in source.manifest:
            return restore(source.manifest["tree"], source.tensors, like)
        with contextlib.nullcontext() if base is None else bases.opened(base) as found:
            return restore(source.manifest["tree"], deltas.applied(source.manifest, source.tensors, found), like)
