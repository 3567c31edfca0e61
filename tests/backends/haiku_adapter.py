"""The models of test_all_backends.py, in Haiku."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import hijax_params.haiku as hph


def adapted(forward):
    model = hph.transform_with_state(forward)
    params, state = jax.eval_shape(model.init, jax.random.key(0), np.zeros((2, 3, 4), "f4"))
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), state)
    return params, lambda params, x: model.apply(params, state, None, x)[0]


def layers():
    def forward(x):
        with hk.name_scope("encoder"):
            x = x + hk.Embed(3, 4)(np.array([2, 0, 1]))
            x = hk.BatchNorm(True, True, 0.9)(jnp.tanh(hk.Conv1D(4, 2)(x)), is_training=True)
            x = hk.LayerNorm(-1, True, True)(x)
        x = x + hk.MultiHeadAttention(2, 2, w_init=hk.initializers.Constant(1), with_bias=False)(x, x, x)
        lstm = hk.LSTM(4)
        return hk.Linear(4)(hk.dynamic_unroll(lstm, x, lstm.initial_state(2), time_major=False)[0])

    return adapted(forward)


def lifted():
    def forward(x):
        x = hk.layer_stack(3, name="stack")(lambda x: jnp.tanh(hk.Linear(4)(x)))(x)
        x = hk.vmap(lambda x: jnp.tanh(hk.Linear(4, name="mapped")(x)), split_rng=False)(x)
        return hk.remat(lambda x: hk.Linear(4)(x))(x)

    return adapted(forward)
