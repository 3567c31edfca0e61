"""The optimizer and Trainer on derived parameters, against stock optax on the same model written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, cycled, equal, step

import hijax_params as hp

RNG = np.random.default_rng(0)
W, V, X = (jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in [(4, 4), (4, 4), (3, 4)])
KEY = jax.random.key(0)
INNER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.05, weight_decay=0.1))


def loss(params):
    weights = hp.unwrap(params)
    return jnp.sum(jnp.sin(jnp.tanh(X @ weights["w"]) @ weights["v"]))


def stepped(tx, params, state, loss=loss, steps=3):
    return jax.lax.scan(lambda c, _: (step(tx, *c, jax.grad(loss)(c[0])), None), (params, state), length=steps)[0]


def by_hand(free, build):
    return build(stepped(INNER, free, INNER.init(free), lambda free: loss(build(free)))[0])


def with_optimizer(params):
    tx = hp.optimizer(INNER)
    return stepped(tx, params, tx.init(params))


def with_trainer(params, where=None):
    params = hp.wrap(params, where, storage="ref")
    trainer = hp.Trainer(INNER, params)
    jax.lax.scan(lambda *_: (None, trainer.step(loss, params)), None, length=3)
    return params, trainer.state


both = pytest.mark.parametrize("train", [with_optimizer, with_trainer])


def assert_same(params, expected):
    for name, value in hp.unwrap(params).items():
        close(value, expected[name], 1e-4)


def state_size(state):
    return sum(leaf.size for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating))


@pytest.mark.parametrize(
    ("dtype", "train"), cycled([None, jnp.float8_e4m3fn, jnp.float4_e2m1fn], [with_trainer, with_optimizer])
)
def test_an_adapter_trains_and_its_base_keeps_every_bit(dtype, train):
    params = {"w": W, "v": V} if dtype is None else hp.quantize({"w": W, "v": V}, "w", dtype=dtype, block=4)
    base, params = hp.unwrap(params)["w"], hp.lora(params, "w", rank=2, key=KEY)
    free = {"v": V, **{name: params["w"].parts[name].value for name in "ab"}}
    new, state = train(params)
    assert_same(new, by_hand(free, lambda p: {"w": base + p["a"] @ p["b"], "v": p["v"]}))
    equal(new["w"].parts["base"].value, base)
    assert state_size(state) == 2 * (32 + 16 * (dtype is None and train is with_trainer))  # a ref base may be released


def test_a_trainer_leaves_out_a_base_that_is_in_no_ref():
    params, state = with_trainer(hp.lora({"w": W, "v": V}, "w", rank=2, key=KEY), ["v", "w/a", "w/b"])
    assert state_size(state) == 2 * 32
    trainer = hp.Trainer(INNER, params)
    params["w"].parts["base"].frozen = False
    with pytest.raises(TypeError, match="at 'w/base' is not backed by a Ref"):
        trainer.step(loss, params)


@both
def test_a_tie_trains_as_one_parameter(train):
    new, state = train(hp.tie({"w": W, "v": V}, "v", to="w", fn=jnp.transpose))
    assert_same(new, by_hand(W, lambda w: {"w": w, "v": w.T}))
    assert state_size(state) == 2 * 16


def normalized(length, direction):
    return length * direction / jnp.linalg.norm(direction)


@both
def test_the_parts_of_a_users_own_keep_their_rules(train):
    w = hp.Derived(normalized, length=hp.Param(2.0, frozen=True), direction=W)
    assert_same(train({"w": w, "v": V})[0], by_hand((W, V), lambda p: {"w": normalized(2.0, p[0]), "v": p[1]}))


@pytest.mark.parametrize("where", ["w", None])
def test_the_state_follows_lora_and_merge(where):
    """With gradients of 1, Adam's first step is the rate only if the clock starts with the moments."""
    tx, params = hp.optimizer(optax.adam(0.1)), {"w": W, "v": V}
    state = tx.init(params)
    for change in (lambda p: hp.lora(p, where, rank=2, key=KEY), hp.merge):
        params, state = stepped(tx, params, state, lambda p: sum(map(jnp.sum, jax.tree.leaves(p))), 20)
        before = change(params)
        params, state = step(tx, before, state)
        pairs = zip(*(jax.tree.leaves(tree, is_leaf=hp.is_param) for tree in (before, params)), strict=True)
        for old, new in pairs:
            close(new - old, 0 if getattr(old, "frozen", False) else -0.1, 1e-3)


def test_labels_select_an_adapter_whole_or_by_its_parts():
    params = hp.lora({"w": W, "v": V}, "w", rank=2, key=KEY)
    groups = hp.labels({"w/b": 4, "w": 2}, default=1)
    tx = hp.optimizer(optax.multi_transform({rate: optax.scale(rate) for rate in (1, 2, 4)}, groups))
    updates, _ = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
    assert [float(x.mean()) for x in jax.tree.leaves(updates)] == [1, 2, 4, 0]


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float4_e2m1fn])
def test_a_frozen_small_float_keeps_its_bits_outside_jit(dtype):
    small, tx = np.array([0.5, -0.0, 3], dtype), hp.optimizer(INNER)
    params = {"small": hp.Param(small, frozen=True), "w": W}
    assert np.asarray(step(tx, params, tx.init(params))[0]["small"].value).tobytes() == small.tobytes()
    params = hp.wrap(params, storage="ref")
    hp.Trainer(INNER, params).step(lambda: params["small"].astype(float).sum() * params["w"].sum())
    assert np.asarray(params["small"].value).tobytes() == small.tobytes()
    close(params["w"].value, W - 0.05 * (1 + 0.1 * W), 1e-4)
