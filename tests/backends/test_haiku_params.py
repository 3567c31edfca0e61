"""`get_params` and `set_params` inside Haiku's `apply`, and modules as the `where` of `train`."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import F, T, close, equal

import hijax_params as hp
import hijax_params.haiku as hph


class Scalar(hk.Module):
    def __init__(self, name, start=1.0):
        super().__init__(name)
        self.start = np.asarray(start, "f4")

    def __call__(self):
        return hk.get_parameter("w", self.start.shape, init=lambda *_: jnp.asarray(self.start))


def once(forward, rules=lambda params: params, run=jax.jit):
    """The output, and each module's `w` afterwards."""
    model = hph.transform_with_state(forward)
    params, state = run(model.init)(None)
    params = rules(params)
    output, written = run(model.apply)(params, state, None)
    after, new_state = hph.take_params(params, written)
    assert jax.tree.structure((after, new_state)) == jax.tree.structure((params, state))
    return output, {module: bundle["w"] for module, bundle in hp.unwrap(after).items()}


def follow(online, target, **options):
    hph.train(optax.sgd(0.5), lambda: online() ** 2 / 2)
    target()
    hph.set_params(target, optax.incremental_update(hph.get_params(online), hph.get_params(target), 0.5), **options)
    return target()


def test_a_target_network_follows_a_trained_one_outside_jit():
    read, values = once(lambda: follow(Scalar("online"), Scalar("target")), run=lambda f: f)
    close([read, values["online"], values["target"]], [0.75, 0.5, 0.75])


def test_it_follows_in_hk_scan_and_only_in_the_branch_that_is_taken():
    def forward():
        online, target = Scalar("online"), Scalar("target")
        online(), target()

        def step(_, wanted):
            return None, hk.cond(wanted, lambda: follow(online, target), lambda: target())

        return hk.scan(step, None, jnp.array([T, F, T]))[1]

    reads, values = once(forward)
    close([*reads, values["online"], values["target"]], [0.75, 0.75, 0.5, 0.25, 0.5])


@pytest.mark.parametrize(("held", "expected"), [(False, [[3, 2], [1, 2]]), (True, [[3, 4], [3, 4]])])
def test_held_entries_are_written_only_on_request_and_values_meet_the_constraint(held, expected):
    def forward():
        for module in (Scalar("masked", [1, 2]), Scalar("frozen", [1, 2])):
            module()
            hph.set_params(module, {"w": np.array([3, 4])}, held=held)
        return [hph.get_params(name)["w"] for name in ("masked", "frozen")]

    def rules(params):
        return hp.freeze(hp.wrap(params, "masked/w", mask=[T, F], constraint=hp.constraints.positive()), "frozen/w")

    reads, values = once(forward, rules)
    close([reads, [values["masked"], values["frozen"]]], [expected] * 2)


def test_init_writes_only_on_request():
    def forward():
        online, copy, other = Scalar("online", 5), Scalar("copy"), Scalar("other")
        online(), copy(), other()
        hph.set_params(copy, hph.get_params(online), during_init=True)
        hph.set_params(other, hph.get_params(online))
        return hk.get_parameter("w", [], init=lambda *_: copy() + other())

    params, _ = jax.jit(hph.transform_with_state(forward).init)(None)
    assert {module: bundle["w"] for module, bundle in params.items()} == {"online": 5, "copy": 5, "other": 1, "~": 6}


def test_a_function_that_init_never_calls_may_set_params_outside_loops():
    def parts():
        module = Scalar("module")

        def double(*_):
            return hph.set_params(module, {"w": 2 * module()}), None

        return module, (lambda: (double(), double(), module())[2], lambda: hk.scan(double, None, None, length=2))

    init, (twice, in_scan) = hph.multi_transform_with_state(parts)
    params, state = init(None)
    read, written = jax.jit(twice)(params, state, None)
    assert read == hph.take_params(params, written)[0]["module"]["w"] == 4
    with pytest.raises(ValueError, match="init must call set_params too"):
        in_scan(params, state, None)


def test_a_loss_may_penalize_what_get_params_gives():
    def forward():
        module = Scalar("module", 2)
        module()
        hph.train(optax.sgd(0.1), lambda: hph.get_params(module)["w"] ** 2 + hph.get_params(module, parts=True)["w"])

    close(once(forward)[1]["module"], 1.5)


@pytest.mark.parametrize("transform", [hph.transform, hk.transform], ids=["ours", "stock"])
def test_get_params_gives_arrays_by_relative_path_and_obeys_the_rules(transform):
    def forward():
        mlp = hk.nets.MLP([1], name="mlp")
        hk.nets.MLP([1], name="mlp_other")(np.ones(1, "f4")) if hk.running_init() else None
        mlp(np.ones(1, "f4")) if hk.running_init() else None
        values = hph.get_params(mlp)
        assert {path: isinstance(x, jax.Array) for path, x in values.items()} == {"~/linear_0/w": T, "~/linear_0/b": T}
        return sum(x.sum() for x in values.values())

    model = transform(forward)
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(model.init, jax.random.key(0)))
    grads = jax.jit(jax.grad(model.apply))(hp.freeze(params, "*/b"), None)["mlp/~/linear_0"]
    equal([grads["w"][0], grads["b"].raw], [[1], [0]])


class Stack(hk.Module):
    def __call__(self):
        return hk.layer_stack(2)(lambda x: x * Scalar("layer")())(jnp.ones(()))


def writing(values, make=lambda: Scalar("module"), called=True):
    def forward():
        module = make()
        module() if called else None
        hph.set_params(module, hph.get_params(module) if values is None else values)

    return forward


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (writing({"v": 1.0}), "'module' has no parameter 'v'. The nearest paths are 'w'"),
        (writing({"w": np.ones(2)}), r"at 'module/w': set_params got the shape \(2,\)"),
        (writing(1.0), "takes a dict by path"),
        (writing({"w": 1.0}, called=False), "call the module first"),
        (writing({"w": 1.0}, lambda: list), "expected an hk.Module"),
        (writing(None, Stack), "cannot write 'stack/.*layer/w': it is under hk.lift or hk.layer_stack"),
    ],
    ids=lambda case: case[:20] if isinstance(case, str) else "",
)
def test_mistakes_are_explained(forward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(hph.transform_with_state(forward).init, jax.random.key(0))


def test_a_stack_that_would_miss_a_write_raises():
    def forward():
        stack = Stack()
        if not hk.running_init():
            hph.set_params(stack, hph.get_params(stack))
        return stack()

    model = hph.transform_with_state(forward)
    with pytest.raises(ValueError, match="would not see the change"):
        model.apply(*jax.jit(model.init)(jax.random.key(0)), None)
    with pytest.raises(ValueError, match="hijax_params.haiku.transform_with_state"):
        hph.transform(writing({"w": 1.0})).init(None)


class Head(hk.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.pretrained, self.own, self.inner = pretrained, Scalar("own"), Scalar("inner")

    def train(self, where):
        hph.train(optax.sgd(0.1), lambda: self.pretrained() + self.own() + self.inner(), where=where(self))
        hph.train(optax.sgd(0.5), self.inner, where=self.inner, name="inner_optimizer")


@pytest.mark.parametrize(
    ("where", "pretrained"), [(lambda self: self, 1), (lambda self: None, 0.9), (lambda x: [x, x.pretrained], 0.9)]
)
def test_a_module_as_where_keeps_to_its_own_parameters(where, pretrained):
    _, values = once(lambda: Head(Scalar("pretrained")).train(where))
    close([values[name] for name in ("pretrained", "head/~/own", "head/~/inner")], [pretrained, 0.9, 0.5])


@pytest.mark.parametrize(
    ("where", "message"), [(lambda _: Scalar("unused"), "nothing to train in"), (lambda x: [x, "*"], "mixes modules")]
)
def test_a_wrong_module_as_where_is_refused(where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        once(lambda: Head(Scalar("pretrained")).train(where))


def test_train_and_set_params_stop_at_the_bounds():
    def forward():
        w = hk.get_parameter("w", [2], init=hph.with_rules(jnp.ones, bounds=([0.1, -5], 2)))
        other = Scalar("other", [1, 1])

        def loss():
            return hk.get_parameter("w", [2]).sum() + other().sum()

        hk.scan(lambda *_: (None, hph.train(optax.sgd(0.7), loss)), None, None, length=2)
        trained = other()
        hph.set_params(other, {"w": 9 * w * np.array([1, -1])})
        return trained

    trained, values = once(forward, lambda params: hp.wrap(params, "other/w", bounds=(0, 3)))
    equal([trained, values["other"]], [[0, 0], [3, 0]])
    close(values["~"], [0.1, -0.4])
    assert float(values["~"][0]) >= 0.1


def test_state_that_is_not_set_keeps_its_raw_numbers():
    def forward():
        hk.set_state("b", hk.get_state("a"))

    param = hp.Param(0.5, constraint=hp.constraints.interval(0, 1)).replace(raw=30.0)
    state = hph.transform_with_state(forward).apply({}, {"~": {"a": param, "b": param.replace(0.5)}}, None)[1]["~"]
    assert state["a"].raw == 30
    close(state["b"].value, 1)


@pytest.mark.parametrize(
    "write",
    [lambda w: hph.train(optax.sgd(0.1), lambda: w().sum()), lambda w: hph.set_params("~", {"w": 2 * w()})],
    ids=["train", "set_params"],
)
def test_a_lost_dynamic_mask_is_not_taken_for_a_free_one(write):
    model = hph.transform_with_state(lambda: write(lambda: hk.get_parameter("w", [2], init=jnp.ones)))
    params, state = jax.jit(model.init)(None)
    lost = jax.tree.map(lambda x: x / 2, hp.wrap(params, mask=[True, False], dynamic_mask=True))
    assert np.isnan(jax.jit(model.apply)(lost, state, None)[1]["hijax_params_trained"]["~/w"]).all()
