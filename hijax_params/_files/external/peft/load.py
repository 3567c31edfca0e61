"""`load_adapter`: a PEFT adapter's factors, and the weights and rows that it holds beside them, into a tree."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ...._jax.types import Shape, T
from ...._param import Derived, Edits, Param, Tie, with_parts
from ...._trees import frameworks
from ...._trees.reading import Reader
from ...._trees.sites import Site, Sites
from ....derived import Lora, Quantized, merge, tie
from ....derived._lora import adapter, initial_factors, key_for
from ... import errors, reader, safetensors
from ...tensors import Tensor, to_host
from ..conversion import Assembler
from ..layout import Layout, Rename, Stacked, Transpose
from ..matching import Loader
from ..model import Weight, has_formula, is_abstract
from . import config as configs
from . import folder as folders
from . import modules as naming
from .config import PREFIX, ROWS, Config, Record
from .factors import tensor_axes
from .load_factors import FACTOR, Match, Matcher
from .modules import InAxes, Modules, last_key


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

    Weights and rows of tables that the adapter holds whole are loaded too, and those that trained are released.

    Args:
        tree: the base. It may be quantized or abstract, and it may have adapters that the file replaces.
        folder: it has `adapter_config.json` and `adapter_model.safetensors`.
        rename, stacked, transpose: as for `load_weights`. `rename` gets the name of the adapted weight, such as
            `model.layers.0.self_attn.q_proj.weight`.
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
        config_file, weights_file = configs.files(Path(path))
        with folders.opened(weights_file, config_file, given=path) as (source, entries, saved):
            record = Record.of(source.metadata)
            with errors.within(config_file, path):
                # Version 0.1 wrote whole names as the keys of patterns, which PEFT matches with the ends of others.
                config = Config(entries, exact=bool(record.inputs_by_path))
                if saved is not None:
                    config.require_same(saved)
            arrange = functools.partial(Layout, rename=rename, stacked=stacked, transpose=transpose)
            return _Reader(tree, arrange, in_axes, config, record).load(source.tensors)


@dataclasses.dataclass(frozen=True)
class _Whole:
    """A tensor that replaces a weight, or one layer of it."""

    tensor: Tensor
    weight: Weight
    index: Shape
    is_base: bool  # it is the weight under an adapter
    is_copy: bool  # PEFT trained it apart from any weight that it was tied to
    trains: bool
    rows: list[int] | None = None  # if only these train


class _Reader(Generic[T]):
    def __init__(
        self, tree: T, arrange: Callable[..., Layout[T]], in_axes: InAxes, config: Config, record: Record
    ) -> None:
        self.arrange, self.config, self.record = arrange, config, record
        self.modules = Modules(arrange(tree), in_axes)
        self.matcher = Matcher(self.modules, config, record)
        self.sites, self.links, self.problems = self.modules.layout.sites, self.modules.links, self.matcher.problems
        self.whole: dict[str, _Whole] = {}  # by the path of the layer

    def load(self, tensors: Mapping[str, Tensor]) -> T:
        tensors = {name.removeprefix(PREFIX): safetensors.readable(name, x) for name, x in tensors.items()}
        matches = self.matcher.match({name: x for name, x in tensors.items() if FACTOR.fullmatch(name)})
        for name in sorted((x for x in tensors if not FACTOR.fullmatch(x)), key=lambda name: name.endswith(ROWS)):
            (self._add_rows if name.endswith(ROWS) else self._add_whole)(name, tensors[name])
        self._check_what_stays(matches)
        if self.problems:
            raise ValueError(errors.listing("the adapter does not fit the tree", self.problems))
        with Edits() as edits:
            tree = self._with_factors(matches, Assembler(True, edits))
            if self.whole:
                loader = Loader(self.arrange(self._with_own_numbers(tree), rename=None), cast=True)
                for name, whole in self.whole.items():
                    loader.offer(name, whole.tensor)
                loader.check([], [])
                tree = self._released(loader.load(), edits)
            return frameworks.linked(tree)

    def _add_whole(self, stored: str, tensor: Tensor) -> None:
        if ".original_module." in stored or ".modules_to_save." in stored:  # PEFT writes a resized head three times
            return
        name = stored.replace(".token_adapter.", ".").replace(".base_layer", "")
        if (path := self.modules.layout.path(name)) is None:
            return
        if not (found := self.matcher.find(path)):
            self.problems.append(f"{stored!r}: the tree has no place for it. Map or skip it with rename=.")
            return
        weight, index = found[0]
        shape, wanted = tensor.shape, weight.axes.tensor_shape
        if len(shape) == 2 and shape[1:] == wanted[1:] and shape[0] > wanted[0]:
            self.problems.append(f"{stored!r}: {naming.longer_table(weight, shape[0])}")
        if len(found) > 1 or weight.pieces[index] in self.whole:
            self.problems.append(f"{stored!r}: another tensor or weight has the path {path!r} too. Pass rename=.")
        is_copy = any(f".{module}." in f".{name}." for module in self.config.modules_to_save)
        trains = is_copy or name.endswith("bias") if self.record.frozen is None else name not in self.record.frozen
        self.whole[weight.pieces[index]] = _Whole(tensor, weight, index, name != stored, is_copy, trains)

    def _add_rows(self, stored: str, values: Tensor) -> None:
        """As a whole table, of which the other rows are those that the tree or the file has."""
        module = stored.removesuffix(ROWS)
        if (found := self.matcher.weight_of(module)) is None:
            return
        (weight, index), rows = found, self.config.rows(module)
        shape = weight.axes.tensor_shape
        name = weight.pieces[index]
        stored_base = self.whole.get(name)
        if values.shape != (len(rows), *shape[1:]) or len(shape) != 2:
            problem = f"it has shape {values.shape}, and the config names {len(rows)} rows of a table of shape {shape}."
        elif max(rows) >= shape[0]:
            problem = naming.longer_table(weight, max(rows) + 1)
        elif weight.depth or (not stored_base and is_abstract(self.modules.source(weight.site).leaf)):
            problem = "it replaces some rows of a table, which must have numbers and no layers. Load the base first."
        else:
            if stored_base:
                table = np.array(stored_base.tensor.fetch())
            else:
                table = np.array(weight.axes.to_tensor(to_host(Reader(self.sites).value(weight.site))), order="C")
            table[rows] = values.fetch()
            # PEFT gives the rows of a table to the head that is tied to it, and not those of a head to the table.
            is_copy, tensor = last_key(module) == "lm_head", Tensor(table.dtype.name, table.shape, table.view)
            self.whole[name] = _Whole(tensor, weight, index, False, is_copy, True, rows)
            return
        self.problems.append(f"{stored!r}: {problem}")

    def _check_what_stays(self, matches: Mapping[Site, Match]) -> None:
        """What an earlier adapter has changed and this one does not replace would silently add to it."""
        given = {(site.identity, index) for site, match in matches.items() for index in match.pairs}
        given |= {(x.weight.site.identity, x.index) for x in self.whole.values() if not (x.is_base or x.rows)}
        trained = {weight: _trained_layers(weight) for weight in self.modules.weights.values()}
        for weight, layers in trained.items():
            if left := [weight.pieces[index] for index in layers if (weight.site.identity, index) not in given]:
                self.problems.append(
                    f"{left[0]!r}: it has trained factors, which this adapter does not replace. "
                    "Call hp.merge to keep what they have learnt, or pass the base."
                )
        replaced = {self.modules.source(x.weight.site).identity: x.rows for x in self.whole.values()}
        for site, weight in self.modules.weights.items() if any(trained.values()) else ():
            if isinstance(site.leaf, Param) and naming.trains(site):
                rows = replaced.get(site.identity, [])
                if rows is not None and (site.leaf.trainable & ~_rows_mask(weight, rows)).any():
                    self.problems.append(
                        f"{site.path!r}: it trains beside the tree's earlier adapter, and this one does not replace "
                        "it. Freeze it to keep its values, or pass the base."
                    )

    def _followers(self, matches: Mapping[Site, Match]) -> set[Site]:
        """The ties that have the factors of their target, and so go on following it."""
        found = set()
        for site, match in matches.items():
            base = self.modules.base(site)
            for other in (x.site for x in self.modules.others(match.own.weight)):
                is_same = other in matches and match.has_change_of(matches[other])
                if other.identity == site.identity and not is_same:
                    raise ValueError(
                        f"{site.path!r}: it stands in two places, and PEFT adapts each on its own. Use hp.tie."
                    )
                if is_same and base.is_tie and base.leaf.fn.fn is None and self._target(base) is other:
                    found.add(site)
        return found

    def _target(self, tie: Site) -> Site:
        """The weight that a tie points to, or to whose base it points."""
        target = self.links.target(tie)
        return target.owner if target.owner and self.modules.base(target.owner) is target else target

    def _with_factors(self, matches: dict[Site, Match], assembler: Assembler) -> T:
        """PEFT adapts a module and leaves its weight alone, so other ties to an adapted weight point to its base."""
        followers = self._followers(matches)
        adapted = matches.keys() - followers
        replaced = [x.weight.site for x in self.whole.values() if has_formula(x.weight.leaf, Lora) and not x.is_base]
        changed = {*matches, *replaced}

        def new(site: Site) -> Param | Derived:
            inner = self.modules.base(site)
            base = inner.leaf if isinstance(inner.leaf, Derived) else inner.param
            if inner.is_tie:
                target = self._target(inner)
                to = target.path + "/base" * (target in adapted and site not in followers)
                to = to if target in changed else self.links.target(inner).path
                base = Derived(dataclasses.replace(inner.leaf.fn, path=site.path + "/base" * (site in adapted), to=to))
            return self._adapted(site, base, matches[site], assembler) if site in adapted else base

        ties = [x for x in self.modules.weights if x.is_tie and self._target(x) in changed]
        # A Param in two places gets the adapter of the first, and a table's is the one that was saved.
        return self.sites.map(new, [*sorted(matches, key=lambda site: not matches[site].is_table), *replaced, *ties])

    def _adapted(self, site: Site, base: Param | Derived, match: Match, assembler: Assembler) -> Derived:
        # The layers of a stack share a rank and a scale. Narrower ones get zeros, and `b` makes up for the scale.
        widest = max(match.pairs.values(), key=lambda pair: pair.rank)
        own, original = match.own, widest.original
        fn = Lora.along(own.axes, widest.alpha, match.inputs_from)
        start = functools.partial(initial_factors, own.axes, base, widest.rank, key_for(jax.random.key(0), site.path))
        if sum(pair.rank for pair in match.pairs.values()) < widest.rank * len(own.weight.pieces):
            values = {name: np.array(to_host(x)) for name, x in start().items()}
        else:  # the file has every number, and drawing random ones would compile a program for each shape
            values = {name: np.zeros(x.shape, x.dtype) for name, x in jax.eval_shape(start).items()}
        if self.config.use_dora:
            values["length"] = np.zeros(own.axes.length_shape(base.shape), values["a"].dtype)
            if len(match.pairs) < len(own.weight.pieces):
                if is_abstract(base):
                    raise ValueError("layers with no DoRA start from the base's numbers. Load the base first.")
                value = Reader(self.sites).value(self.modules.base(site))
                values["length"][...] = fn.starting_length(jnp.asarray(values["a"]), jnp.asarray(values["b"]), value)
        for index, pair in match.pairs.items():
            a, b = match.factors(index)
            b = b.astype(values["b"].dtype) * (pair.scale / (widest.alpha / widest.rank))
            own.layer(values["a"], index)[:, :, : pair.rank], own.layer(values["b"], index)[:, : pair.rank] = a, b
            if pair.length is not None:
                own.layer(values["length"], index)[...] = own.length_from_peft(to_host(pair.length.fetch()))
        new = adapter(fn, base, {name: jnp.asarray(x) for name, x in values.items()})
        for name in set(original.frozen if original else ()) & values.keys():
            new.parts[name].frozen = True
        old = site.leaf
        if not (has_formula(old, Lora) and old.fn == fn and _shapes(old) == _shapes(new)):
            return new
        # Parts that fit keep their rules, and are filled in place if they are Refs.
        parts = Sites(old).map(lambda site: site.leaf, ()).parts
        filled = {name: assembler.put(parts[name], x.astype(parts[name].dtype)) for name, x in values.items()}
        return with_parts(fn, parts | filled | ({"base": base} if has_formula(base, Tie) else {}))

    def _with_own_numbers(self, tree: T) -> T:
        """Part the ties that PEFT has parted, and expand the quantized weights that the file replaces."""
        after, paths = Modules(self.arrange(tree)), set()
        given = {whole.weight.site.path: whole for whole in self.whole.values()}
        for weight in (x for x in after.weights.values() if x.site.path in given):
            whole, sharing = given[weight.site.path], [weight, *after.others(weight)]
            others = (given.get(x.site.path) for x in sharing[1:])
            if whole.is_copy and not all(x and np.array_equal(x.tensor.fetch(), whole.tensor.fetch()) for x in others):
                first: dict[int, Site] = {}
                for site in (x.site for x in sharing if after.base(x.site).path not in paths):
                    if first.setdefault(site.identity, site) is not site:  # one Param in two places
                        tree = tie(tree, site.path, to=first[site.identity].path)
                    if after.base(site).is_tie or first[site.identity] is not site:
                        paths.add(after.base(site).path)
            if has_formula(weight.leaf, Quantized) and not whole.is_base:
                paths.add(weight.site.path)
        return merge(tree, [re.compile(f"^{re.escape(path)}$") for path in paths]) if paths else tree

    def _released(self, tree: T, edits: Edits) -> T:
        after, trained = Modules(self.arrange(tree)), collections.defaultdict(list)
        by_path = {site.path: site for site in after.weights}
        for whole in self.whole.values():
            site = after.source(by_path[whole.weight.site.path])
            if whole.trains and site.is_parameter and not naming.is_statistic(site):
                trained[site].append(whole)

        def released(site: Site) -> object:
            weight, rows = trained[site][0].weight, trained[site][0].rows
            layers = {whole.index for whole in trained[site]}
            if rows is None and not getattr(site.leaf, "frozen", False):
                return site.copy_of_leaf()
            options: Any = {"frozen": False}
            if rows is not None:
                options["mask"] = _rows_mask(weight, rows)
            elif len(layers) < len(weight.pieces):
                options["mask"] = _mask(weight.shape, weight.layer_axes, [x in layers for x in weight.pieces])
            return edits.put(site.param, site.param.raw, **options)

        return after.layout.sites.map(released, trained)


def _shapes(adapted: Derived) -> dict[str, Shape]:
    return {name: part.shape for name, part in adapted.parts.items()}


def _mask(shape: Shape, axes: Sequence[int], flags: ArrayLike) -> np.ndarray:
    """`flags` has an entry for each index along `axes`, in the order in which those are given."""
    mask = np.reshape(flags, [shape[axis] for axis in axes] + [1] * (len(shape) - len(axes)))
    return np.moveaxis(mask, range(len(axes)), axes)


def _rows_mask(weight: Weight, rows: list[int]) -> np.ndarray:
    if not rows:
        return np.array(False)
    return _mask(weight.shape, tensor_axes(weight)[0], np.isin(np.arange(weight.axes.tensor_shape[0]), rows))


def _trained_layers(weight: Weight) -> list[Shape]:
    """The layers in which an adapter changes its base."""
    leaf = weight.leaf
    if not has_formula(leaf, Lora) or is_abstract(leaf.parts["b"]):
        return []
    axes = leaf.fn.axes(leaf.shape, leaf.parts["a"].shape)
    changed = axes.layers_first(to_host(leaf.parts["b"].value) != 0).any((-2, -1))
    base = leaf.parts["base"]
    if "length" in leaf.parts and not (is_abstract(base) or has_formula(base, Tie)):
        values = {name: part.value for name, part in leaf.parts.items()}
        length = values.pop("length")
        moved = ~np.isclose(length, leaf.fn.starting_length(**values), rtol=1e-5, atol=0)
        changed |= axes.layers_first(moved).reshape(*changed.shape, -1).any(-1)
    if not set(weight.layer_axes) <= set(axes.layers):
        return list(weight.pieces) * bool(changed.any())
    changed = np.moveaxis(changed, [axes.layers.index(axis) for axis in weight.layer_axes], range(weight.depth))
    return [index for index in weight.pieces if changed[index].any()]
