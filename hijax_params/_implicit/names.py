"""Which parameter or state each array that a function closes over comes from.

The named leaves are traced too, and matched with the function's by what both traces capture. So it does not matter
how a framework copies or reads its variables on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax

from .._jax.tracing import is_ref
from .._param import Param
from .._trees.sites import Sites
from .lifted import Lifted

Kind = Literal["param", "state", "data"]


class Name(NamedTuple):
    kind: Kind
    path: str | None


Named = Callable[[], Iterable[tuple[Name, object]]]
DATA = Name("data", None)


def named_in(tree: object, kind: Kind, prefix: str = "") -> Iterator[tuple[Name, object]]:
    """The floating-point leaves of `tree`, by path."""
    sites = [site for site in Sites(tree).all if site.is_parameter or is_ref(site.leaf)]
    return ((Name(kind, f"{prefix}/{site.path}".strip("/")), site.leaf) for site in sites)


def _numbers(leaf: Any) -> jax.Array:
    return leaf.raw if isinstance(leaf, Param) else leaf[...] if is_ref(leaf) else leaf


class Names:
    """`shapes` has all the parameters by path, whether the function uses them or not."""

    def __init__(self, named: Named) -> None:
        names = list[Name]()

        def raws() -> tuple[list[object], None]:
            found = list(named())
            names.extend(name for name, _ in found)
            return [_numbers(leaf) for _, leaf in found], None

        self._traced = Lifted(raws)  # it keeps alive the objects whose ids are the keys below
        self._by_source: dict[Hashable, Name] = {}
        for name, slot in zip(names, self._traced.body.outputs, strict=True):
            for source in self._traced.sources(slot):
                self._by_source.setdefault(source, name)
        self.shapes = {
            name.path: jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            for name, aval in zip(names, self._traced.out_types, strict=True)
            if name.kind == "param"
        }

    def of(self, lifted: Lifted, position: int) -> Name:
        """The name of one of `lifted.values`."""
        sources = lifted.sources(lifted.body.inputs[position])
        return next((self._by_source[source] for source in sources if source in self._by_source), DATA)
