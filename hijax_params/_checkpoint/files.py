"""`save` and `load`: a checkpoint as one safetensors file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from . import container, manifest
from .atomic import replacing
from .describe import describe
from .foreign import restore_foreign
from .restore import restore
from .tensors import DTYPES, Tensor


def save(path: str | os.PathLike[str], tree: object) -> None:
    """Write `tree`, with the rules of its Params, to one safetensors file.

    The file is replaced atomically: if the process dies or the disk fills, the earlier one stays whole. Other tools
    find each parameter's `.value` under its path. Functions, your own hooks and constraints among them, are not
    stored, and `load` takes them from `like`.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), frozen=True), "step": 3})
    >>> hp.load("model.safetensors")
    {'w': Param([1., 1.], dtype=float32, frozen=True), 'step': 3}
    """
    path = _checked_path(path, "save(path, tree)")
    node, tensors = describe(tree)
    with replacing(path) as file:
        container.write(file, tensors, {manifest.KEY: manifest.encode(node, tensors)})


def load(path: str | os.PathLike[str], like: object = None) -> Any:
    """Read a tree from a safetensors file. No code from the file runs, and no dtype is changed.

    Dicts, lists and tuples need no template. For anything else pass `like`, which may be abstract. It gives the
    structure, the sharding, and functions; the file gives the numbers and the rules. Ref Params in `like` are filled
    in place, so that a Trainer or a jitted closure that holds them sees the loaded state.

    A file from another tool loads as a flat dict of arrays, or into `like`, whose rules then stay.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), mask=[True, False])})
    >>> hp.load("model.safetensors", like={"w": jnp.zeros(2)})
    {'w': Param([1., 1.], dtype=float32, mask=1/2)}
    """
    path = _checked_path(path, "load(path, like)")
    with open(path, "rb") as file, loading(repr(path)):
        found, metadata = container.read(file)
        if manifest.KEY not in metadata:
            return restore_foreign(found, like)

        def adopt(name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
            stored = found.get(name)
            if stored is None or (stored.dtype, stored.shape) != container.stored_as(dtype, shape):
                raise manifest.unlike_manifest(name, dtype, shape, stored)
            return Tensor(dtype, shape, lambda: stored.fetch().reshape(-1).view(DTYPES[dtype]).reshape(shape))

        return restore(*manifest.decode(metadata[manifest.KEY], found, adopt), like)


def _checked_path(path: str | os.PathLike[str], call: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"the path is a {type(path).__name__}. The file's name comes first: hp.{call}.")
    return os.fsdecode(path)


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Make each fault of a checkpoint a ValueError that says which checkpoint it is."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error
