"""With array or compact storage a Param has one flattening, and a static mask needs no care under any map."""

import functools
import operator
import pickle

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KINDS, RUNS, F, T, close, equal, make
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import hijax_params as hp
import hijax_params.testing

tm = jax.tree.map
MASK = [T, T, F, T, F, T]
FUNCTIONS = [lambda x: x, lambda x: x + 0.1, lambda x: 0.847 * x, jnp.sum, jnp.zeros_like, jnp.flip, jnp.isnan]


def by_hand(f, tree):
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(map(f, leaves))


MAPS = [
    tm,
    lambda f, tree: jax.tree.map_with_path(lambda _, x: f(x), tree),
    lambda f, tree: tm(lambda _, x: f(x), tree, tree),
    lambda f, tree: jax.jit(functools.partial(tm, f))(tree),
    lambda f, tree: eqx.combine(*eqx.partition(tm(f, tree), eqx.is_array)),
]


@hypothesis.settings(max_examples=max(60, hypothesis.settings().max_examples))
@hypothesis.given(
    hp.testing.params((2, 3), dtypes=[jnp.float32], storages=("array", "compact")),
    st.sampled_from(FUNCTIONS),
    st.sampled_from(MAPS),
)
def test_a_map_is_flatten_apply_unflatten_whoever_calls_it(param, f, mapping):
    leaves, treedef = jax.tree.flatten(param)
    for result in (mapping(f, param), by_hand(f, param)):
        assert jax.tree.structure(result) == treedef
        for found, leaf in zip(jax.tree.leaves(result), leaves, strict=True):
            np.testing.assert_allclose(found, f(leaf), rtol=1e-6)
    assert (
        jax.tree.reduce(operator.add, tm(jnp.size, param)) == len(ravel_pytree(param)[0]) == sum(map(jnp.size, leaves))
    )
    equal(ravel_pytree(optax.apply_updates(param, param))[0], 2 * ravel_pytree(param)[0])


@pytest.fixture
def pruned():
    return hp.pruning.apply({"w": jnp.arange(1.0, 7.0)}, {"w": MASK})


def gradient(tree):
    return jax.grad(lambda tree: tree["w"].sum())(tree)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: tm(lambda w, g: w - 0.847 * g, p, gradient(p)),
        lambda p: tm(lambda w, g, h: w - 0.1 * g / h, p, gradient(p), tm(jnp.ones_like, p)),
        functools.partial(tm, lambda w: w + 0.1),
        functools.partial(by_hand, lambda w: w + np.random.default_rng(0).normal(size=6)),
        lambda p: tm(lambda w: w.astype(jnp.float16), p),
        lambda p: optax.apply_updates(p, optax.adamw(0.1).update(gradient(p), optax.adamw(0.1).init(p), p)[0]),
    ],
    ids=["step", "scaled step", "partial", "noise by hand", "float16", "stock optimizer"],
)
def test_a_pruned_weight_is_one_leaf_and_keeps_its_mask(pruned, change, run):
    new = run(change)(pruned)
    assert len(jax.tree.leaves(new)) == 1 and hp.summary(new).held == 2
    equal(new["w"].mask, MASK)
    equal(gradient(new)["w"].raw, MASK)


@pytest.mark.parametrize("kind", ["array", "hijax"])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_a_penalty_on_each_leaf_obeys_a_static_mask(kind, derivative, run):
    def penalty(params):
        return sum(tm(lambda x: jnp.sum(x**2), params).values())

    close(run(derivative(penalty))({"w": make([1.0, 1.0], kind, mask=[T, F])})["w"].raw, [2, 0])


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("read", [jnp.sum, lambda p: p.raw.sum(), optax.tree.sum])
def test_a_derivative_that_begins_at_a_sliced_static_mask_raises(derivative, read):
    with pytest.raises(ValueError, match="static mask was made for"):
        jax.vmap(derivative(read))(hp.Param(jnp.ones((2, 2)), mask=np.eye(2)))


@pytest.mark.parametrize("inner", RUNS)
def test_so_does_one_that_begins_before_the_param_is_rebuilt(inner):
    structure = jax.tree.structure(hp.Param(jnp.ones((2, 2)), mask=np.eye(2)))
    with pytest.raises(ValueError, match="static mask was made for"):
        jax.grad(inner(lambda row: structure.unflatten([2 * row]).sum()))(jnp.ones(2))


@pytest.mark.parametrize(
    "use",
    [hp.summary, hp.unwrap, hp.to_state, hp.optimizer(optax.sgd(1.0)).init, lambda p: hp.map(jnp.abs, p), gradient],
)
def test_zeros_that_a_map_has_moved_are_noticed(pruned, use):
    trained = jax.jit(lambda p: hp.map(lambda w: w + 1, p))(pruned)
    for tree in (pruned, hp.unfreeze(hp.freeze(trained)), pickle.loads(pickle.dumps(pruned))):
        with pytest.raises(ValueError, match=r"zeros of this pruned Param.*dynamic_mask=True"):
            use(tm(jnp.flip, tree))


def test_other_zeros_are_no_error_and_pruning_leaves_no_mark_on_the_structure(pruned):
    masked = hp.wrap({"w": jnp.array([0.0, 0, 1, 1, 1, 1])}, mask=MASK)
    assert hp.summary(masked).held == 2
    close(tm(jnp.add, pruned, masked)["w"].value, [1, 2, 1, 5, 1, 7])


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_call_enters_no_python_to_flatten(kind, monkeypatch):
    params, identity = [make([1.0, 2.0], kind, mask=[T, F], hook=hp.hooks.scale(2))], jax.jit(lambda params: params)
    identity(params)
    monkeypatch.setattr(hp.Param, "_storage", property(lambda self: pytest.fail("jit took its slow path")))
    result = identity(params)
    monkeypatch.undo()
    equal(jax.grad(lambda params: params[0].sum())(result)[0].raw, [2, 0])
