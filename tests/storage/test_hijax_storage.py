"""`storage="hijax"`: the rules follow the leaf out of its Param."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, F, T, close, equal, make, step

import hijax_params as hp

X = np.array([0.5, -1.0, 2.0], np.float32)
MASK = np.array([T, F, T])


def leaf(value=X, **options):
    return jax.tree.leaves(hp.Param(value, storage="hijax", **options))[0]


def cubes(x):
    return (x**3).sum()


def test_grad_mapped_leaf_by_leaf(run):
    params = {"p1": hp.Param(0.0, frozen=True, storage="hijax"), "p2": hp.Param(2.0, storage="hijax"), "o": 2.0}
    grads = run(lambda params: jax.tree.map(jax.grad(jnp.sin), params))(params)
    close([grads["p1"].raw, grads["p2"].raw, grads["o"]], [0, -0.41614684, -0.41614684])


ROUTES = {
    "operators": lambda x: (x * x * x + (1 - x) + x / 1 - (-x) - abs(x) * jnp.sign(x)).sum(),
    "jnp": lambda x: jnp.sum(jnp.power(x, 3)),
    "numpy on the left": lambda x: np.ones(3, np.float32) @ (x**3) + 0 * (np.ones(3, np.float32) @ x),
    "methods": lambda x: cubes(x.T.reshape(3, 1)) + 0 * x.at[0].get() + 0 * x.sum(),
    "iteration": lambda x: sum(entry**3 for entry in x) + 0 * x[len(x) - 1],
    "jit": jax.jit(cubes),
    "checkpoint": jax.checkpoint(cubes),
    "scan": lambda x: jax.lax.scan(lambda x, _: (x, cubes(x)), x, length=2)[1].mean(),
    "cond": lambda x: jax.lax.cond(x[0] > 0, cubes, jnp.sum, x),
    "vmap": lambda x: jax.vmap(lambda s: s * cubes(x))(jnp.array([0.25, 0.75])).sum(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_bare_leaf_keeps_its_mask(route, run):
    grad = run(jax.grad(ROUTES[route]))(leaf(mask=MASK))
    assert isinstance(grad, jax.Array)
    close(grad, 3 * X**2 * MASK)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2)))
def test_hessians_of_a_bare_leaf(outer, inner, run):
    equal(run(outer(inner(lambda x: x.sum() ** 2 / 2)))(leaf(mask=MASK)), np.outer(MASK, MASK))


def test_forward_mode_and_third_order_of_a_bare_leaf():
    x = leaf(mask=MASK)
    close(jax.jvp(cubes, (x,), (jnp.ones(3),))[1], np.sum(3 * X**2 * MASK))
    close(jax.linearize(cubes, x)[1](jnp.ones(3)), np.sum(3 * X**2 * MASK))
    third = jax.grad(jax.grad(jax.grad(jnp.sin)))
    close([third(leaf(0.0)), third(leaf(0.0, frozen=True))], [-1, 0])


def test_a_bare_leaf_runs_its_hook():
    close(jax.grad(cubes)(leaf(mask=MASK, hook=hp.hooks.clip(-1, 1))), [0.75, 0, 1])


def test_a_stack_is_mapped_and_scanned(run):
    stack = np.stack([X, 2 * X])
    p = hp.Param(stack, mask=MASK, storage="hijax")
    close(run(jax.vmap(jax.grad(cubes)))(p).raw, 3 * stack**2 * MASK)
    close(run(jax.vmap(jax.grad(cubes)))(jax.tree.leaves(p)[0]), 3 * stack**2 * MASK)
    scanned = jax.grad(lambda p: jax.lax.scan(lambda c, row: (c + cubes(row), None), 0.0, p, length=2)[0])
    close(run(scanned)(p).raw, 3 * stack**2 * MASK)


def test_vmap_returns_params():
    xs = np.stack([X, 2 * X])
    equal(jax.vmap(lambda x: hp.Param(x, mask=MASK, storage="hijax"))(xs).raw, xs)
    equal(jax.vmap(lambda p, _: p, (None, 0))(make(X, "hijax"), xs).raw, [X, X])


def test_the_type_shows_the_rules():
    assert str(jax.typeof(leaf(frozen=True))) == "Param{float32[3], frozen=True}"
    assert "Param{f32[3], mask=2/3}" in str(jax.make_jaxpr(cubes)(leaf(mask=MASK)))
    assert jax.typeof(leaf(mask=MASK)) == jax.typeof(leaf(mask=MASK.tolist())) != jax.typeof(leaf(mask=~MASK))


def test_no_rule_is_lost_in_training(run):
    params = hp.wrap(hp.freeze({"a": 0.0, "b": 0.1}, "a"), storage="hijax")
    tx = hp.optimizer(optax.sgd(0.1))
    params, _ = run(lambda params: step(tx, params, tx.init(params)))(params)
    grads = jax.tree.map(jax.grad(jnp.sin), params)
    close([grads["a"].raw, grads["b"].raw], [0, 1])


@pytest.mark.parametrize(("source", "target"), list(itertools.product(ALL_KINDS, repeat=2)))
def test_wrap_converts_between_all_storages(source, target):
    rules = {"frozen": True, "hook": hp.hooks.scale(2), "constraint": hp.constraints.interval(-5, 5)}
    p = make(X, source, mask=MASK, **rules)
    new = hp.wrap({"w": p}, **{"storage": "array", **ALL_KINDS[target]})["w"]
    assert new.storage == ALL_KINDS[target].get("storage", "array")
    assert {name: getattr(new, name) for name in rules} == rules
    equal(new.mask, MASK)
    equal(new.raw, p.raw)


def test_converting_inside_a_derivative_keeps_it():
    close(jax.grad(lambda p: cubes(hp.wrap(p, storage="array")))(make(X, "hijax", mask=MASK)).raw, 3 * X**2 * MASK)
    close(jax.grad(lambda p: cubes(hp.wrap(p, storage="hijax")))(make(X, mask=MASK)).raw, 3 * X**2 * MASK)


def test_eval_shape():
    assert jax.eval_shape(cubes, make(X, "hijax")).shape == ()
    assert jax.eval_shape(lambda: make(X, "hijax", mask=MASK)).shape == (3,)


@pytest.mark.parametrize("use", [hp.wrap, hp.summary, hp.ravel, hp.optimizer(optax.sgd(1.0)).init])
def test_a_tree_function_refuses_a_bare_leaf_whose_rules_it_would_drop(use):
    with pytest.raises(TypeError, match="bare leaf of a hijax Param.*Pass the Param itself"):
        use([leaf(mask=MASK)])
