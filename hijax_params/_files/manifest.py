"""The manifest: the JSON text that says what tree a checkpoint's tensors make, and with what rules.

`docs/checkpoint-format.md` is its specification. What a version means never changes, and every version stays readable.
`decode` checks every field, so the code that builds a tree can trust them.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .._jax.types import Shape
from .._trees.paths import join
from .._trees.walk import Keys
from .container import damaged, is_packed, is_shape, parse_json, reinterpreted
from .tensors import DTYPES, Tensor, text

VERSION = 2
KEY = "hijax_params"  # of the manifest, in a file's metadata
MAX_DEPTH = 100

Node = dict[str, Any]
Check = Callable[[Any], bool]

FORMS = ("jax", "weak", "ref", "numpy", "numpy_scalar", "python")
OPTIMIZER_PARTS = ("inner", "clocks", "was_trainable")
_ENTRY: dict[str, Check] = {"dtype": lambda name: isinstance(name, str) and name in DTYPES, "shape": is_shape}


def of(tree: Node, tensors: Mapping[str, Tensor]) -> Node:
    """A manifest in the lowest version that can hold the tree, so that earlier releases read what they can."""
    is_new = any(is_packed(tensor.dtype, tensor.shape) for tensor in tensors.values())
    is_new = is_new or any("bounds" in node or "fn" in node for node in nodes(tree))
    return {"version": 2 if is_new else 1, "tensors": {name: entry(x) for name, x in tensors.items()}, "tree": tree}


def entry(tensor: Tensor) -> Node:
    return {"dtype": tensor.dtype, "shape": tensor.shape}


def encode(manifest: Node) -> str:
    return json.dumps(manifest, separators=(",", ":"), allow_nan=False)


def decode(data: str | bytes, found: Mapping[str, Tensor]) -> tuple[Node, dict[str, Tensor]]:
    """The checked manifest, and the tensors that were `found` in the dtypes that it gives them."""
    manifest = parse_json(data, "manifest")
    version = manifest.get("version")
    if _is_count(version) and manifest["version"] > VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than this release's {VERSION}. Upgrade hijax_params."
        )
    top = {"version": lambda v: _is_count(v) and v > 0, "tensors": _is(dict), "tree": _is(dict), "base?": _is(dict)}
    _check_fields(manifest, top, ())
    table, tensors = manifest["tensors"], {}
    if "base" in manifest:
        _check_fields(manifest["base"], {"name": _is(str, type(None)), "tensors": _is(list)}, ("base",))
        for record in manifest["base"]["tensors"]:
            _check_fields(record, _ENTRY | {"name": _is(str), "sha256": _is(str)}, ("base",))
    patched = {name for name, x in table.items() if "base" in manifest and isinstance(x, dict) and "over" in x}
    for name, fields in table.items():
        if name not in patched:
            _check_fields(fields, _ENTRY, (name,))
            tensors[name] = _adopted(name, fields["dtype"], tuple(fields["shape"]), found.get(name))
    for name in patched:
        _check_patched(name, table[name], tensors, manifest["base"]["tensors"])
    if unlisted := sorted(found.keys() - tensors.keys()):
        raise damaged(f"its manifest does not list the tensors {unlisted[:5]}")
    _check_node(manifest["tree"], _schema(table), ())
    return manifest, tensors


def _check_patched(name: str, fields: Node, stored: Mapping[str, Tensor], records: list[Node]) -> None:
    def is_reference(over: object) -> bool:
        if isinstance(over, str):
            one = "0[01]" if fields["dtype"] == "bool" else f"[0-9a-f]{{{2 * DTYPES[fields['dtype']].itemsize}}}"
            return bool(re.fullmatch(one, over))
        record = records[over] if type(over) is int and 0 <= over < len(records) else None
        return record is not None and (record["dtype"], len(record["shape"])) == (fields["dtype"], len(fields["shape"]))

    patch = dict.fromkeys(("at", "rows") if "at" in fields else (), lambda x: isinstance(x, str) and x in stored)
    _check_fields(fields, {**_ENTRY, "over": is_reference, **patch}, (name,))


def _adopted(name: str, dtype: str, shape: Shape, found: Tensor | None) -> Tensor:
    if found is None and 0 in shape:  # Orbax refuses empty arrays
        return Tensor(dtype, shape, lambda: np.zeros(shape, DTYPES[dtype]))
    if found is None or (tensor := reinterpreted(found, dtype, shape)) is None:
        state = "missing" if found is None else text(found.dtype, found.shape)
        raise damaged(f"the tensor {name!r} is {state}, but the manifest says {text(dtype, shape)}")
    return tensor


def nodes(node: Node) -> Iterator[Node]:
    """`node` and all below it, seats included."""
    yield node
    yield from node.get("seats", ())
    for _, child in node.get("children", ()):
        yield from nodes(child)


def is_key(key: object) -> bool:
    """Whether JSON keeps this key of a dict. It turns a tuple into a list, which no key can be."""
    if type(key) is tuple or type(key) is list:
        return all(map(_is_plain_key, key))
    return _is_plain_key(key)


def _is_plain_key(key: object) -> bool:
    return key is None or type(key) in (str, int, bool) or (type(key) is float and math.isfinite(key))


def children(node: Node) -> list[tuple[Any, Node]]:
    return [(tuple(key) if type(key) is list else key, child) for key, child in node.get("children", ())]


def _is(*types: type) -> Check:
    return lambda x: type(x) in types


def _is_count(x: object) -> bool:
    return type(x) is int and x >= 0


_COMMON = {"kind": _is(str), "shared?": _is_count}  # the fields of every node


def _is_function(x: object) -> bool:
    if isinstance(x, dict):
        return list(x) == ["own"] and isinstance(x["own"], str)
    return isinstance(x, list) and bool(x) and all(isinstance(part, str) for part in x)


def _is_formula(x: object, depth: int = 0) -> bool:
    if not isinstance(x, dict) or x.keys() != {"name", "fields"}:
        return isinstance(x, dict) and _is_function(x)
    fields = x["fields"].values() if isinstance(x["name"], str) and isinstance(x["fields"], dict) else [{}]
    return depth < MAX_DEPTH and all(_is_formula(y, depth + 1) if isinstance(y, dict) else is_key(y) for y in fields)


def _are_children(pairs: object) -> bool:
    if not (isinstance(pairs, list) and all(type(p) is list and len(p) == 2 and is_key(p[0]) for p in pairs)):
        return False
    return len(dict(children({"children": pairs}))) == len(pairs)


def _schema(tensors: Mapping[str, Node]) -> dict[str, dict[str, Check]]:
    """The fields of each kind of node, and of a seat. Those that end in `?` may be left out."""

    def is_tensor(name: object) -> bool:
        return isinstance(name, str) and name in tensors

    def is_mask(name: str) -> bool:
        return is_tensor(name) and tensors[name]["dtype"] == "bool"

    def are_bounds(x: object) -> bool:
        if isinstance(x, dict):
            return list(x) == ["ends"] and is_tensor(x["ends"])
        return isinstance(x, list) and list(map(type, x)) == [str, str]

    branch: dict[str, Check] = {"children": _are_children}
    layout: dict[str, Check] = {"storage": _is(str), "dynamic_mask": _is(bool), "mask?": is_mask, "mask_for?": is_shape}
    return {
        "dict": branch,
        "list": branch,
        "tuple": branch,
        "object": {**branch, "type": _is(str)},
        "optimizer": {**branch, "seats": _is(list)},
        "derived": {**branch, "fn": _is_formula},
        "none": {},
        "absent": {},
        "literal": {"value": _is(str, int)},
        "external": {"text": _is(str)},
        "array": {"tensor": is_tensor, "form": FORMS.__contains__, "key?": _is(str)},
        "param": {
            **layout,
            "tensor": is_tensor,
            "raw?": is_tensor,
            "frozen": _is(bool),
            "hook?": _is_function,
            "constraint?": _is_function,
            "bounds?": are_bounds,
            "shared_value?": _is_count,
        },
        "seat": {**layout, "path": _is(str), "value_shape": is_shape, "shape": is_shape, "cohort": _is_count},
    }


def _check_fields(node: object, fields: Mapping[str, Check], keys: Keys) -> None:
    def fault(what: str) -> ValueError:
        return damaged(f"its manifest at {join(keys)!r} {what}" if keys else f"its manifest {what}")

    if not isinstance(node, dict):
        raise fault("is not a JSON object")
    for name in node:
        if name.endswith("?") or (name not in fields and f"{name}?" not in fields):
            raise fault(f"has the unknown field {name!r}")
    for field, check in fields.items():
        name = field.removesuffix("?")
        if not (check(node[name]) if name in node else name != field):
            raise fault(f"has no valid {name!r}")


def _check_node(node: Node, schema: dict[str, dict[str, Check]], keys: Keys) -> None:
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"its tree is nested more than {MAX_DEPTH} levels deep, which is the limit.")
    path, kind = join(keys), node.get("kind") if isinstance(node, dict) else None
    if not isinstance(kind, str) or kind not in schema or kind == "seat":
        raise damaged(f"its manifest has a node of no known kind at {path!r}")
    _check_fields(node, schema[kind] | _COMMON, keys)
    for key, child in children(node):
        _check_node(child, schema, (*keys, key))
    if kind == "param" and ("raw" in node) != ("constraint" in node):
        raise damaged(f"its manifest at {path!r} has only one of 'raw' and 'constraint'")
    if kind == "derived" and not all(isinstance(key, str) for key, _ in children(node)):
        raise damaged(f"a part of the derived parameter at {path!r} has no name")
    if kind == "optimizer":
        parts = dict(children(node))
        if tuple(parts) != OPTIMIZER_PARTS:
            raise damaged(f"the optimizer state at {path!r} lacks a part")
        for seat in node["seats"]:
            _check_fields(seat, schema["seat"], keys)
            if seat["cohort"] > len(children(parts["clocks"])):
                raise damaged(f"the optimizer state at {path!r} has no clocks for {seat['path']!r}")
