"""`fixed_point`: the solution of `z = fn(z)`, differentiated by the implicit function theorem.

The solvers run on values with no derivative. `custom_root` then attaches the derivative to their answer, and
`custom_linear_solve` does the same for each linear solve, which is what gives every order and both modes.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.closure import split_aux
from .._jax.precision import highest_precision
from .._jax.runtime_error import raise_if
from .._jax.sharding import explicit_spec, vary_like, varying_axes
from .._jax.types import T
from .._rules.hold import select
from .._trees import paths as _paths
from .._trees.edits import unwrap
from .iteration import FixedPointInfo, Limits, Solver, find_fixed_point, solve_linear
from .lifted import Lifted


@highest_precision()  # with rounded operands, the residual would never fall to `tol`
def fixed_point(
    fn: Callable[[T], object],
    z0: T,
    *,
    tol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 4096,
    truncate: bool = False,
    solver: Solver[T] | None = None,
    linear_solver: Solver[T] | str | None = None,
    has_aux: bool = False,
    return_info: bool = False,
) -> Any:
    """Return the `z` with `z = fn(z)`, differentiated implicitly with respect to all that `fn` closes over.

    Derivatives exist at any order and in both modes, and their memory does not grow with the number of steps. If
    this solve or the linear solve of a derivative does not converge, it raises a RuntimeError, also under `jit`.
    If `fn` assigns to a Ref, each step sees the old contents, and the assignment happens once, at the solution.
    The matrix products in `fn` run at the highest precision, unless you have chosen one.

    After a failed solve, the Refs that the program wrote are unusable. A cotangent that is already NaN or inf never
    raises. Under `vmap`, `jax.lax.cond` runs both branches, so a solve in the branch not taken can raise. Under
    `shard_map` all devices must reach the call, and "gmres" is refused there and wherever `fn` has a collective.

    Args:
        fn: from a pytree like `z0` to another. It is traced, as under `jax.jit`.
        z0: the first guess. It takes the dtypes that `fn` returns, and has no gradient.
        tol: converged means `max|fn(z) - z| <= tol * max|z| + atol` in each leaf. The default accepts `eps ** 0.75`
            of the dtype, and goes on towards `eps` while that helps.
        atol: for a leaf whose solution is zero.
        max_steps: the most calls of `fn` in one solve.
        truncate: stop this solve and those of its derivatives at `max_steps`, and use what they have. Nothing raises.
        solver: `solver(fn, z0) -> z`, in the place of plain iteration. Its answer is checked against `tol`.
        linear_solver: for derivatives: "iteration", "gmres" or `linear_solver(matvec, b) -> u`. The default is
            "iteration", or "gmres" with your own `solver`, since that may find a point that iteration cannot.
        has_aux: `fn` returns `(z, aux)` and so does this, with `aux` from the solution.
        return_info: never raise, and return `(result, info)` with `info.converged`, `.steps` and `.residual`.
            A derivative whose linear solve fails is then NaN, unless `truncate` is set. With your own `solver`,
            `info.steps` is None.

    Returns:
        `z`, or `(z, aux)` with `has_aux`. With `return_info`, a pair of that and `info`.

    >>> solution = lambda a: hp.fixed_point(lambda z: a * z + 1, 0.0)
    >>> print(f"{solution(0.5):.4f} {jax.grad(solution)(0.5):.4f} {jax.hessian(solution)(0.5):.4f}")
    2.0000 4.0000 16.0000
    """
    _check_options(fn, tol, atol, max_steps, solver, linear_solver)
    lifted, z0 = _traced(fn, z0, has_aux)
    limits, body = Limits.of(z0, tol, atol, max_steps, lifted.named_axes), lifted.body
    if linear_solver == "gmres" and limits.axes:
        raise ValueError(
            f'linear_solver="gmres" cannot work across the named axes {limits.axes}. Use "iteration", pass your own '
            "linear_solver(matvec, b), or call fixed_point outside shard_map or vmap."
        )
    method = linear_solver or ("iteration" if solver is None or limits.axes else "gmres")
    method = method if isinstance(method, str) else _conforming(method, "linear_solver")

    def checked(result: T, info: FixedPointInfo, what: str, advice: str) -> T:
        def error(residual: np.ndarray, steps: np.ndarray | None = None) -> Exception:
            after = "" if steps is None else f" after {steps} steps"
            state = f"is {residual:.3g}, above tol={limits.tol:.3g}," if math.isfinite(residual) else "is NaN or inf"
            return RuntimeError(f"{what} did not converge: the residual {state}{after}".rstrip(",") + f". {advice}")

        return raise_if(~info.converged, error, tuple(jax.tree.leaves((info.residual, info.steps))), result)

    constant_fn = functools.partial(body.main, jax.lax.stop_gradient(lifted.values))
    solution, info = find_fixed_point(constant_fn, z0, limits, solver and _conforming(solver, "solver"))
    solution, info = jax.lax.stop_gradient((solution, info))  # a user's solver may close over tracers

    def solve(matvec: Callable[[T], T], b: T) -> T:
        u, info = solve_linear(matvec, b, limits, method)
        if truncate:
            return u
        if return_info:
            return jax.tree.map(lambda x: jnp.where(info.converged, x, jnp.nan), u)
        return checked(u, info, "the linear solve for the derivative of fixed_point", _LINEAR_ADVICE)

    def tangent_solve(matvec: Callable[[T], T], b: T) -> T:
        # `matvec` equals `push`, but may evaluate `fn` again in each step. So it serves higher derivatives only.
        solves = (lambda _, b: solve(push, b), lambda _, b: solve(pull, b))
        return _tied(jax.lax.custom_linear_solve(lambda u: _tied(matvec(_tied(u))), _tied(b), *solves))

    push = jax.linearize(functools.partial(_defect, constant_fn), solution)[1]

    def pull(cotangent: T) -> T:
        return jax.linear_transpose(push, solution)(cotangent)[0]

    defect = functools.partial(_defect, functools.partial(body.main, lifted.values))
    z = jax.lax.custom_root(defect, solution, lambda _, z: z, tangent_solve)
    if not (truncate or return_info):
        z = checked(z, info, "fixed_point", _ADVICE)

    result: object = z
    if has_aux or body.writes:
        (_, aux), writes = body.whole(lifted.values, z)
        lifted.commit(writes)
        result = (z, aux) if has_aux else z
    return (result, info) if return_info else result


def solution_in(result: Any, options: Mapping[str, object]) -> Any:
    """The `z` in what `fixed_point` returned with these options."""
    result = result[0] if options.get("return_info") else result
    return result[0] if options.get("has_aux") else result


_ADVICE = (
    "Plain iteration needs `fn` to be a contraction. Raise max_steps or tol, set atol if the solution is zero, pass "
    "solver=, or pass truncate=True to go on with the last iterate."
)
_LINEAR_ADVICE = (
    "If the Jacobian of `fn` at the solution has an eigenvalue of 1, or is not finite, there is no derivative. "
    'Otherwise raise max_steps or tol, or pass another linear_solver=, such as "gmres".'
)


def _defect(fn: Callable[[T], T], z: T) -> T:
    return jax.tree.map(jnp.subtract, z, fn(z))


def _tied(tree: T) -> T:
    """`tree`, with each leaf formally dependent on all the others. XLA removes those terms.

    `custom_linear_solve` cannot be transposed if the tangent of one leaf is a symbolic zero and another's is not.
    """
    leaves = jax.tree.leaves(tree)
    if len(leaves) == 1:
        return tree
    zero = select(False, functools.reduce(jnp.add, [leaf.real.sum().astype(jnp.float32) for leaf in leaves]))
    return jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), tree)


def _traced(fn: Callable[[T], object], z0: T, has_aux: bool) -> tuple[Lifted, T]:
    """`fn` lifted, and `z0` with the types that `fn` maps to themselves."""

    def pair(z: T) -> tuple[T, object]:
        new, aux = split_aux(fn(z), has_aux, "z")
        return _like(new, z, "fn"), aux

    z0 = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, unwrap(z0)))
    if not jax.tree.leaves(z0):
        raise ValueError(f"z0 is {z0!r}, which holds no array. Pass a first guess with the shapes of the solution.")
    for _ in range(len(jax.tree.leaves(z0)) + 2):  # each round can pass a wider type on to one more leaf
        lifted = Lifted(pair, z0)
        leaves, treedef = jax.tree.flatten(z0)
        types = lifted.out_types[: len(leaves)]
        new = [vary_like(_typed(x, like), *types) for x, like in zip(leaves, types, strict=True)]
        z0 = treedef.unflatten(new)
        if list(map(_carry_type, leaves)) == list(map(_carry_type, new)):
            break
    for keys, leaf in jax.tree.leaves_with_path(z0):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"`fn` returned {leaf.dtype} at {_paths.path_of(keys) or 'z'!r}, but a fixed point must be "
                "floating-point. Close over what is constant, and return the rest with has_aux=True."
            )
    return lifted, z0


def _typed(x: jax.Array, like: jax.core.ShapedArray) -> jax.Array:
    """`x` with the dtype and the explicit sharding of the type `like`."""
    x = x.astype(like.dtype)
    return x if explicit_spec(x) == tuple(like.sharding.spec) else jax.sharding.reshard(x, like.sharding)


def _carry_type(x: jax.Array) -> tuple[object, ...]:
    """What a loop needs to stay the same, apart from the shape."""
    return x.dtype, explicit_spec(x), varying_axes(x)


def _like(result: T, z: T, name: str) -> T:
    """`result` as arrays, checked to have the structure and shapes of `z`."""
    result = jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), unwrap(result))
    got, expected = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree) for tree in (result, z))
    shapes = [(jax.tree.structure(tree), list(map(jnp.shape, jax.tree.leaves(tree)))) for tree in (result, z)]
    if shapes[0] != shapes[1]:
        raise TypeError(
            f"`{name}` returned {got} for {expected}. It must keep the structure and shapes of z0, "
            "which must be those of the solution."
        )
    return jax.tree.map(lambda new, old: vary_like(new, jax.typeof(old)), result, z)


def _conforming(solver: Solver[T], name: str) -> Solver[T]:
    """A user's solver, whose result is checked and cast to be like its first guess."""

    def solve(fn: Callable[[T], T], z: T) -> T:
        return jax.tree.map(lambda new, old: new.astype(old.dtype), _like(solver(fn, z), z, name), z)

    return solve


def _check_options(
    fn: object, tol: float | None, atol: float, max_steps: int, solver: object, linear_solver: object
) -> None:
    def is_number(x: object) -> bool:
        return isinstance(x, numbers.Real) and math.isfinite(x)

    for name, value, is_valid, wanted in [
        ("fn", fn, callable(fn), "a function of z"),
        ("tol", tol, tol is None or (is_number(tol) and 0 < tol < 1), "None or a Python number between 0 and 1"),
        ("atol", atol, is_number(atol) and atol >= 0, "a Python number, 0 or more"),
        (
            "max_steps",
            max_steps,
            isinstance(max_steps, numbers.Integral) and 0 < int(max_steps) < 2**31,
            "a positive int",
        ),
        ("solver", solver, solver is None or callable(solver), "None or a function solver(fn, z0) -> z"),
        (
            "linear_solver",
            linear_solver,
            callable(linear_solver) or linear_solver in (None, "iteration", "gmres"),
            'None, "iteration", "gmres" or a function linear_solver(matvec, b) -> u',
        ),
    ]:
        if not is_valid:
            raise ValueError(f"fixed_point needs `{name}` to be {wanted}, but it is {value!r}.")
