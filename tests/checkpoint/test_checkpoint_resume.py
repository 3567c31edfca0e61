"""A run that is stopped, restored and continued equals the uninterrupted one, bit for bit."""

import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, facts
from flax import nnx
from helpers import F, T, equal, make

import hijax_params as hp
import hijax_params.nnx as hpx

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "jax.sharding.SingleDeviceSharding is deprecated", DeprecationWarning)
    import orbax.checkpoint as ocp

W = np.array([[1.0, -2.0], [3.0, 0.5], [-1.5, 2.5], [0.25, -4.0]], np.float32)
ROWS = np.array([[T], [F], [T], [T]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def through_orbax(tree, folder, like=None):
    with ocp.StandardCheckpointer() as checkpointer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sharding info not provided when restoring")
        checkpointer.save(folder / "orbax", hp.to_state(tree))
        checkpointer.wait_until_finished()
        return hp.from_state(checkpointer.restore(folder / "orbax"), like)


def fresh():
    return {"a": jnp.asarray(W), "b": jnp.asarray(-W), "c": jnp.asarray(2 * W)}


def loss(params):
    return jnp.sum((params["a"] * params["b"] - params["c"]) ** 2)


def stepper(tx):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize(
    "inner", [optax.adamw(0.1), optax.sm3(0.1), optax.flatten(optax.adam(0.1))], ids=["adamw", "sm3", "flatten"]
)
def test_the_saved_layout_wins_over_a_template_with_other_rules(path, inner):
    tx = hp.optimizer(inner)
    step = stepper(tx)
    params = hp.freeze(hp.wrap(fresh(), "a", mask=ROWS, storage="compact"), ["b", "c"])
    params, state = step(params, tx.init(params))
    params = hp.unfreeze(params, "b")  # released late, so Adam gives it a clock of its own
    run = step(params, tx.adapt(state, params))
    hp.save(path, run)
    for template in (params, fresh(), hp.freeze(fresh(), ["a", "b"])):
        assert_same(hp.load(path, like=(template, jax.eval_shape(tx.init, template))), run)
    assert_same(step(*hp.load(path, like=(fresh(), tx.init(fresh())))), step(*run))


def test_the_state_of_another_optimizer_or_model_is_refused(path):
    adam = hp.optimizer(optax.adam(0.1))
    hp.save(path, adam.init(hp.freeze(fresh(), "c")))
    for like, message in [
        (hp.optimizer(optax.sgd(0.1, 0.9)).init(fresh()), "'inner/0/trace/a': only in `like`"),
        (adam.init(fresh() | {"a": W.T}), r"'layout/a': .* \(4, 2\) in the checkpoint, \(2, 4\) in `like`"),
        (adam.init(fresh() | {"d": W}), "'inner/0/mu/d': only in `like`"),
        (optax.adam(0.1).init(fresh()), "only the checkpoint has the state of an hp.optimizer"),
        (None, "OptimizerState needs like="),
    ]:
        with pytest.raises(ValueError, match=message):
            hp.load(path, like=like)


def test_remembered_dynamic_masks_come_back(path):
    tx = hp.optimizer(optax.contrib.schedule_free_sgd(0.1))
    state = tx.init(hp.wrap(fresh(), "a", mask=ROWS, dynamic_mask=True))
    hp.save(path, state)
    assert list(state.was_trainable) == ["a"]
    assert_same(hp.load(path, like=jax.eval_shape(tx.init, fresh())), state)


def test_a_sharded_run_resumes_in_the_middle_of_a_pruning_schedule(tmp_path, path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    tx, schedule = hp.optimizer(optax.adamw(0.1)), hp.pruning.cubic_schedule(0.0, 0.75, begin=0, end=4)

    @jax.jit
    def step(run):
        key, noise = jax.random.split(run["key"])
        params = hp.pruning.apply(run["params"], hp.pruning.magnitude(run["params"], schedule(run["step"]), where="a"))
        params, state = stepper(tx)(params | {"c": jax.random.normal(noise, W.shape)}, run["state"])
        return jax.lax.with_sharding_constraint({"params": params}, sharding) | {
            "state": state,
            "key": key,
            "step": run["step"] + 1,
        }

    def start(params):
        return {"params": params, "state": tx.init(params), "key": jax.random.key(0), "step": jnp.int32(0)}

    plain = jax.device_put(fresh(), sharding)
    stopped = step(step(start(hp.wrap(plain, "a", mask=True, dynamic_mask=True))))
    expected = step(step(step(stopped)))
    assert 0 < hp.summary(stopped["params"]).pruned < hp.summary(expected["params"]).pruned == 6
    hp.save(path, stopped)
    for restored in (hp.load(path, like=start(plain)), through_orbax(stopped, tmp_path, like=start(plain))):
        assert restored["params"]["a"].sharding.is_equivalent_to(sharding, 2)
        assert_same(step(step(step(restored))), expected)


def test_orbax_needs_no_target_and_keeps_the_sharding(tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    w = jax.device_put(W, sharding)
    tree = {
        "a": {"b": hp.Param(w, frozen=True, mask=ROWS, hook=hp.hooks.scale(2)), "0": make(W, "compact", mask=ROWS)},
        "a.b": make(w, "dynamic", mask=ROWS),
        "a/b": (jax.random.key(1), jnp.zeros((0, 2)), 0.1, 2**40, "text", None),
        "权重": hp.Param(W.astype(jnp.bfloat16)),
        "0": np.array([1j / 3]),
    }
    assert all(isinstance(x, np.ndarray | jax.Array) for x in hp.to_state(tree).values())
    restored = through_orbax(tree, tmp_path)
    assert_same(restored, tree)
    for array in (restored["a"]["b"].raw, restored["a.b"].raw, restored["a.b"].mask):
        assert array.sharding.is_equivalent_to(sharding, 2)


def test_a_trainer_resumes_in_place(path):
    params = hp.freeze(hp.wrap(fresh(), storage="ref"), "b")
    trainer = hp.Trainer(optax.adam(0.1), params)
    train = jax.jit(lambda: trainer.step(lambda: loss(params)))
    train()
    params["b"].frozen = False
    train()
    hp.save(path, (params, trainer.state))
    expected = [train(), train()], [facts(p) for p in params.values()], trainer.state

    params["a"].frozen = True
    _, trainer.state = hp.load(path, like=(params, hp.Trainer(optax.adam(0.1), hp.wrap(fresh(), storage="ref")).state))
    assert ([train(), train()], [facts(p) for p in params.values()]) == expected[:2]
    assert_same(trainer.state, expected[2])


# Frameworks


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(2, 2, kernel_init=nnx.initializers.constant(seed), rngs=rngs)
        self.again, self.rngs = self.linear, rngs
        self.norm = nnx.BatchNorm(2, rngs=rngs)

    def __call__(self, x):
        return self.again(self.norm(self.linear(x + jax.random.uniform(self.rngs(), x.shape))))


def test_an_nnx_model_resumes_with_its_statistics_keys_ties_and_optimizer(path):
    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda model: jnp.sum(model(W) ** 3))(model)
        optimizer.update(model, grads)
        return value

    def start(model):
        return model, hpx.Optimizer(model, tx)

    tx = optax.adam(0.1)
    run = start(hp.freeze(Net(1), "norm/scale"))
    step(*run)
    hp.save(path, run)
    assert {"0/linear/kernel", "0/norm/mean", "0/rngs/default/key"} <= safetensors.numpy.load_file(path).keys()
    model, optimizer = hp.load(path, like=nnx.eval_shape(lambda: start(Net(2))))
    assert model.again is model.linear and model.norm.scale.frozen and isinstance(model.norm.mean, nnx.BatchStat)
    equal([step(model, optimizer), step(model, optimizer)], [step(*run), step(*run)])
    equal(model.norm.mean[...], run[0].norm.mean[...])


def test_linen_partitioning_adds_nothing_to_a_path_and_comes_from_like(path):
    layer = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, ("x", None)))
    like = jax.eval_shape(layer.init, jax.random.key(0), W)
    variables = hp.freeze(jax.tree.map(lambda x: jnp.ones(x.shape), like), "params/kernel")
    hp.save(path, variables)
    assert sorted(safetensors.numpy.load_file(path)) == ["params/bias", "params/kernel"]
    assert_same(hp.load(path, like=like), variables)


def test_an_equinox_module_takes_its_functions_from_like(path):
    like = eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 2, 1, key=jax.random.key(0))
    model = jax.tree.map(lambda x: jnp.ones(x.shape) if hasattr(x, "shape") else x, like)
    model = hp.freeze(model, "layers/0/*")
    hp.save(path, model)
    assert_same(hp.load(path, like=like), model)
