"""Registering a pytree node so that the call of a compiled function runs as little Python as possible.

JAX keeps several registries of nodes. The *dispatch* registry serves only such calls, which pass concrete arrays. The
*tracing* registry serves `jit` while it traces.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from . import private


class Methods(NamedTuple):
    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[Any, Any], Any]
    flatten_with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None


def register(kind: type, methods: Methods, *, dispatch: Methods, tracing: Methods | None = None) -> None:
    """Register `kind` with `methods`, and with others for those two registries. Both must give the same leaves."""
    everywhere = private.find("_all_registries")
    own = {private.find("dispatch_registry"): dispatch}
    if tracing is not None:
        own[private.find("tracing_registry")] = tracing
    if everywhere is None or None in own:
        jax.tree_util.register_pytree_node(kind, *methods)
        return
    # The public function may keep further records, so it still runs, on the other registries.
    private.replace("_all_registries", tuple(registry for registry in everywhere if registry not in own))
    try:
        jax.tree_util.register_pytree_node(kind, *methods)
    finally:
        private.replace("_all_registries", everywhere)
    for registry, special in own.items():
        registry.register_node(kind, *special)
