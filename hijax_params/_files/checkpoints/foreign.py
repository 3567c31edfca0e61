"""A safetensors file that another tool wrote: the manifest that it would have had.

Its nodes are marked "foreign", which no stored manifest can be, so that the rules of `like` stay.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping

import numpy as np

from ..._jax import tracing
from ..._param import Derived, Param
from ..._trees.frameworks import load_backends
from ..._trees.paths import join
from ..._trees.walk import Keys, unboxed
from .. import nodes as kinds
from ..layout import Layout
from ..loader import Loader
from ..manifest import Node
from ..tensors import Tensor, fits_jax
from .restore import restore


def restore_foreign(tensors: Mapping[str, Tensor], like: object) -> object:
    if like is None:
        return restore({"kind": "dict", "children": [[n, _array(n, tensors)] for n in tensors]}, tensors, None)
    load_backends()
    if _has_derived(like):  # a plain weight must be turned into parts
        loader = Loader(Layout(like), cast=False)
        for item in tensors.items():
            loader.offer(*item)
        loader.check(loader.missing(), loader.extra)
        return loader.load()
    nodes: dict[Keys, Node] = {}
    claims = collections.Counter[str]()
    tied = collections.defaultdict[Hashable, list[Keys]](list)
    for keys, boxed, leaf in kinds.places(like):
        name = next((name for name in (join(keys) or "value", ".".join(map(str, keys))) if name in tensors), None)
        if name is not None:
            nodes[keys] = _array(name, tensors)
            claims[name] += 1
        elif not (isinstance(leaf, (Param, *kinds.ARRAYS, float, complex)) or tracing.is_ref(leaf)):
            nodes[keys] = {"kind": "kept"}  # a function, a flag or a size: nothing that such a file holds
        if (identity := kinds.identity(boxed, leaf)) is not None:
            tied[identity].append(keys)
    for group, members in enumerate(tied.values()):
        # Other tools store tied weights once, or as equal copies.
        found = [nodes[keys] for keys in members if keys in nodes]
        if found and len(members) > 1 and all(_equal(found[0], other, tensors) for other in found[1:]):
            nodes |= {keys: found[0] | {"shared": group} for keys in members}
    problems = [f"{name!r}: only in the checkpoint" for name in tensors if name not in claims]
    problems += [f"{name!r}: several places in `like` have this name" for name, count in claims.items() if count > 1]
    return restore(_mirror(like, (), nodes) or {"kind": "none"}, tensors, like, tuple(problems))


def _has_derived(boxed: object) -> bool:
    level = kinds.branch(content := unboxed(boxed)[0])
    return isinstance(content, Derived) or any(_has_derived(child) for _, child in (level.children if level else ()))


def _array(name: str, tensors: Mapping[str, Tensor]) -> Node:
    form = "jax" if fits_jax(tensors[name].dtype) else "numpy"
    return {"kind": "array", "tensor": name, "form": form, "foreign": True}


def _equal(first: Node, second: Node, tensors: Mapping[str, Tensor]) -> bool:
    a, b = tensors[first["tensor"]], tensors[second["tensor"]]
    return a.dtype == b.dtype and np.array_equal(a.fetch(), b.fetch())


def _mirror(like: object, keys: Keys, nodes: Mapping[Keys, Node]) -> Node | None:
    branch = kinds.branch(unboxed(like)[0])
    if branch is None:
        return nodes.get(keys)
    children = [[key, _mirror(child, (*keys, key), nodes)] for key, child in branch[0]]
    return {"kind": "object", "children": [pair for pair in children if pair[1] is not None]}
