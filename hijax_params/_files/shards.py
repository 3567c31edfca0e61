"""Sharded checkpoints, as transformers lays them out: several safetensors files and an index that names them.

A save gives its shards names that no other save has, and then renames its index over the earlier one. That one step
switches readers from one whole checkpoint to the other. Only then are the earlier shards deleted.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from . import atomic, safetensors
from .errors import missing
from .jsonio import json_bytes, read_json
from .tensors import Tensor

SUFFIX = ".safetensors"
INDEX = ".index.json"  # added to the name that a single file would have
SHARD = re.compile(r"(.*?)(-[0-9a-f]{12})?-\d{5,}-of-\d{5,}\.safetensors")  # the first group is the checkpoint's stem

Tensors = Mapping[str, Tensor]


def index_for(file: Path) -> Path:
    return Path(f"{file}{INDEX}")


def weight_map(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    names = read_json(index, "index").get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(name, str) for name in names.values())):
        raise ValueError(
            "it has no 'weight_map' from tensor names to file names, so it is not the index of a sharded checkpoint. "
            f"Pass the folder, or the file whose name ends in {INDEX}."
        )
    shards = {}
    for name in dict.fromkeys(names.values()):
        # Only the name is judged: the files in Hugging Face's cache are links that lead out of their folder.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise ValueError(f"it names {name!r}, which is outside its folder. Keep the shards beside their index.")
        shards[name] = index.parent / name
        if not os.path.isfile(shards[name]):
            raise missing(shards[name], f"{index.name!r} names a shard that is not there")
    return {tensor: shards[name] for tensor, name in names.items()}


def write(file: Path, tensors: Tensors, metadata: Mapping[str, str], max_bytes: float) -> None:
    """Replace the checkpoint at `file`: by that one file if `max_bytes` allows, and else by shards and an index."""
    groups = _split(tensors, max_bytes)
    contents = [functools.partial(safetensors.write, tensors=group, metadata=metadata) for group in groups]

    def save() -> None:
        if len(groups) > 1:
            return _write_shards(file, groups, contents)
        with atomic.staged({file: contents[0]}) as (temporary,):
            earlier = _own_shards(file)
            atomic.rename(temporary, file)
        with contextlib.suppress(OSError):  # readers prefer the file to an index, so the save has succeeded
            if _retire(index_for(file), successor=file):
                atomic.remove(*earlier)

    atomic.run_once(save, [file, index_for(file)], contents)


def _split(tensors: Tensors, max_bytes: float) -> list[dict[str, Tensor]]:
    """Group the tensors into shards, in order. A tensor that exceeds the limit has a shard to itself."""
    groups: list[dict[str, Tensor]] = []
    room = -1.0
    for name, tensor in tensors.items():
        size = safetensors.stored_bytes(tensor.dtype, tensor.shape)
        if size > room:
            groups.append({})
            room = max_bytes
        groups[-1][name], room = tensor, room - size
    return groups


def _write_shards(file: Path, groups: Sequence[Tensors], contents: Sequence[atomic.Write]) -> None:
    def names(tag: str) -> list[Path]:
        stem, count = file.name.removesuffix(SUFFIX), len(groups)
        return [file.with_name(f"{stem}{tag}-{i + 1:05}-of-{count:05}{SUFFIX}") for i in range(count)]

    index, paths = index_for(file), names(f"-{secrets.token_hex(6)}")
    with atomic.staged(dict(zip(paths, contents, strict=True))) as temporaries:
        paths = names("") if _reserve(names(""), file) else paths
        size = sum(safetensors.stored_bytes(x.dtype, x.shape) for group in groups for x in group.values())
        homes = {name: path.name for path, group in zip(paths, groups, strict=True) for name in group}
        text = json_bytes({"metadata": {"total_size": size}, "weight_map": homes})
        try:
            with atomic.staged({index: lambda stream: stream.write(text)}) as (new_index,):
                for temporary, path in zip(temporaries, paths, strict=True):
                    atomic.rename(temporary, path)
                earlier = _own_shards(file)
                atomic.rename(new_index, index)
        except BaseException:
            # An interrupt may come just after the rename, and NFS may report an error for one that it has done.
            atomic.remove(*set(paths) - _own_shards(file))
            raise
    atomic.remove(*earlier - set(paths))
    if os.path.lexists(file):  # readers prefer it to an index, so this is the step that switches them
        _retire(file, successor=index)


def _reserve(paths: Sequence[Path], file: Path) -> bool:
    """Claim the usual names of the shards by creating them as empty files, and return whether that succeeded.

    Only the first save into a folder may have those names. In a later one, a reader could take them for the earlier
    shards.
    """

    def is_first() -> bool:
        return not (os.path.lexists(file) or os.path.lexists(index_for(file)))

    created = []
    with contextlib.suppress(OSError):
        for path in paths if is_first() else ():
            path.touch(exist_ok=False)
            created.append(path)
    # A checkpoint that has appeared meanwhile may have had these names, which its successor is about to delete.
    if len(created) == len(paths) and is_first():
        return True
    atomic.remove(*created)
    return False


def _own_shards(file: Path) -> set[Path]:
    """The shards that the index of `file` names now. Any other file that it names belongs to another checkpoint."""
    try:
        names = set(read_json(index_for(file), "index")["weight_map"].values())
        matches = filter(None, map(SHARD.fullmatch, names))
        return {file.with_name(match[0]) for match in matches if match[1] == file.name.removesuffix(SUFFIX)}
    except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):  # there is no index, or a damaged one
        return set()


def _retire(path: Path, successor: Path) -> bool:
    """Delete an index that a single file has replaced, or the reverse, and return whether it was deleted.

    Another writer may be deleting `successor` in favour of `path` just now. So each writer first moves its file aside,
    and then looks for the successor. At least one of the two finds it missing, and puts its file back.
    """
    aside = atomic.hidden_name(path)
    try:
        os.replace(path, aside)
    except FileNotFoundError:
        return False
    if not (os.path.lexists(successor) or os.path.lexists(path)):
        atomic.rename(aside, path)
        return False
    atomic.remove(aside)
    return True
