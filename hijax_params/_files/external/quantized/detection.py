"""Finding the quantized weights among a source's tensors, and refusing those of a format that we do not read."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ... import jsonio
from ...tensors import Tensor
from . import bitsandbytes, compressed_tensors, float8
from .tensor import Group, Settings

Layer = dict[str, Tensor]  # by their own names, such as `weight.absmax`, which follow the layer's prefix

_FORMATS = (bitsandbytes.read, float8.read, compressed_tensors.read)
_METHODS = (None, "bitsandbytes", "fp8", "fbgemm_fp8", "compressed-tensors")  # the `quant_method` of those formats

# What stands beside codes in any format. The first group is the name of their weight, where the format repeats it.
_BESIDE_CODES = re.compile(r"(.*?)(?:[._]*scale|[._]*zero|\.(?:nested_)?absmax|\.quant_|_packed$|SCB$)")
_OF_ACTIVATIONS = re.compile(r"(input|output|activation)_(scale|scale_ub|zero_point)")

# Formats that we do not read, by the name and dtype of their codes.
_OTHERS = {
    ("qweight", "int32"): "GPTQ or AWQ",
    ("weight", "uint32"): "MLX",
    ("blocks", "uint8"): "MXFP4",
    ("packed", "uint8"): "NVFP4 or MXFP4",
}


def dequantized(
    found: list[tuple[str, Tensor]],
    folder: Path | None,
    is_skipped: Callable[[str], bool],
    has_place: Callable[[str], bool],
) -> Iterator[tuple[str, Tensor]]:
    """The named tensors, with one tensor of real values in the place of each weight's codes and scales.

    Args:
        found: the tensors of the source, with their names.
        folder: where the model's config.json may be.
        is_skipped: whether `rename` leaves out the tensor of that name.
        has_place: whether the tree has a place for it. A tree with places for the scales gets the codes as they are.
    """
    if not any(_may_be_codes(name, tensor) or bitsandbytes.STATE in name for name, tensor in found):
        yield from found
        return
    settings = _settings(folder)
    for prefix, layer in _by_layer(found).items():
        beside = [prefix + own for own in layer if _BESIDE_CODES.match(own)]
        takes_codes = all(map(has_place, beside)) if beside else not settings
        if not takes_codes:
            layer = _joined(prefix, layer, settings, is_skipped)
        for own, tensor in layer.items():
            if not takes_codes and _may_be_codes(own, tensor) and not is_skipped(prefix + own):
                raise _refusal(prefix + own, tensor, settings)
            yield prefix + own, tensor


def _settings(folder: Path | None) -> Settings:
    """The `quantization_config` of the config.json in `folder`, or nothing."""
    if folder is None or not (file := folder / "config.json").is_file():
        return {}
    config = jsonio.read_json(file, "config.json")
    places = (x for x in (config, config.get("text_config")) if isinstance(x, dict))
    found = (place.get(key) for place in places for key in ("quantization_config", "compression_config"))
    return next((settings for settings in found if isinstance(settings, dict)), {})


def _by_layer(found: list[tuple[str, Tensor]]) -> dict[str, Layer]:
    """Group the tensors by the prefix of their module. bitsandbytes puts further dots after `weight`."""
    layers = collections.defaultdict[str, Layer](dict)
    for name, tensor in found:
        prefix = re.match(r".*[./](?=weight\.)|(?=weight\.)|.*[./]|", name, re.DOTALL)[0]  # type: ignore[index]
        if layers[prefix].setdefault(name.removeprefix(prefix), tensor) is not tensor:
            raise ValueError(f"the source has {name!r} twice. Rename a key.")
    return layers


def _joined(prefix: str, layer: Layer, settings: Settings, is_skipped: Callable[[str], bool]) -> Layer:
    """The layer, with each weight of a format that we read as one tensor."""
    result = dict(layer)
    weights = {match[1] or "weight" for own in layer if (match := _BESIDE_CODES.match(own))}
    for weight in sorted(name for name in weights if name in layer or f"{name}_packed" in layer):
        members = {own: tensor for own, tensor in layer.items() if _belongs(own, weight)}
        group = Group({own.removeprefix(weight): tensor for own, tensor in members.items()})
        if not any(_may_be_codes(own, tensor) or bitsandbytes.STATE in own for own, tensor in members.items()):
            continue
        tensor = None if is_skipped(prefix + weight) else _read(prefix + weight, group, settings)
        if tensor or is_skipped(prefix + weight):
            result = {own: x for own, x in result.items() if own not in members and not _OF_ACTIVATIONS.fullmatch(own)}
            result |= {weight: tensor} if tensor else {}
    return result


def _belongs(own: str, weight: str) -> bool:
    """Whether the tensor named `own` is the weight's codes, or one of the tensors that give them their meaning."""
    is_longer = own.startswith((f"{weight}_", f"{weight}.")) and not own.endswith("_bias")
    return own == weight or is_longer or (own, weight) == ("SCB", "weight")


def _read(name: str, group: Group, settings: Settings) -> Tensor | None:
    """The weight as the first format that knows it reads it, or None if no format does."""
    if settings.get("quant_method") not in _METHODS:
        return None
    try:
        found = next(filter(None, (read(group, settings) for read in _FORMATS)), None)
        if found and (unread := sorted(group.members.keys() - group.taken)):
            raise ValueError(f"we do not read its {unread[0].lstrip('._')!r}. Dequantize it with its own tool")
        if found and settings.get("transform_config"):
            raise ValueError("it was rotated as its transform_config says, which we do not undo")
    except ValueError as error:
        raise ValueError(f"{name!r} is quantized, but {error}.") from error
    return found


def _may_be_codes(name: str, tensor: Tensor) -> bool:
    """Whether a tensor looks like codes. Beside scales, or in a quantized model, it is then read or refused."""
    is_wide = tensor.dtype in ("int16", "uint16", "int32", "uint32")
    is_narrow = bool(re.match(r"u?int[248]$|float[468]_|['\"]", tensor.dtype))  # an unknown dtype is in quotes
    is_weight = bool(re.search(r"(weight|kernel|packed|codes|qvalue|W_q)$", name))
    is_buffer = bool(re.search(r"(\bbias|mask)$", name))
    return len(tensor.shape) > 1 and ((is_narrow and not is_buffer) or (is_wide and is_weight))


def _refusal(name: str, tensor: Tensor, settings: Settings) -> ValueError:
    method = settings.get("quant_method")
    known = (kind for (end, dtype), kind in _OTHERS.items() if name.endswith(end) and tensor.dtype == dtype)
    kind = str(method).upper() if method not in _METHODS else next(known, None)
    what = f"by {kind}" if kind else "in a way that is unknown, or its scales are missing"
    return ValueError(
        f"{name!r} holds {tensor.dtype} codes and no weights: it is quantized {what}. The formats that load are "
        "bitsandbytes, float8 with weight_scale or weight_scale_inv, and compressed-tensors' int8 and int4. "
        "Pass a whole checkpoint in one of those, or load the unquantized model and call hp.quantize."
    )
