"""Loading the base of an adapted weight, whose factors stay.

The change of a trained adapter must not count twice, and an untrained adapter must leave the loaded weight as it is.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.tracing import Tracer
from ..._jax.types import T
from ..._trees.reading import Reader
from ..._trees.sites import Site
from ...derived import Lora
from ...derived._lora import initial_factors, is_untrained, key_for, length_at_start
from ..loader import Loader
from ..pytrees import is_abstract
from ..tensors import Array, to_host
from .conversion import Pieces, put_value
from .model import Model, Weight, adapter_axes, has_formula
from .values import Values

Flags = dict[str, jax.Array | bool]  # by the path of an adapted weight


def are_merged(model: Model[T], pieces: Pieces, adapted: Weight, base: Weight) -> bool:
    """Whether the tensors for a weight with a trained adapter are seen to include an adapter's change already.

    `save_weights` marks such tensors. They are accepted if they equal the base, as when a second adapter was started
    from merged weights. A tensor with no mark counts as merged if it is much nearer to the weight than to its base.
    """
    leaves = jax.tree.leaves([source.leaf for source in Reader(model.sites).sources(adapted.site)])
    has_numbers = not any(isinstance(x, jax.ShapeDtypeStruct | Tracer) for x in leaves)
    readers = [(weight, Values(model.sites)) for weight in (base, adapted)]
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


def abstract_factors(model: Model[T]) -> list[Site]:
    adapters = (parts for site, parts in model.parts.items() if has_formula(site.leaf, Lora))
    return [parts[name] for parts in adapters for name in "ab" if is_abstract(parts[name].leaf)]


def initial_factor(factor: Site, key: jax.Array) -> jax.Array:
    """The numbers that `hp.lora` would give this factor."""
    assert factor.owner is not None
    leaf = factor.owner.leaf
    rank = leaf.fn.rank(leaf.shape, leaf.parts["a"].shape)
    factors = initial_factors(adapter_axes(leaf), leaf, rank, key_for(key, factor.owner.path))
    return factors[factor.path[-1]].astype(factor.leaf.dtype)


def untrained_doras(model: Model[T], loaded: set[Site]) -> Flags:
    """For each DoRA weight that gets a new base and no new length, whether it is untrained. An abstract one is."""

    def flag(site: Site) -> jax.Array | bool:
        length, b = (site.leaf.parts[name] for name in ("length", "b"))
        if is_abstract(length) or is_abstract(b):
            return True
        if any(is_abstract(source.leaf) for source in Reader(model.sites).sources(site)):
            return ~b.value.any()
        return is_untrained(Reader(model.sites), site)

    return {
        site.path: flag(site)
        for site, parts in model.parts.items()
        if has_formula(site.leaf, Lora) and "length" in parts and parts["length"] not in loaded
        if model.destination(site) in loaded or model.destination(site).is_tie
    }


def with_starting_lengths(tree: T, untrained: Flags) -> T:
    """Give untrained DoRA adapters the lengths of their new bases. With the old lengths they would rescale those."""
    model, loader = Model(tree), Loader()
    owners = {parts["length"]: site for site, parts in model.parts.items() if site.path in untrained}

    def restarted(length: Site) -> object:
        new, flag = length_at_start(Reader(model.sites), owners[length]), untrained[owners[length].path]
        new = new if flag is True else jnp.where(flag, new, length.leaf.value)
        return put_value(loader, length.leaf, new.astype(length.leaf.dtype))

    return loader.run(lambda: model.sites.map(restarted, owners))
