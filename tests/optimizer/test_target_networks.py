"""A frozen target follows the network that trains, under each way of training, and passes no gradient."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import close

import hijax_params as hp
import hijax_params.haiku as hph
import hijax_params.nnx as hpx

STEPS, SGD = 3, optax.sgd(0.1)


def slowly(old, new):
    return old + 0.25 * (new - old)


def td_loss(online, target):
    return (online - 1 - 0.5 * target) ** 2 / 2


def with_optimizer():
    tx, params = hp.optimizer(SGD), {"w": hp.Param(0.0)}

    def step(carry, _):
        params, target, state = carry
        updates, state = tx.update(jax.grad(lambda p: td_loss(p["w"], target["w"]))(params), state, params)
        params = optax.apply_updates(params, updates)
        return (params, hp.map(slowly, target, params, held=True), state), None

    params, target, _ = jax.lax.scan(step, (params, hp.freeze(params), tx.init(params)), length=STEPS)[0]
    assert target["w"].frozen
    return params["w"].value, target["w"].value


def with_trainer():
    params = hp.wrap({"w": 0.0}, storage="ref")
    trainer, target = hp.Trainer(SGD, params), hp.wrap(params, frozen=True, storage="array")

    @jax.jit
    def step(target):
        trainer.step(td_loss, params["w"], target["w"])
        return hp.map(slowly, target, params, held=True)

    for _ in range(STEPS):
        target = step(target)
    return params["w"].value, target["w"].value


class Net(nnx.Module):
    def __init__(self):
        self.w, self.seen = nnx.Param(jnp.zeros(())), nnx.BatchStat(jnp.zeros(()))


def with_nnx():
    model = Net()
    optimizer, target = hpx.Optimizer(model, SGD), hp.freeze(model)

    @nnx.jit
    def step(model, target, optimizer):
        optimizer.update(model, nnx.grad(lambda model, target: td_loss(model.w[...], target.w[...]))(model, target))
        model.seen[...] += 1
        nnx.update(target, hp.map(slowly, nnx.state(target), nnx.state(model), held=True))
        nnx.update(target, nnx.state(model, nnx.BatchStat))

    for _ in range(STEPS):
        step(model, target, optimizer)
    assert target.w.frozen and target.seen[...] == STEPS
    return model.w[...], target.w[...]


class Scalar(hk.Module):
    def __call__(self):
        return hk.get_parameter("w", [], init=jnp.zeros)


def with_haiku():
    def step():
        online, target = Scalar(name="online"), Scalar(name="target")
        hph.train(SGD, lambda: td_loss(online(), target()), where=online)
        hph.set_params(target, hp.map(slowly, hph.get_params(target), hph.get_params(online)), held=True)

    model = hph.transform_with_state(step)
    params, state = jax.jit(model.init)(None)
    params, apply = hp.freeze(params, "target/*"), jax.jit(model.apply)
    for _ in range(STEPS):
        params, state = hph.take_params(params, apply(params, state, None)[1])
    assert params["target"]["w"].frozen
    return params["online"]["w"], params["target"]["w"].value


@pytest.mark.parametrize("train", [with_optimizer, with_trainer, with_nnx, with_haiku])
def test_the_target_is_a_moving_average_of_the_online_network(train):
    online = target = 0.0
    for _ in range(STEPS):
        online -= 0.1 * (online - 1 - 0.5 * target)
        target = 0.75 * target + 0.25 * online
    close(np.array(train()), [online, target])
