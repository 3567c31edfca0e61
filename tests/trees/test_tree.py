"""The tree functions: paths, selection, and what they leave alone."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, F, T, close, equal, make

import hijax_params as hp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Block:
    kernel: jax.Array


class Head(NamedTuple):
    bias: jax.Array


def tree():
    return {
        "encoder": [Block(jnp.ones((2, 2))), {"scale": hp.Param(jnp.ones(2), mask=[T, F])}],
        "head": Head(np.zeros(3, np.float32)),
        "other": {"step": 3, "ids": jnp.arange(2), "key": jax.random.key(0), "name": "net", "fn": jnp.tanh, "no": None},
    }


def frozen_paths(tree):
    return [row.path for row in hp.summary(tree).rows if "frozen" in row.rules]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, ["encoder/0/kernel", "encoder/1/scale", "head/bias"]),
        ("encoder/*", ["encoder/0/kernel", "encoder/1/scale"]),
        (["*kernel", "head/bias"], ["encoder/0/kernel", "head/bias"]),
        (lambda path, leaf: leaf.ndim == 1 and "head" not in path, ["encoder/1/scale"]),
    ],
)
def test_where_selects(where, expected):
    assert frozen_paths(hp.freeze(tree(), where)) == expected


def test_the_rest_is_left_alone():
    old = tree()
    new = hp.unfreeze(hp.freeze(old))
    assert all(new["other"][name] is leaf for name, leaf in old["other"].items())
    equal(new["encoder"][1]["scale"].mask, [T, F])
    assert not hp.is_param(hp.freeze(old, "head/*")["encoder"][0].kernel)


@pytest.mark.parametrize(
    "function", [lambda t: hp.freeze(t, "head/*"), lambda t: hp.partition(t)[0], lambda t: hp.combine(*hp.partition(t))]
)
def test_the_result_is_a_new_tree(function):
    old = tree()
    function(old)["encoder"][1]["scale"].frozen = True
    assert frozen_paths(old) == []


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("encodr/*", "'encodr/\\*' matches no parameter. The nearest paths are 'encoder/"),
        (["head/*", "typo"], "'typo' matches no parameter"),
        ("kernel", "try '\\*/kernel'"),
        ("other/ids", "matches no parameter"),
        (lambda path, leaf: False, "selects nothing"),
        ([], "empty list"),
        (True, "must be None, a glob"),
    ],
)
def test_a_where_that_matches_nothing_raises(where, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hp.freeze(tree(), where)


def test_a_path_with_brackets_matches_itself():
    assert frozen_paths(hp.freeze({"w[0]": 1.0, "b": 1.0}, "w[0]")) == ["w[0]"]


def test_a_single_param_is_a_tree():
    p = hp.freeze(jnp.ones(2))
    assert p.frozen
    assert hp.partition(p)[0] is None
    assert hp.combine(*hp.partition(p)).frozen
    assert isinstance(hp.unwrap(p), jax.Array)
    assert hp.summary(p).held == 2


def test_partition_gives_jax_grad_what_it_accepts():
    trainable, frozen = hp.partition(hp.freeze(tree(), "*kernel"))

    def loss(trainable):
        whole = hp.combine(trainable, frozen)
        assert whole["other"]["name"] == "net"
        return jnp.sum(whole["encoder"][0].kernel @ whole["encoder"][1]["scale"])

    grads = jax.grad(loss)(trainable)
    assert grads["encoder"][0].kernel is None
    equal(grads["encoder"][1]["scale"].raw, [2, 0])
    with pytest.raises(ValueError, match="both trees have a value at 'encoder/1/scale'"):
        hp.combine(trainable, trainable | {"encoder": [Block(None), trainable["encoder"][1]]})


def test_the_floats_of_an_equinox_module_are_settings():
    frozen = hp.freeze({"dropout": eqx.nn.Dropout(0.5), "scale": 0.5})
    assert type(frozen["dropout"].p) is float
    assert frozen["scale"].frozen


def test_equinox_modules_run_with_params_in_them():
    plain = eqx.nn.MLP(2, "scalar", 3, 1, activation=jnp.tanh, key=jax.random.key(0))
    grad = eqx.filter_jit(eqx.filter_grad(lambda model: model(jnp.ones(2))))
    ours, theirs = grad(hp.freeze(plain, "layers/0/*")), grad(plain)
    equal(ours.layers[0].weight.raw, 0)
    close(ours.layers[1].weight, theirs.layers[1].weight)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_ravel_has_only_the_trainable_entries(kind):
    params = {
        "a": make([[1.0, 2.0], [3.0, 4.0]], kind, mask=[F, T]),
        "b": make(5.0, kind, frozen=True),
        "c": jnp.array([6.0], jnp.bfloat16),
        "n": 7,
    }
    vector, unravel = hp.ravel(params)
    equal(vector, [2, 4, 6])
    assert unravel.entries == [("a", (0, 1)), ("a", (1, 1)), ("c", (0,))]
    new = unravel(np.array([20.0, 40.0, 60.0]))
    equal(new["a"].value, [[1, 20], [3, 40]])
    assert (new["b"].value, new["b"].frozen, new["c"].dtype, new["n"]) == (5, True, jnp.bfloat16, 7)
    equal(jax.jit(jax.grad(lambda v: jnp.sum(unravel(v)["a"] ** 2)))(vector), [4, 8, 0])
    with pytest.raises(ValueError, match="has 3 trainable entries"):
        unravel(jnp.ones(4))


def test_ravel_of_nothing():
    vector, unravel = hp.ravel(hp.freeze({"a": 1.0}))
    assert vector.shape == (0,)
    assert unravel(vector)["a"].value == 1
    assert hp.ravel({})[1](jnp.zeros(0)) == {}


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_summary_counts(kind):
    params = {"a": make([[0.0, 0.0, 1.0], [0.0, 2.0, 0.0]], kind, mask=[T, F, F]), "b": make(0.0, kind, frozen=True)}
    counts = hp.summary({**params, "c": jnp.zeros(2), "step": 1})
    assert (counts.total, counts.trainable, counts.held, counts.pruned) == (9, 4, 5, 2)


def test_summary_stays_short_and_shows_what_is_frozen():
    layers = [{name: np.ones(2, np.float32) for name in ("q", "k", "v", "<o>")} for _ in range(250)]
    summary = hp.summary(hp.freeze({"layers": layers}, "layers/?/*"))
    lines = [line.split() for line in str(summary).splitlines()]
    assert len(lines) == 8 + 4
    assert ["layers/*/q", "(x10)", "[0-9]", "2", "float32", "frozen", "20", "0", "20", "0", "80"] in lines
    assert lines[-1] == ["total", "2,000", "1,920", "80", "0", "8,000"]
    assert len(summary.table(max_rows=None).splitlines()) == 1000 + 4
    assert "&lt;o&gt; (x240)" in summary._repr_html_()
    unrelated = hp.summary({"x" * i: 1.0 for i in range(1, 100)})
    assert "... (60 more)" in str(unrelated)


@pytest.mark.parametrize("name", ["frozen", "mask"])
def test_a_rule_assigned_to_a_bare_array_is_an_error(name):
    params = {"a": {"w": jnp.ones(2) + 1}}
    setattr(params["a"]["w"], name, True)
    with pytest.raises(TypeError, match=f"at 'a/w': `.{name}` was assigned on a bare array.*hp.freeze"):
        hp.summary(params)
    delattr(params["a"]["w"], name)
    assert hp.summary(params).trainable == 2


def test_ravel_keeps_explicit_sharding():
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        w = hp.Param(jax.device_put(np.arange(4, dtype=np.float32), jax.P("x")), mask=[T, F, T, T])
        vector, unravel = hp.ravel(w)
        new = unravel(vector + 10).value
    equal(new, [10, 1, 12, 13])
    assert new.sharding.spec == jax.P("x")
