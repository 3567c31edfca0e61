"""Paths: how a place in a tree is named, selected, and put into an error.

A path is the keys joined by `/`, as in `params/encoder/kernel`.
"""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence

import jax


def path_of(keys: Iterable[object]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def join(keys: Iterable[object]) -> str:
    """The path of plain keys. `path_of` takes JAX's."""
    return "/".join(map(str, keys))


def matches(path: str, glob: str) -> bool:
    """Match a glob in which `*` crosses `/`. A path always matches itself, whatever characters it has."""
    return path == glob or fnmatch.fnmatchcase(path, glob)


def is_below(path: str, glob: str) -> bool:
    """Whether `glob` matches `path` or a place above it, with `.` and `/` both taken for separators."""
    path, glob = path.replace(".", "/"), glob.replace(".", "/").removesuffix("/")
    return matches(path, glob) or path.startswith(f"{glob}/") or matches(path, f"{glob}/*")


def nearest(wanted: str, paths: Sequence[str]) -> str:
    """A sentence for an error: the paths that the user most likely meant."""
    if not paths:
        return "The tree has no parameters (floating-point arrays or Params)."
    closest = difflib.get_close_matches(wanted, paths, n=5, cutoff=0)
    sentence = f"The nearest paths are {', '.join(map(repr, closest))}."
    if wanted and any(is_below(path, f"*/{wanted}") for path in paths):
        return f"{sentence} A glob must match from the start of a path: try {f'*/{wanted}'!r}."
    return sentence


@contextlib.contextmanager
def at(path: str) -> Iterator[None]:
    """Name `path` in a ValueError or TypeError raised inside."""
    try:
        yield
    except (ValueError, TypeError) as error:
        name_in(error, path)
        raise


def name_in(error: Exception, path: str) -> None:
    if path and error.args and isinstance(error.args[0], str) and not hasattr(error, "param_path"):
        error.args = (f"at {path!r}: {error.args[0]}", *error.args[1:])
        error.param_path = path  # type: ignore[attr-defined]
