"""The models of `test_all_backends.py` in NNX, from stock layers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import hijax_params as hp


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(3, 4, rngs=rngs)
        self.conv = nnx.Conv(4, 4, (2,), rngs=rngs)
        self.batch_norm = nnx.BatchNorm(4, rngs=rngs)
        self.layer_norm = nnx.LayerNorm(4, rngs=rngs)

    def __call__(self, x):
        return self.layer_norm(self.batch_norm(jnp.tanh(self.conv(x + self.embed(np.arange(3))))))


class Layers(nnx.Module):
    def __init__(self, rngs):
        self.encoder = Encoder(rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, keep_rngs=False, rngs=rngs)
        self.lstm = nnx.RNN(nnx.LSTMCell(4, 4, keep_rngs=False, rngs=rngs), rngs=False)
        self.head = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        zeros = jnp.zeros((2, 4))
        return self.head(self.lstm(self.attention(self.encoder(x)), initial_carry=(zeros, zeros)))


def sliceable(layers):
    """Compact storage cannot be sliced, nor a static mask under a constraint, so those parameters are read first."""

    def read(p):
        is_whole = hp.is_param(p) and (p.storage == "compact" or (p.constraint and not p.dynamic_mask))
        return hp.unwrap(p) if is_whole else p

    return jax.tree.map(read, layers, is_leaf=hp.is_param)


class Lifted(nnx.Module):
    def __init__(self, rngs):
        linears = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
        self.stack = linears(jax.random.split(rngs(), 3))
        self.ensemble = linears(jax.random.split(rngs(), 2))
        self.last = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        scan = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        x = scan(x, sliceable(self.stack))
        x = nnx.vmap(lambda layer, x: layer(x))(sliceable(self.ensemble), x)
        return nnx.remat(lambda layer, x: layer(jnp.tanh(x)))(self.last, x)


def _of(model_type):
    model = nnx.eval_shape(lambda: model_type(nnx.Rngs(0)))
    for _, statistic in nnx.to_flat_state(nnx.state(model, nnx.BatchStat)):
        statistic.set_value(np.ones(statistic.shape, np.float32))
    return model, lambda model, x: model(x)


def layers():
    return _of(Layers)


def lifted():
    return _of(Lifted)
