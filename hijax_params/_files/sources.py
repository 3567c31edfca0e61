"""Finding and opening what a user points to: a safetensors file, the index of a sharded one, or a folder with either.

Only headers are read here. The tensors can be fetched for as long as the `with` block lasts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from . import container, manifest
from .manifest import Node
from .tensors import Tensor

PathLike = str | os.PathLike[str]

MODEL = "model.safetensors"
INDEX = ".index.json"  # added to the name that a single file would have
SHARD = re.compile(r"(.*)-\d{5,}-of-\d{5,}\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclasses.dataclass(frozen=True)
class Source:
    tensors: dict[str, Tensor]
    files: list[Path]
    manifest: Node | None = None  # if `save` wrote it
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)  # of another single file

    def refuse_delta(self) -> None:
        if self.manifest is not None and "base" in self.manifest:
            raise ValueError(
                "it holds only what differs from a base. Pass the tree that hp.load(path, base=...) gives."
            )


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def as_text(path: PathLike) -> str:
    return os.path.expanduser(os.fsdecode(path))


def checked_path(path: PathLike, call: str) -> str:
    if not is_path(path):
        order = "last" if "(tree" in call else "first"
        raise TypeError(f"the path is a {type(path).__name__}. The file's name comes {order}: hp.{call}.")
    return as_text(path)


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Make each fault of a checkpoint a ValueError that says which checkpoint it is."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error


@contextlib.contextmanager
def opened(path: str, given: str | None = None) -> Iterator[Source]:
    """`given` is what the user named, if that is not `path`."""
    with contextlib.ExitStack() as stack:

        def read(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
            with within(file, given or path):
                return container.read(stack.enter_context(open(file, "rb")))

        file = _located(Path(path))
        if file.suffix.lower() != ".json":
            tensors, metadata = read(file)
            if manifest.KEY not in metadata:
                yield Source(tensors, [file], metadata=metadata)
            else:
                decoded, tensors = manifest.decode(metadata[manifest.KEY], tensors)
                yield Source(tensors, [file], decoded)
            return
        with within(file, given or path):
            homes = _weight_map(file)
        shards = {shard: read(shard)[0] for shard in dict.fromkeys(homes.values())}
        for name, shard in homes.items():
            if name not in shards[shard]:
                raise ValueError(f"{file.name!r} puts {name!r} in {shard.name!r}, which lacks it. Download both again.")
        # As in transformers, a tensor that the index leaves out is there all the same.
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        yield Source(tensors | {name: shards[shard][name] for name, shard in homes.items()}, [file, *shards])


@contextlib.contextmanager
def within(file: Path, given: str) -> Iterator[None]:
    """Name `file` in an error, unless it is the one that the user named."""
    try:
        yield
    except ValueError as error:
        if file == Path(given):
            raise
        raise ValueError(f"in {file.name!r}: {error}") from error


def _located(path: Path) -> Path:
    """The file or index to read. As in transformers, a single file goes before an index."""
    file = path / MODEL if path.is_dir() else path
    for candidate in (file, Path(f"{file}{INDEX}")):
        if candidate.exists():
            return candidate
    if not path.is_dir():
        return path
    names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith("."))
    whole = [name for name in names if name.removesuffix(INDEX).endswith(".safetensors") and not SHARD.fullmatch(name)]
    if whole == ["adapter_model.safetensors"]:
        raise ValueError("the folder holds an adapter and no model. Use hp.load_adapter.")
    if len(whole) == 1:
        return path / whole[0]
    if whole:
        raise ValueError(f"the folder holds several checkpoints: {', '.join(whole)}. Pass the path of one.")
    for shard in filter(None, map(SHARD.fullmatch, names)):
        raise missing(
            path / f"{shard[1]}.safetensors{INDEX}", f"the folder has shards such as {shard[0]!r}, but no index"
        )
    for name in (name for name in names if name.endswith(_PICKLES) and name != "training_args.bin"):
        raise ValueError(f"the folder has no safetensors file, and {name!r} is {container.PICKLE}")
    raise missing(file, "the folder has no safetensors file")


def missing(file: Path, what: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{what}. Download or copy what is missing", str(file))


def read_json(file: Path, what: str) -> Node:
    with open(file, "rb") as stream:
        data = stream.read(container.MAX_HEADER_BYTES)
    container.refuse_other_formats(data)
    return container.parse_json(data, what)


def _weight_map(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    names = read_json(index, "index").get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(name, str) for name in names.values())):
        raise ValueError(
            "it has no 'weight_map' from tensor names to file names, so it is not the index of a sharded checkpoint. "
            f"Pass the folder, or the file whose name ends in {INDEX}."
        )
    for name in dict.fromkeys(names.values()):
        # Only the name is judged: the files in Hugging Face's cache are links that lead out of their folder.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise ValueError(f"it names {name!r}, which is outside its folder. Keep the shards beside their index.")
        if not (index.parent / name).is_file():
            raise missing(index.parent / name, f"{index.name!r} names a shard that is not there")
    return {tensor: index.parent / name for tensor, name in names.items()}
