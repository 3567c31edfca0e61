"""Derived parameters and ties in Haiku: read by stock layers, trained by `train`, and written by `set_params`."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import IS_LONG, close, equal, raws, step

import hijax_params as hp
import hijax_params.haiku as hph

KEY = jax.random.key(0)
X = np.array([[1.0, 2.0], [-3.0, 0.5]], "f4")
W = np.array([[0.5, -1.0], [0.25, 0.75]], "f4")
SGD = optax.sgd(0.1)


def linear(name):
    return hk.Linear(2, with_bias=False, w_init=hk.initializers.Constant(W), name=name)


def product(gain, direction):
    return gain * direction


def with_getter(forward):
    def wrapped(*args):
        with hk.custom_getter(hph.getter):
            return forward(*args)

    return hk.transform(wrapped)


def started(forward):
    model = hph.transform_with_state(forward)

    @jax.jit
    def apply(params, state):
        output, state = model.apply(params, state, None)
        return output, *hph.take_params(params, state)

    return apply, *jax.jit(model.init)(KEY)


@pytest.mark.parametrize("transform", [hph.transform, with_getter] if IS_LONG else [with_getter])
def test_adapters_ties_and_a_quantized_weight_in_a_stack_and_in_implicit_gradients(transform):
    def forward(x):
        x = hk.layer_stack(2, name="stack")(lambda x: jnp.tanh(linear("layer")(x)))(linear("first")(x))
        x = hph.fixed_point(lambda z: linear("cell")(z) / 4 + x, x)
        return hph.custom_gradient(linear("last"), jax.vjp)(x).sum()

    def by_hand(first, stack, cell):
        (a, b), x = stack, X @ (first := W + first[0] @ first[1])
        for i in range(2):
            x = jnp.tanh(x @ (W + a[i] @ b[i]))
        return (x @ jnp.linalg.inv(np.eye(2) - cell / 4) @ first.T).sum()

    model = transform(forward)

    @jax.jit
    def derived():
        params = hp.tie(model.init(KEY, X), "last/w", to="first/w", fn=jnp.transpose)
        params = hp.lora(hp.quantize(params, "cell/w"), "first/w", rank=1, key=KEY)
        return hp.map(lambda x: x + 0.25, hp.lora(params, "stack/layer/w", rank=1, key=KEY, stacked=1))

    params = derived()

    def factors(tree):
        return [[tree[module]["w"].parts[name].raw for name in "ab"] for module in ("first", "stack/layer")]

    y, grads = jax.jit(jax.value_and_grad(model.apply))(params, None, X)
    expected = jax.jit(jax.value_and_grad(by_hand, (0, 1)))(*factors(params), params["cell"]["w"].value)
    jax.tree.map(lambda a, b: close(a, b, 1e-4), (y, tuple(factors(grads))), expected)
    assert jax.eval_shape(model.apply, jax.eval_shape(lambda: params), None, X).shape == ()


@pytest.mark.parametrize("loop", ["python", "scan"] if IS_LONG else ["scan"])
def test_train_follows_a_weight_that_was_adapted_after_init(loop):
    tx = optax.adam(0.1)

    def forward():
        layer = hk.Linear(2, w_init=hk.initializers.Constant(W))

        def train(*_):
            return None, hph.train(tx, lambda: jnp.sin(layer(X)).sum())

        hk.scan(train, None, None, length=2) if loop == "scan" else (train(), train())
        return hph.get_params(layer), hph.get_params(layer, parts=True)

    apply, params, state = started(forward)
    params = hp.lora(hp.quantize(params, "*/w"), "*/w", rank=1, key=KEY)
    (values, parts), after, state = apply(params, state)

    base, a, b = (params["linear"]["w"].parts[name].value for name in ("base", "a", "b"))
    expected = {"w/a": a, "w/b": b, "b": jnp.zeros(2)}

    def by_hand(carry, _):
        grads = jax.grad(lambda p: jnp.sin(X @ (base + p["w/a"] @ p["w/b"]) + p["b"]).sum())(carry[0])
        return step(tx, *carry, grads), None

    expected = jax.device_get(jax.jit(lambda p: jax.lax.scan(by_hand, (p, tx.init(p)), length=2)[0][0])(expected))
    jax.tree.map(close, {path: parts[path] for path in expected}, expected)
    close([values["w"], after["linear"]["w"].value], [base + expected["w/a"] @ expected["w/b"]] * 2)
    assert [seat.path for seat in state["~"]["optimizer"].optimizer.layout.seats] == [
        "linear/b",
        "linear/w/a",
        "linear/w/b",
    ]
    assert jax.tree.structure(jax.eval_shape(apply, after, state)[2]) == jax.tree.structure(state)


class Part(hk.Module):
    def __call__(self):
        return hk.get_parameter("w", [], init=hk.initializers.Constant(2.0))


@pytest.mark.parametrize(
    ("loss", "where", "expected"),
    [
        (lambda source, tied: source() * tied(), lambda source, tied: source, 2 - 0.1 * 4),
        (lambda source, tied: 3 * tied(), lambda source, tied: None, 2 - 0.1 * 3),
        (lambda source, tied: source() * tied(), lambda source, tied: tied, 2),
    ],
    ids=["both uses count", "the tie stands for its target", "the target is not its own"],
)
def test_train_goes_through_a_tie(loss, where, expected):
    def forward():
        source, tied = Part("source"), Part("tied")
        source()
        hk.scan(lambda *_: (None, hph.train(SGD, lambda: loss(source, tied), where=where(source, tied))), None, None, 1)
        return tied(), hph.get_params(tied)["w"]

    apply, params, state = started(forward)
    reads, after, _ = apply(hp.tie(params, "tied/w", to="source/w"), state)
    close([*reads, after["source"]["w"]], [expected] * 3)


def test_an_initializer_may_make_a_derived_and_where_may_select_a_part():
    def forward():
        def loss():
            return hk.get_parameter("w", [], init=lambda *_: hp.Derived(product, gain=2.0, direction=3.0))

        return hph.train(SGD, loss, where="*/gain")

    apply, params, state = started(forward)
    close(list(raws(apply(params, state)[1]["~"]["w"].parts).values()), [3, 2 - 0.1 * 3])


def test_set_params_writes_parts_and_refuses_a_computed_value():
    def forward(parts=True):
        online, target = Part("online"), Part("target")
        online(), target()
        halfway = optax.incremental_update(*(hph.get_params(x, parts=parts) for x in (online, target)), 0.5)
        hk.scan(lambda *_: (hph.set_params(target, halfway), None), None, None, length=1)
        return target()

    apply, params, state = started(forward)
    params = {
        "online": {"w": hp.Derived(product, gain=4.0, direction=1.0)},
        "target": {"w": hp.Derived(product, gain=2.0, direction=hp.Param(5.0, frozen=True))},
    }
    read, after, _ = apply(params, state)
    equal([read, after["target"]["w"].value], 15)
    with pytest.raises(ValueError, match=r"'target/w' is computed.*parts=True"):
        hph.transform_with_state(forward).apply(params, state, None, parts=False)


def test_a_layer_is_frozen_if_what_it_is_derived_from_is():
    def forward():
        with hph.frozen_statistics():
            return [hk.BatchNorm(True, False, 0.5, name=name)(X, is_training=True) for name in "abcde"]

    apply, params, state = started(forward)
    params = hp.tie(hp.tie(hp.freeze(params, "a/*"), "b/scale", to="a/scale"), "d/scale", to="c/scale")
    after = apply(hp.quantize(params, "e/scale"), state)[2]
    assert [name for name in "abcde" if after[f"{name}/~/mean_ema"]["counter"]] == ["c", "d"]


def test_a_rule_sees_no_gradient_for_a_quantized_weight():
    def counting(apply, params, x):
        y, vjp = jax.vjp(apply, params, x)
        return sum(jnp.count_nonzero(g) for g in vjp(jnp.ones_like(y))[0]), lambda _: (None, None)

    model = hph.transform(lambda: hph.custom_gradient(hk.Linear(2), counting)(X))
    assert jax.jit(model.apply)(hp.quantize(jax.jit(model.init)(KEY), "*/w"), None) == 2


def test_a_stack_that_is_tied_to_a_trained_weight_is_refused_and_one_with_a_similar_name_is_not():
    def forward():
        with hk.name_scope("outer"):
            first, second = linear("layer"), linear("other")
        hph.train(SGD, lambda: second(first(X)).sum())
        return hk.layer_stack(1, name="stack")(lambda x: linear("layer")(x))(X)

    apply, params, state = started(forward)
    close(apply(hp.tie(params, "outer/other/w", to="outer/layer/w"), state)[0], X @ W)
    with pytest.raises(ValueError, match="'stack/layer/w' was written, or is tied.*would not see the change"):
        apply(hp.tie(params, "stack/layer/w", to="outer/layer/w", fn=lambda w: w[None]), state)


def test_the_other_parameters_keep_their_optimizer_state_when_one_is_adapted():
    def forward():
        layer = hk.Linear(2)
        hph.train(optax.sgd(lambda count: 0.1**count, momentum=0.5), lambda: layer(X[0]).sum())

    apply, params, state = started(forward)
    _, params, state = apply(params, state)
    after = apply(hp.lora(params, "*/w", rank=1, key=KEY), state)[1]["linear"]
    close(after["b"], -1 - 0.1 * 1.5)
    close(after["w"].parts["b"].raw, -0.1 * (X[0] @ after["w"].parts["a"].raw).item())  # the schedule goes on
