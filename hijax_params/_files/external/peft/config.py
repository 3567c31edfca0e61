"""An adapter's folder: its two files, the entries of `adapter_config.json`, and our own record in the weights' header.

PEFT gains options with each release. So the ones that are safe are listed, and any other is refused once it is set.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import errors, jsonio, reader

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"  # after the name of a table
RECORD = "hijax_params.adapter"
_INPUTS_BY_PATH = "hijax_params.inputs"  # all that version 0.1 recorded

# fmt: off
READ = {
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out",
    "modules_to_save", "trainable_token_indices", "target_parameters",
}
_SAFE = {
    # The tensors say the same.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "ensure_weight_tying",
    # These bear on training, or on an option that is refused.
    "lora_dropout", "inference_mode", "eva_config", "megatron_core", "qalora_group_size", "runtime_config",
    # These describe the adapter.
    "task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version",
}
# fmt: on
_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights too
_MLX = "an adapter of mlx-lm, which is not read. Fuse it with mlx_lm.fuse, and read the result with hp.load_weights"
_FUSE = "which is not read. Fuse it into its model with diffusers, and read the result with hp.load_weights"
_OTHER_FILES = {  # by the name of a tensor
    r"\.lora_[ab]$": _MLX,
    r"\.lora_down\.weight$": f"a LoRA in the format of Kohya's scripts, {_FUSE}",
    r"^(unet|transformer|text_encoder(_\d)?)\..*lora": f"a LoRA of diffusers, {_FUSE}",
}
MAX_PATTERN_STEPS = 2**23


def files(path: Path) -> tuple[Path, Path]:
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


@dataclasses.dataclass(frozen=True)
class Original:
    """A module's adapter as the saved tree had it. The file itself has one rank and one alpha for all modules."""

    rank: int
    alpha: float
    is_input: list[bool] | None  # for each axis of the weight's tensor. None if the weight's name tells
    is_flipped: bool  # whether the tree's adapter had its inputs and outputs the other way round
    inputs_from: str
    frozen: list[str]  # which of its parts
    name: str  # of the weight's tensor


@dataclasses.dataclass(frozen=True)
class Record:
    """What PEFT's format cannot say of the tree that was saved. It is empty for the files of other tools."""

    modules: dict[str, Original]
    frozen: list[str] | None  # the tensors that were saved whole and did not train
    inputs_by_path: dict[str, list[bool]]

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Record:
        found, old = (jsonio.parse_json(metadata.get(key, "{}"), f"entry {key!r}") for key in (RECORD, _INPUTS_BY_PATH))
        try:
            modules = {name: Original(**fields) for name, fields in found.get("modules", {}).items()}
            for module in modules.values():
                _check_number("rank", module.rank, whole=True)
                _check_number("alpha", module.alpha, whole=False)
            for flags in (*old.values(), *(x.is_input for x in modules.values() if x.is_input is not None)):
                if {*map(repr, flags)} != {"True", "False"}:
                    raise ValueError(f"{flags!r:.60} does not divide a weight's axes into inputs and outputs")
        except (AttributeError, TypeError, ValueError) as error:
            raise errors.damaged(f"its record of the saved tree cannot be read ({error})") from None
        return cls(modules, found.get("frozen"), old)


class Config:
    """The checked entries of a config. With `exact`, the keys of its patterns match only whole names."""

    def __init__(self, entries: Mapping[str, Any], exact: bool = False) -> None:
        _check_options(entries)
        self.entries = entries
        self.use_dora, self.fan_in_fan_out = bool(entries.get("use_dora")), bool(entries.get("fan_in_fan_out"))
        self.modules_to_save, self.target_parameters = (
            _names(entries, name) for name in ("modules_to_save", "target_parameters")
        )
        self._ranks = _patterns(entries, "r", "rank_pattern", exact)
        self._alphas = _patterns(entries, "lora_alpha", "alpha_pattern", exact)

    def rank(self, name: str) -> int:
        return int(next(number for pattern, number in self._ranks if pattern.fullmatch(name)))

    def alpha(self, name: str) -> float:
        """As `hp.lora` means it: the change is scaled by `alpha / rank`."""
        alpha = next(number for pattern, number in self._alphas if pattern.fullmatch(name))
        return alpha * math.sqrt(self.rank(name)) if self.entries.get("use_rslora") else alpha

    def rows(self, module: str) -> list[int]:
        """The trainable rows of a table."""
        rows = self.entries.get("trainable_token_indices")
        if isinstance(rows, dict):
            rows = next((x for key, x in rows.items() if ends_with(module, key)), None)
        are_whole = isinstance(rows, list) and all(type(x) in (int, float) and x >= 0 and x % 1 == 0 for x in rows)
        if not (rows and are_whole and len(set(rows)) == len(rows)):
            raise ValueError(
                f"trainable_token_indices has {rows!r:.60} for {module!r}, but it must list the different whole "
                "numbers of the rows that the file holds."
            )
        return list(map(int, rows))

    def require_same(self, saved: Mapping[str, Any]) -> None:
        """`saved` is the config that was written together with the weights."""
        for name in sorted(READ - {"modules_to_save"}):
            if (now := self.entries.get(name) or None) != (then := saved.get(name) or None):
                raise ValueError(
                    f"{name} is {now!r:.60}, but the weights were saved with {then!r:.60}, so the config was edited or "
                    "is from another save. Delete it to load the weights as they were saved. To scale an adapter, "
                    "use hp.mix_adapters."
                )


def ends_with(name: str, keys: str) -> bool:
    """How PEFT matches an entry of its lists of names."""
    return f".{name}".endswith(f".{keys}")


def _check_options(entries: Mapping[str, Any]) -> None:
    if "lora_parameters" in entries:
        raise ValueError(f"it is {_MLX}.")
    if entries.get("peft_type") != "LORA":
        raise ValueError(f"peft_type is {entries.get('peft_type')!r:.60}, and only 'LORA' adapters can be read.")
    refused = [
        f"{name}={value!r:.60}"
        for name, value in entries.items()
        if (value not in _STARTS if name == "init_lora_weights" else value and name not in READ | _SAFE)
    ]
    if refused:
        raise ValueError(
            f"{', '.join(refused)} cannot be honoured: hp.lora computes base + alpha / rank * a @ b over the "
            "unchanged base. Merge this adapter with PEFT's merge_and_unload(), and read that with "
            "hp.load_weights. An entry that is only a note can be removed from the file."
        )
    for name in ("use_rslora", "use_dora", "fan_in_fan_out"):
        if not isinstance(entries.get(name), bool | None):
            raise ValueError(f"{name} is {entries[name]!r:.60}, but it must be true or false.")


def _names(entries: Mapping[str, Any], key: str) -> list[str]:
    names = entries.get(key) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{key} is {names!r:.60}, but it must be a list of names.")
    return names


def _check_number(where: str, x: Any, whole: bool) -> None:
    if not (x and type(x) in (int, float) and abs(x) < 2**63 and (not whole or (x > 0 and x == int(x)))):
        raise ValueError(
            f"{where} is {x!r:.60}, but it must be a {'whole' if whole else 'finite'} number other than 0."
        )


def _patterns(entries: Mapping[str, Any], name: str, key: str, exact: bool) -> list[tuple[re.Pattern[str], float]]:
    """The numbers for some modules, and last the one for all others."""
    patterns, found, steps = entries.get(key) or {}, [], 0
    _check_number(name, entries.get(name), whole=name == "r")
    if not isinstance(patterns, dict):
        raise ValueError(f"{key} is {patterns!r:.60}, but it must map names of modules to numbers.")
    for text, number in patterns.items():
        _check_number(f"{key}[{text!r:.60}]", number, whole=name == "r")
        if (steps := steps + _steps(text)) > MAX_PATTERN_STEPS:
            raise ValueError(
                f"{key} has the key {text!r:.60}, with which matching could take hours. Write it with no repeated "
                "group and at most three of * and +, or list the modules' names."
            )
        try:
            found.append((re.compile(text if exact else rf"(.*\.)?({text})"), number))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{key} has the key {text!r:.60}, which is no regular expression for the end of a name: {error}."
            ) from None
    return [*found, (re.compile("(?s).*"), entries[name])]


def _steps(pattern: str) -> int:
    """A bound on the backtracking of `re`, which has no time limit, in a name of 64 characters."""
    if len(pattern) > 1000:
        return MAX_PATTERN_STEPS + 1
    bare = re.sub(r"\\.|\[\^?\]?(\\.|[^\]\\])*\]|(?<=\()\?:", "x", pattern)
    if re.search(r"\)[*+{]|\(\?[a-z]*[x#]", bare):  # comments could stand between a group and its repeat
        return MAX_PATTERN_STEPS + 1
    branches = math.prod(part.count("|") + 1 for part in re.split(r"[()]", bare))
    return max(branches * 2 ** bare.count("?") * 64 ** len(re.findall(r"[*+{]", bare)), 2**9)
