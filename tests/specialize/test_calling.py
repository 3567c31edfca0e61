"""`specialize` as a transform: its arguments and results, its place among JAX's transforms, and `explain`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, close, equal, make, pairwise
from specialize_helpers import adapted, assert_trees_close, compact, explanation, normal, quantized, unwrapping

import hijax_params as hp

X = normal(3, 4)


def loss(params, x):
    return jnp.sum(jnp.tanh(x @ params["w"] + params["bias"]))


@pytest.fixture(scope="module")
def params():
    return adapted({"w": quantized(normal(4, 6)), "bias": normal(6)}, "w")


def test_what_is_not_a_weight_passes_through_both_ways(params):
    marker = object()

    def fn(name, count, *, train, params, other):
        assert isinstance(params["w"], jax.Array)
        assert isinstance(other, np.ndarray)
        return {"y": X[:count] @ params[name] if train else None, "w": params["w"], "static": (marker, "text", 3)}

    result = hp.specialize(fn)("w", 2, train=True, params=params, other=np.ones(2))
    assert result["static"] == (marker, "text", 3)
    close(result["y"], X[:2] @ params["w"].value)
    close(result["w"], params["w"].value)


@pytest.mark.parametrize(
    "gradient",
    [
        lambda f: jax.grad(hp.specialize(f)),
        lambda f: jax.jit(jax.grad(hp.specialize(f))),
        lambda f: jax.grad(jax.jit(hp.specialize(f))),
        lambda f: jax.grad(hp.specialize(jax.jit(f))),
        lambda f: jax.jit(jax.grad(jax.checkpoint(hp.specialize(hp.specialize(f))))),
    ],
    ids=["eager", "jit outside", "jit between", "jit inside", "twice"],
)
def test_it_composes_with_jit(gradient, params):
    with jax.checking_leaks():
        assert_trees_close(gradient(loss)(params, X), jax.jit(jax.grad(unwrapping(loss)))(params, X))


def test_a_jitted_step_traces_once_and_learns(params):
    traces, tx = [], hp.optimizer(optax.sgd(0.1))

    @hp.specialize
    def counted(params, x):
        traces.append(None)
        return loss(params, x)

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(counted)(params, X)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, values = tx.init(params), []
    for _ in range(3):
        params, state, value = step(params, state)
        values.append(float(value))
    assert len(traces) == 1
    assert values[0] > values[1] > values[2]


def test_what_the_function_closes_over_has_its_derivative(params):
    def outer(wrap):
        return jax.jit(jax.grad(lambda x: wrap(lambda params: loss(params, x))(params)))(X)

    close(outer(hp.specialize), outer(unwrapping))


@pytest.mark.parametrize(("kind", "frozen", "run"), pairwise(ALL_KINDS, [False, True], [lambda f: f, jax.jit]))
def test_every_storage_is_read(kind, frozen, run):
    w = make(normal(4, 6), kind, mask=np.arange(4)[:, None] > 1, frozen=frozen)
    gradient = jax.grad(hp.specialize(lambda w, x: jnp.sum(x @ w)), 1)
    close(run(gradient)(w, X)[0], normal(4, 6).sum(1))


def test_it_keeps_the_functions_name_and_can_be_a_method(params):
    class Model:
        @hp.specialize
        def total(self, params, name):
            """Sums."""
            return params[name].sum()

    assert (Model.total.__name__, Model.total.__doc__) == ("total", "Sums.")
    close(jax.jit(Model().total, static_argnames="name")(params, "bias"), normal(6).sum())


def test_a_tree_in_the_place_of_the_function_is_refused(params):
    with pytest.raises(TypeError, match=r"got a dict\. Write hp\.specialize\(loss\)\(params, batch\)"):
        hp.specialize(params)


def test_explain_names_each_weight_and_the_line_that_fell_back(params):
    def penalized(params, x):
        return loss(params, x) + jnp.sum(params["table"][:, :2] ** 2) + params["table"][np.array([1, 2])].sum()

    tree = params | {"table": compact(normal(5, 3), [4]), "unused": hp.Param(1.0, frozen=True)}
    line = penalized.__code__.co_firstlineno + 1
    text = explanation(penalized, tree, X)
    assert text.splitlines() == [
        f"table   compact; cheap in lookup; DENSE [5, 2] at integer_pow (test_calling.py:{line})",
        "unused  frozen",
        "w       adapter; cheap in dot_general",
    ]
    assert explanation(penalized, *jax.eval_shape(lambda: (tree, X))) == text


def test_explain_tells_arguments_apart_and_has_no_side_effect(params):
    calls = jax.new_ref(0)

    def both(student, teacher):
        calls[...] += 1
        return loss(student, X) - loss(teacher, X)

    assert re.findall(r"^\S+", explanation(both, params, hp.freeze(params)), re.MULTILINE) == ["0/w", "1/bias", "1/w"]
    assert explanation(both, *hp.unwrap((params, params))).startswith("Nothing to specialize")
    equal(calls[...], 0)
