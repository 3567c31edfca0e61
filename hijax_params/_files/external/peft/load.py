"""`load_adapter`: a PEFT adapter's factors, and the weights and rows that it holds beside them, into a tree."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...._jax.types import Shape, T
from ...._param import Param, Tie
from ...._trees import frameworks
from ...._trees.sites import Site
from ....derived import Lora
from ... import errors, migrations, reader, safetensors
from ...loader import Loader
from ...pytrees import is_abstract
from ...tensors import to_host
from ..layout import Rename, Stacked, Transpose
from ..model import Weight, adapter_axes, has_formula
from . import folder as folders
from .config import PREFIX, Config
from .load_factors import with_factors
from .load_whole import WholeWeights, rows_mask
from .match_factors import FACTOR, FactorMatcher, Match
from .modules import InAxes, Modules, trains
from .record import Record


def load_adapter(
    tree: T,
    folder: reader.PathLike,
    *,
    rename: Rename = None,
    stacked: Stacked = None,
    transpose: Transpose = None,
    in_axes: InAxes = None,
) -> T:
    """Return `tree` with the LoRA or DoRA adapter that PEFT or `save_adapter` wrote to `folder`.

    Weights and rows of tables that the adapter holds whole are loaded too. Those that trained become trainable Params.

    Args:
        tree: the base. It may be quantized or abstract, and it may have adapters that the file replaces.
        folder: it has `adapter_config.json` and `adapter_model.safetensors`.
        rename: as for `load_weights`. It gets the name of the adapted weight, such as
            `model.layers.0.self_attn.q_proj.weight`.
        stacked: as for `load_weights`.
        transpose: as for `load_weights`.
        in_axes: the input axes of the tree's weights, or `{where: axes}`. It is needed for a square weight where the
            file leaves them open.

    Returns:
        A new tree, with each adapted weight at the file's rank and alpha. Ref Params that fit are filled in place.

    >>> base = {"q": {"weight": jnp.ones((3, 4))}}
    >>> hp.save_adapter("adapter", hp.lora(base, "q/weight", rank=2, key=jax.random.key(0), in_axes=-1))
    >>> hp.load_adapter(base, "adapter")["q"]["weight"].parts["a"].shape
    (4, 2)
    """
    path = reader.checked_path(folder, "load_adapter(tree, folder)")
    with errors.loading(repr(path)):
        config_file, weights_file = folders.located(Path(path))
        with folders.opened(weights_file, config_file, given=path) as (files, entries, saved):
            with errors.within(config_file, path):
                config = Config(migrations.migrate_adapter_config(entries, files.metadata))
                if saved is not None:
                    config.require_same(saved)
            tensors = {name.removeprefix(PREFIX): safetensors.readable(name, x) for name, x in files.tensors.items()}
            modules = Modules(tree, rename, stacked, transpose, in_axes)
            matcher = FactorMatcher(
                modules, config, Record.of(files.metadata), migrations.adapter_inputs(files.metadata)
            )
            matches = matcher.match(tensors)
            whole = WholeWeights(matcher, {name: x for name, x in tensors.items() if not FACTOR.fullmatch(name)})
            if problems := matcher.problems + _leftovers(modules, matches, whole):
                raise ValueError(errors.listing("the adapter does not fit the tree", problems))

            loader, view = Loader(), functools.partial(Modules, stacked=stacked, transpose=transpose)
            with loader.edits:
                tree = with_factors(modules, matches, whole.replaced_adapters(), loader)
                return frameworks.linked(whole.load(tree, view, loader) if whole.pieces else tree)


def _leftovers(modules: Modules[T], matches: Mapping[Site, Match], whole: WholeWeights[T]) -> list[str]:
    """A problem for all that an earlier adapter has changed and this one does not replace, as the two would add up."""
    given = {(site.identity, index) for site, match in matches.items() for index in match.pairs}
    given |= {(x.weight.site.identity, x.index) for x in whole.pieces.values() if not (x.is_base or x.rows)}
    trained = {weight: _trained_layers(weight) for weight in modules.exported.values()}
    problems = []
    for weight, layers in trained.items():
        if left := [weight.pieces[index] for index in layers if (weight.site.identity, index) not in given]:
            problems.append(
                f"{left[0]!r}: it has trained factors, which this adapter does not replace. "
                "Call hp.merge to keep what they have learnt, or pass the base."
            )
    replaced_rows = {modules.source(x.weight.site).identity: x.rows for x in whole.pieces.values()}  # None is all
    for site, weight in modules.exported.items() if any(trained.values()) else ():
        rows = replaced_rows.get(site.identity, [])
        if rows is None or not (isinstance(site.leaf, Param) and trains(site)):
            continue
        if (site.leaf.trainable & ~rows_mask(weight, rows)).any():
            problems.append(
                f"{site.path!r}: it trains beside the tree's earlier adapter, and this one does not replace it. "
                "Freeze it to keep its values, or pass the base."
            )
    return problems


def _trained_layers(weight: Weight) -> list[Shape]:
    """The layers in which an adapter changes its base."""
    leaf = weight.leaf
    if not has_formula(leaf, Lora) or is_abstract(leaf.parts["b"]):
        return []
    axes, base = adapter_axes(leaf), leaf.parts["base"]
    changed = axes.layers_first(to_host(leaf.parts["b"].value) != 0).any((-2, -1))
    if "length" in leaf.parts and not (is_abstract(base) or has_formula(base, Tie)):
        values = {name: part.value for name, part in leaf.parts.items()}
        length = values.pop("length")
        moved = ~np.isclose(length, leaf.fn.starting_length(**values), rtol=1e-5, atol=0)
        changed |= axes.layers_first(moved).reshape(*changed.shape, -1).any(-1)
    if not set(weight.layer_axes) <= set(axes.layers):
        return list(weight.pieces) * bool(changed.any())
    changed = np.moveaxis(changed, [axes.layers.index(axis) for axis in weight.layer_axes], range(weight.depth))
    return [index for index in weight.pieces if changed[index].any()]
