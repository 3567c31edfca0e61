"""The source of `load_weights` as named tensors, whether it is a tree in memory or a file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arraylike import read
from ..._jax.types import T
from ..._param import Derived, Param, refs_of
from ..._rules import formula
from ..._trees import paths as _paths
from ..._trees.reading import Reader
from ..._trees.sites import Site, Sites
from ..._trees.walk import Keys, unboxed
from ...derived import Quantized
from .. import errors, pytrees, reader
from ..checkpoints import manifest
from ..checkpoints.manifest import Node
from ..tensors import DTYPES, Array, Tensor
from . import quantized
from .layout import dotted
from .matching import Loader
from .model import Links, has_formula, has_trained_adapter
from .save import MERGED

Named = Iterator[tuple[str, Tensor]]


@contextlib.contextmanager
def offered(loader: Loader[T], source: Any) -> Iterator[None]:
    """Offer all that `source` holds to `loader`. Its files stay open in the block."""
    with contextlib.ExitStack() as stack:
        if reader.is_path(source):
            path = reader.local_path(source)
            stack.enter_context(errors.loading(repr(path)))
            opened = stack.enter_context(reader.opened(path))
            found, folder = _of_file(loader, opened), opened.files[0].parent
        else:
            found, folder = _of_tree(loader, source), None
        for name, tensor in _dequantized(loader, found, folder):
            loader.offer(name, tensor)
        yield


def _of_file(loader: Loader[T], source: reader.Source) -> Named:
    if (checkpoint := manifest.of_source(source)) is None:
        merged = set(source.metadata.get(MERGED, "").splitlines())
        return ((name, dataclasses.replace(x, is_merged=name in merged)) for name, x in source.tensors.items())
    checkpoint.refuse_delta()

    def below(node: Node, keys: Keys) -> Named:
        """A file that `save` wrote has masks, raw numbers and random keys too, which are no values."""
        if "tensor" in node and "key" not in node:
            tensor = checkpoint.tensors[node["tensor"]]
            yield _paths.join(keys), dataclasses.replace(tensor, is_weakly_typed=node.get("form") == "python")
        if "fn" in node and node["children"]:
            parts = {key: checkpoint.tensors[x["tensor"]] for key, x in manifest.children(node) if "tensor" in x}
            if node["fn"].get("name") == Quantized.name and parts and _wants_whole(loader, _paths.join(keys)):
                yield _paths.join(keys), quantized.OwnTensor.of(formula.decode(node["fn"]), parts)
                return
            _compare_functions(loader, _paths.join(keys), node["fn"])
        for key, child in manifest.children(node):
            yield from below(child, (*keys, key))

    return below(checkpoint.tree, ())


def _of_tree(loader: Loader[T], tree: object) -> Named:
    @functools.cache
    def derived() -> tuple[Sites[object], dict[str, Site], Links]:
        sites = Sites(tree)
        return sites, {site.path: site for site in sites.derived}, Links(sites)

    def whole(name: str) -> Named:
        sites, by_path, links = derived()
        site = by_path[name]
        if not _is_same_tie(loader, site):  # a tie has no numbers, and follows its target in both trees
            is_merged = has_trained_adapter(links.untied(site).leaf)
            leaf = site.leaf
            yield name, Tensor(leaf.dtype.name, leaf.shape, lambda: Reader(sites).value(site), is_merged=is_merged)

    def below(node: object, keys: Keys) -> Named:
        content, name = unboxed(node)[0], _paths.join(keys)
        level = pytrees.branch(content)
        if isinstance(content, Derived):
            if isinstance(content.fn, Quantized) and _wants_whole(loader, name):
                with _paths.at(name):
                    parts = {key: _as_tensor(part) for key, part in content.parts.items()}
                yield name, quantized.OwnTensor.of(content.fn, parts)
                return
            target = getattr(_site_for(loader, name), "leaf", None)
            if not (content.parts and isinstance(target, Derived) and target.parts.keys() == content.parts.keys()):
                yield from whole(name)
                return
            _compare_functions(loader, name, formula.encode(content.fn))
        # Nested lists at the path of a weight are one array.
        if level is not None and not (_is_numbers(content) and _site_for(loader, name)):
            for key, child in level.children:
                yield from below(child, (*keys, key))
        elif pytrees.external_text(content) is None and (not isinstance(content, str) or _site_for(loader, name)):
            with _paths.at(name):
                tensor = _as_tensor(content)
            yield name, tensor

    return below(tree, ())


def _dequantized(loader: Loader[T], found: Named, folder: Path | None) -> Named:
    def is_skipped(name: str) -> bool:
        return loader.layout.path(name) is None

    return quantized.dequantized(list(found), folder, is_skipped, lambda name: _site_for(loader, name) is not None)


def _wants_whole(loader: Loader[T], name: str) -> bool:
    """Whether a weight that `hp.quantize` made is offered as one tensor. Its parts go only to another such weight."""
    if (site := _site_for(loader, name)) is not None:
        return loader.keep is not None or not has_formula(site.leaf, Quantized)
    codes = _site_for(loader, f"{name}/codes")
    return not codes.must_stay_frozen if codes else False


def _site_for(loader: Loader[T], name: str) -> Site | None:
    """Where the source's `name` goes in the tree that is loaded."""
    with contextlib.suppress(LookupError):  # `rename` may know only the names below this one
        path = loader.layout.path(name)
        return None if path is None else loader.find(path)[0][0].site
    return None


def _is_same_tie(loader: Loader[T], theirs: Site) -> bool:
    ours = _site_for(loader, theirs.path) if theirs.is_tie else None
    if ours is None or not ours.is_tie or ours.leaf.fn.fn != theirs.leaf.fn.fn:
        return False
    target = _site_for(loader, theirs.tied_to)
    return target is not None and dotted(target.path) == dotted(ours.tied_to)


def _compare_functions(loader: Loader[T], name: str, encoded: Node) -> None:
    """Parts mean the same only under the same function. The user's own cannot be compared."""
    site = _site_for(loader, name)
    if site is None or not isinstance(site.leaf, Derived) or not isinstance(ours := site.leaf.fn, formula.Formula):
        return
    theirs = encoded["own"] if "own" in encoded else formula.decode(encoded, ours)
    if theirs != ours:
        loader.problems.append(
            f"at {name!r}: the source's parts are those of {theirs}, but the tree has {ours}. "
            "Give the tree the same options, or use hp.load, which takes them from the file."
        )


def _is_numbers(content: Any) -> bool:
    return type(content) in (list, tuple) and all(
        isinstance(x, pytrees.NUMBERS + pytrees.ARRAYS) or _is_numbers(x) for x in content
    )


def _as_tensor(leaf: Any) -> Tensor:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(leaf)):
        raise TypeError("the source has only a shape here, and no numbers. The tree comes first, and then the source.")
    if isinstance(leaf, Param | jax.Array) or refs_of(leaf):
        return Tensor(leaf.dtype.name, leaf.shape, lambda: leaf[...] if isinstance(leaf, jax.Ref) else read(leaf))
    is_number = all(type(x) in pytrees.NUMBERS for x in jax.tree.leaves(leaf))
    may_be_traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(leaf))
    array: Array = jnp.asarray(leaf) if may_be_traced else np.asarray(read(leaf)).view()
    if array.dtype.name not in DTYPES:
        raise TypeError(f"the source has a {type(leaf).__name__} of {array.dtype} here. Pass an array of numbers.")
    if isinstance(array, np.ndarray):
        array.flags.writeable = False  # so it is copied, since its owner may edit it later
    return Tensor(array.dtype.name, array.shape, lambda: array, is_weakly_typed=is_number)
