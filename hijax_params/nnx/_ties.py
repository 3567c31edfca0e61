"""Reading a tie inside a model, where no `apply` could resolve it.

A variable cannot see the module around it, and transforms rebuild both. So the innermost module that has both ends
of a tie gets one static attribute with their paths. Flax sets it whenever it rebuilds the module, and that enters the
module in a weak registry, where the tie's variable finds it. Nothing is cached, so a read has today's target.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping

import jax
from flax import nnx

from .._jax.arraylike import read
from .._param import Derived, Param, Tie, resolved, with_parts
from .._trees import walk
from .._trees.sites import Sites, open_node

Link = tuple[str, Tie, str]  # from the module: the path of a variable, a tie in it, and the path of its target

_ATTRIBUTE = "_pytree__ties"  # Flax prints no attribute with this prefix
_MODULES: weakref.WeakValueDictionary[int, nnx.Pytree] = weakref.WeakValueDictionary()


class _Registering:
    def __set__(self, module: nnx.Pytree, links: tuple[Link, ...]) -> None:
        # Transforms put placeholders there for a while. Only a new weight, as from `hp.unwrap`, ends a tie.
        if links := tuple(link for link in links if not _has_ended(_at(module, link[0]), link[1])):
            vars(module)[_ATTRIBUTE], _MODULES[id(module)] = links, module


setattr(nnx.Pytree, _ATTRIBUTE, _Registering())


def _has_ended(node: object, tie: Tie) -> bool:
    return isinstance(node, nnx.Variable | dict) and tie not in ties_in(open_node(node))


def ties_in(leaf: object) -> list[Tie]:
    if not isinstance(leaf, Derived):
        return []
    return [leaf.fn] if isinstance(leaf.fn, Tie) else [tie for part in leaf.parts.values() for tie in ties_in(part)]


def _descent(node: object, path: str) -> Iterator[tuple[object, str]]:
    """Each node on the way to `path`, with the rest of the path from there."""
    yield node, path
    if path:
        if isinstance(node, nnx.Variable):  # the parts of a Derived
            node = node.get_value()
        level = None if isinstance(node, nnx.Pytree) else walk.branch(node)
        for key, child in vars(node).items() if isinstance(node, nnx.Pytree) else level.children if level else ():
            if f"{path}/".startswith(f"{key}/"):
                yield from _descent(child, path[len(str(key)) + 1 :])


def _at(node: object, path: str) -> object:
    return next((found for found, rest in _descent(node, path) if not rest), None)


def link(tree: object) -> None:
    """Tell the modules in `tree` of the ties in them."""
    sites = Sites(tree)
    for site in sites.distinct(sites.derived):
        if isinstance(tie := site.leaf.fn, Tie):
            path, target = [site, *site.owners][-1].path, site.tied_to
            for module, rest in reversed(list(_descent(tree, path))):
                prefix = path.removesuffix(rest)
                # An nnx.Dict would take the attribute for one more key.
                if isinstance(module, nnx.Pytree) and not isinstance(module, Mapping) and target.startswith(prefix):
                    links = (*vars(module).get(_ATTRIBUTE, ()), (rest, tie, target.removeprefix(prefix)))
                    object.__setattr__(module, _ATTRIBUTE, tuple(dict.fromkeys(links)))
                    break


def readable(leaf: Param | Derived, variable: nnx.Variable) -> Param | Derived:
    """`leaf`, which is in `variable`, with ties that can be read."""
    if not isinstance(leaf, Derived) or not ties_in(leaf):
        return leaf
    if isinstance(leaf.fn, Tie):
        return resolved(leaf.fn, functools.partial(_value, leaf.fn, variable))
    return with_parts(leaf.fn, {name: readable(part, variable) for name, part in leaf.parts.items()})


def _value(tie: Tie, variable: nnx.Variable) -> jax.Array:
    found = [
        (module._pytree__state.trace_state.is_valid(), _at(module, target))
        for module in list(_MODULES.values())
        for path, other, target in vars(module).get(_ATTRIBUTE, ())
        if other == tie and _at(module, path) is variable
    ]
    # `nnx.merge` may have put one variable into several models. That of the running trace is the one in use.
    found = [each for each in found if each[0]] or found
    targets = {
        id(target): target for _, target in found if isinstance(target, nnx.Variable) or hasattr(target, "dtype")
    }
    if len(targets) != 1:
        where = "is in several models, with different targets" if targets else "is apart from the module that has both"
        raise TypeError(
            f"{tie.path!r} is tied to {tie.to!r}, and its variable {where}. Call hp.unwrap on the whole model first. "
            "To pass the variable to a jax.numpy function, read it as variable[...]."
        )
    return tie.apply(read(*targets.values()))
