"""What PEFT's files say: the names of the tensors, and `adapter_config.json`.

PEFT gains options with each release. So the ones that are safe are listed, and any other is refused once it is set.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import errors, jsonio
from ...errors import some
from ...layout import dotted

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")
INPUTS_FIRST = ("kernel", "w", "embedding", "embeddings")  # Flax's and Haiku's names for a layer's weight
# Our own entry in the header. By path, which axes of a weight's tensor are inputs: its shape may not tell.
INPUTS = "hijax_params.inputs"

_EMBEDDING = re.compile(r"(^|\.)(embed(_tokens|_in|_positions)?|(\w+_)?embeddings?|\w+_embed|w[tp]e|shared)(\.\w+)?$")
_READ = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"}
# fmt: off
_SAFE = {
    # The tensors say the same.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    # These bear on training, or on an option that is refused.
    "lora_dropout", "inference_mode", "eva_config", "megatron_core", "qalora_group_size", "runtime_config",
    # These describe the adapter.
    "task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version",
}
# fmt: on
_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights too


def module_name(name: str) -> str:
    module, _, last = name.rpartition(".")
    return module if module and last in ("weight", *INPUTS_FIRST) else name


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(module_name(name).rpartition(".")[2])) or name.endswith((".embedding", ".embeddings"))


def has_inputs_first(path: str) -> bool:
    return dotted(path).rpartition(".")[2] in INPUTS_FIRST


@dataclasses.dataclass(frozen=True)
class Module:
    name: str
    rank: int
    alpha: float
    is_embedding: bool
    fan_in_fan_out: bool | None  # None if its name tells a reader
    is_square: bool
    is_input: list[bool]  # for each axis of its weight's tensor

    @property
    def tensor_names(self) -> list[str]:
        form = "lora_embedding_{}" if self.is_embedding else "lora_{}.weight"
        return [f"{PREFIX}{self.name}.{form.format(side)}" for side in "AB"]


def settings(modules: list[Module], plain: list[str], whole: list[str], more: Mapping[str, object]) -> dict[str, Any]:
    """The config of these modules. `plain` are the paths of the other weights, and `whole` the names of saved ones."""
    (rank, alpha), _ = collections.Counter((module.rank, module.alpha) for module in modules).most_common(1)[0]
    told = [module for module in modules if module.fan_in_fan_out is not None]
    # For any other weight the shapes tell a reader which side has the inputs.
    flags = {module.fan_in_fan_out: module.name for module in told if module.is_square}
    if len(flags) > 1:
        raise ValueError(
            f"the square weight of {flags[True]!r} has its inputs first and that of {flags[False]!r} last, but an "
            "adapter has one fan_in_fan_out. Check the in_axes of hp.lora, and transpose=."
        )
    short = {module.name.rpartition(".")[2] for module in modules}
    is_clear = short.isdisjoint(module_name(dotted(path)).rpartition(".")[2] for path in plain)
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": _plain(alpha),
        "rank_pattern": {re.escape(module.name): module.rank for module in modules if module.rank != rank},
        "alpha_pattern": {re.escape(module.name): _plain(module.alpha) for module in modules if module.alpha != alpha},
        "target_modules": sorted(short if is_clear and not any(map(str.isdigit, short)) else (x.name for x in modules)),
        "fan_in_fan_out": next(iter(flags), any(module.fan_in_fan_out for module in told)),
        "modules_to_save": sorted({name.rpartition(".")[0] or name for name in whole}) or None,
    }
    if fixed := sorted(more.keys() & (config.keys() | _READ)):
        raise ValueError(f"config has {some(fixed)}, which follow from the tree. Leave them out.")
    config = {"bias": "none", "lora_dropout": 0.0, "inference_mode": True, "task_type": None, **more, **config}
    Config.checked(config)
    return config


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def inputs(metadata: Mapping[str, str]) -> dict[str, list[bool]]:
    found = jsonio.parse_json(metadata.get(INPUTS, "{}"), f"entry {INPUTS!r}")
    if not all(isinstance(flags, list) and {*map(repr, flags)} == {"True", "False"} for flags in found.values()):
        raise errors.damaged(f"its entry {INPUTS!r} does not divide each weight's axes into inputs and outputs")
    return found


def files(path: Path) -> tuple[Path, Path]:
    """The config and the weights, from their folder or from either of them."""
    folder = path.parent if path.is_file() else path
    config = path if path.suffix.lower() == ".json" and path.is_file() else folder / CONFIG
    weights = path if path.is_file() and path != config else folder / WEIGHTS
    if not weights.exists() and (folder / "adapter_model.bin").exists():
        raise ValueError(f"the folder has no {WEIGHTS}, and 'adapter_model.bin' is {errors.PICKLE}")
    for file in (config, weights):
        if not file.exists():
            raise errors.missing(file, f"an adapter is a folder with {CONFIG} and {WEIGHTS}")
    return config, weights


@dataclasses.dataclass(frozen=True)
class Config:
    entries: Mapping[str, Any]

    @classmethod
    def checked(cls, entries: Mapping[str, Any]) -> Config:
        if entries.get("peft_type") != "LORA":
            raise ValueError(f"peft_type is {entries.get('peft_type')!r}, and only 'LORA' adapters can be read.")
        refused = [
            f"{name}={value!r:.60}"
            for name, value in entries.items()
            if (value not in _STARTS if name == "init_lora_weights" else value and name not in _READ | _SAFE)
        ]
        if refused:
            raise ValueError(
                f"{', '.join(refused)} cannot be honoured: hp.lora computes base + alpha / rank * a @ b over the "
                "unchanged base. Merge this adapter with PEFT's merge_and_unload(), and read that with "
                "hp.load_weights. An entry that is only a note can be removed from the file."
            )
        for name in ("use_rslora", "fan_in_fan_out"):
            if not isinstance(entries.get(name), bool | None):
                raise ValueError(f"{name} is {entries[name]!r}, but it must be true or false.")
        for name, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
            _check_numbers(name, entries.get(name), patterns, entries.get(patterns) or {})
        return cls(entries)

    def _for(self, module: str, name: str, patterns: str) -> float:
        found = (x for key, x in (self.entries.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(found, self.entries[name])

    def rank(self, module: str) -> int:
        return int(self._for(module, "r", "rank_pattern"))

    def alpha(self, module: str) -> float:
        """As `hp.lora` means it: the change is scaled by `alpha / rank`."""
        alpha = self._for(module, "lora_alpha", "alpha_pattern")
        return alpha * math.sqrt(self.rank(module)) if self.entries.get("use_rslora") else alpha


def _check_numbers(name: str, number: float | None, patterns_name: str, patterns: object) -> None:
    if not isinstance(patterns, dict):
        raise ValueError(f"{patterns_name} is {patterns!r:.60}, but it must map names of modules to numbers.")
    for where, x in [(name, number), *((f"{patterns_name}[{key!r}]", x) for key, x in patterns.items())]:
        if not (x and type(x) in (int, float) and math.isfinite(x) and (name != "r" or (x > 0 and x == int(x)))):
            raise ValueError(
                f"{where} is {x!r:.60}, but it must be a {'whole' if name == 'r' else 'finite'} number other than zero."
            )
    for key in patterns:
        try:
            re.compile(key)
        except re.error as error:
            raise ValueError(f"{patterns_name} has the key {key!r}, which is no regular expression: {error}.") from None
