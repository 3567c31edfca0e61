"""From a manifest's nodes to a tree: walk them beside `like`, and read numbers only once everything fits.

Children are matched by key and not by the type of their container, so a dict loads into a dataclass or a module.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable
from typing import Any, cast

import numpy as np
import optax

from ..._optimizer import Layout, OptimizerState, Seat
from ..._optimizer.fixed_layout import OwnClocksState
from ..._param import Derived, refs_of, with_parts
from ..._rules import encoding
from ..._storage import storage_for
from ..._trees import paths as _paths
from ..._trees.frameworks import box_for, linked, load_backends
from ..._trees.paths import join
from ..._trees.walk import Keys, unboxed
from .. import pytrees
from ..errors import Mismatch, listing
from ..migrations import migrate
from ..tensors import to_host
from . import deserialize_derived, manifest
from .deserialize_array import NO_LIKE, Build, LeafPlanner
from .manifest import Checkpoint, Node

_TENSORS = ("tensor", "raw", "mask")  # the fields of a node that name one
_PLAIN = {"dict": dict, "list": list, "tuple": tuple}
_EMPTY = {"none": None, "absent": optax.MaskedNode()}


def deserialize(checkpoint: Checkpoint, like: object) -> object:
    load_backends()
    tree, planner = checkpoint.tree, _Planner(checkpoint.version, LeafPlanner(checkpoint.tensors), [])
    build = planner.plan(tree, NO_LIKE if like is None else like, ())
    if planner.problems:
        heading = "it cannot be loaded as it is" if like is None else "it does not fit `like`"
        raise ValueError(listing(heading, planner.problems))
    with planner.leaves.edits:
        # Laying out a large array takes room, of which there is most before the others are loaded.
        for _, read in sorted(planner.reads, key=lambda sized: -sized[0]):
            read()
        result = build()
        return linked(result) if any("fn" in node for node in manifest.nodes(tree)) else result


def _at(keys: Keys, call: Build) -> Any:
    try:
        return call()
    except (ValueError, TypeError) as error:
        _paths.name_in(error, join(keys))
        raise


@dataclasses.dataclass(slots=True)
class _Once:
    """`functools.cache` for a function of no arguments, at a small part of the cost to make one."""

    build: Build | None
    result: object = None

    def __call__(self) -> object:
        if self.build is not None:
            self.result, self.build = self.build(), None
        return self.result


@dataclasses.dataclass(frozen=True)
class _Relaid:
    """How the layout of a saved optimizer state differs from that of `like`. There the checkpoint decides."""

    paths: frozenset[str]  # of the parameters whose seats differ
    sizes: tuple[int, int]  # of all seats together, in the checkpoint and in `like`: what `optax.flatten` keeps

    def covers(self, keys: Keys) -> bool:
        return any(join(keys[start:]) in self.paths for start in range(len(keys) + 1))


@dataclasses.dataclass
class _Planner:
    version: int
    leaves: LeafPlanner
    problems: list[str]
    relaid: _Relaid | None = None
    shared: dict[Hashable, Build] = dataclasses.field(default_factory=dict)
    firsts: dict[Hashable, tuple[Node, Keys]] = dataclasses.field(default_factory=dict)  # of each group
    reads: list[tuple[int, Build]] = dataclasses.field(default_factory=list)  # each leaf, with its size

    def _problem(self, keys: Keys, what: str) -> Build:
        self.problems.append(f"{join(keys)!r}: {what}" if keys else what)
        return lambda: None

    def plan(self, node: Node, boxed: object, keys: Keys) -> Build:
        like, close = unboxed(boxed)
        migrate(node, like, self.version)
        problems, reads = len(self.problems), len(self.reads)
        content = self._content(node, like, keys)
        if len(self.problems) > problems and self._is_relaid(node, like, keys):
            alone = dataclasses.replace(self, problems=[], relaid=None)
            del self.reads[reads:]
            content = alone._content(node, NO_LIKE, keys)
            if not alone.problems:
                del self.problems[problems:]
        # A leaf is shared as it was when saved. A container is shared only if `like` shares it too.
        group: Hashable = (node["shared"], id(like) if "children" in node else None) if "shared" in node else None
        is_variable = box_for(boxed) is not None
        if group is not None:
            self._require_equal(group, node, keys, "it was saved as one with {}, but another tool has changed one")
        elif "tensor" in node and is_variable and not refs_of(like):
            # A model that went through `jax.jit` is saved with copies of a shared variable. `like` ties them again.
            group = "like", id(boxed)
            self._require_equal(group, node, keys, "`like` shares it with {}, but the two differ in the checkpoint")
        if "shared_value" in node:
            message = "it was saved with the value of {}, but another tool has changed one"
            self._require_equal(("value", node["shared_value"]), {"tensor": node["tensor"]}, keys, message)
        if refs_of(like):
            self.reads.append((0, content))
            return lambda: boxed
        content = self._once(group, content)
        if "tensor" in node:
            self.reads.append((self.leaves.tensors[node["tensor"]].nbytes, content))
        if boxed is like:
            return content
        return self._once((group, id(type(boxed))) if group and is_variable else None, lambda: close(content()))

    def _require_equal(self, group: Hashable, node: Node, keys: Keys, message: str) -> None:
        """Only the first node of a group is read, so the others must not say anything else."""
        first, its_keys = self.firsts.setdefault(group, (node, keys))
        if first != node and self._contents(first) != self._contents(node):
            self._problem(keys, message.format(repr(join(its_keys))))

    def _contents(self, node: Node) -> list[tuple[str, object]]:
        def content(field: str, x: Any) -> object:
            if field == "bounds" and isinstance(x, dict):
                return content("tensor", x["ends"])
            if field not in _TENSORS:
                return x
            return hashlib.sha256(to_host(self.leaves.tensors[x].fetch()).reshape(-1).view(np.uint8).data).digest()

        fields = (field for below in manifest.nodes(node) for field in below.items())
        return [(field, content(field, x)) for field, x in fields if field not in ("children", "seats")]

    def _once(self, group: Hashable, build: Build) -> Build:
        return _Once(build) if group is None else self.shared.setdefault(group, _Once(build))

    def _is_relaid(self, node: Node, like: object, keys: Keys) -> bool:
        if self.relaid is None:
            return False
        shapes = self.leaves.tensors[node["tensor"]].shape if "tensor" in node else None, getattr(like, "shape", None)
        parts = (name for name, _ in manifest.children(node) if "fn" in node)
        if any(
            self.relaid.covers((*keys, name)) for name in (*parts, *(like.parts if isinstance(like, Derived) else ()))
        ):
            return True
        return self.relaid.covers(keys) or shapes == tuple((size,) for size in self.relaid.sizes)

    def _content(self, node: Node, like: object, keys: Keys) -> Build:
        kind, is_branch = node["kind"], "children" in node or node["kind"] in _EMPTY
        branch = None if like is NO_LIKE else pytrees.branch(like)
        if kind == "derived" or isinstance(like, Derived):
            return self._derived(node, like, keys)
        if like is NO_LIKE and is_branch:
            return self._alone(node, keys)
        if kind == "optimizer" and isinstance(like, OptimizerState):
            return self._optimizer(node, like, keys)
        if branch is not None and (kind == "optimizer" or isinstance(like, OptimizerState)):
            side = "the checkpoint" if kind == "optimizer" else "`like`"
            return self._problem(keys, f"only {side} has the state of an hp.optimizer here")
        if is_branch and branch is not None:
            builds = self._children(manifest.children(node), branch[0], keys)
            return lambda: branch[1]([build() for build in builds])
        if is_branch or branch is not None:
            self._only_saved(node, keys)
            self._only_like(like, keys)
            return lambda: None
        try:
            return functools.partial(_at, keys, _at(keys, lambda: self.leaves.plan(node, like)))
        except Mismatch as mismatch:
            return self._problem(keys, str(mismatch))

    def _derived(self, node: Node, like: object, keys: Keys) -> Build:
        try:
            fn, templates = _at(keys, lambda: deserialize_derived.planned(node, like, self.leaves.tensors))
        except Mismatch as mismatch:
            return self._problem(keys, str(mismatch))
        parts = {name: self.plan(child, templates[name], (*keys, name)) for name, child in manifest.children(node)}
        return lambda: with_parts(fn, {name: build() for name, build in parts.items()})

    def _alone(self, node: Node, keys: Keys) -> Build:
        kind = node["kind"]
        if kind in _EMPTY:
            return lambda: _EMPTY[kind]
        if kind not in _PLAIN:
            name = node.get("type", "OptimizerState")
            return self._problem(keys, f"a checkpoint holds no classes, so this {name} needs like= with its structure")
        builds = {key: self.plan(child, NO_LIKE, (*keys, key)) for key, child in manifest.children(node)}
        if kind == "dict":
            return lambda: {key: build() for key, build in builds.items()}
        return lambda: _PLAIN[kind](build() for build in builds.values())

    def _children(self, saved: list[tuple[Hashable, Node]], given: pytrees.Children, keys: Keys) -> list[Build]:
        # Containers disagree on whether an index is 0 or "0", so that counts only where it tells two children apart.
        label = str if all(len({str(key) for key, _ in side}) == len(side) for side in (saved, given)) else repr
        unused = {label(key): (key, child) for key, child in saved}
        builds: list[Build] = []
        for key, child in given:
            if label(key) in unused:
                builds.append(self.plan(unused.pop(label(key))[1], child, (*keys, key)))
            else:
                self._only_like(child, (*keys, key))
                builds.append(lambda empty=child: empty)  # type: ignore[misc]
        for key, node in unused.values():
            self._only_saved(node, (*keys, key))
        return builds

    def _only_saved(self, node: Node, keys: Keys) -> None:
        if "children" not in node and node["kind"] not in _EMPTY:
            self._problem(keys, "only in the checkpoint")
        for key, child in manifest.children(node):
            self._only_saved(child, (*keys, key))

    def _only_like(self, like: object, keys: Keys) -> None:
        for its_keys, _, _ in pytrees.leaves(like, keys):
            self._problem(its_keys, "only in `like`")

    def _optimizer(self, node: Node, like: OptimizerState, keys: Keys) -> Build:
        with _paths.at(join(keys)):
            seats = tuple(self._seat(seat) for seat in node["seats"])
        saved, given = ({s.path: dataclasses.replace(s, cohort=0) for s in side} for side in (seats, like.layout.seats))
        for path in sorted(saved.keys() & given.keys()):
            if saved[path].value_shape != given[path].value_shape:
                shapes = f"{saved[path].value_shape} in the checkpoint, {given[path].value_shape} in `like`"
                self._problem((*keys, "layout", path), f"the parameter has shape {shapes}")
        paths = frozenset(path for path in saved.keys() | given.keys() if saved.get(path) != given.get(path))
        ours, theirs = (sum(math.prod(seat.shape) for seat in side) for side in (seats, like.layout.seats))
        planner = dataclasses.replace(self, relaid=_Relaid(paths, (ours, theirs)) if paths else None)
        parts = dict(manifest.children(node))
        inner_like: Any = like.inner
        if self.version < 3 and isinstance(inner_like, OwnClocksState):
            # Version 0.1 kept fewer clocks for some optimizers. `Trainer` and Haiku's `train` complete the table.
            inner_like = inner_like._replace(clocks=cast(Any, NO_LIKE))
        inner = planner.plan(parts["inner"], inner_like, (*keys, "inner"))
        clocks = self.plan(parts["clocks"], NO_LIKE, (*keys, "clocks"))
        masks = parts["was_trainable"]
        same_masks = dict(manifest.children(masks)).keys() == like.was_trainable.keys()
        was_trainable = self.plan(masks, like.was_trainable if same_masks else NO_LIKE, (*keys, "was_trainable"))
        return lambda: OptimizerState(
            inner=inner(), clocks=clocks(), was_trainable=was_trainable(), layout=Layout(seats)
        )

    def _seat(self, node: Node) -> Seat:
        value_shape = tuple(node["value_shape"])
        rules = encoding.decode(node, value_shape, self.leaves.params.fetch)
        storage_for(rules)  # refuses one that is unknown
        return Seat(node["path"], rules, value_shape, tuple(node["shape"]), node["cohort"])
