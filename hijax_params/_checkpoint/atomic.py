"""Replacing a file so that a reader, or a crash, finds either all of the old one or all of the new one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the checkpoint
    if target.exists() and not target.is_file():
        raise ValueError(f"{path!r} exists and is not a regular file. A checkpoint is one file: pass a file's name.")
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror}, so nothing was saved", path) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    # This makes the new name survive a power cut. Windows and some network file systems cannot do it.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
