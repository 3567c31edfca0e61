"""Rules as bytes, so that an exported function can take and return Params. Decoding runs no code from the data."""

from __future__ import annotations

import base64
import json
from typing import Any

import jax

from . import _builtin
from ._masks import StaticMask
from ._param import Param
from ._rules import Rules


def _encode_function(function: Any, kind: str) -> list[str] | None:
    if function is not None and not isinstance(function, _builtin.Builtin):
        raise TypeError(
            f"the {kind} {function!r} is your own function, which cannot be serialized. Use a built-in {kind}, "
            "or attach it inside the exported function."
        )
    return None if function is None else _builtin.to_spec(function)


def _to_bytes(rules: Rules) -> bytes:
    fields = rules.fields() | {kind: _encode_function(getattr(rules, kind), kind) for kind in ("hook", "constraint")}
    if rules.mask is not None:
        fields["mask"] = [rules.mask.value_shape, rules.mask.shape, base64.b64encode(rules.mask.bits).decode()]
    return json.dumps(fields).encode()


def _from_bytes(data: bytes | bytearray) -> Rules:
    fields = json.loads(data)
    for kind in ("hook", "constraint"):
        fields[kind] = fields[kind] and _builtin.from_spec(fields[kind])
    if fields["mask"] is not None:
        value_shape, shape, bits = fields["mask"]
        fields["mask"] = StaticMask.from_bits(tuple(value_shape), tuple(shape), base64.b64decode(bits))
    return Rules.of(**fields)


jax.export.register_pytree_node_serialization(
    Param, serialized_name="hijax_params.Param", serialize_auxdata=_to_bytes, deserialize_auxdata=_from_bytes
)
