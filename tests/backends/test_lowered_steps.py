"""A step of each backend, lowered for a GPU or a TPU, has no host callback and no constant of a weight's size."""

import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from helpers import cycled, step
from jax_layer.test_accelerators import ADAMW, MASK, PLATFORMS, W, large_constants, lowered

import hijax_params as hp
import hijax_params.haiku as hph
import hijax_params.nnx as hpx


def in_haiku(weight):
    def read():
        return hk.get_parameter("w", W.shape, init=jnp.zeros)

    def forward():
        hph.train(ADAMW, lambda: jnp.sum(read() ** 2))
        hph.set_params("~", {"w": read() / 2})

    def train(params, state):
        return hph.take_params(params, model.apply(params, state, None)[1])

    model = hph.transform_with_state(forward)
    return train, {"~": {"w": weight}}, jax.eval_shape(model.init, None)[1]


def in_nnx(weight):
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model.w**2))(model))
        return model, optimizer

    model = nnx.Dict(w=hpx.Param(weight))
    return train, model, hpx.Optimizer(model, optax.sgd(0.1))


def in_linen(weight):
    def train(params, state):
        return step(tx, params, state, jax.grad(lambda params: layer.apply(params, W.T[:2]).sum())(params))

    layer, tx, params = linen.Dense(64, use_bias=False), hp.optimizer(ADAMW), {"params": {"kernel": weight}}
    return train, params, jax.eval_shape(tx.init, params)


# With the types of the constants that may be large: a static mask, and an end that differs from entry to entry.
RULES = {
    "frozen": ({"frozen": True}, []),
    "rows": ({"mask": MASK[:, :1], "bounds": (-1, W.max(0))}, []),
    "dynamic": ({"mask": MASK, "dynamic_mask": True}, []),
    "entries": ({"mask": MASK, "bounds": (-1, W + 1)}, ["f32", "i1"]),
}


@pytest.mark.parametrize("backend", [in_haiku, in_nnx, in_linen])
@pytest.mark.parametrize(("name", "platform"), cycled(RULES, PLATFORMS))
def test_a_step_has_no_callback_and_each_necessary_constant_once(backend, name, platform):
    options, constants = RULES[name]
    text = lowered(platform, *backend(hp.Param(W, **options)))
    assert "callback" not in text
    assert sorted(large_constants(text)) == constants
