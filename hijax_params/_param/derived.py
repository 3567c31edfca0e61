"""Derived: a parameter that is computed from others.

It is an ordinary pytree node whose children are its parts, so their rules need nothing from it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import callers, pytrees
from .._jax.arraylike import ArrayLike, read
from .._jax.dtypes import is_integers
from .._jax.patches import accept_as_operand, defer_products_to
from .._jax.tracing import Tracer, is_differentiated
from .._jax.types import Shape
from .._rules.formula import Formula, Function
from .._rules.hold import hold
from . import custom_derivatives, products
from .options import Value
from .param import Param
from .tie import Tie

_Aux = tuple[Function, tuple[str, ...]]


class Derived(custom_derivatives.Readable):
    """A parameter whose `.value` is `fn(**values of the parts)`. It reads like an array wherever a Param does.

    Each part is a Param, another Derived, or an array, which becomes a Param. Their paths continue this one's, so
    rules, optimizers, `summary` and checkpoints apply to them. `fn` is static: define it once, as a new `lambda`
    compiles again, and write it for any number of leading axes if `scan` or `vmap` is to slice the parts.

    `fn` may be an object with these members, which are all optional:

    - `take(index, **parts)`, `matmul(x, **parts)` and `rmatmul(x, **parts)` give `w[index]`, `w @ x` and `x @ w` more
      cheaply than the value does, or None. They get the parts themselves. `index` is an array of integers, and `x` is
      a matrix. Under `hp.specialize` each product that sums over one axis becomes one of these calls.
    - `parts_for(value)` gives arrays, by name, for the parts that take a loaded value. An adapter's is its base.
    - `stacked` is the number of leading axes that are layers, for `hp.specialize` and for `index=`.
    - `astype(dtype)` gives the function for a value of that dtype, where `dtype=` must leave the parts as they are.
    - `frozen_because` is the message for an attempt to release a part, and `label` is what `summary` shows.

    Args:
        fn: a hashable function that takes the values of the parts by keyword, and returns one array.
        **parts: its arguments.

    >>> def weight_norm(length, direction):
    ...     return length * direction / jnp.linalg.norm(direction)
    >>> w = hp.Derived(weight_norm, length=hp.Param(10.0, frozen=True), direction=jnp.array([3.0, 4.0]))
    >>> print(w.value, jax.grad(jnp.sum)(w).parts["length"].raw)
    [6. 8.] 0.0
    """

    # `_resolve` gives the value of a tie that `unravel` has made. It is no part of the pytree.
    __slots__ = ("__weakref__", "_resolve", "fn", "parts")
    fn: Function
    parts: dict[str, Param | Derived]
    _resolve: Callable[[], jax.Array]

    def __init__(self, fn: Function, **parts: Value) -> None:
        if not (callable(fn) and isinstance(fn, Hashable)):
            raise TypeError(f"Derived takes a hashable function and its parts, as in Derived(f, a=x), but got {fn!r}.")
        if not (parts or isinstance(fn, Tie)):
            raise TypeError("Derived got no parts. Pass the arguments of its function by keyword: Derived(f, a=x).")
        self.fn, self.parts = fn, {}
        for name, part in sorted(parts.items()):
            try:
                self.parts[name] = part if isinstance(part, Param | Derived) else Param(part)
            except TypeError as error:
                raise TypeError(f"the part {name!r} cannot be a parameter: {error}") from error
        self._type()  # so that a function that does not fit its parts fails here

    @property
    def value(self) -> jax.Array:
        """The array that the model computes with."""
        return self._resolve() if hasattr(self, "_resolve") else self.value_from(lambda part: part.value)

    @value.setter
    def value(self, value: object) -> None:
        raise AttributeError("a derived parameter has no value of its own to assign. Assign to one of its `.parts`.")

    @property
    def raw(self) -> NoReturn:
        raise AttributeError(
            "a derived parameter has a `.raw` for each of its `.parts`. See hp.unwrap(tree, raw=True)."
        )

    def value_from(self, value_of: Callable[[Param | Derived], jax.Array]) -> jax.Array:
        """The value, if `value_of` gives that of each part."""
        self.check()
        values = {name: value_of(part) if isinstance(part, ArrayLike) else part for name, part in self.parts.items()}
        is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in values.values())
        return jax.eval_shape(lambda values: self.fn(**values), values) if is_abstract else self.fn(**values)

    def check(self) -> None:
        """Raise if a part trains that must not."""
        reason = getattr(self.fn, "frozen_because", None)
        if reason and any(getattr(part, "frozen", None) is False for part in self.parts.values()):
            raise ValueError(reason)

    @property
    def frozen(self) -> bool:
        """Whether all parts are frozen. Setting it sets them all. A tie cannot see its target, and says False."""
        return bool(self.parts) and all(part.frozen for part in self.parts.values())

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        if isinstance(self.fn, Tie):
            raise AttributeError(f"{self.fn.path!r} is tied to {self.fn.to!r}, and follows it. Freeze or release that.")
        changed = copy.copy(self)
        for part in changed.parts.values():
            part.frozen = frozen
        changed.check()
        self.parts = changed.parts

    def _type(self) -> jax.ShapeDtypeStruct:
        if isinstance(self.fn, Tie):
            return jax.ShapeDtypeStruct(self.fn.shape, jnp.dtype(self.fn.dtype))
        types = tuple((name, part.shape, part.dtype) for name, part in self.parts.items())
        return (_remembered_type if isinstance(self.fn, Formula) else _result_type)(self.fn, types)

    @property
    def shape(self) -> Shape:
        return self._type().shape

    @property
    def dtype(self) -> np.dtype:
        return self._type().dtype

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.value)

    def _shortcut(self, name: products.Name, operand: object) -> jax.Array | None:
        self.check()
        method = getattr(self.fn, name, None)
        return products.specialized(name, self, operand) if method is None else method(operand, **self.parts)

    def __getitem__(self, index: object) -> jax.Array:
        part = self._shortcut("take", index)
        if part is None:
            return self.__jax_array__()[index]
        if not (hasattr(self.fn, "take") and is_integers(index) and isinstance(part, Tracer)):
            return part
        # As for an array, a row that is out of range reads as the nearest one, and has no derivative.
        ids = jnp.expand_dims(jnp.asarray(index).astype(int), range(np.ndim(index), part.ndim))  # type: ignore[arg-type]
        return hold(part, (-len(self) <= ids) & (ids < len(self)))

    def __matmul__(self, other: Value) -> jax.Array:
        product = self._shortcut("matmul", array := jnp.asarray(read(other)))
        return self.__jax_array__() @ array if product is None else product

    def __rmatmul__(self, other: Value) -> jax.Array:
        product = self._shortcut("rmatmul", array := jnp.asarray(read(other)))
        return array @ self.__jax_array__() if product is None else product

    def __copy__(self) -> Derived:
        return with_parts(self.fn, {name: copy.copy(part) for name, part in self.parts.items()})

    def __reduce__(self) -> tuple[object, ...]:
        return with_parts, (self.fn, self.parts)

    def __repr__(self) -> str:
        parts = (f"{name}={part!r}" for name, part in self.parts.items())
        return f"Derived({', '.join([getattr(self.fn, '__name__', None) or repr(self.fn), *parts])})"

    def _reading(self) -> Hashable | None:
        return None if self.fn is _itself or isinstance(self.fn, Tie) else self.fn

    def _as_read(self) -> Derived:
        return with_parts(_itself, {"value": Param(self.value)})

    def _flatten(self) -> tuple[Iterable[object], _Aux]:
        asks = self._reading() is not None or hasattr(self, "_resolve")
        if asks and custom_derivatives.is_read(self, callers.flattener()):
            return self._as_read()._flatten()
        return self.parts.values(), (self.fn, tuple(self.parts))

    def _flatten_for_jit(self) -> tuple[Iterable[object], _Aux]:
        """A tie from `unravel` brings its value into a jitted function, as `jnp.sin` is one."""
        return self._flatten_for_call() if hasattr(self, "_resolve") else self._flatten()

    def _flatten_for_call(self) -> tuple[Iterable[object], _Aux]:
        parts = {"value": self.value} if hasattr(self, "_resolve") else self.parts
        return parts.values(), (self.fn, tuple(parts))


def with_parts(fn: Function, parts: Mapping[str, Any]) -> Derived:
    """A Derived that is not checked, as its parts may be anything after a map. Pickles name this."""
    derived = object.__new__(Derived)
    derived.fn, derived.parts = fn, dict(parts)
    return derived


def resolved(tie: Tie, resolve: Callable[[], jax.Array]) -> Derived:
    """A tie that can be read, also by `jnp` and jitted functions. A derivative or a map returns an unreadable one."""
    derived = with_parts(tie, {})
    derived._resolve = resolve
    return derived


def _unflatten(aux: _Aux, parts: Iterable[Any]) -> Derived:
    fn, by_name = aux[0], dict(zip(aux[1], parts, strict=True))
    if not isinstance(fn, Tie):
        return with_parts(fn, by_name)
    # A jitted function gets the value that went in. What it returns may have another target by now, and a derivative
    # with respect to the value would never reach the target.
    value = by_name.get("value")
    is_argument = isinstance(value, Tracer) and not is_differentiated(value)
    return resolved(fn, lambda: by_name["value"]) if is_argument else with_parts(fn, {})


def _itself(value: jax.Array) -> jax.Array:
    return value


def _result_type(fn: Function, parts: tuple[tuple[str, Shape, np.dtype], ...]) -> jax.ShapeDtypeStruct:
    structs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in parts}
    result = jax.eval_shape(lambda structs: fn(**structs), structs)
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"the function of a Derived must return one array, but {fn!r} returned {result!r:.80}.")
    return result


_remembered_type = functools.lru_cache(1024)(_result_type)  # a user's function may hold tracers, and is not kept


def _methods(flatten: Callable[[Derived], tuple[Iterable[object], _Aux]]) -> pytrees.Methods:
    def with_keys(derived: Derived) -> tuple[list[tuple[object, object]], _Aux]:
        parts, aux = flatten(derived)
        return list(zip(map(jax.tree_util.DictKey, aux[1]), parts, strict=True)), aux

    return pytrees.Methods(flatten, _unflatten, with_keys)


pytrees.register(
    Derived,
    _methods(Derived._flatten),
    dispatch=_methods(Derived._flatten_for_call),
    tracing=_methods(Derived._flatten_for_jit),
)
accept_as_operand(Derived)
defer_products_to(Derived)
