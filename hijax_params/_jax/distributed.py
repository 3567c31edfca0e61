"""The key-value store that the processes of one job share. Unlike a collective, it needs no call from the others."""

from __future__ import annotations

from typing import Any

import jax

from . import private

_DAY = 86_400_000  # in milliseconds. The job ends long before if the awaited process dies


def has_peers() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def try_set(key: str, value: str) -> bool:
    """Set `key`, unless a process has done so already. Returns whether this one did."""
    try:
        _store().key_value_set(key, value)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        return False
    return True


def wait_for(key: str) -> str:
    return _store().blocking_key_value_get(key, _DAY)


def _store() -> Any:
    return private.require("global_state").client
