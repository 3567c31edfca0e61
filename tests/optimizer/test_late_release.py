"""A parameter that is released late starts at step 0, whatever else is in the chain."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, raws, step

import hijax_params as hp

RATE = 0.1
START = {"a": np.array([1.0, -2.0, 0.5], np.float32), "b": np.array([[0.3, 2.0]], np.float32), "c": np.float32(0.7)}
RELEASES = {"a": 0, "b": 3, "c": 5}
STEPS = 8
CLIP = optax.clip_by_global_norm(0.05)
ADAM = optax.adam(RATE)


def loss(params):
    return sum(jnp.sum(jnp.sin(p * 1)) for p in params.values())


def with_optimizer(tx, wrap=jax.jit, **options):
    tx, params = hp.optimizer(tx, **options), hp.unfreeze(hp.freeze(START), "a")
    state, update = tx.init(params), wrap(lambda params, state: step(tx, params, state, jax.grad(loss)(params)))
    for t in range(STEPS):
        params = hp.unfreeze(params, [name for name in START if RELEASES[name] <= t])
        params, state = update(params, tx.adapt(state, params))
    return raws(params)


def with_trainer(tx, wrap=jax.jit, **options):
    params = hp.wrap(START, storage="ref")
    trainer = hp.Trainer(tx, params, **options)
    update = wrap(lambda: trainer.step(loss, params))
    for t in range(STEPS):
        for name in START:
            params[name].frozen = RELEASES[name] > t
        update()
    return raws(params)


def apart(*stages):
    """The oracle: each parameter has stock states of its own, made at its release. `CLIP` is done in NumPy."""
    params, states = jax.tree.map(jnp.asarray, START), {}
    for t in range(STEPS):
        updates = {name: jnp.cos(x) for name, x in params.items() if RELEASES[name] <= t}
        for i, stage in enumerate(stages):
            norm = np.sqrt(sum(np.sum(np.square(u)) for u in updates.values()))
            for name, u in updates.items():
                if stage is CLIP:
                    updates[name] = u * min(1, 0.05 / norm)
                else:
                    state = states.get((i, name)) or stage.init(params[name])
                    updates[name], states[i, name] = stage.update(u, state, params[name])
        params |= {name: params[name] + u for name, u in updates.items()}
    return params


def assert_same(got, expected):
    for name in START:
        close(got[name], expected[name], 1e-4)


def test_a_clip_after_adam_sees_the_steps_that_are_taken(run):
    tx = hp.optimizer(optax.chain(optax.adam(1.0), optax.clip_by_global_norm(1)))
    params = hp.freeze({"a": jnp.zeros(100), "b": jnp.zeros(100)}, "b")
    _, state = jax.lax.scan(lambda carry, _: (step(tx, *carry), None), (params, tx.init(params)), length=2000)[0]
    new, _ = run(lambda params, state: step(tx, params, state))(hp.unfreeze(params), state)
    close([new["a"].value, new["b"].value], -(200**-0.5), 1e-4)


EMA = optax.ema(0.8)
AROUND = {
    "chain": (lambda tx: tx, (CLIP, ADAM, CLIP, EMA, CLIP)),
    "branch": (lambda tx: optax.apply_if_finite(tx, 3), (ADAM, CLIP)),
    "jit": (lambda tx: optax.GradientTransformation(tx.init, jax.jit(tx.update)), (ADAM, CLIP)),
    "flatten": (optax.flatten, (ADAM, CLIP)),
    "injected": (lambda tx: optax.inject_hyperparams(lambda rate: tx)(1.0), (ADAM, CLIP)),
    "branch on the age": (lambda tx: tx, (optax.novograd(RATE), CLIP)),
    "factored": (lambda tx: tx, (optax.adafactor(RATE, min_dim_size_to_factor=1), CLIP)),
    "a flag for an age": (lambda tx: tx, (optax.optimistic_adam_v2(RATE), CLIP)),
    "a sum for an age": (lambda tx: tx, (optax.contrib.schedule_free_adamw(RATE),)),
    "an age that meets the gradient first": (lambda tx: tx, (optax.contrib.madgrad(RATE),)),
    "nested": (lambda tx: tx, (optax.contrib.galore(RATE, rank=1, update_proj_gap=2), CLIP)),
}


@pytest.mark.parametrize(
    ("name", "train"),
    [*((name, with_trainer) for name in AROUND), ("chain", with_optimizer), ("branch", with_optimizer)],
)
def test_what_follows_a_clock_sees_each_parameter_at_its_own_age(name, train):
    around, stages = AROUND[name]
    assert_same(train(around(optax.chain(*stages))), apart(*stages))


def test_the_same_holds_outside_jit():
    assert_same(with_optimizer(optax.chain(ADAM, CLIP), lambda f: f), apart(ADAM, CLIP))


def test_a_branch_leaks_no_tracer():
    tx, params = hp.optimizer(optax.apply_if_finite(ADAM, 3)), {"a": jnp.zeros(2), "b": jnp.zeros(2)}
    state = tx.adapt(tx.init(hp.freeze(params, "b")), params)
    with jax.checking_leaks():
        close(jax.jit(lambda params, state: step(tx, params, state))(params, state)[0]["b"], -RATE, 1e-4)


def test_a_flattened_group_has_its_own_ages():
    groups = hp.labels({"b": "apart"}, default="joined")
    tx = optax.chain(optax.multi_transform({"joined": optax.flatten(ADAM), "apart": ADAM}, groups), CLIP)
    assert_same(with_trainer(tx), apart(ADAM, CLIP))


class Mean(NamedTuple):
    n: jax.Array
    total: optax.Updates


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class MeanAsDataclass:
    total: optax.Updates
    n: jax.Array


def running_mean(kind):
    """Steps along the mean of all gradients so far. Its count starts at 1."""

    def update(grads, state, params=None):
        n, total = (state["n"], state["total"]) if kind is dict else (state.n, state.total)
        total = jax.tree.map(jnp.add, total, grads)
        return jax.tree.map(lambda x: -RATE * x / n, total), kind(n=n + 1, total=total)

    return optax.GradientTransformation(lambda p: kind(n=jnp.int32(1), total=optax.tree.zeros_like(p)), update)


@pytest.mark.parametrize(
    ("kind", "train"),
    [(Mean, with_optimizer), (Mean, with_trainer), (MeanAsDataclass, with_trainer), (dict, with_trainer)],
)
def test_a_user_names_the_counts_of_their_own_transformation(kind, train):
    tx = running_mean(kind)
    assert_same(train(optax.chain(tx, CLIP), step_counts={kind: "n"}), apart(tx, CLIP))


def test_a_named_schedule_starts_again_for_each_release():
    warm_up = optax.scale_by_schedule(lambda t: -0.02 * (t + 1))
    got = with_trainer(
        optax.chain(CLIP, optax.scale(20), warm_up, CLIP), step_counts={optax.ScaleByScheduleState: "count"}
    )
    assert_same(got, apart(CLIP, optax.scale(20), warm_up, CLIP))


def test_wrong_step_counts_name_the_fix():
    tx = running_mean(Mean)
    with pytest.raises(ValueError, match=r"Mean has no scalar 'count'.*\['n'\]"):
        hp.optimizer(tx, step_counts={Mean: "count"}).init(START)
    with pytest.raises(ValueError, match="of Mean, but the state has no such count"):
        hp.Trainer(ADAM, hp.wrap(START, storage="ref"), step_counts={Mean: "n"})
    with pytest.raises(TypeError, match=r'step_counts=\{MyState: "count"\}'):
        hp.optimizer(tx, step_counts="n")
    with pytest.raises(TypeError, match="an hp.optimizer already"):
        hp.optimizer(hp.optimizer(tx), step_counts={Mean: "n"})
    plain = hp.optimizer(optax.chain(tx, ADAM))
    state = plain.adapt(plain.init(hp.freeze(START, "b")), START)
    with pytest.raises(ValueError, match="keeps 1 step counts for each parameter, but this optimizer has 2"):
        step(hp.optimizer(optax.chain(tx, ADAM), step_counts={Mean: "n"}), START, state)


@pytest.mark.parametrize("late", [0, 1])
def test_two_places_with_one_path_have_their_own_state(late):
    def tree(*frozen):
        return {"a": {"b": hp.Param(0.0, frozen=frozen[0])}, "a/b": hp.Param(0.0, frozen=frozen[1])}

    tx, params = hp.optimizer(ADAM), tree(late == 0, late == 1)
    _, state = jax.lax.scan(lambda carry, _: (step(tx, *carry), None), (params, tx.init(params)), length=1000)[0]
    close(jax.tree.leaves(step(tx, tree(False, False), state)[0]), -RATE, 1e-4)
    close(jax.tree.leaves(step(tx, tree(late == 1, late == 0), state)[0])[late], -RATE, 1e-4)


@pytest.mark.parametrize("tx", [optax.adafactor(RATE), optax.contrib.madgrad(RATE)], ids=["adafactor", "madgrad"])
def test_a_trainer_keeps_one_copy_of_each_update_however_many_ages_there_may_be(tx):
    def compiled(count):
        params = [hp.Param(jnp.ones(10_000), storage="ref") for _ in range(count)]
        trainer = hp.Trainer(tx, params)
        return jax.jit(lambda: trainer.step(lambda: sum(jnp.sum(p**2) for p in params))).lower().compile()

    few, many = compiled(2), compiled(6)
    assert many.cost_analysis()["flops"] < 1.01 * 3 * few.cost_analysis()["flops"]
    assert many.memory_analysis().temp_size_in_bytes < 4 * 6 * 10_000 * 4


@pytest.mark.parametrize("train", [with_optimizer, with_trainer])
def test_lbfgs_forgets_its_curvature_at_a_release(train):
    tx = optax.lbfgs(0.3, linesearch=None, memory_size=3)

    @jax.jit
    def restarted(params):
        for release, end in itertools.pairwise([*RELEASES.values(), STEPS]):
            free = {name: params[name] for name in START if RELEASES[name] <= release}
            carry = free, tx.init(free)
            params |= jax.lax.fori_loop(release, end, lambda _, c: step(tx, *c, jax.grad(loss)(c[0])), carry)[0]
        return params

    assert_same(train(tx), restarted(START))


def test_an_empty_name_keeps_one_count_for_all():
    tx = hp.optimizer(optax.contrib.madgrad(RATE), step_counts={optax.contrib.MadgradState: ()})
    assert tx.adapt(tx.init(hp.freeze(START, "b")), START).clocks == ()


def test_an_entry_that_equal_bounds_fix_has_no_influence():
    tx, w = hp.optimizer(optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))), np.array([1, 0], "f4")
    w = hp.Param(w, bounds=([1, -5], [1, 5]))
    close(jax.jit(lambda w: step(tx, w, tx.init(w), np.array([100, 2], "f4"))[0])(w).value, [1, -1])
