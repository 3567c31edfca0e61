"""The array protocol, for objects that can be read as an array.

Every operator and method goes through `__jax_array__`, so there is one route to the numbers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np
from jax.typing import ArrayLike as Operand
from jax.typing import DTypeLike

PROPERTIES = ("T", "mT", "real", "imag", "at")
METHODS = """
    all any argmax argmin argpartition argsort astype choose clip compress conj conjugate cumprod
    cumsum diagonal dot flatten item max mean min nonzero prod ptp ravel repeat reshape round searchsorted sort
    squeeze std sum swapaxes take tolist trace transpose var view
""".split()  # noqa: SIM905

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")

# NumPy's operators call these, and we answer with the method of the right operand.
_REFLECTED = {
    np.add: "radd", np.subtract: "rsub", np.multiply: "rmul", np.divide: "rtruediv", np.floor_divide: "rfloordiv",
    np.remainder: "rmod", np.power: "rpow", np.matmul: "rmatmul", np.divmod: "rdivmod", np.equal: "eq",
    np.not_equal: "ne", np.less: "gt", np.less_equal: "ge", np.greater: "lt", np.greater_equal: "le",
}  # fmt: skip


def read(x: Any) -> Any:
    """`x` as an array, if it offers `__jax_array__`."""
    as_array = getattr(x, "__jax_array__", None)
    return x if as_array is None else as_array()


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(read, operands))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(read(other), read(self))


def _power(self: object, exponent: object) -> Any:
    """Solvers that are built on Equinox write `tree ** ω` to compute with a tree's leaves, and must get the tree."""
    exponent = read(exponent)
    return read(self) ** exponent if hasattr(exponent, "dtype") or np.isscalar(exponent) else NotImplemented


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _forward(getattr(operator, name)) for name in _ARITHMETIC},
    **{f"r{name}": _reflected(getattr(operator, name)) for name in _ARITHMETIC},
    **{name: _forward(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs")},
    **{kind.__name__: _forward(kind) for kind in (bool, int, float, complex, round, divmod)},
    "pow": _power,
    "rdivmod": _reflected(divmod),
    "getitem": _forward(operator.getitem),
}


class ArrayLike:
    """Subclasses give `__jax_array__`, `shape` and `dtype`."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 2000  # so that NumPy's masked arrays and matrices defer to our operators too

    def __jax_array__(self) -> jax.Array:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Of the value, whatever the storage keeps beside it."""
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a scalar")
        return self.shape[0]

    def __iter__(self) -> Iterator[jax.Array]:
        # Python would otherwise index until an IndexError, which JAX never raises.
        return iter(self.__jax_array__())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> object:
        """Libraries such as NumPyro call NumPy on whatever is no `jax.Array`, so a traced value goes to `jax.numpy`."""
        is_call = method == "__call__" and not options
        if is_call and ufunc in _REFLECTED and not isinstance(inputs[0], ArrayLike):  # as in `ndarray @ p`
            return getattr(self, f"__{_REFLECTED[ufunc]}__")(inputs[0])
        values = list(map(read, inputs))
        if is_call and any(isinstance(x, jax.core.Tracer) for x in values) and hasattr(jax.numpy, ufunc.__name__):
            return getattr(jax.numpy, ufunc.__name__)(*values)
        options = {name: tuple(map(read, x)) if name == "out" else read(x) for name, x in options.items()}
        return getattr(ufunc, method)(*values, **options)

    def __format__(self, spec: str) -> str:
        return format(self.__jax_array__(), spec) if spec else str(self)

    if TYPE_CHECKING:

        def __getitem__(self, index: object) -> jax.Array: ...
        def __neg__(self) -> jax.Array: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def _binary(self, other: Operand | ArrayLike) -> jax.Array: ...
        def _method(self, *args: object, **kwargs: object) -> jax.Array: ...
        def item(self, *index: int) -> Any: ...
        def tolist(self) -> Any: ...

        T = mT = real = imag = jax.numpy.empty(0)
        at = T.at
        all = any = argmax = argmin = argpartition = argsort = astype = choose = clip = compress = conj = _method
        conjugate = cumprod = cumsum = diagonal = dot = flatten = max = mean = min = nonzero = prod = ptp = _method
        ravel = repeat = reshape = round = searchsorted = sort = squeeze = std = sum = swapaxes = take = _method
        trace = transpose = var = view = _method
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __pos__ = __abs__ = __neg__


def attribute(name: str) -> Callable[[Any], Any]:
    return lambda self: getattr(read(self), name)


def method(name: str) -> Callable[..., Any]:
    """It reads when it is called, so that a bound `p.sum` does not go stale when `p` changes."""
    return lambda self, *args, **kwargs: getattr(read(self), name)(*args, **kwargs)


def _refuse_in_place(self: object, other: object) -> NoReturn:
    raise TypeError(
        "an in-place operator on a Param is ambiguous: it would either change the parameter or drop its rules. "
        "Write `p.value += x` to change it, or `y = p + x` for a new array."
    )


for _name, _function in OPERATORS.items():
    setattr(ArrayLike, f"__{_name}__", _function)
for _name in _ARITHMETIC:
    setattr(ArrayLike, f"__i{_name}__", _refuse_in_place)
for _name in PROPERTIES:
    setattr(ArrayLike, _name, property(attribute(_name)))
for _name in METHODS:
    setattr(ArrayLike, _name, method(_name))
