"""A dynamic mask is not a number: arithmetic under `jax.tree.map` leaves it alone, and moving entries carries it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import F, T, close, equal, make

import hijax_params as hp

tm = jax.tree.map
X = np.arange(1.0, 10.0, dtype=np.float32).reshape(3, 3)
MASK = np.array([[T, F, F], [T, T, F], [F, T, T]])

ARITHMETIC = {
    "add": lambda x: x + 1e-3,
    "noise": lambda x: x + 100 * jax.random.normal(jax.random.key(0), x.shape, x.dtype),
    "round": jnp.round,
    "clip": lambda x: jnp.clip(x, -1, 1),
    "zeros": jnp.zeros_like,
    "ones": jnp.ones_like,
    "difference": lambda x: x - x,
    "normalise": lambda x: x + x / jnp.linalg.norm(x),
    "reciprocal": lambda x: 1 / x,
    "quotient": lambda x: 1e4 / x,
    "small noise": lambda x: x + 1e-4 * jax.random.normal(jax.random.key(0), x.shape),
    "set a row": lambda x: x.at[0].set(0),
    "half": lambda x: (0.59 * x).astype(jnp.float16),
    "numpy": lambda x: np.ones(x.shape),
}
# Each with what it does to the mask, if that is not the same.
MOVES = {
    "index": (lambda x: x[1], None),
    "entry": (lambda x: x[0, 1], None),
    "reverse": (lambda x: x[::-1], None),
    "transpose": (lambda x: x.T, None),
    "stack": (lambda x: jnp.stack([x, x], -1), None),
    "index and scale": (lambda x: -0.1 * x[1], lambda mask: mask[1]),
    "transpose and scale": (lambda x: 2 * x.T, lambda mask: mask.T),
    "mean of copies": (lambda x: jnp.stack([x] * 3).mean(0), lambda mask: mask),
    "append a row": (lambda x: jnp.pad(x, ((0, 1), (0, 0))), lambda mask: np.vstack([mask, [T] * 3])),
    "sum of rows": (lambda x: x.sum(1), lambda mask: [T] * 3),
    "maximum": (jnp.max, lambda mask: T),
}


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("mask", [MASK, T, F], ids=["mixed", "free", "held"])
def test_arithmetic_keeps_the_mask(name, mask, run):
    new = run(lambda p: tm(ARITHMETIC[name], p))(make(X, "dynamic", mask=mask))
    equal(new.mask, np.broadcast_to(mask, X.shape))
    close(new.value, ARITHMETIC[name](jnp.asarray(X)))


@pytest.mark.parametrize("name", MOVES)
def test_a_move_carries_the_mask(name, run):
    move, on_mask = MOVES[name]
    new = run(lambda p: tm(move, p))(make(X, "dynamic", mask=MASK))
    equal(new.mask, (on_mask or move)(MASK))
    close(new.value, move(jnp.asarray(X)))


def test_two_trees_keep_the_first_mask_or_are_stacked(run):
    a, b = make(X, "dynamic", mask=MASK), make(X, "dynamic", mask=MASK.T)
    for f in (jnp.add, jnp.subtract, jnp.multiply, lambda x, y: (x + y) / 2):
        equal(run(lambda a, b, f=f: tm(f, a, b))(a, b).mask, MASK)
    equal(run(optax.apply_updates)(a, b).mask, MASK)
    equal(run(lambda a, b: tm(lambda *xs: jnp.stack(xs), a, b))(a, b).mask, [MASK, MASK.T])
    equal(run(lambda a, b: optax.tree.where(jnp.asarray(False), a, b))(a, b).mask, MASK.T)


def test_a_tree_of_flags_may_come_first_and_a_result_may_be_a_container():
    p = make(X, "dynamic", mask=MASK)
    equal(tm(lambda flag, x: x + flag, tm(lambda _: True, p), p).mask, MASK)
    equal(eqx.combine(*eqx.partition(p, eqx.is_array)).mask, MASK)
    equal(eqx.tree_at(lambda tree: tree[1], [p, 1.0], 2.0)[0].mask, MASK)
    pair = jax.tree.transpose(jax.tree.structure(p), jax.tree.structure((0, 0)), tm(lambda x: (x + 1, x.T), p))
    equal([part.mask for part in pair], [MASK, MASK.T])
    equal(tm(jax.jit(lambda p: p), {"w": p}, is_leaf=hp.is_param)["w"].mask, MASK)
    assert tm(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), p).mask.shape == X.shape


def test_each_member_under_vmap_keeps_its_mask():
    equal(
        jax.vmap(lambda p: tm(lambda x: x[::-1] + 0, tm(jnp.sin, p)))(make(X, "dynamic", mask=MASK)).mask, MASK[:, ::-1]
    )


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_training_goes_on_after_a_map(derivative, run):
    dyn = {"w": make([1.0, 1.0], "dynamic", mask=[T, F])}
    close(run(derivative(lambda p: jnp.sum(p["w"] ** 2)))(tm(lambda x: x + 1e-3, dyn))["w"].raw, [2.002, 0])
    close(run(derivative(lambda p: sum(tm(lambda x: jnp.sum(x**2), p).values())))(dyn)["w"].raw, [2, 0])


def test_a_gradient_may_come_first(run):
    step = run(lambda p: tm(lambda g, w: w - 0.5 * g, jax.grad(jnp.sum)(p), p))
    equal(step(make(X, "dynamic", mask=MASK)).mask, MASK)
    equal(run(lambda p: tm(lambda w, g: g / w, p, jax.grad(jnp.sum)(p)))(make(X, "dynamic", mask=MASK)).mask, MASK)


def test_checks_and_logs_hardly_see_the_mask():
    grad, squares = make([2.0, 4.0, 0.0], "dynamic", mask=[T, T, F]), []
    tm(lambda x: squares.append(jnp.sum(x**2)), grad)
    close(sum(squares), 20)
    assert not any(jax.tree.leaves(tm(lambda x: abs(x).max() > 100, grad)))
    assert sum(jax.tree.leaves(tm(jnp.count_nonzero, grad))) == 2


def test_optaxs_tree_utilities_see_the_value_alone(run):
    p = make([0.1, 0.2, 0.1], "dynamic", mask=[T, F, T])
    projected = run(optax.projections.projection_simplex)(p)
    close(projected.value, [0.3, 0.4, 0.3])
    equal(projected.mask, [T, F, T])
    close(run(optax.tree.min)(p), 0.1)
    assert jax.tree.reduce(jnp.add, tm(jnp.count_nonzero, p)) == 3


def test_a_mask_is_in_no_norm():
    p = make(np.zeros((1000, 1000), np.float32), "dynamic", mask=np.arange(1000) < 100)
    assert optax.tree.norm(p, ord=1) == optax.tree.norm(p) == optax.tree.vdot(p, p) == optax.tree.sum(p) == 0
    assert sum(jax.tree.leaves(tm(lambda x: float(jnp.sum(x)), p))) == 0


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_a_linear_solver_takes_it(solver):
    a = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.2], [0.5, 0.2, 5.0]], np.float32)

    def total(b):
        x = getattr(jax.scipy.sparse.linalg, solver)(lambda v: tm(lambda leaf: a @ leaf, v), b)[0]
        return x.sum(), x

    grad, x = jax.jit(jax.grad(total, has_aux=True))(make(1e-3 * X[0], "dynamic", mask=MASK[1]))
    np.testing.assert_allclose(x.value, np.linalg.solve(a, 1e-3 * X[0]), rtol=1e-4)
    equal(x.mask, MASK[1])
    close(grad.raw, np.linalg.solve(a, 1.0 * MASK[1]) * MASK[1], 1e-3)
