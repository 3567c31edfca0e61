"""The errors of reading a file: each names the file, and all that is wrong comes in one list of a readable length."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator, Sequence
from pathlib import Path

PICKLE = (
    "a pickle, as torch.save writes them, and reading one can run any code. Use the model's safetensors files, or "
    "convert it with safetensors.torch.save_file(torch.load(file, weights_only=True), 'model.safetensors')."
)
_SHOWN = 20


class Mismatch(Exception):
    """What is wrong at one path."""


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Make each fault of a checkpoint a ValueError that says which checkpoint it is."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error
    except MemoryError as error:
        raise ValueError(f"cannot load {what}: it does not fit in this machine's memory. {error}") from error


@contextlib.contextmanager
def within(file: Path, given: str) -> Iterator[None]:
    """Name `file` in an error, unless it is the one that the user named."""
    try:
        yield
    except ValueError as error:
        if file == Path(given):
            raise
        raise ValueError(f"in {file.name!r}: {error}") from error


def damaged(what: str) -> ValueError:
    return ValueError(f"it is damaged: {what}. Use another copy, or an earlier checkpoint.")


def missing(file: Path, what: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{what}. Download or copy what is missing", str(file))


def refuse_other_formats(start: bytes) -> None:
    """Name what is often found in the place of a checkpoint, from its first bytes."""
    if start.startswith(b"version https://"):
        raise ValueError("it is a Git LFS pointer, and not the file that it points to. Run `git lfs pull`.")
    if start.startswith(b"GGUF"):
        raise ValueError("it is a GGUF file, llama.cpp's format for quantized models. Use the safetensors files.")
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")) or b"/data.pkl" in start[:200]:
        raise ValueError(f"it is not a safetensors file but {PICKLE}")


def listing(heading: str, problems: Sequence[str]) -> str:
    return "\n  ".join([f"{heading}:", *_cut(problems)])


def some(names: Sequence[str]) -> str:
    return ", ".join(_cut([repr(name) for name in names])) or "nothing"


def _cut(lines: Sequence[str]) -> list[str]:
    return [*lines[:_SHOWN], *([f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else [])]
