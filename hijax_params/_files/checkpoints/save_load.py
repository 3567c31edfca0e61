"""`save` and `load`: a checkpoint as one safetensors file."""

from __future__ import annotations

import contextlib
import functools
import warnings
from pathlib import Path
from typing import Any

from .. import atomic, errors, reader, safetensors
from ..external.load import load_like
from ..reader import PathLike, checked_path
from ..tensors import Tensor, fits_jax
from . import delta, delta_base, manifest
from .deserialize import deserialize
from .manifest import Checkpoint
from .serialize import serialize


def save(path: PathLike, tree: object, *, base: object = None) -> None:
    """Write `tree`, with the rules of its Params, to one safetensors file.

    If the process dies or the disk fills, the earlier file stays whole. Other tools find each parameter's `.value`
    under its path. A shared Param is written under each of its paths, and a constrained one both as `.value` and as
    `.raw`.

    Your own functions are not stored, and `load` takes them from `like`. A function that holds weights, such as a
    `functools.partial` or a bound method, is refused: use `jax.tree_util.Partial`.

    Args:
        path: a local file in a folder that exists. A symbolic link there is replaced.
        tree: its leaves are Params, arrays, random keys, Refs, Python numbers, strings and functions.
        base: a tree, or the path of a checkpoint. The file then holds all rules, but only the numbers that differ from
            the base. Each tensor is compared with the base's whose name ends as its path does, which may have another
            floating-point dtype, or fewer rows. Refs and NNX variables that the base shares with `tree` have trained
            along, so they are saved whole, with a warning.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), frozen=True), "step": 3})
    >>> hp.load("model.safetensors")
    {'w': Param([1., 1.], dtype=float32, frozen=True), 'step': 3}
    """
    file = Path(checked_path(path, "save(path, tree)"))
    checkpoint = serialize(tree)
    with contextlib.ExitStack() as stack:
        if base is not None:
            found = stack.enter_context(delta_base.opened(base, tree))
            named = delta_base.comparable_tensors(checkpoint).items()
            if found.tensors and not any(found.counterpart(name, tensor) for name, tensor in named):
                warnings.warn(
                    f"no path of the tree ends like a name in the base, such as {next(iter(found.tensors))!r}, so all "
                    "is saved whole. Pass a base with the tree's layout, such as the tree that hp.load_weights gave.",
                    stacklevel=2,
                )
            checkpoint = delta.make_delta(delta.safe_to_replace(file, found), checkpoint)
        metadata = {manifest.KEY: manifest.encode(checkpoint)}
        content = functools.partial(safetensors.write, tensors=checkpoint.tensors, metadata=metadata)
        atomic.run_once(lambda: atomic.replace(file, content), [file], [content])


def load(path: PathLike, like: object = None, *, base: object = None) -> Any:
    """Read a tree from a safetensors file. No code from the file runs, and no dtype is changed.

    The file gives the numbers and the rules. A weight that was saved adapted, quantized or tied comes back so, also
    where `like` has a plain one. A scalar may be a Python number on one side and an array on the other. If another tool
    has edited a constrained value, the new value is taken.

    Args:
        path: a file that `save` wrote. Another tool's file, index or folder gives a flat dict of arrays, whose 64-bit
            ones are NumPy's unless `jax_enable_x64` is set. With `like`, it loads as by `load_weights`.
        like: a tree, which may be abstract. It gives the containers other than dicts, lists and tuples, the sharding,
            the class of each Param, and your own functions. Optimizer state takes no sharding from it for a parameter
            that it has frozen or laid out otherwise. Its ref Params and Refs are filled in place, so their hooks,
            constraints and bounds must equal the file's. For new ones pass `hp.wrap(like, storage="array")`.
        base: what the file was saved against, or any tree or checkpoint with the same numbers.

    Returns:
        The tree.

    Raises:
        ValueError: if the file is damaged, does not fit `like`, or exceeds a limit. A header, index or config may have
            100 MB, 4 million objects and lists, and 10 million entries. A tree may be 100 levels deep, and an array may
            have 31 axes. A delta may stand for 64 GiB more than 16 times its base.

    >>> hp.save("model.safetensors", {"w": hp.Param(jnp.ones(2), mask=[True, False])})
    >>> hp.load("model.safetensors", like={"w": jnp.zeros(2)})
    {'w': Param([1., 1.], dtype=float32, mask=1/2)}
    """
    path = checked_path(path, "load(path, like)")
    with errors.loading(repr(path)), reader.opened(path) as files:
        checkpoint = manifest.from_files(files)
        if checkpoint is None:
            return deserialize(_flat_dict(files.tensors), None) if like is None else load_like(like, files)
        if checkpoint.base is None:
            return deserialize(checkpoint, like)
        with contextlib.nullcontext() if base is None else delta_base.opened(base) as found:
            return deserialize(delta.apply_delta(checkpoint, found), like)


def _flat_dict(tensors: dict[str, Tensor]) -> Checkpoint:
    """Another tool's tensors, as the checkpoint of a dict of arrays."""
    forms = {name: "jax" if fits_jax(safetensors.readable(name, x).dtype) else "numpy" for name, x in tensors.items()}
    arrays = [[name, {"kind": "array", "tensor": name, "form": form}] for name, form in forms.items()]
    return Checkpoint({"kind": "dict", "children": arrays}, tensors)
