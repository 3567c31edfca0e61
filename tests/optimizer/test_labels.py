"""`hp.labels`: rates and decay by group, in plain JAX and in each framework."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from helpers import KINDS, F, T, close, make, raws, step

import hijax_params as hp
import hijax_params.haiku as hph
import hijax_params.nnx as hpx

MATRICES = hp.labels({lambda path, leaf: jnp.ndim(leaf) > 1: True}, default=False)


def grouped(groups):
    """On ones, with gradients of 1: a step of 0.5 in the group "fast" and 0.25 elsewhere, twice that for matrices."""
    rates = {"fast": 0.5, "slow": 0.25}
    parts = {name: optax.chain(optax.add_decayed_weights(1.0, MATRICES), optax.sgd(x)) for name, x in rates.items()}
    return optax.multi_transform(parts, hp.labels(groups, default="slow"))


def arrays(tree):
    return [leaf for leaf in jax.tree.leaves(hp.unwrap(tree)) if eqx.is_inexact_array(leaf)]


def ones(tree):
    return jax.tree.map(lambda x: jnp.ones_like(x) if eqx.is_inexact_array(x) else x, tree)


def total(tree):
    return sum(x.sum() for x in arrays(tree))


def assert_stepped(tree):
    """The first layer is slow and the second is fast."""
    assert sorted((x.ndim, float(x.mean())) for x in arrays(tree)) == [(1, 0.5), (1, 0.75), (2, 0.0), (2, 0.5)]


def plain():
    return [{"w": jnp.ones((2, 2)), "b": jnp.ones(2)} for _ in range(2)], "1/*"


def in_linen():
    init = linen.with_partitioning(linen.initializers.ones, (None, None))
    model = linen.Sequential([linen.Dense(2, kernel_init=init), linen.Dense(2)])
    return model.init(jax.random.key(0), jnp.ones(2)), "*/layers_1/*"


def in_nnx():
    return nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))), "layers/1/*"


def in_haiku():
    return hk.transform(lambda x: hk.nets.MLP([2, 2])(x)).init(jax.random.key(0), jnp.ones(2)), "*/linear_1/*"


def in_equinox():
    return eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0))] * 2), "layers/1/*"


@pytest.mark.parametrize("build", [plain, in_linen, in_nnx, in_haiku, in_equinox])
def test_rates_and_decay_by_group(build):
    params, second = build()
    params, tx = hp.wrap(ones(params)), hp.optimizer(grouped({second: "fast"}))
    assert_stepped(step(tx, params, tx.init(params), jax.grad(total)(params))[0])
    params = hp.wrap(params, storage="ref")
    hp.Trainer(grouped({second: "fast"}), params).step(total, params)
    assert_stepped(params)


def test_they_work_in_the_optimizer_of_nnx():
    model, second = in_nnx()
    model = ones(model)
    hpx.Optimizer(model, grouped({second: "fast"})).update(model, nnx.grad(total)(model))
    assert_stepped(model)


def test_a_trainer_takes_the_filters_of_nnx():
    model = hp.wrap(ones(in_nnx()[0]), storage="ref")
    hp.Trainer(grouped({nnx.PathContains(1): "fast"}), model).step(total, model)
    assert_stepped(model)


def test_they_work_in_haikus_train():
    def train():
        mlp = hk.nets.MLP([2, 2], w_init=jnp.ones, b_init=jnp.ones)
        return hph.train(grouped({"*/linear_1/*": "fast"}), lambda: 0 * mlp(jnp.ones(2)).sum())

    model = hph.transform_with_state(train)
    params, state = model.init(None)
    params, _ = hph.take_params(params, model.apply(params, state, None)[1])
    assert [float(x.mean()) for x in arrays(params)] == [1, 0.75, 1, 0.5]  # decay alone


def test_they_work_with_stock_optax():
    params, tx = plain()[0], grouped({"1/b": "fast"})  # that group has no matrix for the decay mask to select
    assert [float(x.mean()) for x in arrays(step(tx, params, tx.init(params))[0])] == [0.75, 0.5, 0.5, 0.5]


def test_the_first_match_wins_and_frozen_leaves_count_as_matches():
    params = hp.freeze(dict.fromkeys(["ab", "ac", "z"], 1.0) | {"stem": jnp.ones((1, 1))}, "stem")
    tx = hp.optimizer(grouped({"ab": "slow", ("a*", "stem"): "fast"}))
    params, state = step(tx, params, tx.init(params))
    assert raws(params) == {"ab": 0.75, "ac": 0.5, "stem": 1, "z": 0.75}
    assert step(tx, hp.unfreeze(params), state)[0]["stem"].value == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_function_sees_the_whole_parameter(kind):
    wide = hp.labels({lambda path, leaf: leaf.shape == (2, 3): True}, default=False)
    tx, params = hp.optimizer(optax.add_decayed_weights(1.0, wide)), [make(jnp.ones((2, 3)), kind, mask=[T, F, F])]
    close(step(tx, params, tx.init(params))[0][0][0], [3, 1, 1])


def test_the_rate_is_changed_by_hand(run):
    inner, params = optax.inject_hyperparams(optax.adam)(learning_rate=0.1), hp.wrap({"w": 1.0})
    tx, own = hp.optimizer(inner), hp.wrap(params, storage="ref")
    state, trainer = tx.init(params), hp.Trainer(inner, own)
    state.inner.hyperparams["learning_rate"] = jnp.float32(0.5)
    trainer.state = optax.tree.set(trainer.state, learning_rate=0.5)
    run(lambda: trainer.step(total, own))()
    close([run(lambda p, s: step(tx, p, s))(params, state)[0]["w"].value, own["w"].value], 0.5, 1e-4)


def test_misuse_names_the_fix():
    params = hp.wrap(plain()[0])
    with pytest.raises(ValueError, match="'1/bias' matches no parameter.*'1/b'") as caught:
        hp.optimizer(grouped({"1/bias": "fast"})).init(params)
    assert "is_leaf" not in str(caught.value)
    with pytest.raises(ValueError, match=r"mask=hp.labels\(\{lambda path, leaf: jnp.ndim\(leaf\) > 1: True\}"):
        hp.optimizer(optax.adamw(0.1, mask=jax.tree.map(lambda x: x.ndim > 1, params))).init(params)
    with pytest.raises(TypeError, match="must be {where: label}"):
        hp.labels(["*/b"], default=True)
    with pytest.raises(TypeError, match=r"the label \['\*/b'\] is not"):
        hp.labels({"plain": ["*/b"]}, default="decay")
