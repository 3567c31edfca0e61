"""The Haiku examples, against the same programs written as plain functions with no Haiku and no hijax_params."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import IS_LONG, close, equal, raws

import hijax_params as hp
import hijax_params.haiku as hph
from examples import haiku_agent, haiku_flow, residual_flow

KEY = jax.random.key(1)
POINTS = np.random.default_rng(0).normal(size=(5, 2)).astype("f4")


def all_close(ours, theirs, tolerance=1e-4):
    jax.tree.map(lambda a, b: close(a, b, tolerance), ours, theirs)


# The agent

TXS = {"world_model": optax.adam(1e-2), "critic": optax.sgd(2e-2, momentum=0.9), "actor": optax.rmsprop(1e-3)}


def networks(params):
    return {name: [params[f"{name}/~/mlp/~/linear_{i}"] for i in range(2)] for name in [*TXS, "target"]}


def mlp(layers, x):
    return jnp.tanh(x @ layers[0]["w"] + layers[0]["b"]) @ layers[1]["w"] + layers[1]["b"]


def functional_step(carry, _):
    nets, states, position, key = carry
    nets, states, keys = dict(nets), dict(states), []
    for _ in range(4):
        key, drawn = jax.random.split(key)
        keys.append(drawn)

    def act(layers, key):
        return jnp.tanh(mlp(layers, position) + haiku_agent.EXPLORATION * jax.random.normal(key, position.shape))

    def predict(layers, action):
        output = mlp(layers, jnp.concatenate([position, action], -1))
        return position + output[:, :2], output[:, 2]

    def descend(name, loss):
        value, grads = jax.value_and_grad(loss)(nets[name])
        updates, states[name] = TXS[name].update(grads, states[name], nets[name])
        nets[name] = optax.apply_updates(nets[name], updates)
        return value

    def model_loss(layers):
        predicted, predicted_reward = predict(layers, action)
        return jnp.mean((predicted - following) ** 2) + jnp.mean((predicted_reward - reward) ** 2)

    def critic_loss(layers):
        goal = reward + haiku_agent.DISCOUNT * mlp(nets["target"], following)[:, 0]
        return jnp.mean((mlp(layers, position)[:, 0] - goal) ** 2)

    def actor_loss(layers):
        imagined, imagined_reward = predict(nets["world_model"], act(layers, keys[1]))
        return -jnp.mean(imagined_reward + haiku_agent.DISCOUNT * mlp(nets["critic"], imagined)[:, 0])

    action = act(nets["actor"], keys[0])
    following, reward = haiku_agent.environment(position, action)
    losses = descend("world_model", model_loss), descend("critic", critic_loss), descend("actor", actor_loss)
    rate = haiku_agent.FOLLOWING
    nets["target"] = jax.tree.map(lambda new, old: rate * new + (1 - rate) * old, nets["critic"], nets["target"])
    restarts = jax.random.bernoulli(keys[2], haiku_agent.RESTARTS, (len(position), 1))
    position = jnp.where(restarts, jax.random.normal(keys[3], position.shape), following)
    return (nets, states, position, key), (reward.mean(), losses)


@pytest.mark.skipif(not IS_LONG, reason="test_haiku_train.py checks such steps, and the next test runs the agent")
def test_the_agent_takes_the_steps_of_its_functional_version():
    params, state = jax.jit(haiku_agent.agent.init, static_argnums=2)(KEY, POINTS, 1)
    start = networks(params)
    jax.tree.map(equal, start["target"], start["critic"])
    history, state = jax.jit(haiku_agent.agent.apply, static_argnums=4)(params, state, KEY, POINTS, 8)

    carry = (start, {name: tx.init(start[name]) for name, tx in TXS.items()}, POINTS, KEY)
    (nets, *_), expected = jax.lax.scan(functional_step, carry, length=8)
    all_close((networks(hph.take_params(params, state)[0]), history), (nets, expected))
    assert all(np.abs(nets[name][1]["w"] - start[name][1]["w"]).max() > 1e-3 for name in nets)


@pytest.mark.parametrize("compute", ["bfloat16", "float32"] if IS_LONG else ["bfloat16"])
def test_the_agent_learns_with_float32_masters(compute):
    before, after, learnt = haiku_agent.main(steps=400, compute=compute)
    assert before < -1 and after > -0.5
    assert {leaf.dtype.name for leaf in jax.tree.leaves(learnt) if jnp.issubdtype(leaf.dtype, jnp.floating)} == {
        "float32"
    }


# The flow

LAYERS = ("block/~/hidden", "block/~/out")


def normalized(params, state):
    """The residual function, and the new vectors of the power iteration."""
    kernels, vectors = [], []
    for name in LAYERS:
        w, u = params[name]["w"], state[f"{name}/spectral_norm"]["u0"][0]
        for _ in range(haiku_flow.POWER_STEPS):
            v = jax.lax.stop_gradient(w @ u / jnp.linalg.norm(w @ u))
            u = jax.lax.stop_gradient(v @ w / jnp.linalg.norm(v @ w))
        kernels.append({"w": w / (v @ w @ u), "b": params[name]["b"]})
        vectors.append(u)
    return lambda x: residual_flow.LIPSCHITZ * mlp(kernels, x), vectors


def functional_log_det(g, x, key, longest=24):
    """The estimator from dense powers of the Jacobian. A surrogate gives its gradient."""
    probe_key, length_key = jax.random.split(key)
    probe, k = jax.random.rademacher(probe_key, x.shape, x.dtype), jnp.arange(1, longest)
    terms = residual_flow.EXACT_TERMS - 1 + jax.random.geometric(length_key, 1 - residual_flow.GO_ON)
    weights = (k <= terms) / residual_flow.GO_ON ** jnp.maximum(k - residual_flow.EXACT_TERMS, 0)
    jacobian = jax.jacfwd(g)(x)
    powers = jax.lax.scan(lambda row, _: (-row @ jax.lax.stop_gradient(jacobian),) * 2, probe, k)[1]
    surrogate = (probe + weights @ powers) @ jacobian @ probe
    return -(weights / k) @ powers @ probe + surrogate - jax.lax.stop_gradient(surrogate)


def test_the_flow_inverts_its_own_output():
    init, (forward, inverse) = haiku_flow.flow(width=3)

    @jax.jit
    def there_and_back(params, state):
        (y, _), _ = forward(params, state, KEY, POINTS)
        return y, inverse(params, state, None, y)[0]

    random = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: random.normal(size=x.shape).astype("f4"), jax.eval_shape(init, KEY, POINTS))
    y, x = there_and_back(*variables)
    assert np.abs(y - POINTS).max() > 0.1
    close(x, POINTS, 1e-4)


@pytest.mark.skipif(not IS_LONG, reason="test_implicit_examples.py checks the estimator and its gradient")
def test_the_flow_has_the_values_gradients_state_and_inverse_of_its_functional_version():
    init, (forward, inverse) = haiku_flow.flow(width=3)
    params, state = jax.jit(init)(KEY, POINTS)
    weights = np.array([3.0, -1.0, 0.25, 0.0, 1.0], "f4")

    def ours(params, x):
        (y, log_dets), new = forward(params, state, KEY, x)
        return weights @ (log_dets + y[:, 0] ** 2), (y, [new[f"{name}/spectral_norm"]["u0"][0] for name in LAYERS])

    def theirs(params, x):
        g, vectors = normalized(params, state)
        keys = jax.random.split(jax.random.split(jax.random.split(KEY)[1])[1], len(x))
        log_dets, y = jax.vmap(lambda x, key: functional_log_det(g, x, key))(x, keys), x + g(x)
        return weights @ (log_dets + y[:, 0] ** 2), (y, vectors)

    def run(loss, params):
        return raws(jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(params, POINTS))

    result, expected = run(ours, hp.freeze(params, "*/hidden/b")), run(theirs, params)
    expected[1][0]["block/~/hidden"]["b"] = np.zeros(3)
    all_close(result, expected)

    def unrolled(params, y):
        g = normalized(params, state)[0]
        return jax.lax.scan(lambda x, _: (y - g(x), None), y, length=100)[0]

    def through(solve):
        x, vjp = jax.vjp(solve, params, result[0][1][0])
        return x, vjp(POINTS)

    solved = jax.jit(lambda: through(lambda params, y: inverse(params, state, None, y)[0]))()
    close(solved[0], POINTS, 1e-4)
    all_close(solved, jax.jit(lambda: through(unrolled))(), 1e-3)


@pytest.mark.skipif(not IS_LONG, reason="the test above checks each gradient that it learns by")
def test_the_flow_learns():
    before, after, error = haiku_flow.main(steps=100)
    assert after < before - 0.3
    assert error < 1e-4
