"""The manifest: the JSON text that says what tree a checkpoint's tensors make, and with what rules.

`design/checkpoint-format.md` specifies it. What a version means never changes, and every version stays readable.
The nodes stay plain dicts. `decode` checks every field against the schema here, so other code can trust them.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from ..._trees.paths import join
from ..._trees.walk import Keys
from ..errors import damaged
from ..jsonio import Json, checked, parse_json
from ..reader import OpenFiles
from ..safetensors import Count, Sizes, check_shape, reinterpreted
from ..tensors import DTYPES, Tensor, type_text

VERSION = 3
KEY = "hijax_params"  # of the manifest, in a file's metadata
MAX_DEPTH = 100
OPTIMIZER_PARTS = ("inner", "clocks", "was_trainable")

Node = Json

NO_LIKE: Any = object()  # the template of a node that has none. None cannot mean that, since it is a tree too


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A manifest with its tensors.

    Attributes:
        tree: the root node.
        tensors: the tensors that are stored.
        patched: in a delta, the entries of the tensors that are put together from a patch.
        base: in a delta, the name of the base and the digests of its tensors.
    """

    tree: Node
    tensors: Mapping[str, Tensor]
    patched: Mapping[str, Node] = dataclasses.field(default_factory=dict)
    base: Node | None = None
    version: int = VERSION

    def number_names(self) -> list[str]:
        """The names of the tensors that a delta compares with its base.

        Masks are rules and are left out. Of a constrained Param the raw numbers count, because its value is rounded
        differently on each device.
        """
        return [node["raw" if "raw" in node else "tensor"] for node in nodes(self.tree) if "tensor" in node]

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


def from_files(files: OpenFiles) -> Checkpoint | None:
    """The checkpoint in these files, or None if another tool wrote them."""
    is_ours = len(files.paths) == 1 and KEY in files.metadata
    return decode(files.metadata[KEY], files.tensors) if is_ours else None


def decode(data: str | bytes, found: Mapping[str, Tensor]) -> Checkpoint:
    """Check the manifest, and give the tensors that were `found` the dtypes that it names."""
    manifest = parse_json(data, "manifest")
    if type(version := manifest.get("version")) is int and version > VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than this release's {VERSION}. Upgrade hijax_params."
        )
    checked(manifest, _MANIFEST, "its manifest")
    table = manifest["tensors"]
    patched = {name: entry for name, entry in table.items() if "over" in entry}
    tensors = {
        name: _with_listed_dtype(name, entry, found.get(name)) for name, entry in table.items() if name not in patched
    }
    for name, entry in patched.items():
        _check_patched(name, entry, tensors, manifest.get("base"))
    if unlisted := sorted(found.keys() - tensors.keys()):
        raise damaged(f"its manifest does not list the tensors {unlisted[:5]}")
    _check_node(manifest["tree"], table, ())
    return Checkpoint(manifest["tree"], tensors, patched, manifest.get("base"), manifest["version"])


def nodes(node: Node) -> Iterator[Node]:
    """`node` and all below it, seats included."""
    yield node
    yield from node.get("seats", ())
    for _, child in node.get("children", ()):
        yield from nodes(child)


def children(node: Node) -> list[tuple[Any, Node]]:
    return [(tuple(key) if type(key) is list else key, child) for key, child in node.get("children", ())]


def _schema(**fields: Any) -> Any:
    """The type of a JSON object with these fields and no others. One whose type includes `_Absent` may be left out."""
    declared = [(name, x, msgspec.UNSET) if _Absent in get_args(x) else (name, x) for name, x in fields.items()]
    return msgspec.defstruct("Fields", declared, kw_only=True, forbid_unknown_fields=True)


def _node(**fields: Any) -> Any:
    return _schema(kind=str, shared=Count | _Absent, **fields)


_Absent = msgspec.UnsetType
_Scalar = str | int | float | bool | None
_Children = list[tuple[_Scalar | list[_Scalar], Json]]
_Form = Literal["jax", "weak", "ref", "numpy", "numpy_scalar", "python"]
_Function = Json | list[str] | _Absent  # `formula.decode` checks the rest
_TYPE = {"dtype": Literal[tuple(DTYPES)], "shape": Sizes}
_LAYOUT = {"storage": str, "dynamic_mask": bool, "mask": str | _Absent, "mask_for": Sizes | _Absent}
_TENSOR = _schema(**_TYPE, over=Count | str | _Absent, at=str | _Absent, rows=str | _Absent)
_BASE = _schema(name=str | None, tensors=list[_schema(**_TYPE, name=str, sha256=str)])  # type: ignore[misc]
_SEAT = _schema(**_LAYOUT, path=str, value_shape=Sizes, shape=Sizes, cohort=Count)
_MANIFEST = _schema(version=Literal[1, 2, 3], tensors=dict[str, _TENSOR], tree=Json, base=_BASE | _Absent)  # type: ignore[valid-type]
_KINDS = {
    **dict.fromkeys(("dict", "list", "tuple"), _node(children=_Children)),
    **dict.fromkeys(("none", "absent"), _node()),
    "object": _node(children=_Children, type=str),
    "derived": _node(children=_Children, fn=Json),
    "optimizer": _node(children=_Children, seats=list[_SEAT]),  # type: ignore[valid-type]
    "literal": _node(value=str | int),
    "external": _node(text=str),
    "array": _node(tensor=str, form=_Form, key=str | _Absent),
    "param": _node(
        **_LAYOUT,
        tensor=str,
        raw=str | _Absent,
        frozen=bool,
        hook=_Function,
        constraint=_Function,
        bounds=tuple[str, str] | _schema(ends=str) | _Absent,
        shared_value=Count | _Absent,
        shared_flag=Count | _Absent,
        pruned=bool | _Absent,
        type=str | _Absent,
    ),
}


def _with_listed_dtype(name: str, entry: Node, found: Tensor | None) -> Tensor:
    dtype, shape = entry["dtype"], check_shape(name, entry["shape"])
    if found is None and 0 in shape:  # Orbax refuses empty arrays
        return Tensor(dtype, shape, lambda: np.zeros(shape, DTYPES[dtype]))
    if found is None or (tensor := reinterpreted(found, dtype, shape)) is None:
        state = "missing" if found is None else type_text(found.dtype, found.shape)
        raise damaged(f"the tensor {name!r} is {state}, but the manifest says {type_text(dtype, shape)}")
    return tensor


def _check_patched(name: str, entry: Node, stored: Mapping[str, Tensor], base: Node | None) -> None:
    """Raise unless the constant or the tensor of the base that a patch starts from exists, and its parts too."""
    over, dtype, shape = entry["over"], entry["dtype"], check_shape(name, entry["shape"])
    if base is None:
        has_start = False
    elif isinstance(over, str):
        has_start = bool(re.fullmatch("0[01]" if dtype == "bool" else "[0-9a-f]{2}" * DTYPES[dtype].itemsize, over))
    else:
        has_start = any((x["dtype"], len(x["shape"])) == (dtype, len(shape)) for x in base["tensors"][over : over + 1])
    parts = [entry.get("at"), entry.get("rows")]
    if not (has_start and (parts == [None, None] or all(part in stored for part in parts))):
        raise damaged(f"the patch of {name!r} refers to what is not there")


def _check_node(node: Node, tensors: Mapping[str, Node], keys: Keys) -> None:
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


def _fault(node: Node, parts: Mapping[Any, Node], tensors: Mapping[str, Node]) -> str | None:
    """What is wrong with a node whose fields have the right types."""
    holders = [node, *node.get("seats", ()), *([node["bounds"]] if isinstance(node.get("bounds"), dict) else ())]
    for holder in holders:
        for field in holder.keys() & {"tensor", "raw", "mask", "ends"}:
            if holder[field] not in tensors or (field == "mask" and tensors[holder[field]]["dtype"] != "bool"):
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
