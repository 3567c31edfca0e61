"""Ties in linen's `apply`. A module sees only its own variables, so ties are resolved before any of them runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import flax.core
import jax

from .._jax.types import T
from .._param import Derived, Param, Tie, rules_of, with_parts
from .._trees.reading import Reader
from .._trees.sites import Site, Sites


@dataclasses.dataclass(frozen=True)
class _Resolved:
    """The function of what stands in for a tie. Its one part is the value, which `nn.scan` and the like can carry."""

    tie: Tie

    def __call__(self, value: jax.Array) -> jax.Array:
        return value

    def parts_for(self, value: jax.Array) -> NoReturn:
        raise ValueError(f"{self.tie.path!r} is tied to {self.tie.to!r}, so it cannot be assigned. Assign to that.")


def _replaced(tree: T, kind: type, replace: Callable[[Reader, Site], Derived]) -> T:
    """`tree` with `replace` applied to each Derived whose function is a `kind`. Most trees have none, and no walk."""

    def is_wanted(node: object) -> bool:
        return isinstance(node, Derived) and isinstance(node.fn, kind)

    def has_any(node: object) -> bool:
        if isinstance(node, Mapping):  # linen takes keys that JAX could not sort
            return any(map(has_any, node.values()))
        return any(map(is_wanted, jax.tree.leaves(node, is_leaf=lambda x: isinstance(x, Param) or is_wanted(x))))

    if not has_any(tree):
        return tree
    sites = Sites(tree)
    return sites.map(
        functools.partial(replace, Reader(sites)), [site for site in sites.derived if is_wanted(site.leaf)]
    )


def _resolved(reader: Reader, site: Site) -> Derived:
    value = reader.value(site)
    frozen = all(rules_of(source.leaf).frozen for source in reader.sources(site))  # for `frozen_statistics`
    return with_parts(_Resolved(site.leaf.fn), {"value": Param(value, frozen=frozen)})


def _resolving_ties(apply: Callable[..., Callable[..., Any]]) -> Callable[..., Callable[..., Any]]:
    @functools.wraps(apply)
    def resolving(
        fn: Callable[..., object], mutable: object = False, *args: object, **kwargs: object
    ) -> Callable[..., object]:
        applied = apply(fn, mutable, *args, **kwargs)

        @functools.wraps(applied)
        def wrapper(variables: object, *args: object, **kwargs: object) -> object:
            resolved = _replaced(variables, Tie, _resolved)
            result = applied(resolved, *args, **kwargs)
            if resolved is variables or mutable is False:
                return result
            return result[0], _replaced(result[1], _Resolved, lambda _, site: with_parts(site.leaf.fn.tie, {}))

        return wrapper

    return resolving


flax.core.apply = _resolving_ties(flax.core.apply)
