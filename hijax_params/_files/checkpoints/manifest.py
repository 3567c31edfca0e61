"""The manifest: the JSON text that says what tree a checkpoint's tensors make, and with what rules.

`docs/checkpoint-format.md` is its specification. What a version means never changes, and every version stays readable.
The nodes stay plain dicts. `decode` checks every field against the schema here, so other code can trust them.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from ..._trees.paths import join
from ..._trees.walk import Keys
from ..errors import damaged
from ..jsonio import Json, checked, parse_json
from ..safetensors import Count, Entry, Sizes, reinterpreted
from ..sources import Source
from ..tensors import DTYPES, Tensor, text

VERSION = 3
KEY = "hijax_params"  # of the manifest, in a file's metadata
MAX_DEPTH = 100
OPTIMIZER_PARTS = ("inner", "clocks", "was_trainable")

Node = Json


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    tree: Node
    tensors: Mapping[str, Tensor]  # those that are stored
    patched: Mapping[str, Node] = dataclasses.field(default_factory=dict)  # the others, if it is a delta
    base: Node | None = None

    def refuse_delta(self) -> None:
        if self.base is not None:
            raise ValueError(
                "it holds only what differs from a base. Pass the tree that hp.load(path, base=...) gives."
            )


def encode(checkpoint: Checkpoint) -> str:
    entries = {name: {"dtype": x.dtype, "shape": x.shape} for name, x in checkpoint.tensors.items()}
    manifest = {"version": VERSION, "tensors": {**entries, **checkpoint.patched}, "tree": checkpoint.tree}
    base = {} if checkpoint.base is None else {"base": checkpoint.base}
    return json.dumps(manifest | base, separators=(",", ":"), allow_nan=False)


def of_source(source: Source) -> Checkpoint | None:
    """None for the files of another tool."""
    is_ours = len(source.files) == 1 and KEY in source.metadata
    return decode(source.metadata[KEY], source.tensors) if is_ours else None


def decode(data: str | bytes, found: Mapping[str, Tensor]) -> Checkpoint:
    """Check the manifest, and give the tensors that were `found` the dtypes that it names."""
    manifest = parse_json(data, "manifest")
    if type(version := manifest.get("version")) is int and version > VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than this release's {VERSION}. Upgrade hijax_params."
        )
    top: _Manifest = checked(manifest, _Manifest, "its manifest")
    tensors = {name: _adopted(name, x, found.get(name)) for name, x in top.tensors.items() if x.over is None}
    patched = {name: manifest["tensors"][name] for name in top.tensors if name not in tensors}
    for name in patched:
        _check_patched(name, top.tensors[name], tensors, top.base)
    if unlisted := sorted(found.keys() - tensors.keys()):
        raise damaged(f"its manifest does not list the tensors {unlisted[:5]}")
    _check_node(manifest["tree"], top.tensors, ())
    return Checkpoint(manifest["tree"], tensors, patched, manifest.get("base"))


def nodes(node: Node) -> Iterator[Node]:
    """`node` and all below it, seats included."""
    yield node
    yield from node.get("seats", ())
    for _, child in node.get("children", ()):
        yield from nodes(child)


def children(node: Node) -> list[tuple[Any, Node]]:
    return [(tuple(key) if type(key) is list else key, child) for key, child in node.get("children", ())]


# The schema. A field with a default may be left out.

_Scalar = str | int | float | bool | None
_Function = Json | list[str]  # `formula.decode` checks it


class _Tensor(Entry, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in DTYPES:
            raise ValueError(f"the dtype {self.dtype!r} is unknown")


class _BaseTensor(_Tensor):
    name: str
    sha256: str


class _OwnTensor(_Tensor):
    over: Count | str | None = None
    at: str | None = None
    rows: str | None = None


class _Base(Struct, forbid_unknown_fields=True):
    name: str | None
    tensors: list[_BaseTensor]


class _Manifest(Struct, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=1)]
    tensors: dict[str, _OwnTensor]
    tree: Json
    base: _Base | None = None


class _Node(Struct, forbid_unknown_fields=True, kw_only=True):
    kind: str
    shared: Count = 0


class _Branch(_Node):
    children: list[tuple[_Scalar | list[_Scalar], Json]]


class _Object(_Branch):
    type: str


class _Derived(_Branch):
    fn: Json


class _Literal(_Node):
    value: str | int


class _External(_Node):
    text: str


class _Array(_Node):
    tensor: str
    form: Literal["jax", "weak", "ref", "numpy", "numpy_scalar", "python"]
    key: str = ""


class _Ends(Struct, forbid_unknown_fields=True):
    ends: str


class _Param(_Node):
    tensor: str
    frozen: bool
    storage: str
    dynamic_mask: bool
    raw: str = ""
    mask: str = ""
    mask_for: Sizes = ()
    hook: _Function = {}
    constraint: _Function = {}
    bounds: tuple[str, str] | _Ends = ("", "")
    shared_value: Count = 0
    type: str = ""


class _Seat(Struct, forbid_unknown_fields=True):
    path: str
    value_shape: Sizes
    shape: Sizes
    cohort: Count
    storage: str
    dynamic_mask: bool
    mask: str = ""
    mask_for: Sizes = ()


class _Optimizer(_Branch):
    seats: list[_Seat]


_KINDS: dict[str, type[_Node]] = {
    **dict.fromkeys(("dict", "list", "tuple"), _Branch),
    **dict.fromkeys(("none", "absent"), _Node),
    "object": _Object,
    "derived": _Derived,
    "optimizer": _Optimizer,
    "literal": _Literal,
    "external": _External,
    "array": _Array,
    "param": _Param,
}


def _adopted(name: str, entry: Entry, found: Tensor | None) -> Tensor:
    dtype, shape = entry.dtype, entry.shape
    if found is None and 0 in shape:  # Orbax refuses empty arrays
        return Tensor(dtype, shape, lambda: np.zeros(shape, DTYPES[dtype]))
    if found is None or (tensor := reinterpreted(found, dtype, shape)) is None:
        state = "missing" if found is None else text(found.dtype, found.shape)
        raise damaged(f"the tensor {name!r} is {state}, but the manifest says {text(dtype, shape)}")
    return tensor


def _check_patched(name: str, entry: _OwnTensor, stored: Mapping[str, Tensor], base: _Base | None) -> None:
    if base is None or entry.over is None:
        is_valid = False
    elif isinstance(entry.over, str):
        one = "0[01]" if entry.dtype == "bool" else f"[0-9a-f]{{{2 * DTYPES[entry.dtype].itemsize}}}"
        is_valid = bool(re.fullmatch(one, entry.over))
    else:
        records = base.tensors[entry.over : entry.over + 1]
        is_valid = any((x.dtype, len(x.shape)) == (entry.dtype, len(entry.shape)) for x in records)
    if not (is_valid and (entry.at is entry.rows is None or (entry.at in stored and entry.rows in stored))):
        raise damaged(f"the patch of {name!r} refers to what is not there")


def _check_node(node: Node, tensors: Mapping[str, Entry], keys: Keys) -> None:
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"its tree is nested more than {MAX_DEPTH} levels deep, which is the limit.")
    where, kind = f"its manifest at {join(keys)!r}" if keys else "its manifest", node.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise damaged(f"{where} has a node of no known kind")
    checked(node, _KINDS[kind], where)
    parts = dict(children(node))
    for key, child in parts.items():
        _check_node(child, tensors, (*keys, key))
    if fault := _fault(node, parts, tensors):
        raise damaged(f"{where} {fault}")


def _fault(node: Node, parts: Mapping[Any, Node], tensors: Mapping[str, Entry]) -> str | None:
    """What is wrong with a node whose fields have the right types."""
    holders = [node, *node.get("seats", ()), *([node["bounds"]] if isinstance(node.get("bounds"), dict) else ())]
    for holder in holders:
        for field in holder.keys() & {"tensor", "raw", "mask", "ends"}:
            if holder[field] not in tensors or (field == "mask" and tensors[holder[field]].dtype != "bool"):
                return f"has no valid {field!r}"
    if len(parts) != len(node.get("children", ())):
        return "has a key twice"
    if ("raw" in node) != ("constraint" in node):
        return "has only one of 'raw' and 'constraint'"
    if node["kind"] == "derived" and not all(isinstance(key, str) for key in parts):
        return "has a part with no name"
    if node["kind"] == "optimizer" and tuple(parts) != OPTIMIZER_PARTS:
        return "lacks a part of the optimizer state"
    if any(seat["cohort"] > len(children(parts["clocks"])) for seat in node.get("seats", ())):
        return "lacks the clocks of a parameter"
    return None
