"""`used_by`: the axes that adapters find, against those that each program is written with."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import close, equal
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import hijax_params as hp

KEY = jax.random.key(0)
X, IDS = np.ones((2, 6), np.float32), np.array([1, 2])


def found(tree, model, where=None, **options):
    """The layers and the inputs of each weight that is adapted, by path."""
    return axes_in(hp.lora(tree, where, rank=2, key=KEY, used_by=model, **options))


def axes_in(tree):
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, hp.Derived))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): w.fn.axes(w.shape, w.parts["a"].shape)[:2]
        for path, w in pairs
        if isinstance(w, hp.Derived) and isinstance(w.fn, hp.derived.Lora)
    }


def shapes(**sizes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}


def layers_of(stack):
    return lax.scan(lambda x, w: (x @ w, None), X, stack)[0]


@jax.custom_vjp
def with_own_rule(x, w):
    return x @ w


with_own_rule.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def convolved(w, **options):
    return lax.conv_general_dilated(jnp.ones((1, 5, 6)), w, (1,), "SAME", (1,), (1,), ("NWC", "WIO", "NWC"), **options)


def sharded(w):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    product = jax.shard_map(lambda w: X @ w.T, mesh=mesh, in_specs=P("x"), out_specs=P(None, "x"))
    return product(w)


# The weight's shape, the program, the layers and the inputs.
PROGRAMS = {
    "x @ w": ((6, 6), lambda w: X @ w, (), (0,)),
    "x @ w.T": ((6, 6), lambda w: X @ w.T.astype(jnp.bfloat16), (), (1,)),
    "w @ x": ((6, 6), lambda w: w @ X[0], (), (1,)),
    "one output": ((6, 1), lambda w: X @ w, (), (0,)),
    "heads": ((4, 6, 3), lambda w: jnp.einsum("ti,hid->thd", X, w), (), (1,)),
    "heads of each example": ((4, 6, 3), lambda w: jax.vmap(lambda x: x @ w)(X), (), (1,)),
    "merged heads": ((2, 3, 4), lambda w: X @ w.reshape(6, 4), (), (0, 1)),
    "split heads": ((12, 6), lambda w: jnp.einsum("ti,hdi->thd", X, w.reshape(4, 3, 6)), (), (1,)),
    "fused": ((12, 6), lambda w: [X @ half.T for half in jnp.split(w, 2)], (), (1,)),
    "scan": ((4, 6, 6), layers_of, (0,), (1,)),
    "scan over axis 1": ((6, 4, 6), lambda w: layers_of(w.swapaxes(0, 1)), (1,), (0,)),
    "scan in scan": ((2, 3, 6, 6), lambda w: lax.map(layers_of, w), (0, 1), (2,)),
    "scan in blocks": ((6, 6, 6), lambda w: lax.map(layers_of, w.reshape(2, 3, 6, 6)), (0,), (1,)),
    "scan over outputs": ((8, 6), lambda w: lax.map(lambda w: X @ w.T, w.reshape(2, 4, 6)), (), (1,)),
    "carried": (
        (6, 6),
        lambda w: lax.scan(lambda c, _: ((c[0] @ c[1].T, c[1]), None), (X, w), length=2)[0][0],
        (),
        (1,),
    ),
    "Python loop": ((2, 6, 6), lambda w: X @ w[0] @ w[1], (0,), (1,)),
    "unstacked": ((2, 6, 6), lambda w: [X @ layer for layer in w], (0,), (1,)),
    "fori_loop": ((4, 6, 6), lambda w: lax.fori_loop(0, 4, lambda i, x: x @ w[i], X), (0,), (1,)),
    "while_loop": ((4, 6, 6), lambda w: lax.while_loop(lambda x: x.sum() < 9, lambda _: layers_of(w), X), (0,), (1,)),
    "cond": ((6, 6), lambda w: X @ lax.cond(X.sum() > 0, lambda: w.T, lambda: 2 * w.T), (), (1,)),
    "nested calls": ((6, 6), lambda w: jax.checkpoint(jax.jit(with_own_rule))(X, w.T), (), (1,)),
    "shard_map": ((6, 6), sharded, (), (1,)),
    "batch of experts": ((2, 5, 6), lambda w: jnp.einsum("ei,eoi->eo", X, w), (0,), (2,)),
    "mapped experts": ((2, 6, 5), lambda w: jax.vmap(jnp.dot)(X, w), (0,), (1,)),
    "mapped experts with one input": ((6, 4, 5), lambda w: jax.vmap(jax.jit(lambda w: X @ w), 1)(w), (1,), (0,)),
    "chosen experts": ((4, 6, 5), lambda w: jnp.einsum("ti,tkio->tko", X, w[np.ones((2, 3), int)]), (0,), (1,)),
    "each example's expert": ((4, 6, 5), lambda w: jax.vmap(lambda x, i: x @ w[i])(X, IDS), (0,), (1,)),
    "ragged_dot": ((2, 6, 5), lambda w: lax.ragged_dot(X, w, jnp.array([1, 1])), (0,), (1,)),
    "convolution": ((3, 6, 4), convolved, (), (0, 1)),
    "grouped convolution": ((3, 3, 4), lambda w: convolved(w, feature_group_count=2), (), (0, 1)),
    "mapped convolutions": ((2, 3, 6, 4), jax.vmap(convolved), (0,), (1, 2)),
    "PyTorch's convolution": ((4, 6, 3), lambda w: lax.conv(jnp.ones((1, 6, 5)), w, (1,), "SAME"), (), (1, 2)),
    "scaled and masked": ((6, 6), lambda w: X @ (0.1 * w * np.tri(6, dtype="f")).T, (), (1,)),
    "standardized": ((6, 6), lambda w: X @ ((w - w.mean(0)) / w.std(0)), (), (0,)),
    "straight through": ((6, 6), lambda w: X @ (w + lax.stop_gradient(jnp.round(w) - w)), (), (0,)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_axes_are_read_from_the_program(name):
    shape, program, layers, inputs = PROGRAMS[name]
    assert found(shapes(w=shape), lambda p: program(p["w"])) == {"w": (layers, inputs)}


def test_a_function_that_was_traced_before_shows_its_mapped_axis_and_is_left_as_it_was():
    model = jax.jit(jax.vmap(jax.jit(lambda w: X @ w)))
    before = str(jax.make_jaxpr(model)(jnp.ones((4, 6, 5))))
    assert found(shapes(w=(4, 6, 5)), lambda p: model(p["w"])) == {"w": ((0,), (1,))}
    assert str(jax.make_jaxpr(jax.vmap(lambda w: X @ w))(jnp.ones((4, 6, 5)))).count("broadcast") == 0
    assert str(jax.make_jaxpr(model)(jnp.ones((4, 6, 5)))) == before


def test_weights_that_are_joined_are_each_found():
    def model(p):
        return layers_of(jnp.stack([p["first"], p["second"].T])) @ jnp.concatenate([p["q"], p["k"]]).T

    tree = shapes(first=(6, 6), second=(6, 6), q=(4, 6), k=(2, 6))
    assert found(tree, model) == {"first": ((), (0,)), "second": ((), (1,)), "q": ((), (1,)), "k": ((), (1,))}


def language_model(p):
    h = (p["embed"][IDS] + p["positions"][:2]) * p["cosines"]
    h = lax.scan(lambda h, layer: ((h * layer[0]) @ layer[1], None), h, (p["scales"], p["kernels"]))[0]
    return (h + p["bias"]) @ (p["head"] if "head" in p else p["embed"].T)


LANGUAGE_MODEL = shapes(
    embed=(9, 6), positions=(5, 6), cosines=(2, 6), scales=(3, 6), kernels=(3, 6, 6), bias=(1, 6), unused=(6, 6)
)


def test_only_the_weights_of_products_are_selected():
    kernels, tree = {"kernels": ((0,), (1,))}, LANGUAGE_MODEL | shapes(head=(6, 9))
    assert found(tree, language_model) == kernels | {"head": ((), (0,))}
    assert found(LANGUAGE_MODEL, language_model) == kernels
    assert found(hp.tie(tree, "head", to="embed", fn=jnp.transpose), language_model) == kernels
    assert found(shapes(w=(6, 6), positions=(2, 6)), lambda p: (X + p["positions"]) @ p["w"]).keys() == {"w"}


def test_a_table_or_a_tie_is_adapted_when_it_is_named():
    tied = hp.tie(LANGUAGE_MODEL | shapes(head=(6, 9)), "head", to="embed", fn=jnp.transpose)
    assert (
        found(tied, language_model, "embed") == found(LANGUAGE_MODEL, language_model, "embed") == {"embed": ((), (0,))}
    )
    assert found(tied, language_model, "head") == {"head": ((), (0,))}
    for tree, use in [(tied, "lookup and product"), (LANGUAGE_MODEL | shapes(head=(6, 9)), "lookup")]:
        assert hp.lora(tree, "embed", rank=2, key=KEY, used_by=language_model)["embed"].fn.inputs_from == use


def test_a_weight_that_is_used_through_its_tie_alone_is_found():
    tree = hp.tie(shapes(w=(6, 5), again=(5, 6)), "again", to="w", fn=jnp.transpose)
    assert found(tree, lambda p: p["again"] @ X[0]) == {"w": ((), (0,))}


@pytest.mark.parametrize("dtype", [jnp.int8, "nf4"])
def test_a_quantized_weight_is_followed_as_a_whole(dtype):
    tree = hp.quantize({"w": jnp.ones((4, 6, 6))}, "w", dtype=dtype, block=2)
    assert found(tree, lambda p: layers_of(p["w"].mT)) == {"w": ((0,), (2,))}


def in_a_kernel(p):
    def kernel(w, out):
        out[...] = w[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((6, 6), jnp.float32), interpret=True)(p["w"])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda p: X @ p["w"] @ p["w"].T, {}, r"at 'w': .*two ways: .*in_axes=\(0,\).*test_used_by.py.*in_axes=\(1,\)"),
        (lambda p: X @ p["w"], {"where": "v"}, "at 'v': no result of used_by depends"),
        (lambda p: [X @ p["v"], X @ p["w"]][1], {"where": "v"}, "at 'v': no result of used_by depends"),
        (lambda p: X @ p["w"], {"in_axes": 1}, r"at 'w': used_by uses this weight with in_axes=\(0,\)"),
        (lambda p: X[:, :4] @ p["w"].reshape(4, 9), {}, "at 'w': used_by splits an axis"),
        (lambda p: None, {}, "return the loss"),
        (in_a_kernel, {}, "at 'w': .*a kernel that cannot be read, at pallas_call"),
    ],
)
def test_a_use_that_says_nothing_or_two_things_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        found(shapes(w=(6, 6), v=(6, 6)), model, **options)


def test_stated_axes_choose_between_two_uses():
    assert found(shapes(w=(6, 6)), lambda p: X @ p["w"] @ p["w"].T, in_axes=-1) == {"w": ((), (1,))}


def assert_gradients_are_those_of_the_merged_weights(tree, loss, specialized=True):
    tree = hp.map(lambda x: x + 0.1, tree)
    trainable, rest = hp.partition(tree)

    def gradient(read):
        return jax.jit(jax.grad(lambda trainable: read(hp.combine(trainable, rest))))(trainable)

    expected = jax.tree.leaves(gradient(lambda tree: loss(hp.unwrap(tree))))
    assert all(x.any() for x in expected)
    for ours, theirs in zip(
        jax.tree.leaves(gradient(hp.specialize(loss) if specialized else loss)), expected, strict=True
    ):
        close(ours, theirs, 1e-3)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(64)(x)), None


@pytest.mark.parametrize("specialized", [False, True])
def test_linen_layers_on_axis_one(specialized):
    model, x = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=4)(), jnp.ones(64)

    def loss(variables):
        return model.apply(variables, x, None)[0].sum()

    tree = hp.lora(hp.freeze(jax.jit(model.init)(KEY, x, None)), rank=4, key=KEY, used_by=loss)
    assert hp.summary(tree).trainable == 4 * 4 * (64 + 64)
    assert_gradients_are_those_of_the_merged_weights(tree, loss, specialized)


def test_linen_attention_on_shapes():
    model, x = nn.MultiHeadAttention(4), jnp.ones((3, 256))
    axes = found(jax.eval_shape(model.init, KEY, x), lambda variables: model.apply(variables, x))
    assert axes == {f"params/{name}/kernel": ((), (0,)) for name in ("query", "key", "value")} | {
        "params/out/kernel": ((), (0, 1))
    }


class Net(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm, self.drop = (
            nnx.Embed(9, 6, rngs=rngs),
            nnx.BatchNorm(6, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        self.layers = nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
        self.again = self.head = nnx.Linear(6, 6, rngs=rngs)

    def __call__(self):
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(self.drop(self.norm(self.embed(IDS))), self.layers)
        return self.embed.attend(self.head(x))


@pytest.mark.parametrize("abstract", [False, True])
def test_an_nnx_model_keeps_its_state_and_its_shared_layers(abstract):
    model = nnx.eval_shape(lambda: Net(nnx.Rngs(0))) if abstract else Net(nnx.Rngs(0))
    tuned = hp.lora(model, rank=2, key=KEY, used_by=lambda model: model())
    assert tuned.layers.kernel.parts["a"].shape == (3, 6, 2)
    assert tuned.head is tuned.again and tuned.head.kernel.parts["a"].shape == (6, 2)
    assert not isinstance(tuned.embed.embedding.get_value(), hp.Derived)
    for each in () if abstract else (model, tuned):
        equal(each.norm.mean[...], 0)
        equal(each.drop.rngs.count[...], 0)


def test_a_haiku_stack():
    def forward(ids):
        return hk.layer_stack(3)(lambda x: hk.Linear(6)(x))(hk.Conv1D(6, 3)(hk.Embed(9, 4)(ids)))

    model = hk.without_apply_rng(hk.transform(forward))
    axes = found(jax.eval_shape(model.init, KEY, IDS), lambda params: model.apply(params, IDS))
    assert sorted(axes.values()) == [((), (0, 1)), ((0,), (1,))]


def test_an_equinox_model_under_vmap():
    layers = [eqx.nn.Conv1d(2, 3, 2, key=KEY), eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(6, 6, key=KEY)]

    def loss(model):
        return jnp.sin(jax.vmap(model)(jnp.ones((5, 2, 3)))).sum()

    tree = hp.lora(hp.freeze(eqx.nn.Sequential(layers)), rank=2, key=KEY, used_by=loss)
    assert list(axes_in(tree).values()) == [((), (1, 2)), ((), (1,))]
    assert_gradients_are_those_of_the_merged_weights(tree, loss)


@pytest.mark.parametrize(
    ("name", "stated"),
    [("x @ w.T", {}), ("heads", {}), ("scan", {}), ("scan", {"in_axes": 1}), ("scan over axis 1", {"stacked": 1})]
    + [(name, {}) for name in ("fori_loop", "ragged_dot", "PyTorch's convolution")],
)
def test_specialize_refuses_default_axes_that_the_program_contradicts(name, stated):
    shape, program, layers, inputs = PROGRAMS[name]
    explain = hp.specialize(lambda p: program(p["w"])).explain
    with pytest.raises(ValueError, match=rf"at 'w': .*default axes.*used with in_axes=\({inputs[0]},.*used_by="):
        explain(hp.lora(shapes(w=shape), "w", rank=2, key=KEY, **stated))
    explain(hp.lora(shapes(w=shape), "w", rank=2, key=KEY, in_axes=inputs, stacked=layers))


def test_specialize_accepts_stated_axes_and_defaults_that_one_use_agrees_with(capsys):
    tree = hp.lora(LANGUAGE_MODEL, "embed", rank=2, key=KEY)
    hp.specialize(language_model).explain(hp.lora(tree, "kernels", rank=2, key=KEY, in_axes=2, stacked=0))
    assert capsys.readouterr().out.count("adapter; cheap") == 2
