"""Flax's other modes: variables that are hijax values, and tree mode."""

import re
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from flax import nnx
from helpers import IS_LONG, KINDS, F, T, close, cycled, equal
from test_nnx import POSITIVE, Holder, cubes, masked

import hijax_params as hp
import hijax_params.nnx as hpx

X = np.array([[1.0, 2.0]], np.float32)
HAS_HIJAX = tuple(map(int, flax.__version__.split(".")[:3])) >= (0, 12, 9)
MOMENTUM = optax.sgd(0.1, momentum=0.9)


@pytest.fixture
def hijax():
    if not HAS_HIJAX:
        pytest.skip("this Flax cannot differentiate a hijax variable")
    with nnx.var_defaults(hijax=True):
        yield


def layer(**options):
    stock = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return hp.wrap(hp.freeze(stock, "bias"), "kernel", mask=[T, F], **options)


def loss(model):
    return model(X).sum()


def test_hijax_mode_is_refused_just_where_stock_layers_have_no_gradient():
    with nnx.var_defaults(hijax=True):
        stock = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        if HAS_HIJAX:
            assert hp.freeze(stock).kernel.hijax and hpx.Param(1.0).hijax
            return
        with pytest.raises(NotImplementedError):
            jax.grad(loss)(stock)
        for make in (lambda: hp.freeze(stock), lambda: hpx.Param(1.0)):
            with pytest.raises(TypeError, match=r"flax 0\.12\.9.*nnx.with_vars"):
                make()


HIJAX_GRADS = {
    "jax": jax.grad(loss),
    "of jit": jax.grad(jax.jit(loss)),
    "graph": nnx.grad(loss),
    "unwrapped in jit": jax.jit(jax.grad(lambda model: loss(hp.unwrap(model)))),
}


@pytest.mark.parametrize(("kind", "grad"), cycled(KINDS, HIJAX_GRADS))
def test_hijax_variables_obey_flags_masks_and_hooks(hijax, kind, grad):
    grads = nnx.state(HIJAX_GRADS[grad](layer(hook=hp.hooks.scale(3.0), **KINDS[kind])))
    equal([*grads["kernel"].raw, grads["bias"].raw], [[3, 0], [6, 0], [0, 0]])


def test_a_hijax_variable_has_no_route_past_its_rules(hijax):
    for read in (lambda m: m, lambda m: nnx.as_pure(nnx.state(m)), lambda m: m.w.T, lambda m: m.w.raw):
        equal(jax.grad(lambda model, read=read: cubes(read(model)))(masked()).w.raw, [3, 0])
    close(jax.grad(lambda model: model.w.T.sum())(masked(constraint=POSITIVE)).w.raw, [1 - np.exp(-1), 0])


def test_a_tree_function_sees_a_traced_hijax_variable(hijax):
    grads = jax.jit(jax.grad(lambda model: loss(hp.freeze(model, "kernel"))))(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    equal([*grads.kernel[...], grads.bias[...]], [[0, 0], [0, 0], [1, 1]])


@pytest.mark.parametrize("kind", KINDS if IS_LONG else ["array", "compact"])
def test_the_optimizer_follows_assignments_to_hijax_variables(hijax, kind):
    model, gradient = layer(**KINDS[kind]), jax.jit(jax.grad(loss))
    optimizer = hpx.Optimizer(model, MOMENTUM)
    optimizer.update(model, gradient(model))
    model.bias.frozen, model.kernel.frozen = False, True
    optimizer.update(model, gradient(model))
    close([*model.kernel[...], model.bias[...]], [[0.9, 1], [0.8, 1], [-0.1, -0.1]])


def test_the_core_optimizer_steps_a_model_in_hijax_mode(hijax):
    model, tx = layer(), hp.optimizer(MOMENTUM)
    model = optax.apply_updates(model, tx.update(jax.grad(loss)(model), tx.init(model), model)[0])
    assert model.bias.hijax and model.bias.frozen and model.kernel.storage == "array"
    close(model.kernel[...], [[0.9, 1], [0.8, 1]])


def test_a_leaf_has_its_rules_and_the_result_of_a_map_keeps_them(hijax, run):
    params = {"a": hpx.Param(0.0, frozen=True), "b": hpx.Param(0.0, hook=hp.hooks.scale(3.0))}
    slopes = run(lambda params: jax.tree.map(jax.grad(jnp.sin), params))(params)
    equal([slopes["a"][...], slopes["b"][...]], [0, 3])
    assert jax.tree.structure(slopes) == jax.tree.structure(params)


@pytest.mark.parametrize("container", [dict, Holder] if IS_LONG else [Holder])
def test_a_solver_keeps_a_frozen_variable(hijax, container):
    def residual(model, _):
        model = vars(model) if container is Holder else model
        return (model["a"][...] * model["c"][...] - 3) ** 2

    start = hp.freeze(container(a=nnx.Param(jnp.array(1.0)), c=nnx.Param(jnp.array(2.0))), "c")
    best = optx.minimise(residual, optx.GradientDescent(0.05, 1e-6, 1e-6), start).value
    best = vars(best) if container is Holder else best
    close([best["a"][...], best["c"][...]], [1.5, 2], 1e-4)
    assert best["c"].frozen


def test_a_flag_set_inside_a_transform_comes_back(hijax):
    def freezing(model):
        model.kernel.frozen = True
        return loss(model)

    model = layer()
    assert not nnx.state(nnx.jit(nnx.grad(freezing))(model))["kernel"].raw.any()
    assert model.kernel.frozen


def test_a_whole_step_compiles_on_ordinary_variables(hijax):
    @jax.jit
    def step(model, optimizer):
        model = nnx.with_vars(model, hijax=False)
        optimizer.update(model, jax.grad(loss)(model))
        return nnx.with_vars(model, hijax=True), optimizer

    model = layer()
    model, _ = step(model, hpx.Optimizer(model, MOMENTUM))
    assert model.bias.hijax and model.bias.frozen
    close(model.kernel[...], [[0.9, 1], [0.8, 1]])


def test_hijax_variables_take_and_keep_rules_when_loading(hijax, tmp_path):
    model = Holder(w=nnx.Param(jnp.zeros(2)))
    model.z = Holder(shared=model.w)
    hp.save(tmp_path / "model", masked("dynamic"))
    nnx.update(model, nnx.state(hp.load(tmp_path / "model", like=masked())))
    nnx.update(model, {"w": jnp.array([2.0, 3.0])})
    assert model.w.hijax and model.z.shared is model.w and hp.summary(model).trainable == 1
    equal(jax.grad(lambda model: jnp.sum(model.w[...] ** 3))(model).w.raw, [12, 0])
    with pytest.raises(TypeError, match="cannot take rules in place"):
        nnx.update(nnx.Param(jnp.zeros(2)), model.w)


def test_the_code_of_the_docs_runs_in_tree_mode(tmp_path, monkeypatch):
    text, names = (Path(__file__).parents[2] / "docs" / "nnx.md").read_text("utf-8"), {"__name__": "page"}
    monkeypatch.chdir(tmp_path)
    with nnx.set_graph_mode(False), nnx.set_graph_updates(False):
        exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), names)
    assert isinstance(names["optimizer"], hpx.Optimizer)
