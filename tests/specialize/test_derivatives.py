"""Derivatives inside a specialized function: one with respect to a weight, and a custom one that closes over it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import close, equal
from specialize_helpers import adapted, assert_cheap, assert_trees_close, explanation, normal, quantized, unwrapping

import hijax_params as hp

X = normal(3, 4)


def product(params):
    return jnp.sum(params["frozen"] * params["masked"] * params["free"])


def ruled():
    return {"frozen": hp.Param(2.0, frozen=True), "masked": hp.Param(jnp.ones(2), mask=[True, False]), "free": 3.0}


@pytest.mark.parametrize(
    "gradient", [jax.grad(product), jax.jit(jax.grad(product)), jax.jacfwd(product)], ids=["grad", "jit", "forward"]
)
def test_a_derivative_inside_obeys_the_rules(gradient):
    grads = hp.unwrap(hp.specialize(gradient)(ruled()), raw=True)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(grads)) == {"frozen": 0, "masked": [6, 0], "free": 4}
    assert "frozen  frozen; DENSE because the function differentiates its weights" in explanation(gradient, ruled())


def test_the_derivative_of_a_frozen_scalar_itself_is_zero():
    equal(hp.specialize(jax.grad(lambda w: 1.0 * w))(hp.Param(2.0, frozen=True)), 0)
    equal(hp.specialize(jax.grad(lambda p: jax.tree.leaves(p)[0]))(hp.Param(2.0, frozen=True)), 0)


def test_the_derivative_of_a_frozen_array_itself_is_zero():
    equal(hp.specialize(jax.jacfwd(lambda w: w))(hp.Param(np.ones(2), frozen=True)), 0)


def refuses_nodes(w):
    if jax.tree.structure(w).num_nodes > 1 and not hp.is_param(w):
        raise TypeError


def doubled_in_place(w):
    w *= 2


@pytest.mark.parametrize("first", [refuses_nodes, doubled_in_place])
def test_a_derivative_after_code_that_needs_an_array_is_zero_or_raises(first):
    fn, w = hp.specialize(lambda w: (first(w), jax.grad(jnp.sum)(w))[1]), hp.Param(np.ones(2), frozen=True)
    if first is refuses_nodes:
        equal(fn(w).raw, 0)
    else:
        with pytest.raises(TypeError, match="in-place operator on a Param"):
            fn(w)


def test_a_whole_specialized_step_moves_only_what_trains(run):
    tx = hp.optimizer(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.1)))

    def step(params, state):
        return optax.apply_updates(params, tx.update(jax.grad(product)(params), state, params)[0])

    new = run(hp.specialize(step))(ruled(), tx.init(ruled()))
    assert new["frozen"].frozen
    close([new["frozen"].value, *new["masked"].value, new["free"]], [2, 0.3, 1, 2.3])


def test_an_nnx_gradient_inside_obeys_the_rules():
    model = hp.freeze(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), "kernel")
    grads = hp.unwrap(hp.specialize(nnx.grad(lambda model: model(X).sum()))(model), raw=True)
    equal(grads["kernel"][...], 0)
    equal(grads["bias"][...], [3, 3])


def test_a_derivative_with_respect_to_the_data_stays_cheap():
    def loss(w):
        assert isinstance(w, jax.Array)  # as a checker of annotations would
        return jnp.sum(jax.grad(lambda x: jnp.sum(jnp.tanh(x @ w)))(X) ** 2)

    assert_cheap(loss, adapted(normal(4, 6)))


def reverse_rule(forward, backward):
    """Its rule is twice the true one."""
    head = jax.custom_vjp(lambda h: h @ forward)
    head.defvjp(lambda h: (h @ forward, None), lambda _, g: (2 * g @ backward().T,))
    return head


def forward_rule(w):
    head = jax.custom_jvp(lambda h: h @ w)
    head.defjvps(lambda tangent, *_: 2 * tangent @ w)
    return head


HEADS = {
    "custom_vjp": lambda w: reverse_rule(w, lambda: w),
    "custom_jvp": forward_rule,
    "in a loop": lambda w: lambda h: jax.lax.map(reverse_rule(w, lambda: w), h),
    "only in the backward pass": lambda w: reverse_rule(np.ones(w.shape, np.float32), lambda: w),
    "computed from it": lambda w: forward_rule(jnp.tanh(w)),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_custom_derivative_may_close_over_a_frozen_weight(kind):
    run = (lambda f: f) if kind == "in a loop" else jax.jit  # under jit, plain JAX refuses that one too

    def loss(params):
        return jnp.sum(jnp.sin(HEADS[kind](params["head"])(X @ params["w"])))

    head = quantized(normal(6, 4)) if kind.startswith("custom") else hp.Param(normal(6, 4), frozen=True)
    params = {"w": adapted(normal(4, 6)), "head": head}
    expected = "DENSE because the custom derivative at" if kind == "computed from it" else "cheap in dot_general"
    if run is jax.jit:
        assert explanation(loss, params).splitlines()[1].startswith(f"w     adapter; {expected}")
    assert_trees_close(run(jax.grad(hp.specialize(loss)))(params), run(jax.grad(unwrapping(loss)))(params))
