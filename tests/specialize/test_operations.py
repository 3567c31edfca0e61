"""`while_loop`, `ragged_dot` and a weight times a factor stay cheap, and each fallback that costs something is told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, equal
from specialize_helpers import (
    adapted,
    assert_cheap,
    assert_same_meaning,
    assert_trees_close,
    compact,
    explanation,
    normal,
    quantized,
    unwrapping,
)

import hijax_params as hp

SIZES = np.array([2, 0, 3], np.int32)


def generate(params, start, limit):
    """The weights ride in the carry, as they do under `nnx.while_loop`."""

    def step(carry):
        params, h, ids, i = carry
        h = jnp.tanh(h + params["table"][ids[i]] @ params["w"])
        return params, h, ids.at[i + 1].set(jnp.argmax(h @ params["table"].T)), i + 1

    carry = params, jnp.zeros(8), jnp.full(6, start), 0
    return jax.lax.while_loop(lambda c: (c[3] < limit) & (jnp.sum(c[1] @ params["w"]) < 1e3), step, carry)[1:]


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_generation_loop_is_cheap(is_batched):
    params = adapted({"table": quantized(normal(12, 8)), "w": quantized(normal(8, 8))})
    fn, args = (jax.vmap(generate, (None, 0, 0)), np.array([[1, 5], [2, 4]])) if is_batched else (generate, (1, 4))
    assert "DENSE" not in explanation(fn, params, *args)

    def with_slope(wrap):
        return jax.jvp(lambda params: wrap(fn)(params, *args)[0], (params,), (params,)), wrap(fn)(params, *args)

    assert_trees_close(*jax.jit(lambda: (with_slope(hp.specialize), with_slope(unwrapping)))())


def small_change():
    """A bfloat16 weight of ones whose adapter adds 2⁻¹⁰ to each entry, which merging rounds away."""
    w = hp.lora(jnp.ones((4, 4), jnp.bfloat16), None, rank=1, key=jax.random.key(0), alpha=1)
    w.parts["a"].value, w.parts["b"].value = 1.0, 2.0**-10
    return {"w": w}


def through_loop(multiply):
    return lambda p, x: jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, multiply(x, p["w"])), (0, jnp.zeros(4)))[1]


def wide_product(x, w):
    return jnp.dot(x, w, preferred_element_type=jnp.float32)


@pytest.mark.parametrize(
    "multiply", [wide_product, lambda x, w: (x.astype(jnp.float32) * w.astype(jnp.float32)).sum(0)]
)
def test_a_loop_keeps_a_change_that_bfloat16_would_round_away(multiply):
    equal(hp.specialize(through_loop(multiply))(small_change(), jnp.ones(4, jnp.bfloat16)), [4 + 2.0**-8] * 4)


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float32])
def test_a_fallback_that_rounds_an_adapter_says_so(stored):
    params = jax.tree.map(lambda leaf: leaf.astype(stored), small_change())
    fn = through_loop(lambda x, w: wide_product(x, jnp.abs(w.astype(jnp.bfloat16).T).T))
    with pytest.warns(UserWarning, match=r"weight 'w' to bfloat16 at abs \(test_operations.py:\d+\).*float32") as told:
        equal(hp.specialize(fn)(params, jnp.ones(4, jnp.bfloat16)), [4] * 4)
    assert [warning.filename for warning in told] == [__file__]
    assert "; ROUNDED to bfloat16 at abs" in explanation(fn, params, jnp.ones(4, jnp.bfloat16))


LATE_CASTS = {
    "scaled": lambda w: (w * 0.5).astype(jnp.float16),
    "joined": lambda w: jnp.concatenate([w[:2], w[2:]])[:, :3].astype(jnp.bfloat16),
    "masked": lambda w: jnp.where(np.eye(4) == 0, w, 0).astype(jnp.bfloat16),
}


@pytest.mark.parametrize("name", LATE_CASTS)
def test_a_cast_at_or_after_a_fallback_says_that_it_rounds(name):
    params = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), small_change())
    with pytest.warns(UserWarning, match="weight 'w' to b?float16"):
        jax.eval_shape(hp.specialize(lambda p: jnp.ones(4) @ LATE_CASTS[name](p["w"])), params)


def test_a_cast_of_what_a_merged_weight_has_computed_rounds_no_adapter():
    def fn(p):
        return (jnp.eye(4) @ jnp.concatenate([p["w"][:2], p["w"][2:]])).astype(jnp.bfloat16)

    text = explanation(fn, jax.tree.map(lambda leaf: leaf.astype(jnp.float32), small_change()))
    assert "DENSE" in text and "ROUNDED" not in text


def test_a_lookup_of_whole_experts_says_that_it_builds_and_rounds_them():
    def chosen(w):
        return jnp.einsum("ti,tio->to", normal(2, 4, dtype=jnp.bfloat16), w[np.array([2, 0])])

    text = explanation(chosen, adapted(normal(3, 4, 6, dtype=jnp.bfloat16), stacked=1))
    assert "DENSE [2, 4, 6] at gather" in text and "ROUNDED to bfloat16 at gather" in text


def experts(w, x, sizes):
    h = jnp.tanh(jax.lax.ragged_dot(x, w, sizes))
    return jnp.sum(jnp.sin(jax.lax.ragged_dot(h, w.swapaxes(1, 2), sizes)))


@pytest.mark.parametrize(
    "options", [{"stacked": 1}, {"in_axes": (0, 1), "stacked": 0}], ids=["each its own", "one factor shared"]
)
def test_adapters_on_experts_are_cheap(options):
    assert_cheap(experts, adapted(quantized(normal(3, 4, 6)), **options), normal(6, 4), SIZES)


def test_experts_give_the_gradient_of_their_formula():
    w, x = adapted(normal(3, 4, 6), stacked=1), normal(5, 4)
    grads = jax.jit(jax.grad(hp.specialize(lambda w: jax.lax.ragged_dot(x, w, SIZES).sum())))(w)
    totals = np.stack([x[:2].sum(0), np.zeros(4), x[2:].sum(0)])
    close(grads.parts["a"].raw, 1.5 * totals[:, :, None] * np.sum(w.parts["b"].raw, -1)[:, None])


def test_experts_without_a_rule_fall_back():
    assert "DENSE [3, 4, 6] at ragged_dot" in explanation(experts, compact(normal(3, 4, 6), [1]), normal(5, 4), SIZES)
    assert_same_meaning(experts, compact(normal(3, 4, 6), [1]), normal(5, 4), SIZES)


def test_a_weight_times_a_scalar_or_a_vector_is_cheap():
    def loss(params):
        (w, kernel, gain), x = params, normal(5, 4)
        stack = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w @ w.T), None), x, w * gain[:3, None, None])[0]
        uses = [
            x @ (w[0] * 0.1),
            x @ (gain[0] * w[1]),
            x @ -(w[2] / gain[1]),
            x @ (w[0] * gain),
            (w[0] / gain[:4, None]).T @ x.T,
            (2 * w[1] * gain)[np.array([3, 0])],
            jax.lax.ragged_dot(x, w * normal(3, 1, 6), SIZES),
            jax.lax.ragged_dot(x, w * normal(3, 4, 1), SIZES),
            jax.lax.conv_general_dilated(x[None], kernel * gain, (1,), "SAME", dimension_numbers=("NHC", "HIO", "NCH")),
        ]
        return sum(jnp.sum(jnp.sin(y)) for y in [stack, *uses])

    assert_cheap(loss, [adapted(quantized(normal(3, 4, 6)), stacked=1), adapted(normal(3, 4, 6)), 2 + normal(6)])


def test_a_factor_stays_with_its_weight_where_the_product_would_overflow():
    def product(w, x):
        return x @ (w * 2.0**-10).astype(jnp.float16)

    for dtype in (jnp.float16, jnp.float32):
        w = hp.Param(jnp.full((4, 4), 2.0**10, dtype), frozen=True)
        equal(hp.specialize(product)(w, jnp.full(4, 64, jnp.float16)), [256] * 4)


@pytest.mark.parametrize("chosen", [[2, 3], [0, 2]], ids=["neighbours", "apart"])
def test_what_a_map_has_put_under_compact_rows_is_not_read(chosen):
    values, x = 1 + np.abs(normal(4, 4)), normal(4)
    w = jax.tree.map(lambda leaf: 1 / (leaf + 1e-8), compact(jnp.asarray(values), chosen))

    def products(w, x):
        return jnp.stack([w @ x, x @ w])

    close(jax.jit(hp.specialize(products))(w, x), [(1 / values) @ x, x @ (1 / values)])
    close(jax.jit(jax.jacrev(hp.specialize(products), 1))(w, x), [1 / values, 1 / values.T])


@pytest.mark.parametrize(
    ("use", "copy"),
    [
        (lambda w: normal(8) @ w[:, 1:3], "[8, 6] at dot_general"),
        (lambda w: w.reshape(-1)[np.array([1, 2])], "[8, 6] at gather"),
        (lambda w: jnp.sin(w[:, 1:3]), "[8, 6] at sin"),
    ],
)
def test_explain_reports_a_whole_weight_that_is_dequantized_for_a_piece(use, copy):
    assert f"DENSE {copy}" in explanation(use, quantized(normal(8, 6)))
