"""Hypothesis strategies. Each shrinks towards the plainest case: a trainable float32 scalar with array storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from .. import _extras, _storage
from .._jax.types import Shape
from .._param import Param, StorageName
from .._rules.rules import Rules

_extras.require("hypothesis", "testing")

from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

_SHAPES = st_numpy.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)

# Quarters are exact in every dtype, and far from overflow.
_NUMBERS = st.integers(-8, 8).map(lambda n: n / 4)


def _all_dtypes() -> list[Any]:
    wide = [jnp.float64, jnp.complex128] if jax.dtypes.canonicalize_dtype(float) == np.float64 else []
    return [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64, *wide]


@st.composite
def masks(draw: st.DrawFn, shape: Shape) -> np.ndarray:
    """Masks that are scalar, partly broadcast or whole, and from all-True to all-False.

    Args:
        shape: the shape that they broadcast to.

    Returns:
        A strategy for NumPy arrays of booleans.
    """
    rank = draw(st.integers(0, len(shape)))
    mask_shape = tuple(size if draw(st.booleans()) else 1 for size in shape[len(shape) - rank :])
    return np.asarray(~draw(st_numpy.arrays(bool, mask_shape)))


@st.composite
def params(
    draw: st.DrawFn,
    shape: Shape | st.SearchStrategy[Shape] = _SHAPES,
    *,
    dtypes: Sequence[Any] | None = None,
    storages: Sequence[str] = _storage.NAMES,
    elements: st.SearchStrategy[float] = _NUMBERS,
) -> Param:
    """Params that are free, frozen or masked, statically or dynamically.

    Args:
        shape: a shape or a strategy. By default up to three axes of 0 to 4 entries.
        dtypes: by default all that JAX trains in, the 64-bit ones if they are enabled.
        storages: by default all. Leave "ref" out if the Param is to be an argument of `jax.grad`.
        elements: the numbers. By default multiples of 1/4 between -2 and 2.

    Returns:
        A strategy for Params.

    >>> import hypothesis, hijax_params.testing
    >>> hypothesis.find(hijax_params.testing.params(), lambda p: p.frozen)
    Param(0., dtype=float32, frozen=True)
    """
    shape = draw(shape) if isinstance(shape, st.SearchStrategy) else tuple(shape)
    dtype = np.dtype(draw(st.sampled_from(_all_dtypes() if dtypes is None else dtypes)))
    numbers = st_numpy.arrays(np.float64, shape, elements=elements)
    value = draw(numbers) + 1j * draw(numbers) if dtype.kind == "c" else draw(numbers)
    storage = draw(st.sampled_from(storages))
    needs_mask = _storage.storage_for(Rules.of(storage)).packs_trainable
    return Param(
        np.asarray(value).astype(dtype),
        frozen=draw(st.booleans()),
        mask=draw(masks(shape) if needs_mask else st.none() | masks(shape)),
        dynamic_mask=_storage.takes_dynamic_masks(storage) and draw(st.booleans()),
        storage=cast(StorageName, storage),
    )


def trees(leaves: st.SearchStrategy[Any] | None = None, *, max_leaves: int = 5) -> st.SearchStrategy[Any]:
    """Nests of dicts, lists and tuples, with at least one leaf.

    Args:
        leaves: a strategy for the leaves. By default they are Params and bare arrays.
        max_leaves: the most leaves in one tree.

    Returns:
        A strategy for trees.
    """
    if leaves is None:
        leaves = params() | params(storages=["array"]).map(lambda param: param.value)

    def nests(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        lists = st.lists(children, min_size=1, max_size=3)
        return st.dictionaries(st.sampled_from("abcde"), children, min_size=1, max_size=3) | lists | lists.map(tuple)

    return st.recursive(leaves, nests, max_leaves=max_leaves)
