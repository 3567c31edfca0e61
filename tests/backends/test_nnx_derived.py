"""Derived parameters in stock NNX layers. The oracle is the stock model on weights that are computed by hand."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import IS_LONG, F, T, close, equal
from test_nnx import GRADS, MODES, Holder
from test_nnx_modes import hijax  # noqa: F401  (a fixture)

import hijax_params as hp
import hijax_params.nnx as hpx

KEY = jax.random.key(0)
X = np.array([[1.0, 2.0]], np.float32)
SGD = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9))


def linear(kernel=((1.0, 2.0), (3.0, 4.0)), **options):
    kernel = jnp.asarray(kernel)
    return nnx.Linear(*kernel.shape, use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0), **options)


def with_factors(model):
    """All factors are ones."""
    return hp.map(lambda x: jnp.ones_like(x) if 1 in x.shape[-2:] else x, model)


def adapted():
    """Its kernel is [[2, 3], [4, 5]]."""
    return with_factors(hp.lora(linear(), "kernel", rank=1, key=KEY))


def total(model):
    return model(X).sum()


def raw(tree):
    return nnx.to_pure_dict(nnx.state(hp.unwrap(tree, raw=True)))


class Stock(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(3, 4, rngs=rngs)
        self.conv = nnx.Conv(4, 4, (2,), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, keep_rngs=False, rngs=rngs)
        self.einsum = nnx.Einsum("btd,dhk->bthk", (4, 2, 2), rngs=rngs)
        self.general = nnx.LinearGeneral((2, 2), 4, axis=(-2, -1), rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, ids):
        x = self.general(self.einsum(self.attention(self.conv(self.embed(ids)))))
        return jnp.sin(self.head(x) + self.embed.attend(x)).sum()


def scaled(length, direction):
    return length * direction


@pytest.mark.skipif(not IS_LONG, reason="stock layers read all variables alike, and the tests below have each kind")
def test_each_kind_of_derived_parameter_in_each_stock_layer():
    ids, rng = np.array([[0, 2, 1]]), np.random.default_rng(0)
    shapes = nnx.eval_shape(lambda: Stock(nnx.Rngs(0)))
    stock = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape) / 2, x.dtype), shapes)

    @jax.jit
    def gradients(stock):
        model = hp.tie(stock, "head/kernel", to="embed/embedding", fn=jnp.transpose)
        model = hp.quantize(model, ["conv/kernel", "general/kernel"], block=4)
        model = hp.lora(model, ["*/embedding", "conv/kernel", "attention/*/kernel", "einsum/kernel"], rank=1, key=KEY)
        model = hp.map(lambda x: x + 0.1, model)
        model.head.bias = hpx.Param(hp.Derived(scaled, length=2.0, direction=model.head.bias[...]))
        plain = hp.unwrap(model)
        return raw(nnx.grad(lambda m: m(ids))(model)), raw(model), raw(nnx.grad(lambda m: m(ids))(plain))

    ours, parts, dense = jax.device_get(gradients(stock))
    dense["embed"]["embedding"] = dense["embed"]["embedding"] + dense["head"]["kernel"].T
    for layer, name in [("embed", "embedding"), ("conv", "kernel"), ("einsum", "kernel"), ("query", "kernel")]:
        grad, part, whole = ((t["attention"] | t)[layer][name] for t in (ours, parts, dense))
        whole = whole.reshape(-1, whole.shape[-1])
        assert np.abs(grad["a"]).max() > 1e-4 and not any(x.astype("f4").any() for x in jax.tree.leaves(grad["base"]))
        close([*grad["a"][:, 0], *grad["b"][0]], [*(whole @ part["b"][0]), *(part["a"][:, 0] @ whole)], 1e-3)
    close(ours["head"]["bias"]["direction"], 2 * dense["head"]["bias"], 1e-3)
    assert "kernel" not in ours["head"]


@pytest.mark.parametrize("grad", GRADS)
def test_the_optimizer_trains_the_factors_and_not_the_base(grad):
    model = adapted()
    optimizer = hpx.Optimizer(model, SGD)
    nnx.jit(lambda m, o: o.update(m, GRADS[grad](total)(m)), **MODES.get(grad, {}))(model, optimizer)
    parts = model.kernel.parts
    close([parts["a"].value[:, 0], parts["b"].value[0]], [[0.75, 0.55], [0.65, 0.65]])
    equal(parts["base"].value, [[1, 2], [3, 4]])
    assert len(jax.tree.leaves(optimizer.opt_state)) == 2 and hp.summary(model).trainable == 4


def test_a_shared_adapter_trains_as_one():
    layer = linear()
    model = with_factors(hp.lora(Holder(p=layer, q=Holder(kernel=layer.kernel)), "p/kernel", rank=1, key=KEY))
    assert model.p.kernel is model.q.kernel
    optimizer = hpx.Optimizer(model, optax.sgd(0.1))
    optimizer.update(model, jax.jit(jax.grad(lambda m: total(m.p) + (X @ m.q.kernel).sum()))(model))
    close(model.q.kernel.parts["b"].value, [[0.4, 0.4]])


def test_a_wholly_frozen_derived_parameter_needs_no_gradient():
    model = hp.tie(Holder(q=hp.quantize(linear(), "kernel"), w=nnx.Param(1.0), v=nnx.Param(0.0)), "v", to="w")
    hpx.Optimizer(model, SGD).update(model, {"w": 1.0})
    close(model.v[...], 0.85)


@pytest.mark.parametrize("mode", MODES if IS_LONG else ["graph"])
def test_scan_and_vmap_slice_a_stack_of_adapters(mode):
    @jax.jit
    def stacked():
        stack = nnx.vmap(lambda scale: linear(scale * jnp.eye(2)))(jnp.array([1.0, 2.0]))
        return with_factors(hp.lora(hp.quantize(stack, "kernel", block=2), "kernel", rank=1, key=KEY, stacked=1))

    def loss(stack):
        last = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry, **MODES[mode])(X, stack)
        return last.sum(), nnx.vmap(total, **MODES[mode])(stack)

    (value, each), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(stacked())
    close([value, *each], [3 * 3 * 4, 3 * 3, 3 * 4], 1e-2)  # layer i multiplies the sum by i + 2
    close(raw(grads)["kernel"]["b"][:, 0], [[3 * 4] * 2, [9] * 2], 1e-2)


def test_the_variable_reads_like_its_value_and_builds_nothing_dense():
    w = adapted().kernel
    assert isinstance(w, hpx.Param) and (w.shape, w.ndim, w.dtype, w.frozen) == ((2, 2), 2, jnp.float32, False)
    for value in (w[...], w.value, w.T.T, np.asarray(w), jnp.asarray(w), w + 0, jax.lax.abs(w), w.get_value().value):
        equal(value, [[2, 3], [4, 5]])
    for read in (lambda w: jnp.asarray(X) @ w, lambda w: w @ X.T, lambda w: w[np.array([1])]):
        jaxpr = jax.make_jaxpr(read)(w)
        dense = [eqn.primitive.name for eqn in jaxpr.eqns if eqn.outvars[0].aval.shape == (2, 2)]
        assert set(dense) <= {"hold", "stop_gradient"}  # neither computes anything
    assert "Lora" in repr(adapted())


@pytest.mark.parametrize("mode", MODES)
def test_a_change_of_rules_inside_jit_comes_back(mode):
    model = adapted()
    nnx.jit(lambda model: setattr(model.kernel.parts["a"], "frozen", True), **MODES[mode])(model)
    assert hp.summary(model).trainable == 2
    model.kernel.frozen = True
    assert hp.summary(model).trainable == 0


@pytest.mark.parametrize("clone", [nnx.clone, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_parts_of_its_own(clone):
    model = adapted()
    twin = clone(model)
    twin.kernel.parts["b"].value = 0.0
    equal([total(model), total(twin)], [23, 17])


@pytest.mark.parametrize("graph", [T, F])
def test_states_and_pure_dicts_carry_the_parts(graph):
    graphdef, state = nnx.split(adapted(), graph=graph)
    for form in (state, nnx.as_pure(state), nnx.to_pure_dict(state)):
        assert total(nnx.merge(graphdef, form)) == 23
        for model in (hp.freeze(hp.lora(linear(np.zeros((2, 2))), "kernel", rank=1, key=KEY), "*/a"), linear()):
            expected = hp.summary(model).trainable
            nnx.update(model, form)
            assert total(model) == 23 and hp.summary(model).trainable == expected
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(state))
    assert total(nnx.merge(graphdef, state)) == 23


def test_update_takes_parts_by_name_a_release_and_a_merge():
    model = adapted()
    nnx.update(model, {"kernel": {"b": jnp.full((1, 2), 2.0)}})
    nnx.update(model, hp.unfreeze(nnx.state(model)))
    assert hp.summary(model).trainable == 8
    nnx.update(model, hp.merge(nnx.state(model)))
    equal(model.kernel.raw, [[3, 4], [5, 6]])


def test_a_plain_array_never_replaces_an_adapter():
    model, zeros = adapted(), jnp.zeros((2, 2))
    for load in (
        lambda: nnx.update(model, nnx.state(linear())),
        lambda: nnx.update(model, nnx.state(hp.freeze(linear()))),
        lambda: nnx.merge(nnx.graphdef(model), {"kernel": zeros}),
        lambda: model.kernel.set_value(zeros),
        lambda: model.kernel.__setitem__(..., zeros),
    ):
        with pytest.raises(TypeError, match="hp.load_weights"):
            load()
    with pytest.raises(TypeError, match="on its parts"):
        hpx.Param(model.kernel.get_value(), mask=T)
    assert total(model) == 23


def test_merge_and_unwrap_keep_the_class_and_the_metadata():
    stock = Holder(w=nnx.LoRAParam(jnp.ones((2, 2)), note="mine"))
    model = hp.lora(stock, nnx.LoRAParam, rank=1, key=KEY)
    assert isinstance(model.w, nnx.LoRAParam) and hp.merge(model).w.note == "mine"
    assert jax.tree.structure(hp.unwrap(model)) == jax.tree.structure(stock)
    assert hp.summary(hp.freeze(model, nnx.LoRAParam)).trainable == 0


def test_an_abstract_model_is_sharded_part_by_part():
    def build():
        return hp.lora(
            linear(np.ones((4, 6)), kernel_metadata={"out_sharding": ("x", None)}), "kernel", rank=1, key=KEY
        )

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        model, abstract = build(), nnx.eval_shape(build)
        specs = nnx.get_partition_spec(nnx.state(model))
        moments = nnx.jit(lambda model: hpx.Optimizer(hp.unfreeze(model), SGD))(model).opt_state
    assert jax.tree.structure(specs) == jax.tree.structure(nnx.state(model))
    assert [spec[:1] for spec in jax.tree.leaves(specs)][::2] == [("x",), ("x",)]
    assert [x.shape for x in jax.tree.leaves(abstract)] == [(4, 1), (1, 6), (4, 6)]
    assert jax.tree.leaves(abstract)[2].sharding.spec[0] == jax.tree.leaves(moments)[-1].sharding.spec[0] == "x"


def test_an_adapter_in_a_hijax_variable(hijax):  # noqa: F811
    model = adapted()
    hpx.Optimizer(model, SGD).update(model, jax.jit(jax.grad(total))(model))
    assert model.kernel.hijax
    close(model.kernel[...], np.array([[1, 2], [3, 4]]) + np.outer([0.75, 0.55], [0.65, 0.65]))


# Ties


class Tied(nnx.Module):
    """With `first` as W, the sum of `x @ W @ W.T`: its gradient is `outer(x, 1 @ W) + outer(1, x @ W)`."""

    def __init__(self):
        self.first, self.rest = linear(), nnx.Sequential(linear(np.zeros((2, 2))))

    def __call__(self, x):
        return self.rest(self.first(x))


def tied():
    return hp.tie(Tied(), "rest/layers/0/kernel", to="first/kernel", fn=jnp.transpose)


TIED_GRADIENT = np.outer([1, 2], [4, 6]) + np.outer([1, 1], [7, 10])


@pytest.mark.parametrize("grad", GRADS)
def test_a_model_resolves_its_own_tie(grad):
    def step(model, optimizer):
        optimizer.update(model, GRADS[grad](lambda outer: total(outer.inner))(model))

    model = Holder(inner=tied())
    nnx.jit(step, **MODES.get(grad, {}))(model, hpx.Optimizer(model, optax.sgd(0.1)))
    expected = np.array([[1, 2], [3, 4]]) - 0.1 * TIED_GRADIENT
    close([model.inner.first.kernel[...], model.inner.rest.layers[0].kernel[...]], [expected, expected.T])
    assert hp.summary(model).total == 4


@pytest.mark.parametrize("mode", MODES if IS_LONG else ["graph", "tree"])
def test_a_tie_survives_loops_and_shapes(mode):
    def loop(model):
        scan = nnx.scan(lambda model, x: (model, model(x).sum()), **MODES[mode])
        return scan(model, X[None])[1].sum() + nnx.remat(total, **MODES[mode])(model)

    equal(jax.jit(jax.grad(loop))(tied()).first.kernel[...], 2 * TIED_GRADIENT)
    assert nnx.eval_shape(total, nnx.eval_shape(tied)).shape == ()


def test_each_copy_of_a_tie_has_its_own_target():
    model = tied()
    graphdef, first, rest = nnx.split(model, nnx.PathContains("first"), ...)
    twin = hp.map(lambda x: 2 * x, model)
    equal(jax.grad(lambda first: total(nnx.merge(graphdef, first, rest)))(first).first.kernel[...], TIED_GRADIENT)
    equal([total(model), total(twin), total(copy.deepcopy(twin))], [88, 4 * 88, 4 * 88])
    twin.first = linear(np.eye(2))
    assert total(twin) == 3

    other = nnx.merge(graphdef, nnx.state(twin, nnx.PathContains("first")), rest)
    with pytest.raises(TypeError, match="several models.*hp.unwrap"):
        total(other)
    assert total(hp.unwrap(other)) == 3


def test_a_tie_apart_from_its_target_is_an_error():
    model = tied()
    with pytest.raises(TypeError, match="tied to 'first/kernel'.*apart.*hp.unwrap"):
        nnx.jit(total)(model.rest)


def test_a_tie_can_be_adapted_and_chained():
    model = Holder(a=linear(), b=linear(), c=linear())
    model = hp.tie(hp.tie(model, "b/kernel", to="a/kernel", fn=jnp.negative), "c/kernel", to="b/kernel")
    model = with_factors(hp.lora(model, "b/kernel", rank=1, key=KEY))
    equal(jax.jit(lambda model: model.c.kernel[...])(model), [[0, -1], [-2, -3]])


def test_no_trace_of_a_tie_is_left_after_unwrap():
    assert jax.tree.structure(hp.unwrap(tied())) == jax.tree.structure(Tied())
    assert jax.tree.structure(hp.merge(hp.wrap(tied()))) == jax.tree.structure(hp.wrap(Tied()))


def test_ravel_has_a_tied_weight_once():
    vector, unravel = hp.ravel(tied())
    equal(jax.jit(jax.grad(lambda vector: total(unravel(vector))))(vector), TIED_GRADIENT.ravel())


def test_a_tie_never_remembers_an_old_target():
    model = tied()
    vector, unravel = hp.ravel(model)
    for new in (unravel(vector), nnx.merge(nnx.graphdef(model), nnx.to_pure_dict(nnx.state(model)))):
        new.first.kernel[...] = jnp.eye(2)
        assert total(new) == 3


def test_is_param_stops_at_the_parts():
    assert [x.shape for x in jax.tree.leaves(adapted(), is_leaf=hp.is_param)] == [(2, 1), (1, 2), (2, 2)]


def test_a_step_by_hand_takes_raw_gradients():
    model = adapted()
    model = hp.map(lambda w, g: w - 0.1 * g, model, hp.unwrap(nnx.grad(total)(model), raw=True))
    close(model.kernel[...], np.array([[1, 2], [3, 4]]) + np.outer([0.8, 0.6], [0.7, 0.7]))


def test_a_custom_gradient_names_the_parts_and_sees_the_tie():
    def rule(apply, params, x):
        assert sorted(apply.paths) == ["first/kernel/a", "first/kernel/b", "first/kernel/base"]
        return jax.vjp(apply, params, x)

    call = hpx.custom_gradient(lambda model, x: model(x), rule)
    model = hp.map(lambda x: 0 * x + 1, hp.lora(tied(), "first/kernel", rank=1, key=KEY))
    close(raw(nnx.grad(lambda m: call(m, X).sum())(model))["first"]["kernel"]["b"], [[3 * 6 + 20, 3 * 8 + 26]])


def test_training_resumes_from_a_checkpoint_over_the_stock_model(tmp_path):
    model = with_factors(hp.lora(tied(), "first/kernel", rank=1, key=KEY))
    hp.save(tmp_path / "model", model)
    loaded = hp.load(tmp_path / "model", like=Tied())
    assert total(loaded) == 10 * 6 + 13 * 8 and hp.summary(loaded).trainable == 4

    optimizer = hpx.Optimizer(model, SGD)
    optimizer.update(model, nnx.grad(total)(model))
    hp.save(tmp_path / "run", (model, optimizer))
    resumed = hp.load(tmp_path / "run", like=(loaded, hpx.Optimizer(loaded, SGD)))
    for each, its_optimizer in ((model, optimizer), resumed):
        its_optimizer.update(each, nnx.grad(total)(each))
    equal(resumed[0].first.kernel[...], model.first.kernel[...])


def test_pretrained_weights_load_into_the_base():
    for load in (hp.load_weights, hpx.load_weights):
        equal(load(adapted(), nnx.state(linear(np.eye(2)))).kernel[...], [[2, 1], [1, 2]])


def test_an_abstract_model_with_dropout_runs_once_its_weights_are_loaded():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(1, 64, use_bias=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def output(seed):
        weights = {"layers/0/kernel": jnp.ones((1, 64))}
        model = hp.load_weights(nnx.eval_shape(build), weights, key=jax.random.key(seed))
        assert model.layers[1].rngs.count[...] == 0
        return model(jnp.ones(1)).tolist()

    assert set(output(0)) == {0, 2}
    assert output(0) == output(0) != output(1)
