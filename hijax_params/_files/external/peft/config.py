"""The entries of `adapter_config.json`.

PEFT gains options with each release. So the ones that are safe are listed, and any other is refused once it is set.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

PREFIX = "base_model.model."  # before the name of each tensor
ROWS = ".token_adapter.trainable_tokens_delta"  # after the name of a table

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
MLX = "an adapter of mlx-lm, which is not read. Fuse it with mlx_lm.fuse, and read the result with hp.load_weights"
MAX_PATTERN_STEPS = 2**23


class Config:
    """The checked entries of a config."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        _check_options(entries)
        self.entries = entries
        self.use_dora, self.fan_in_fan_out = bool(entries.get("use_dora")), bool(entries.get("fan_in_fan_out"))
        self.modules_to_save, self.target_parameters = (
            _names(entries, name) for name in ("modules_to_save", "target_parameters")
        )
        self._ranks = _patterns(entries, "r", "rank_pattern")
        self._alphas = _patterns(entries, "lora_alpha", "alpha_pattern")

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
        raise ValueError(f"it is {MLX}.")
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


def _patterns(entries: Mapping[str, Any], name: str, key: str) -> list[tuple[re.Pattern[str], float]]:
    """The pattern and the number of each entry under `key`, and last the number under `name`, for all other modules."""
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
            found.append((re.compile(rf"(.*\.)?({text})"), number))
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
