"""What is particular to linen. test_all_backends.py has the stock layers and transforms."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from helpers import F, T, close, cycled, equal, raws

import hijax_params as hp
import hijax_params.linen as hpl

KEY = jax.random.key(0)
X = np.array([[1.0, 2.0], [3.0, 6.0]], "f4")
ONES = nn.initializers.ones
CHECKERED = np.array([[T, F], [F, T]])


@functools.partial(jax.jit, static_argnums=0)
def init(model, *args):
    return model.init(KEY, *args)


def gradient(model, variables, *args):
    return raws(jax.jit(jax.grad(lambda variables: model.apply(variables, *args).sum()))(variables))["params"]


def dense(kernel=((1.0, 2.0), (3.0, 4.0))):
    return {"kernel": np.array(kernel, "f4"), "bias": np.array([5.0, 6.0], "f4")}


class Stack(nn.Module):
    """Two layers of x @ kernel."""

    kernel_init: object = ONES
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        def layer(module, x, _):
            return nn.Dense(2, use_bias=False, kernel_init=self.kernel_init, name="layer")(x), None

        axes, names = {"params": self.axis}, {nn.PARTITION_NAME: "layers"}
        scan = nn.scan(layer, variable_axes=axes, split_rngs={"params": True}, length=2, metadata_params=names)
        return scan(self, x, None)[0]


# Declaring rules where a parameter is created


def test_rules_declared_by_an_initializer_hold():
    model = nn.Dense(2, kernel_init=hpl.with_rules(ONES, mask=CHECKERED), bias_init=hpl.with_rules(ONES, frozen=True))
    grads = gradient(model, init(model, X), X)
    equal(grads["kernel"], [[4, 0], [0, 8]])
    equal(grads["bias"], [0, 0])


@pytest.mark.parametrize("dynamic_mask", [F, T])
def test_a_declared_mask_follows_the_reshape_in_dense_general(dynamic_mask):
    rules = hpl.with_rules(ONES, mask=[T, F, F, F], dynamic_mask=dynamic_mask)
    kernel = init(nn.DenseGeneral((2, 2), kernel_init=rules), X)["params"]["kernel"]
    equal(kernel.trainable, [[[T, F], [F, F]]] * 2)


@pytest.mark.parametrize(
    ("box", "axis"), cycled([lambda init: init, lambda init: nn.with_partitioning(init, ("in", "out"))], [0, 1])
)
def test_a_mask_declared_under_scan_is_that_of_each_layer(axis, box):
    mask = np.array([[T, T], [F, T]])  # every axis has size 2, so a mask on the wrong axes would fit
    model = Stack(box(hpl.with_rules(ONES, mask=mask)), axis)
    variables = init(model, X)
    (grad,) = jax.tree.leaves(gradient(model, variables, X))
    equal(np.moveaxis(grad, axis, 0), np.array([[[8, 8], [16, 16]], [[12, 12], [12, 12]]]) * mask)


def test_bad_declarations_are_refused():
    with pytest.raises(ValueError, match="after init, with hp.wrap"):
        hpl.with_rules(ONES, mask=True, storage="compact")
    with pytest.raises(TypeError, match="'freeze' is not an option"):
        hpl.with_rules(ONES, freeze=True)
    with pytest.raises(TypeError, match="takes an initializer"):
        hpl.with_rules(X, frozen=True)


# Stacks


@pytest.mark.parametrize("options", [{}, {"storage": "compact"}, {"hook": hp.hooks.scale(2.0)}], ids=str)
def test_a_mutable_stack_comes_back_with_its_rules(options):
    kernel = np.arange(8, dtype="f4").reshape(2, 2, 2)
    variables = hp.wrap({"params": {"layer": {"kernel": kernel}}}, mask=[[[F]], [[T]]], **options)
    _, after = jax.jit(lambda variables: Stack().apply(variables, X, mutable=True))(variables)
    assert jax.tree.structure(after) == jax.tree.structure(variables)
    equal(after["params"]["layer"]["kernel"].value, kernel)


def test_a_hook_on_a_stack_sees_one_layer_without_its_held_entries():
    kernel = hp.Param(np.ones((2, 2, 2), "f4"), mask=[[[T, F]], [[T, T]]], hook=hp.hooks.clip_norm(1.0))
    grad = gradient(Stack(), {"params": {"layer": {"kernel": kernel}}}, X)["layer"]["kernel"]
    close(grad, [np.array([[1, 0], [2, 0]]) / 5**0.5, np.full((2, 2), 0.5)])


def test_a_trainer_steps_a_stack_of_refs():
    variables = hp.wrap({"params": {"layer": {"kernel": np.ones((2, 2, 2), "f4")}}}, mask=[[[F]], [[T]]], storage="ref")
    trainer = hp.Trainer(optax.sgd(0.1), variables)
    jax.jit(lambda: trainer.step(lambda: Stack().apply(variables, X).sum()))()
    close(variables["params"]["layer"]["kernel"].value, [np.ones((2, 2)), np.full((2, 2), -0.2)])


# Partitioning


def test_specs_are_kept_in_the_params_and_in_the_optimizer_state():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(2, kernel_init=nn.with_logical_partitioning(ONES, ("x", None)), name="encoder")(x)
            return nn.Dense(2, kernel_init=nn.with_partitioning(ONES, (None, "x")), name="head")(x)

    def create():
        params = hp.wrap(hp.freeze(Model().init(KEY, X)["params"], "encoder/*"), "head/kernel", mask=CHECKERED)
        return TrainState.create(apply_fn=Model().apply, params=params, tx=tx)

    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn({"params": p}, X).sum())(state.params))

    tx = hp.optimizer(optax.sgd(0.1, momentum=0.9))
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), nn.logical_axis_rules([("x", "x")]):
        state = jax.jit(create)()
        shardings = nn.get_sharding(state, mesh)
        state = jax.jit(step, out_shardings=shardings)(state)

    kernel, trace = state.params["head"]["kernel"], state.opt_state.inner[0].trace["head"]["kernel"]
    assert kernel.value.sharding.spec == trace.value.sharding.spec == jax.P(None, "x")
    assert nn.get_partition_spec(state.params)["encoder"]["kernel"] == jax.P("x", None)
    close(kernel.value.raw, [[-0.2, 1], [1, -0.2]])
    equal(state.params["encoder"]["kernel"].value.raw, 1)
    assert [row.path for row in hp.summary(state.params).rows][1::2] == ["encoder/kernel", "head/kernel"]


def test_the_first_layers_of_a_partitioned_stack_can_be_frozen():
    model = Stack(nn.with_partitioning(ONES, ("in", "out")))
    variables = hp.wrap(init(model, X), "params/layer/kernel", mask=[[[F]], [[T]]])
    grad = gradient(model, variables, X)["layer"]["kernel"]
    assert grad.names == ("layers", "in", "out")
    equal(grad.value, [np.zeros((2, 2)), np.full((2, 2), 12)])


def test_tabulate_shows_the_rules():
    kernel_init = hpl.with_rules(nn.with_partitioning(ONES, ("in", "out")), frozen=True)
    model = nn.Dense(2, kernel_init=kernel_init, bias_init=hpl.with_rules(ONES, mask=[T, F]))
    table = model.tabulate(KEY, X, console_kwargs={"force_terminal": False, "width": 200})
    assert "bias: float32[2] mask=1/2" in table
    assert "kernel: float32[2,2] P(in, out)" in table
    assert "Total Parameters: 6 " in table


# Loading weights

LOADERS = {
    "from_bytes": lambda target, weights: serialization.from_bytes(target, serialization.to_bytes(weights)),
    "replace_boxed": nn.meta.replace_boxed,
    "load_weights": hpl.load_weights,
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_plain_weights_load_into_params_which_keep_their_rules(load):
    target = hp.wrap(hp.freeze(dense(np.ones((2, 2))), "bias"), "kernel", mask=CHECKERED, storage="compact")
    target = hp.wrap(target, "bias", constraint=hp.constraints.positive())
    loaded = load(target, dense() | {"bias": np.array([0.5, 2.0], "f4")})
    assert jax.tree.structure(loaded) == jax.tree.structure(target)
    equal(loaded["kernel"].value, [[1, 2], [3, 4]])
    close(loaded["bias"].value, [0.5, 2.0])


def test_params_are_written_as_a_plain_checkpoint():
    params = hp.wrap(hp.freeze(dense(), "bias"), "kernel", mask=CHECKERED, dynamic_mask=True)
    assert serialization.to_bytes(params) == serialization.to_bytes(dict(sorted(dense().items())))


@pytest.mark.parametrize("name", ["from_bytes", "load_weights"])
def test_a_weight_of_another_shape_is_refused(name):
    with pytest.raises(ValueError, match=r"at 'kernel'.*shape \(1, 2\)"):
        LOADERS[name](hp.freeze(dense()), dense([[1.0, 2.0]]))


def test_load_weights_takes_a_part_and_keeps_dtype_and_sharding():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    target = hp.freeze({"a": {"w": jax.device_put(np.zeros(2, jnp.bfloat16), sharding)}, "b": np.ones(2)})
    loaded = hpl.load_weights(target, {"a/w": np.array([1.0, 2.0])})
    assert (loaded["a"]["w"].dtype, loaded["a"]["w"].sharding) == (jnp.bfloat16, sharding)
    equal(jax.tree.leaves(loaded), [[1, 2], [1, 1]])
    with pytest.raises(ValueError, match=r"'a/v', which is not in the tree. The nearest paths are 'a/w'"):
        hpl.load_weights(target, {"a": {"v": X}})


def test_load_weights_fills_a_ref_param_in_place_or_not_at_all():
    target = hp.wrap({"a": jnp.zeros(2), "b": jnp.zeros(2)}, storage="ref")
    with pytest.raises(TypeError, match="at 'b'.*complex"):
        hpl.load_weights(target, {"a": [1.0, 2.0], "b": [1j, 2j]})
    equal(target["a"].value, [0, 0])
    assert hpl.load_weights(target, {"a": [1.0, 2.0]})["a"] is target["a"]
    equal(target["a"].value, [1, 2])


def test_a_param_in_a_module_attribute_runs_its_hook_once():
    class Model(nn.Module):
        weights: dict

        def __call__(self):
            return self.weights["w"] * 3

    w = hp.Param(1.0, hook=hp.hooks.scale(0.5))
    assert jax.jit(jax.grad(lambda w: Model({"w": w}).apply({})))(w).raw == 1.5


# TrainState

ADAM = hp.optimizer(optax.adam(0.1))


def train_state(params):
    return TrainState.create(apply_fn=None, params=params, tx=ADAM)


@jax.jit
def step(state):
    return state.apply_gradients(grads=jax.tree.map(jnp.sin, raws(state.params)))


def resumed(target, state):
    return serialization.from_bytes(target, serialization.to_bytes(state))


def test_a_train_state_resumes_exactly_also_after_a_late_release():
    start = hp.wrap(hp.freeze(dense(), "bias"), "kernel", mask=CHECKERED)
    state = step(train_state(start))
    equal(jax.tree.leaves(step(resumed(train_state(start), state)).params)[1], step(state).params["kernel"].raw)

    state, released = step(state.replace(params=hp.unfreeze(state.params))), hp.unfreeze(start)
    with pytest.raises(ValueError, match=r"released late.*tx\.adapt"):
        resumed(train_state(released), state)
    target = train_state(start)
    target = target.replace(params=released, opt_state=ADAM.adapt(target.opt_state, released))
    jax.tree.map(equal, step(resumed(target, state)), step(state))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: hp.wrap(dense(), "kernel", mask=CHECKERED), "In the file 'bias' is frozen; in the target it trains"),
        (lambda: hp.freeze(dense()), "in the target it is frozen"),
        (lambda: hp.wrap(hp.freeze(dense(), "bias"), "kernel", mask=~CHECKERED), "'kernel' trains, with.*the mask"),
    ],
    ids=["released", "frozen", "mask"],
)
def test_a_train_state_does_not_resume_under_other_rules(target, message):
    state = train_state(hp.wrap(hp.freeze(dense(), "bias"), "kernel", mask=CHECKERED))
    with pytest.raises(ValueError, match=message):
        resumed(train_state(target()), state)


def test_a_train_state_with_dynamic_masks_warns_that_they_are_not_written():
    state = train_state(hp.wrap(dense(), "kernel", mask=CHECKERED, dynamic_mask=True))
    with pytest.warns(UserWarning, match="dynamic masks, such as that of 'kernel'.*hp.save"):
        data = serialization.to_bytes(state)
    with pytest.warns(UserWarning, match="the target's masks"):
        serialization.from_bytes(state, data)


def test_hp_load_resumes_a_pruned_train_state(tmp_path):
    state = train_state(hp.pruning.apply(dense(), {"kernel": CHECKERED}))
    hp.save(tmp_path / "state", state)
    loaded = hp.load(tmp_path / "state", like=train_state(dense()))
    equal(loaded.params["kernel"].mask, CHECKERED)
    assert jax.tree.structure(loaded) == jax.tree.structure(state)


# Batch statistics


class Norms(nn.Module):
    @nn.compact
    def __call__(self, x):
        return {
            "attribute": nn.BatchNorm(use_running_average=False, momentum=0.5, name="attribute")(x),
            "keyword": nn.BatchNorm(momentum=0.5, name="keyword")(x, use_running_average=False),
            "position": nn.BatchNorm(momentum=0.5, name="position")(x, False),
            "bare": nn.BatchNorm(False, momentum=0.5, use_bias=False, use_scale=False, name="bare")(x),
            "free": nn.BatchNorm(False, momentum=0.5, name="free")(x),
        }


def test_frozen_layers_use_and_keep_their_running_statistics():
    frozen = ["params/attribute/*", "params/keyword/*", "params/position/*", "batch_stats/bare/*", "params/free/bias"]
    variables = hp.freeze(init(Norms(), X), frozen)
    with hpl.frozen_statistics():
        outputs, updates = jax.jit(lambda variables: Norms().apply(variables, X, mutable="batch_stats"))(variables)
    for name in ("attribute", "keyword", "position", "bare"):
        close(outputs[name], X, 1e-4)
        equal(updates["batch_stats"][name]["mean"], [0, 0])
    close(outputs["free"], [[-1, -1], [1, 1]], 1e-4)
    equal(updates["batch_stats"]["free"]["mean"], [1, 2])


def test_without_the_context_statistics_move_and_keep_their_rules():
    variables = hp.freeze(init(Norms(), X))
    _, updates = jax.jit(lambda variables: Norms().apply(variables, X, mutable="batch_stats"))(variables)
    assert updates["batch_stats"]["bare"]["mean"].frozen
    equal(updates["batch_stats"]["bare"]["mean"], [1, 2])


def test_weight_norm_takes_unwrapped_params():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.WeightNorm(nn.Dense(2, name="layer"))(x)

    variables = init(Model(), X)
    masked = hp.wrap(variables, "*/layer/kernel", mask=CHECKERED)
    grads = jax.jit(jax.grad(lambda variables: Model().apply(hp.unwrap(variables), X).sum()))(masked)
    close(grads["params"]["layer"]["kernel"].raw, gradient(Model(), variables, X)["layer"]["kernel"] * CHECKERED)


# Custom gradients and fixed points


class Affine(nn.Module):
    """a·z + offset + noise, which counts its calls."""

    @nn.compact
    def __call__(self, z):
        calls = self.variable("counts", "calls", jnp.zeros, ())
        a, b = (self.param(name, nn.initializers.constant(0.5), ()) for name in "ab")
        noise, offset = jax.random.uniform(self.make_rng("noise")), calls.value
        calls.value += 1
        return a * z + b + offset + noise


class Around(nn.Module):
    """Makes the layer inside the lifted function, and draws another key after it."""

    lift: object

    @nn.compact
    def __call__(self, z):
        return self.lift(lambda module, z: Affine()(z), self, z), Affine()(0.0)


def doubled(apply, params, x):
    y, vjp = jax.vjp(apply, params, x)
    return y, lambda dy: (jax.tree.map(lambda grad: 2 * grad, vjp(dy)[0]), vjp(dy)[1])


PLAIN = Around(lambda fn, module, z: fn(module, z))


@functools.cache
def run_around(model, z):
    """The outputs and the counts, with the gradients of the first output while `b` is frozen."""
    variables = init(model, z)
    jax.tree.map(equal, variables, init(PLAIN, z))

    def loss(params, z):
        outputs, counts = model.apply(variables | {"params": params}, z, rngs={"noise": KEY}, mutable="counts")
        return outputs[0], (outputs, counts)

    (grads, dz), (outputs, counts) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
        hp.freeze(variables["params"], "*/b"), z
    )
    equal(jax.tree.leaves(counts), [2, 2])
    assert grads["Affine_0"]["b"].raw == 0
    return outputs, grads["Affine_0"]["a"], dz


def test_a_fixed_point_draws_one_key_and_updates_variables_once():
    (constant, later), _, _ = run_around(PLAIN, 0.0)
    (z, also_later), da, dz = run_around(Around(hpl.fixed_point), 0.0)
    close([z, da, dz, also_later], [2 * constant, 4 * constant, 0, later])


def test_a_custom_gradient_reaches_the_parameters_of_a_sub_module():
    (constant, later), _, _ = run_around(PLAIN, 0.0)
    outputs, da, dx = run_around(Around(lambda fn, module, x: hpl.custom_gradient(fn, doubled)(module, x)), 3.0)
    close([*outputs, da, dx], [1.5 + constant, later, 6, 0.5])


def test_a_custom_gradient_needs_no_derivative_of_its_function():
    def on_host(layer, x):
        return jax.pure_callback(np.square, jax.ShapeDtypeStruct((2, 2), x.dtype), layer(x))

    def ones(apply, params, x):
        return apply(params, x), lambda dy: (jax.tree.map(jnp.ones_like, params), None)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return hpl.custom_gradient(on_host, ones)(nn.Dense(2, name="layer"), x)

    params = {"layer": hp.wrap(dense(), "kernel", mask=CHECKERED)}
    equal(gradient(Model(), {"params": params}, X)["layer"]["kernel"], CHECKERED)


def test_a_fixed_point_over_a_layer_has_aux_and_raises_only_in_apply():
    class Model(nn.Module):
        def setup(self):
            self.layer = nn.Dense(1, kernel_init=nn.initializers.constant(2.0), bias_init=ONES)

        def __call__(self, **options):
            return hpl.fixed_point(lambda layer, z: (layer(z), 3 * z), self.layer, np.zeros(1, "f4"), **options)

    variables = jax.jit(lambda: Model().init(KEY, has_aux=True))()
    with pytest.raises(RuntimeError, match="did not converge"):
        jax.block_until_ready(jax.jit(lambda: Model().apply(variables, has_aux=True))())
    variables = hpl.load_weights(variables, {"params/layer/kernel": np.full((1, 1), 0.5)})
    (z, aux), info = jax.jit(lambda: Model().apply(variables, has_aux=True, return_info=True))()
    close([z, aux], [[2], [6]])
    assert info.converged


def test_the_core_functions_take_a_layer_of_an_initialized_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            layer = nn.Dense(1)
            return hp.custom_gradient(lambda z: hp.fixed_point(layer, z), doubled)(np.zeros(1, "f4"))

    params = {"Dense_0": {"kernel": np.full((1, 1), 0.5, "f4"), "bias": hp.Param(np.ones(1, "f4"), frozen=True)}}
    grads = gradient(Model(), {"params": params})["Dense_0"]
    close([grads["kernel"][0], grads["bias"]], [[8], [0]])


def test_an_unbound_module_is_refused():
    with pytest.raises(TypeError, match="must be a bound linen module"):
        hpl.fixed_point(lambda layer, z: layer(z), nn.Dense(1), X)


def test_a_subclass_of_param_is_serialized_tabulated_and_stacked_with_its_attributes():
    class Noted(hp.Param):
        def __init__(self, value, note, **options):
            super().__init__(value, **options)
            self.note = note

    params = {"w": Noted(jnp.ones((2, 2)), "mine", mask=[T, F])}
    restored = serialization.from_bytes(params, serialization.to_bytes(hp.map(lambda x: 2 * x, params)))
    equal(restored["w"].value, [[2, 1], [2, 1]])
    restacked = nn.meta.add_axis(nn.meta.remove_axis(restored, 0, {}), 0, {})
    assert jax.tree.structure(restored) == jax.tree.structure(restacked) == jax.tree.structure(params)
    layer = nn.Dense(2, bias_init=lambda *_: Noted(jnp.ones(2), "mine", frozen=True))
    assert "frozen=True" in layer.tabulate(jax.random.key(0), jnp.ones(2), console_kwargs={"width": 160})
