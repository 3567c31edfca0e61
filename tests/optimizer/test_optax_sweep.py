"""Every optimizer and wrapper of optax, against itself on a tree that has only what trains."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import F, T, close, equal, raws
from optax import contrib

import hijax_params as hp

KEY = jax.random.key(0)
ADAMW = optax.adamw(0.1, weight_decay=0.1)
LABELS = {"bias": "plain", "frozen": "adam", "masked": "adam"}
CHOSEN = {"bias": F, "frozen": T, "masked": T}

BY_RATE = """
    adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lion nadam nadamw
    novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd signum sm3 yogi
""".split()  # noqa: SIM905
CONTRIB_BY_RATE = """
    acprop ademamix adopt cocob dadapt_adamw dowg galore madgrad momo momo_adam muon prodigy schedule_free_adamw
    schedule_free_sgd simplified_ademamix sophia
""".split()  # noqa: SIM905

TRANSFORMATIONS = {
    **{name: getattr(optax, name)(0.1) for name in BY_RATE},
    **{name: getattr(contrib, name)(0.1) for name in CONTRIB_BY_RATE},
    "dog": contrib.dog(init_step=("learning_rate", 0.1)),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "polyak_sgd": optax.polyak_sgd(),
    "noisy_sgd": optax.noisy_sgd(0.1, key=KEY),
    "dpsgd": contrib.dpsgd(0.1, 1.0, 0.5, 0),
    "reduce_on_plateau": optax.chain(ADAMW, contrib.reduce_on_plateau()),
    "sam": contrib.sam(ADAMW, optax.sgd(0.01)),
    "sam opaque": contrib.sam(ADAMW, optax.sgd(0.01), opaque_mode=True),
    "mechanize": contrib.mechanize(ADAMW),
    "split_real_and_imaginary": contrib.split_real_and_imaginary(ADAMW),
    "lookahead": optax.lookahead(ADAMW, 2, 0.5),
    "MultiSteps": optax.MultiSteps(ADAMW, 2),
    "apply_every": optax.chain(optax.apply_every(2), ADAMW),
    "apply_if_finite": optax.apply_if_finite(ADAMW, 3),
    "conditionally_mask": optax.conditionally_mask(ADAMW, lambda step: step % 2 == 0),
    "conditionally_transform": optax.conditionally_transform(ADAMW, lambda step: step % 2 == 0),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.01, 5)),
    "named_chain": optax.named_chain(
        ("clip", optax.adaptive_grad_clip(0.1)), ("adamw", ADAMW), ("ema", optax.ema(0.5))
    ),
    "flatten": optax.flatten(ADAMW),
    "centralize": optax.chain(optax.centralize(), optax.zero_nans(), ADAMW, optax.keep_params_nonnegative()),
    "mask tree": optax.adamw(0.1, weight_decay=0.1, mask=CHOSEN),
    "mask function": optax.adamw(0.1, weight_decay=0.1, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
    "masked": optax.masked(ADAMW, CHOSEN),
    "partition": optax.partition({"adam": ADAMW, "plain": optax.sgd(0.1)}, LABELS),
    "selective_transform": optax.selective_transform(ADAMW, freeze_mask={"bias": T, "frozen": F, "masked": F}),
}

MASK = np.array([[T, F, T], [T, T, F]])
START = {
    "bias": jnp.array([0.3, -0.2, 0.5]),
    "frozen": jnp.array([[2.0, -1.0], [0.5, 1.5]]),
    "masked": jnp.array([[1.0, 70.0, -0.5], [0.4, 0.8, -30.0]]),
}


def loss(p):
    return jnp.sum(jnp.sin(p["frozen"] @ p["masked"] / 10 + p["bias"]) ** 2) + jnp.sum(p["bias"] ** 2)


def stepper(name, tx, loss, restrict=lambda tree: tree):
    @jax.jit
    def step(params, state):
        fast = params.fast if name == "lookahead" else params
        value, grads = jax.value_and_grad(loss)(fast)
        extra = {
            "sophia": {"obj_fn": loss},
            "sam opaque": {"grad_fn": lambda params, _: jax.grad(loss)(params)},
            **{n: {"value": value} for n in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau")},
            **{n: {"value": value, "grad": grads, "value_fn": loss} for n in ("lbfgs", "backtracking")},
        }.get(name, {})
        if name == "dpsgd":
            grads = jax.tree.map(lambda g: jnp.stack([g, 2 * g]), grads)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, restrict(updates)), state

    return step


def test_the_sweep_has_every_optimizer_of_optax():
    aliases = {n for n, f in vars(optax).items() if inspect.isfunction(f) and f.__module__ == "optax._src.alias"}
    assert aliases - {"optimistic_adam"} <= TRANSFORMATIONS.keys()  # that one is deprecated


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_training_equals_training_what_is_free(name):
    inner, tx = TRANSFORMATIONS[name], hp.optimizer(TRANSFORMATIONS[name])
    pair = optax.LookaheadParams.init_synced if name == "lookahead" else lambda tree: tree
    fast = (lambda tree: tree.fast) if name == "lookahead" else lambda tree: tree

    def free_loss(p):
        return loss({**p, "frozen": START["frozen"], "masked": jnp.where(MASK, p["masked"], START["masked"])})

    def restrict(updates):
        return jax.tree.map(lambda u: jnp.where(MASK, u, 0) if u.ndim == 2 else u, updates)

    params = pair(hp.wrap(hp.freeze(START, "frozen"), "masked", mask=MASK))
    free = pair({**START, "frozen": (), "masked": START["masked"] * MASK})
    state, free_state = tx.init(params), inner.init(free)
    step, free_step = stepper(name, tx, loss), stepper(name, inner, free_loss, restrict)
    for _ in range(4):
        params, state = step(params, state)
        free, free_state = free_step(free, free_state)
    got, expected = raws(fast(params)), fast(free)
    equal(got["frozen"], START["frozen"])
    equal(got["masked"][~MASK], START["masked"][~MASK])
    close(got["masked"][MASK], expected["masked"][MASK], 1e-4)
    close(got["bias"], expected["bias"], 1e-4)
    assert np.any(got["masked"] != START["masked"])

    # Then the rules change places, and the same state goes on.
    params = hp.wrap(hp.freeze(hp.unfreeze(params), "*bias"), "*masked", mask=~MASK, dynamic_mask=True)
    state = tx.adapt(state, params)
    for _ in range(4):
        params, state = step(params, state)
    after = raws(fast(params))
    equal(after["bias"], got["bias"])
    equal(after["masked"][MASK], got["masked"][MASK])
    assert np.all(np.isfinite(after["frozen"]))
    assert np.any(after["frozen"] != got["frozen"])
