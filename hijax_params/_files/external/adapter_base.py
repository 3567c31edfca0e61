"""Loading a base under an adapter, whose factors stay.

A trained adapter's change must not count twice, and an untrained one must leave the loaded weights as they are.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.tracing import Tracer
from ..._jax.types import T
from ..._param import Edits, Tie
from ..._trees.reading import Reader
from ..._trees.sites import Site, Sites
from ...derived import Lora
from ...derived._lora import initial_factors, key_for
from ..tensors import Array, to_host
from .conversion import Assembler, Pieces
from .model import Links, Values, Weight, has_formula, is_abstract

Flags = Mapping[str, jax.Array | bool]  # by the path of an adapted weight


def are_merged(pieces: Pieces, adapted: Weight, base: Weight, sites: Sites[T]) -> bool:
    """Whether the tensors for a weight with a trained adapter are seen to include an adapter's change.

    `save_weights` marks those that do. Others give themselves away by being much nearer to the weight than to its base.
    """
    leaves = jax.tree.leaves([source.leaf for source in Reader(sites).sources(adapted.site)])
    has_numbers = not any(isinstance(x, jax.ShapeDtypeStruct | Tracer) for x in leaves)
    readers = [(weight, Values(sites)) for weight in (base, adapted)]
    for index, tensor in pieces.items():
        is_merged = tensor.is_merged
        with jax.ensure_compile_time_eval():
            if has_numbers and not isinstance(given := tensor.fetch(), Tracer):
                given = adapted.axes.to_piece(to_host(given))
                from_base, from_merged = (_distance(given, values.piece(weight, index)) for weight, values in readers)
                is_merged = from_base > 0 if is_merged else from_merged < from_base / 2
        if is_merged:
            return True
    return False


def _distance(given: Array, ours: np.ndarray) -> float:
    """The norm of the difference, once `ours` is rounded as `given` was."""
    wide = np.complex64 if jnp.iscomplexobj(ours) else np.float32
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(given.astype(wide) - ours.astype(given.dtype).astype(wide)))


def abstract_factors(links: Links) -> list[Site]:
    adapters = (parts for site, parts in links.parts.items() if has_formula(site.leaf, Lora))
    return [parts[name] for parts in adapters for name in "ab" if is_abstract(parts[name].leaf)]


def initial_factor(factor: Site, key: jax.Array) -> jax.Array:
    """The numbers that `lora` would give it."""
    assert factor.owner is not None
    leaf, its_key = factor.owner.leaf, key_for(key, factor.owner.path)
    shapes = leaf.shape, leaf.parts["a"].shape
    factors = initial_factors(leaf.fn.axes(*shapes), leaf, leaf.fn.rank(*shapes), its_key)
    return factors[factor.path[-1]].astype(factor.leaf.dtype)


def untrained_lengths(sites: Sites[T], links: Links, loaded: Container[Site]) -> Flags:
    """For each DoRA weight that gets a new base, whether it is untrained, as far as it has numbers to tell."""

    def is_untrained(site: Site) -> jax.Array | bool:
        length, b = (site.leaf.parts[name] for name in ("length", "b"))
        if is_abstract(length) or is_abstract(b):
            return True
        if any(is_abstract(source.leaf) for source in Reader(sites).sources(site)):
            return ~b.value.any()
        return ~b.value.any() & jnp.allclose(length.value, _starting_length(site, sites, links), atol=0)

    return {
        site.path: is_untrained(site)
        for site, parts in links.parts.items()
        if has_formula(site.leaf, Lora) and "length" in parts and parts["length"] not in loaded
        if links.home(site) in loaded or has_formula(links.home(site).leaf, Tie)
    }


def with_starting_lengths(tree: T, chosen: Flags) -> T:
    """Start the chosen DoRA adapters again from their bases. With the lengths of another base they would change it."""
    sites = Sites(tree)
    links = Links(sites)
    owners = {parts["length"]: site for site, parts in links.parts.items() if site.path in chosen}
    with Edits() as edits:

        def restarted(length: Site) -> object:
            new, is_chosen = _starting_length(owners[length], sites, links), chosen[owners[length].path]
            new = new if is_chosen is True else jnp.where(is_chosen, new, length.leaf.value)
            return Assembler(True, edits).put(length.leaf, new.astype(length.leaf.dtype))

        return sites.map(restarted, owners)


def _starting_length(site: Site, sites: Sites[T], links: Links) -> jax.Array:
    values = {name: Reader(sites).value(part) for name, part in links.parts[site].items() if name != "length"}
    return site.leaf.fn.starting_length(**values)
