"""A frozen copy of a ref Param stays as it is, and the ways of sharing one value go on working."""

import copy
import gc

import jax
import optax
import pytest
from helpers import F, T, close, make

import hijax_params as hp


@pytest.fixture(autouse=True)
def no_policing(monkeypatch):
    monkeypatch.delattr(jax, "clear_caches")
    monkeypatch.delattr(gc, "collect")
    yield
    monkeypatch.undo()


def training():
    online = {"w": make([1.0, 1.0], "ref"), "b": make(1.0, "ref")}
    trainer = hp.Trainer(optax.sgd(0.25), online)
    return online, lambda: trainer.step(lambda: online["w"].sum() + online["b"])


@pytest.mark.parametrize(
    "hold", [hp.freeze, lambda tree: hp.wrap(tree, "w", mask=[T, F]), lambda tree: hp.freeze(copy.deepcopy(tree))]
)
def test_a_target_stays_while_a_compiled_step_trains_the_original(hold):
    online, train = training()
    train = jax.jit(train)
    train()
    target = hold(online)
    train()
    close([target["w"].value, online["w"].value], [[0.75, 0.75], [0.5, 0.5]])


def test_a_frozen_original_stays_while_its_released_copy_trains():
    target = hp.freeze({"w": make(1.0, "ref")})
    online = hp.unfreeze(target)
    hp.Trainer(optax.sgd(0.25), online).step(lambda: online["w"] * target["w"])
    close([target["w"].value, online["w"].value], [1, 0.75])


def test_a_target_stays_in_the_trainer_of_its_original():
    w = make(2.0, "ref")
    params = {"online": w, "target": hp.freeze(w)}
    hp.Trainer(optax.sgd(0.25), params).step(lambda: params["online"] * params["target"])
    close([w.value, params["target"].value], [1.5, 2])


def test_an_old_target_keeps_its_numbers_in_a_new_trainer():
    online, train = training()
    target = hp.freeze(online)
    train()
    hp.Trainer(optax.sgd(0.25), target)
    close(target["b"].value, 1)


def test_a_view_with_another_hook_follows_the_value():
    online, train = training()
    view = hp.wrap(online, hook=hp.hooks.scale(-1))
    train()
    close(view["w"].value, 0.75)


@pytest.mark.parametrize("reads_own", [False, True])
def test_two_trainers_may_divide_one_tree(reads_own, run):
    params = {"a": make(1.0, "ref"), "b": make(1.0, "ref")}
    for trainer in [hp.Trainer(optax.sgd(0.25), hp.freeze(params, name)) for name in "ba"]:
        tree = trainer.params if reads_own else params
        run(lambda trainer=trainer, tree=tree: trainer.step(lambda: tree["a"] * tree["b"]))()
    close([params["a"].value, params["b"].value], [0.75, 1 - 0.25 * 0.75])


def test_a_function_that_was_compiled_before_the_trainer_sees_a_later_release():
    original = {"w": make(1.0, "ref")}
    params = hp.freeze(original)
    read = jax.jit(lambda: params["w"].value)
    read()
    trainer = hp.Trainer(optax.sgd(0.25), params)
    params["w"].frozen = False
    trainer.step(lambda: params["w"].value)
    close([read(), params["w"].value], 0.75)


@pytest.mark.parametrize("trains_the_copy", [False, True])
def test_a_loss_that_reads_a_copy_in_the_place_of_the_trainers_param_is_refused(trains_the_copy):
    params = {"w": make([1.0, 1.0], "ref"), "b": make(1.0, "ref")}
    own, read = (params, hp.wrap(params, "w", mask=[T, F]))[:: -1 if trains_the_copy else 1]
    with pytest.raises(ValueError, match="does not read this Trainer's Param at 'w'"):
        hp.Trainer(optax.sgd(0.25), own).step(lambda: read["w"].sum() + read["b"])
    close(params["b"].value, 1)


def test_a_copy_that_is_frozen_inside_the_loss_has_the_current_value(run):
    w = make(2.0, "ref")
    trainer = hp.Trainer(optax.sgd(0.25), w)
    train = run(lambda: trainer.step(lambda: w * hp.freeze(w)))
    train(), train()
    close(w.value, 2 * 0.75**2)


def test_a_mask_that_is_set_inside_the_loss_lets_the_other_entries_train():
    w = make([1.0, 1.0], "ref")
    hp.Trainer(optax.sgd(0.25), w).step(lambda: hp.wrap(w, mask=[T, F]).sum())
    close(w.value, [0.75, 1])


def two_views():
    w = make(2.0, "ref")
    return {"a": w, "b": w.replace(hook=hp.hooks.scale(0.5))}


@pytest.mark.parametrize("reading", [lambda f: f, lambda f: lambda tree: f(hp.unwrap(tree)), hp.specialize])
def test_each_view_in_one_tree_is_read_with_its_own_rules(reading):
    tree = two_views()
    loss = reading(lambda tree: tree["a"] + 10 * tree["b"])
    hp.Trainer(optax.sgd(0.25), tree["a"]).step(lambda: loss(tree))
    close(tree["a"].value, 0.5)


@pytest.mark.parametrize(
    "change", [lambda tree: hp.wrap(tree, storage="array"), lambda tree: hp.map(lambda w: w, tree), copy.deepcopy]
)
def test_each_view_in_one_tree_keeps_its_rules(change):
    tree = change(two_views())
    assert (tree["a"].hook, tree["b"].hook) == (None, hp.hooks.scale(0.5))


@pytest.mark.parametrize(
    "use",
    [
        hp.ravel,
        lambda tree: hp.covariance(lambda p: p["a"] ** 2, tree),
        lambda tree: hp.pruning.dense_gradient(lambda p: p["a"] * p["b"], tree),
        lambda tree: hp.pruning.rewind(tree, {"a": 1.0, "b": 1.0}),
        lambda tree: hp.Trainer(optax.sgd(1.0), tree),
    ],
)
def test_what_needs_one_rule_for_each_number_refuses_two_views(use):
    with pytest.raises(ValueError, match="'a' and 'b' share one value"):
        use(two_views())
