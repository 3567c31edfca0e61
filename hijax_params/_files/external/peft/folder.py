"""A safetensors file with a JSON config beside it, as PEFT's adapters are.

Both names are fixed, and no system call renames two files. So the weights carry a copy of their config, and renaming
them is the step that counts. A config that differs is moved aside before that step and written after it. Other tools
then find a matching pair or a missing config, and our reader takes the copy in the place of a missing one.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ... import atomic, reader, safetensors
from ...errors import within
from ...jsonio import Json, json_bytes, parse_json, read_json
from ...reader import Source
from ...tensors import Tensor

_COPY = "hijax_params.config"  # in the metadata of the weights


def write(
    file: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], config_file: Path, config: object
) -> None:
    """Replace the pair, in a folder that is made if need be."""
    text = json_bytes(config)
    content = functools.partial(safetensors.write, tensors=tensors, metadata={**metadata, _COPY: text.decode()})

    def save() -> None:
        os.makedirs(file.parent, exist_ok=True)
        with atomic.staged({file: content, config_file: lambda stream: stream.write(text)}) as (weights, settings):
            if (earlier := _bytes_of(config_file)) not in (text, None):
                # Weights that another tool wrote have no copy, so their config is kept where a reader looks for it.
                with contextlib.suppress(FileNotFoundError):
                    atomic.rename(config_file, _set_aside(config_file))
            try:
                atomic.rename(weights, file)
            except OSError:
                if earlier is not None and not config_file.exists():
                    atomic.rename(_set_aside(config_file), config_file)
                raise
            if earlier != text:
                with contextlib.suppress(OSError):  # `_match_config` tries again
                    atomic.rename(settings, config_file)
        atomic.remove(_set_aside(config_file))
        try:
            _match_config(file, config_file)
        except OSError as error:
            raise OSError(f"{str(file)!r} was saved, but not its config, which other tools need: {error}") from error

    atomic.run_once(save, [file, config_file], [content])


def _match_config(file: Path, config_file: Path) -> None:
    """Two writers may leave the weights of one with the config of the other. So each ends by mending that."""
    while True:
        with reader.opened(os.fspath(file)) as source:
            text = source.metadata.get(_COPY, "").encode()
            if text and _bytes_of(config_file) != text:
                with atomic.staged({config_file: lambda stream, text=text: stream.write(text)}) as (temporary,):  # type: ignore[misc]
                    atomic.rename(temporary, config_file)
            elif source.is_current:
                return


@contextlib.contextmanager
def opened(file: Path, config_file: Path, given: str) -> Iterator[tuple[Source, Json, Json | None]]:
    """The weights, their config, and the config that they were saved with, or None if another tool saved them.

    The two configs differ if the file was edited, or comes from another save. `given` is the path that the user named.
    """
    for _ in range(reader.ATTEMPTS):
        with reader.opened(os.fspath(file), given) as source:
            with within(file, given):
                saved = parse_json(source.metadata[_COPY], "config") if _COPY in source.metadata else None
            with within(config_file, given):
                config = _read_config(config_file, saved)
            if source.is_current:
                yield source, config, saved
                return
    raise reader.keeps_changing()


def _read_config(config_file: Path, saved: Json | None) -> Json:
    try:
        return read_json(config_file, "config")
    except FileNotFoundError:
        if saved is None and not _set_aside(config_file).exists():
            raise
        return read_json(_set_aside(config_file), "config") if saved is None else saved


def _set_aside(config_file: Path) -> Path:
    return config_file.with_name(f".{config_file.name}.earlier")


def _bytes_of(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None
