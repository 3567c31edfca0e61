"""`save_adapter` and `load_adapter`: the factors of `hp.lora` in the files of Hugging Face's PEFT."""

from __future__ import annotations

import functools
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import jax

from ...._jax.types import T
from ...._param import Derived, Tie
from ...._trees import paths as _paths
from ...._trees import selection
from ...._trees.sites import Site, Where
from ....derived import Lora
from ... import errors, jsonio, sources
from ...errors import some
from ...layout import Layout, Rename, Stacked, Transpose
from ...sources import PathLike
from ...tensors import Tensor, require_numbers, to_host
from ...weights import Links, Weight, has_formula, weights_of
from .. import sidecar
from ..export import exported
from . import peft
from .adapting import Adapting
from .factors import Factoring


def save_adapter(
    folder: PathLike,
    tree: object,
    *,
    rename: Rename = None,
    stacked: Stacked = None,
    transpose: Transpose = None,
    embeddings: Where = None,
    modules_to_save: Where = None,
    config: Mapping[str, object] | None = None,
) -> None:
    """Write the LoRA factors of `tree` as a PEFT adapter. The earlier one is replaced as a whole, or not at all.

    It warns if other parameters are trainable, as the adapter does not hold what they have learnt.

    Args:
        rename, stacked, transpose: as for `save_weights`. They give the name of each adapted weight, such as
            `model.layers.0.self_attn.q_proj.weight`.
        embeddings: the adapted weights that are lookup tables, whose factors PEFT names differently. By default
            those with a usual name: `embed_tokens`, `embedding`, `wte` and the like.
        modules_to_save: other weights to write whole, such as a trained head.
        config: further entries of `adapter_config.json`, such as `task_type` and `base_model_name_or_path`.

    >>> base = {"q": {"weight": jnp.ones((3, 4))}}
    >>> hp.save_adapter("adapter", hp.lora(base, "q/weight", rank=2, key=jax.random.key(0), in_axes=-1))
    >>> {name: x.shape for name, x in hp.load("adapter/adapter_model.safetensors").items()}
    {'base_model.model.q.lora_A.weight': (2, 4), 'base_model.model.q.lora_B.weight': (3, 2)}
    """
    folder = Path(sources.checked_path(folder, "save_adapter(folder, tree)"))
    layout = Layout(tree, rename, stacked, transpose)
    sites, links = layout.sites, Links(layout.sites)
    weights = [place for place in weights_of(layout) if place.is_exported]
    tables, whole = (set(selection.weights(sites, x)) if x is not None else None for x in (embeddings, modules_to_save))
    in_full = [place for place in weights if whole and place.site in whole]

    adapted: dict[Weight, Derived] = {}
    for place in (place for place in weights if place not in in_full):
        with _paths.at(place.site.path):
            adapted |= {} if (adapter := _adapter_of(place.site, links)) is None else {place: adapter}
    lookups = {place for place in adapted if _is_table(place, layout, tables)}
    of_lookups = {id(adapted[place]) for place in lookups}
    tensors: dict[str, Tensor] = {}
    modules: dict[str, peft.Module] = {}
    inputs: dict[str, list[bool]] = {}
    for place, adapter in adapted.items():
        with _paths.at(place.site.path):
            first = place in lookups if id(adapter) in of_lookups else None
            for module, factors in _modules(place, adapter, layout, first):
                if modules.setdefault(module.name, module) is not module:
                    raise ValueError(f"another weight has the module name {module.name!r} too. Use rename=.")
                tensors |= dict(zip(module.tensor_names, factors, strict=True))
                inputs[place.site.path] = module.is_input
    if not modules:
        raise ValueError("the tree has no adapters to save. Add them with hp.lora, and save before hp.merge.")
    plain = [path for place in weights if place not in adapted for path in place.pieces.values()]
    others = exported(in_full, layout)
    settings = peft.settings(list(modules.values()), plain, list(others), config or {})
    _warn_of_what_else_trains(layout, {place.site for place in in_full})

    tensors |= {peft.PREFIX + name: tensor for name, tensor in others.items()}
    sidecar.write(folder / peft.WEIGHTS, tensors, {peft.INPUTS: json.dumps(inputs)}, folder / peft.CONFIG, settings)


def _adapter_of(site: Site, links: Links) -> Derived | None:
    """PEFT adapts a module and not a weight, so a tie to an adapted weight needs the factors too."""

    def has_factors(site: Site) -> bool:
        inner = (each for each in (site, *links.below(site)) if isinstance(each.leaf, Derived))
        return any(
            has_formula(x.leaf, Lora) or (has_formula(x.leaf, Tie) and has_factors(links.target(x))) for x in inner
        )

    site = links.untied(site)
    is_adapted = has_formula(site.leaf, Lora)
    if has_factors(links.parts[site]["base"] if is_adapted else site):
        raise ValueError(
            "this weight is computed from an adapted one, which PEFT cannot express. Name it in modules_to_save=, "
            "or write merged weights with hp.save_weights."
        )
    return site.leaf if is_adapted else None


def _is_table(place: Weight, layout: Layout[T], tables: set[Site] | None) -> bool:
    if len(place.axes.groups) != 2 or tables is not None:
        return len(place.axes.groups) == 2 and place.site in (tables or ())
    return any(peft.is_embedding(layout.name(path) or "") for path in place.pieces.values())


def _modules(
    place: Weight, adapted: Derived, layout: Layout[T], first: bool | None
) -> list[tuple[peft.Module, list[Tensor]]]:
    """`first` is True for an embedding, False for a head that is tied to one, and otherwise None."""
    assert isinstance(adapted.fn, Lora)
    a, b = (to_host(jax.tree.map(require_numbers, adapted.parts[name]).value) for name in "ab")
    if a.ndim - 2 != place.depth:
        raise ValueError(
            f"its factors have {a.ndim - 2} axes of layers, and its name has {place.depth}. PEFT has factors for each "
            "layer: pass stacked=1 to hp.lora, and the path of the layers as stacked= here."
        )
    factoring, found = Factoring(place.axes, adapted.fn.in_axes), []
    for index, path in place.pieces.items():
        if (name := layout.name(path)) is None:
            continue
        is_flax = place.axes.is_identity and peft.has_inputs_first(path)
        module = peft.Module(
            name=peft.module_name(name),
            rank=a.shape[-1],
            alpha=adapted.fn.alpha,
            is_embedding=bool(first),
            fan_in_fan_out=None if first is not None or is_flax else factoring.inputs_first,
            is_square=a.shape[-2] == b.shape[-1],
            is_input=[False, True] if first is False else factoring.is_input,
        )
        arrays = factoring.to_peft(a[index], b[index], first)
        found.append((module, [Tensor(x.dtype.name, x.shape, x.view) for x in arrays]))
    return found


def _warn_of_what_else_trains(layout: Layout[T], in_full: set[Site]) -> None:
    def is_saved(site: Site) -> bool:
        is_factor = site.owner is not None and has_formula(site.owner.leaf, Lora) and re.search("(^|/)[ab]$", site.path)
        return bool(is_factor) or not in_full.isdisjoint([site, *site.owners])

    left = (site for site in layout.sites.parameters if not is_saved(site))
    if paths := [site.path for site in left if not getattr(site.leaf, "frozen", False)]:
        warnings.warn(
            f"the adapter does not hold {some(paths)}, which are trainable. If they have trained, name them in "
            "modules_to_save=. If not, freeze them.",
            stacklevel=3,
        )


def load_adapter(
    tree: T, folder: PathLike, *, rename: Rename = None, stacked: Stacked = None, transpose: Transpose = None
) -> T:
    """Return `tree` with the LoRA adapter that PEFT saved in `folder`, at its own rank and alpha.

    A weight that is not adapted yet becomes so, as by `hp.lora`. Weights that the adapter holds whole, such as a head
    or biases, are loaded too. A config that asks for more than LoRA, as DoRA's does, is refused.

    Args:
        rename, stacked, transpose: as for `load_weights`. `rename` gets the name of the adapted weight, such as
            `model.layers.0.self_attn.q_proj.weight`.

    >>> base = {"q": {"weight": jnp.ones((3, 4))}}
    >>> hp.save_adapter("adapter", hp.lora(base, "q/weight", rank=2, key=jax.random.key(0), in_axes=-1))
    >>> hp.load_adapter(base, "adapter")["q"]["weight"].parts["a"].shape
    (4, 2)
    """
    path = sources.checked_path(folder, "load_adapter(tree, folder)")
    with errors.loading(repr(path)):
        config_file, weights_file = peft.files(Path(path))
        with errors.within(config_file, path):
            config = peft.Config.checked(jsonio.read_json(config_file, "config"))
        with sources.opened(os.fspath(weights_file), path) as source:
            arrange = functools.partial(Layout, rename=rename, stacked=stacked, transpose=transpose)
            return Adapting(tree, arrange, config, peft.inputs(source.metadata)).load(source.tensors)
