"""Replacing files so that a reader, or a crash, finds either all of the old ones or all of the new ones."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

Write = Callable[[BinaryIO], object]


def replace(path: str | Path, write: Write) -> None:
    """Write a file, which takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the checkpoint
    temporary = _beside(target)
    with _saving(path):
        try:
            _write(temporary, write, target)
            os.replace(temporary, target)
        finally:
            with contextlib.suppress(OSError):
                temporary.unlink()
    _sync(target.parent)


def replace_all(main: Path, files: Mapping[str, Write], is_earlier: Callable[[str], bool] = lambda name: False) -> None:
    """Write `files` beside `main`, and remove the other files of the earlier checkpoint, as one step for any reader.

    No system call renames several files. So each name first becomes a link through one link to a folder of the old
    files, that link is turned to a folder of the new ones, and the files then move into the names' places. A process
    that is killed between these steps leaves links, through which one whole checkpoint is seen.

    `files` are in the order of need: readers begin at the last one.
    """
    folder, work = main.parent, _beside(main)

    def all_names() -> list[str]:
        return [*(name for name in sorted(os.listdir(folder)) if name not in files and is_earlier(name)), *files]

    with _saving(main):
        is_one = len(names := all_names()) == 1 and not _swaps(work)
    if is_one:
        return replace(folder / names[0], files[names[0]])
    with _saving(main):
        try:
            (work / "new").mkdir(parents=True)
            for name, write in files.items():
                _write(work / "new" / name, write, folder / name)
            _sync(work / "new")
            with _alone_in(folder):
                names = all_names()
                has_links = any(os.path.lexists(folder / name) for name in names) and _link_old(work, names)
                # Under this name the folder outlives an error, since it may then hold the only copy.
                (_swap if has_links else _rename)(work.rename(work.with_suffix(".swap")), names)
                if not any((folder / name).is_symlink() for name in names):
                    for left in _swaps(work):
                        shutil.rmtree(left, ignore_errors=True)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _swaps(work: Path) -> list[Path]:
    """What killed saves of the same checkpoint have left."""
    return list(work.parent.glob(f"{glob.escape(work.name.rsplit('.', 2)[0])}.{'?' * 12}.swap"))


def _link_old(work: Path, names: list[str]) -> bool:
    """Make the folder of the old files. False if this file system has no links."""
    try:
        (work / "old").mkdir()
        for name in names:
            if (file := work.parent / name).exists():
                (os.symlink if file.is_symlink() else os.link)(os.path.realpath(file), work / "old" / name)
            os.symlink(Path(work.with_suffix(".swap").name, "current", name), work / f"link.{name}")
        os.symlink("old", work / "current", target_is_directory=True)
        os.symlink("new", work / "next", target_is_directory=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    _sync(work / "old", work)
    return True


def _swap(work: Path, names: list[str]) -> None:
    folder = work.parent
    try:
        for name in names:
            os.replace(work / f"link.{name}", folder / name)
        _sync(folder)
        os.replace(work / "next", work / "current")
        _sync(work)
    finally:  # after an error this puts the old files back. If it fails itself, the links serve as well
        with contextlib.suppress(OSError):
            for name in names:
                if os.path.lexists(work / "current" / name):
                    os.replace(work / "current" / name, folder / name)
                else:
                    (folder / name).unlink(missing_ok=True)
            _sync(folder)
            shutil.rmtree(work)


def _rename(work: Path, names: list[str]) -> None:
    """The old files go before the new ones come, so that no reader gets a mixture."""
    for name in reversed(names):
        (work.parent / name).unlink(missing_ok=True)
    for name in names:
        if (work / "new" / name).exists():
            os.replace(work / "new" / name, work.parent / name)
    _sync(work.parent)


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")


def _write(path: Path, write: Write, target: Path) -> None:
    if target.exists() and not target.is_file():
        raise ValueError(f"{str(target)!r} exists and is not a regular file. Pass the name of a file.")
    with open(path, "xb") as file:
        if target.exists():
            shutil.copymode(target, path)
        write(file)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _saving(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror}, so nothing was saved", os.fspath(path)) from error


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The processes of one job may all save to a shared folder. They take turns, where the system has such locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _sync(*folders: Path) -> None:
    """This makes new names survive a power cut. Windows and some network file systems cannot do it."""
    for folder in folders:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
