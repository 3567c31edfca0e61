"""The model computes in 16 bits, while the master weights and the optimizer's state stay in float32."""

import contextlib

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import IS_LONG, F, T, close, cycled, equal

import hijax_params as hp
import hijax_params.haiku as hph
import hijax_params.nnx as hpx

BFLOAT16, FLOAT16 = (jmp.get_policy(f"params=float32,compute={name}") for name in ("bfloat16", "float16"))
X = np.ones(1, "f4")
# Each step is a quarter of the distance between two bfloat16 numbers below 1, so a rounded master would never move.
ADAM, STEPS = optax.adam(1e-3), 200


def after_adam():
    """The weight 1 after those steps on w², in NumPy."""
    w, m, v = 1.0, 0.0, 0.0
    for t in range(1, STEPS + 1):
        m, v = 0.9 * m + 0.1 * 2 * w, 0.999 * v + 0.001 * (2 * w) ** 2
        w -= 1e-3 * m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t))
    return w


def squares(y):
    assert y.dtype == jnp.bfloat16
    return jnp.sum(y**2)


def float_dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)}


def repeated(step, carry):
    return jax.jit(lambda carry: jax.lax.fori_loop(0, STEPS, lambda _, carry: step(*carry), carry))(carry)


def optimized(loss, params):
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    tx = hp.optimizer(ADAM)
    return repeated(step, (params, tx.init(params)))


class Weights(hk.Module):
    def __call__(self):
        return hk.get_parameter("w", [2], init=jnp.ones)

    def train(self, tx, loss=squares):
        return hph.train(tx, lambda: loss(self()))

    def follow(self, other, rate):
        hph.set_params(self, optax.incremental_update(hph.get_params(other), hph.get_params(self), rate))


def applied(forward, rules=lambda params: params, policy=BFLOAT16):
    model = hph.transform_with_state(forward)
    with hk.mixed_precision.push_policy(Weights, policy) if policy else contextlib.nullcontext():
        params, state = jax.jit(model.init)(None)
        params = rules(params)
        return hph.take_params(params, jax.jit(model.apply)(params, state, None)[1])


def with_haiku(rules):
    with hk.mixed_precision.push_policy(Weights, BFLOAT16):
        model = hph.transform(lambda: Weights()())
        return optimized(lambda params: squares(model.apply(params, None)), rules(model.init(None)))


def with_train(rules):
    def forward():
        weights = Weights()
        hk.scan(lambda *_: (None, weights.train(ADAM)), None, None, length=STEPS)

    return applied(forward, rules)


def with_linen(rules):
    layer = nn.Dense(2, use_bias=False, dtype=jnp.bfloat16)
    return optimized(lambda params: squares(layer.apply(params, X)), rules({"params": {"kernel": jnp.ones((1, 2))}}))


def with_nnx(rules):
    def step(model, optimizer):
        optimizer.update(model, jax.grad(lambda model: squares(model(X)))(model))
        return model, optimizer

    ones = nnx.initializers.ones
    model = rules(nnx.Linear(1, 2, use_bias=False, dtype=jnp.bfloat16, kernel_init=ones, rngs=nnx.Rngs(0)))
    return repeated(step, (model, hpx.Optimizer(model, ADAM)))


def with_trainer(rules):
    params = hp.wrap(rules({"w": jnp.ones(2)}), storage="ref")
    trainer = hp.Trainer(ADAM, params)

    def step():
        trainer.step(lambda: squares(BFLOAT16.cast_to_compute(hp.unwrap(params))["w"]))
        return ()

    repeated(step, ())
    return params, trainer.state


def with_a_cast_before_the_gradient(rules):
    def step(params, state):
        grads = jax.grad(lambda params: squares(params["w"].value))(BFLOAT16.cast_to_compute(params))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    tx, params = hp.optimizer(ADAM), rules({"w": jnp.ones(2)})
    return repeated(step, (params, tx.init(params)))


@pytest.mark.parametrize(
    "train", [with_haiku, with_train, with_linen, with_nnx, with_trainer, with_a_cast_before_the_gradient]
)
def test_masters_and_moments_stay_in_float32(train):
    params, state = train(lambda params: hp.wrap(params, mask=[T, F]))
    (weight,) = jax.tree.leaves(hp.unwrap(params))
    close(weight.ravel()[0], after_adam(), 1e-3)
    assert weight.ravel()[1] == 1
    assert float_dtypes((weight, state)) == {"float32"}


def casting_all_state():
    """How a Haiku model did mixed precision before there were policies."""
    stack = contextlib.ExitStack()
    for install, options in ((hk.custom_getter, {"state": True}), (hk.custom_setter, {})):
        stack.enter_context(install(lambda call, value, _: call(BFLOAT16.cast_to_compute(value)), **options))
    return stack


@pytest.mark.parametrize(("policy", "casts"), [(BFLOAT16, contextlib.nullcontext), (None, casting_all_state)])
def test_a_slow_target_follows_in_float32(policy, casts):
    def forward():
        with casts():
            online, target = Weights("online"), Weights("target")
            online.train(optax.sgd(0.25, momentum=0.5)), target()
            hk.scan(lambda *_: (None, target.follow("online", 1e-3)), None, None, length=STEPS)

    params, state = applied(forward, policy=policy)
    close(params["target"]["w"], 0.5 + 0.5 * 0.999**STEPS)
    assert float_dtypes((params, state)) == {"float32"}


def test_a_line_search_takes_a_16_bit_loss():
    tx = optax.chain(optax.sgd(1.0), optax.scale_by_zoom_linesearch(8))
    params, state = applied(lambda: Weights().train(tx))
    equal(params["weights"]["w"], 0)
    assert float_dtypes(state) == {"float32"}
    w = hp.Param(jnp.ones(2), storage="ref")
    trainer = hp.Trainer(tx, w)
    assert jax.eval_shape(lambda: trainer.step(lambda: squares(w.astype(jnp.bfloat16)))).dtype == jnp.bfloat16


def test_a_value_that_was_read_and_cast_before_the_loss_is_refused():
    def forward():
        early = Weights("early")()
        Weights().train(ADAM, lambda w: w @ early)

    with pytest.raises(ValueError, match="cannot train 'early/w': the loss uses a value that was read before"):
        applied(forward)


def test_a_policy_of_an_enclosing_stock_transform_is_refused():
    inner = hph.transform_with_state(lambda: Weights().train(ADAM, jnp.sum))
    params, state = jax.jit(inner.init)(None)

    class Outer(hk.Module):
        def __call__(self):
            return inner.apply(params, state, None)

    with hk.mixed_precision.push_policy(Outer, BFLOAT16), pytest.raises(TypeError, match="casts the master weight"):
        jax.eval_shape(hk.transform(lambda: Outer()()).apply, {}, None)


@pytest.mark.parametrize("around", [lambda f: f, hk.remat], ids=["plain", "remat"])
def test_a_custom_gradient_knows_its_paths_under_a_policy(around):
    seen = set()

    def rule(apply, params, x):
        seen.update(apply.paths)
        return jax.vjp(apply, params, x)

    class Scaled(hk.Module):
        def __call__(self, x):
            def product(x):
                return x * hk.get_parameter("w", [], init=jnp.ones) * hk.get_state("s", [], init=jnp.ones)

            return around(hph.custom_gradient(product, rule))(x)

    model = hph.transform_with_state(lambda: Scaled()(X).sum())
    with hk.mixed_precision.push_policy(Scaled, BFLOAT16):
        params, state = model.init(None)
        seen.clear()
        jax.eval_shape(jax.grad(model.apply, has_aux=True), params, state, None)
    assert seen == {"scaled/w", "scaled/s"}


# Loss scaling. The gradient is 2⁻²⁸, which float16 cannot hold.

TINY, SCALE = 2.0**-28, 2.0**15


def unscaled(scale):
    logged = optax.snapshot("norm", optax.tree.norm)
    return optax.apply_if_finite(optax.chain(optax.scale(1 / scale), logged, optax.sgd(0.25 / TINY)), 3)


def step_of_train(scale, **options):
    def forward():
        Weights().train(unscaled(scale), lambda w: scale * TINY * w.astype(float).sum())

    params, state = applied(forward, lambda params: hp.wrap(params, mask=[T, F], **options), FLOAT16)
    return params["weights"]["w"].value, state["weights"]["optimizer"]


def step_of_trainer(scale, **options):
    w = hp.Param(jnp.ones(2), mask=[T, F], storage="ref", **options)
    trainer = hp.Trainer(unscaled(scale), w)
    jax.jit(lambda: trainer.step(lambda: scale * TINY * w.astype(jnp.float16).astype(float).sum()))()
    return w.value, trainer.state


CLIP = hp.hooks.clip(-SCALE * TINY / 2, SCALE * TINY / 2)


@pytest.mark.parametrize(("step", "hook"), cycled([step_of_train, step_of_trainer], [None, CLIP]))
def test_a_scaled_loss_trains_and_its_norm_is_logged(step, hook):
    part = 0.5 if hook else 1  # the hook sees the scaled gradient
    weight, state = step(SCALE, hook=hook)
    equal(weight, [1 - 0.25 * part, 1])
    close(optax.tree.get(state, "norm") / TINY, part)


@pytest.mark.parametrize("step", [step_of_train, step_of_trainer] if IS_LONG else [step_of_train])
def test_an_overflow_skips_the_step_unless_a_clipping_hook_hides_it(step):
    weight, state = step(2.0**50)
    equal(weight, 1)
    assert not optax.tree.get(state, "last_finite")
    assert optax.tree.get(step(2.0**50, hook=CLIP)[1], "last_finite")
