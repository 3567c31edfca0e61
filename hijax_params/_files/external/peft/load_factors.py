"""Making adapted weights from the factors that `match_factors.py` has matched with them.

PEFT adapts a module and leaves its weight alone. So a tie to a weight that gets factors points to that weight's base
afterwards, unless the file has the same factors for both.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ...._jax.types import Shape, T
from ...._param import Derived, Param, Tie, with_parts
from ...._trees.reading import Reader
from ...._trees.sites import Site
from ....derived import Lora
from ....derived._lora import adapter, initial_factors, key_for
from ...loader import Loader
from ...pytrees import is_abstract
from ...tensors import to_host
from ..conversion import put_value
from ..model import has_formula
from .match_factors import Match
from .modules import Modules


def with_factors(modules: Modules[T], matches: Mapping[Site, Match], removed: list[Site], loader: Loader) -> T:
    """The tree with an adapter for each match, and with no adapter at the sites in `removed`."""
    followers = _followers(modules, matches)
    adapted, changed = matches.keys() - followers, {*matches, *removed}

    def new(site: Site) -> Param | Derived:
        inner = modules.base(site)
        base = inner.leaf if isinstance(inner.leaf, Derived) else inner.param
        if inner.is_tie:
            target = _target(modules, inner)
            to = target.path + "/base" * (target in adapted and site not in followers)
            to = to if target in changed else modules.target(inner).path
            base = Derived(dataclasses.replace(inner.leaf.fn, path=site.path + "/base" * (site in adapted), to=to))
        return _adapted(modules, site, base, matches[site], loader) if site in adapted else base

    ties = [site for site in modules.exported if site.is_tie and _target(modules, site) in changed]
    # A Param in two places gets the adapter of the first, and a table's is the one that was saved.
    tables_first = sorted(matches, key=lambda site: not matches[site].widest.is_table)
    return modules.sites.map(new, [*tables_first, *removed, *ties])


def _followers(modules: Modules[T], matches: Mapping[Site, Match]) -> set[Site]:
    """The ties that have the factors of their target, and so go on following it."""
    found = set()
    for site, match in matches.items():
        base = modules.base(site)
        for other in (weight.site for weight in modules.others(match.own.weight)):
            is_same = other in matches and match.has_change_of(matches[other])
            if other.identity == site.identity and not is_same:
                raise ValueError(
                    f"{site.path!r}: it stands in two places, and PEFT adapts each on its own. Use hp.tie."
                )
            if is_same and base.is_tie and base.leaf.fn.fn is None and _target(modules, base) is other:
                found.add(site)
    return found


def _target(modules: Modules[T], tie: Site) -> Site:
    """The weight that a tie points to, or to whose base it points."""
    target = modules.target(tie)
    return target.owner if target.owner and modules.base(target.owner) is target else target


def _adapted(modules: Modules[T], site: Site, base: Param | Derived, match: Match, loader: Loader) -> Derived:
    fn, original = Lora.along(match.own.axes, match.widest.alpha, match.inputs_from), match.widest.original
    values = _starting_parts(site, base, match)
    if match.widest.length is not None:
        values["length"] = np.zeros(match.own.axes.length_shape(base.shape), values["a"].dtype)
        if len(match.pairs) < len(match.own.weight.pieces):
            if is_abstract(base):
                raise ValueError("layers with no DoRA start from the base's numbers. Load the base first.")
            value = Reader(modules.sites).value(modules.base(site))
            values["length"][...] = fn.starting_length(jnp.asarray(values["a"]), jnp.asarray(values["b"]), value)
    _copy_layers(match, values)
    new, old = adapter(fn, base, {name: jnp.asarray(x) for name, x in values.items()}), site.leaf
    for name in set(original.frozen if original else ()) & values.keys():
        new.parts[name].frozen = True
    if not (has_formula(old, Lora) and old.fn == fn and _shapes(old) == _shapes(new)):
        return new
    # Parts that fit keep their rules, and are filled in place if they are Refs.
    parts = dict(copy.copy(old).parts)
    filled = {name: put_value(loader, parts[name], x.astype(parts[name].dtype)) for name, x in values.items()}
    return with_parts(fn, parts | filled | ({"base": base} if has_formula(base, Tie) else {}))


def _starting_parts(site: Site, base: Param | Derived, match: Match) -> dict[str, np.ndarray]:
    """The factors as `hp.lora` starts them, so that layers and ranks which the file lacks can train."""
    rank, key = match.widest.rank, key_for(jax.random.key(0), site.path)
    start = functools.partial(initial_factors, match.own.axes, base, rank, key)
    if sum(pair.rank for pair in match.pairs.values()) < rank * len(match.own.weight.pieces):
        return {name: np.array(to_host(x)) for name, x in start().items()}
    # The file has every number, and drawing random ones would compile a program for each shape.
    return {name: np.zeros(x.shape, x.dtype) for name, x in jax.eval_shape(start).items()}


def _copy_layers(match: Match, parts: Mapping[str, np.ndarray]) -> None:
    """Write the file's numbers into `parts`. The layers of a stack share one scale, so `b` makes up the difference."""
    own, scale = match.own, match.widest.alpha / match.widest.rank
    for index, pair in match.pairs.items():
        a, b = match.factors(index)
        own.layer(parts["a"], index)[:, :, : pair.rank] = a
        own.layer(parts["b"], index)[:, : pair.rank] = b.astype(parts["b"].dtype) * (pair.scale / scale)
        if pair.length is not None:
            own.layer(parts["length"], index)[...] = own.length_from_peft(to_host(pair.length.fetch()))


def _shapes(adapted: Derived) -> dict[str, Shape]:
    return {name: part.shape for name, part in adapted.parts.items()}
