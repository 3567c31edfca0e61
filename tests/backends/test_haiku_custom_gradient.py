"""Haiku's `custom_gradient`: modules in the rule, what the rule can do with `apply`, and methods."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import IS_LONG, RUNS, close, cycled, equal

import hijax_params as hp
import hijax_params.haiku as hph

KEY = jax.random.key(0)
X = np.array([[3.0, 4.0], [0.3, 0.4]], "f4")


@pytest.mark.parametrize("run", RUNS if IS_LONG else [jax.jit])
def test_a_module_that_backward_is_the_first_to_call_is_made_as_by_a_plain_call(run):
    def synthetic(apply, params, x):
        return apply(params, x), lambda dy: (None, hk.Linear(2)(dy + apply(params, x[0])))

    def forward(x):
        return hk.Linear(1, w_init=jnp.ones)(hph.custom_gradient(lambda x: hk.Linear(3)(x), synthetic)(x)).sum()

    model = hph.transform(forward)
    with jax.checking_leaks():
        params = run(model.init)(KEY, X)
    shapes = {module: bundle["w"].shape for module, bundle in params.items()}
    assert shapes == {"linear_1": (2, 3), "linear_2": (3, 2), "linear": (3, 1)}
    forward_w, backward_w = (np.asarray(params[module]["w"]) for module in ("linear_1", "linear_2"))
    assert np.abs(backward_w).min() > 0
    close(jax.jit(jax.grad(model.apply, 2))(params, None, X), [(1 + X[0] @ forward_w) @ backward_w] * 2)


def test_the_keys_of_a_rule_are_drawn_nowhere_else():
    def draw():
        return jax.random.uniform(hk.next_rng_key())

    def noisy(apply, params, x):
        return (apply(params, x), draw()), lambda _: (None, draw())

    def forward(x):
        first, second = (hph.custom_gradient(lambda x: draw(), noisy)(x[i]) for i in range(2))
        return first[0] + second[0], [*first, *second, draw()]

    dx, drawn = jax.jit(jax.grad(hph.transform(forward).apply, 2, has_aux=True))({}, KEY, np.zeros(2, "f4"))
    assert len(set(map(float, [*dx, *drawn]))) == 7


def test_a_rule_may_not_set_state():
    def counting(apply, params, x):
        return x, lambda dy: (hk.set_state("last", dy), dy)

    with pytest.raises(TypeError, match="sets the state '~/last'.*Set it in `fn`"):
        hph.transform_with_state(lambda: hph.custom_gradient(jnp.sin, counting)(1.0)).init(None)


def weights_clipped_per_example(apply, params, batch, is_training):
    names = {(kind, path) for kind, path in zip(apply.kinds, apply.paths, strict=True) if path}
    assert names == {("param", "block/linear/w"), ("param", "block/linear/b"), ("state", "block/calls")}

    def one(x, dy):
        grads = jax.vjp(lambda params: apply(params, x, is_training, gain=1.0), params)[1](dy)[0]
        chosen = apply.select("*/w")
        return [g / jnp.maximum(jnp.linalg.norm(g), 1) if c else g for g, c in zip(grads, chosen, strict=True)]

    return apply(params, batch, is_training), lambda dy: ([g.sum(0) for g in jax.vmap(one)(batch, dy)], None, None)


class Block(hk.Module):
    @hph.custom_gradient(rule=weights_clipped_per_example)
    def __call__(self, x, is_training, *, gain):
        calls = hk.get_state("calls", [], init=jnp.zeros)
        if is_training:
            hk.set_state("calls", calls + 1)
        return gain * hk.Linear(1, w_init=jnp.ones)(x) + calls


@pytest.mark.parametrize(
    ("transform", "is_training"), cycled([hph.transform_with_state, hk.transform_with_state], [True, False])
)
def test_a_method_with_a_flag_clips_its_weights_per_example(transform, is_training):
    def forward():
        block = Block()
        return hk.scan(lambda *_: (None, block(X, is_training, gain=10.0).sum()), None, None, length=2)[1].sum()

    model = transform(forward)
    params, state = jax.eval_shape(model.init, KEY)
    params, state = ({"block/linear": {"w": jnp.ones((2, 1)), "b": jnp.zeros(1)}}, jax.tree.map(jnp.zeros_like, state))
    (y, state), grads = jax.jit(jax.value_and_grad(model.apply, has_aux=True))(params, state, None)
    close([y, state["block"]["calls"]], [154 + 2 * is_training, 2 * is_training])
    close(grads["block/linear"]["w"], [[1.8], [2.4]])
    close(grads["block/linear"]["b"], [4])


def test_paths_are_known_in_and_after_train():
    def forward():
        block = Block()
        hph.train(optax.sgd(1.0), lambda: block(X, False, gain=1.0).sum())
        return block(X, False, gain=1.0)

    model = hph.transform_with_state(forward)
    params, state = jax.jit(model.init)(KEY)
    y, _ = jax.jit(model.apply)(hp.freeze(params, "*/b"), state, None)
    close(y, X @ [[1 - 0.9], [1 - 1.2]])
    equal(params["block/linear"]["w"], 1)
