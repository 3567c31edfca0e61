"""From scores to masks: what all the criteria share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._jax.dtypes import at_least_32_bits
from .._jax.types import T
from .._trees import paths as _paths
from .._trees.sites import Site, Sites, Where
from ._checks import require
from ._counts import checked_fraction, parts, share
from ._entries import Entries, prunable, raw_zero
from ._patterns import Pattern
from ._ranking import check_countable, lowest

Masks = dict[str, jax.Array]
Sparsity = ArrayLike | Mapping[str, ArrayLike] | None  # None only with a pattern that has its own


class Selection(Generic[T]):
    """The checked arguments of a criterion. Making one is cheap, so mistakes show before any score is computed."""

    def __init__(self, tree: T, sparsity: Sparsity, where: Where, scope: str, pattern: Pattern | None) -> None:
        if scope not in ("layer", "global"):
            raise ValueError(f'scope={scope!r} is unknown. Choose "layer" or "global".')
        if not isinstance(pattern, Pattern | None):
            raise TypeError(
                f"pattern={pattern!r} is not a pattern. Pass hp.pruning.n_of_m(n, m), rows() or channels()."
            )
        self.pattern = pattern or Pattern()
        self.sites = Sites(tree)
        chosen = prunable(self.sites, where)
        # Each pool is ranked by itself.
        self._pools: list[tuple[list[Site], Any]] = []
        for group, fraction in self._groups(chosen, sparsity):
            with _paths.at(group[0].path):
                fraction = self._checked(fraction, group[0])
            self._pools += [(group, fraction)] if scope == "global" else [([site], fraction) for site in group]
        for site in (site for pool, _ in self._pools for site in pool):
            with _paths.at(site.path):
                self._pattern_at(site).unit_shape(site.param.shape)
                raw_zero(site.param)

    def _pattern_at(self, site: Site) -> Pattern:
        return self.pattern.at(site.path, site.param.shape)

    def _groups(self, chosen: list[Site], sparsity: Sparsity) -> list[tuple[list[Site], Any]]:
        if not isinstance(sparsity, Mapping):
            return [(chosen, sparsity)]
        globs: dict[int, str] = {}
        for glob in sparsity:
            for site in self.sites.select(glob):
                # jit sorts the keys of a dict, so their order cannot settle which one counts.
                if globs.setdefault(site.identity, glob) != glob:
                    raise ValueError(
                        f"{site.path!r} gets a sparsity from both {globs[site.identity]!r} and {glob!r}. Keep one."
                    )
        groups: dict[str, list[Site]] = {}
        for site in chosen:
            if site.identity in globs:
                groups.setdefault(globs[site.identity], []).append(site)
        if not groups:
            raise ValueError(f"the sparsities for {list(sparsity)} name no parameter that is selected and not frozen.")
        return [(group, sparsity[glob]) for glob, group in groups.items()]

    def _checked(self, sparsity: ArrayLike | None, site: Site) -> jax.Array:
        full = self.pattern.full_sparsity
        sparsity = checked_fraction(full if sparsity is None else sparsity, "sparsity", site)
        if full is None:
            return sparsity
        message = f"the sparsity is {{}}, but the pattern allows at most {full:.7g}. Leave it out to get that."
        return require(sparsity <= full + 1e-7, sparsity, message, site)

    def masks(self, score: Callable[[Site, jax.Array], Any]) -> Masks:
        """Drop the lowest of `score(site, value)` in each pool."""
        masks: Masks = {}
        for pool, sparsity in self._pools:
            entries, scores = [], []
            for site in pool:
                with _paths.at(site.path):
                    entries.append(Entries.of(site.param))
                    scores.append(jax.lax.stop_gradient(score(site, entries[-1].value)))
                sparsity = without_nan(scores[-1], entries[-1], sparsity, site)
            kept = _kept(entries, scores, sparsity, tuple(map(self._pattern_at, pool)))
            masks |= zip((site.path for site in pool), kept, strict=True)
        return masks


def without_nan(scores: jax.Array, entries: Entries, fraction: jax.Array, site: Site) -> jax.Array:
    """`fraction`, once it is known that no entry that is free to go has NaN for a score."""
    message = "a score is NaN, so the entries cannot be ranked. Look for NaN in the values, the loss or the scores."
    return require(_all_numbers(scores, entries), fraction, message, site)


@jax.jit
def _all_numbers(scores: jax.Array, entries: Entries) -> jax.Array:
    return ~jnp.any(jnp.isnan(scores) & ~(entries.pruned | entries.protected))


def widened(scores: list[Any]) -> list[jax.Array]:
    """The scores in one dtype of at least 32 bits, which keeps their order."""
    with jax.numpy_dtype_promotion("standard"):
        arrays = list(map(at_least_32_bits, scores))
        return [x.astype(jnp.result_type(*arrays)) for x in arrays]


@functools.partial(jax.jit, static_argnames="patterns")
def _kept(
    entries: list[Entries], scores: list[Any], sparsity: jax.Array, patterns: tuple[Pattern, ...]
) -> list[jax.Array]:
    ranks = [
        pattern.ranks(jnp.broadcast_to(x, each.value.shape), each.pruned, each.protected)
        for x, each, pattern in zip(widened(scores), entries, patterns, strict=True)
    ]
    # A ref Param may turn out to be frozen only when this runs. It then counts as if it had been left out.
    ranks = [jnp.where(each.frozen, jnp.iinfo(x.dtype).max, x) for x, each in zip(ranks, entries, strict=True)]
    check_countable(ranks)
    total = sum(jnp.where(each.frozen, 0, x.size) for x, each in zip(ranks, entries, strict=True))
    wanted = share(sparsity, total)
    if (full := patterns[0].full_sparsity) is not None:
        # Earlier pruning may have taken more than their share from some groups, so a count would leave others too full.
        wanted = jnp.where(parts(sparsity) >= parts(full), total, wanted)
    return [~(dropped | each.pruned) for dropped, each in zip(lowest(ranks, wanted), entries, strict=True)]
