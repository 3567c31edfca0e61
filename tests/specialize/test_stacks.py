"""Loops and other equations with a body: held layers get no gradient, and structures go in and come out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, cycled, equal, step
from specialize_helpers import (
    KEY,
    Scaled,
    adapted,
    assert_cheap,
    assert_same_meaning,
    compact,
    compiled_gradient,
    equations_in,
    explanation,
    kept_for_backward,
    normal,
    quantized,
    results_of,
    unwrapping,
)

import hijax_params as hp

X = normal(3, 8)


def scanned(stack, x, reverse=False, around=lambda layer: layer):
    x, outputs = jax.lax.scan(around(lambda x, w: (jnp.tanh(x @ w), x.sum())), x, stack, reverse=reverse)
    return jnp.sum(x**2) + outputs @ jnp.arange(len(outputs), dtype=x.dtype)


def loops(loss, *args):
    """The lengths of the loops of the gradient, in the order in which they run."""
    found = equations_in(jax.make_jaxpr(jax.grad(hp.specialize(loss)))(*args))
    return [each.params["length"] for each in found if each.primitive is jax.lax.scan_p]


RUNS = [([1, 2], False, [1, 2, 3, 3, 2]), ([0, 1], True, [4, 2, 2]), ([4, 5], False, [4, 2, 2])]


@pytest.mark.parametrize(("runs", "storage"), cycled(RUNS, ["compact", "array", "hijax"]))
def test_layers_before_the_first_that_trains_have_no_backward_pass(runs, storage):
    trained, reverse, lengths = runs

    def loss(stack, x):
        return scanned(stack, x, reverse)

    stack = compact(normal(6, 8, 8), trained).replace(storage=storage)
    assert loops(loss, stack, X) == lengths
    assert "scan (4 of 6 layers held)" in explanation(loss, stack, X)
    assert_same_meaning(loss, stack, X)


def test_held_layers_get_no_weight_gradient():
    def stacks(wrap):
        program = compiled_gradient(wrap(scanned), compact(normal(7, 8, 8), [1, 2]), X)
        return {shape[0] for shape in results_of(program, "dynamic-update-slice") if shape[1:] == (8, 8)}

    assert stacks(unwrapping) == {7}
    assert stacks(hp.specialize) == {2}


def test_the_data_has_its_gradient_through_held_layers():
    assert_cheap(lambda args: scanned(*args), (hp.freeze(normal(4, 8, 8), index=np.s_[:3]), X))


def in_bfloat16(w):
    return hp.freeze(w, dtype=jnp.bfloat16)


@pytest.mark.parametrize(
    ("base", "around"),
    [(quantized, jax.checkpoint), (quantized, lambda layer: layer), (in_bfloat16, lambda layer: layer)],
    ids=["8-bit with checkpoint", "8-bit", "bfloat16"],
)
def test_fine_tuning_the_upper_layers_keeps_no_weight(around, base):
    def loss(params, ids):
        def layer(h, w):
            return h + jnp.tanh(h * w["gain"] @ w["up"].astype(h.dtype)) @ w["down"].astype(h.dtype), None

        table = params["embed"].astype(jnp.float32)
        h, _ = jax.lax.scan(around(layer), table[ids], params["layers"])
        return jnp.sum(jnp.sin(h @ table.T))

    layers = {"up": base(normal(5, 16, 24) / 4), "down": base(normal(5, 24, 16) / 4), "gain": normal(5, 16)}
    params = adapted(hp.freeze({"embed": base(normal(32, 16)), "layers": layers}), "layers/up", stacked=1)
    params, ids = hp.freeze(params, "layers/up", index=np.s_[:3]), np.array([1, 7, 30])
    assert loops(loss, params, ids) == [3, 2, 2]
    assert max(kept.size for kept in kept_for_backward(hp.specialize(loss), params, ids)) < 16 * 24
    if around is jax.checkpoint:
        assert_cheap(loss, params, ids, tolerance=2e-2)


@pytest.mark.parametrize("base", [lambda w: hp.quantize(w, None), lambda w: hp.freeze(w, dtype=jnp.bfloat16)])
def test_unrolled_layers_are_widened_one_at_a_time(base):
    def unrolled(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w.astype(x.dtype))
        return x.sum()

    layers = jax.eval_shape(lambda: hp.lora(base([jnp.ones((128, 128)) for _ in range(8)]), None, rank=1, key=KEY))
    program = compiled_gradient(hp.specialize(unrolled), layers, normal(2, 128))
    assert program.memory_analysis().temp_size_in_bytes < 2 * normal(128, 128).nbytes


def test_a_quantized_stack_is_not_widened_before_the_loop():
    stack = jax.eval_shape(lambda: hp.lora(hp.quantize(jnp.ones((24, 64, 64)), None), None, rank=1, key=KEY, stacked=1))
    program = compiled_gradient(hp.specialize(scanned), hp.freeze(stack, index=np.s_[:20]), normal(2, 64))
    assert program.memory_analysis().temp_size_in_bytes < stack.parts["base"].parts["codes"].nbytes


@pytest.mark.parametrize("held", [np.s_[:21], np.s_[2:], np.r_[:5, 8:24]], ids=["first", "last", "around"])
def test_a_step_builds_no_gradient_of_the_whole_stack(held):
    stack, tx = hp.freeze(normal(24, 64, 64) / 8, index=held), hp.optimizer(optax.adamw(0.1))

    def train(stack, state, x):
        return step(tx, stack, state, jax.grad(hp.specialize(scanned))(stack, x))

    program = jax.jit(train, donate_argnums=(0, 1)).lower(stack, tx.init(stack), normal(2, 64)).compile()
    assert program.memory_analysis().temp_size_in_bytes < stack.nbytes / 2


def test_a_frozen_stack_is_not_copied_for_an_operation_without_a_rule():
    loss = hp.specialize(lambda args: jax.lax.scan(lambda x, w: (x * w, None), *args)[0])
    assert kept_for_backward(loss, (X, hp.freeze(normal(5, 3, 8)))) == []


def test_a_policy_still_saves_the_product_with_a_quantized_weight():
    def kept(policy):
        layer = jax.checkpoint(lambda w, x: jnp.sum(jnp.sin(x @ w)), policy=policy)
        loss = hp.specialize(lambda args: layer(*args))
        return [kept.shape for kept in kept_for_backward(loss, (quantized(normal(8, 12)), X))]

    assert kept(None) == []
    assert kept(jax.checkpoint_policies.dots_saveable) == [(3, 12)]


def test_a_ragged_mask_makes_few_loops():
    stack = compact(normal(40, 2, 2), np.arange(5, 40, 2))
    lengths = loops(scanned, stack, normal(3, 2))
    assert lengths[0] == 5
    assert len(lengths) < 30
    close(*jax.jit(lambda *args: [wrap(scanned)(*args) for wrap in (hp.specialize, unwrapping)])(stack, normal(3, 2)))


def test_layers_along_another_axis_and_in_groups():
    def loss(stack, x):
        groups = jnp.moveaxis(stack, 1, 0).reshape(3, 2, 8, 8)
        return jax.lax.scan(lambda x, group: (x * jnp.cos(scanned(group, x)), None), x, groups)[0].sum()

    stack = hp.freeze(normal(8, 6, 8), index=np.s_[:, :5])
    assert "scan (2 of 3 layers held), dot_general, scan (1 of 2 layers held)" in explanation(loss, stack, X)
    assert_cheap(loss, stack, X)


def test_a_python_loop_over_a_stack():
    def loss(stack, x):
        for w in stack:
            x = jnp.tanh(x @ w)
        return x.sum()

    stack = hp.freeze(adapted(quantized(normal(3, 8, 8)), stacked=1), index=np.s_[:2])
    assert_cheap(loss, stack, X)


def test_a_dynamic_mask_is_right_and_is_not_split():
    stack = hp.Param(normal(4, 8, 8), mask=np.arange(4)[:, None, None] > 1, dynamic_mask=True)
    assert loops(scanned, stack, X) == [4, 4]
    assert "DENSE because its flag or mask is not static" in explanation(scanned, stack, X)
    assert_same_meaning(scanned, stack, X)


def test_ones_own_derived_is_sliced_only_if_it_says_so():
    def stack(fn):
        return hp.freeze(hp.Derived(fn, gain=normal(4, 8), weight=normal(4, 8, 8)), ["gain", "weight"], index=np.s_[:3])

    assert loops(scanned, stack(Scaled(stacked=1)), X) == [3, 1, 1]
    assert_cheap(scanned, stack(Scaled(stacked=1)), X)
    assert "DENSE [4, 8, 8] at scan" in explanation(scanned, stack(Scaled()), X)
    with pytest.raises(ValueError, match=r"at 'w'.*stacked=1.*'gain' is \(8,\)"):
        hp.specialize(len)({"w": hp.Derived(Scaled(stacked=1), gain=normal(8), weight=normal(4, 8, 8))})


def test_what_falls_back_is_computed_once_and_before_the_loop():
    def loss(w, x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: x @ jnp.sin(w.T), x)
        return jax.lax.cond(x[0, 0] > 0, lambda: jnp.sum(w**2), lambda: jnp.sum(x)) + jnp.max(w)

    w = adapted(normal(8, 8), in_axes=1)
    jaxpr = jax.make_jaxpr(hp.specialize(loss))(w, X)
    merges = [x for x in equations_in(jaxpr) if x.primitive is jax.lax.dot_general_p and x.outvars[0].aval.size == 64]
    assert len(merges) == 1
    loop = next(each for each in jaxpr.eqns if each.primitive is jax.lax.scan_p)
    assert not any(each is merges[0] for each in equations_in(loop.params["jaxpr"]))
    assert_same_meaning(loss, w, X)


def test_a_weight_that_falls_back_in_a_checkpoint_is_not_kept():
    loss = hp.specialize(lambda args: jax.checkpoint(lambda w, x: jnp.sum(x @ jnp.sin(w)))(*args))
    assert kept_for_backward(loss, (quantized(normal(8, 12)), X)) == []


def test_a_weight_that_a_body_hands_back_stays_cheap():
    def loss(stack, x):
        x, stack = jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), w)), x, stack)
        return scanned(stack, x)

    assert_cheap(loss, hp.freeze(adapted(normal(3, 8, 8), stacked=1), index=0), X)


def test_side_effects_keep_their_order_across_runs():
    def visit(stack):
        def layer(_, args):
            seen[count[...]] = args[0]
            count[...] += 1
            return None, args[1].sum()

        return jax.lax.scan(layer, None, (jnp.arange(5), stack), reverse=True)[1]

    seen, count, stack = jax.new_ref(jnp.zeros(5, int)), jax.new_ref(0), compact(jnp.arange(10.0).reshape(5, 2), [2, 3])
    equal(jax.jit(hp.specialize(visit))(stack), [1, 5, 9, 13, 17])
    equal(seen[...], [4, 3, 2, 1, 0])
