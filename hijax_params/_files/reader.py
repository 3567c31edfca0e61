"""Finding and opening what a user points to: a safetensors file, the index of a sharded one, or a folder with either.

Only headers are read here. The files stay open, and their tensors can be fetched, until the `with` block ends. So a
save that replaces them meanwhile changes nothing for the reader.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from . import safetensors
from .errors import PICKLE, missing, within
from .shards import INDEX, SHARD, SUFFIX, index_for, weight_map
from .tensors import Tensor

PathLike = str | os.PathLike[str]

MODEL = "model.safetensors"
ATTEMPTS = 5  # to open files that another process keeps replacing
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_URL = re.compile(r"[A-Za-z][\w+.:-]+:[/\\]")  # pathlib leaves one slash of `gs://`. A drive has only one letter


@dataclasses.dataclass(frozen=True)
class OpenFiles:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # of the file, or of the first shard
    paths: list[Path]  # the file, or the index and its shards
    stream: BinaryIO  # of the first of `paths`

    @property
    def is_current(self) -> bool:
        """False once another save has replaced the file or the index."""
        return _is_current(self.stream, self.paths[0])


def _is_current(stream: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


class _ReplacedError(Exception):
    """The index was replaced while its shards were opened, so nothing is known to be wrong with them."""


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def local_path(path: PathLike) -> str:
    """The path as text, with `~` expanded. A URL is refused."""
    if _URL.match(text := os.fsdecode(path)):
        raise ValueError(
            f"{text!r} is a URL, and only local paths can be read and written. Use a path on a mounted bucket, or a "
            "local copy, as from huggingface_hub.snapshot_download. Orbax can save hp.to_state(tree) to a bucket."
        )
    return os.path.expanduser(text)


def checked_path(path: PathLike, call: str) -> str:
    """As `local_path`, with an error for swapped arguments that shows the right `call`."""
    if not is_path(path):
        order = "last" if "(tree" in call else "first"
        raise TypeError(f"the path is a {type(path).__name__}. The file's name comes {order}: hp.{call}.")
    return local_path(path)


@contextlib.contextmanager
def opened(path: str, given: str | None = None) -> Iterator[OpenFiles]:
    """Open the files of one save, and never a mixture of two. `given` is the path that the user passed, if another."""
    for remaining in reversed(range(ATTEMPTS)):
        with contextlib.ExitStack() as stack:
            try:
                files = _open(_located(Path(path)), given or path, stack)
            except FileNotFoundError:  # a save may have just deleted the shards of the index that was read
                if not remaining:
                    raise
                continue
            except _ReplacedError:
                continue
            if len(files.paths) == 1 or files.is_current:
                yield files
                return
    raise keeps_changing()


def keeps_changing() -> ValueError:
    return ValueError(f"another process replaced it while it was being opened, {ATTEMPTS} times. Try again.")


def _open(file: Path, given: str, stack: contextlib.ExitStack) -> OpenFiles:
    stream = stack.enter_context(open(file, "rb"))  # noqa: SIM115
    with within(file, given):
        if file.suffix.lower() != ".json" or safetensors.could_be_one(stream):
            return OpenFiles(*safetensors.read(stream), [file], stream)
        homes = weight_map(file)
    try:
        tensors, metadata = _read_shards(file, homes, given, stack)
    except ValueError:
        if _is_current(stream, file):
            raise
        raise _ReplacedError from None
    return OpenFiles(tensors, metadata, [file, *dict.fromkeys(homes.values())], stream)


def _read_shards(
    index: Path, homes: dict[str, Path], given: str, stack: contextlib.ExitStack
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of all shards, and the metadata of the first."""
    shards, metadata = {}, []
    for shard in dict.fromkeys(homes.values()):
        with within(shard, given):
            shards[shard], its_metadata = safetensors.read(stack.enter_context(open(shard, "rb")))  # noqa: SIM115
        metadata.append(its_metadata)
    for name, shard in homes.items():
        if name not in shards[shard]:
            raise ValueError(f"{index.name!r} puts {name!r} in {shard.name!r}, which lacks it. Download both again.")
    # As in transformers, a tensor that the index leaves out is there all the same.
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    tensors |= {name: shards[shard][name] for name, shard in homes.items()}
    return tensors, metadata[0]


def _located(path: Path) -> Path:
    """The file or index to read. As in transformers, a single file is preferred to an index."""
    is_folder = path.is_dir()
    file = path / MODEL if is_folder else path
    for candidate in (file, index_for(file)):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    if not is_folder:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith("."))
    whole = [name for name in names if name.removesuffix(INDEX).endswith(SUFFIX) and not SHARD.fullmatch(name)]
    whole = [name for name in whole if not (name.endswith(INDEX) and name.removesuffix(INDEX) in whole)]
    if whole == ["adapter_model.safetensors"]:
        raise ValueError("the folder holds an adapter and no model. Use hp.load_adapter.")
    if len(whole) == 1:
        return path / whole[0]
    if whole:
        raise ValueError(f"the folder holds several checkpoints: {', '.join(whole)}. Pass the path of one.")
    for shard in filter(None, map(SHARD.fullmatch, names)):
        raise missing(path / f"{shard[1]}{SUFFIX}{INDEX}", f"the folder has shards such as {shard[0]!r}, but no index")
    for name in (name for name in names if name.endswith(".gguf")):
        return path / name  # reading it says what it is
    for name in (name for name in names if name.endswith(_PICKLES) and name != "training_args.bin"):
        raise ValueError(f"the folder has no safetensors file, and {name!r} is {PICKLE}")
    raise missing(file, "the folder has no safetensors file")
