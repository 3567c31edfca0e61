"""Bounds: a closed interval for each entry. They are static, and change no derivative: optimizers project into them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._jax.runtime_error import raise_if
from .._jax.tracing import Tracer
from .._jax.types import Shape, Shaped
from .masks import broadcasts

End = jax.typing.ArrayLike | Sequence[object] | None
BoundsLike = Sequence[End]


@dataclasses.dataclass(frozen=True, repr=False)
class Bounds:
    """Make one with `Bounds.of`. Equal ends are then one object, and so one constant of a program."""

    shape: Shape  # of both ends
    data: bytes

    @classmethod
    def of(cls, bounds: BoundsLike) -> Bounds:
        fix = "Pass (lo, hi): real numbers, or arrays that broadcast against the value. None or inf leaves an end open."
        if any(isinstance(x, Tracer) for x in jax.tree.leaves(bounds)):
            raise TypeError("the bounds are traced, but they must be known when JAX traces the function. Use NumPy.")
        try:
            lo, hi = bounds
            if any(np.asarray(end).dtype.kind == "c" for end in (lo, hi)) or isinstance(bounds, str):
                raise TypeError
            pair = (-np.inf if lo is None else lo, np.inf if hi is None else hi)
            ends = np.stack(np.broadcast_arrays(*(np.asarray(end, np.float64) for end in pair)))
        except (TypeError, ValueError) as error:
            raise TypeError(f"bounds={bounds!r:.80} is not a pair of ends. {fix}") from error
        if (wrong := ~(ends[0] <= ends[1]) | (ends[0] == np.inf) | (ends[1] == -np.inf)).any():
            index, entry = _first(wrong)
            raise ValueError(
                f"the bounds{entry} are ({ends[0][index]}, {ends[1][index]}), but lo <= hi must hold. {fix}"
            )
        key = ends.shape[1:], ends.tobytes()
        return _IN_USE.setdefault(key, cls(*key))

    @functools.cached_property
    def pair(self) -> tuple[np.ndarray, np.ndarray]:
        """`(lo, hi)` as they were given, in float64."""
        lo, hi = np.frombuffer(self.data).reshape(2, *self.shape)
        return lo, hi

    @functools.cached_property
    def fixes_entries(self) -> bool:
        """Whether the two ends are equal anywhere."""
        return bool(np.equal(*self.pair).any())

    def ends(self, like: Shaped) -> tuple[np.ndarray, np.ndarray]:
        """`(lo, hi)` in the dtype of `like`, rounded inwards. They broadcast against it.

        They are constants of each program that uses them. So each is as small as it can be, and the same object at each
        call, which JAX then stores once.
        """
        if not broadcasts(self.shape, like.shape):
            raise ValueError(
                f"the bounds have shape {self.shape}, which does not broadcast to the value's shape {like.shape}. "
                "Pass ends that do. scan, vmap and shard_map slice a value and not its bounds."
            )
        if like.dtype not in self._ends_by_dtype:
            self._ends_by_dtype[like.dtype] = self._rounded_inwards(like.dtype)
        return self._ends_by_dtype[like.dtype]

    @functools.cached_property
    def _ends_by_dtype(self) -> dict[np.dtype, tuple[np.ndarray, np.ndarray]]:
        return {}

    def _rounded_inwards(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        lo, hi = self.pair
        near_lo, near_hi = self._nearest(dtype)
        up, down = np.array(np.inf, dtype), np.array(-np.inf, dtype)
        inner_lo = np.where(near_lo.astype(float) < lo, np.nextafter(near_lo, up), near_lo)
        inner_hi = np.where(near_hi.astype(float) > hi, np.nextafter(near_hi, down), near_hi)
        # Devices flush a subnormal number to zero, which an end such as 1e-50 is meant to exclude.
        tiny = np.array(min(float(jnp.finfo(x).tiny) for x in (dtype, np.float32)), dtype)
        inner_lo = np.where(lo > 0, np.maximum(inner_lo, tiny), inner_lo)
        inner_hi = np.where(hi < 0, np.minimum(inner_hi, -tiny), inner_hi)
        has_room = inner_lo <= inner_hi  # else the dtype has no number between the ends, as in (0.1, 0.1)
        return _shrunk(np.where(has_room, inner_lo, near_lo)), _shrunk(np.where(has_room, inner_hi, near_lo))

    def _nearest(self, dtype: DTypeLike) -> list[np.ndarray]:
        with np.errstate(over="ignore"):
            return [np.asarray(end).astype(dtype) for end in self.pair]

    def admit(self, value: jax.Array) -> jax.Array:
        """`value`, checked to be inside. One that only the rounding of an end has put outside moves onto that end."""
        if jnp.iscomplexobj(value):
            raise TypeError(
                f"bounds need real numbers, but the value is {value.dtype}. Bound the two parts separately."
            )
        self.ends(value)  # which checks their shape
        if isinstance(value, jax.ShapeDtypeStruct):
            return value
        with _eagerly_if_known(value):
            return self.checked(value, self.clipped(value), "the value", "Start inside them, or on one.")

    def clipped(self, value: jax.Array) -> jax.Array:
        """`value`, moved onto the ends that rounding has put it beyond. The derivative ignores that move."""
        lo, hi = self.ends(value)
        with jax.numpy_rank_promotion("allow"):
            inside = value + jax.lax.stop_gradient(jnp.clip(value, lo, hi) - value)
            return jnp.where((value < lo) | (value > hi), inside, value)

    def outside(self, value: jax.Array) -> jax.Array:
        """The entries of `value` that are NaN, or outside by more than the rounding of an end."""
        lo, hi = (np.array(end, ndmin=value.ndim) for end in self._nearest(value.dtype))
        return ~((value >= lo) & (value <= hi))

    def checked(self, value: jax.Array, result: jax.Array, subject: str, advice: str) -> jax.Array:
        """Return `result`, or raise if an entry of `value` is outside. Compiled code raises when it runs."""

        def error(outside: np.ndarray, value: np.ndarray) -> ValueError:
            index, entry = _first(outside)
            ends = tuple(float(np.broadcast_to(end, outside.shape)[index]) for end in self.pair)
            return ValueError(f"{subject}{entry} is {value[index]!s}, which is outside its bounds {ends}. {advice}")

        with _eagerly_if_known(value):
            outside = self.outside(value)
            return raise_if(outside.any(), error, (outside, value), result)

    def __repr__(self) -> str:
        return f"(arrays of shape {self.shape})" if self.shape else repr(tuple(map(float, self.pair)))


_IN_USE = weakref.WeakValueDictionary[tuple[Shape, bytes], Bounds]()


def _shrunk(end: np.ndarray) -> np.ndarray:
    """`end`, with a size of 1 along each axis that it does not vary along."""
    for axis in range(end.ndim):
        if end.size and (end == (first := end.take([0], axis))).all():
            end = first
    return end


def _eagerly_if_known(value: jax.Array) -> contextlib.AbstractContextManager[object]:
    """A value that a traced function only closes over is checked at once, and leaves no check in the program."""
    return contextlib.nullcontext() if isinstance(value, Tracer) else jax.ensure_compile_time_eval()


def _first(flags: np.ndarray) -> tuple[Shape, str]:
    index = tuple(map(int, np.argwhere(flags)[0]))
    return index, f" at entry {list(index)}" if index else ""
