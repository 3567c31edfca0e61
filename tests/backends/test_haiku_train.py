"""`train` inside Haiku modules."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import RUNS, F, T, close, cycled, equal

import hijax_params as hp
import hijax_params.haiku as hph

SGD = optax.sgd(0.1)


def parameter(name, start=1.0, shape=()):
    return hk.get_parameter(name, shape, init=hk.initializers.Constant(start))


class Inner(hk.Module):
    def a(self):
        return parameter("a")

    def train(self):
        return hph.train(SGD, lambda: self.a() ** 2 / 2)


class Outer(hk.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or Inner()

    def train(self):
        return hph.train(SGD, lambda: (parameter("b", 0.0) - self.inner.a()) ** 2 / 2)


def started(forward):
    model = hph.transform_with_state(forward)
    return model, *jax.jit(model.init)(jax.random.key(0))


def applied(model, params, state):
    output, state = model.apply(params, state, jax.random.key(1))
    return output, *hph.take_params(params, state)


def once(forward, rules=lambda params: params):
    """The output, the values of the parameters by name, and the state."""
    model, params, state = started(forward)
    output, after, state = jax.jit(applied, static_argnums=0)(model, rules(params), state)
    assert jax.tree.structure(after) == jax.tree.structure(rules(params))
    return output, {name: value for bundle in hp.unwrap(after).values() for name, value in bundle.items()}, state


@pytest.mark.parametrize(("inner", "run"), cycled([lambda: None, Inner], RUNS))
def test_the_outer_step_sees_the_inner_one_and_leaves_its_parameter(inner, run):
    def forward():
        outer = Outer(inner())
        return outer.inner.train(), outer.train()

    model, params, state = started(forward)
    losses, params, after = run(lambda params, state: applied(model, params, state))(params, state)
    close(losses, [0.5, 0.405])
    values = {name: value for bundle in params.values() for name, value in bundle.items()}
    close([values["a"], values["b"]], [0.9, 0.09])
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_ownership_does_not_depend_on_the_order_of_the_calls():
    def forward():
        outer = Outer()
        return outer.train(), outer.inner.train()

    _, values, _ = once(forward)
    close([values["a"], values["b"]], [0.9, 0.1])


@pytest.mark.parametrize(
    ("rules", "a", "b"),
    [(lambda params: params, 0.729, 0.2187), (lambda params: hp.freeze(params, "*/a"), 1, 0.271)],
    ids=["free", "inner frozen"],
)
def test_steps_add_up_inside_hk_scan(rules, a, b):
    def forward():
        outer = Outer()
        hk.scan(lambda *_: (None, (outer.inner.train(), outer.train())), None, None, length=3)
        return outer.inner.a()

    read_afterwards, values, _ = once(forward, rules)
    close([read_afterwards, values["a"], values["b"]], [a, a, b])


def test_steps_add_up_through_hk_remat_and_hk_cond():
    def forward():
        inner = Inner()
        hk.remat(inner.train)()
        for wanted in (True, False):
            hk.cond(jnp.array(wanted), inner.train, lambda: jnp.zeros(()))

    close(once(forward)[1]["a"], 0.81)


def test_a_loss_may_train_the_inner_module_and_advances_the_state_once():
    def forward():
        inner = Inner()

        def loss():
            inner.train()
            hk.set_state("calls", hk.get_state("calls", [], init=jnp.zeros) + 1)
            return (parameter("b", 0.0) - inner.a()) ** 2 / 2, inner.a()

        return hph.train(SGD, loss, has_aux=True)

    output, values, state = once(forward)
    close([*output, values["a"], values["b"], state["~"]["calls"]], [0.405, 0.9, 0.9, 0.09, 1])


def test_each_optimizer_keeps_its_own_state_and_the_rules_hold():
    def forward():
        def loss():
            return parameter("w", shape=[2]).sum() + parameter("v")

        for _ in range(2):
            hph.train(optax.adamw(0.1, weight_decay=0.1), loss, where="~/w", name="adamw")
            hph.train(optax.sgd(0.1, momentum=0.9), loss, name="momentum")

    def rules(params):
        return hp.wrap(hp.wrap(params, "~/w", mask=[F, T]), "~/v", hook=hp.hooks.scale(2.0))

    _, values, _ = once(forward, rules)
    close(values["w"], [1, 0.89 * 0.99 - 0.1])
    close(values["v"], 1 - 0.2 - 0.38)


def test_a_line_search_gets_its_value_function():
    def forward():
        tx = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8, decrease_factor=0.5))
        return hph.train(tx, lambda: 2 * parameter("w") ** 2)

    close(once(forward)[1]["w"], 0)  # steps of 1 and 1/2 fail; 1/4 of the gradient 4 reaches the minimum


def test_a_step_can_be_differentiated():
    def forward():
        inner = Inner()
        inner.train()
        return inner.a() ** 2

    model, params, state = started(forward)
    close(jax.jit(jax.grad(lambda params: model.apply(params, state, None)[0]))(params)["inner"]["a"], 2 * 0.81)


def test_multi_transform_trains_in_one_function_and_predicts_in_another():
    def parts():
        inner = Inner()
        return inner.train, (inner.train, inner.a)

    init, (step, predict) = hph.multi_transform_with_state(parts)
    params, state = jax.jit(init)(None)
    _, unmerged = jax.jit(step)(params, state, None)
    with pytest.raises(ValueError, match="would be lost.*take_params"):
        step(params, unmerged, None)
    a, after = predict(*hph.take_params(params, unmerged), None)
    close(a, 0.9)
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_a_layer_stack_with_the_same_names_is_left_alone():
    def forward():
        def layer(x):
            return hk.Linear(1, with_bias=False, w_init=jnp.ones)(x)

        hph.train(SGD, lambda: layer(np.ones(1, "f4")).sum())
        return hk.layer_stack(2)(layer)(np.ones(1, "f4"))

    equal(once(forward)[0], [1])


def read_before():
    w = parameter("w")
    return hph.train(SGD, lambda: w * parameter("v"))


def stacked():
    return hph.train(SGD, lambda: hk.layer_stack(2)(lambda x: hk.Linear(1)(x))(jnp.ones(1)).sum())


def rivals():
    return [hph.train(SGD, lambda: parameter("w"), name=name) for name in ("first", "second")]


def under_one_name(*calls):
    def forward():
        for names, where in calls:
            hph.train(SGD, lambda names=names: sum(map(parameter, names)), where=where)

    return forward


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (read_before, "cannot train '~/w': the loss uses a value that was read before"),
        (stacked, "cannot train .*linear/b': it is under hk.lift or hk.layer_stack"),
        (rivals, "both read '~/w'.*Pass where="),
        (under_one_name(("ab", "~/a"), ("ab", "~/b")), "would share one optimizer.*its own name="),
        (under_one_name(("a", None), ("b", None)), "would share one optimizer"),
        (lambda: hph.train(SGD, lambda: 1.0), "nothing to train"),
        (lambda: hph.train(SGD, lambda: parameter("w"), where="~/v"), "The nearest paths are '~/w'"),
        (lambda: hph.train(hp.optimizer(SGD), lambda: parameter("w")), "applies hp.optimizer itself"),
        (lambda: hph.train(SGD, lambda: parameter("w"), has_aux=True), "must return a pair"),
    ],
    ids=lambda case: case[:20] if isinstance(case, str) else "",
)
def test_init_refuses_what_would_not_train(forward, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(hph.transform_with_state(forward).init, jax.random.key(0))


def test_one_optimizer_may_serve_two_losses_that_share_a_parameter():
    values = once(under_one_name(("ab", None), ("ac", None)))[1]
    close([values[name] for name in "abc"], [0.8, 0.9, 0.9])


def test_a_parameter_that_the_loss_reads_only_in_apply_is_refused_unless_it_is_frozen():
    def forward():
        parameter("b")
        hph.train(SGD, lambda: parameter("a") * (1 if hk.running_init() else parameter("b")))

    with pytest.raises(ValueError, match="reads '~/b', but did not during init"):
        once(forward)
    close(once(forward, lambda params: hp.freeze(params, "~/b"))[1]["a"], 0.9)


class Noted(hp.Param):
    pass


def test_labels_see_the_whole_param_and_a_subclass_is_kept():
    def forward():
        plain = hp.labels({lambda _, p: not (isinstance(p, Noted) or p.constraint): True}, default=False)
        tx = optax.chain(optax.add_decayed_weights(1.0, plain), SGD)
        starts = {"a": Noted(1.0), "b": hp.Param(1.0, constraint=hp.constraints.positive()), "c": jnp.ones(())}
        hph.train(tx, lambda: 0 * sum(hk.get_parameter(k, [], init=lambda *_, x=x: x) for k, x in starts.items()))

    close(list(once(forward)[1].values()), [1, 1, 0.9])


def test_a_value_read_before_is_refused_outside_jit_too_but_not_a_constant():
    with pytest.raises(ValueError, match="read before"):
        hph.transform_with_state(read_before).init(None)
    start = jnp.ones(())

    def anchored():
        return hph.train(SGD, lambda: (hk.get_parameter("w", [], init=lambda *_: start) - start) ** 2)

    assert list(hph.transform_with_state(anchored).init(None)[1]["~"]["optimizer"].owns) == ["~/w"]


def test_train_needs_our_transform_and_the_state_from_init():
    def forward():
        return Inner().train()

    for transform in (hk.transform_with_state, hph.transform):
        with pytest.raises(ValueError, match="hijax_params.haiku.transform_with_state"):
            transform(forward).init(None)
    model, params, state = started(forward)
    with pytest.raises(ValueError, match="no optimizer at 'inner/optimizer'"):
        model.apply(params, {}, None)
    with pytest.raises(ValueError, match="train owns 'inner/a'"):
        model.apply({}, state, None)
    with pytest.raises(TypeError, match="Use hp.Trainer"):
        model.apply(hp.wrap(params, storage="ref"), state, None)


def test_a_hook_sees_the_sum_over_all_reads():
    def step():
        def read(total, _):
            return total + hk.get_parameter("w", [], init=jnp.ones), None

        return hph.train(optax.sgd(0.1), lambda: hk.scan(read, 0.0, None, length=50)[0])

    model = hph.transform_with_state(step)
    params, state = model.init(None)
    params = hp.wrap(params, hook=hp.hooks.clip(-1, 1))
    close(hph.take_params(params, jax.jit(model.apply)(params, state, None)[1])[0]["~"]["w"].value, 0.9)


def test_a_parameter_that_is_sliced_with_its_state_keeps_its_momentum():
    def forward(size):
        def step(*_):
            return None, hph.train(optax.sgd(0.1, momentum=0.5), lambda: parameter("w", shape=[size]).sum())

        hk.scan(step, None, None, length=2)

    model = hph.transform_with_state(forward)
    params, state = jax.tree.map(lambda x: x[:1] if x.shape == (3,) else x, jax.jit(lambda: model.init(None, 3))())
    state = jax.jit(lambda: model.apply(params, state, None, 1)[1])()
    close(hph.take_params(params, state)[0]["~"]["w"], [1 - 0.1 - 0.15])
