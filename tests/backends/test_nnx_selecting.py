"""NNX's filters as `where`, the user's own kinds of variable, and the state of an unwrapped model."""

import pickle
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import IS_LONG, F, T, close, equal
from test_nnx import MODES, Holder, cubes

import hijax_params as hp
import hijax_params.nnx as hpx

A = TypeVar("A")


class Parameter(hpx.Param[A]):
    def doubled(self):
        return 2 * self[...]


class Coefficient(nnx.Variable):
    pass


def frozen_paths(tree):
    return {row.path for row in hp.summary(tree).rows if row.held}


def blocks():
    def block(**metadata):
        return Holder(w=nnx.Param(jnp.ones(2), **metadata), a=nnx.LoRAParam(1.0), mean=nnx.BatchStat(1.0))

    return Holder(attn=block(tag="mine"), attn_out=block(), layers=nnx.List([block(), block()]), rngs=nnx.Rngs(0))


FILTERS = [
    nnx.Param,
    nnx.LoRAParam,
    nnx.Not(nnx.LoRAParam),
    nnx.PathContains("attn"),
    nnx.PathContains(1),
    nnx.WithTag("mine"),
    nnx.All(nnx.Param, nnx.Not(nnx.PathContains("layers"))),
    nnx.Any("mine", lambda path, _: path[-1] == "a"),
    (nnx.LoRAParam, nnx.Cache, nnx.PathContains("attn_out")),
    ...,
]


@pytest.mark.parametrize("where", FILTERS, ids=range(len(FILTERS)))
def test_a_filter_selects_what_nnx_selects(where):
    selected = nnx.to_flat_state(nnx.state(blocks(), nnx.All(nnx.Param, where)))
    expected = {"/".join(map(str, path)) for path, _ in selected}
    for tree in (blocks(), nnx.state(blocks()), hp.wrap(blocks())):
        assert frozen_paths(hp.freeze(tree, where)) == expected
    assert type(hp.freeze(blocks(), where).attn.mean) is nnx.BatchStat


def test_all_but_the_adapters_can_be_frozen():
    model = hp.freeze(
        nnx.eval_shape(lambda: nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0))), nnx.Not(nnx.LoRAParam)
    )
    assert hp.summary(model).trainable == 32


def test_a_filter_that_selects_no_parameter_is_an_error():
    for where in (nnx.BatchStat, nnx.PathContains("att")):
        with pytest.raises(ValueError, match="no parameter"):
            hp.freeze(blocks(), where)


def test_a_subclass_keeps_its_class_and_its_rules():
    model = Holder(w=Parameter[jax.Array](jnp.array([1.0, 2.0]), mask=[T, F]), b=hpx.Param(1.0))
    model = pickle.loads(pickle.dumps(hp.freeze(model, nnx.Not(Parameter))))
    grads = nnx.jit(nnx.grad(lambda model: jax.lax.dot(model.w, model.w.doubled()) + model.b))(model)
    assert type(grads["w"]) is type(hp.unwrap(model).w) is Parameter
    equal([*grads["w"].raw, grads["b"].raw], [4, 0, 0])


def test_a_variable_of_the_users_own_kind_takes_rules_from_a_filter():
    stock = Holder(c=Coefficient(jnp.array([1.0, 2.0])), count=Coefficient(jnp.array(0)))
    with pytest.raises(ValueError, match=r"hp.wrap\(tree, Coefficient\)"):
        hp.ravel(stock)
    model = pickle.loads(pickle.dumps(hp.wrap(stock, Coefficient, mask=[F, T])))
    assert isinstance(model.c, Coefficient) and not isinstance(model.c, nnx.Param) and hp.is_param(model.c)
    equal(hp.ravel(model)[0], [2])

    grads = nnx.grad(cubes, argnums=nnx.DiffState(0, nnx.PathContains("c")))(model)
    hpx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.PathContains("c")).update(model, grads)
    close([grads["c"].raw, model.c[...]], [[0, 12], [1, 1.8]])
    assert jax.tree.structure(hp.unwrap(model)) == jax.tree.structure(stock)


def test_only_a_filter_makes_a_parameter_of_the_users_own_kind():
    model = hp.freeze(Holder(c=Coefficient(1.0), w=nnx.Param(1.0)))
    assert type(model.c) is Coefficient and hp.summary(model).total == 1


def noisy():
    return nnx.Sequential(nnx.BatchNorm(16, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize("mode", MODES if IS_LONG else ["graph", "tree"])
def test_an_unwrapped_model_advances_the_state_of_the_model(mode):
    x = np.arange(32.0, dtype=np.float32).reshape(2, 16)
    model, stock = hp.freeze(noisy(), "*/scale"), noisy()
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest):
        y = hp.unwrap(nnx.merge(graphdef, params, rest))(x)
        return y.sum(), y

    gradient = nnx.grad(loss, has_aux=True, **MODES[mode])
    stock_call, jitted = nnx.jit(lambda stock: stock(x)), nnx.jit(gradient, **MODES[mode])
    for call in (gradient if IS_LONG else jitted, jitted):
        grads, y = call(params, rest)
        close(y, stock_call(stock))
        equal(grads["layers"][0]["scale"].raw, 0)
    close(model.layers[0].mean[...], stock.layers[0].mean[...])
    assert model.layers[1].rngs.count[...] == 2


@pytest.mark.parametrize("where", [nnx.Not(nnx.LoRAParam), nnx.WithTag("mine")], ids=["class", "tag"])
def test_labels_take_filters_under_the_optimizer(where):
    model = Holder(w=hpx.Param(1.0, tag="mine"), a=nnx.LoRAParam(1.0), late=hpx.Param(1.0, frozen=True, tag="mine"))
    tx = optax.multi_transform({T: optax.sgd(0.5), F: optax.sgd(0.25)}, hp.labels({where: T}, default=F))
    optimizer = hpx.Optimizer(model, tx)
    model.late.frozen = False
    nnx.jit(lambda model, optimizer: optimizer.update(model, dict.fromkeys(["w", "a", "late"], 1.0)))(model, optimizer)
    equal([model.w[...], model.a[...], model.late[...]], [0.5, 0.75, 0.5])


# A variable with a flag of its own


class Nuisance(nnx.Variable):
    """As evermore's parameters are made."""

    def __init__(self, value, frozen=False):
        super().__init__(jnp.array(value))
        self.set_metadata(frozen=frozen)


def flagged_param(value, frozen=False):
    return nnx.Param(jnp.array(value), frozen=frozen)


def flags_of(variable):
    return {variable.frozen, variable.get_metadata("frozen"), hp.unwrap(variable).frozen}


@pytest.mark.parametrize(("make", "where"), [(Nuisance, Nuisance), (flagged_param, None)])
def test_wrap_takes_over_a_flag_in_the_metadata(make, where):
    model = hp.wrap({"fixed": make(2.0, frozen=True), "free": make(3.0)}, where, bounds=(0, 5))
    grads = jax.grad(lambda model: model["fixed"] * model["free"])(model)
    equal([grads["fixed"].raw, grads["free"].raw], [0, 2])
    assert (flags_of(model["fixed"]), flags_of(model["free"])) == ({True}, {False})
    assert hp.ravel(model)[0].tolist() == [3]


def assigned(variable, flag):
    variable.frozen = flag


def updated(variable, flag):
    nnx.update(variable, hp.wrap(variable, frozen=flag))
    nnx.update(variable, Nuisance(7.0, frozen=not flag))  # just weights


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        assigned,
        nnx.jit(assigned, static_argnums=1),
        updated,
        lambda variable, flag: variable.set_metadata(frozen=flag),
        lambda variable, flag: variable.replace(frozen=flag),
        lambda variable, flag: (hp.freeze if flag else hp.unfreeze)(variable),
        lambda variable, flag: hp.wrap(Nuisance(1.0, frozen=not flag), Nuisance, frozen=flag),
    ],
    ids=["assignment", "in jit", "update", "set_metadata", "replace", "tree function", "option"],
)
def test_the_metadata_follows_the_rule(change, flag):
    variable = hp.wrap(Nuisance(1.0, frozen=not flag), Nuisance)
    changed = change(variable, flag)
    variable = variable if changed is None else changed
    assert flags_of(variable) == {flag}
    assert jax.grad(lambda variable: 1 * variable)(variable).raw == (not flag)


def test_a_flag_that_can_change_unseen_has_no_copy_in_the_metadata():
    variable = hp.wrap(Nuisance(1.0, frozen=True), Nuisance, storage="ref")
    assert variable.frozen and not variable.has_metadata("frozen")
