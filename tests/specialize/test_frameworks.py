"""Stock layers of linen, NNX and Haiku are made cheap, and keep their state."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import close, equal
from specialize_helpers import KEY, adapted, assert_cheap, assert_trees_close, explanation, normal, unwrapping

import hijax_params as hp

IDS = np.array([[0, 11, 5], [3, 10, 5]])
NEW_ROWS = {"mask": np.arange(12)[:, None] > 9, "storage": "compact"}


def filled(init, *args):
    return jax.tree.map(lambda x: jnp.abs(normal(*x.shape)), jax.eval_shape(init, KEY, *args))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        h = h + nn.MultiHeadDotProductAttention(2, name="attention")(h)
        return nn.BatchNorm(False, name="norm")(h), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(12, 8, name="embed")
        axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
        h, _ = nn.scan(nn.remat(LinenBlock), length=3, **axes)(name="layers")(
            nn.Conv(8, 2, name="conv")(embed(ids)), None
        )
        return jnp.sum(jnp.sin(embed.attend(h)))


def test_linen(x64):
    """In float64, as three batch norms over six tokens magnify rounding ten thousand times."""

    def apply(params, statistics):
        return Linen().apply({"params": params, "batch_stats": statistics}, IDS, mutable="batch_stats")

    variables = filled(Linen().init, IDS)
    params = adapted(hp.freeze(variables["params"], ["conv", "layers"]), "conv/kernel")
    params = adapted(adapted(params, "*/query/kernel", stacked=1, in_axes=1), "*/out/kernel", stacked=1)
    args = hp.wrap(hp.freeze(params, "layers/*/[ab]", index=0), "embed", **NEW_ROWS), variables["batch_stats"]
    text = explanation(apply, *args)
    assert (text.count("scan (1 of 3 layers held)"), text.count("cheap in"), text.count("DENSE")) == (2, 6, 0)
    args = jax.tree.map(lambda x: x.astype(float), args)
    results = [jax.jit(jax.grad(wrap(apply), has_aux=True))(*args) for wrap in (hp.specialize, unwrapping)]
    assert_trees_close(*results, 1e-9)


def test_haiku():
    def forward(ids):
        embed = hk.Embed(12, 8, name="embed")
        stack = hk.layer_stack(3, name="stack")(lambda h: jnp.tanh(hk.remat(hk.Linear(8, name="dense"))(h)))
        h = hk.BatchNorm(False, False, 0.9)(stack(embed(ids)), is_training=True)
        return jnp.sum(jnp.sin(h @ embed.embeddings.T))

    model = hk.without_apply_rng(hk.transform_with_state(forward))
    params, state = jax.jit(model.init)(KEY, IDS)
    args = hp.wrap(hp.freeze(params, "stack", index=np.s_[:2]), "embed", **NEW_ROWS), state, IDS
    assert explanation(model.apply, *args).splitlines() == [
        "embed/embeddings  compact; cheap in lookup, dot_general",
        "stack/dense/b     held layers; cheap in scan (2 of 3 layers held)",
        "stack/dense/w     held layers; cheap in scan (2 of 3 layers held), dot_general",
    ]
    results = [jax.jit(jax.grad(wrap(model.apply), has_aux=True))(*args) for wrap in (hp.specialize, unwrapping)]
    assert_trees_close(*results, 1e-3)


def constant(key, shape, dtype):
    return normal(*shape)


class Stack(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(12, 8, embedding_init=constant, rngs=nnx.Rngs(0))
        self.layers = nnx.Linear(8, 8, use_bias=False, kernel_init=constant, rngs=nnx.Rngs(0))
        self.layers.kernel = nnx.Param(normal(3, 8, 8))

    def __call__(self, ids, graph):
        layer = nnx.remat(lambda h, layer: jnp.tanh(layer(h)), graph=graph)
        run = nnx.scan(layer, out_axes=nnx.Carry, graph=graph)
        return jnp.sum(jnp.sin(self.embed.attend(run(run(self.embed(ids), self.layers), self.layers))))


@pytest.mark.parametrize("graph", [True, False], ids=["graph", "tree"])
def test_nnx_layers(graph):
    model = hp.map(lambda x: x + 0.1, hp.lora(Stack(), "layers", rank=2, key=KEY, stacked=1))
    model = hp.wrap(hp.freeze(model, "layers", index=0), "embed", **NEW_ROWS)
    assert_cheap(lambda model: model(IDS, graph), model)


class Stateful(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(4, 6, kernel_init=constant, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(6, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.sum(jnp.sin(self.dropout(self.norm(self.dense(x)))))


def stateful():
    return hp.lora(Stateful(), "dense/kernel", rank=2, key=KEY)


def through_split(loss):
    def step(model, x):
        graphdef, params, rest = nnx.split(model, nnx.Param, ...)

        def pure(params):
            copy = nnx.merge(graphdef, params, rest, copy=True)
            return loss(copy, x), nnx.state(copy, nnx.Not(nnx.Param))

        (value, state), _ = jax.value_and_grad(pure, has_aux=True)(params)
        nnx.update(model, state)
        return value

    return nnx.jit(step, graph=False)


STEPS = {
    "eager": lambda loss: loss,
    "graph": lambda loss: nnx.jit(lambda *args: nnx.value_and_grad(loss, graph=True)(*args)[0], graph=True),
    "tree": through_split,
}


@pytest.mark.parametrize("mode", STEPS)
def test_nnx_keeps_statistics_and_keys(mode):
    model, stock, x = stateful(), Stateful(), normal(5, 4)
    step = STEPS[mode](hp.specialize(Stateful.__call__))
    close([step(model, x), step(model, x)], [stock(x), stock(x)], 1e-4)
    close(model.norm.mean[...], 0.75 * (x @ normal(4, 6)).mean(0))
    equal(model.dropout.rngs.count[...], 2)


def test_nnx_state_of_each_layer_comes_through_a_split_scan():
    def forward(layers, x):
        return nnx.scan(lambda x, layer: x + layer(x) / 9, out_axes=nnx.Carry, graph=True)(x, layers).sum()

    def stack():
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), Stateful())

    def after(forward, layers):
        value = nnx.jit(forward, graph=True)(layers, normal(5, 4))
        return value, layers.norm.mean[...], layers.dropout.rngs.count[...]

    result = after(hp.specialize(forward), hp.freeze(stack(), index=np.s_[:2]))
    assert_trees_close(result, after(forward, stack()))
    equal(result[2], [1, 1, 1])


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_nnx_state_of_other_kinds(kind):
    model, x = nnx.with_vars(stateful(), only=nnx.BatchStat, **{kind: True}), normal(5, 4)
    hp.specialize(Stateful.__call__)(model, x)
    close(model.norm.mean[...], 0.5 * (x @ normal(4, 6)).mean(0))


def test_nnx_state_that_is_shared_stays_shared_and_explain_leaves_it_alone():
    def draw(model, rngs):
        return jax.random.key_data(model.dropout.rngs()), jax.random.key_data(rngs())

    model = stateful()
    explanation(draw, model, model.dropout.rngs)
    first, second = hp.specialize(draw)(model, model.dropout.rngs)
    assert (first != second).any()
    equal(model.dropout.rngs.count[...], 2)


def test_nnx_state_that_is_only_read_may_come_from_outside_the_trace():
    model, x = stateful(), normal(5, 4)
    model.eval()
    close(jax.jit(lambda x: hp.specialize(Stateful.__call__)(model, x))(x), model(x))
