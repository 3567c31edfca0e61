"""Assertions that a user's loss and training step keep the two promises. A failure names the path and the entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax.precision import highest_precision
from .._jax.types import T
from .._param import Param, by_value
from .._trees.edits import unwrap
from .._trees.sites import Site, Sites

_Scalar = Callable[[list[jax.Array]], ArrayLike]  # a function of all the parameters' arrays


def _where(path: str, flags: np.ndarray) -> tuple[str, tuple[int, ...]]:
    index = tuple(map(int, np.argwhere(flags)[0]))
    return f"{repr(path) if path else 'the Param'}, entry {list(index)}", index


def assert_held_derivatives_zero(
    loss: Callable[..., Any], params: object, *args: object, order: int = 2, unwrapped: bool = False, seed: int = 0
) -> None:
    """Assert that `loss(params, *args)` has zero derivatives for the entries that `params` holds.

    Each order is taken along a random direction, in reverse mode and, unless a `custom_vjp` forbids it, in forward
    mode.

    Args:
        loss: returns a scalar, and can be jitted.
        params: a tree of parameters.
        *args: further arguments of `loss`.
        order: the highest order to check.
        unwrapped: give `loss` plain arrays, for training code whose loss applies the rules itself. `params` then only
            says what should be held.
        seed: of the directions.

    >>> from hijax_params.testing import assert_held_derivatives_zero
    >>> params = hp.freeze({"w": jnp.ones(2)})
    >>> assert_held_derivatives_zero(lambda p: jnp.sum(p["w"] ** 3), params, order=3)
    >>> assert_held_derivatives_zero(lambda p: jnp.sum(p["w"] ** 3), params, unwrapped=True)
    Traceback (most recent call last):
    AssertionError: 'w', entry [0] is held, but a derivative of order 1 in reverse mode is 3.0.
    """
    if order < 1:
        raise ValueError(f"order must be at least 1, but it is {order}.")
    sites = Sites(params)
    own = sites.unambiguous()
    held = _held_entries(own)
    arrays = [site.param.value if unwrapped else site.param.raw for site in own]
    rng = np.random.default_rng(seed)

    def of_arrays(arrays: list[jax.Array]) -> jax.Array:
        return loss(_filled(sites, dict(zip(own, arrays, strict=True)), unwrapped=unwrapped), *args)

    function: _Scalar = of_arrays
    for n in range(1, order + 1):
        for site, flags, grad in zip(own, held, jax.jit(jax.grad(function))(arrays), strict=True):
            wrong = flags & (np.asarray(grad) != 0)
            if wrong.any():
                place, index = _where(site.path, wrong)
                raise AssertionError(
                    f"{place} is held, but a derivative of order {n} in reverse mode is {grad[index]}."
                )
        direction = [_random_like(array, rng) for array in arrays]
        _assert_forward_mode(function, arrays, direction, own, held, n)
        function = _along(function, direction)


def assert_trainable_have_gradients(
    loss: Callable[..., ArrayLike], params: object, *args: object, seed: int = 0
) -> None:
    """Assert that `loss(params, *args)` gives a gradient to each parameter that has a trainable entry.

    A gradient may be zero at one point by design, as that of an adapter's first factor is. So a parameter fails only if
    it also gets none at a point nearby.

    Args:
        loss: returns a scalar, and can be jitted.
        params: a tree of parameters.
        *args: further arguments of `loss`.
        seed: of the point nearby.

    >>> from hijax_params.testing import assert_trainable_have_gradients
    >>> assert_trainable_have_gradients(lambda p: p["used"] ** 2, {"used": 0.0, "forgotten": 1.0})
    Traceback (most recent call last):
    AssertionError: the loss gives no gradient to 'forgotten', which is trainable. ...
    """
    sites, rng = Sites(params), np.random.default_rng(seed)
    own = sites.unambiguous()
    free = {site: ~held for site, held in zip(own, _held_entries(own), strict=True) if not held.all()}
    gradient = jax.jit(jax.grad(lambda arrays: loss(_filled(sites, dict(zip(free, arrays, strict=True))), *args)))
    here = [site.param.raw for site in free]
    near = [
        x + np.where(free[site], _random_like(x, rng) / 16, 0).astype(x.dtype)
        for site, x in zip(free, here, strict=True)
    ]
    both = zip(free, gradient(here), gradient(near), strict=True)
    missed = [repr(site.path) for site, first, second in both if not (first.any() or jnp.nan_to_num(second).any())]
    if missed:
        raise AssertionError(
            f"the loss gives no gradient to {', '.join(missed[:20])}, which {'are' if missed[1:] else 'is'} trainable. "
            "Check that the loss reads it from its argument, and not through stop_gradient or a sum with a frozen "
            "Param. If it is not meant to train, freeze it."
        )


def assert_same_as_unwrapped(loss: Callable[..., ArrayLike], params: object, *args: object) -> None:
    """Assert that `loss(params, *args)` and its gradient are those of `loss(hp.unwrap(params), *args)`.

    Use it on a loss that hands Params to another library, which may compute on their leaves and not on their values.
    The two may differ by rounding: by 0.1% of a parameter's largest derivative in float32. A clipping hook on a Param
    that is read twice is a real difference, because `hp.unwrap` reads it once. Ref Params are checked as array ones.

    Args:
        loss: returns a scalar, and can be jitted.
        params: a tree with Params or derived parameters in it.
        *args: further arguments of `loss`.

    >>> from hijax_params.testing import assert_same_as_unwrapped
    >>> params = {"rate": hp.Param(2.0, constraint=hp.constraints.positive())}
    >>> assert_same_as_unwrapped(lambda p: jnp.sin(p["rate"]), params)
    >>> assert_same_as_unwrapped(lambda p: sum(jax.tree.leaves(p)), params)
    Traceback (most recent call last):
    AssertionError: the loss differs from that on hp.unwrap(params):
    - its value is 1.85..., and not 2...
    - its gradient at 'rate', entry [] is 1.0, and not 0.86...
    """
    sites = Sites(params)
    own = _nonempty(sites.unambiguous())

    def evaluated(prepare: Callable[[object], object]) -> list[np.ndarray]:
        def of_raws(raws: list[jax.Array]) -> ArrayLike:
            return loss(prepare(_filled(sites, dict(zip(own, raws, strict=True)))), *args)

        with highest_precision():
            value, grads = jax.jit(jax.value_and_grad(of_raws))([site.param.raw for site in own])
        return [np.asarray(x) for x in (value, *grads)]

    (value, *grads), (right_value, *right_grads) = evaluated(lambda tree: tree), evaluated(unwrap)
    faults = [f"its value is {value!s}, and not {right_value!s}"] if _differs(value, right_value, value, 0) else []
    largest = max(map(_largest, right_grads))
    for site, grad, right in zip(own, grads, right_grads, strict=True):
        if (wrong := _differs(grad, right, value, largest)).any():
            place, index = _where(site.path, wrong)
            faults.append(f"its gradient at {place} is {grad[index]!s}, and not {right[index]!s}")
    if faults:
        raise AssertionError(
            "\n- ".join(["the loss differs from that on hp.unwrap(params):", *faults])
            + "\nCall hp.unwrap at the top of the loss, before another library sees the tree."
        )


def _largest(array: np.ndarray) -> float:
    sizes = np.abs(array.astype(complex))
    return sizes.max(initial=0, where=np.isfinite(sizes))


def _differs(ours: np.ndarray, right: np.ndarray, loss: np.ndarray, largest: float) -> np.ndarray:
    """True beyond rounding. A derivative that should be zero may have the rounding error of the `largest` one."""
    eps = max(float(jnp.finfo(x.dtype).eps) for x in (loss, right) if x.itemsize > 1)
    tolerance = min(3 * eps**0.5, 0.05) * _largest(right) + eps * largest
    return ~np.isclose(ours.astype(complex), right.astype(complex), rtol=0, atol=tolerance, equal_nan=True)


def _filled(sites: Sites[T], arrays: dict[Site, jax.Array], *, unwrapped: bool = False) -> T:
    """The tree with `arrays` as the raw numbers at their sites."""

    def leaf(site: Site) -> object:
        is_bare = unwrapped or not isinstance(site.leaf, Param)
        return arrays[site] if is_bare else by_value(site.leaf).replace(raw=arrays[site])

    return sites.map(leaf, arrays)


def _nonempty(sites: list[Site]) -> list[Site]:
    if not sites:
        raise ValueError("the tree has no parameters, so there is nothing to check. Pass the tree of Params.")
    return sites


def _held_entries(sites: list[Site]) -> list[np.ndarray]:
    return [~np.asarray(site.param.trainable) for site in _nonempty(sites)]


def _random_like(array: jax.Array, rng: np.random.Generator) -> np.ndarray:
    numbers = rng.uniform(0.5, 1.5, (2, *array.shape))
    return np.asarray(numbers[0] + 1j * numbers[1] if jnp.iscomplexobj(array) else numbers[0]).astype(array.dtype)


def _along(function: _Scalar, direction: list[Any]) -> _Scalar:
    def derivative(arrays: list[jax.Array]) -> ArrayLike:
        pairs = zip(jax.grad(function)(arrays), direction, strict=True)
        return sum(jnp.sum(grad * step).real.astype(float) for grad, step in pairs)

    return derivative


def _assert_forward_mode(
    function: _Scalar, arrays: list[Any], direction: list[Any], sites: list[Site], held: list[np.ndarray], order: int
) -> None:
    jvp = jax.jit(lambda tangents: jax.jvp(function, (arrays,), (tangents,))[1])

    def slope(site: int, positions: np.ndarray) -> jax.Array:
        tangents = [np.zeros_like(step) for step in direction]
        tangents[site].flat[positions] = direction[site].flat[positions]
        return jvp(tangents)

    for site, flags in enumerate(held):
        suspects = np.flatnonzero(flags)
        try:
            if not suspects.size or slope(site, suspects) == 0:
                continue
        except TypeError as error:
            if "custom_vjp" in str(error):
                return
            raise
        while len(suspects) > 1:
            first, second = np.array_split(suspects, 2)
            suspects = second if slope(site, first) == 0 else first
        place, _ = _where(sites[site].path, np.arange(flags.size).reshape(flags.shape) == suspects[0])
        raise AssertionError(
            f"{place} is held, but a derivative of order {order} in forward mode is {slope(site, suspects)}."
        )


class _Before(NamedTuple):
    raw: np.ndarray
    held: np.ndarray


def _snapshot(params: object) -> dict[str, _Before]:
    sites = Sites(params).parameters
    return {
        site.path: _Before(np.array(site.param.raw), held)
        for site, held in zip(sites, _held_entries(sites), strict=True)
    }


def _compare(before: dict[str, _Before], after: object) -> None:
    now = {site.path: site for site in Sites(after).parameters}
    for path, (old, held) in before.items():
        if not held.any():
            continue
        if path not in now:
            raise AssertionError(f"{path!r} has held entries, but the result has no such parameter.")
        new = np.asarray(now[path].param.raw)
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise AssertionError(f"{path!r} went from {old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}.")
        moved = held & (new != old) & ~((new != new) & (old != old))  # a NaN that stays has not moved
        if moved.any():
            place, index = _where(path, moved)
            raise AssertionError(
                f"{place} is held, but it went from {old[index]!s} to {new[index]!s} (held entries that moved in "
                f"this parameter: {moved.sum()}). Is the optimizer wrapped in hp.optimizer?"
            )
        if not isinstance(now[path].leaf, Param):
            raise AssertionError(f"{path!r} has held entries, but it came back as a bare array, without its rules.")
        released = held & np.asarray(now[path].param.trainable)
        if released.any():
            raise AssertionError(f"{_where(path, released)[0]} was held, and is trainable now.")


def assert_held_unchanged(before: object, after: object) -> None:
    """Assert that each entry that `before` holds has the same value in `after`, and is still held.

    Args:
        before: a tree of parameters.
        after: the tree that a step has made of it.

    >>> from hijax_params.testing import assert_held_unchanged
    >>> w = hp.Param(jnp.ones(2), mask=[True, False])
    >>> assert_held_unchanged(w, w.replace(value=jnp.array([5.0, 1.0])))
    """
    _compare(_snapshot(before), after)


def assert_step_holds(step: Callable[..., T], params: object, *args: object) -> T:
    """Run `step(params, *args)`, and assert that it leaves held entries unchanged.

    Args:
        step: returns the new params, or a tuple that has them in it. If it returns none, it is taken to work in place,
            as a `Trainer` or an NNX optimizer does. It may donate its arguments.
        params: a tree of parameters.
        *args: further arguments of `step`.

    Returns:
        What `step` returned.

    >>> from hijax_params.testing import assert_step_holds
    >>> assert_step_holds(lambda params: jax.tree.map(lambda x: x / 2, params), hp.freeze({"w": 1.0}))
    Traceback (most recent call last):
    AssertionError: 'w', entry [] is held, but it went from 1.0 to 0.5 ...
    """
    before = _snapshot(params)
    result = step(params, *args)
    for candidate in (result, *(result if isinstance(result, tuple | list) else ())):
        sites = Sites(candidate).parameters
        is_loss = [site.path for site in sites] == [""] and not isinstance(sites[0].leaf, Param)
        if {site.path for site in sites} == before.keys() and not is_loss:
            _compare(before, candidate)
            return result
    _compare(before, params)
    untouched = (np.array_equal(site.param.raw, before[site.path].raw) for site in Sites(params).parameters)
    if all(untouched) and not all(entry.held.all() for entry in before.values()):
        raise AssertionError(
            "the step neither returned the params nor changed them in place, so nothing was checked. "
            "Return them, alone or in a tuple."
        )
    return result
