"""The errors of reading a file. Each names the file, and one error lists all that does not fit the tree."""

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
    """The file and the tree disagree at one path. A planner catches this, and goes on to find the other problems."""


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn each error of the block into a ValueError that says what was being loaded."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error
    except MemoryError as error:
        raise ValueError(f"cannot load {what}: it does not fit in this machine's memory. {error}") from error


@contextlib.contextmanager
def within(file: Path, given: str) -> Iterator[None]:
    """Name `file` in the errors of the block, unless it is the path that the user has `given`."""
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
    """Raise if these first bytes of a file show a format that is often mistaken for safetensors."""
    if start.startswith(b"version https://"):
        raise ValueError("it is a Git LFS pointer, and not the file that it points to. Run `git lfs pull`.")
    if start.startswith(b"GGUF"):
        raise ValueError("it is a GGUF file, llama.cpp's format for quantized models. Use the safetensors files.")
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")) or b"/data.pkl" in start[:200]:
        raise ValueError(f"it is not a safetensors file but {PICKLE}")


def listing(heading: str, problems: Sequence[str]) -> str:
    """The heading, and a line for each of the first problems."""
    return "\n  ".join([f"{heading}:", *_cut(problems)])


def some(names: Sequence[str]) -> str:
    """The first names, quoted, for the middle of a sentence."""
    return ", ".join(_cut([repr(name) for name in names])) or "nothing"


def _cut(lines: Sequence[str]) -> list[str]:
    return [*lines[:_SHOWN], *([f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else [])]
