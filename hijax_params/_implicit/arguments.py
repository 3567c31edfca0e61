"""The arguments of a function with a custom gradient: which are traced, and which stay Python values."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import valid_jaxtype

from .._jax.tracing import is_ref
from .._jax.types import T
from .._rules.rules import Rules
from .._storage import hitype
from .lifted import boxed, unboxed

Rule = Callable[..., tuple[T, Callable[[Any], object]]]


class Arguments(NamedTuple):
    """The arguments of one call. The rule gets `args`, and the others go to the function alone."""

    args: tuple[Any, ...]
    static: dict[int, Any]  # by position
    keywords: dict[str, Any]

    def call(self, fn: Callable[..., T], /, *args: object, **keywords: object) -> T:
        """`fn` with `args` in the place of ours, and with `keywords` on top of ours."""
        given = list(args)
        for position, value in sorted(self.static.items()):
            given.insert(position, value)
        return fn(*given, **self.keywords | keywords)


Runner = Callable[[Callable[..., Any], Rule[Any], Arguments], object]


def decorate(
    run: Runner,
    fn: Callable[..., object] | None,
    rule: Rule[object] | None,
    static_argnums: int | Sequence[int],
    *,
    takes_module: bool = False,
) -> Callable[..., Any]:
    """The function that calls `run(fn, rule, arguments)`, or with no `fn` a decorator that makes it.

    It is a plain function, since linen and Haiku take nothing else for a method.
    """
    if fn is None and callable(rule):
        return lambda fn: decorate(run, fn, rule, static_argnums, takes_module=takes_module)
    if not (callable(fn) and callable(rule)):
        raise TypeError(
            f"custom_gradient(fn, rule) needs two functions, but got {fn!r} and {rule!r}. "
            "As a decorator, it is @custom_gradient(rule=rule)."
        )
    positions = tuple(static_argnums) if isinstance(static_argnums, Iterable) else (static_argnums,)
    if not all(type(position) is int and position >= 0 for position in positions):
        raise ValueError(f"static_argnums must be positions from 0 on, but it is {static_argnums!r}.")

    @functools.wraps(fn, updated=functools.WRAPPER_UPDATES if inspect.isfunction(fn) else ())
    def call(*args: object, **keywords: object) -> object:
        first = (0,) if takes_module or (args and is_method(fn) and not _is_an_argument(args, rule)) else ()
        static = {at: x for at, x in enumerate(args) if at in (*first, *positions)}
        return run(fn, rule, Arguments(tuple(x for at, x in enumerate(args) if at not in static), static, keywords))

    return call


def is_method(fn: Callable[..., object]) -> bool:
    return inspect.isfunction(fn) and next(iter(inspect.signature(fn).parameters), None) == "self"


def _is_an_argument(args: Sequence[object], rule: Rule[object]) -> bool:
    """Whether `self` is a pytree of arrays that the rule takes, like any other."""
    try:
        check_traceable(args[0])
        inspect.signature(rule).bind("apply", "params", *args)
    except TypeError:
        return False
    return True


def check_traceable(args: object) -> None:
    for leaf in jax.tree.leaves(args):
        if is_ref(leaf) or not (hitype.type_of(leaf) or valid_jaxtype(leaf)):
            raise TypeError(
                f"the arguments of a custom_gradient function must be arrays or pytrees of them, but one holds a "
                f"{'Ref' if is_ref(leaf) else type(leaf).__name__}. Let `fn` close over it instead, pass it by "
                "keyword, or list it in static_argnums."
            )


def _is_array(leaf: object) -> bool:
    return not is_ref(leaf) and (isinstance(leaf, jax.Array | np.ndarray) or hitype.type_of(leaf) is not None)


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a trace depends on: arguments and keywords, with their arrays taken out."""

    treedef: jax.tree_util.PyTreeDef
    fixed: dict[int, tuple[type, object]]  # by position, the leaves that are not traced. 1 and 1.0 differ in type
    rules: list[Rules | None]
    types: list[jax.core.AbstractValue]

    @classmethod
    def of(cls, args: tuple[object, ...], keywords: Mapping[str, object]) -> tuple[Signature, list[jax.Array]]:
        """A positional flag becomes a NumPy boolean, which serves as an array (`~flag`) and in an `if`."""
        leaves, treedef = jax.tree.flatten((args, keywords))
        count = len(jax.tree.leaves(args))
        fixed: dict[int, object] = {at: np.bool_(x) for at, x in enumerate(leaves[:count]) if is_flag(x)}
        fixed |= {at: x for at, x in enumerate(leaves) if at >= count and not _is_array(x)}
        arrays, rules = unboxed([x for at, x in enumerate(leaves) if at not in fixed])
        return cls(treedef, {at: (type(x), x) for at, x in fixed.items()}, rules, list(map(jax.typeof, arrays))), arrays

    def filled(self, arrays: Iterable[jax.Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and the keywords."""
        given = iter(boxed(arrays, self.rules))
        leaves = [self.fixed[at][1] if at in self.fixed else next(given) for at in range(self.treedef.num_leaves)]
        return self.treedef.unflatten(leaves)

    def traced(self, leaves: Iterable[T]) -> list[T]:
        """From one item for each leaf, the items of the leaves that are traced."""
        return [x for at, x in enumerate(leaves) if at not in self.fixed]


def is_flag(leaf: Any) -> bool:
    """`jax.vjp` and the like hand a NumPy boolean on as an array with no axes."""
    is_scalar = getattr(leaf, "dtype", None) == np.bool_ and np.shape(leaf) == () and not isinstance(leaf, jax.Array)
    return isinstance(leaf, bool) or is_scalar
