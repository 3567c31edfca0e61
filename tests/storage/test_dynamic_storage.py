"""A dynamic mask survives moves, casts and adding a gradient. Other arithmetic is loud, and is never another mask."""

import copy
import pickle

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from helpers import RUNS, F, T, close, cycled, equal, make, step
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import hijax_params as hp

tm = jax.tree.map
X = np.arange(1.0, 10.0, dtype=np.float32).reshape(3, 3)
MASK = np.array([[T, F, F], [T, T, F], [F, T, T]])
LOST = "dynamic mask of this Param is lost.*hp.map"
gradient = jax.grad(jnp.sum)

ARITHMETIC = {
    "add": lambda x: x + 1e-3,
    "scale": lambda x: 0.847 * x,
    "negate": lambda x: -x,
    "noise": lambda x: x + 1e-4 * X,
    "round": jnp.round,
    "zeros": jnp.zeros_like,
    "ones": jnp.ones_like,
    "square": jnp.square,
    "reciprocal": lambda x: 1 / x,
    "float16": lambda x: x.astype(jnp.float16),
    "through float16": lambda x: x.astype(jnp.float16).astype(jnp.float32),
}
MOVES = {
    "index": lambda x: x[1],
    "entry": lambda x: x[0, 1],
    "reverse": lambda x: x[::-1],
    "transpose": lambda x: x.T,
    "stack": lambda x: jnp.stack([x, x], -1),
}


@pytest.mark.parametrize(("name", "mask"), cycled(ARITHMETIC, [MASK, T, F]))
def test_arithmetic_keeps_the_values_and_loses_the_mask_loudly(name, mask):
    new = tm(ARITHMETIC[name], make(X, "dynamic", mask=mask))
    close(new.value, ARITHMETIC[name](jnp.asarray(X)))
    for use in (lambda p: p.mask, gradient, jax.jacfwd(jnp.sum), hp.optimizer(optax.sgd(1.0)).init, hp.summary):
        with pytest.raises(ValueError, match=LOST):
            use(new)
    assert jnp.isnan(jax.jit(gradient)(new).raw).all()


def prune(p):
    return hp.pruning.apply(p, np.ones((3, 3), bool))


def train(p):
    tx = hp.optimizer(optax.sgd(1.0))
    return step(tx, p, tx.init(p), X)[0]


@pytest.mark.parametrize(
    "use",
    [prune, train, lambda p: hp.map(jnp.abs, p), lambda p: hp.freeze(p, index=0), jax.jacfwd(jnp.sum)],
    ids=["pruning", "optimizer", "hp.map", "index", "forward mode"],
)
def test_what_goes_by_a_lost_mask_raises_or_gives_nan(use):
    lost = tm(lambda x: x + 1, make(X, "dynamic", mask=MASK))
    with pytest.raises(ValueError, match=LOST):
        use(lost)
    assert jnp.isnan(jax.jit(use)(lost).raw).all()


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.floats(-1e3, 1e3, width=32), st.floats(-10, 10, width=32), st.sampled_from([MASK, T, F]))
def test_no_scale_or_shift_gives_another_mask(scale, shift, mask):
    new = tm(lambda x: np.float32(scale) * np.asarray(x) + np.float32(shift), make(X, "dynamic", mask=mask))
    try:
        equal(new.mask, np.broadcast_to(mask, X.shape))
    except ValueError as error:
        assert "hp.map" in str(error)


@pytest.mark.parametrize("name", MOVES)
def test_a_move_carries_the_mask(name, run):
    new = run(lambda p: tm(MOVES[name], p))(make(X, "dynamic", mask=MASK))
    equal(new.mask, MOVES[name](MASK))
    close(new.value, MOVES[name](X))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64, jnp.complex64])
def test_a_cast_keeps_the_mask(dtype, x64):
    new = tm(lambda x: x.astype(dtype), make(X, "dynamic", mask=MASK))
    equal(new.mask, MASK)
    equal(jax.grad(lambda p: p.sum().real)(new).raw, MASK)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e4m3fn])
def test_a_narrow_cast_is_right_inside_a_loss_and_with_dtype(dtype, run):
    p = make(X, "dynamic", mask=MASK)
    equal(run(jax.grad(lambda p: tm(lambda x: x.astype(dtype), p).astype(float).sum()))(p).raw, MASK)
    equal(run(lambda p: hp.unfreeze(p, dtype=dtype))(p).mask, MASK)


@pytest.mark.parametrize("rate", [0.1, 0.847, 219 / 171])
def test_a_step_by_hand_keeps_the_mask(rate, run):
    def stepped(p):
        g = gradient(p)
        return tm(lambda g, w, h: w - rate * g / h, g, tm(lambda w, g: w - rate * g, p, g), tm(jnp.ones_like, p))

    new = run(stepped)(make(X, "dynamic", mask=MASK))
    equal(new.mask, MASK)
    close(new.value, X - 2 * rate * MASK)


def test_a_meta_gradient_goes_through_a_stock_step(run):
    def after(rate, p):
        return optax.apply_updates(p, tm(lambda g: -rate * g, gradient(p))).sum()

    assert run(jax.grad(after))(0.5, make(X, "dynamic", mask=MASK)) == -MASK.sum()


def test_two_trees_are_stacked_or_selected(run):
    a, b = make(X, "dynamic", mask=MASK), make(X, "dynamic", mask=MASK.T)
    equal(run(lambda a, b: tm(lambda *xs: jnp.stack(xs), a, b))(a, b).mask, [MASK, MASK.T])
    equal(run(lambda a, b: optax.tree.where(jnp.asarray(False), a, b))(a, b).mask, MASK.T)
    equal(jax.vmap(lambda p: tm(lambda x: x[::-1], p))(a).mask, MASK[:, ::-1])


def test_equinoxs_tree_functions_keep_the_mask():
    p = make(X, "dynamic", mask=MASK)
    equal(eqx.combine(*eqx.partition(p, eqx.is_array)).mask, MASK)
    equal(eqx.tree_at(lambda tree: tree[1], [p, 1.0], 2.0)[0].mask, MASK)
    assert tm(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), p).mask.shape == X.shape


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize(
    ("penalty", "slope"), [(lambda x: jnp.sum(x**2), 4), (jnp.sum, 1), (jnp.max, 1), (jnp.mean, 0.5)]
)
def test_a_penalty_on_each_leaf_is_right(derivative, penalty, slope):
    params = {"w": make([2.0, 1.0], "dynamic", mask=[T, F])}
    close(derivative(lambda p: sum(tm(penalty, p).values()))(params)["w"].raw, [slope, 0])


def test_a_mask_is_in_no_norm_and_has_no_gradient():
    p = make(np.zeros((1000, 1000), np.float32), "dynamic", mask=np.arange(1000) < 900)
    assert optax.tree.norm(p) == optax.tree.vdot(p, p) == 0
    assert optax.tree.norm(p, ord=1) < 1e-14
    assert not jax.tree.leaves(jax.grad(optax.tree.sum)(p))[1].any()


def test_a_gradient_has_no_mask_and_stays_so():
    grad = gradient(make(X, "dynamic", mask=MASK))
    assert "mask=" not in repr(grad).replace("dynamic_mask=", "")
    for same in (hp.map(lambda g: g, grad), pickle.loads(pickle.dumps(grad)), copy.deepcopy(grad)):
        equal(jax.tree.leaves(same), [MASK, np.zeros((3, 3))])


def test_a_training_step_never_calls_the_host():
    p, tx = make(X, "dynamic", mask=MASK), hp.optimizer(optax.adamw(0.1))
    text = jax.jit(lambda p, state: step(tx, p, state, gradient(p))).lower(p, tx.init(p)).as_text()
    assert "callback" not in text


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_optimistix_fits(dtype, x64):
    start = hp.Param(jnp.ones(2, dtype), mask=[T, F], dynamic_mask=True)
    best = optx.minimise(lambda p, _: jnp.sum((p - 3) ** 2), optx.BFGS(1e-6, 1e-6), start).value
    close(best.value, [3, 1], 1e-4)
    equal(best.mask, [T, F])


@pytest.mark.parametrize("inner", RUNS)
def test_a_derivative_that_begins_before_the_param_is_rebuilt_notices_a_lost_mask(inner):
    vector, unravel = ravel_pytree(tm(lambda x: x + 1, make(X, "dynamic", mask=MASK)))
    assert jnp.isnan(unravel(jax.jit(jax.grad(inner(lambda v: unravel(v).sum())))(vector)).raw).all()


def test_a_linear_solver_gives_the_right_values():
    a = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.2], [0.5, 0.2, 5.0]], np.float32)
    x, _ = jax.scipy.sparse.linalg.cg(
        lambda v: tm(lambda leaf: a @ leaf, v), make(1e-3 * X[0], "dynamic", mask=MASK[1])
    )
    np.testing.assert_allclose(x.value, np.linalg.solve(a, 1e-3 * X[0]), rtol=1e-4)


def assigned(p, x):
    p = p.copy()
    p.value = x
    return p


@pytest.mark.parametrize("put", [hp.Param.replace, assigned])
def test_new_numbers_get_no_derivative_past_a_lost_mask(put):
    def slope(p):
        return jax.grad(lambda x: put(p, 2 * x).sum())(X)

    lost = tm(lambda x: x + 1, make(X, "dynamic", mask=MASK))
    with pytest.raises(ValueError, match=LOST):
        slope(lost)
    assert np.isnan(jax.jit(slope)(lost)).all()
