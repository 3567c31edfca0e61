"""Each step is projected into the bounds: never past one, and in the end exactly onto it."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, IS_LONG, KINDS, RUNS, F, T, close, cycled, equal, make, step
from scipy import optimize

import hijax_params as hp


def trained(inner, p, loss, steps=1):
    """`p` after some steps, by a Trainer if it has ref storage."""
    if p.storage == "ref":
        trainer = hp.Trainer(inner, p)
        jax.lax.scan(lambda *_: (None, trainer.step(loss, p)), None, length=steps)
        return p
    tx = hp.optimizer(inner)

    def body(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        return step(tx, *carry, grad, value=value, grad=grad, value_fn=loss), None

    return jax.lax.scan(body, (p, tx.init(p)), length=steps)[0][0]


@pytest.mark.parametrize("kind", ALL_KINDS if IS_LONG else ["array", "compact", "ref"])
def test_steps_equal_clipped_momentum(kind):
    start, target = np.array([[0.5, 0.5, 0.5], [0.2, 0.9, 0.4]], np.float32), np.array([[-1, 3, 3], [0.3, 0.1, -3]])
    lo, hi, mask = np.array([0.125, -np.inf, 0]), np.array([[1.0], [np.inf]]), np.array([T, T, F])
    p = make(start, kind, mask=mask, bounds=(lo, hi))
    got = trained(optax.sgd(0.2, momentum=0.9), p, lambda p: jnp.sum((p - target) ** 2) / 2, 6)
    x, momentum = start, 0
    for _ in range(6):
        momentum = 0.9 * momentum + (x - target) * mask
        x = np.clip(x - 0.2 * momentum, lo, hi)
    close(got.value, x)
    equal(got.value[0], [0.125, 1, 0.5])


DTYPES = [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float16", "float16")]


@pytest.mark.parametrize("run", RUNS if IS_LONG else [jax.jit])
@pytest.mark.parametrize(("dtype", "gradient"), DTYPES)
def test_rounding_never_crosses_a_bound_and_a_projected_entry_lands_on_it(dtype, gradient, run):
    rng = np.random.default_rng(0)
    lo, start, hi = np.sort(rng.normal(size=(3, 2000)) * 10 ** rng.uniform(-4, 3, (3, 2000)), axis=0).astype(dtype)
    direction = rng.choice([-1.0, 1.0], 2000)
    p, tx = hp.Param(start, bounds=(lo.astype(float), hi.astype(float))), hp.optimizer(optax.identity())
    grad = jnp.asarray(3e4 * direction, gradient)

    @run
    def stepped(p):
        update = tx.update(grad, tx.init(p), p)[0]
        return optax.apply_updates(p, update), eqx.apply_updates(p, update).value.astype(dtype)

    end = np.where(direction < 0, lo, hi)
    for _ in range(5):  # from afar, a rounded sum may stop short of a small bound
        before, (p, by_equinox) = np.asarray(p.value, float), stepped(p)
        for value in map(np.asarray, (p.value, by_equinox)):
            assert np.all((lo <= value) & (value <= hi))
            assert np.all(np.abs(value.astype(float) - end) <= 4 * float(jnp.finfo(dtype).eps) * np.abs(before - end))
    equal(p.value, end)


@pytest.mark.parametrize("kind", ["hijax", "ref"])
def test_an_end_that_the_dtype_does_not_have_is_not_crossed(kind):
    p = trained(
        optax.sgd(1e3), make(jnp.array([90, 90], jnp.bfloat16), kind, bounds=(0.7, 100.3)), lambda p: p[0] - p[1], 2
    )
    equal(p.value.astype(float), [0.703125, 100])


SEARCHES = {
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20)),
}


CASES = [("lbfgs", "array"), ("backtracking", "compact"), ("lbfgs", "ref")]


@pytest.mark.parametrize(("name", "kind"), CASES if IS_LONG else CASES[:2])
def test_a_line_search_stays_inside_and_finds_what_scipy_finds(name, kind):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(12, 6)) + 1, 3 * rng.normal(size=12)
    expected = optimize.lsq_linear(a, b, (0, 0.5), method="bvls").x
    assert {0, 0.5} < set(expected)

    def loss(p):
        return jnp.sum((a @ p.value - b) ** 2) + jnp.where(jnp.any((p < 0) | (p > 0.5)), jnp.nan, 0)

    got = trained(SEARCHES[name], make([0.25] * 6, kind, bounds=(0, 0.5)), loss, 30).value
    close(got, expected, 2e-3)
    equal(got[expected % 0.5 == 0], expected[expected % 0.5 == 0])


@pytest.mark.parametrize("kind", ["array", "ref"])
def test_lookahead_keeps_both_copies_inside(kind):
    inner, p = optax.lookahead(optax.sgd(1.0), 2, 0.5), make([5.0, 5.0], kind, bounds=(4.5, 9))
    params, slope = optax.LookaheadParams(p, copy.deepcopy(p)), jnp.array([1.0, -1.0])
    tx = hp.optimizer(inner)
    trainer, state = (hp.Trainer(inner, params), None) if kind == "ref" else (None, tx.init(params))
    for expected in ([[4.5, 6], [5, 5]], [[4.5, 6], [4.5, 6]]):
        if trainer:
            trainer.step(lambda: p @ slope)
        else:
            params, state = step(tx, params, state, slope)
        equal([each.value for each in params], expected)
    if trainer:
        with pytest.raises(ValueError, match=r"same Refs.*deepcopy"):
            hp.Trainer(inner, optax.LookaheadParams.init_synced(p))


@pytest.mark.parametrize("add", [optax.apply_updates, eqx.apply_updates])
def test_a_projected_entry_has_no_meta_gradient(add):
    def after(p, rate):
        tx = hp.optimizer(optax.sgd(rate))
        return add(p, tx.update(jnp.ones(2), tx.init(p), p)[0]).sum()

    d_p, d_rate = jax.grad(after, (0, 1))(hp.Param(jnp.array([0.25, 2.0]), bounds=(0, None)), 0.5)
    equal(d_p.raw, [0, 1])
    assert d_rate == -1


@pytest.mark.parametrize(("kind", "run"), cycled(ALL_KINDS, [lambda f: f, jax.jit]))
def test_a_held_entry_keeps_its_bits(kind, run):
    """A CPU flushes a subnormal in any sum, so only a Trainer, which assigns, can keep that."""
    value = np.array([1e-40 if kind == "ref" else -0.0, 1.0], np.float32)
    params = [
        make(value, kind, frozen=True),
        make(value, kind, mask=[F, T]),
        make(value, kind, mask=[F, T], bounds=(-1, 2)),
    ]
    if kind in KINDS:
        tx = hp.optimizer(optax.sgd(0.5))
        params = run(lambda params: step(tx, params, tx.init(params))[0])(params)
    else:
        trainer = hp.Trainer(optax.sgd(0.5), params)
        run(lambda: trainer.step(lambda: sum(p.sum() for p in params)))()
    assert [np.asarray(p.value)[0].tobytes() for p in params] == [value[0].tobytes()] * 3 != [bytes(value.itemsize)] * 3
    assert [float(p[1]) for p in params] == [1, 0.5, 0.5]


def test_updates_are_ordinary_params_to_everything_else():
    p, tx = hp.Param(jnp.ones(2), mask=[F, T]), hp.optimizer(optax.sgd(0.5))
    updates, _ = tx.update(jnp.ones(2), tx.init(p), p)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(updates))
    equal(optax.apply_updates(updates, updates).raw, [0, -1])
    equal(optax.apply_updates(jax.device_get(p), updates).raw, [1, 0.5])


def test_the_average_of_a_schedule_free_optimizer_ends_on_the_bound_too():
    tx, p = hp.optimizer(optax.contrib.schedule_free_sgd(0.5)), make([1.0, 1.0, 1.0], bounds=(0, 2))

    @jax.jit
    def average(p):
        def body(carry, _):
            return step(tx, *carry, carry[0].value - np.array([-3, 0.5, 4], "f4")), None

        p, state = jax.lax.scan(body, (p, tx.init(p)), length=100)[0]
        return tx.inner_params(lambda x: optax.contrib.schedule_free_eval_params(state.inner, x), p).value

    np.testing.assert_allclose(average(p), [0, 0.5, 2], atol=1e-3)
