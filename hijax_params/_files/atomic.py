"""Writing files so that a reader, or a crash, finds each of them whole or not at all.

A file is written under a hidden name beside its target, synced, and renamed. Renaming one file is the only step that
is atomic on a local disk, NFS and a bucket mount alike, so nothing here uses links, locks or the renaming of a folder.
A symbolic link at the target is replaced and never followed: in a download cache it leads to a file that others share.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import secrets
import stat
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from .._jax import distributed

Write = Callable[[BinaryIO], object]

_saves = collections.Counter[str]()  # how often this process has saved each content to each path


def replace(path: Path, content: Write) -> None:
    """Write one file, which takes the place of `path` once it is whole and on the disk."""
    with staged({path: content}) as (temporary,):
        rename(temporary, path)


@contextlib.contextmanager
def staged(files: dict[Path, Write]) -> Iterator[list[Path]]:
    """Write each file under a hidden name beside its path. Any that the block does not rename is deleted."""
    temporaries = [hidden_name(path) for path in files]
    try:
        for temporary, (path, content) in zip(temporaries, files.items(), strict=True):
            mode = _mode_to_keep(path)
            with open(temporary, "xb") as file:
                if mode is not None:
                    with contextlib.suppress(OSError):  # a bucket mount has no modes
                        os.chmod(temporary, mode)
                content(file)
                file.flush()
                os.fsync(file.fileno())
        yield temporaries
    finally:
        remove(*temporaries)


def _mode_to_keep(path: Path) -> int | None:
    """The permissions of the file that is about to be replaced. None if there is none, or only a link."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return None
    if not (stat.S_ISREG(mode) or (stat.S_ISLNK(mode) and not path.is_dir())):
        raise ValueError(f"{str(path)!r} exists and is not a regular file. Pass the name of a file.")
    return stat.S_IMODE(mode) if stat.S_ISREG(mode) else None


def hidden_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(6)}.tmp")


def rename(source: Path, target: Path) -> None:
    """Rename a file over `target`, and make that last."""
    os.replace(source, target)
    # Syncing the folder makes the new name survive a power cut. Windows and some network file systems cannot do it.
    with contextlib.suppress(OSError):
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(*paths: Path) -> None:
    """Delete files that no checkpoint needs. A failure is ignored, because such a file only takes room."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def run_once(save: Callable[[], None], paths: Sequence[Path], contents: Sequence[Write]) -> None:
    """Run `save` in one process of a job, and return in each once the files are there.

    Of the processes that save the same bytes to the same path, the first writes and the others wait for it. No process
    waits for one that has not begun, so a program may also save on one process alone, or to a path for each. A process
    that does not see the files afterwards has a disk of its own, and writes them there.

    Args:
        save: writes the files.
        paths: the files at which a reader may begin.
        contents: all that `save` writes, by which the processes recognize the same save.
    """
    try:
        if not distributed.has_peers():
            return save()
        digest = hashlib.sha256(os.fsencode(paths[0].absolute()))
        sink: Any = types.SimpleNamespace(write=digest.update)
        for content in contents:
            content(sink)
        _saves[name := digest.hexdigest()] += 1
        key = f"hijax_params/save/{name}/{_saves[name]}"
        if distributed.try_set(f"{key}/began", "yes"):
            outcome = "failed"
            try:
                save()
                outcome = _versions(paths)
            finally:
                distributed.try_set(f"{key}/ended", outcome)
        elif distributed.wait_for(f"{key}/ended") != _versions(paths):
            save()
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror}, so nothing was saved", os.fspath(paths[0])) from error


def _versions(paths: Sequence[Path]) -> str:
    """The sizes and times of the files, which tell one save from another on every host that sees them."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:  # opening makes NFS refresh what it has cached
            status = os.fstat(file.fileno())
            found[path.name] = status.st_size, status.st_mtime_ns
    return repr(found)
