"""An adapter's folder, which has a safetensors file and a JSON config.

Both names are fixed, and no system call renames two files. So the weights carry a copy of their config, and renaming
them is the step that counts. A config that differs is moved aside before that step and written after it. Other tools
then find a matching pair or a missing config, and our reader takes the copy in the place of a missing one.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ... import atomic, errors, reader, safetensors
from ...jsonio import Json, json_bytes, parse_json, read_json
from ...tensors import Tensor
from .config import MLX

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_COPY = "hijax_params.config"  # in the metadata of the weights
_FUSE = "which is not read. Fuse it into its model with diffusers, and read the result with hp.load_weights"
_OTHER_FILES = {  # by the name of a tensor
    r"\.lora_[ab]$": MLX,
    r"\.lora_down\.weight$": f"a LoRA in the format of Kohya's scripts, {_FUSE}",
    r"^(unet|transformer|text_encoder(_\d)?)\..*lora": f"a LoRA of diffusers, {_FUSE}",
}


def write(folder: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], config: object) -> None:
    """Replace the two files. The folder is made if need be."""
    file, config_file = folder / WEIGHTS, folder / CONFIG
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
    """Two writers may leave the weights of one with the config of the other. So each ends by comparing the two."""
    while True:
        with reader.opened(os.fspath(file)) as source:
            text = source.metadata.get(_COPY, "").encode()
            if text and _bytes_of(config_file) != text:
                atomic.replace(config_file, operator.methodcaller("write", text))
            elif source.is_current:
                return


def located(path: Path) -> tuple[Path, Path]:
    """The config and the weights, from their folder or from either of them."""
    folder = path.parent if path.is_file() else path
    config = path if path.suffix.lower() == ".json" and path.is_file() else folder / CONFIG
    weights = path if path.is_file() and path != config else folder / WEIGHTS
    if not (config.exists() and weights.exists()):
        for file in [weights] if weights.exists() else sorted(folder.glob("*.safetensors"))[:1]:
            _refuse_other_files(file)
    if not weights.exists():
        if (folder / "adapter_model.bin").exists():
            raise ValueError(f"the folder has no {WEIGHTS}, and 'adapter_model.bin' is {errors.PICKLE}")
        raise errors.missing(weights, f"an adapter is a folder with {CONFIG} and {WEIGHTS}")
    return config, weights


def _refuse_other_files(file: Path) -> None:
    with reader.opened(str(file)) as source:
        names = list(source.tensors)
    for pattern, kind in _OTHER_FILES.items():
        if any(re.search(pattern, name) for name in names):
            raise ValueError(f"{file.name!r} is {kind}.")
    if not any("lora" in name for name in names):
        raise ValueError(f"{file.name!r} holds weights, and no adapter. Use hp.load_weights.")


@contextlib.contextmanager
def opened(file: Path, config_file: Path, given: str) -> Iterator[tuple[reader.OpenFiles, Json, Json | None]]:
    """The weights, their config, and the config that they were saved with, or None if another tool saved them.

    The two configs differ if the file was edited, or comes from another save. `given` is the path that the user named.
    """
    for _ in range(reader.ATTEMPTS):
        with reader.opened(os.fspath(file), given) as source:
            with errors.within(file, given):
                saved = parse_json(source.metadata[_COPY], "config") if _COPY in source.metadata else None
            with errors.within(config_file, given):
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
