"""`hijax_params.testing`: the strategies reach the corners, and the assertions catch real mistakes."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, IS_LONG, F, T, make, step

import hijax_params as hp
from hijax_params import testing

ADAMW = optax.adamw(0.1, weight_decay=0.1)
MASK = np.array([[T, T], [F, T]])


def network(kind="array"):
    return {"body": {"w": make(np.ones((2, 2), np.float32), kind, mask=MASK)}, "head": jnp.ones(2), "step": 3}


def loss(params):
    return jnp.sum(jnp.tanh(params["body"]["w"] @ params["head"]))


def smallest(strategy, condition):
    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
    return hypothesis.find(strategy, condition, settings=hypothesis.settings(max_examples=1000, phases=phases))


def test_masks_shrink_to_the_smallest_case():
    masks = testing.masks((3, 4))
    assert smallest(masks, lambda mask: True).tolist() is True
    assert smallest(masks, lambda mask: not mask.any()).tolist() is False
    rows = smallest(masks, lambda mask: mask.shape == (3, 1) and not mask.all())
    assert rows.sum() in (0, 2)  # one False, or False as the fill


def test_params_cover_the_corners():
    seen = set()

    @hypothesis.settings(max_examples=120)
    @hypothesis.given(testing.params(hypothesis.strategies.sampled_from([(), (0,), (2, 2)])))
    def collect(p):
        seen.update([p.storage, p.dtype.name, p.shape, ("frozen", p.frozen), ("dynamic", p.dynamic_mask)])
        if p.mask is not None and p.size:
            seen.update([("all held", not np.any(p.mask)), ("broadcast", p.mask.shape != p.shape)])

    collect()
    assert seen >= {"array", "hijax", "ref", "compact", "float32", "bfloat16", "float16", "complex64", (), (0,)}
    assert seen >= {(name, flag) for name in ("frozen", "dynamic", "all held", "broadcast") for flag in (T, F)}


def test_trees_shrink_to_one_plain_param():
    assert repr(smallest(testing.trees(), lambda tree: True)) == "Param(0., dtype=float32)"


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_sound_loss_passes(kind):
    assert (
        testing.assert_held_derivatives_zero(loss, network(kind), order=2 if IS_LONG or kind == "array" else 1) is None
    )


def test_a_penalty_taken_before_the_rules_are_set_is_caught():
    def tight(arrays):
        return loss(hp.wrap(arrays, "body/w", mask=MASK))

    testing.assert_held_derivatives_zero(tight, network(), unwrapped=True)
    with pytest.raises(AssertionError, match=r"'body/w', entry \[1, 0\] is held.*order 1 in reverse mode is 2"):
        testing.assert_held_derivatives_zero(
            lambda arrays: tight(arrays) + jnp.sum(arrays["body"]["w"] ** 2), network(), unwrapped=True
        )


def test_a_leak_that_shows_only_at_second_order_is_caught():
    @jax.custom_vjp
    def masked(x):
        return x

    masked.defvjp(lambda x: (x, None), lambda _, g: (g * jnp.array([1, 0, 0]),))
    p = make([1.0, 2.0, 3.0], mask=[T, F, F])

    def leaky(x):
        return (masked(x)[0] + masked(x)[2]) ** 2

    testing.assert_held_derivatives_zero(leaky, p, order=1, unwrapped=True)
    with pytest.raises(AssertionError, match=r"entry \[2\] is held.*order 2 in reverse mode"):
        testing.assert_held_derivatives_zero(leaky, p, order=2, unwrapped=True)


def test_a_nan_in_forward_mode_is_caught():
    with pytest.raises(AssertionError, match=r"entry \[0\] is held.*forward mode is nan"):
        testing.assert_held_derivatives_zero(lambda p: jnp.sqrt(p).sum(), make([0.0, 4.0], mask=[F, T]))


def test_stock_adamw_is_caught():
    def train(tx):
        return jax.jit(lambda p: step(tx, p, tx.init(p), jax.grad(loss)(p)), donate_argnums=0)

    def params():
        return hp.partition(network())[0]

    testing.assert_step_holds(train(hp.optimizer(ADAMW)), params())
    with pytest.raises(AssertionError, match=r"'body/w', entry \[1, 0\] is held, but it went from 1.0 to 0.99"):
        testing.assert_step_holds(train(ADAMW), params())


def test_steps_in_place_are_checked():
    params = hp.wrap(network(), storage="ref")
    trainer = hp.Trainer(ADAMW, params)
    testing.assert_step_holds(lambda params: trainer.step(lambda: loss(params)), params)
    with pytest.raises(AssertionError, match="went from 1.0 to 0.0"):
        testing.assert_step_holds(lambda params: params["body"]["w"].__setitem__(1, 0), params)


def test_a_step_cannot_pass_by_hiding_its_result_or_dropping_the_rules():
    with pytest.raises(AssertionError, match="nothing was checked"):
        testing.assert_step_holds(lambda params: {"params": params}, network())
    with pytest.raises(AssertionError, match=r"entry \[1, 0\] was held, and is trainable now"):
        testing.assert_step_holds(lambda params: hp.wrap(params, mask=True), network("dynamic"))
    with pytest.raises(AssertionError, match="without its rules"):
        testing.assert_step_holds(hp.unwrap, network())


def test_a_trainable_parameter_without_a_gradient_is_named():
    params = {"base": hp.Param(1.0, frozen=True), "a": jnp.ones(2), "b": hp.Param(jnp.zeros(2), mask=[True, False])}
    testing.assert_trainable_have_gradients(lambda p: p["base"] + p["a"] @ p["b"], params)
    with pytest.raises(AssertionError, match="no gradient to 'a', which is trainable"):
        testing.assert_trainable_have_gradients(lambda p: jax.lax.stop_gradient(p["a"]) @ p["b"], params)


def test_a_loss_that_reads_values_is_the_same_as_unwrapped():
    params = hp.lora(hp.quantize(network() | {"w": jnp.ones((2, 2))}, "w"), "w", rank=1, key=jax.random.key(0))
    params = hp.wrap(params, "head", constraint=hp.constraints.positive(), storage="ref")
    assert testing.assert_same_as_unwrapped(lambda p, x: loss(p) + jnp.sum(x @ p["w"]), params, np.ones(2)) is None


def test_each_path_whose_gradient_differs_from_the_unwrapped_one_is_named():
    def through_leaves(params, by):  # the sum has the rules of `base`, so a frozen one cuts off `small`
        shifted = jax.tree.map(lambda x: x + by * params["small"], params["base"])
        return shifted + params["large"]

    params = {"base": hp.Param(1.0, frozen=True), "small": 0.0, "large": 0.0}
    with pytest.raises(AssertionError, match=r":\n- its gradient at 'small', entry \[\] is 0.0, and not 1e-04\nCall"):
        testing.assert_same_as_unwrapped(through_leaves, params, 1e-4)
