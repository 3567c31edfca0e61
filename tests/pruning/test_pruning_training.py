"""Pruning in a training run: schedules, optimizers, Trainer, rewinding and regrowth."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ALL_KINDS, F, T, close, equal, make, step

import hijax_params as hp
from examples import pruning as example
from hijax_params import pruning

V = np.array([5, -1, 9, 2, -8, 3, 7, -4, 6, 10], np.float32)


def prune(tree, sparsity, **options):
    return pruning.apply(tree, pruning.magnitude(tree, sparsity, **options))


def test_the_cubic_schedule_is_the_papers(run):
    schedule = run(pruning.cubic_schedule(0.2, 0.8, begin=100, end=110))
    close([schedule(t) for t in (0, 99, 100, 102, 105, 110, 10**6)], [0, 0, 0.2, 0.4928, 0.725, 0.8, 0.8])


def test_the_schedule_moves_every_few_steps_and_ends_on_time():
    steps = np.arange(100, 111)
    close(pruning.cubic_schedule(0, 1, begin=100, end=110, every=4)(steps), [0] * 4 + [0.784] * 4 + [0.992] * 2 + [1])
    equal(pruning.cubic_schedule(0, 0.5, begin=105, end=105)(steps), 0.5 * (steps >= 105))


def test_momentum_does_not_move_a_pruned_entry():
    tx, params = hp.optimizer(optax.sgd(0.1, momentum=0.9)), {"w": jnp.ones(2)}
    params, state = step(tx, params, tx.init(params))
    params, _ = step(tx, pruning.apply(params, {"w": [F, T]}), state)
    assert params["w"].value[0] == 0
    close(params["w"].value[1], 0.71)


OPTIMIZERS = {
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "noisy": optax.chain(optax.add_noise(1.0, 0.0, 0), optax.lamb(0.1)),
}


@pytest.mark.parametrize(("name", "loop"), [("adamw", "python"), ("noisy", "scan")])
def test_gradual_pruning_compiles_once_and_keeps_exact_zeros(name, loop):
    tx, schedule = hp.optimizer(OPTIMIZERS[name]), pruning.cubic_schedule(0, 0.8, begin=2, end=12)
    params = hp.wrap({"w": np.random.default_rng(0).normal(size=(10, 10)).astype(np.float32)}, dynamic_mask=True)
    traces = []

    def train(carry, t):
        traces.append(t)
        params = prune(carry[0], schedule(t))
        params, state = step(tx, params, carry[1], jax.grad(lambda p: jnp.sum((p["w"] - 3) ** 2))(params))
        return (params, state), (params["w"].value, params["w"].mask)

    carry = (params, tx.init(params))
    if loop == "scan":
        values, masks = jax.device_get(jax.lax.scan(train, carry, jnp.arange(15))[1])
    else:
        compiled, history = jax.jit(train), []
        for t in range(15):
            carry, result = compiled(carry, t)
            history.append(result)
        values, masks = map(np.array, zip(*history, strict=True))
    assert len(traces) == 1
    equal((~masks).sum((1, 2)), np.round(80 * (1 - (1 - np.clip((np.arange(15) - 2) / 10, 0, 1)) ** 3)))
    equal(values != 0, masks)
    assert (masks[1:] <= masks[:-1]).all()


def test_a_compiled_trainer_sees_pruning_done_inside_and_outside_jit():
    params = hp.wrap({"v": V, "big": V * 100}, storage="ref")
    trainer = hp.Trainer(optax.sgd(0.01, momentum=0.9), params)
    train = jax.jit(lambda: trainer.step(lambda: params["v"].sum()))
    thin = jax.jit(lambda sparsity: hp.unwrap(prune(params, sparsity, scope="global")))
    train()
    assert prune(params, 0.2, where="v")["v"] is params["v"]
    train()
    equal(params["v"].value != 0, abs(V) > 2)
    thin(0.2)  # 4 of 20
    train()
    equal(params["v"].value != 0, abs(V) > 4)
    params["big"].frozen = True
    thin(0.6)  # 6 of the 10 that are not frozen
    train()
    close(params["v"].value, (V - 0.01 * (1 + 1.9 + 2.71 + 3.439)) * (abs(V) > 6))
    equal(params["big"].value, V * 100)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_rewinding_keeps_the_rules_and_the_zeros(kind):
    trained = prune({"v": make(V, kind), "b": V, "step": 7}, 0.5, where="v")
    rewound = pruning.rewind(trained, {"v": hp.Param(V[::-1]), "b": -V, "step": 0})
    equal(rewound["v"].value, V[::-1] * (abs(V) > 5))
    equal(rewound["v"].mask, abs(V) > 5)
    equal(rewound["b"], -V)
    assert (rewound["v"].storage, rewound["step"]) == (trained["v"].storage, 7)


def test_rewinding_to_the_same_refs_is_refused():
    initial = {"v": make(V, "ref")}
    with pytest.raises(ValueError, match="at 'v'.*shares its Ref"):
        pruning.rewind(prune(initial, 0.5), initial)


@pytest.mark.parametrize("kind", ["array", "compact", "ref"])
def test_regrowth_trades_small_weights_for_large_gradients(kind):
    # 1, 2 and 3 are pruned, and 4 is held. Half of the other six are dropped: 5, 6 and 7.
    tree = {"v": make(V * (abs(V) > 3), kind, mask=abs(V) > 4), "bias": V}
    slopes = np.select([V == -1, V == 3, V == 6, V == -4, V == 10], [-5, 4, 3, 99, 99], 1.0)
    grown = pruning.regrow(tree, 0.5, gradients={"v": slopes})["v"]
    equal(grown.mask, np.isin(abs(V), [1, 3, 6, 8, 9, 10]))
    equal(grown.value, V * np.isin(abs(V), [4, 6, 8, 9, 10]))


def test_rigl_in_a_scan_finds_the_true_support():
    target = np.float32([0] * 7 + [3, -2, 1])
    tx, params = hp.optimizer(optax.sgd(0.25)), pruning.apply({"v": make(V, "dynamic")}, {"v": np.arange(10) < 3})

    def loss(params):
        return jnp.sum((params["v"] - target) ** 2)

    def train(carry, t):
        params = jax.lax.cond(
            t % 5 == 0,
            lambda p: pruning.regrow(p, 1 - t / 20, gradients=pruning.dense_gradient(loss, p)),
            lambda p: p,
            carry[0],
        )
        return step(tx, params, carry[1], jax.grad(loss)(params)), params["v"].mask.sum()

    (params, _), active = jax.lax.scan(train, (params, tx.init(params)), jnp.arange(20))
    equal(active, 3)
    equal(params["v"].mask, target != 0)


def test_framework_boxes_are_pruned_in_their_places():
    model = nnx.Linear(2, 5, kernel_init=lambda *_: jnp.asarray(V.reshape(2, 5)), rngs=nnx.Rngs(0))
    pruned = prune(model, 0.5, where="kernel")
    equal(pruned(np.eye(2)), (V * (abs(V) > 5)).reshape(2, 5))
    assert hp.summary(pruned).pruned == 5
    equal(model(np.eye(2)), V.reshape(2, 5))


@pytest.mark.example
def test_in_the_example_gradual_pruning_beats_one_shot(tmp_path):
    results = example.main(tmp_path / "plot.png", sparsities=[0.95], seeds=1, steps=600)
    assert results["gradual"].mean() > 0.85
    assert results["gradual"].mean() > results["one-shot, then retrained"].mean() > results["one-shot"].mean()
    assert (tmp_path / "plot.png").stat().st_size
