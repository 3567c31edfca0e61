"""Ref storage and `Trainer`: assignment and training in place, never with a stale program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import F, T, close, equal, make

import hijax_params as hp


def ref(value, **options):
    return make(value, "ref", **options)


class Inner:
    def __init__(self):
        self.a = ref(1.0)
        self.trainer = hp.Trainer(optax.sgd(0.1), self.a)

    def train(self):
        return self.trainer.step(lambda: self.a**2 / 2)


class Outer:
    def __init__(self):
        self.inner, self.b = Inner(), ref(0.0)
        self.trainer = hp.Trainer(optax.sgd(0.1), [self.b])

    def train(self):
        self.inner.train()
        return self.trainer.step(lambda: (self.b - self.inner.a) ** 2 / 2)


def test_nested_modules_train_only_their_own(run):
    outer = Outer()
    close(run(outer.train)(), 0.405)
    close([outer.inner.a.value, outer.b.value], [0.9, 0.09])


def test_training_inside_scan():
    outer = Outer()
    jax.lax.scan(lambda *_: (None, outer.train()), None, length=2)
    close([outer.inner.a.value, outer.b.value], [0.81, 0.162])


def test_an_inner_step_inside_the_outer_loss_runs_once(run):
    outer = Outer()
    run(lambda: outer.trainer.step(lambda: 0 * outer.inner.train() + (outer.b - outer.inner.a) ** 2 / 2))()
    close([outer.inner.a.value, outer.b.value], [0.9, 0.09])


def test_assignments_persist_under_jit_scan_and_cond():
    p = ref([0.0, 0.0])

    def bump():
        p.value = p.value + 1

    jax.jit(bump)()
    jax.lax.scan(lambda *_: (bump(), None), None, length=3)
    for flag in (T, F):
        jax.lax.cond(flag, bump, lambda: None)
    jax.jit(lambda p, x: p.__setitem__(0, x))(p, 9.0)
    equal(p.value, [9, 5])


def test_flags_and_masks_take_effect_at_the_next_call():
    p, traces = ref([1.0, 1.0], frozen=True), []
    trainer = hp.Trainer(optax.sgd(0.1, momentum=0.9), {"p": p})
    train = jax.jit(lambda: traces.append(1) or trainer.step(lambda: p.sum()))
    for frozen, mask, expected in [
        (T, None, [1, 1]),
        (F, None, [0.9, 0.9]),
        (F, [T, F], [0.71, 0.9]),
        (T, [T, F], [0.71, 0.9]),
        (F, None, [0.61, 0.8]),  # both start again without momentum
    ]:
        p.frozen, p.mask = frozen, mask
        train()
        close(p.value, expected)
        assert p.frozen is frozen
        assert (p.mask is None) == (mask is None)
    assert len(traces) == 1


def test_a_dynamic_mask_is_assigned_under_jit():
    p = ref([1.0, 1.0], dynamic_mask=True)
    trainer = hp.Trainer(optax.adamw(0.1, weight_decay=0.1), p)

    @jax.jit
    def train(mask):
        p.mask = mask
        trainer.step(lambda: p.sum())

    train(jnp.array([F, T]))
    close(p.value, [1, 0.89])
    equal(p.mask, [F, T])


def test_each_release_starts_as_a_new_adam_would(run):
    params = [ref([1.0, 2.0], frozen=True) for _ in range(3)]
    trainer = hp.Trainer(optax.amsgrad(0.1), params)
    train = run(lambda: trainer.step(lambda: sum(jnp.sum(p**3) for p in params)))
    for p in params:
        p.frozen = False
        train(), train()
    tx, x = optax.amsgrad(0.1), jnp.array([1.0, 2.0])
    state = tx.init(x)
    for p in reversed(params):
        for _ in range(2):
            updates, state = tx.update(3 * x**2, state)
            x = x + updates
        close(p.value, x, 1e-4)


def test_freezing_forgets_statistics_that_span_entries():
    w = ref([[1.0, 1.0], [1.0, 1.0]])
    trainer = hp.Trainer(optax.sm3(0.1, momentum=0.0), w)
    train = jax.jit(lambda scale: trainer.step(lambda: scale * w.sum()))
    for w.frozen, scale in ((F, 100.0), (T, 1.0), (F, 1.0)):
        train(scale)
    close(w.value, 0.8)


def test_held_entries_have_no_influence():
    free, frozen = ref([1.0, 100.0], mask=[T, F]), ref(5.0, frozen=True)
    hp.Trainer(optax.chain(optax.clip_by_global_norm(1), optax.lamb(0.1)), [free, frozen]).step(
        lambda: free.sum() + 1000 * frozen
    )
    close(free.value, [0.9, 100])
    assert frozen.value == 5


def test_one_param_in_two_places_is_one_parameter(run):
    w = ref(2.0)
    params = {"a": w, "b": w}
    trainer = hp.Trainer(optax.sgd(0.1), params)
    run(lambda: trainer.step(lambda: 3 * params["a"] + 5 * params["b"]))()
    close(w.value, 1.2)
    assert hp.summary(params).total == 1


def test_wrap_keeps_a_shared_param_shared():
    w = hp.Param(2.0)
    params = hp.wrap({"a": w, "b": w}, storage="ref")
    assert params["a"] is params["b"]


def test_a_trainer_on_a_frozen_tree_trains_the_rest_of_the_original():
    params = {"a": ref(1.0), "b": ref(1.0)}
    hp.Trainer(optax.sgd(0.1), hp.freeze(params, "a")).step(lambda: params["a"] + params["b"])
    close([params["a"].value, params["b"].value], [1, 0.9])
    assert not params["a"].frozen


def test_a_loss_that_reads_a_frozen_copy_sees_it_stay():
    params = {"a": ref(1.0), "b": ref(1.0)}
    trainer = hp.Trainer(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.1)), params)
    params = hp.freeze(params, "a")
    trainer.step(lambda: params["a"] * params["b"])
    close([params["a"].value, params["b"].value], [1, 0.8])


def test_aux_may_hold_params_and_other_objects(run):
    w = ref(2.0, mask=True)
    trainer, seen = hp.Trainer(optax.sgd(0.1), w), []

    def train():
        _, aux = trainer.step(lambda: (w * 1, {"w": w, "name": "first", "copy": w.copy().value}), has_aux=True)
        seen.append(aux.pop("name"))
        return aux

    aux = run(train)()
    assert seen == ["first"]
    close([aux["w"].value, aux["copy"], w.value], [2, 2, 1.9])


def test_a_ref_param_may_be_passed_to_a_custom_derivative():
    w = ref(2.0)
    hp.Trainer(optax.sgd(0.1), w).step(lambda: jax.scipy.special.xlogy(w, jnp.e))
    close(w.value, 1.9)


def test_a_ref_param_inside_a_custom_derivative_names_the_way_out():
    w = ref(2.0)
    scaled = jax.custom_vjp(lambda x: w * x)
    scaled.defvjp(lambda x: (w * x, None), lambda _, g: (w * g,))
    with pytest.raises(TypeError, match=r"custom_vjp_call.*`p\.value` outside"):
        hp.Trainer(optax.sgd(0.1), w).step(lambda: scaled(w.value))


def test_a_compiled_body_cannot_assign_to_a_captured_array_param():
    p, five = hp.Param(1.0), jnp.float32(5)
    with pytest.raises(TypeError, match='storage="ref"'):
        jax.lax.cond(False, lambda: setattr(p, "value", five), lambda: None)
    with pytest.raises(TypeError, match='storage="ref"'):
        jax.grad(lambda p: jax.checkpoint(lambda: setattr(p, "frozen", True))() or p * 1)(p)
    assert p.value == 1


def test_a_helper_that_was_jitted_earlier_is_differentiated():
    w = ref(2.0)
    helper = jax.jit(lambda x: w * x)
    assert helper(3.0) == 6
    hp.Trainer(optax.sgd(0.1), w).step(helper, 3.0)
    close([w.value, helper(1.0)], [1.7, 1.7])


def test_a_frozen_param_can_hold_running_statistics(run):
    w, mean = ref(2.0), ref(0.0, frozen=True)
    trainer = hp.Trainer(optax.adamw(0.1, weight_decay=0.1), [w, mean])

    def loss(x):
        mean.value = 0.5 * mean + 0.5 * w * x
        return w * x + mean, {"mean": mean.value}

    value, aux = run(lambda x: trainer.step(loss, x, has_aux=True))(3.0)
    close([value, aux["mean"], mean.value, w.value], [9, 3, 3, 1.88])


def test_state_is_read_and_restored():
    w = ref(1.0)
    trainer = hp.Trainer(optax.adam(0.1), w)
    train = jax.jit(lambda: trainer.step(lambda: w**4))
    train()
    state, value = trainer.state, w.value
    train(), train()
    uninterrupted = w.value
    trainer.state, w.value = state, value
    train(), train()
    assert w.value == uninterrupted
    with pytest.raises(ValueError, match="does not fit this Trainer"):
        trainer.state = hp.Trainer(optax.adam(0.1), ref([1.0, 2.0])).state


def test_line_searches_get_their_arguments():
    w = ref([0.0, 0.0, 0.0], mask=[T, T, F])
    trainer = hp.Trainer(optax.lbfgs(), w)
    train = jax.jit(lambda: trainer.step(lambda: jnp.sum(jnp.array([1, 10, 1]) * (w - 3) ** 2)))
    for _ in range(8):
        train()
    close(w.value, [3, 3, 0], 1e-3)


def test_an_exception_in_the_loss_changes_nothing(run):
    w, count = ref(1.0), ref(0.0, frozen=True)
    trainer = hp.Trainer(optax.sgd(0.1), w)

    def loss():
        count.value = count + w
        raise KeyError("bad batch")

    with pytest.raises(KeyError, match="bad batch"):
        run(lambda: trainer.step(loss))()
    assert (float(w), float(count)) == (1, 0)
    with jax.checking_leaks():
        trainer.step(lambda: w * 1)
    close(w.value, 0.9)


def test_a_derivative_may_read_a_ref_param():
    w = ref(2.0)
    assert jax.grad(lambda x, w: w * x)(1.0, w) == 2


@pytest.mark.parametrize("derivative", [jax.grad, jax.value_and_grad, jax.jacrev, jax.jacfwd, jax.hessian])
def test_differentiating_a_ref_param_names_the_trainer(derivative, run):
    with pytest.raises(TypeError, match=r"hp\.Trainer"):
        run(derivative(lambda params: params["w"] ** 2))({"w": ref(1.0)})


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: jax.vmap(lambda x: f(x[0]))])
def test_a_traced_value_cannot_enter_a_captured_array_param(transform):
    p = hp.Param(1.0)

    def f(x):
        p.value = x
        return x

    with pytest.raises(TypeError, match='storage="ref"'):
        transform(f)(2.0 if transform in (jax.jit, jax.grad) else np.ones((1, 1)))
    assert p.value == 1


def test_a_traced_value_cannot_enter_a_param_of_an_outer_trace():
    def f(p):
        jax.lax.scan(lambda _, x: (p.__setitem__(..., x), None), None, jnp.ones(2))

    with pytest.raises(TypeError, match='storage="ref"'):
        jax.jit(f)(hp.Param(1.0))


def test_misuse_names_the_fix():
    with pytest.raises(TypeError, match="at 'b' is not backed by a Ref"):
        hp.Trainer(optax.sgd(0.1), {"a": ref(1.0), "b": hp.Param(1.0)})
    w = hp.Param(1.0)
    with pytest.raises(ValueError, match="reads none of this Trainer's params"):
        hp.Trainer(optax.sgd(0.1), hp.wrap(w, storage="ref")).step(lambda: w * 2)
    w = ref(1.0)
    with pytest.raises(TypeError, match="must return a pair"):
        hp.Trainer(optax.sgd(0.1), w).step(lambda: w * 2, has_aux=True)
    with pytest.raises(ValueError, match="share one value"):
        hp.Trainer(optax.sgd(0.1), [w, w.replace(hook=hp.hooks.scale(2))])


def test_freezing_a_lone_scalar_keeps_a_rate_that_was_set_by_hand():
    w = ref(1.0)
    trainer = hp.Trainer(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5), w)
    trainer.state = optax.tree.set(trainer.state, learning_rate=0.25)
    train = jax.jit(lambda: trainer.step(lambda: w.value))
    for w.frozen in (F, T, F):
        train()
    close(w.value, 0.5)


FLAT = optax.flatten(optax.sgd(0.25, momentum=0.5))
IN_GROUPS = optax.multi_transform({T: FLAT, F: FLAT}, hp.labels({"b": T}, default=F))


@pytest.mark.parametrize("tx", [FLAT, IN_GROUPS], ids=["all", "groups"])
def test_a_held_entry_loses_its_momentum_in_a_flattened_state(tx):
    params = {name: ref([1.0, 1.0]) for name in "abc"}
    trainer = hp.Trainer(tx, params)
    train = jax.jit(lambda: trainer.step(lambda: sum(p.sum() for p in params.values())))
    for params["b"].mask, params["c"].frozen in ((None, F), ([T, F], T), (None, F)):
        train()
    always, paused = 1 - (1 + 1.5 + 1.75) / 4, 1 - (1 + 1) / 4
    close([p.value for p in params.values()], [[always, always], [always, paused], [paused, paused]])


def test_a_float_is_not_truncated_into_a_state_that_began_as_an_integer():
    w = ref(0.25)
    trainer = hp.Trainer(optax.inject_hyperparams(optax.adamw)(0.5, weight_decay=0), w)
    with pytest.raises(TypeError, match=r"hyperparams/weight_decay' began as int32.*Start it as a float"):
        trainer.state = optax.tree.set(trainer.state, learning_rate=0.25, weight_decay=0.5)
    assert optax.tree.get(trainer.state, "learning_rate") == 0.5

    summing = optax.GradientTransformation(lambda _: 0, lambda grads, total, _: (grads, total + grads))
    with pytest.raises(TypeError, match="began as int32"):
        hp.Trainer(summing, w).step(lambda: w**2)
    assert w.value == 0.25


def test_the_loss_of_a_step_with_momentum_can_be_differentiated():
    w = ref(1.0)
    trainer = hp.Trainer(optax.sgd(0.25, momentum=0.5), w)
    slope = jax.jit(jax.grad(lambda x: trainer.step(lambda: w * x**2)))(2.0)
    equal([slope, w.value], [4, 0])


def test_a_step_goes_on_from_the_momentum_of_a_step_in_its_loss():
    w = ref(1.0)
    trainer = hp.Trainer(optax.sgd(0.25, momentum=0.5), w)
    jax.jit(lambda: trainer.step(lambda: 2 * w + 0 * trainer.step(lambda: w.value)))()
    equal(w.value, 1 - 0.25 * 1 - 0.25 * (0.5 * 1 + 2))
