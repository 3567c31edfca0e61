"""Haiku's transforms, statistics and implicit gradients. test_all_backends.py has the stock layers."""

import importlib
import re
import sys
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F, T, close, equal, raws

import hijax_params as hp
import hijax_params.haiku as hph
from hijax_params._extras import require

KEY = jax.random.key(0)
X = np.array([[1.0, 2.0], [3.0, 6.0]], "f4")
CHECKERED = np.array([[T, F], [F, T]])
HALF = hk.initializers.Constant(0.5)


def declared(x):
    return hk.Linear(2, w_init=hph.with_rules(jnp.ones, mask=CHECKERED), b_init=hph.with_rules(jnp.ones, frozen=True))(
        x
    )


def with_getter(x):
    with hk.custom_getter(hph.getter):
        return declared(x)


def stateless(model):
    return model.init, lambda params: model.apply(params, None, X)


def stateful(model):
    return lambda *args: model.init(*args)[0], lambda params: model.apply(params, {}, None, X)[0]


def only(multi):
    return multi._replace(apply=multi.apply["only"])


TRANSFORMS = {
    "transform": lambda: stateless(hph.transform(declared)),
    "with state": lambda: stateful(hph.transform_with_state(declared)),
    "multi": lambda: stateless(only(hph.multi_transform(lambda: (declared, {"only": declared})))),
    "multi with state": lambda: stateful(only(hph.multi_transform_with_state(lambda: (declared, {"only": declared})))),
    "getter": lambda: stateless(hk.transform(with_getter)),
}


@pytest.mark.parametrize("make", TRANSFORMS.values(), ids=TRANSFORMS)
def test_each_transform_keeps_and_obeys_declared_rules(make):
    init, apply = make()
    params = jax.jit(init)(KEY, X)
    assert params["linear"]["b"].frozen
    grads = raws(jax.jit(jax.grad(lambda params: apply(params).sum()))(params))["linear"]
    equal(grads["w"], [[4, 0], [0, 8]])
    equal(grads["b"], [0, 0])


def test_haikus_own_tools_take_the_transformed_function():
    model = hph.transform(declared)
    params = jax.jit(model.init)(KEY, X)
    equal(jax.jit(hk.without_apply_rng(model).apply)(params=params, x=X), [[4, 4], [10, 10]])
    assert "w: f32[2,2]" in hk.experimental.tabulate(hph.transform(lambda x: hk.Linear(2)(x)))(X)
    with pytest.raises(ValueError, match="already jit"):
        hph.transform(jax.jit(declared))


def test_rules_declared_in_a_layer_stack_hold_in_each_layer():
    model = hph.transform(lambda x: hk.layer_stack(2, name="stack")(declared)(x).sum())
    grads = raws(jax.jit(jax.grad(model.apply))(jax.jit(model.init)(KEY, X), None, X))["stack/linear"]
    equal(grads["w"], [[[8, 0], [0, 16]], [[14, 0], [0, 14]]])
    equal(grads["b"], 0)


@pytest.mark.parametrize("dynamic_mask", [F, T])
def test_under_the_getter_a_mask_may_differ_between_the_layers_of_a_stack(dynamic_mask):
    model = hk.transform(lambda x: hk.layer_stack(2, name="stack")(with_getter)(x).sum())
    params = {"stack/linear": {"w": np.ones((2, 2, 2), "f4"), "b": np.zeros((2, 2), "f4")}}
    grads = jax.jit(jax.grad(model.apply))(
        hp.wrap(params, "*/w", mask=[[[F]], [[T]]], dynamic_mask=dynamic_mask), None, X
    )
    equal(grads["stack/linear"]["w"].raw, [np.zeros((2, 2)), np.full((2, 2), 12)])


def test_loaded_weights_keep_the_rules():
    params = jax.jit(hph.transform(declared).init)(KEY, X)
    loaded = hph.load_weights(params, {"linear": {"w": X}})
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    equal(loaded["linear"]["w"].value, X)


# Batch statistics


def norms(x):
    def norm(name, affine=True):
        return hk.BatchNorm(affine, affine, 0.5, name=name)

    return {
        "keyword": norm("keyword")(x, is_training=True),
        "position": norm("position")(x, True),
        "bare": norm("bare", False)(x, True),
        "stack": hk.layer_stack(1, name="stack")(lambda x: norm("free")(x, True))(x),
        "free": norm("free")(x, True),
    }


def test_frozen_layers_use_and_keep_their_running_statistics():
    model = hph.transform_with_state(norms)
    params, state = jax.jit(model.init)(KEY, X)
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), state)
    params = hp.freeze(params, ["keyword/*", "position/*", "stack/*", "free/offset"])
    state = hp.freeze(state, "bare/*")
    with hph.frozen_statistics():
        outputs, after = jax.jit(model.apply)(params, state, KEY, X)
    assert jax.tree.structure(after) == jax.tree.structure(state)
    for name in ("keyword", "position", "bare", "stack"):
        close(outputs[name], X - 1, 1e-4)
    close(outputs["free"], [[-1, -1], [1, 1]], 1e-4)
    moved = {module for module, bundle in after.items() if any(np.any(leaf != 1) for leaf in jax.tree.leaves(bundle))}
    assert moved == {"free/~/mean_ema", "free/~/var_ema"}


# Custom gradients and fixed points


def affine(z):
    """a·z + b + calls so far + noise."""
    a, b = (hk.get_parameter(name, [], init=HALF) for name in "ab")
    calls = hk.get_state("calls", [], init=jnp.zeros)
    hk.set_state("calls", calls + 1)
    return a * z + b + calls + jax.random.uniform(hk.next_rng_key())


class Affine(hk.Module):
    def __call__(self, z):
        return affine(z)


class Around(hk.Module):
    """Makes a module inside the lifted function, and one more after it."""

    def __call__(self, lift, z):
        return lift(lambda z: Affine()(z), z), Affine()(0.0)


def doubled(apply, params, x):
    y, vjp = jax.vjp(apply, params, x)
    return y, lambda dy: (jax.tree.map(lambda grad: 2 * grad, vjp(dy)[0]), vjp(dy)[1])


def run_around(lift, z):
    """The outputs, and the gradients of the first while `b` is frozen."""
    model = hph.transform_with_state(lambda z: Around()(lift, z))
    params, state = jax.jit(model.init)(KEY, z)
    assert set(params) == set(state) == {"around/affine", "around/affine_1"}

    def loss(params, z):
        outputs, after = model.apply(params, state, KEY, z)
        return outputs[0], (outputs, after)

    (grads, dz), (outputs, after) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(hp.freeze(params, "*/b"), z)
    assert grads["around/affine"]["b"].raw == 0
    equal(jax.tree.leaves(after), [1, 1])
    return outputs, grads["around/affine"]["a"], dz


@pytest.fixture(scope="module")
def plain():
    return run_around(lambda fn, z: fn(z), 0.0)[0]


def test_a_fixed_point_draws_one_key_and_advances_the_state_once(plain):
    constant, later = plain
    (z, also_later), da, dz = run_around(hph.fixed_point, 0.0)
    close([z, da, dz, also_later], [2 * constant, 4 * constant, 0, later])


def test_a_custom_gradient_reaches_the_parameters_of_a_sub_module(plain):
    constant, later = plain
    outputs, da, dx = run_around(lambda fn, x: hph.custom_gradient(fn, doubled)(x), 3.0)
    close([*outputs, da, dx], [1.5 + constant, later, 6, 0.5])


def test_a_fixed_point_in_hk_scan_sees_the_current_state():
    def step(z):
        calls = hk.get_state("calls", [], init=jnp.zeros)
        hk.set_state("calls", calls + 1)
        return hk.get_parameter("a", [], init=HALF) * z + calls, 3 * z

    def forward():
        return hk.scan(lambda *_: (None, hph.fixed_point(step, 0, has_aux=True, return_info=True)), None, None, 3)[1]

    ((z, aux), info), state = jax.jit(hph.transform_with_state(forward).apply)(
        {"~": {"a": 0.5}}, {"~": {"calls": 1.0}}, None
    )
    close([z, aux], [[2, 4, 6], [6, 12, 18]])
    assert state["~"]["calls"] == 4
    assert info.converged.all()


def test_a_fixed_point_has_higher_derivatives_and_raises_only_in_apply():
    model = hph.transform(lambda: hph.fixed_point(lambda z: hk.get_parameter("a", [], init=jnp.ones) * 2 * z + 1, 0.0))
    params = jax.jit(model.init)(None)
    with pytest.raises(RuntimeError, match="did not converge"):
        jax.block_until_ready(jax.jit(model.apply)(params, None))
    close(jax.jit(jax.jacfwd(jax.jacfwd(lambda a: model.apply({"~": {"a": a / 2}}, None))))(0.5), 16, 1e-4)


def test_the_rule_sees_zeros_at_held_entries():
    def normalized(apply, params, x):
        y, vjp = jax.vjp(apply, params, x)
        return y, lambda dy: ([grad / jnp.linalg.norm(grad) for grad in vjp(dy)[0]], None)

    def forward(x):
        return hph.custom_gradient(lambda x: hk.get_parameter("w", [2], init=jnp.ones) @ x, normalized)(x)

    params = {"~": {"w": hp.Param(np.ones(2, "f4"), mask=[T, F])}}
    grads = jax.jit(jax.grad(hph.transform(forward).apply))(params, None, np.array([3.0, 4.0], "f4"))
    close(grads["~"]["w"].raw, [1, 0])


def test_a_function_with_no_derivative_takes_its_keys_and_names():
    def ones(apply, params, x):
        return apply(params, x), lambda dy: (jax.tree.map(jnp.ones_like, params), None)

    def forward(lift):
        w = hk.get_parameter("w", [2, 2], init=jnp.ones)

        def on_host(x):
            y = hk.Linear(2, with_bias=False)(x @ w) + jax.random.uniform(hk.next_rng_key())
            return jax.pure_callback(np.square, jax.ShapeDtypeStruct((2, 2), y.dtype), y)

        return lift(on_host)(X).sum() + hk.Bias()(X).sum(), (hk.Linear(1).module_name, hk.next_rng_key())

    def run(params, lift):
        y, (name, key) = hph.transform(forward).apply(params, KEY, lift)
        assert name == "linear_1"
        return y, jax.random.key_data(key)

    params = {"~": {"w": hp.Param(X, mask=CHECKERED)}, "linear": {"w": X}, "bias": {"b": X[0]}}
    result, grads = jax.jit(jax.value_and_grad(lambda p: run(p, lambda f: hph.custom_gradient(f, ones)), has_aux=True))(
        params
    )
    jax.tree.map(close, result, jax.jit(lambda p: run(p, lambda f: f))(params))
    equal([grads["~"]["w"].raw, grads["linear"]["w"]], [CHECKERED, np.ones((2, 2))])


def test_modules_get_the_names_that_a_plain_call_gives():
    def block(x):
        x = hk.layer_stack(2)(lambda x: hk.Bias()(x))(hk.nets.MLP([2])(hk.Linear(2)(hk.Linear(2)(x))))
        with hk.name_scope("part_3"):
            return hk.Linear(2)(x)

    class Model(hk.Module):
        def __call__(self, lift):
            return lift(block)(hk.Bias()(lift(other_block)(hk.Linear(2)(X))))

    def other_block(x):
        return hk.Linear(2)(hk.layer_stack(2)(lambda x: hk.Bias()(x))(hk.nets.MLP([2])(x)))

    def names(lift):
        model = hph.transform(lambda: hk.Linear(2)(lift(block)(Model()(lift))))
        params = jax.eval_shape(model.init, KEY)
        assert jax.eval_shape(model.apply, params, KEY).shape == (2, 2)
        return set(params)

    assert names(lambda fn: hph.custom_gradient(fn, jax.vjp)) == names(lambda fn: fn)


def test_a_ref_is_assigned_once():
    calls = jax.new_ref(jnp.zeros(()))

    def counted(x):
        calls[...] += 1
        return x

    jax.jit(hph.transform(lambda x: hph.custom_gradient(counted, doubled)(x)).apply)({}, None, 1.0)
    assert calls[...] == 1


# The package


def test_only_haikus_public_api_is_used():
    sources = [path.read_text("utf-8") for path in Path(hph.__file__).parent.glob("*.py")]
    assert len(sources) > 1
    assert not [source for source in sources if re.search(r"haiku\._src|hk\._|from haiku", source)]


@pytest.mark.parametrize(("backend", "extra"), [("linen", "flax"), ("nnx", "flax"), ("haiku", "haiku")])
def test_a_missing_backend_names_its_extra(backend, extra, monkeypatch):
    for name in ("flax", "flax.linen", "flax.nnx", "haiku"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"hijax_params.{backend}", raising=False)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{extra}]"')):
        importlib.import_module(f"hijax_params.{backend}")


def test_a_broken_backend_raises_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken_framework.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="No module named 'its_missing_dependency'"):
        require("broken_framework", "flax")
