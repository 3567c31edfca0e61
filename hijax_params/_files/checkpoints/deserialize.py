"""Planning the load of one of our checkpoints: the nodes of its manifest are walked beside the template, `like`.

The checkpoint decides the numbers, the rules and what is shared. The template gives what a file cannot hold: classes,
functions and shardings. Children are matched by key and not by the type of their container, so a dict loads into a
dataclass or a module.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import optax

from ..._optimizer import Layout, OptimizerState, Seat
from ..._param import Derived, Param, refs_of, with_parts
from ..._rules import encoding
from ..._storage import storage_for
from ..._trees import paths as _paths
from ..._trees.frameworks import box_for, linked, load_backends
from ..._trees.paths import join
from ..._trees.walk import Keys, unboxed
from .. import pytrees
from ..errors import Mismatch, listing
from ..loader import Build, Loader, Step
from ..migrations import migrate_node
from ..tensors import digest, to_host
from . import deserialize_array, deserialize_derived, manifest
from .deserialize_param import ParamPlanner
from .manifest import NO_LIKE, Checkpoint, Node

_PLAIN = {"dict": dict, "list": list, "tuple": tuple}
_EMPTY = {"none": None, "absent": optax.MaskedNode()}


def deserialize(checkpoint: Checkpoint, like: object) -> Any:
    load_backends()
    loader = Loader()
    build = _Planner(checkpoint, loader).plan(checkpoint.tree, NO_LIKE if like is None else like, ())
    if loader.problems:
        heading = "it cannot be loaded as it is" if like is None else "it does not fit `like`"
        raise ValueError(listing(heading, loader.problems))
    has_derived = any("fn" in node for node in manifest.nodes(checkpoint.tree))
    return loader.run(lambda: linked(build()) if has_derived else build())


@dataclasses.dataclass(frozen=True)
class _LayoutChange:
    """How the layout of a saved optimizer state differs from that of `like`, as when other parameters are frozen."""

    paths: frozenset[str]  # of the parameters whose seats differ
    flat_shapes: tuple[tuple[int], tuple[int]]  # of the state of `optax.flatten`, in the checkpoint and in `like`


class _Planner:
    """Each method that returns a `Build` plans one node. What does not fit goes to the loader's problems."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        self.version, self.tensors, self.loader = checkpoint.version, checkpoint.tensors, loader
        self.params = ParamPlanner(checkpoint.tensors, loader)
        self._layout_change: _LayoutChange | None = None  # inside the optimizer state that is being planned
        self._steps: dict[Hashable, Step] = {}  # by the group of nodes that become one object
        self._firsts: dict[Hashable, tuple[Node, Keys]] = {}  # the first node of each group
        self._ref_sources: dict[int, Hashable] = {}  # by the id of a Ref of `like`, the saved value that it gets

    def plan(self, node: Node, boxed: object, keys: Keys) -> Build:
        """`boxed` is the template of the node, with any boxes of a framework around it."""
        like, close = unboxed(boxed)
        content = self._content_in_saved_layout(node, migrate_node(node, like, self.version), keys)
        group = self._group(node, boxed, like, keys)
        if content is None:
            return lambda: None
        # Each Ref is filled in place, whatever it was saved as one with.
        step = self._step(None if refs_of(like) else group, content, keys)
        if "tensor" in node:
            self.loader.reads.append((self.tensors[node["tensor"]].nbytes, step))
        if refs_of(like):
            return lambda: boxed
        if boxed is like:
            return step
        return self._step((group, id(type(boxed))) if group and box_for(boxed) else None, lambda: close(step()), keys)

    def _step(self, group: Hashable, build: Build, keys: Keys) -> Step:
        step = Step(join(keys), build)
        return step if group is None else self._steps.setdefault(group, step)

    def _problem(self, keys: Keys, what: str) -> Build:
        self.loader.problems.append(f"{join(keys)!r}: {what}" if keys else what)
        return lambda: None

    # Sharing

    def _group(self, node: Node, boxed: object, like: object, keys: Keys) -> Hashable:
        """A key that is equal for the nodes that become one object, or None for a node that stands alone."""
        group: Hashable = None
        if "shared" in node:  # a leaf is shared as it was when saved, and a container only if `like` shares it too
            group = node["shared"], id(like) if "children" in node else None
            self._require_equal(group, node, keys, "it was saved as one with {}, but another tool has changed one")
        elif "tensor" in node and box_for(boxed) and not refs_of(like):
            # A model that went through `jax.jit` is saved with copies of a shared variable. `like` ties them again.
            group = "like", id(boxed)
            self._require_equal(group, node, keys, "`like` shares it with {}, but the two differ in the checkpoint")
        if "shared_value" in node:
            message = "it was saved with the value of {}, but another tool has changed one"
            self._require_equal(("value", node["shared_value"]), {"tensor": node["tensor"]}, keys, message)
        return group

    def _require_equal(self, group: Hashable, node: Node, keys: Keys, message: str) -> None:
        """Only the first node of a group is loaded, so the others must have the same fields and numbers."""
        first, its_keys = self._firsts.setdefault(group, (node, keys))
        if first != node and self._fingerprint(first) != self._fingerprint(node):
            self._problem(keys, message.format(repr(join(its_keys))))

    def _fingerprint(self, node: Node) -> list[tuple[str, object]]:
        """The fields of `node` and of all below it, with a digest in the place of each tensor's name."""

        def resolved(field: str, x: Any) -> object:
            if field == "bounds" and isinstance(x, dict):
                return resolved("tensor", x["ends"])
            return digest(to_host(self.tensors[x].fetch())) if field in ("tensor", "raw", "mask") else x

        fields = (field for below in manifest.nodes(node) for field in below.items())
        return [(field, resolved(field, x)) for field, x in fields if field not in ("children", "seats")]

    # Leaves and containers

    def _content(self, node: Node, like: object, keys: Keys) -> Build:
        """Plan what is inside the boxes."""
        kind, is_branch = node["kind"], "children" in node or node["kind"] in _EMPTY
        branch = None if like is NO_LIKE else pytrees.branch(like)
        is_derived = kind == "derived" or isinstance(like, Derived)
        if is_derived or (branch is None and not is_branch):
            try:
                return self._derived(node, like, keys) if is_derived else self._leaf(node, like, keys)
            except Mismatch as mismatch:
                return self._problem(keys, str(mismatch))
        if like is NO_LIKE:
            return self._without_template(node, keys)
        if kind == "optimizer" and isinstance(like, OptimizerState):
            return self._optimizer(node, like, keys)
        if branch is not None and (kind == "optimizer" or isinstance(like, OptimizerState)):
            side = "the checkpoint" if kind == "optimizer" else "`like`"
            return self._problem(keys, f"only {side} has the state of an hp.optimizer here")
        if is_branch and branch is not None:
            builds = self._children(manifest.children(node), branch.children, keys)
            return lambda: branch.rebuild([build() for build in builds])
        self._only_saved(node, keys)
        self._only_like(like, keys)
        return lambda: None

    def _leaf(self, node: Node, like: object, keys: Keys) -> Build:
        if node["kind"] in ("external", "literal"):
            return deserialize_array.plan_constant(node, like)
        with _paths.at(join(keys)):
            tensor = self.tensors[node["tensor"]]
            deserialize_array.check_type(node, tensor, like)
            for ref in refs_of(like)[:1]:
                source = next((field, node[field]) for field in ("shared_value", "shared", "tensor") if field in node)
                if self._ref_sources.setdefault(id(ref), source) != source:
                    raise Mismatch(
                        "`like` has this Ref in another place too, but the checkpoint has two separate values"
                    )
            if node["kind"] == "param" or isinstance(like, Param):
                return self.params.plan(node, like)
            return deserialize_array.plan(node, tensor, like, self.loader)

    def _derived(self, node: Node, like: object, keys: Keys) -> Build:
        with _paths.at(join(keys)):
            fn, templates = deserialize_derived.function_and_templates(node, like, self.tensors)
        parts = {name: self.plan(child, templates[name], (*keys, name)) for name, child in manifest.children(node)}
        return lambda: with_parts(fn, {name: build() for name, build in parts.items()})

    def _without_template(self, node: Node, keys: Keys) -> Build:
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

    # Optimizer state

    def _optimizer(self, node: Node, like: OptimizerState, keys: Keys) -> Build:
        with _paths.at(join(keys)):
            seats = tuple(self._seat(seat) for seat in node["seats"])
        saved, given = ({s.path: dataclasses.replace(s, cohort=0) for s in side} for side in (seats, like.layout.seats))
        for path in sorted(saved.keys() & given.keys()):
            if saved[path].value_shape != given[path].value_shape:
                shapes = f"{saved[path].value_shape} in the checkpoint, {given[path].value_shape} in `like`"
                self._problem((*keys, "layout", path), f"the parameter has shape {shapes}")
        paths = frozenset(path for path in saved.keys() | given.keys() if saved.get(path) != given.get(path))
        saved_size, given_size = (sum(math.prod(seat.shape) for seat in side) for side in (seats, like.layout.seats))
        parts, outer = dict(manifest.children(node)), self._layout_change

        self._layout_change = _LayoutChange(paths, ((saved_size,), (given_size,))) if paths else None
        inner = self.plan(parts["inner"], like.inner, (*keys, "inner"))
        self._layout_change = outer

        clocks = self.plan(parts["clocks"], NO_LIKE, (*keys, "clocks"))
        same_masks = dict(manifest.children(parts["was_trainable"])).keys() == like.was_trainable.keys()
        masks = self.plan(
            parts["was_trainable"], like.was_trainable if same_masks else NO_LIKE, (*keys, "was_trainable")
        )
        return lambda: OptimizerState(inner=inner(), clocks=clocks(), was_trainable=masks(), layout=Layout(seats))

    def _seat(self, node: Node) -> Seat:
        value_shape = tuple(node["value_shape"])
        rules = encoding.decode(node, value_shape, self.params.fetch)
        storage_for(rules)  # this raises for an unknown storage
        return Seat(node["path"], rules, value_shape, tuple(node["shape"]), node["cohort"])

    def _content_in_saved_layout(self, node: Node, like: object, keys: Keys) -> Build | None:
        """As `_content`, but None if the node does not fit.

        The checkpoint decides the layout of optimizer state. So where `like` has another, and the node does not fit
        for that reason, it is planned again with no template.
        """
        problems, reads = self.loader.problems, self.loader.reads
        count, first_read = len(problems), len(reads)
        content = self._content(node, like, keys)
        if len(problems) > count and like is not NO_LIKE and self._has_other_layout(node, like, keys):
            against_like = problems[count:]
            del problems[count:], reads[first_read:]
            content = self._content(node, NO_LIKE, keys)
            if len(problems) > count:
                problems[count:] = against_like
        return content if len(problems) == count else None

    def _has_other_layout(self, node: Node, like: object, keys: Keys) -> bool:
        """Whether the node is the state of a parameter whose seat differs, of a Derived with such a part, or of all."""
        if (change := self._layout_change) is None:
            return False
        parts = [name for name, _ in manifest.children(node) if "fn" in node]
        parts += list(like.parts) if isinstance(like, Derived) else []
        places = [keys, *((*keys, name) for name in parts)]
        if any(join(place[start:]) in change.paths for place in places for start in range(len(place) + 1)):
            return True
        return (
            "tensor" in node
            and (self.tensors[node["tensor"]].shape, getattr(like, "shape", None)) == change.flat_shapes
        )
