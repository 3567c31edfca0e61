"""The adapters of a tree as PEFT's modules: what kind each is, and its tensors.

All modules get one rank and one scale, as vLLM and llama.cpp ignore PEFT's `rank_pattern` and `alpha_pattern`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from typing import Any

import jax
import numpy as np

from ...._trees import paths as _paths
from ....derived import Lora
from ...errors import some
from ...tensors import require_numbers, to_host
from ..model import Weight, adapter_axes, has_formula
from ..names import EXPERTS, is_named_as_conv1d, last_key, module_of, parent
from .factors import Factoring, tensor_axes
from .modules import ADD_A_HEAD, Modules, has_flax_layout, has_known_inputs, is_flax
from .record import Original

_MAY_BE_A_TABLE = (
    "this weight may be a lookup table, whose factors PEFT names differently. Pass embeddings= with all the weights "
    "that are tables, or embeddings=[] if none is."
)


def inexpressible(why: str) -> ValueError:
    return ValueError(
        f"{why}, which PEFT cannot express. Name it in modules_to_save=, or write merged weights with hp.save_weights."
    )


@dataclasses.dataclass(frozen=True)
class Module:
    """One layer of an adapted weight."""

    original: Original
    factoring: Factoring  # PEFT's
    kind: str  # "layer", "table", or "parameter" for one that is not the weight of its module
    parts: dict[str, np.ndarray]

    @property
    def name(self) -> str:
        return parent(self.original.name) if self.kind == "parameter" else module_of(self.original.name)

    def tensors(self, rank: int, alpha: float) -> dict[str, np.ndarray]:
        """PEFT's tensors at the config's rank and alpha. Zeros pad the factors, and `b` makes up for the scale."""
        a, b, more = self.parts["a"], self.parts["b"], rank - self.original.rank
        if (gain := self.original.alpha / self.original.rank / (alpha / rank)) != 1:
            b = b.astype(np.result_type(b.dtype, np.float32)) * gain
        a, b = np.pad(a, [(0, 0), (0, 0), (0, more)]), np.pad(b, [(0, 0), (0, more), (0, 0)])
        factors = self.factoring.to_peft(*((b.mT, a.mT) if self.original.is_flipped else (a, b)))
        form = "lora_embedding_{}" if self.kind == "table" else "lora_{}.weight"
        found = {form.format(side): x for side, x in zip("AB", factors, strict=True)}
        if "length" in self.parts:
            found["lora_magnitude_vector"] = self.factoring.length_to_peft(self.parts["length"])
        return found


def adapted_modules(tree: Modules[Any], skipped: set[Weight], order: Any) -> dict[str, Module]:
    """The modules by the name of PEFT's wrapper. `order` lists one module's parameters as its class defines them."""
    found, is_pytorch = [], any(name.endswith(".weight") for name in tree.tensor_names)
    for site, weight in tree.exported.items():
        if weight not in skipped and tree.has_factors(site):
            with _paths.at(site.path):
                found += _Adapted(tree, weight, is_pytorch).modules()
    if not found:
        raise ValueError("the tree has no adapters to save. Add them with hp.lora, and save before hp.merge.")
    return _by_wrapper(found, order)


def settings(modules: list[Module], names: set[str]) -> dict[str, Any]:
    """The entries of the config for these modules, in a model whose tensors have these names."""
    doras = {"length" in module.parts: module.original.name for module in modules}
    if len(doras) > 1:
        raise ValueError(
            f"{doras[True]!r} has DoRA and {doras[False]!r} has not, but PEFT's use_dora holds for all modules. "
            "Name one kind in modules_to_save=, or write merged weights with hp.save_weights."
        )
    rank = max(module.original.rank for module in modules)
    alpha = collections.Counter(x.original.alpha * (rank / x.original.rank) for x in modules).most_common(1)[0][0]
    parameters = [module.original.name for module in modules if module.kind == "parameter"]
    recorded = [module.original.is_input for module in modules if module.kind == "layer"]
    return {
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": _targets({module.name for module in modules if module.kind != "parameter"}, names),
        # PEFT sets this for each module by its class, and refuses it beside target_parameters.
        "fan_in_fan_out": [True, False] in recorded and not parameters,
        **({"use_dora": True} if True in doras else {}),
        **({"target_parameters": parameters} if parameters else {}),
    }


def _targets(modules: set[str], names: set[str]) -> list[str] | str:
    """PEFT adapts each module whose name ends in an entry of a list, or matches a regular expression."""
    others = [name.split(".") for name in names if not {name, parent(name)} & modules]
    taken = {".".join(keys[start:end]) for keys in others for end in range(len(keys) + 1) for start in range(end)}
    for targets in ({last_key(module) for module in modules}, modules):
        if taken.isdisjoint(targets) and not any(map(str.isdigit, targets)):  # a Sequential numbers its ReLUs too
            return sorted(targets)
    return "|".join(map(re.escape, sorted(modules)))


class _Adapted:
    """A weight that is adapted, or tied to one that is. PEFT adapts modules, so a tie needs the factors too."""

    def __init__(self, tree: Modules[Any], weight: Weight, is_pytorch: bool) -> None:
        self.tree, self.weight, self.is_pytorch = tree, weight, is_pytorch
        site = tree.untied(weight.site)
        if not has_formula(site.leaf, Lora) or tree.has_factors(tree.base(site)):
            raise inexpressible("this weight is computed from an adapted one")
        if "mask" in site.leaf.parts:
            raise inexpressible("this adapter keeps the zeros of a pruned weight")
        self.adapter, self.use = site.leaf, site.leaf.fn.inputs_from
        self.twins = [x for x in tree.others(weight) if tree.untied(x.site).identity == site.identity]

    def modules(self) -> list[Module]:
        weight, adapter = self.weight, self.adapter
        names = {index: name for index, path in weight.pieces.items() if (name := self.tree.layout.name(path))}
        if not names:
            if any(self.tree.name(x.site.path) for x in self.twins):
                raise ValueError(
                    "rename skips this weight, which is tied to an adapted one, so PEFT would leave it unadapted. "
                    "Give it its name."
                )
            return []
        name = next(iter(names.values()))
        if name.endswith("out_proj.weight") and name.replace("out_proj.", "in_proj_") in self.tree.tensor_names:
            raise inexpressible("torch.nn.MultiheadAttention would bypass an adapter on its out_proj")
        if self.tree.is_also_the_head(weight):
            raise ValueError(f"the model reads this table as its head too, which PEFT would not adapt. {ADD_A_HEAD}")
        own = self._own_factoring(name)
        kind = self._kind(name, own)
        theirs = self._pefts_factoring(name, own, kind)
        parts = {key: part for key, part in adapter.parts.items() if key != "base"}
        if theirs not in (own, own.flipped) or ("length" in parts and theirs != own):
            raise inexpressible(f"its adapter has the inputs along {own.inputs}, and its module along {theirs.inputs}")
        if kind == "parameter" and ("length" in parts or len(weight.axes.groups) != 2 + own.has_experts):
            raise inexpressible(f"{name!r} is no module's weight, and its adapter is not plain LoRA on matrices")
        values = {key: to_host(jax.tree.map(require_numbers, part).value) for key, part in parts.items()}
        # Flax's weights need no transpose=, and then their tensors are not those that another tree would load.
        is_told_by_name = is_flax(weight) and weight.axes.is_identity and has_flax_layout(theirs)
        original = functools.partial(
            Original,
            rank=adapter.fn.rank(adapter.shape, values["a"].shape),
            alpha=float(adapter.fn.alpha),
            is_input=None if is_told_by_name else theirs.is_input,
            is_flipped=theirs != own,
            inputs_from=self.use,
            frozen=[key for key, part in parts.items() if part.frozen],
        )
        return [
            Module(original(name=name), theirs, kind, {key: own.layer(x, index) for key, x in values.items()})
            for index, name in names.items()
        ]

    def _own_factoring(self, name: str) -> Factoring:
        weight, groups = self.weight, tensor_axes(self.weight)
        axes = adapter_axes(self.adapter)
        own = Factoring(weight, axes.inputs, len(groups) == 3 and len(axes.layers) > weight.depth and _is_bare(name))
        if own.axes != axes:
            raise ValueError(
                f"its factors have {len(axes.layers)} axes of layers {axes.layers}, and its name has {weight.depth} "
                f"{weight.layer_axes}. PEFT has factors for each layer: give hp.lora those axes as stacked=, and pass "
                "the path of the layers as stacked= here."
            )
        if any(len({axis in own.inputs for axis in group}) > 1 for group in groups):
            raise ValueError(
                f"transpose joins an input axis of the adapter {own.inputs} with an output axis, so PEFT has no such "
                "factors. Give hp.lora the in_axes that the layer has."
            )
        return own

    def _kind(self, name: str, own: Factoring) -> str:
        # Among PyTorch's names, one that does not end in `weight` is that of a parameter.
        if _is_bare(name) and (own.has_experts or name.endswith("_weight") or self.is_pytorch):
            return "parameter"
        if (is_table := self.tree.is_table(self.weight, self.use)) is None:
            raise ValueError(_MAY_BE_A_TABLE)
        return "table" if is_table else "layer"

    def _pefts_factoring(self, name: str, own: Factoring, kind: str) -> Factoring:
        tree, weight, is_matrix = self.tree, self.weight, len(self.weight.axes.groups) == 2
        if is_matrix and (kind != "layer" or any(tree.is_table(x, self.use) for x in tree.others(weight))):
            return Factoring.of(weight, [kind == "table", kind != "table"])  # a head has the rows as its outputs
        if self.use == "grouped":
            raise inexpressible("this is a convolution in groups that share one factor")
        if stated := tree.stated_inputs(weight, own.has_experts):
            return stated
        # PyTorch has the outputs first. In any tree, a wrong default on a square weight would go unnoticed.
        is_square, is_pytorch = own.sizes[0] == own.sizes[1], last_key(weight.site.path) == "weight" or own.has_experts
        is_doubtful = (own.inputs_first or is_square) if is_pytorch else (own.inputs_first and is_square)
        if is_doubtful and not (is_flax(weight) or has_known_inputs(self.adapter)):
            raise ValueError(
                f"hp.lora took the inputs to be along the axes {own.inputs} of {weight.shape}, by default, and PEFT "
                "needs to know. Pass in_axes= here: -1 for the layout of torch.nn.Linear, and -2 if the inputs do "
                "come first. If it is a lookup table, name it in embeddings=."
            )
        if own.is_convolution and weight.axes.tensor_shape[1] == 1 and self.use != "product":
            raise ValueError(
                "this convolution may be depthwise, and PEFT has no such adapter: name it in modules_to_save=. If it "
                f"has just one input channel, confirm that with in_axes={{{weight.site.path!r}: {own.inputs}}}."
            )
        # In PyTorch only tables and GPT-2's layers have their inputs first, and the latter all have a bias.
        is_conv1d = tree.bias(weight) or is_named_as_conv1d(name) or self.use == "product"
        if is_pytorch and is_matrix and own.inputs_first and not is_conv1d and tree.tables is None:
            raise ValueError(_MAY_BE_A_TABLE)
        return own


def _is_bare(name: str) -> bool:
    return module_of(name) == name and "." in name


def _by_wrapper(modules: list[Module], order: Any) -> dict[str, Module]:
    """PEFT wraps a module once for each adapted parameter, in the order in which its class defines them."""
    groups, found = collections.defaultdict(list), {}
    for module in modules:
        groups[module.name].append(module)
    for name, group in groups.items():
        keys = {last_key(x.original.name): x for x in group}
        if len(group) > 1 and (len(keys) < len(group) or any(x.kind != "parameter" for x in group)):
            raise ValueError(f"{some([x.original.name for x in group])} have one module, {name!r}. Use rename=.")
        known = [key for key in dict.fromkeys(map(last_key, order or EXPERTS)) if key in keys]
        if len(group) > 1 and len(known) < len(group):
            raise ValueError(
                f"{some(list(keys))} would be parameters of one module, {name!r}. If each is a layer, pass the "
                "rename=, stacked= and transpose= that loaded the base. Otherwise PEFT tells their adapters apart by "
                "their order: pass config={'target_parameters': [...]}, as the module's class defines them."
            )
        for depth, key in enumerate(reversed(known or list(keys))):
            found[name + ".base_layer" * depth] = keys[key]
    return found
