"""`lora`: putting low-rank adapters on the weights of a tree."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.tracing import Tracer
from .._jax.types import T
from .._param import Derived, Param, like, pattern_of
from .._specialize.uses import Use
from .._trees import frameworks, selection
from .._trees.reading import Reader
from .._trees.sites import Site, Sites, Where
from ..derived._lora import Lora, WeightAxes, adapter, initial_factors, key_for, unpruned_entries
from ..derived._quantized import Quantized
from .axes import Stated, agreed_use, is_table, traced_uses


def lora(
    tree: T,
    where: Where = None,
    *,
    rank: int,
    key: jax.Array,
    used_by: Callable[[T], object] | None = None,
    alpha: float | None = None,
    dora: bool = False,
    in_axes: int | Sequence[int] | None = None,
    stacked: int | Sequence[int] | None = None,
) -> T:
    """Return `tree` with each selected weight as `base + alpha / rank * a @ b`. Other leaves stay as they were.

    `base` is the weight, frozen. `a` (inputs by rank) is random and `b` (rank by outputs) is zero, so the model starts
    equal to the base. Both are float32 or wider, and are sharded as the weight is. It goes before or after
    `hp.quantize`, but before it if the weight is pruned.

    A weight that is already pruned gets a further part, `mask`, and keeps its zeros. The mask takes two bytes for each
    weight, and products with such an adapter need the merged weight. Under `jit`, any weight with a mask gets that
    part, since its zeros are found only when the program runs. The numbers are the same.

    Args:
        tree: the parameters, or only their shapes.
        where: the weights to adapt. With `used_by`, None means those of all matrix products and convolutions, but no
            table that is looked up, and no tie, which follows its target.
        rank: the size that the two factors share.
        key: for `a`.
        used_by: a function of the tree that returns the model's loss or its outputs. It is traced on plain arrays, and
            never run. A weight's inputs are the axes that a product sums over. Its layers are those that a loop, an
            index, `vmap` or a batch of products runs over. A weight is followed through any move and through arithmetic
            with constants and other weights, but not through a sum with a whole array that is no weight. A table that
            is read by a one-hot product counts as a matrix.
        alpha: `rank` by default.
        dora: also train the `length` of each output's weights, with the gradient that PEFT's DoRA has.
        in_axes: the weight's input axes, counted with those of the layers. Without `used_by` the default is all but
            the last, as in Flax and Haiku. Pass -1 for PyTorch's and Equinox's layout.
        stacked: how many leading axes are layers, or a tuple of the axes that are. Each layer gets its own factors.

    Returns:
        A new tree, which shares the memory of the weights.

    >>> params = {"w": jnp.ones((5, 3, 4)), "scale": jnp.ones(3)}
    >>> params = hp.lora(params, rank=2, key=jax.random.key(0), used_by=lambda p: p["w"][0] @ jnp.ones(4) * p["scale"])
    >>> print({name: part.shape for name, part in params["w"].parts.items()})
    {'a': (5, 4, 2), 'b': (5, 2, 3), 'base': (5, 3, 4)}
    """
    sites, stated = Sites(tree), Stated(in_axes, stacked)
    chosen = selection.weights(sites, where)
    uses: dict[Hashable, list[Use]] = {}
    if used_by is not None:
        chosen, uses = _used(sites, chosen, where is None, used_by)

    def adapted(site: Site) -> Derived:
        _check(site, rank, alpha)
        weight = site.leaf if isinstance(site.leaf, Derived) else site.param
        if used_by is None or weight.ndim < 2:
            axes, inputs_from = stated.axes(weight.shape), "default" if in_axes is None else "given"
        else:
            use = agreed_use(uses[site.view], weight.shape, stated)
            axes, inputs_from = WeightAxes.of(weight.ndim, use.layers, use.inputs), use.kind
            if is_table(uses[site.view]) and any(each.kind == "product" for each in uses[site.view]):
                inputs_from = "lookup and product"
        formula = Lora.along(axes, rank if alpha is None else alpha, inputs_from, used_by is None and stacked is None)
        parts: dict[str, Any] = initial_factors(axes, weight, rank, key_for(key, site.path))
        if (kept := _unpruned(site, sites)) is not None:
            parts["mask"] = kept.astype(jnp.bfloat16)
        if dora and isinstance(value := Reader(sites).value(site), jax.ShapeDtypeStruct):
            parts["length"] = jax.ShapeDtypeStruct(axes.length_shape(weight.shape), parts["a"].dtype)
        elif dora:
            parts["length"] = formula.starting_length(base=jnp.asarray(value), **parts)
        return adapter(formula, weight, parts)

    return frameworks.linked(sites.map(adapted, chosen))


def _used(
    sites: Sites[T], selected: list[Site], choose: bool, model: Callable[[T], object]
) -> tuple[list[Site], dict[Hashable, list[Use]]]:
    """The weights to adapt, and their uses. With `choose`, they are those that `model` multiplies by."""
    # The weights that are not selected are traced too, as they tell the activations from the constants.
    owners = {owner for site in selected for owner in site.owners}
    others = [site for site in sites.weights if not site.is_tie and site not in owners]
    uses = traced_uses(sites, [x for x in (others if choose else selected + others) if np.ndim(x.leaf) > 1], model)
    if not choose:
        return selected, uses
    if not (chosen := [site for site in others if uses.get(site.view) and not is_table(uses[site.view])]):
        raise ValueError(
            "no result of used_by depends on a matrix product or a convolution with a weight of the tree. It must "
            "compute with the tree that it is given, and return the loss or the outputs."
        )
    return chosen, uses


def _check(site: Site, rank: int, alpha: float | None) -> None:
    if not isinstance(rank, numbers.Integral) or isinstance(rank, bool) or rank < 1:
        raise ValueError(f"rank={rank!r}, but an adapter's rank is a whole number of at least 1.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and math.isfinite(alpha) and alpha):
        raise ValueError(f"alpha={alpha!r}, but it must be a finite number other than zero, or None for the rank.")
    if any(isinstance(each.leaf.fn, Lora) for each in (*site.owners, *Sites(site.leaf).derived)):
        raise ValueError("this weight is adapted already. Leave it out of `where`, or call hp.merge on it first.")


def _unpruned(site: Site, sites: Sites[T]) -> jax.Array | None:
    """False where the weight is pruned, which is masked out and zero. None if it is known to be so nowhere."""
    if site.is_tie and any(other.path == site.tied_to for other in (*sites.parameters, *sites.derived)):
        kept = _unpruned(Reader(sites).target(site), sites)
        return None if kept is None else site.leaf.fn.apply(kept.astype(jnp.float32)) != 0
    param = site.leaf
    if isinstance(param, Derived) and isinstance(param.fn, Quantized) and param.fn.was_pruned:
        raise ValueError(
            "this weight was pruned, and hp.quantize has dropped its mask, so an adapter would fill its zeros. Call "
            "hp.lora before hp.quantize. If the zeros may fill, first remove the mask: hp.wrap(tree, where, mask=None)."
        )
    if not isinstance(param, Param) or param.mask is None:
        return None
    if isinstance(like(param), jax.ShapeDtypeStruct):
        pattern = pattern_of(param)
        if pattern is not None and sum(size > 1 for size in pattern.shape) > 1:  # one of layers or rows only holds them
            raise ValueError(
                "this weight has a mask but no values, so its adapter cannot know which zeros to keep. Load the "
                "weights first, or call hp.lora under jax.eval_shape if only the shapes of the result are needed."
            )
        return None
    kept = unpruned_entries(param)
    return kept if isinstance(kept, Tracer) or not kept.all() else None
