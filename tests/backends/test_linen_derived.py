"""Derived parameters and ties in stock linen. The oracle is the same model on arrays that are merged by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.core import freeze
from helpers import IS_LONG, F, T, close, cycled, equal, raws, step

import hijax_params as hp
import hijax_params.linen as hpl

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 3, 4)).astype("f4")
STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def scaled(gain, direction):
    return gain * direction


def random_like(tree):
    return jax.tree.map(lambda x: jax.device_put((RANDOM.normal(size=x.shape) / 2).astype(x.dtype)), tree)


def all_close(actual, expected):
    jax.tree.map(lambda a, b: close(a, b, 1e-4), actual, expected)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(4)(x)), None


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(2)(x)


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed = nn.Embed(3, 4)
        return embed.attend(x + embed(np.array([2, 0, 1])))


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.scan(nn.remat(Block), length=3, **STACKED)()(x, None)[0]


class Implicit(nn.Module):
    @nn.compact
    def __call__(self, x):
        z = hpl.fixed_point(lambda layer, z: jnp.tanh(layer(z) / 8 + x), nn.Dense(4), x)
        return hpl.custom_gradient(lambda layer, z: layer(z), jax.vjp)(nn.Dense(4), z)


MODELS = {  # with the number of axes that are layers
    "Dense": (nn.Dense(4), 0),
    "DenseGeneral": (nn.DenseGeneral((2, 2)), 0),
    "attention": (Attending(), 0),
    "Conv": (nn.Conv(4, (2,)), 0),
    "Embed": (Embedding(), 0),
    "scan of remat": (Scanned(), 1),
    "vmap": (nn.vmap(nn.Dense, in_axes=None, axis_size=2, **STACKED)(4), 1),
    "implicit": (Implicit(), 0),
}


def is_weight(path, _):
    return path.endswith(("kernel", "embedding"))


@pytest.mark.parametrize("name", MODELS if IS_LONG else ["DenseGeneral", "scan of remat"])
def test_an_adapter_over_a_quantized_base_has_the_gradient_of_the_merged_weight(name):
    model, stacked = MODELS[name]
    plain = random_like(jax.eval_shape(model.init, KEY, X))

    def loss(variables):
        return jnp.sin(model.apply(variables, X)).sum()

    def merged(weight):
        if not isinstance(weight, hp.Derived):
            return weight
        a, b, base = (weight.parts[name].value for name in ("a", "b", "base"))
        return base + (a @ b).reshape(base.shape)

    def by_hand(variables):
        return loss(jax.tree.map(merged, variables, is_leaf=lambda x: isinstance(x, hp.Derived)))

    @jax.jit
    def both():
        adapted = hp.lora(hp.quantize(plain, is_weight, block=2), is_weight, rank=2, key=KEY, stacked=stacked)
        adapted = freeze(hp.map(lambda x: x + 0.25, adapted))
        results = [jax.value_and_grad(f)(adapted) for f in (loss, by_hand)]
        return jax.tree.map(lambda x: x.astype("f4"), [*results, (loss(hp.merge(adapted)), None)])

    ours, theirs, (after_merge, _) = both()
    all_close(ours, theirs)
    close(after_merge, theirs[0])
    assert sum(np.abs(leaf).max() > 1e-3 for leaf in jax.tree.leaves(ours[1])) >= 2


def test_the_rules_of_parts_hold_in_a_stack_that_comes_back_whole():
    class Scale(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x * self.param("w", nn.initializers.ones, (1,)), None

    gain = hp.Param(np.array([[2.0], [3.0]], "f4"), mask=[[T], [F]], hook=hp.hooks.scale(-1))
    variables = {"params": {"w": hp.Derived(scaled, gain=gain, direction=np.array([[5.0], [7.0]], "f4"))}}

    def loss(variables):
        (y, _), after = nn.scan(Scale, length=2, **STACKED)().apply(variables, np.ones(1, "f4"), None, mutable=True)
        return y[0], after

    grads, after = jax.jit(jax.grad(loss, has_aux=True))(variables)
    equal(list(raws(grads["params"]["w"].parts).values()), [[[42], [30]], [[-105], [0]]])
    assert jax.tree.structure(after) == jax.tree.structure(variables)


def test_a_stack_whose_layers_share_one_adapter_is_refused():
    variables = jax.eval_shape(lambda: hp.lora(Scanned().init(KEY, X), is_weight, rank=3, key=KEY))
    with pytest.raises(ValueError, match="stacked=1"):
        jax.eval_shape(Scanned().apply, variables, X)


class Coders(nn.Module):
    lift: object

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2, use_bias=False, name="encoder")(x)
        return self.lift(nn.Dense)(4, use_bias=False, name="decoder")(x)


tied_gradient = jax.jit(jax.grad(lambda w: jnp.sin(X @ w @ w.T).sum()))


@pytest.mark.parametrize(("lift", "container"), cycled([lambda layer: layer, nn.remat, nn.jit], [dict, freeze]))
def test_apply_resolves_a_tie_and_gives_it_back(lift, container):
    model = Coders(lift)
    params = random_like(jax.eval_shape(model.init, KEY, X)["params"])
    tied = hp.tie(params, "decoder/kernel", to="encoder/kernel", fn=jnp.transpose)

    def loss(params):
        y, after = model.apply(container({"params": params}), X, mutable=True)
        return jnp.sin(y).sum(), after["params"]

    grads, after = jax.jit(jax.grad(loss, has_aux=True))(tied)
    expected = tied_gradient(params["encoder"]["kernel"])
    close(raws(grads)["encoder"]["kernel"], expected, 1e-4)
    assert after["decoder"]["kernel"].fn == tied["decoder"]["kernel"].fn


def test_one_stack_may_be_tied_to_another_that_is_adapted():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Scanned(name="second")(Scanned(name="first")(x))

    plain = random_like(jax.eval_shape(Twice().init, KEY, X))
    first, second = (f"params/{name}/ScanCheckpointBlock_0/Dense_0/kernel" for name in ("first", "second"))
    tied = hp.lora(hp.tie(plain, second, to=first), first, rank=1, key=KEY, stacked=1)
    layers = [plain["params"][name]["ScanCheckpointBlock_0"]["Dense_0"] for name in ("first", "second")]
    layers[1]["kernel"] = layers[0]["kernel"]
    close(*jax.jit(lambda: [Twice().apply(variables, X) for variables in (tied, plain)])())


def test_a_layer_is_frozen_if_what_it_is_derived_from_is():
    class Norms(nn.Module):
        @nn.compact
        def __call__(self, x):
            return [nn.BatchNorm(False, use_bias=False, name=name)(x) for name in ("a", "b", "c", "d", "e")]

    variables = hp.freeze(jax.jit(Norms().init)(KEY, X), "params/a/*")
    variables = hp.tie(variables, "params/b/scale", to="params/a/scale")
    variables = hp.tie(variables, "params/d/scale", to="params/c/scale")
    variables = hp.quantize(variables, "params/e/scale")
    with hpl.frozen_statistics():
        _, after = jax.jit(lambda v: Norms().apply(v, X, mutable="batch_stats"))(variables)
    assert [name for name, stats in after["batch_stats"].items() if stats["mean"].any()] == ["c", "d"]


def test_an_assignment_to_a_tied_variable_is_refused():
    norm = nn.BatchNorm(False)
    variables = hp.tie(jax.jit(norm.init)(KEY, X), "batch_stats/mean", to="params/bias")
    with pytest.raises(ValueError, match="tied to 'params/bias'"):
        norm.apply(variables, X, mutable="batch_stats")


def weight_norm(key, shape, dtype):
    return hp.Derived(scaled, gain=jnp.full((1, shape[1]), 2.0), direction=jnp.ones(shape, dtype))


def lengths_first(key, shape, dtype):
    return hp.Derived(lambda a, v: a * v, a=jnp.full((1, shape[1]), 2.0), v=jnp.ones(shape, dtype))


def test_an_initializer_may_make_a_derived():
    ensemble = nn.vmap(nn.Dense, in_axes=None, axis_size=3, **STACKED)(2, kernel_init=lengths_first)
    variables = jax.jit(ensemble.init)(KEY, X)
    assert variables["params"]["kernel"].parts["a"].shape == (3, 1, 2)
    close(jax.jit(ensemble.apply)(variables, X)[1], 2 * X @ np.ones((4, 2)))
    assert jax.eval_shape(ensemble.apply, jax.eval_shape(ensemble.init, KEY, X), X).shape == (3, 2, 3, 2)
    table = nn.Dense(2, kernel_init=weight_norm).tabulate(
        KEY, X, console_kwargs={"width": 160, "force_terminal": False}
    )
    assert "gain: float32[1,2]" in table and "direction: float32[4,2]" in table
    with pytest.raises(ValueError, match="derive their kernels after init"):
        jax.eval_shape(nn.DenseGeneral((2, 2), kernel_init=weight_norm).init, KEY, X)


@pytest.mark.parametrize("partitioning", [nn.with_partitioning, nn.with_logical_partitioning])
def test_the_names_of_a_partitioned_weight_apply_to_its_value_and_not_to_its_factors(partitioning):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    init = partitioning(nn.initializers.normal(), (None, "model", None), mesh=mesh)
    layer = nn.Conv(3, (2,), kernel_init=init)
    plain = random_like(jax.eval_shape(layer.init, KEY, X))
    adapted = hp.lora(plain, "*/kernel", rank=1, key=KEY)
    tx = hp.optimizer(optax.adam(0.1))
    shardings = nn.get_sharding((adapted, tx.init(adapted)), mesh)
    parts = shardings[0]["params"]["kernel"].value.parts
    assert {name: part.spec for name, part in parts.items()} == {
        "a": jax.P(),
        "b": jax.P(),
        "base": jax.P(None, "model", None),
    }

    def train(params, state):
        y, grads = jax.value_and_grad(lambda params: layer.apply(params, X).sum())(params)
        return y, step(tx, params, state, grads)

    y, (after, _) = jax.jit(train, out_shardings=(None, shardings))(adapted, tx.init(adapted))
    close(y, jax.jit(layer.apply)(plain, X).sum())
    close(np.abs(after["params"]["kernel"].value.parts["b"].value), 0.1, 1e-3)
    loaded = nn.meta.replace_boxed(adapted, jax.tree.map(jnp.ones_like, nn.meta.unbox(plain)))
    equal(loaded["params"]["kernel"].value.parts["base"].value, 1)


def test_flax_serialization_keeps_the_parts_and_loads_plain_weights_into_the_base():
    plain = random_like(jax.eval_shape(Coders(lambda layer: layer).init, KEY, X)["params"])
    tied = hp.tie(plain, "decoder/kernel", to="encoder/kernel", fn=jnp.transpose)
    start = hp.lora(hp.quantize(tied, "encoder/kernel"), "encoder/kernel", rank=1, key=KEY)
    tx = hp.optimizer(optax.adam(0.1))
    trained = jax.jit(lambda params: step(tx, params, tx.init(params)))(start)
    restored = serialization.from_bytes((start, tx.init(start)), serialization.to_bytes(trained))
    assert jax.tree.structure(restored) == jax.tree.structure(trained)
    jax.tree.map(lambda a, b: equal(np.asarray(a, "f4"), np.asarray(b, "f4")), restored, trained)

    adapted = hp.lora(jax.tree.map(jnp.zeros_like, plain), "encoder/kernel", rank=1, key=KEY)
    loaded = serialization.from_bytes(adapted, serialization.to_bytes(plain))["encoder"]["kernel"]
    equal(loaded.parts["base"].value, plain["encoder"]["kernel"])
