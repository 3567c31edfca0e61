"""Reading JSON from untrusted files. Its size is checked first, as a megabyte of `{}` takes 25 once it is parsed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from .errors import damaged, refuse_other_formats

MAX_BYTES = 100_000_000  # the limit of the safetensors library too
# The densest header that `save` can fit in MAX_BYTES has 3.9 million objects and lists, and 8 million commas.
_MAX_CONTAINERS, _MAX_COMMAS = 4_000_000, 10_000_000

Json = dict[str, Any]


def check_size(data: bytes, what: str) -> None:
    if len(data) > MAX_BYTES:
        raise ValueError(f"its {what} takes more than {MAX_BYTES:,} bytes, which is the limit.")
    if data.count(b"{") + data.count(b"[") > _MAX_CONTAINERS or data.count(b",") > _MAX_COMMAS:
        raise ValueError(
            f"its {what} has more than {_MAX_CONTAINERS:,} objects and lists or {_MAX_COMMAS:,} entries, "
            "which are the limits."
        )


def parse_json(data: bytes | str, what: str) -> Json:
    """Parse a JSON object, in which no name may occur twice. `what` names it in errors."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        fields = dict(pairs)
        if len(fields) != len(pairs):
            names = [name for name, _ in pairs]
            repeated = next(name for name, first in zip(names, [*fields, None], strict=False) if name != first)
            raise ValueError(f"the name {repeated!r:.200} occurs twice")
        return fields

    check_size(data if isinstance(data, bytes) else data.encode(errors="replace"), what)
    try:
        parsed = json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise damaged(f"its {what} is nested too deeply") from None
    except ValueError as error:
        raise damaged(f"its {what} is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise damaged(f"its {what} is not a JSON object")
    return parsed


def read_json(file: Path, what: str) -> Json:
    with open(file, "rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    refuse_other_formats(data)
    return parse_json(data, what)


def checked(parsed: object, schema: Any, what: str) -> Any:
    """Return `parsed` as an instance of `schema`, a type that msgspec knows, or raise that the file is damaged."""
    try:
        return msgspec.convert(parsed, schema)
    except msgspec.ValidationError as error:
        raise damaged(f"{what} is not valid ({error!s:.300})") from None


def json_bytes(content: object) -> bytes:
    """JSON in the style in which transformers and PEFT write their configs."""
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
