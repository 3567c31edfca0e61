"""custom_gradient: the rule decides the gradient, and the Params' own rules still hold."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KINDS, F, T, close, equal, make, raws

import hijax_params as hp

ORDERS = {"grad": jax.grad, "jit_grad": lambda f: jax.jit(jax.grad(f)), "grad_jit": lambda f: jax.grad(jax.jit(f))}
X = np.array([3.0, 4.0], np.float32)


def in_both_orders(loss, x):
    """The gradient with jit outside the derivative, and with jit inside it. One compilation serves both."""
    return jax.jit(lambda x: [raws(jax.grad(f)(x)) for f in (loss, jax.jit(loss))])(x)


def changing(change):
    """The rule that applies `change` to the true gradient of the params."""

    def rule(apply, params, *args):
        output, vjp = jax.vjp(apply, params, *args)

        def backward(cotangent):
            d_params, *d_args = vjp(cotangent)
            return change(d_params), *d_args

        return output, backward

    return rule


doubled = changing(lambda d_params: jax.tree.map(lambda g: 2 * g, d_params))


def constant(apply, params, *args):
    """Never differentiates `apply`, so no rule inside it can help."""
    return apply(params, *args), lambda _: (jax.tree.map(jnp.ones_like, params), *[None] * len(args))


def early(apply, params, *args):
    """Computes the true gradient of a scalar in the forward pass, in two halves."""
    output, vjp = jax.vjp(apply, params, *args)
    gradient = jax.tree.map(jnp.add, vjp(0.5), vjp(0.5))
    return output, lambda cotangent: jax.tree.map(lambda g: cotangent * g, gradient)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("frozen", "expected"), [(False, 6), (True, 0)])
def test_the_rule_doubles_the_gradient_of_a_parameter(order, frozen, expected):
    def model(inputs):
        w, x = inputs
        return hp.custom_gradient(lambda x: w * x, doubled)(x)

    dw, dx = ORDERS[order](model)((hp.Param(2.0, frozen=frozen), 3.0))
    assert (dw.raw, dx) == (expected, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_held_entries_get_zero_whatever_the_rule_returns(kind):
    def read_twice(w):
        return hp.custom_gradient(lambda x: jnp.dot(w, x) + jnp.sum(w * x), constant)(X)

    def loss(inputs):
        given, before, inside, frozen = inputs
        return (
            read_twice(given)
            + read_twice(make(before, kind, mask=[T, F]))
            + hp.custom_gradient(lambda x: make(inside, kind, mask=[F, T]) @ x, constant)(X)
            + hp.custom_gradient(lambda x: make(frozen, kind, frozen=True) @ x, constant)(X)
        )

    inputs = (make([1.0, 2.0], kind, mask=[T, F]), X, X, X)
    equal(in_both_orders(loss, inputs), [[[1, 0], [1, 0], [0, 1], [0, 0]]] * 2)


@pytest.mark.parametrize(
    "within",
    [
        lambda read: jax.jit(read)(X),
        lambda read: jax.checkpoint(read)(X),
        lambda read: jax.lax.scan(lambda x, _: (read(x), None), X, length=2)[0],
        lambda read: jax.lax.cond(X[0] > 0, read, jnp.sin, X),
        lambda read: jax.lax.while_loop(lambda x: x[0] < 9, read, X),
    ],
    ids=["jit", "checkpoint", "scan", "cond", "while"],
)
def test_a_mask_is_found_inside_control_flow(within):
    def loss(w):
        return hp.custom_gradient(lambda: within(lambda x: hp.Param(w, mask=[T, F]) * x).sum(), constant)()

    equal(jax.jit(jax.grad(loss))(X), [1, 0])


def test_an_entry_trains_if_any_use_of_it_does():
    def loss(w):
        def fn():
            return jnp.sum(hp.Param(w, mask=[T, F, F]) + hp.Param(w, mask=[F, T, F]))

        def also_bare():
            return jnp.sum(hp.Param(w, frozen=True) + w)

        return hp.custom_gradient(fn, constant)() + hp.custom_gradient(also_bare, constant)()

    equal(jax.jit(jax.grad(loss))(jnp.ones(3)), [2, 2, 1])


@pytest.mark.parametrize("kind", KINDS)
def test_the_rule_sees_no_gradient_at_held_entries(kind):
    normalized = changing(lambda d_params: jax.tree.map(lambda g: g / optax.tree.norm(d_params), d_params))
    gradient = jax.jit(jax.grad(lambda w: hp.custom_gradient(lambda x: w.value @ x, normalized)(X)))
    close(gradient(make([1.0, 2.0], kind, mask=[T, F])).raw, [1, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_runs_once_for_each_read_on_the_total_cotangent(kind):
    def loss(w):
        def fn(x):
            return jax.jit(lambda w: w @ x)(w) + jax.checkpoint(lambda x: jnp.sum(w * x))(x)

        return 0.5 * hp.custom_gradient(fn, early)(jnp.array([1.6, 8.0, 1.0]))

    w = make([1.0, 1.0, 1.0], kind, mask=[T, T, F], hook=hp.hooks.clip(-1, 1))
    close(in_both_orders(loss, w), [[2 * 0.8, 2 * 1, 0]] * 2)


def test_a_hook_acts_on_the_value_and_sees_no_held_entry():
    w = hp.Param(np.log([2.0, 2.0]), mask=[T, F], hook=hp.hooks.clip_norm(0.5), constraint=hp.constraints.positive())
    gradient = jax.jit(jax.grad(lambda w: hp.custom_gradient(lambda: w.sum(), constant)()))(w)
    close(gradient.raw, [0.5 * 0.5, 0])  # the clipped 1, times the slope of softplus


def test_a_bare_hijax_leaf_keeps_its_rules():
    (leaf,) = jax.tree.leaves(make([1.0, 2.0], "hijax", mask=[T, F], hook=hp.hooks.scale(3)))
    equal(jax.jit(jax.grad(lambda w: hp.custom_gradient(lambda x: jnp.sum(w * x), constant)(X)))(leaf), [3, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_param_may_be_an_argument(kind):
    loss = hp.custom_gradient(lambda w, x: w.value @ x, early)
    equal(jax.jit(jax.grad(loss))(make([1.0, 2.0], kind, mask=[T, F]), X).raw, [3, 0])


def test_ref_params_train_and_an_assignment_happens_once(run):
    w = make([1.0, 2.0], "ref", mask=[T, F], hook=hp.hooks.clip(-5, 5))
    calls = hp.Param(0.0, storage="ref")

    def layer(x):
        calls.value += 1
        return w @ x

    def rule(apply, params, x):
        apply(params, x)
        return doubled(apply, params, x)

    trainer = hp.Trainer(optax.sgd(0.1), w)
    close(run(lambda: trainer.step(hp.custom_gradient(layer, rule), X))(), 11)
    close(w.value, [0.5, 2])
    assert calls.value == 1


def test_integers_and_keys_stay_out_of_params():
    key, seen = jax.random.key(0), []

    def rule(apply, params, *args):
        seen.extend(x.shape for x in params)
        return doubled(apply, params, *args)

    def loss(inputs):
        w, x = inputs
        ids, folded = jnp.argsort(-x), jax.random.fold_in(key, x[0].astype(int))

        def fn(count):
            return {"y": count * w[ids] @ jax.random.normal(folded, (2,)), "ids": ids}

        return hp.custom_gradient(fn, rule)(5)["y"]

    for dw, _ in in_both_orders(loss, (make([1.0, 2.0], "dynamic"), X)):
        close(dw, 10 * jax.random.normal(jax.random.fold_in(key, 3), (2,))[::-1])
    assert seen == [(2,), (2,)]


def product(w, x):
    return hp.custom_gradient(lambda x: w * x, doubled)(x)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda w: jax.vmap(product, (None, 0))(w, X).sum(), 2 * 7),
        (lambda w: jax.vmap(product)(w * X, X).sum(), 2 * 25),
        (lambda w: jax.lax.scan(lambda x, _: (product(w, x), None), 3.0, length=2)[0], 2 * 12),
        (lambda w: jax.checkpoint(product)(w, 3.0), 2 * 3),
        (lambda w: hp.custom_gradient(lambda x: product(w, x), doubled)(3.0), 4 * 3),
    ],
    ids=["vmap_args", "vmap_params", "scan", "checkpoint", "nested"],
)
def test_the_rule_holds_under_transforms(loss, expected):
    close(in_both_orders(loss, hp.Param(2.0)), [expected] * 2)


def test_the_rule_holds_under_shard_map():
    mesh, spec = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")
    sharded = jax.shard_map(product, mesh=mesh, in_specs=(jax.P(), spec), out_specs=spec)
    close(jax.jit(jax.grad(lambda w: sharded(w, X).sum()))(hp.Param(2.0)).raw, 14)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_second_derivative_differentiates_the_rule(outer):
    def loss(w):
        return hp.custom_gradient(lambda x: (hp.Param(w, mask=[T, F]) @ x) ** 3, doubled)(X)

    close(jax.jit(outer(jax.grad(loss)))(jnp.array([1.0, 2.0])), [[2 * 6 * 11 * 9, 0], [0, 0]])


def test_the_rule_may_close_over_tracers():
    def loss(inputs):
        w, factor = inputs
        return hp.custom_gradient(lambda x: w * x, changing(lambda d: [factor * g for g in d]))(3.0)

    with jax.checking_leaks():
        assert jax.grad(jax.jit(loss))((2.0, 5.0)) == (15, 0)


def test_a_gradient_that_the_rule_has_no_place_for_is_refused():
    def loss(shift):
        def rule(apply, params, x):
            return apply(params, x) + shift, lambda dy: (None, dy)

        return hp.custom_gradient(jnp.sin, rule)(0.0)

    assert jax.jit(loss)(2.0) == 2
    with pytest.raises(TypeError, match="rule closes over and `fn` does not"):
        jax.grad(loss)(2.0)


@pytest.mark.parametrize(
    ("backward", "shown"),
    [
        (lambda params, x: (params,), r"\(\[float32\[2\]\],\)"),
        (lambda params, x: (params, x[:1]), r"\(\[float32\[2\]\], float32\[1\]\)"),
        (lambda params, x: (params[0], x), r"\(float32\[2\], float32\[2\]\)"),
        (lambda params, x: (params, {"x": x}), r"\(\[float32\[2\]\], \{'x': float32\[2\]\}\)"),
        (lambda params, x: (params, 1j * x), r"\(\[float32\[2\]\], complex64\[2\]\)"),
        (lambda params, x: None, "None"),
    ],
)
def test_a_wrong_backward_result_is_shown_beside_the_right_one(backward, shown):
    def rule(apply, params, x):
        return apply(params, x), lambda _: backward(params, x)

    with pytest.raises(TypeError, match=shown + r"\n.*must look like\n  \(\[float32\[2\]\], float32\[2\]\)"):
        jax.eval_shape(lambda w: hp.custom_gradient(lambda x: w * x, rule)(X), X)


def test_other_mistakes_are_explained():
    log = jax.new_ref(0.0)

    def logging(apply, params, x):
        return x, lambda dy: (log.__setitem__(..., dy), dy)

    for rule, argument, message in [
        (lambda apply, params, x: apply(params, x), 1.0, r"must return \(output, backward\)"),
        (lambda apply, params, x: apply(x), 1.0, "apply was given"),
        (logging, 1.0, "backward assigns to a Ref"),
        (doubled, "relu", "holds a str. Let `fn` close over it"),
        (doubled, hp.Param(1.0, storage="ref"), "holds a Ref"),
        (None, 1.0, "needs two functions"),
    ]:
        with pytest.raises(TypeError, match=message):
            hp.custom_gradient(jnp.sin, rule)(argument)


def test_keywords_go_to_the_function():
    layer = hp.custom_gradient(lambda x, *, training: 2 * x if training else x, jax.vjp)
    assert jax.grad(lambda x: layer(x, training=True))(1.0) == 2
