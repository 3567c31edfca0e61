"""`save` and `load`: a checkpoint as one safetensors file."""

from __future__ import annotations

from typing import Any

from . import container, manifest
from .atomic import replace
from .describe import describe
from .foreign import restore_foreign
from .restore import restore
from .sources import PathLike, checked_path, loading, opened


def save(path: PathLike, tree: object) -> None:
    """Write `tree`, with the rules of its Params, to one safetensors file.

    The file is replaced atomically: if the process dies or the disk fills, the earlier one stays whole. Other tools
    find each parameter's `.value` under its path. Functions, your own hooks and constraints among them, are not
    stored, and `load` takes them from `like`.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), frozen=True), "step": 3})
    >>> hp.load("model.safetensors")
    {'w': Param([1., 1.], dtype=float32, frozen=True), 'step': 3}
    """
    path = checked_path(path, "save(path, tree)")
    node, tensors = describe(tree)
    replace(path, lambda file: container.write(file, tensors, {manifest.KEY: manifest.encode(node, tensors)}))


def load(path: PathLike, like: object = None) -> Any:
    """Read a tree from a safetensors file. No code from the file runs, and no dtype is changed.

    Dicts, lists and tuples need no template. For anything else pass `like`, which may be abstract. It gives the
    structure, the sharding, and functions; the file gives the numbers and the rules. Ref Params in `like` are filled
    in place, so that a Trainer or a jitted closure that holds them sees the loaded state.

    A file from another tool loads as a flat dict of arrays, or into `like`, whose rules then stay.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), mask=[True, False])})
    >>> hp.load("model.safetensors", like={"w": jnp.zeros(2)})
    {'w': Param([1., 1.], dtype=float32, mask=1/2)}
    """
    path = checked_path(path, "load(path, like)")
    with loading(repr(path)), opened(path) as source:
        if source.manifest is None:
            return restore_foreign({name: container.readable(name, x) for name, x in source.tensors.items()}, like)
        return restore(source.manifest["tree"], source.tensors, like)
