"""The source of `load_weights` as named tensors, whether it is a tree in memory, our checkpoint or another file.

A Derived in the source is loaded by its parts if the tree has the same parts there, and otherwise as its value.
"""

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
from ..._trees.sites import Site
from ..._trees.walk import Keys, unboxed
from ...derived import Quantized
from .. import errors, pytrees, reader
from ..checkpoints import manifest
from ..checkpoints.manifest import Node
from ..tensors import DTYPES, Array, Tensor, tensor_of
from .matching import Matcher
from .model import Model, has_formula, has_trained_adapter
from .names import dotted
from .quantized.detection import dequantized
from .quantized.tensor import NativeTensor
from .save import MERGED

Named = Iterator[tuple[str, Tensor]]


@contextlib.contextmanager
def added(matcher: Matcher[T], source: Any) -> Iterator[None]:
    """Add all tensors of a tree or a path to `matcher`. The files stay open in the block."""
    if not reader.is_path(source):
        _add(matcher, _of_tree(matcher, source), None)
        yield
        return
    path = reader.local_path(source)
    with errors.loading(repr(path)), reader.opened(path) as files:
        _add(matcher, _of_files(matcher, files), files.paths[0].parent)
        yield


def _add(matcher: Matcher[T], found: Named, folder: Path | None) -> None:
    path_of = matcher.model.layout.path
    is_skipped, has_place = (lambda name: path_of(name) is None), (lambda name: _site_for(matcher, name) is not None)
    for name, tensor in dequantized(list(found), folder, is_skipped, has_place):
        matcher.add(name, tensor, path_of(name))


def _of_files(matcher: Matcher[T], files: reader.OpenFiles) -> Named:
    if (checkpoint := manifest.from_files(files)) is None:
        merged = set(files.metadata.get(MERGED, "").splitlines())
        return ((name, dataclasses.replace(x, is_merged=name in merged)) for name, x in files.tensors.items())
    checkpoint.refuse_delta()

    def below(node: Node, keys: Keys) -> Named:
        """The values in one of our checkpoints. Its masks, raw numbers and random keys are left out."""
        if "tensor" in node and "key" not in node:
            tensor = checkpoint.tensors[node["tensor"]]
            yield _paths.join(keys), dataclasses.replace(tensor, is_weakly_typed=node.get("form") == "python")
        if "fn" in node and node["children"]:
            parts = {key: checkpoint.tensors[x["tensor"]] for key, x in manifest.children(node) if "tensor" in x}
            if (
                node["fn"].get("name") == Quantized.name
                and parts
                and _takes_quantized_whole(matcher, _paths.join(keys))
            ):
                yield _paths.join(keys), NativeTensor.of(formula.decode(node["fn"]), parts)
                return
            _compare_functions(matcher, _paths.join(keys), node["fn"])
        for key, child in manifest.children(node):
            yield from below(child, (*keys, key))

    return below(checkpoint.tree, ())


def _of_tree(matcher: Matcher[T], tree: object) -> Named:
    @functools.cache
    def model() -> Model[object]:  # only a source that has a Derived needs it
        return Model(tree)

    def whole(name: str) -> Named:
        site = model().find(name)[0][0].site
        if not _is_same_tie(matcher, site):  # such a tie has no numbers, and follows its target in both trees
            is_merged = has_trained_adapter(model().untied(site).leaf)
            leaf = site.leaf
            yield (
                name,
                Tensor(leaf.dtype.name, leaf.shape, lambda: Reader(model().sites).value(site), is_merged=is_merged),
            )

    def below(node: object, keys: Keys) -> Named:
        content, name = unboxed(node)[0], _paths.join(keys)
        level = pytrees.branch(content)
        if isinstance(content, Derived):
            if isinstance(content.fn, Quantized) and _takes_quantized_whole(matcher, name):
                with _paths.at(name):
                    parts = {key: _as_tensor(part) for key, part in content.parts.items()}
                yield name, NativeTensor.of(content.fn, parts)
                return
            target = getattr(_site_for(matcher, name), "leaf", None)
            if not (content.parts and isinstance(target, Derived) and target.parts.keys() == content.parts.keys()):
                yield from whole(name)
                return
            _compare_functions(matcher, name, formula.encode(content.fn))
        # Nested lists at the path of a weight are one array.
        if level is not None and not (_is_numbers(content) and _site_for(matcher, name)):
            for key, child in level.children:
                yield from below(child, (*keys, key))
        elif pytrees.external_text(content) is None and (not isinstance(content, str) or _site_for(matcher, name)):
            with _paths.at(name):
                tensor = _as_tensor(content)
            yield name, tensor

    return below(tree, ())


def _takes_quantized_whole(matcher: Matcher[T], name: str) -> bool:
    """Whether the source's `hp.quantize` weight is added as one tensor. Its parts go only to another such weight."""
    if (site := _site_for(matcher, name)) is not None:
        return matcher.keep_quantized or not has_formula(site.leaf, Quantized)
    codes = _site_for(matcher, f"{name}/codes")
    return not codes.must_stay_frozen if codes else False


def _site_for(matcher: Matcher[T], name: str) -> Site | None:
    """The site in the tree that the source's `name` is mapped to, or None."""
    with contextlib.suppress(LookupError):  # `rename` may know only the names below this one
        path = matcher.model.layout.path(name)
        return None if path is None else matcher.model.find(path)[0][0].site
    return None


def _is_same_tie(matcher: Matcher[T], theirs: Site) -> bool:
    """Whether the tree has a tie in the same place as this one of the source, with the same function and target."""
    ours = _site_for(matcher, theirs.path) if theirs.is_tie else None
    if ours is None or not ours.is_tie or ours.leaf.fn.fn != theirs.leaf.fn.fn:
        return False
    target = _site_for(matcher, theirs.tied_to)
    return target is not None and dotted(target.path) == dotted(ours.tied_to)


def _compare_functions(matcher: Matcher[T], name: str, encoded: Node) -> None:
    """Note a problem if the source's parts belong to another function. The user's own functions cannot be compared."""
    site = _site_for(matcher, name)
    if site is None or not isinstance(site.leaf, Derived) or not isinstance(ours := site.leaf.fn, formula.Formula):
        return
    theirs = encoded["own"] if "own" in encoded else formula.decode(encoded, ours)
    if theirs != ours:
        matcher.loader.problems.append(
            f"at {name!r}: the source's parts are those of {theirs}, but the tree has {ours}. "
            "Give the tree the same options, or use hp.load, which takes them from the file."
        )


def _is_numbers(content: Any) -> bool:
    """Whether `content` is nested lists of numbers."""
    return type(content) in (list, tuple) and all(
        isinstance(x, pytrees.NUMBERS + pytrees.ARRAYS) or _is_numbers(x) for x in content
    )


def _as_tensor(leaf: Any) -> Tensor:
    if pytrees.is_abstract(leaf):
        raise TypeError("the source has only a shape here, and no numbers. The tree comes first, and then the source.")
    if isinstance(leaf, Param | jax.Array) or refs_of(leaf):
        return Tensor(leaf.dtype.name, leaf.shape, lambda: leaf[...] if isinstance(leaf, jax.Ref) else read(leaf))
    is_number = all(type(x) in pytrees.NUMBERS for x in jax.tree.leaves(leaf))
    may_be_traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(leaf))
    array: Array = jnp.asarray(leaf) if may_be_traced else np.asarray(read(leaf)).view()
    if array.dtype.name not in DTYPES:
        raise TypeError(f"the source has a {type(leaf).__name__} of {array.dtype} here. Pass an array of numbers.")
    if isinstance(array, np.ndarray):
        array.flags.writeable = False  # the loader then copies it, as its owner may edit it later
    return tensor_of(array, is_weakly_typed=is_number)
