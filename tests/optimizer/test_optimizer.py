"""Promise 2: under `hp.optimizer` a held entry never moves and has no influence."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KINDS, F, T, close, equal, make, raws, sampled, step

import hijax_params as hp

ADAMW = optax.adamw(0.1, weight_decay=0.1)
MOMENTUM = optax.sgd(0.1, momentum=0.9)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def one_step(tx, params, grads=None):
    tx = hp.optimizer(tx)
    return step(tx, params, tx.init(params), grads)[0]


def test_adamw_does_not_decay_held_entries(kind, run):
    params = {"frozen": make(1.0, kind, frozen=True), "masked": make([1.0, 1.0], kind, mask=[F, T])}
    new = run(lambda params: one_step(ADAMW, params))(params)
    assert new["frozen"].value == 1
    assert new["masked"][0] == 1
    close(new["masked"][1], 0.89)
    assert jax.tree.structure(new) == jax.tree.structure(params)


def test_held_entries_keep_every_bit(kind, run):
    value = np.array([-0.0, np.inf, np.nan, 1.0], np.float32)
    params = [make(value, kind, mask=[F, F, F, T]), make(value, kind, frozen=True)]
    new = run(lambda params: one_step(ADAMW, params, [jnp.array([np.nan, 1, 1, 1])] * 2))(params)
    for p in new:
        assert np.asarray(p.value)[:3].tobytes() == value[:3].tobytes()
    close(new[0][3], 0.89)


def test_a_frozen_gradient_does_not_count_towards_the_global_norm():
    params = {"free": hp.Param(0.0), "frozen": hp.Param(0.0, frozen=True)}
    close(one_step(optax.clip_by_global_norm(1), params, {"free": 3.0, "frozen": 4.0})["free"].value, 1)


def test_lamb_does_not_read_held_values(kind):
    close(one_step(optax.lamb(0.1), make([1.0, 100.0], kind, mask=[T, F])).value, [0.9, 100])


def test_momentum_stops_at_freezing_and_goes_on_next_door(kind, run):
    tx = hp.optimizer(MOMENTUM)
    update = run(lambda params, state: step(tx, params, state))
    params = {"a": make(1.0, kind), "b": make(1.0, kind)}
    params, state = update(params, tx.init(params))
    params, state = update(hp.freeze(params, "a"), state)
    close([params["a"].value, params["b"].value], [0.9, 0.71])
    assert len(jax.tree.leaves(state)) == 1


def test_momentum_does_not_revive_a_pruned_entry(kind, run):
    tx = hp.optimizer(MOMENTUM)
    update = run(lambda params, state: step(tx, params, state))
    p = make([1.0, 1.0], kind)
    p, state = update(p, tx.init(p))
    p[0], p.mask = 0, [F, T]
    p, state = update(p, state)
    assert p[0] == 0
    close(p[1], 0.71)
    p.mask = [T, T]
    close(update(p, state)[0].value, [-0.1, 0.71 - 0.271])  # the released entry starts with no momentum


@pytest.mark.parametrize("tx", [optax.lamb(0.1), optax.contrib.muon(0.1)], ids=["lamb", "muon"])
@pytest.mark.parametrize("kind", ["array", "dynamic"])
def test_the_past_of_a_pruned_entry_has_no_influence(tx, kind):
    tx = hp.optimizer(tx)
    update = jax.jit(lambda p, state, grad: step(tx, p, state, grad))
    start = make(np.arange(1, 5, dtype=np.float32).reshape(2, 2), kind)
    results = []
    for past in (1.0, -50.0):
        _, state = update(start, tx.init(start), jnp.array([[past, 1], [2, 3]]))
        results.append(update(start.replace(mask=[[F, T], [T, T]]), state, jnp.ones((2, 2)))[0].value)
    equal(*results)


@pytest.mark.parametrize("source", KINDS)
def test_state_follows_a_change_of_storage_and_mask(source, kind):
    tx = hp.optimizer(MOMENTUM)
    params = {"w": make([1.0, 1.0, 1.0], source, mask=[T, T, F])}
    params, state = step(tx, params, tx.init(params))
    params = hp.wrap(params, **{"storage": "array", "dynamic_mask": False, **KINDS[kind]}, mask=[F, T, T])
    close(step(tx, params, state)[0]["w"].value, [0.9, 0.71, 0.9])


def test_bfloat16_stays_bfloat16(kind):
    new = one_step(ADAMW, make(jnp.ones(2, jnp.bfloat16), kind, mask=[F, T]))
    assert new.dtype == new.value.dtype == jnp.bfloat16
    close(new.value.astype(float), [1, 0.89], 1e-2)


LATE = {
    "adam": optax.adam(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "radam": optax.radam(0.1),
    "adan": optax.adan(0.1),
    "novograd": optax.novograd(0.1),
    "adafactor": optax.adafactor(0.1),
    "adam then momentum": optax.chain(optax.adam(0.1), optax.trace(0.5)),
    "accumulated": optax.MultiSteps(optax.adam(0.1), 2),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "flattened": optax.flatten(optax.adam(0.1)),
}


@pytest.mark.parametrize("name", sampled(LATE, 3))  # test_optax_sweep.py has one release for each
def test_each_release_starts_as_a_new_optimizer_would(name):
    tx = hp.optimizer(LATE[name])

    def steps(tx, params, state, count):
        def body(carry, _):
            return step(tx, *carry, jax.tree.map(jnp.sin, raws(carry[0]))), None

        return jax.lax.scan(body, (params, state), length=count)[0]

    start = jnp.array([1.0, 2.0])
    params = hp.freeze({"a": start, "b": start, "c": start})
    state = tx.init(hp.unfreeze(params, "a"))
    for released, count in (("a", 20), ("b", 4), ("c", 2)):
        params = hp.unfreeze(params, released)
        params, state = steps(tx, params, tx.adapt(state, params), count)
    for path, age in (("a", 26), ("b", 6), ("c", 2)):
        close(params[path].value, steps(LATE[name], start, LATE[name].init(start), age)[0], 1e-4)


def test_a_late_leaf_follows_the_running_schedule_and_the_global_norm():
    tx = hp.optimizer(optax.chain(optax.clip_by_global_norm(1), optax.adam(lambda t: 0.1 / (1 + t), eps=1.0)))
    params = hp.freeze({"a": 1.0, "b": 1.0}, "b")
    params, state = step(tx, params, tx.init(params))
    params, _ = step(tx, hp.unfreeze(params), state, {"a": 3.0, "b": 4.0})
    close(params["b"].value, 1 - 0.05 * 0.8 / (0.8 + 1))


def test_entries_released_by_a_mask_share_their_leafs_clock():
    # The documented limit: Adam's first step after 1000 is 0.1 * sqrt(1 - 0.999**1001) / sqrt(0.001) times the rate.
    tx = hp.optimizer(optax.adam(0.1))
    p = hp.Param(jnp.zeros(2), mask=[T, F], dynamic_mask=True)
    p, state = jax.lax.scan(lambda carry, _: (step(tx, *carry), None), (p, tx.init(p)), length=1000)[0]
    close(step(tx, p.replace(mask=True), state)[0][1], -0.01 * np.sqrt((1 - 0.999**1001) / 0.001), 1e-3)


def test_a_released_entry_starts_from_its_own_value_under_schedule_free(kind):
    tx = hp.optimizer(optax.contrib.schedule_free_sgd(0.1))
    params = {"w": make([1.0, 50.0], kind, mask=[T, F])}
    params, state = step(tx, params, tx.init(params))
    params, state = step(tx, hp.wrap(params, mask=[T, T]), state, {"w": jnp.zeros(2)})
    close(params["w"][1], 50)
    close(tx.inner_params(lambda p: optax.contrib.schedule_free_eval_params(state.inner, p), params)["w"][1], 50)


def test_swapping_equal_leaves_under_flatten_does_not_swap_their_state():
    tx = hp.optimizer(optax.flatten(MOMENTUM))
    params = hp.freeze({"a": jnp.ones(2), "b": jnp.ones(2)}, "b")
    params, state = step(tx, params, tx.init(params))
    close(step(tx, hp.unfreeze(hp.freeze(params), "b"), state)[0]["b"].value, [0.9, 0.9])


def test_a_flattened_group_follows_a_release_and_refuses_what_it_cannot_place():
    flat = optax.flatten(MOMENTUM)
    tx = hp.optimizer(optax.multi_transform({T: flat, F: flat}, hp.labels({"c": T}, default=F)))
    params = hp.freeze({name: jnp.ones(2) for name in "abc"}, "a")
    params, state = step(tx, params, tx.init(params))
    close([p[0] for p in step(tx, hp.unfreeze(params), state)[0].values()], [0.9, 0.71, 0.71])
    with pytest.raises(ValueError, match=r"cannot follow this change.*tx.init"):
        tx.adapt(state, hp.freeze(hp.unfreeze(params), "b"))


def test_the_transformation_sees_plain_arrays_in_the_users_structure():
    seen = []
    spy = optax.stateless(lambda grads, params: seen.append((grads, params)) or grads)
    params = {"a": [hp.Param(jnp.ones(2), mask=[F, T]), hp.Param(1.0, frozen=True)], "b": jnp.ones(()), "n": 3}
    new, nothing = one_step(spy, params), ()
    for tree in seen[0]:
        assert jax.tree.map(lambda x: x.tolist(), tree) == {"a": [[0, 1], nothing], "b": 1, "n": nothing}
    assert new["n"] == 3


def test_everything_may_be_frozen():
    assert one_step(optax.chain(optax.clip_by_global_norm(1), ADAMW), hp.freeze({"w": 1.0}))["w"].value == 1


def test_equinox_modules_train_with_filtered_gradients():
    model = hp.freeze(eqx.nn.MLP(2, "scalar", 3, 1, activation=jnp.tanh, key=jax.random.key(0)), "layers/0/*")
    tx = hp.optimizer(ADAMW)
    grads = eqx.filter_grad(lambda model: hp.unwrap(model)(jnp.ones(2)))(model)
    new = eqx.apply_updates(model, tx.update(grads, tx.init(model), model)[0])
    equal(new.layers[0].weight, model.layers[0].weight)
    close(new.layers[1].bias, model.layers[1].bias * 0.99 - 0.1)


def test_meta_gradients_pass_through_a_step(kind):
    def after_a_step(p, rate):
        tx = hp.optimizer(optax.sgd(rate))
        return jnp.sum(step(tx, p, tx.init(p), jax.grad(lambda p: jnp.sum(p**2))(p))[0] ** 2)

    d_p, d_rate = jax.jit(jax.grad(after_a_step, (0, 1)))(make([1.0, 2.0], kind, mask=[F, T]), 0.1)
    close(d_p.raw, [0, 2 * 2 * 0.8**2])
    close(d_rate, -4 * 4 * 0.8)


def test_a_frozen_leaf_costs_no_product_and_no_state():
    shapes = {"first": (7, 11), "second": (11, 13), "head": (13, 3)}
    params = hp.freeze({name: jnp.ones(shape) for name, shape in shapes.items()}, ["first", "second"])
    tx = hp.optimizer(ADAMW)

    def train(params, state, x):
        grads = jax.grad(lambda p: jnp.sum((jnp.tanh(jnp.tanh(x @ p["first"]) @ p["second"]) @ p["head"]) ** 2))(params)
        return step(tx, params, state, grads)

    def products(params):
        program = jax.jit(train).lower(params, tx.init(params), jnp.ones((5, 7))).compile().as_text()
        return sorted(tuple(sorted(map(int, s))) for s in re.findall(r"= f32\[(\d+),(\d+)\]\S* dot\(", program))

    assert products(params) == [(3, 5), (3, 13), (5, 11), (5, 13)]  # three forward, and the head's gradient
    assert len(products(hp.unfreeze(params))) == 8
    assert [leaf.shape for leaf in jax.tree.leaves(tx.init(params))] == [(), (13, 3), (13, 3)]


def test_steps_compile_once_and_donate(kind):
    traces = []
    tx = hp.optimizer(optax.contrib.schedule_free_sgd(0.1))
    update = jax.jit(lambda params, state: traces.append(1) or step(tx, params, state), donate_argnums=(0, 1))
    params = {"a": make(1.0, kind), "b": make([1.0, 2.0], kind, mask=[F, T]), "c": make(3.0, kind, frozen=True)}
    state = tx.init(params)
    for _ in range(3):
        params, state = update(params, state)
    assert len(traces) == 1
    assert params["c"].value == 3


def test_one_param_in_two_places_is_refused():
    shared = hp.Param(2.0)
    params = hp.freeze({"encoder": {"w": shared}, "decoder": {"w": shared}, "b": 1.0}, "b")
    with pytest.raises(ValueError, match="'decoder/w' and 'encoder/w'.*hp.tie.*storage=\"ref\""):
        hp.optimizer(ADAMW).init(params)


def test_misuse_names_the_fix():
    tx, params = hp.optimizer(ADAMW), hp.wrap({"w": jnp.ones(2)})
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="did not make"):
        tx.update(params, ADAMW.init(params), params)
    with pytest.raises(ValueError, match=r"only one of them has \['v', 'w'\]"):
        tx.update({"v": jnp.ones(2)}, tx.init(params), params)
    with pytest.raises(ValueError, match="made for another tree"):
        tx.update(params, tx.init({"v": jnp.ones(2)}), params)
    with pytest.raises(ValueError, match=r"update for 'w' has shape \(3, 2\)"):
        tx.update({"w": jnp.ones((3, 2))}, tx.init(params), params)
    with pytest.raises(ValueError, match="Param at 'w' is None"):
        tx.update(jax.tree.map(lambda _: None, params), tx.init(params), params)
    with pytest.raises(ValueError, match="is_leaf=hp.is_param"):
        hp.optimizer(optax.adamw(0.1, mask=jax.tree.map(lambda x: x.ndim > 1, params))).init(params)
    with pytest.raises(TypeError, match="at 'w'.*Trainer"):
        tx.init(hp.wrap(params, storage="ref"))
    with pytest.raises(TypeError, match="not an optax transformation"):
        hp.optimizer(optax.adam)
