"""What a rule can do with its `apply`: other shapes, keywords and paths. Methods and static arguments."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, cycled, equal, make, raws

import hijax_params as hp

BATCH = np.array([[3.0, 4.0, 9.0], [0.3, 0.4, 1.0], [0.0, -2.0, 5.0]], "f4")


def clipped_per_example(apply, params, batch):
    def backward(dy):
        grads = jax.vmap(lambda x, dy: jax.vjp(lambda params: apply(params, x), params)[1](dy)[0])(batch, dy)
        norms = jnp.sqrt(sum(jnp.square(g).reshape(len(g), -1).sum(1) for g in grads))
        return [jnp.tensordot(1 / jnp.maximum(norms, 1), g, 1) for g in grads], None

    return apply(params, batch), backward


def doubled(apply, params, *args):
    output, vjp = jax.vjp(apply, params, *args)
    return output, lambda dy: (vjp(2 * dy)[0], *vjp(dy)[1:])


@pytest.mark.parametrize(
    ("kind", "order"), cycled(KINDS, [lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f))])
)
def test_per_example_gradients_leave_out_held_entries_and_meet_the_hook_once(kind, order):
    def loss(w):
        return hp.custom_gradient(lambda x: x @ w.value, clipped_per_example)(BATCH).sum()

    w = make([1.0, 1.0, 1.0], kind, mask=[T, T, F], hook=hp.hooks.clip(-0.5, 0.5))
    close(order(loss)(w).raw, [0.5, 0.8 + 0.4 - 1, 0])  # the first entry is 0.6 + 0.3 before the hook


@pytest.mark.parametrize("closed_over", [np.ones(3), jnp.ones(3), hp.Param(jnp.ones(3), storage="ref")], ids=type)
def test_another_shape_runs_on_the_params_that_it_is_given(closed_over):
    def rule(apply, params, batch):
        return (len(params), apply([2 * p for p in params], batch[0])), lambda _: (None, None)

    equal(hp.custom_gradient(lambda x: jnp.dot(x, closed_over), rule)(BATCH), (1, 32))


def test_a_rule_that_starts_again_keeps_no_array_alive():
    def freed():
        w = jnp.arange(100.0)

        def rule(apply, params, x):
            def one(x):
                return jax.grad(lambda x: apply(params, (x * w)[0]))(x)

            return jax.lax.map(one, x * w), lambda _: (None, None)

        hp.custom_gradient(lambda x: jnp.sum(x * w), rule)(jnp.ones(100))
        return weakref.ref(w)

    reference = freed()
    gc.collect()
    assert reference() is None


def test_keywords_of_apply_replace_those_of_the_call():
    def layer(w, x, scale):
        def fn(x, *, hard, scale):
            return scale * (jnp.sign(w * x) if hard else w * x)

        def straight_through(apply, params, x):
            assert apply.keywords["hard"] is True
            return apply(params, x), jax.vjp(lambda p, x: apply(p, x, hard=False, scale=x), params, x)[1]

        return hp.custom_gradient(fn, straight_through)(x, hard=True, scale=scale)

    y, grads = jax.jit(jax.value_and_grad(layer, (0, 1, 2)))(2.0, 3.0, 5.0)
    equal([y, *grads], [5, 9, 12, 0])  # the gradients of w x x


def test_a_parameter_that_only_another_keyword_uses_gets_its_gradient():
    def loss(params):
        def rule(apply, params, x):
            return apply(params, x), jax.vjp(lambda p, x: apply(p, x, which="b"), params, x)[1]

        def fn(x, which="a"):
            return params[which] * x + (params["c"] if which == "b" else hp.Param(params["c"], frozen=True))

        return hp.custom_gradient(fn, rule)(3.0)

    assert jax.grad(loss)({"a": 1.0, "b": 1.0, "c": 1.0}) == {"a": 0, "b": 3, "c": 1}


def test_an_inner_rule_may_use_the_outer_apply_on_other_shapes():
    def outer(apply, params, batch):
        def inner(_, __, x):
            return apply(params, x), lambda _: (None, None)

        return hp.custom_gradient(jnp.sum, inner)(batch[0]), lambda _: (None, None)

    assert hp.custom_gradient(jnp.max, outer)(BATCH.T) == 3


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_rule_tells_parameters_from_state_and_data(kind):
    tree = {"w": make([1.0, 2.0], kind, mask=[T, F]), "b": [make([3.0, 4.0], kind, hook=hp.hooks.scale(2))]}
    tree["numpy"], data = np.array([5.0, 6.0]), jnp.array([7.0, 8.0])
    state = {"mean": jax.new_ref(jnp.array([9.0, 1.0]))}

    def model(tree):
        def rule(apply, params):
            names = zip(apply.kinds, apply.paths, apply.select("b/*"), strict=True)
            return {str(name): x[0] for name, x in zip(names, params, strict=True)}, lambda _: (None,)

        def fn():
            return data * tree["w"] + tree["b"][0] + tree["numpy"] - state["mean"][...]

        return hp.custom_gradient(fn, rule, params=tree, state=state)()

    expected = {
        ("param", "w", False): 1,
        ("param", "b/0", True): 3,
        ("param", "numpy", False): 5,
        ("data", None, False): 7,
        ("state", "mean", False): 9,
    }
    assert model(tree) == jax.jit(model)(tree) == {str(name): first for name, first in expected.items()}


def only_weights(apply, params, x):
    y, vjp = jax.vjp(apply, params, x)
    return y, lambda dy: ([2 * g * chosen for g, chosen in zip(vjp(dy)[0], apply.select("w"), strict=True)], None)


class Plain:
    def __init__(self, w, b):
        self.w, self.b = w, b

    @hp.custom_gradient(rule=only_weights)
    def __call__(self, x):
        return self.w * x + self.b


class Pytree(eqx.Module):
    w: jax.Array
    b: jax.Array

    @hp.custom_gradient(rule=only_weights)
    def __call__(self, x):
        return self.w * x + self.b

    @hp.custom_gradient(rule=lambda apply, params, self, x: (apply(params, self, x), lambda dy: (None, self, None)))
    def as_argument(self, x):
        return self.w * x + self.b

    def bare(self, x):
        return self.w * x + self.b


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda w, b: Plain(w, b)(3.0), [6, 0]),
        (lambda w, b: Pytree(w, b)(3.0), [6, 0]),
        (lambda w, b: hp.custom_gradient(Pytree(w, b).bare, only_weights)(3.0), [6, 0]),
        (lambda w, b: Pytree(w, b).as_argument(3.0), [2, 5]),
    ],
    ids=["object", "pytree", "bound", "self in the rule"],
)
def test_it_decorates_a_method(call, expected):
    y, grads = jax.value_and_grad(call, (0, 1))(hp.Param(2.0), 5.0)
    equal([y, *raws(grads)], [11, *expected])


@pytest.mark.parametrize(("flag", "expected"), [(True, 18), (False, 60)])
def test_a_flag_serves_in_an_if_and_as_an_array(flag, expected):
    def loss(w):
        def fn(x, is_training):
            return jnp.where(~is_training, 10, 1) * (w * x * x if is_training else w * x)

        return hp.custom_gradient(fn, doubled)(3.0, flag)

    assert jax.jit(jax.grad(loss))(1.0) == expected


def test_a_rule_may_flip_a_flag():
    def rule(apply, params, x, hard):
        return apply(params, x, hard), lambda dy: (*jax.vjp(lambda p, x: apply(p, x, False), params, x)[1](dy), None)

    rounded = hp.custom_gradient(lambda x, hard: jnp.round(x) if hard else x * x, rule)
    equal(jax.value_and_grad(rounded)(1.25, True), (1, 2.5))


def test_static_arguments_go_to_the_function_alone():
    def rule(apply, params, x):
        assert apply.static == ("sin", 2)
        return jax.vjp(apply, params, x)

    fn = hp.custom_gradient(lambda name, x, n: sum([getattr(jnp, name)(x)] * n), rule, static_argnums=(0, 2))
    assert jax.grad(fn, 1)("sin", 0.0, 2) == 2


def test_mistakes_are_explained():
    kept = []

    def using(use):
        return lambda apply, params, x: (use(apply, params, x), (x, lambda dy: (None, dy)))[1]

    for use, options, message in [
        (lambda apply, params, x: apply.paths, {}, r"custom_gradient\(fn, rule, params=tree\)"),
        (lambda apply, params, x: apply.select("v"), {"params": {"w": 1.0}}, "'v' matches no parameter"),
        (lambda apply, params, x: apply(params, x, f=lambda x: x), {}, "Make that object outside the rule"),
        (lambda apply, params, x: apply(params, "x"), {}, "holds a str"),
        (None, {"static_argnums": "x"}, "must be positions"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hp.custom_gradient(lambda x, f=jnp.sin: f(x), using(use), **options)(1.0)
    hp.custom_gradient(jnp.sin, using(lambda apply, *_: kept.append(apply)))(1.0)
    with pytest.raises(TypeError, match="only while its rule runs"):
        kept[0]([], BATCH)
