"""`to_state` and `from_state`: a checkpoint as a dict of plain arrays, for Orbax and its like.

The manifest is an array of bytes. Orbax refuses empty arrays and joins keys with dots, so empty tensors are left to the
manifest, and names are escaped.
"""

from __future__ import annotations

import urllib.parse
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ..errors import loading
from ..tensors import DTYPES, Array, tensor_of
from . import manifest
from .deserialize import deserialize
from .serialize import serialize

_MANIFEST = f"{manifest.KEY}+manifest"  # escaping leaves no `+` in the name of a tensor


def to_state(tree: object) -> dict[str, Array]:
    """Return what `save` would write as a flat dict of plain arrays, which keep their devices and sharding.

    Orbax drops the rules of a Param, or takes them from its target. It keeps all of this dict, with no target.

    Args:
        tree: as for `save`, except that its arrays may span several hosts.

    Returns:
        The arrays by name, and the manifest as an array of bytes.

    >>> sorted(hp.to_state({"layer": {"w": hp.Param(jnp.ones(2), mask=[True, False])}}))
    ['hijax_params+manifest', 'layer.w', 'layer.w:mask']
    """
    checkpoint = serialize(tree)
    state = {_key(name): _unshared(tensor.fetch()) for name, tensor in checkpoint.tensors.items() if tensor.nbytes}
    return state | {_MANIFEST: np.frombuffer(manifest.encode(checkpoint).encode(), np.uint8).copy()}


def from_state(state: Mapping[str, ArrayLike], like: object = None) -> Any:
    """The inverse of `to_state`.

    Args:
        state: the whole dict that `to_state` returned.
        like: as for `load`. Without it, arrays keep their sharding.

    Returns:
        The tree.

    >>> hp.from_state(hp.to_state([hp.Param(1.0, frozen=True)]))
    [Param(1., dtype=float32, frozen=True)]
    """
    with loading("the state"):
        if not (isinstance(state, Mapping) and _MANIFEST in state):
            raise ValueError(f"it has no {_MANIFEST!r}. Pass the whole dict that hp.to_state returned.")
        found = {_name(key): tensor_of(_unshared(array)) for key, array in state.items() if key != _MANIFEST}
        checkpoint = manifest.decode(np.asarray(state[_MANIFEST]).tobytes(), found)
        checkpoint.refuse_delta()
        return deserialize(checkpoint, like)


def _unshared(array: ArrayLike) -> Array:
    """A NumPy array is copied, since its owner may edit it later."""
    if isinstance(array, jax.Array):
        return array
    array = np.asarray(array)
    return np.array(array, DTYPES.get(array.dtype.name), order="C")


def _key(name: str) -> str:
    return urllib.parse.quote(name, safe="/:").replace(".", "%2E").replace("/", ".")


def _name(key: object) -> str:
    return urllib.parse.unquote(str(key).replace(".", "/"))
