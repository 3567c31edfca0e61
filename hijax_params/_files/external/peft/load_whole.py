"""Loading what a PEFT adapter holds beside its factors: `modules_to_save`, biases, and trainable rows of tables."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike

from ...._jax.types import Shape, T
from ...._trees.reading import Reader
from ...._trees.sites import Site
from ....derived import Lora, Quantized, merge, tie
from ...loader import Loader
from ...pytrees import is_abstract
from ...tensors import Tensor, tensor_of, to_host
from ..matching import Matcher
from ..model import Weight, has_formula
from ..names import last_key
from .config import ROWS
from .factors import tensor_axes
from .match_factors import FactorMatcher
from .modules import Modules, is_statistic, longer_table


@dataclasses.dataclass(frozen=True)
class _Piece:
    """A tensor that replaces a weight, or one layer of it."""

    name: str
    tensor: Tensor
    weight: Weight
    index: Shape
    is_base: bool  # it is the weight under an adapter
    is_copy: bool  # PEFT trained it apart from any weight that it was tied to
    trains: bool
    rows: list[int] | None = None  # if only these train


class WholeWeights(Generic[T]):
    """The tensors that are no factors, matched with the tree. What does not fit goes to the matcher's problems."""

    def __init__(self, matcher: FactorMatcher[T], tensors: Mapping[str, Tensor]) -> None:
        self._matcher, self._modules = matcher, matcher.modules
        self.pieces: dict[str, _Piece] = {}  # by their paths
        for name in sorted(tensors, key=lambda name: name.endswith(ROWS)):
            if problem := (self._add_rows if name.endswith(ROWS) else self._add)(name, tensors[name]):
                matcher.problems.append(f"{name!r}: {problem}")
        matcher.problems += self._modules.doubtful_squares({x.weight: x.name for x in self.pieces.values()})

    def _add(self, stored: str, tensor: Tensor) -> str | None:
        if ".original_module." in stored or ".modules_to_save." in stored:  # PEFT writes a resized head three times
            return None
        name = stored.replace(".token_adapter.", ".").replace(".base_layer", "")
        if (path := self._modules.layout.path(name)) is None:
            return None
        if not (found := self._modules.find(path)):
            return "the tree has no place for it. Map or skip it with rename=."
        weight, index = found[0]
        shape, wanted = tensor.shape, weight.axes.tensor_shape
        if len(shape) == 2 and shape[1:] == wanted[1:] and shape[0] > wanted[0]:
            return longer_table(weight, shape[0])
        if len(found) > 1 or weight.pieces[index] in self.pieces:
            return f"another tensor or weight has the path {path!r} too. Pass rename=."
        is_copy = any(f".{module}." in f".{name}." for module in self._matcher.config.modules_to_save)
        frozen = self._matcher.record.frozen
        trains = (is_copy or name.endswith("bias")) if frozen is None else name not in frozen
        self.pieces[weight.pieces[index]] = _Piece(name, tensor, weight, index, name != stored, is_copy, trains)
        return None

    def _add_rows(self, stored: str, values: Tensor) -> str | None:
        """Add them as a whole table, whose other rows are those that the file or else the tree has."""
        module = stored.removesuffix(ROWS)
        if (found := self._matcher.weight_of(module)) is None:
            return None
        (weight, index), rows = found, self._matcher.config.rows(module)
        shape, path = weight.axes.tensor_shape, weight.pieces[index]
        if values.shape != (len(rows), *shape[1:]) or len(shape) != 2:
            return f"it has shape {values.shape}, and the config names {len(rows)} rows of a table of shape {shape}."
        if max(rows) >= shape[0]:
            return longer_table(weight, max(rows) + 1)
        if weight.depth or (path not in self.pieces and is_abstract(self._modules.source(weight.site).leaf)):
            return "it replaces some rows of a table, which must have numbers and no layers. Load the base first."
        if path in self.pieces:
            table = np.array(self.pieces[path].tensor.fetch())
        else:
            table = np.array(weight.axes.to_tensor(to_host(Reader(self._modules.sites).value(weight.site))), order="C")
        table[rows] = values.fetch()
        # PEFT gives the rows of a table to the head that is tied to it, and not those of a head to the table.
        self.pieces[path] = _Piece(
            stored, tensor_of(table), weight, index, False, last_key(module) == "lm_head", True, rows
        )
        return None

    def replaced_adapters(self) -> list[Site]:
        """The adapted weights that the file replaces as a whole."""
        return [x.weight.site for x in self.pieces.values() if has_formula(x.weight.leaf, Lora) and not x.is_base]

    def load(self, tree: T, view: Callable[[T], Modules[T]], loader: Loader) -> T:
        """Return `tree` with these tensors. `view` gives the modules of a tree under the user's layout."""
        matcher = Matcher(view(self._with_own_numbers(view(tree))), cast=True)
        for path, piece in self.pieces.items():
            matcher.add(piece.name, piece.tensor, path)
        matcher.check([], [])
        return self._released(view(matcher.load()), loader)

    def _with_own_numbers(self, modules: Modules[T]) -> T:
        """Undo the ties that PEFT has undone, and expand the quantized weights that the file replaces."""
        tree, paths = modules.sites.tree, set()
        given = {piece.weight.site.path: piece for piece in self.pieces.values()}
        for weight in (x for x in modules.exported.values() if x.site.path in given):
            piece, sharing = given[weight.site.path], [weight, *modules.others(weight)]
            others = (given.get(x.site.path) for x in sharing[1:])
            if piece.is_copy and not all(x and np.array_equal(x.tensor.fetch(), piece.tensor.fetch()) for x in others):
                first: dict[int, Site] = {}
                for site in (x.site for x in sharing if modules.base(x.site).path not in paths):
                    if first.setdefault(site.identity, site) is not site:  # one Param in two places
                        tree = tie(tree, site.path, to=first[site.identity].path)
                    if modules.base(site).is_tie or first[site.identity] is not site:
                        paths.add(modules.base(site).path)
            if has_formula(weight.leaf, Quantized) and not piece.is_base:
                paths.add(weight.site.path)
        return merge(tree, [re.compile(f"^{re.escape(path)}$") for path in paths]) if paths else tree

    def _released(self, modules: Modules[T], loader: Loader) -> T:
        """Make trainable Params of what trained. A bare array becomes one too, so that a later adapter notices it."""
        by_path, trained = {site.path: site for site in modules.exported}, collections.defaultdict(list)
        for piece in self.pieces.values():
            site = modules.source(by_path[piece.weight.site.path])
            if piece.trains and site.is_parameter and not is_statistic(site):
                trained[site].append(piece)

        def released(site: Site) -> object:
            weight, rows = trained[site][0].weight, trained[site][0].rows
            layers = {piece.index for piece in trained[site]}
            options: Any = {"frozen": False}
            if rows is not None:
                options["mask"] = rows_mask(weight, rows)
            elif site.param.frozen and len(layers) < len(weight.pieces):
                options["mask"] = _mask(weight.shape, weight.layer_axes, [x in layers for x in weight.pieces])
            return loader.edits.put(site.param, site.param.raw, **options)

        return modules.sites.map(released, trained)


def rows_mask(weight: Weight, rows: list[int]) -> np.ndarray:
    """The mask that selects these rows of the weight's tensor."""
    if not rows:
        return np.array(False)
    return _mask(weight.shape, tensor_axes(weight)[0], np.isin(np.arange(weight.axes.tensor_shape[0]), rows))


def _mask(shape: Shape, axes: Sequence[int], flags: ArrayLike) -> np.ndarray:
    """`flags` has an entry for each index along `axes`, in the order in which those are given."""
    mask = np.reshape(flags, [shape[axis] for axis in axes] + [1] * (len(shape) - len(axes)))
    return np.moveaxis(mask, range(len(axes)), axes)
