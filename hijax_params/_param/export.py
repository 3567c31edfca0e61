"""Rules as bytes, so that an exported function can take and return Params and derived parameters."""

from __future__ import annotations

import base64
import json
import math

import jax
import numpy as np

from .._rules import encoding, formula
from .._rules.rules import Rules
from .derived import Derived
from .param import Param


def _to_bytes(rules: Rules) -> bytes:
    fields = encoding.encode(rules, None, _stored)
    for kind, name in encoding.own_functions(fields).items():
        raise TypeError(
            f"the {kind} {name} is your own function, which cannot be serialized. Use a built-in {kind}, "
            "or attach it inside the exported function."
        )
    return json.dumps(fields).encode()


def _stored(field: str, array: np.ndarray) -> object:
    return [array.shape, base64.b64encode(np.packbits(array)).decode()] if field == "mask" else {"list": array.tolist()}


def _array(stored: list | dict) -> np.ndarray:
    if isinstance(stored, dict):
        return np.array(stored["list"])
    shape, bits = stored[-2:]
    return np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=math.prod(shape)).reshape(shape)


def _from_bytes(data: bytes | bytearray) -> Rules:
    fields = json.loads(data)
    # The first release has no "mask_for", and the value's shape at the front of the mask.
    return encoding.decode(fields, fields["mask"][0] if fields.get("mask") else (), _array)


jax.export.register_pytree_node_serialization(
    Param, serialized_name="hijax_params.Param", serialize_auxdata=_to_bytes, deserialize_auxdata=_from_bytes
)


def _derived_to_bytes(aux: tuple[formula.Function, tuple[str, ...]]) -> bytes:
    spec = formula.encode(aux[0])
    if "own" in spec or any(isinstance(field, dict) and "own" in field for field in spec["fields"].values()):
        raise TypeError(f"{aux[0]!r} has your own function, which cannot be serialized. Export hp.merge(tree).")
    return json.dumps([spec, aux[1]]).encode()


def _derived_from_bytes(data: bytes | bytearray) -> tuple[formula.Function, tuple[str, ...]]:
    spec, names = json.loads(data)
    return formula.decode(spec), tuple(names)


jax.export.register_pytree_node_serialization(
    Derived,
    serialized_name="hijax_params.Derived",
    serialize_auxdata=_derived_to_bytes,
    deserialize_auxdata=_derived_from_bytes,
)
