"""A Trainer never moves what another Param holds, and sharing a value goes on working where nothing is held."""

import copy

import jax
import optax
import pytest
from helpers import F, T, close, make

import hijax_params as hp


@pytest.fixture
def clears(monkeypatch):
    """Counts the times that compiled programs are dropped. Only `clears.steps` are: the suite needs the rest."""

    def clear():
        clear.count += 1
        for step in clear.steps:
            step.clear_cache()

    clear.count, clear.steps = 0, []
    monkeypatch.setattr(jax, "clear_caches", clear)
    return clear


def training(**options):
    online = {"w": make([1.0, 1.0], "ref", **options), "b": make(1.0, "ref")}
    trainer = hp.Trainer(optax.sgd(0.25), online)
    return online, lambda: trainer.step(lambda: online["w"].sum() + online["b"])


@pytest.mark.parametrize("hold", [hp.freeze, lambda tree: hp.wrap(tree, "w", mask=[T, F])])
def test_a_step_refuses_to_move_a_target(hold, run):
    online, train = training()
    target = hold(online)
    with pytest.raises(ValueError, match=r"would move '[wb]'.*hp.freeze\(copy.deepcopy\(params\)\)"):
        run(train)()
    close(target["w"].value, 1)
    target = hp.freeze(copy.deepcopy(online))
    run(train)()
    close([target["w"].value, online["w"].value], [[1, 1], [0.75, 0.75]])


def test_so_does_a_step_that_was_compiled_earlier(clears):
    online, train = training()
    clears.steps = [train := jax.jit(train)]
    train()
    target = hp.freeze(online)
    with pytest.raises(ValueError, match="would move"):
        train()
    close(target["w"].value, 0.75)
    del target
    train()
    close(online["w"].value, 0.5)
    assert clears.count == 1


def test_a_release_that_would_move_a_target_is_noticed(clears):
    online, train = training(frozen=True)
    clears.steps = [train := jax.jit(train)]
    train()
    target = hp.freeze(online, "w")
    train()
    assert clears.count == 0
    online["w"].frozen = False
    with pytest.raises(ValueError, match="would move 'w'"):
        train()
    close(target["w"].value, 1)


def test_a_view_that_holds_nothing_follows_the_value(clears):
    online, train = training()
    train = jax.jit(train)
    train()
    view = hp.wrap(online, hook=hp.hooks.scale(-1))
    train()
    close(view["w"].value, 0.5)
    assert clears.count == 0


def test_two_trainers_may_divide_one_tree():
    params = hp.freeze({"a": make(1.0, "ref"), "b": make(1.0, "ref")})
    trainers = [hp.Trainer(optax.sgd(0.25), hp.unfreeze(params, name)) for name in "ab"]
    for trainer in trainers:
        trainer.step(lambda p: p["a"] * p["b"], trainer.params)
    close([params["a"].value, params["b"].value], [0.75, 1 - 0.25 * 0.75])


def test_a_view_that_is_frozen_inside_the_loss_follows_the_value(run):
    w = make(2.0, "ref")
    trainer = hp.Trainer(optax.sgd(0.25), w)
    train = run(lambda: trainer.step(lambda: w * hp.freeze(w)))
    train(), train()
    close(w.value, 2 * 0.75**2)


def two_views():
    w = make(2.0, "ref")
    return {"a": w, "b": hp.freeze(w)}


@pytest.mark.parametrize("reading", [lambda f: f, lambda f: lambda tree: f(hp.unwrap(tree)), hp.specialize])
def test_each_view_in_one_tree_is_read_with_its_own_flag(reading):
    w = make(2.0, "ref")
    loss = reading(lambda tree: tree["a"] + 10 * tree["b"])
    hp.Trainer(optax.sgd(1.0), w).step(lambda: loss({"a": w, "b": hp.freeze(w)}))
    close(w.value, 1)


@pytest.mark.parametrize(
    "change", [lambda tree: hp.wrap(tree, storage="array"), lambda tree: hp.map(lambda w: w, tree), copy.deepcopy]
)
def test_each_view_in_one_tree_keeps_its_flag(change):
    tree = change(two_views())
    assert (tree["a"].frozen, tree["b"].frozen) == (False, True)


def test_a_change_to_one_view_leaves_the_other():
    tree = hp.wrap(two_views(), "b", hook=hp.hooks.scale(-1))
    assert tree["a"].hook is None and tree["b"].hook is not None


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
