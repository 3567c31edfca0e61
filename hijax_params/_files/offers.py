"""The source of `load_weights` as named tensors, whether it is a tree in memory or a checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arraylike import read
from .._param import Derived, Param, refs_of
from .._rules import formula
from .._trees import paths as _paths
from .._trees.reading import Reader
from .._trees.sites import Sites
from .._trees.walk import Keys, unboxed
from . import manifest
from . import nodes as kinds
from .manifest import Node
from .sources import Source
from .tensors import DTYPES, Array, Tensor

Offers = Iterator[tuple[str, Tensor | Node]]  # a Derived that comes as its parts offers its encoded function too


def of_file(source: Source) -> Offers:
    """A file that `save` wrote has masks, raw numbers and random keys too, which are no values."""
    if source.manifest is None:
        return iter(source.tensors.items())
    source.refuse_delta()

    def below(node: Node, keys: Keys) -> Offers:
        if "tensor" in node and "key" not in node:
            tensor = source.tensors[node["tensor"]]
            yield _paths.join(keys), Tensor(tensor.dtype, tensor.shape, tensor.fetch, node.get("form") == "python")
        if "fn" in node and node["children"]:
            yield _paths.join(keys), node["fn"]
        for key, child in manifest.children(node):
            yield from below(child, (*keys, key))

    return below(source.manifest["tree"], ())


def of_tree(tree: object, leaf_at: Callable[[str], object]) -> Offers:
    """`leaf_at(name)` is what the target has there, or None."""

    @functools.cache
    def derived() -> tuple[Sites[object], dict[str, Any]]:
        sites = Sites(tree)
        return sites, {site.path: site for site in sites.derived}

    def below(node: object, keys: Keys) -> Offers:
        content, name = unboxed(node)[0], _paths.join(keys)
        level = kinds.branch(content)
        if isinstance(content, Derived):
            target = leaf_at(name)
            if not (content.parts and isinstance(target, Derived) and target.parts.keys() == content.parts.keys()):
                yield (
                    name,
                    Tensor(content.dtype.name, content.shape, lambda: Reader(derived()[0]).value(derived()[1][name])),
                )
                return
            yield name, formula.encode(content.fn)
        # Nested lists at the path of a weight are one array.
        if level is not None and not (_is_numbers(content) and leaf_at(name) is not None):
            for key, child in level.children:
                yield from below(child, (*keys, key))
        elif kinds.external_text(content) is None and not (isinstance(content, str) and leaf_at(name) is None):
            with _paths.at(name):
                tensor = _as_tensor(content)
            yield name, tensor

    return below(tree, ())


def _is_numbers(content: Any) -> bool:
    return type(content) in (list, tuple) and all(
        isinstance(x, kinds.NUMBERS + kinds.ARRAYS) or _is_numbers(x) for x in content
    )


def _as_tensor(leaf: Any) -> Tensor:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(leaf)):
        raise TypeError("the source has only a shape here, and no numbers. The tree comes first, and then the source.")
    if isinstance(leaf, Param | jax.Array) or refs_of(leaf):
        return Tensor(leaf.dtype.name, leaf.shape, lambda: leaf[...] if isinstance(leaf, jax.Ref) else read(leaf))
    is_number = all(type(x) in kinds.NUMBERS for x in jax.tree.leaves(leaf))
    may_be_traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(leaf))
    array: Array = jnp.asarray(leaf) if may_be_traced else np.asarray(read(leaf)).view()
    if array.dtype.name not in DTYPES:
        raise TypeError(f"the source has a {type(leaf).__name__} of {array.dtype} here. Pass an array of numbers.")
    if isinstance(array, np.ndarray):
        array.flags.writeable = False  # so it is copied, since its owner may edit it later
    return Tensor(array.dtype.name, array.shape, lambda: array, is_number)
