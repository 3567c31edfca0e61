"""The same rules mean the same in linen, NNX and Haiku. The oracle is the framework's gradient on plain arrays.

Each backend has a file `NAME_adapter.py` with a function for each of `MODELS`. It returns `(params, apply)`, where
`apply(params, x)` maps an `x` of shape (2, 3, 4) to an array. Only the shapes of `params` matter.

    layers: Embed, Conv, BatchNorm (on batch statistics) and LayerNorm under a path that starts with "encoder/", then
        attention, an LSTM and Dense.
    lifted: a stack of three Dense layers under the framework's scan, with "stack" in its paths and the layers along
        axis 0, then an ensemble under its vmap, then a Dense under its remat.
"""

import functools
import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import IS_LONG, F, T, cycled, equal

import hijax_params as hp
from hijax_params._trees.sites import Sites

BACKENDS = ["linen", "nnx", "haiku"]
MODELS = ["layers", "lifted"]
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def by_path(tree):
    return {site.path: site.leaf.raw if hp.is_param(site.leaf) else site.leaf for site in Sites(tree).parameters}


def with_values(tree, values):
    sites = Sites(tree)
    return sites.map(lambda site: values[site.path], sites.parameters)


class Model:
    def __init__(self, backend, name):
        template, self.apply = getattr(importlib.import_module(f"{backend}_adapter"), name)()
        rng = np.random.default_rng(1)
        shapes = {path: leaf.shape for path, leaf in by_path(template).items()}
        signs = {path: rng.choice([-1, 1], shape) for path, shape in shapes.items()}
        self.values = {path: (sign * rng.uniform(0.2, 0.9, sign.shape)).astype("f4") for path, sign in signs.items()}
        # Every other entry, so that a mask varies along each axis of a stack.
        self.masks = {path: np.indices(shape).sum(axis=0) % 2 == 0 for path, shape in shapes.items()}
        self.params = with_values(template, self.values)
        self.plain_grad = jax.jit(lambda values: by_path(jax.grad(self.loss)(with_values(self.params, values))))

    def loss(self, params):
        return jnp.sum(jnp.sin(self.apply(params, X)))


model_of = functools.cache(Model)


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], rtol=1e-3, atol=2e-5, err_msg=path)


# A rule: how it is set, the value that the model then sees, and the gradient as a function of the plain one.


def wrapped(**options):
    return lambda params, path, mask: hp.wrap(params, path, mask=mask, **options)


def as_given(value, mask):
    return value


def masked(grad, value, mask):
    return grad * mask


def pruned_and_hooked(params, path, mask):
    return hp.wrap(hp.pruning.apply(params, {path: mask}), path, hook=hp.hooks.scale(-3.0), dynamic_mask=True)


RULES = {
    "frozen": (lambda params, path, mask: hp.freeze(params, path), as_given, lambda grad, value, mask: 0 * grad),
    # value = 2·sigmoid(raw) - 1, whose slope is (1 - value²) / 2
    "static mask, constraint": (
        wrapped(constraint=hp.constraints.interval(-1.0, 1.0)),
        as_given,
        lambda grad, value, mask: grad * mask * (1 - value**2) / 2,
    ),
    "pruned with a dynamic mask, hook": (
        pruned_and_hooked,
        lambda value, mask: value * mask,
        lambda grad, value, mask: -3 * grad * mask,
    ),
}
STORAGES = {name: (wrapped(storage=name), as_given, masked) for name in ("hijax", "compact")}


def check_gradient(model, rules, turn):
    """Deal `rules` out to the parameters. Over as many turns as there are rules, each parameter meets each."""
    rules = list(rules.values())
    dealt = {path: rules[(i + turn) % len(rules)] for i, path in enumerate(model.values)}

    @jax.jit
    def gradient(params):
        for path, (set_rule, _, _) in dealt.items():
            params = set_rule(params, path, model.masks[path])
        return by_path(jax.grad(model.loss)(params))

    seen = {path: rule[1](model.values[path], model.masks[path]) for path, rule in dealt.items()}
    plain = jax.device_get(model.plain_grad(seen))
    expected = {path: rule[2](plain[path], seen[path], model.masks[path]) for path, rule in dealt.items()}
    assert sum(np.abs(grad).max() > 1e-4 for grad in expected.values()) >= len(expected) / 3
    actual = jax.device_get(gradient(model.params))
    assert_close(actual, expected)
    for path, rule in dealt.items():
        is_held = rule[2](np.ones_like(seen[path]), seen[path], model.masks[path]) == 0
        equal(actual[path][is_held], 0)


# linen and Haiku give a layer plain arrays, while in NNX each layer reads the variable itself.
@pytest.mark.parametrize(("backend", "turn"), cycled(BACKENDS if IS_LONG else ["nnx"], range(len(RULES))))
def test_each_rule_holds_in_each_layer(backend, turn):
    check_gradient(model_of(backend, "layers"), RULES, turn)


@pytest.mark.parametrize(("backend", "turn"), cycled(BACKENDS, range(len(RULES | STORAGES))))
def test_each_rule_and_storage_passes_through_scan_vmap_and_remat(backend, turn):
    check_gradient(model_of(backend, "lifted"), RULES | STORAGES, turn)


in_the_long_run = pytest.mark.skipif(not IS_LONG, reason="the files of each backend test this on smaller models")


@in_the_long_run
@each_backend
def test_the_first_layers_of_a_stack_can_be_frozen(backend):
    model = model_of(backend, "lifted")
    params, expected = model.params, jax.device_get(model.plain_grad(model.values))
    stacked = [path for path in model.values if "stack" in path]
    assert len(stacked) == 2
    for path, dynamic_mask in zip(stacked, [T, F], strict=True):
        mask = np.array([F, F, T]).reshape(3, *[1] * (model.values[path].ndim - 1))
        params = hp.wrap(params, path, mask=mask, dynamic_mask=dynamic_mask)
        expected[path] = expected[path] * mask
    actual = jax.device_get(by_path(jax.jit(jax.grad(model.loss))(params)))
    assert_close(actual, expected)
    assert not any(actual[path][:2].any() for path in stacked)


@pytest.mark.parametrize("backend", BACKENDS if IS_LONG else ["linen"])
def test_one_line_freezes_the_stack_for_summary_and_the_optimizer(backend):
    model = model_of(backend, "lifted")
    kernel = max((path for path in model.values if not is_stacked(path)), key=lambda p: model.values[p].size)
    params = hp.pruning.apply(hp.freeze(model.params, "*stack*"), {kernel: model.masks[kernel]})
    values = model.values | {kernel: model.values[kernel] * model.masks[kernel]}
    trains = {path: np.full(v.shape, "stack" not in path) for path, v in values.items()}
    trains[kernel] = model.masks[kernel]

    summary = hp.summary(params)
    assert summary.total == sum(value.size for value in values.values())
    assert 0 < summary.trainable == sum(mask.sum() for mask in trains.values())
    assert summary.pruned == (~model.masks[kernel]).sum()

    tx = hp.optimizer(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9)))

    @jax.jit
    def step(params):
        updates, state = tx.update(jax.grad(model.loss)(params), tx.init(params), params)
        return optax.apply_updates(params, updates), state

    params, state = step(params)
    after, plain = jax.device_get((by_path(params), model.plain_grad(values)))
    assert_close(after, {path: v - 0.1 * (plain[path] + 0.5 * v) * trains[path] for path, v in values.items()})
    for path, value in values.items():
        equal(after[path][~trains[path]], value[~trains[path]])
    assert len(jax.tree.leaves(state)) == sum(mask.any() for mask in trains.values())
    assert hp.summary(params).trainable == summary.trainable


def scaled(size, direction):
    return size * direction


def with_derived(model, kind):
    """Each matrix or kernel as a derived parameter, which `scan` and `vmap` slice as they would an array."""
    weights = [path for path, value in model.values.items() if value.ndim > 1 + is_stacked(path)]
    params = model.params
    if kind == "own":
        sites = Sites(params)
        chosen = sites.select(weights)
        return sites.map(
            lambda site: hp.Derived(scaled, size=hp.freeze(0 * site.leaf + 2), direction=site.leaf), chosen
        )
    params = hp.quantize(params, weights) if kind == "quantized and adapted" else params
    for stacked in {is_stacked(path) for path in weights}:
        where = [path for path in weights if is_stacked(path) == stacked]
        params = hp.lora(params, where, rank=2, key=jax.random.key(0), stacked=int(stacked))
    return hp.map(lambda x: x + 0.1, params)


def is_stacked(path):
    return "stack" in path or "ensemble" in path


DERIVED = [("layers", "quantized and adapted"), ("lifted", "adapted"), ("lifted", "own")]


@in_the_long_run
@each_backend
@pytest.mark.parametrize(("name", "kind"), DERIVED)
def test_derived_parameters_work_in_each_layer(backend, name, kind):
    model = model_of(backend, name)
    params = jax.jit(lambda: with_derived(model, kind))()

    def unwrapped(params):
        return by_path(hp.unwrap(params))

    plain = model.plain_grad(jax.jit(unwrapped)(params))
    expected = jax.device_get(jax.jit(lambda params: by_path(jax.vjp(unwrapped, params)[1](plain)[0]))(params))
    assert sum(np.abs(grad.astype(float)).max() > 1e-4 for grad in expected.values()) >= len(model.values) / 2
    actual = by_path(jax.jit(jax.grad(model.loss))(params))
    assert_close(*({path: np.asarray(x, float) for path, x in grads.items()} for grads in (actual, expected)))


@in_the_long_run
@each_backend
def test_a_tie_is_resolved(backend):
    model = model_of(backend, "layers")
    pairs = itertools.combinations(model.values, 2)
    path, to = next((a, b) for a, b in pairs if model.values[a].shape == model.values[b].shape)
    expected = dict(model.plain_grad(model.values | {path: -model.values[to]}))
    expected[to] = expected[to] - expected.pop(path)
    assert_close(by_path(jax.jit(jax.grad(model.loss))(hp.tie(model.params, path, to=to, fn=jnp.negative))), expected)
