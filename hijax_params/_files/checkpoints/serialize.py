"""From a tree to a manifest's nodes and the tensors that they name. No numbers are copied until a tensor is fetched."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..._jax import tracing
from ..._jax.types import Shape, Shaped
from ..._optimizer import OptimizerState, Seat
from ..._param import Derived, Param, check_pruned, checked, has_no_mask, like, map_leaves, refs_of, rules_of
from ..._rules import encoding, formula
from ..._rules.rules import Rules
from ..._trees import paths as _paths
from ..._trees.frameworks import load_backends
from ..._trees.paths import join
from ..._trees.walk import Keys, unboxed
from .. import pytrees, safetensors
from ..tensors import DTYPES, Array, Tensor, numbers_of, require_numbers
from . import manifest
from .manifest import Checkpoint, Node

_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def serialize(tree: object, left_out: Container[int] = ()) -> Checkpoint:
    """The checkpoint of `tree`. Leaves whose ids are in `left_out` are written as None."""
    load_backends()
    serializer = _Serializer(left_out)
    return Checkpoint(serializer.node(tree, ()), serializer.named_tensors())


def free_name(name: str, taken: Container[str]) -> str:
    """`name`, or the first of `name#2`, `name#3` and so on that is not taken."""
    names = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in taken and name != safetensors.METADATA)


class _Serializer:
    def __init__(self, left_out: Container[int]) -> None:
        self._left_out = left_out
        self._wanted: list[tuple[Node, str, str, Tensor]] = []
        self._first: dict[Hashable, tuple[Node, object]] = {}
        self._groups = itertools.count()

    def named_tensors(self) -> dict[str, Tensor]:
        """Name the tensors, and write each name into its node.

        This comes last, so that a value gets the name that other tools look for, and not a mask whose name happens to
        be the same.
        """
        tensors: dict[str, Tensor] = {}
        late = []
        for node, field, name, tensor in sorted(self._wanted, key=lambda wanted: wanted[1] != "tensor"):
            if name in tensors or name == safetensors.METADATA:
                late.append((node, field, name, tensor))
            else:
                node[field], tensors[name] = name, tensor
        for node, field, name, tensor in late:
            node[field] = free_name(name, tensors)
            tensors[node[field]] = tensor
        return tensors

    def _tensor(self, node: Node, field: str, path: str, like: Shaped | Param, fetch: Callable[[], Array]) -> None:
        """Note a tensor whose name is to go into `node[field]`."""
        if like.dtype.name not in DTYPES or len(like.shape) >= safetensors.MAX_RANK:
            raise TypeError(
                f"an array of dtype {like.dtype} and {len(like.shape)} axes cannot be saved. "
                f"Convert it to a dtype of JAX, with fewer than {safetensors.MAX_RANK} axes."
            )
        name = (path or "value").encode(errors="backslashreplace").decode() + ("" if field == "tensor" else f":{field}")
        self._wanted.append((node, field, name, Tensor(like.dtype.name, tuple(like.shape), fetch)))

    def _share(self, node: Node, field: str, identity: Hashable, owner: object) -> None:
        """Give all nodes with this identity one number in `field`, once there is a second."""
        first, _ = self._first.setdefault((field, identity), (node, owner))  # keeping `owner` prevents reuse of its id
        if first is not node:
            node[field] = first.setdefault(field, next(self._groups))

    def node(self, boxed: object, keys: Keys) -> Node:
        if len(keys) > manifest.MAX_DEPTH:
            raise ValueError(
                f"the tree is nested more than {manifest.MAX_DEPTH} levels deep under {join(keys[:5])!r}, "
                "which is the limit. Flatten it, and check that it does not contain itself."
            )
        with _paths.at(join(keys)):
            content = None if id(boxed) in self._left_out else unboxed(boxed)[0]
            branch = pytrees.branch(content)
            if branch is None:
                node = self._leaf(content, join(keys))
        if branch is not None:
            node = self._branch(content, branch[0], keys)
        identity = pytrees.identity(boxed, content)
        if identity is None and node["kind"] in ("object", "derived") and not isinstance(content, tuple):
            identity = id(content)  # a module that is used twice
        if identity is not None:
            self._share(node, "shared", identity, boxed)
        return node

    def _branch(self, content: object, children: pytrees.Children, keys: Keys) -> Node:
        if content is None or isinstance(content, optax.MaskedNode):
            return {"kind": "none" if content is None else "absent"}
        if len(dict(children)) != len(children):
            raise ValueError(f"two children of {join(keys)!r} have keys that print alike. Rename one.")
        node: Node = {"kind": "object", "type": type(content).__name__}
        if isinstance(content, OptimizerState):
            node = {"kind": "optimizer", "seats": [self._seat(seat, keys) for seat in content.layout.seats]}
            children = [(part, getattr(content, part)) for part in manifest.OPTIMIZER_PARTS]
        elif isinstance(content, Derived):
            node = {"kind": "derived", "fn": formula.encode(content.fn)}
        elif type(content) in (list, tuple) or (type(content) is dict and all(map(pytrees.is_key, content))):
            node = {"kind": type(content).__name__}
        node["children"] = [[key, self.node(child, (*keys, key))] for key, child in children]
        return node

    def _seat(self, seat: Seat, keys: Keys) -> Node:
        node: Node = {"path": seat.path, "value_shape": seat.value_shape, "shape": seat.shape, "cohort": seat.cohort}
        self._encode(node, seat.rules, None, join((*keys, "layout", seat.path)))
        del node["frozen"]  # only parameters that are not frozen have seats
        return node

    def _encode(self, node: Node, rules: Rules, shape: Shape | None, path: str) -> None:
        arrays: dict[str, np.ndarray] = {}
        node |= encoding.encode(rules, shape, arrays.__setitem__)  # the tensors get their names later
        for field, array in arrays.items():
            holder, field = (node[field], "ends") if field == "bounds" else (node, field)
            self._tensor(holder, field, path, array, array.view)

    def _leaf(self, leaf: object, path: str) -> Node:
        if isinstance(leaf, Param):
            return self._param(leaf, path)
        if type(leaf) is str or (type(leaf) is int and not -(2**63) <= leaf < 2**63):
            return {"kind": "literal", "value": leaf}
        pytrees.refuse_hidden_weights(leaf)
        if (text := pytrees.external_text(leaf)) is not None:
            return {"kind": "external", "text": text}
        if isinstance(leaf, pytrees.ARRAYS + pytrees.NUMBERS) or tracing.is_ref(leaf):
            return self._array(leaf, path)
        raise TypeError(
            f"a {type(leaf).__name__} cannot be saved: leaves are Params, arrays, numbers, strings and functions. "
            "Register its class as a pytree, or leave it out."
        )

    def _array(self, leaf: Any, path: str) -> Node:
        require_numbers(leaf)
        node: Node = {"kind": "array", "form": "jax"}
        if isinstance(leaf, np.ma.MaskedArray):
            raise TypeError("a NumPy masked array would lose its mask. Save its `.data` and its `.mask`.")
        if isinstance(leaf, np.ndarray | np.generic):
            node["form"] = "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"
        elif isinstance(leaf, pytrees.NUMBERS):
            dtype = next(dtype for kind, dtype in _NUMBER_DTYPES.items() if isinstance(leaf, kind))
            node["form"], leaf = "python", np.asarray(leaf, dtype)
        elif tracing.is_ref(leaf):
            node["form"] = "ref"
        elif jax.typeof(leaf).weak_type:
            node["form"] = "weak"

        def current() -> jax.Array:
            return leaf[...] if node["form"] == "ref" else leaf

        if not pytrees.is_key_array(leaf):
            self._tensor(node, "tensor", path, leaf, current)
            return node
        node["key"], data = jax.random.key_impl(current()), jax.random.key_data(current())
        if not isinstance(node["key"], str):
            raise TypeError("a key of your own random generator cannot be saved. Save jax.random.key_data(key).")
        self._tensor(node, "tensor", path, data, lambda: data)
        return node

    def _param(self, param: Param, path: str) -> Node:
        map_leaves(require_numbers, param)
        if not jax.dtypes.issubdtype(getattr(like(param), "dtype", object), np.inexact):
            raise TypeError("the Param holds no floating-point array any more. Save its leaves, or leave it out.")
        rules, is_maskless = rules_of(param), has_no_mask(param)
        check_pruned(param if is_maskless else checked(param))
        node: Node = {"kind": "param"}
        node |= {"pruned": True} if rules.is_pruned else {}
        node |= {"type": rules.subclass.kind.__name__} if rules.subclass else {}
        self._tensor(node, "tensor", path, param, lambda: numbers_of(param, param.constraint))
        if param.constraint is not None:
            self._tensor(node, "raw", path, param, lambda: numbers_of(param, None))
        self._encode(node, rules, param.shape, path)
        node["frozen"] = param.frozen  # a ref Param has its flag and its mask in Refs, and not in its rules
        if "mask" not in node and not is_maskless and (param.dynamic_mask or param.mask is not None):
            self._tensor(node, "mask", path, jax.ShapeDtypeStruct(param.shape, bool), lambda: _mask(param))
        for field, ref in zip(("shared_value", "shared_flag"), refs_of(param), strict=False):
            self._share(node, field, id(ref), ref)
        return node


@jax.jit  # which fuses the steps, so that only the result is allocated
def _mask(param: Param) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(param.mask), param.shape)
