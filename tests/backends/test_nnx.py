"""The NNX Param: what it is to Flax, and that every route to its number obeys the rules."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import treescope
from flax import errors, nnx
from helpers import KINDS, F, T, close, cycled, equal

import hijax_params as hp
import hijax_params.nnx as hpx

MODES = {"graph": {}, "simple": {"graph_updates": False}, "tree": {"graph": False}}
GRADS = {"jax": jax.grad} | {name: lambda f, mode=mode: nnx.grad(f, **mode) for name, mode in MODES.items()}
POSITIVE = hp.constraints.positive()


class Holder(nnx.Module):
    def __init__(self, **members):
        for name, member in members.items():
            setattr(self, name, member)


def masked(kind="array", **options):
    return Holder(w=hpx.Param(jnp.array([1.0, 2.0]), mask=[T, F], **KINDS[kind], **options))


def cubes(tree):
    return sum(jnp.sum(jnp.asarray(leaf, jnp.float32) ** 3) for leaf in jax.tree.leaves(tree))


def test_it_is_an_nnx_param_with_the_members_of_a_param():
    w = hpx.Param(jnp.ones((2, 3)), frozen=True, mask=[T, F, T], note="mine")
    assert isinstance(w, nnx.Param) and hp.is_param(w) and not hp.is_param(nnx.Param(1.0))
    assert (w.frozen, w.shape, w.ndim, w.size, len(w), w.dtype, w.note) == (True, (2, 3), 2, 6, 2, jnp.float32, "mine")
    assert (w.storage, w.hook, w.constraint, w.dynamic_mask, w.trainable.any()) == ("array", None, None, False, False)
    equal(w.mask, [T, F, T])
    equal(np.ones(2) @ w, [2, 2, 2])
    equal(np.asarray(w), np.ones((2, 3)))
    assert not hasattr(w, "nonsense")


def test_options_come_from_an_initializer_a_core_param_or_set_metadata():
    assert hpx.Param(nnx.with_metadata(jnp.ones, frozen=True)(2)).frozen
    assert hpx.Param(hp.Param(1.0, frozen=True), mask=False).frozen
    w = hpx.Param(1.0)
    w.set_metadata(frozen=True)
    w.set_metadata({"note": "replaces all metadata"})
    assert jax.tree.map(lambda x: x, w).frozen


@pytest.mark.parametrize(("kind", "grad"), cycled(KINDS, GRADS))
def test_a_penalty_over_the_leaves_obeys_the_rules(kind, grad):
    model = masked(kind)
    model.frozen, model.free = hpx.Param(jnp.array([1.0, 2.0]), frozen=True), nnx.Param(jnp.array([1.0, 2.0]))
    grads = jax.jit(lambda model: nnx.state(GRADS[grad](cubes)(model)))(model)
    equal([grads["w"].raw, grads["frozen"].raw, grads["free"][...]], [[3, 0], [0, 0], [3, 12]])


def test_every_way_to_read_passes_the_hook_and_the_constraint():
    reads = [
        lambda w: w[...],
        lambda w: w[:],
        lambda w: w.value,
        lambda w: w.get_value(),
        lambda w: w.T,
        lambda w: w.sum(),
        lambda w: w.reshape(1, 2),
        lambda w: w.astype(float),
        lambda w: w.at[:].get(),
        lambda w: 1 * w,
        lambda w: w @ np.ones(2),
        lambda w: jnp.asarray(w),
        lambda w: sum(w),
    ]
    model = masked(hook=hp.hooks.scale(4.0), constraint=POSITIVE)
    results = jax.jit(lambda m: [jax.value_and_grad(lambda m, f=f: jnp.sum(f(m.w)))(m) for f in reads])(model)
    for value, grads in results:
        close(value, 3)
        close(grads.w.raw, [4 * (1 - np.exp(-1)), 0])  # the slope of softplus at y is 1 - exp(-y)


@pytest.mark.parametrize("grad", GRADS)
def test_freezing_inside_a_derivative_stops_later_reads(grad, run):
    def loss(model):
        before = 2 * model.w
        model.w.frozen = True
        held = 5 * model.w + cubes(model)
        model.w.frozen = False
        return before + held + 30 * model.w

    assert run(lambda model: nnx.state(GRADS[grad](loss)(model)))(Holder(w=hpx.Param(1.0)))["w"].raw == 32


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transform", [nnx.jit, nnx.grad, nnx.remat])
def test_an_assignment_inside_a_transform_outlives_it(transform, mode):
    def flip(model):
        model.a.frozen, model.b.frozen, model.w.mask = True, False, [F, T]
        return model.a + model.b

    model = masked("compact")
    model.a, model.b = hpx.Param(1.0), hpx.Param(1.0, frozen=True)
    transform(flip, **MODES[mode])(model)
    assert (model.a.frozen, model.b.frozen) == (True, False)
    equal([model.w.mask, model.w[...]], [[F, T], [1, 2]])


@pytest.mark.parametrize("mode", MODES)
def test_jit_traces_once_for_each_set_of_rules(mode):
    traces, model = [], masked("dynamic")

    @nnx.jit(**MODES[mode])
    def gradient(model):
        traces.append(None)
        return jax.grad(lambda model: model.w.sum())(model).w.raw

    for frozen, mask in [(F, [T, F]), (F, [F, T]), (T, [F, T]), (F, [T, T])]:
        model.w.frozen, model.w.mask = frozen, mask
        equal(gradient(model), np.logical_and(mask, not frozen))
    assert len(traces) == 2


def test_a_cached_partial_does_not_go_stale():
    model = Holder(w=hpx.Param(1.0))
    gradient = nnx.cached_partial(nnx.jit(lambda model: jax.grad(lambda m: 2 * m.w)(model).w.raw), model)
    assert gradient() == 2
    model.w.frozen = True
    with pytest.raises(ValueError, match="cached_partial"):
        gradient()


def test_a_captured_variable_cannot_be_changed_from_a_trace():
    w = hpx.Param(1.0)
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda: setattr(w, "frozen", True))()
    assert not w.frozen


@pytest.mark.parametrize(("storage", "is_leaf"), [("hijax", None), ("array", hp.is_param)])
def test_mapping_a_derivative_over_a_module(storage, is_leaf, run):
    module = Holder(a=hpx.Param(0.0, frozen=True, storage=storage), b=hpx.Param(2.0, storage=storage))
    grads = run(lambda module: jax.tree.map(jax.grad(jnp.sin), module, is_leaf=is_leaf))(module)
    close([grads.a[...], grads.b[...]], [0, -0.41614684])


@pytest.mark.parametrize("kind", KINDS)
def test_held_entries_have_no_curvature(kind):
    def loss(value):
        model = masked(kind)
        model.w[...] = value
        return nnx.jit(lambda model: model.w.sum() ** 2 / 2)(model)

    equal(jax.jit(jax.hessian(loss))(jnp.ones(2)), [[1, 0], [0, 0]])


@pytest.mark.parametrize(("kind", "graph"), cycled(KINDS, [True, False]))
def test_split_and_merge_keep_the_rules(kind, graph):
    graphdef, state = nnx.split(masked(kind), graph=graph)
    for form in (state, nnx.as_pure(state)):
        grads = jax.jit(jax.grad(jax.jit(lambda state: cubes(nnx.merge(graphdef, state)))))(form)
        equal(nnx.merge(graphdef, grads).w.raw, [3, 0])


def _by_pure_dict(model, value):
    state = nnx.state(model)
    nnx.replace_by_pure_dict(state, {"w": value})
    nnx.update(model, state)


LOADERS = {
    "stock state": lambda model, value: nnx.update(model, nnx.state(Holder(w=nnx.Param(value)))),
    "state without rules": lambda model, value: nnx.update(model, nnx.state(Holder(w=hpx.Param(value)))),
    "arrays": lambda model, value: nnx.update(model, {"w": np.asarray(value)}),
    "core params": lambda model, value: nnx.update(model, {"w": hp.Param(value)}),
    "pure dict": _by_pure_dict,
    "set_value": lambda model, value: model.w.set_value(value),
    "ellipsis": lambda model, value: model.w.__setitem__(..., value),
    "slice": lambda model, value: model.w.__setitem__(slice(None), value),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("options", [*KINDS.values(), {"constraint": POSITIVE}, {"storage": "ref"}], ids=str)
def test_loading_weights_keeps_the_rules(options, loader):
    model = masked(frozen=True, **options)
    structure = jax.tree.structure(model)
    LOADERS[loader](model, jnp.array([5.0, 7.0]))
    assert jax.tree.structure(model) == structure and model.w.frozen
    close(model.w[...], [5, 7])
    equal(model.w.mask, [T, F])


def test_update_adds_the_rules_of_a_state_and_removes_none():
    model = Holder(w=hpx.Param(jnp.ones(2), frozen=True))
    nnx.update(model, nnx.state(masked("dynamic", constraint=POSITIVE)))
    assert model.w.frozen and model.w.constraint == POSITIVE
    close([model.w[...], model.w.mask], [[1, 2], [T, F]])


class Noted(hp.Param):
    def __init__(self, value, note, **options):
        super().__init__(value, **options)
        self.note = note


@pytest.mark.parametrize("target", [nnx.Param, hpx.Param, lambda value: hpx.Param(value, frozen=True)])
def test_a_subclass_of_the_core_param_keeps_its_attributes_through_update_training_and_merge(target):
    model = Holder(w=target(jnp.zeros(2)))
    nnx.update(model, nnx.state(Holder(w=hpx.Param(Noted(jnp.array([1.0, 2.0]), "mine", mask=[T, F])))))
    nnx.update(model, nnx.state(masked()))
    model.w.frozen = False
    hpx.Optimizer(model, optax.sgd(0.5)).update(model, {"w": jnp.ones(2)})
    graphdef, state = nnx.split(model)
    for each in (model, nnx.merge(graphdef, nnx.to_pure_dict(state)), pickle.loads(pickle.dumps(model))):
        assert each.w.note == "mine"
        equal(each.w[...], [0.5, 2])


def test_update_removes_a_rule_that_was_taken_off_the_state():
    model = hp.freeze(Holder(a=nnx.Param(1.0), b=nnx.Param(1.0)))
    released = hp.freeze(hp.unfreeze(nnx.state(model)), "b")
    nnx.update(model, nnx.clone(released))  # a snapshot is just weights
    assert model.a.frozen
    nnx.update(model, released)
    assert (model.a.frozen, model.b.frozen) == (False, True)
    assert jax.tree.structure(released) == jax.tree.structure(nnx.state(model))


@pytest.mark.parametrize("kind", ["array", "dynamic"])
def test_rules_reach_a_stock_variable_through_update(kind):
    model = Holder(w=nnx.LoRAParam(jnp.zeros(2)))
    w = model.w
    nnx.update(model, nnx.state(masked(kind)))
    assert model.w is w and isinstance(w, nnx.LoRAParam)
    equal(jax.grad(cubes)(model).w.raw, [3, 0])


def test_merging_plain_arrays_takes_the_rules_from_the_graphdef():
    for model in (masked(), masked("compact"), masked("hijax"), masked(constraint=POSITIVE)):
        graphdef, state = nnx.split(model)
        merged = nnx.merge(graphdef, nnx.to_pure_dict(state))
        assert jax.tree.structure(merged) == jax.tree.structure(model)
        close(merged.w[...], [1, 2])
    graphdef, state = nnx.split(masked("dynamic"))
    with pytest.raises(ValueError, match="mask is data.*nnx.update"):
        nnx.merge(graphdef, nnx.to_pure_dict(state))


def test_weights_load_into_an_abstract_model():
    model = nnx.eval_shape(lambda: masked(frozen=True))
    nnx.update(model, {"w": jnp.array([5.0, 7.0])})
    assert model.w.frozen
    equal([model.w[...], model.w.mask], [[5, 7], [T, F]])
    with pytest.raises(ValueError, match="mask is data"):
        nnx.update(nnx.eval_shape(lambda: masked("dynamic")), {"w": jnp.ones(2)})


def test_a_value_that_does_not_fit_the_mask_changes_nothing():
    model = masked()
    with pytest.raises(ValueError, match="mask"):
        nnx.update(model, nnx.state(Holder(w=nnx.Param(jnp.ones(3)))))
    equal(model.w[...], [1, 2])


def test_a_state_has_the_key_paths_of_a_stock_one():
    stock = nnx.state(Holder(w=nnx.Param(jnp.ones(2))))
    ours = nnx.state(masked(frozen=True, hook=hp.hooks.scale(2.0)))
    assert [keys for keys, _ in jax.tree.leaves_with_path(ours)] == [k for k, _ in jax.tree.leaves_with_path(stock)]


def test_the_stock_optimizer_runs():
    model = masked()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m.w.sum())(model)))
    step(model, optimizer)
    step(model, optimizer)
    close([model.w[...], model.w.mask], [[0.71, 2], [T, F]])


@pytest.mark.parametrize("options", [*list(KINDS.values())[1:], {"constraint": POSITIVE}], ids=str)
def test_the_stock_optimizer_raises_where_its_moments_would_be_wrong(options):
    model = masked(**options)
    with pytest.raises(ValueError, match="mismatch|different types"):
        nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param).update(model, nnx.state(model))


@pytest.mark.parametrize("clone", [nnx.clone, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_has_the_rules_and_is_independent(kind, clone):
    model = hp.wrap(Holder(w=nnx.LoRAParam(jnp.array([1.0, 2.0]))), mask=[T, F], **KINDS[kind])
    twin = clone(model)
    assert jax.tree.structure(twin) == jax.tree.structure(model)
    twin.w.frozen, twin.w[0] = True, 9.0
    assert not model.w.frozen
    equal([model.w[...], twin.w[...]], [[1, 2], [9, 2]])


def test_replace_and_copy_from():
    w = masked().w
    new = w.replace(raw=jnp.zeros(2), frozen=True, note="new")
    assert (new.frozen, new.note, w.frozen) == (True, "new", False)
    w.copy_from(new)
    equal([w[...], w.mask, w.trainable], [[0, 0], [T, F], [F, F]])


# treescope reads every name of NumPy, the deprecated ones too.
@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
@pytest.mark.parametrize("kind", KINDS)
def test_the_rules_are_shown(kind, capsys):
    model = masked(kind, frozen=True)
    nnx.display(model)
    for text in (capsys.readouterr().out, repr(model), repr(model.w), treescope.render_to_text(nnx.state(model))):
        assert "frozen" in text and "mask" in text and "training_rules" not in text


def test_tabulate():
    model = hp.freeze(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), "kernel")
    assert "Total Parameters: 9" in nnx.tabulate(model, jnp.ones(2))


@pytest.mark.parametrize("kind", ["array", "dynamic"])
def test_sharding_is_kept(kind):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))

    def build():
        return Holder(w=hpx.Param(jnp.ones(4), mask=[F, T, F, T], out_sharding=("x",), **KINDS[kind]))

    with jax.set_mesh(mesh):
        model, abstract = build(), nnx.eval_shape(build)
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m.w.sum())(model)))
        step(model, hpx.Optimizer(model, optax.sgd(0.1)))
        specs = nnx.get_partition_spec(nnx.state(model))
    close(model.w[...], [1, 0.9, 1, 0.9])
    assert jax.tree.structure(specs) == jax.tree.structure(nnx.state(model))
    assert {model.w.sharding.spec, abstract.w.sharding.spec, *jax.tree.leaves(specs)} == {jax.P("x")}


def test_optimizer_state_made_under_jit_is_sharded_by_the_metadata():
    @nnx.jit
    def build():
        a = hpx.Param(jnp.ones(4), mask=[F, T, F, T], out_sharding=("x",))
        model = Holder(a=a, b=hpx.Param(1.0, frozen=True), c=nnx.Param(jnp.ones(4), optimizer_sharding=("x",)))
        return hpx.Optimizer(model, optax.adam(0.1))

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        assert [x.sharding.spec for x in jax.tree.leaves(build().opt_state)] == [jax.P(), *[jax.P("x")] * 4]


@pytest.mark.filterwarnings("ignore:Variable hooks are deprecated")
def test_flax_hooks_and_overrides_still_run():
    class Doubled(nnx.Param):
        def get_value(self, **index):
            return 2 * super().get_value(**index)

    hooks = {"on_get_value": lambda _, x: 3 * x, "on_set_value": lambda _, x: x + 1}
    model = hp.freeze(Holder(a=Doubled(jnp.ones(2)), b=nnx.Param(jnp.ones(2), **hooks)))
    model.b[...] = jnp.ones(2)
    equal([model.a[...], model.a.T, model.b[...]], [[2, 2], [2, 2], [6, 6]])


def test_ref_storage_trains_under_a_trainer():
    model = hp.wrap(Holder(w=nnx.Param(jnp.ones(2))), storage="ref")
    trainer = hp.Trainer(optax.sgd(0.1), model)
    step = jax.jit(lambda: trainer.step(lambda: model.w.sum()))
    step()
    jax.jit(lambda: setattr(model.w, "mask", [T, F]))()
    step()
    close(model.w[...], [0.8, 0.9])


def test_variables_that_are_refs_are_refused():
    with pytest.raises(TypeError, match="nnx.with_vars"):
        hpx.Param(jnp.ones(2), ref=True)
    model = Holder(w=nnx.Param(jnp.ones(2), ref=True))
    with pytest.raises(TypeError, match="at 'w'.*nnx.with_vars"):
        hp.freeze(model)
    assert hp.freeze(nnx.with_vars(model, hijax=False, ref=False)).w.frozen


def test_a_bound_method_reads_when_it_is_called():
    w = hpx.Param(jnp.array([1.0, 2.0]), constraint=POSITIVE)
    total = w.sum
    w[...] = jnp.array([3.0, 4.0])
    close(total(), 7)


@pytest.mark.parametrize("stock", [nnx.Param, nnx.LoRAParam])
def test_it_goes_into_lax_functions(stock, run):
    model = hp.wrap(Holder(w=stock(jnp.array([1.0, 2.0]))), mask=[T, F], hook=hp.hooks.scale(3.0))
    value, grads = run(jax.value_and_grad(lambda m: jax.lax.dot(m.w, jax.lax.exp(m.w))))(model)
    close([value, *grads.w.raw], [np.e + 2 * np.e**2, 3 * 2 * np.e, 0])


@pytest.mark.parametrize("mode", MODES)
def test_rules_that_reach_a_stock_variable_inside_jit_come_back(mode):
    model = Holder(w=nnx.Param(jnp.array([1.0, 2.0])))
    nnx.jit(lambda model: nnx.update(model, nnx.state(masked())), **MODES[mode])(model)
    nnx.update(model, {"w": jnp.array([2.0, 3.0])})
    equal(jax.grad(cubes)(model).w.raw, [12, 0])


def test_the_backend_leaves_stock_variables_as_they_are():
    model = Holder(w=nnx.Param(jnp.ones(2)), inner=Holder(b=nnx.BatchStat(1.0)))
    nnx.update(model, nnx.state(Holder(w=nnx.Param(jnp.zeros(2), note="new"), extra=nnx.Cache(2.0))))
    assert (type(model.w), model.w.note, model.extra.get_value()) == (nnx.Param, "new", 2.0)
    assert isinstance(nnx.as_pure(nnx.state(masked()))["w"], jax.Array)


def test_update_still_serves_stock_hijax_variables():
    model = Holder(w=nnx.Param(jnp.ones(2), hijax=True))
    nnx.update(model, {"w": jnp.zeros(2)})
    equal(model.w[...], [0, 0])
