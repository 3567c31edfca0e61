"""A subclass of Param obeys every rule, and keeps its class and its attributes."""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, equal, step

import hijax_params as hp


class Named(hp.Param):
    def __init__(self, name, value, *, unit="m", **options):
        self.name = name
        super().__init__(value, **options)
        self.unit = unit


class Slotted(Named):
    __slots__ = ("axes",)


def named(kind="array", **options):
    param = Slotted("w", jnp.array([1.0, 2.0]), **{"mask": [T, F]} | ALL_KINDS[kind] | options)
    param.axes = ("x",)
    return param


def is_named(param):
    return type(param) is Slotted and (param.name, param.unit, param.axes) == ("w", "m", ("x",))


def test_a_bare_subclass_obeys_its_flag(run):
    class P(hp.Param):
        pass

    grads = run(jax.grad(lambda ps: 3 * ps[0] + 3 * jax.lax.neg(ps[1])))([P(2.0, frozen=True), P(2.0)])
    assert [(type(grad), grad.raw) for grad in grads] == [(P, 0), (P, -3)]


@pytest.mark.parametrize("kind", KINDS)
def test_training_obeys_the_mask_and_keeps_the_class(kind):
    param, tx = named(kind, constraint=hp.constraints.custom(jnp.exp, jnp.log)), hp.optimizer(optax.sgd(1.0))
    train = jax.jit(lambda p, state: step(tx, p, state, jax.grad(lambda p: jax.nn.relu(p).sum())(p)))
    state = tx.init(param)
    for _ in range(2):  # the second call takes jit's fast path
        new, _ = train(param, state)
        assert is_named(new)
        close(new.value, [jnp.exp(-1), 2])


KEEPING = {
    "tree.map": lambda p: jax.tree.map(lambda x: x, p),
    "scan": lambda p: jax.lax.scan(lambda p, _: (p, None), p, length=2)[0],
    "vmap": lambda p: jax.vmap(lambda p, _: p, (None, 0), None)(p, jnp.ones(2)),
    "hp.map": lambda p: hp.map(jnp.abs, p),
    "freeze": lambda p: hp.freeze(p, dtype=jnp.bfloat16),
    "index": lambda p: hp.unfreeze(p, index=0),
    "storage": lambda p: hp.wrap(hp.wrap(p, storage="ref"), storage="array"),
    "partition": lambda p: hp.combine(*hp.partition(p)),
    "pruning": lambda p: hp.pruning.apply(p, [T, F]),
    "ravel": lambda p: (lambda vector, unravel: unravel(vector))(*hp.ravel(p)),
    "part": lambda p: jax.jit(lambda w: w)(hp.Derived(lambda x: -x, x=p)).parts["x"],
    "state": lambda p: hp.from_state(hp.to_state(p), like=p),
    "weights": lambda p: hp.load_weights({"w": p}, {"w": jnp.ones(2)})["w"],
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda p: pickle.loads(pickle.dumps(p)),
}


@pytest.mark.parametrize("kind", ["array", "dynamic"])
@pytest.mark.parametrize("name", KEEPING)
def test_the_class_and_the_attributes_are_kept(name, kind):
    new = KEEPING[name](named(kind))
    assert is_named(new)
    equal(new.mask, [T, F])


def test_a_trainer_trains_one():
    param = named("ref")
    hp.Trainer(optax.sgd(0.5), param).step(param.sum)
    close(param.value, [0.5, 2])
    assert is_named(hp.freeze(param))


def test_a_changed_attribute_is_seen_by_a_compiled_function():
    param, scaled = Named("w", 1.0, unit=1), jax.jit(lambda p: p * (2 if p.unit is True else p.unit))
    results = []
    for param.unit in (1, 1, 5, True):
        results.append(scaled(param))
    equal(results, [1, 1, 5, 2])
    assert repr(param) == "Named(1., dtype=float32, name='w', unit=True)"


def test_an_unhashable_attribute_is_named():
    with pytest.raises(TypeError, match="attribute 'unit' of this Named is a list.*hashable"):
        jax.grad(jnp.sum)(Named("w", 1.0, unit=["m"]))


def test_another_way_of_reading_is_refused():
    with pytest.raises(TypeError, match=r"overrides `value`.*constraint="):
        type("Doubled", (hp.Param,), {"value": property(lambda self: 2 * self.raw)})


@pytest.mark.parametrize("name", ["frozen", "mask", "bounds"])
def test_a_rule_as_a_class_attribute_is_refused_also_in_a_mixin(name):
    with pytest.raises(TypeError, match=f"overrides `{name}`.*constructor"):
        type("Buffer", (type("Mixin", (), {name: True}), hp.Param), {})


def test_equal_tuples_keep_their_own_types():
    params = jax.tree.map(lambda x: x, [Named("w", 1.0, unit=unit) for unit in [(1,), (1.0,), (True,)]])
    assert [type(p.unit[0]) for p in params] == [int, float, bool]


def test_the_loss_of_a_pruning_criterion_gets_the_subclass():
    assert hp.pruning.dense_gradient(lambda p: p * p.unit, Named("w", 1.0, unit=3))[""] == 3
