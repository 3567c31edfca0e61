"""The models of test_all_backends.py, in linen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import hijax_params.linen  # noqa: F401


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.Embed(3, 4)(np.array([2, 0, 1]))
        x = nn.BatchNorm(use_running_average=False)(jnp.tanh(nn.Conv(4, (2,))(x)))
        return nn.LayerNorm()(x)


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Encoder(name="encoder")(x)
        x = x + nn.MultiHeadDotProductAttention(2, use_bias=False)(x)
        return nn.Dense(4)(nn.RNN(nn.OptimizedLSTMCell(4))(x))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(4)(x)), None


class Lifted(nn.Module):
    @nn.compact
    def __call__(self, x):
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(Block, length=3, **stacked)(name="stack")(x, None)
        x = jnp.tanh(nn.vmap(nn.Dense, in_axes=None, axis_size=4, **stacked)(4, name="ensemble")(x)).mean(0)
        return nn.remat(nn.Dense)(4)(x)


def adapted(model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((2, 3, 4), "f4"))
    others = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    return shapes["params"], lambda params, x: model.apply(others | {"params": params}, x, mutable="batch_stats")[0]


def layers():
    return adapted(Layers())


def lifted():
    return adapted(Lifted())
