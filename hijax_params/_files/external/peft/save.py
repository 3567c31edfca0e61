"""`save_adapter`: what a tree has learnt, in a file that PEFT, vLLM and llama.cpp all read in the same way."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...._param import Param
from ...._trees import paths as _paths
from ...._trees.sites import Site, Where
from ....derived import Lora
from ... import reader
from ...errors import some
from ...tensors import Tensor
from ..layout import Rename, Stacked, Transpose
from ..model import Weight, has_formula
from ..names import last_key, module_of, parent
from ..save import to_tensors
from ..values import Values
from . import folder as folders
from .config import PREFIX, READ, ROWS, Config, ends_with
from .modules import InAxes, Modules, is_statistic, trains
from .record import Record
from .save_factors import adapted_modules, inexpressible, settings


def save_adapter(
    folder: reader.PathLike,
    tree: object,
    *,
    rename: Rename = None,
    stacked: Stacked = None,
    transpose: Transpose = None,
    in_axes: InAxes = None,
    embeddings: Where = None,
    modules_to_save: Where = None,
    config: Mapping[str, object] | None = None,
) -> None:
    """Write the adapters of `tree`, and the trainable rows of its tables, as a PEFT adapter.

    It warns of other parameters that are trainable and of running statistics, as the file does not hold them.

    Args:
        folder: it gets `adapter_config.json` and `adapter_model.safetensors`.
        tree: one that `hp.lora` has adapted.
        rename: as for `save_weights`. It gives the name of each adapted weight, such as
            `model.layers.0.self_attn.q_proj.weight`.
        stacked: as for `save_weights`.
        transpose: as for `save_weights`.
        in_axes: the axes that the model takes the inputs of its weights along, or `{where: axes}`. It is needed where
            `hp.lora` used its default axes and the weight's name does not confirm them.
        embeddings: all the weights that are lookup tables, or `[]` for none. It is needed where neither `used_by=`
            nor a name such as `embed_tokens` tells.
        modules_to_save: other weights to write whole, such as a trained head, biases or running statistics.
        config: further entries of `adapter_config.json`, such as `task_type` and `base_model_name_or_path`.

    >>> base = {"q": {"weight": jnp.ones((3, 4))}}
    >>> hp.save_adapter("adapter", hp.lora(base, "q/weight", rank=2, key=jax.random.key(0), in_axes=-1))
    >>> {name: x.shape for name, x in hp.load("adapter/adapter_model.safetensors").items()}
    {'base_model.model.q.lora_A.weight': (2, 4), 'base_model.model.q.lora_B.weight': (3, 2)}
    """
    folder = Path(reader.checked_path(folder, "save_adapter(folder, tree)"))
    more = dict(config or {})
    order = more.pop("target_parameters", None)
    if fixed := sorted(more.keys() & {*READ, "target_modules"}):
        raise ValueError(f"config has {some(fixed)}, which follow from the tree. Leave them out.")
    model = Modules(tree, rename, stacked, transpose, in_axes, embeddings)
    whole = model.selected(modules_to_save)
    whole |= {x for weight in whole for x in model.others(weight) if not has_formula(x.leaf, Lora)}
    whole |= {bias for weight in whole if (bias := model.bias(weight))}

    adapted = adapted_modules(model, whole, order)
    entries: dict[str, Any] = {"peft_type": "LORA", "lora_dropout": 0.0, "inference_mode": True, "task_type": None}
    entries |= settings(list(adapted.values()), model.tensor_names)
    tensors = {
        f"{wrapper}.{key}": _tensor(x)
        for wrapper, module in adapted.items()
        for key, x in module.tensors(entries["r"], entries["lora_alpha"]).items()
    }
    # The keys that PEFT's wrappers put between a module and its tensors.
    inside: dict[str, str] = collections.defaultdict(str)
    for module in adapted.values():
        inside[module.name] += "base_layer."

    tables = {x: rows for x in model.exported.values() if x not in whole and (rows := _trainable_rows(model, x))}
    for weight, rows in tables.items():
        with _paths.at(weight.site.path):
            for table, values in _rows_by_module(model, weight, rows).items():
                tensors[table + ROWS], inside[table] = values, "token_adapter.base_layer."
                entries.setdefault("trainable_token_indices", {})[table] = rows

    named = to_tensors(model, [weight for weight in model.exported.values() if weight in whole], Values(model.sites))
    listed = _modules_to_copy(model, named, set(inside))
    with_bias = {parent(name) for own in named.values() for name in own if last_key(name) == "bias"} - listed
    entries["modules_to_save"] = sorted(listed) or None
    entries["bias"] = "all" if with_bias - inside.keys() else "lora_only" if with_bias else "none"
    frozen = []
    for weight, own in named.items():
        tensors |= {x.removesuffix(last_key(x)) + inside[parent(x)] + last_key(x): tensor for x, tensor in own.items()}
        frozen += [] if model.has_factors(weight.site) or trains(model.source(weight.site)) else list(own)

    Config(entries := entries | more)
    if "target_parameters" in entries and entries["lora_dropout"]:
        raise ValueError("PEFT has no lora_dropout for an adapter of experts or bare parameters. Leave it out.")
    _warn_of_the_rest(model, {weight.site for weight in (*whole, *tables)})
    record = Record({name: module.original for name, module in adapted.items()}, frozen)
    folders.write(folder, {PREFIX + name: tensor for name, tensor in tensors.items()}, record.as_metadata(), entries)


def _tensor(array: np.ndarray) -> Tensor:
    return Tensor(array.dtype.name, array.shape, functools.partial(np.ascontiguousarray, array))


def _trainable_rows(model: Modules[Any], weight: Weight) -> list[int]:
    """The trainable rows of a table or a head, if it trains in some whole rows and nowhere else."""
    param = weight.leaf
    if not isinstance(param, Param) or param.mask is None or param.frozen or weight.depth or param.ndim != 2:
        return []
    if not (model.is_table(weight) or last_key(module_of(model.name(weight.site.path))) == "lm_head"):
        return []
    mask = np.asarray(weight.axes.to_tensor(np.broadcast_to(param.mask, param.shape)))
    rows = mask.any(-1)
    return np.flatnonzero(rows).tolist() if (mask.all(-1) == rows).all() and not rows.all() else []


def _rows_by_module(model: Modules[Any], weight: Weight, rows: list[int]) -> dict[str, Tensor]:
    """Each module that is tied to the table gets the rows too, which is right whether or not PEFT ties them."""
    sharing = [weight, *model.others(weight)]
    named = to_tensors(model, sharing, Values(model.sites)).values()
    tables = {module_of(name): tensor.fetch() for own in named for name, tensor in own.items()}
    are_equal = all(np.array_equal(x, next(iter(tables.values())), equal_nan=True) for x in tables.values())
    if not are_equal or any(model.has_factors(x.site) for x in sharing):
        raise inexpressible("some of its rows train, and another weight is computed from it")
    if any(ends_with(parent(name), x) and parent(name) not in tables for name in model.tensor_names for x in tables):
        raise inexpressible("some of its rows train, and another module's name ends in its name")
    return {module: _tensor(np.asarray(table)[rows]) for module, table in tables.items()}


def _modules_to_copy(model: Modules[Any], named: Mapping[Weight, Mapping[str, Tensor]], wrapped: set[str]) -> set[str]:
    """The config's `modules_to_save`.

    PEFT loads any tensor into the model's weight of that name. A module that is listed gets a copy to train instead, so
    the file must have all its tensors, and it is no longer tied to another. It is listed where that changes no value.
    """
    saved, listed = {name for own in named.values() for name in own}, set()
    for weight, name in ((weight, name) for weight, own in named.items() for name in own):
        module, others = parent(name) or name, model.others(weight)
        needed = {x for x in model.tensor_names if f".{module}." in f".{x}."}
        if f"{module}.running_mean" in needed:  # PyTorch's BatchNorm has a counter that others lack
            needed.add(f"{module}.num_batches_tracked")
        is_whole = module not in wrapped and needed <= saved and all(module in (x, parent(x)) for x in needed)
        if model.has_factors(weight.site) and any(model.name(x.site.path) for x in others):
            if not is_whole:  # loaded in place, its adapter's change would reach the others
                raise ValueError(f"PEFT unties {name!r} only with all of {module!r}. Name that in modules_to_save=.")
        elif others:
            is_whole = is_whole and all(named.get(x) for x in others)
        elif model.is_table(weight) is not False:  # the model's code may read it again as the head, unseen by us
            is_whole = is_whole and any("lm_head" in x for x in model.tensor_names)
        listed |= {module} if is_whole else set()
    return listed


def _warn_of_the_rest(model: Modules[Any], saved: set[Site]) -> None:
    def is_saved(site: Site) -> bool:
        is_factor = site.owner and has_formula(site.owner.leaf, Lora) and last_key(site.path) != "base"
        return bool(is_factor) or not saved.isdisjoint([site, *site.owners])

    statistics = [x for site, x in model.exported.items() if is_statistic(site) and site not in saved]
    if paths := [x.site.path for x in statistics if any(map(model.name, x.pieces.values()))]:
        warnings.warn(
            f"the adapter does not hold the running statistics {some(paths)}. If they have moved, name them in "
            "modules_to_save=. If not, skip them with rename=.",
            stacklevel=3,
        )
    if paths := [x.path for x in model.sites.parameters if trains(x) and not is_saved(x)]:
        warnings.warn(
            f"the adapter does not hold {some(paths)}, which are trainable. If they have trained, name them in "
            "modules_to_save=. If not, freeze them.",
            stacklevel=3,
        )
