"""`quantize`: replacing the weights of a tree with quantized ones."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.tracing import Tracer
from .._jax.types import Shape, T
from .._param import Derived, Param, Tie, like, refs_of, rules_of, with_parts
from .._trees import frameworks, selection
from .._trees.reading import Reader
from .._trees.sites import Site, Sites, Where
from ._codes import codes_named, is_small_float
from ._lora import Lora, is_untrained, length_at_start, unpruned_entries
from ._quantized import Quantized, frozen_parts


def quantize(
    tree: T, where: Where, *, dtype: DTypeLike = jnp.int8, block: int = 32, stacked: int | Sequence[int] = 0
) -> T:
    """Return `tree` with each selected weight as frozen 8-bit or 4-bit codes, with a scale for each block of them.

    A quantized weight reads in the dtype that it had, and keeps no other rule. Of an adapted weight, the base is
    quantized. Blocks run along the last axis, or along the one before if the last is under half a block and shorter.

    NaN and inf are refused. A quantized weight cannot be released, but `hp.merge` makes it an ordinary frozen Param.
    `hp.freeze(tree, dtype=)` changes the dtype that it reads in. The mask of a pruned weight is dropped, so adapt such
    a weight first. `hp.lora` refuses it afterwards.

    Args:
        tree: any tree of weights, which may be abstract.
        where: which weights to quantize, as for `hp.wrap`.
        dtype: `jnp.int8`, `jnp.int4`, `"nf4"`, or a signed 8-bit or 4-bit float such as `jnp.float8_e4m3fn`.
        block: how many weights share a scale. For `jnp.int4` and `"nf4"` it is even, and at most 256.
        stacked: the axes of layers, along which no block may run, or how many leading axes are layers. It matters
            only if one of a weight's last two axes is such an axis.

    Returns:
        A tree like `tree`, with a `Derived` for each selected weight.

    >>> tree = hp.quantize({"w": jnp.linspace(-1, 1, 64).reshape(2, 32)}, "w", dtype="nf4")
    >>> print(tree["w"].dtype, tree["w"][0, 0], hp.summary(tree).nbytes)
    float32 -1.0 38
    """
    name = _checked_name(dtype)
    if not isinstance(block, numbers.Integral) or block < 1:
        raise ValueError(f"block={block!r}, but it is the number of weights that share a scale: 1 or more.")
    if not codes_named(name).allows(block):
        raise ValueError(f"block={block}, but two {name} codes share a byte. Pass an even number up to 256.")

    def quantized(weight: Param | Derived, path: str) -> Derived:
        if isinstance(weight, Derived):
            if isinstance(weight.fn, Lora):
                parts = Sites(weight).map(lambda site: site.leaf, ()).parts
                return with_parts(weight.fn, parts | {"base": quantized(weight.parts["base"], path)})
            if isinstance(weight.fn, Tie):  # it follows its target
                return weight
            what = "quantized already" if isinstance(weight.fn, Quantized) else "computed from parts"
            raise ValueError(f"this weight is {what}. Leave it out of `where`, or call hp.merge on it first.")
        if not weight.ndim or jnp.issubdtype(weight.dtype, jnp.complexfloating):
            raise ValueError(f"a {weight.dtype} of shape {weight.shape} cannot be quantized. Select real arrays only.")
        formula = Quantized.along(_block_axis(weight.shape, block, stacked), weight, name, int(block))
        formula = dataclasses.replace(formula, was_pruned=_is_pruned(weight))
        return frozen_parts(formula, formula.parts_for(weight.value, path), in_place=bool(refs_of(weight)))

    def at_site(site: Site) -> Derived:
        if site.must_stay_frozen:
            raise ValueError("this is a part of a weight that is quantized already. Leave it out of `where`.")
        return quantized(site.leaf if isinstance(site.leaf, Derived) else site.param, site.path)

    sites = Sites(tree)
    chosen = selection.weights(sites, where)
    return frameworks.linked(_with_new_lengths(sites, set(chosen), sites.map(at_site, chosen)))


def _is_pruned(weight: Param) -> bool:
    """Whether an entry is masked out and zero. Without numbers, only what pruning has recorded is known."""
    if weight.mask is None or isinstance(weight.raw, Tracer | jax.ShapeDtypeStruct):
        return rules_of(weight).is_pruned
    with jax.ensure_compile_time_eval():
        return not unpruned_entries(weight).all()


def _with_new_lengths(before: Sites[T], chosen: set[Site], tree: T) -> T:
    """`tree`, in which an untrained DoRA has the lengths of its rounded base. With the old ones it would rescale it."""
    old, untrained = Reader(before), {}
    for site in (x for x in before.derived if isinstance(x.leaf.fn, Lora) and "length" in x.leaf.parts):
        sources = old.sources(site)
        has_numbers = not any(isinstance(like(x.param), jax.ShapeDtypeStruct) for x in sources)
        if has_numbers and any(not chosen.isdisjoint((x, *x.owners)) for x in sources):
            untrained[old.part(site, "length").path] = is_untrained(old, site)
    if not untrained:
        return tree
    sites = Sites(tree)

    def restarted(site: Site) -> Param:
        assert site.owner is not None
        new = length_at_start(Reader(sites), site.owner)
        return site.param.replace(jnp.where(untrained[site.path], new, site.param.value))

    return sites.map(restarted, [site for site in sites.parameters if site.path in untrained])


def _checked_name(dtype: DTypeLike) -> str:
    if isinstance(dtype, str) and dtype == "nf4":
        return dtype
    with contextlib.suppress(TypeError):
        if (dtype := jnp.dtype(dtype)).name in ("int8", "int4") or is_small_float(dtype):
            return dtype.name
    raise TypeError(
        f'dtype={dtype} is no kind of code. Pass jnp.int8, jnp.int4, "nf4", or a signed 8-bit or 4-bit float. '
        "For half precision, use hp.freeze(..., dtype=)."
    )


def _block_axis(shape: Shape, block: int, stacked: int | Sequence[int]) -> int:
    """Counted from the end. A short last axis would give each few weights a scale, so the one before it is taken."""
    layers = range(stacked) if isinstance(stacked, int | np.integer) else stacked
    every = range(-len(shape), 0)
    is_valid = isinstance(layers, Sequence) and all(axis in range(-len(shape), len(shape)) for axis in layers)
    free = [axis for axis in every if axis not in [every[layer] for layer in layers]] if is_valid else []
    if not free or (isinstance(stacked, int | np.integer) and stacked < 0):
        raise ValueError(
            f"stacked={stacked!r} does not fit the shape {shape}. Pass the number of leading axes that are layers, "
            "or a tuple of such axes, and leave one axis for the blocks."
        )
    is_narrow = len(free) > 1 and shape[free[-1]] < min(block / 2, shape[free[-2]])
    return free[-2] if is_narrow else free[-1]
