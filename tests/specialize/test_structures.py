"""Adapters, quantized and frozen weights and compact tables: what is cheap, absent, and never bypassed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, equal
from specialize_helpers import (
    Scaled,
    adapted,
    assert_cheap,
    assert_same_meaning,
    assert_trees_close,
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

IDS = np.array([[0, 11], [3, 10]])
TABLES = {
    "adapted": lambda: adapted(normal(12, 8)),
    "adapted 8-bit": lambda: adapted(quantized(normal(12, 8))),
    "blocks along the rows": lambda: adapted(quantized(normal(12, 8), block=18)),
    "last rows": lambda: compact(normal(12, 8), [10, 11]),
    "scattered rows": lambda: compact(normal(12, 8), [0, 3, 7]),
    "one column": lambda: compact(normal(12, 8), [2], axis=1),
    "own": lambda: hp.Derived(Scaled(), gain=normal(8), weight=adapted(quantized(normal(12, 8)))),
}


def tied_model(table, ids):
    h = jnp.tanh(jnp.take(table, ids, axis=0) + table[ids[::-1]])
    return jnp.sum(jnp.sin(jax.nn.softmax(h @ table.T) @ table))


@pytest.mark.parametrize("kind", TABLES)
def test_a_tied_table_is_never_dense(kind):
    assert_cheap(tied_model, TABLES[kind](), IDS)


@pytest.mark.parametrize("kind", ["adapted 8-bit", "scattered rows"])
def test_the_compiled_program_has_no_dense_gradient(kind):
    def dense_products(wrap):
        program = compiled_gradient(wrap(tied_model), TABLES[kind](), IDS)
        return [shape for shape in results_of(program, "dot", "scatter") if sorted(shape)[-2:] == [8, 12]]

    assert dense_products(unwrapping)
    assert not dense_products(hp.specialize)


def test_an_adapter_gives_the_gradient_of_its_formula(run):
    w, x, y = adapted(normal(6, 4)), normal(3, 6), normal(3, 4)
    a, b = (np.asarray(w.parts[name]) for name in "ab")
    grads = run(jax.grad(hp.specialize(lambda w: jnp.sum(x @ w * y))))(w).parts
    close(grads["a"].raw, 1.5 * x.T @ y @ b.T)
    close(grads["b"].raw, 1.5 * a.T @ x.T @ y)
    equal(grads["base"].raw, 0)


@pytest.mark.parametrize("mode", ["fill", "clip", None])
def test_ids_out_of_range_behave_as_on_an_array(mode):
    def loss(table, ids):
        rows = table[ids] if mode is None else jnp.take(table, ids, axis=0, mode=mode)
        return jnp.nansum(jnp.sin(rows))

    assert_cheap(loss, adapted(compact(normal(12, 8), [0, 11])), np.array([-13, -1, 4, 12, 99], np.int8))
    assert_cheap(loss, compact(normal(12, 8), [0, 11]), np.array([0, 11, 12, 2**31 + 5], np.uint32))


@pytest.mark.parametrize("kind", ["last rows", "own"])
def test_a_lookup_of_one_id_in_a_loop(kind, x64):
    def loss(table, ids):
        return jax.lax.scan(lambda h, i: (jnp.tanh(h + table[i]), None), normal(8), ids)[0].sum()

    assert_cheap(loss, TABLES[kind](), np.array([11, 3, -2, 40]))


@pytest.mark.parametrize(
    "transposed",
    [lambda w: jax.lax.broadcast_in_dim(w, (4, 1, 4), (2, 0))[:, 0], lambda w: jax.lax.reshape(w, (4, 4), (1, 0))],
    ids=["broadcast", "reshape"],
)
def test_a_move_that_also_transposes(transposed):
    w, x = adapted(normal(4, 4)), normal(4)
    close(jax.jit(hp.specialize(lambda w: transposed(w) @ x))(w), x @ w.value)


def test_what_a_map_has_put_under_the_trainable_rows_is_not_read():
    assert_cheap(tied_model, jax.tree.map(lambda leaf: leaf + 0.25, TABLES["last rows"]()), IDS)


@pytest.mark.parametrize(("layout", "in_axes"), [("HWIO", None), ("OIHW", (1, 2, 3)), ("OIHW", 1)])
def test_a_convolution_goes_through_the_factors(layout, in_axes):
    def loss(kernel, x):
        numbers = ("NHWC", layout, "NCHW")
        return jnp.sum(jnp.sin(jax.lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, (1, 2), numbers)))

    kernel = normal(*({"H": 2, "W": 3, "I": 4, "O": 5}[axis] for axis in layout))
    assert_cheap(loss, adapted(quantized(kernel), in_axes=in_axes), normal(2, 5, 5, 4))


def test_a_grouped_convolution_falls_back():
    def loss(kernel, x):
        return jnp.sum(jnp.sin(jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=2)))

    args = adapted(normal(6, 2, 3), in_axes=(1, 2)), normal(1, 4, 5)
    assert "DENSE [6, 2, 3] at conv_general_dilated" in explanation(loss, *args)
    assert_same_meaning(loss, *args)


BASES = {"8-bit": quantized, "bfloat16": lambda w: hp.freeze(w, dtype=jnp.bfloat16)}


@pytest.mark.parametrize("base", BASES)
def test_no_copy_of_a_frozen_weight_is_kept_for_the_backward_pass(base):
    def loss(w, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ w.astype(jnp.float32)) @ w.astype(jnp.float32).T))

    def largest(wrap):
        return max(kept.size for kept in kept_for_backward(wrap(loss), w, normal(3, 16)))

    w = adapted(BASES[base](normal(16, 24)))
    assert largest(unwrapping) == 16 * 24
    assert largest(hp.specialize) == 3 * 24
    assert_cheap(loss, w, normal(3, 16), tolerance=3e-2)


def test_half_precision_keeps_its_dtypes_under_strict_promotion():
    def loss(params, x):
        h = x @ params["w"].astype(jnp.bfloat16) @ params["half"] + params["half"][IDS[0] % 8]
        return jnp.sum(jnp.dot(h, params["half"].T, preferred_element_type=jnp.float32) ** 2)

    params = adapted({"w": normal(6, 8), "half": normal(8, 4, dtype=jnp.bfloat16)})
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_cheap(loss, params, normal(2, 6, dtype=jnp.bfloat16), tolerance=3e-2)


def test_complex_weights():
    params = [adapted(normal(4, 6) * (1 + 2j)), compact(normal(6, 5) * (2 - 1j), [1, 3])]
    assert_cheap(lambda params, x: jnp.sum(jnp.abs(x @ params[0] @ params[1])), params, normal(4) + 1j)


def test_a_cast_that_is_there_for_its_rounding_is_not_followed():
    def loss(w):
        return jnp.sum(normal(4) @ w.astype(jnp.float8_e5m2).astype(jnp.float32))

    assert "at convert_element_type" in explanation(loss, adapted(normal(4, 6)))
    assert_same_meaning(loss, adapted(normal(4, 6)))


@pytest.mark.parametrize("kind", ["adapted 8-bit", "last rows", "own"])
def test_every_product_has_the_precision_that_was_asked_for(kind):
    loss = hp.specialize(lambda w, x: jnp.sum(jnp.dot(x, w, precision="high")))
    jaxpr = jax.make_jaxpr(jax.grad(loss))(TABLES[kind](), normal(3, 12))
    found = {each.params["precision"] for each in equations_in(jaxpr) if each.primitive is jax.lax.dot_general_p}
    assert found == {(jax.lax.Precision.HIGH,) * 2}


@jax.custom_vjp
def doubled_backward(x, w):
    return x @ w


doubled_backward.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 2 * saved[0].T @ g))


@jax.custom_jvp
def tripled_forward(x, w):
    return x @ w


tripled_forward.defjvps(None, lambda tangent, _, x, w: 3 * x @ tangent)


@pytest.mark.parametrize(("product", "factor"), [(doubled_backward, 2), (tripled_forward, 3)], ids=["vjp", "jvp"])
def test_a_custom_derivative_is_not_bypassed(product, factor):
    w, x = adapted(normal(6, 4)), normal(3, 6)
    grads = jax.jit(jax.grad(hp.specialize(lambda w: jnp.sum(jax.checkpoint(product)(x, w)))))(w)
    close(grads.parts["b"].raw, factor * 1.5 * w.parts["a"].raw.T @ x.T @ np.ones((3, 4)))


def test_stop_gradient_is_followed():
    def loss(params, x):
        return sum(jnp.sum(jnp.sin(x @ w) * (x @ jax.lax.stop_gradient(w))) for w in params)

    assert_cheap(loss, [TABLES["adapted"](), TABLES["last rows"]()], normal(12))


def test_a_hook_sees_one_cotangent_as_under_unwrap():
    def cotangents(wrap):
        seen = []

        def hook(cotangent):
            seen.append(cotangent)
            return cotangent

        params = {"rows": compact(normal(4, 3), [1], hook=hook), "tie": normal(3, 4), "w": adapted(normal(3, 5))}
        params["frozen"] = hp.Param(normal(6), frozen=True, hook=hook)
        params = hp.tie(hp.wrap(params, "w/a", hook=hook), "tie", to="rows", fn=jnp.transpose)
        loss = wrap(lambda p: jnp.sum(p["rows"] @ p["tie"] @ p["rows"] @ p["w"]) * p["frozen"].sum())
        return jax.jit(lambda params: (jax.grad(loss)(params), sorted(seen, key=np.shape))[1])(params)

    expected = cotangents(unwrapping)
    assert {(3, 2), (4, 3)} <= set(map(np.shape, expected))
    assert_trees_close(cotangents(hp.specialize), expected)


def test_a_built_in_hook_keeps_a_compact_table_cheap():
    assert_cheap(tied_model, compact(normal(12, 8), [3, 10], hook=hp.hooks.clip_norm(0.01)), IDS, tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "fate"),
    [
        ({"mask": np.arange(12)[:, None] > 9, "constraint": hp.constraints.positive()}, "cheap in lookup; DENSE"),
        ({"mask": np.eye(12, 8, dtype=bool)}, "cheap in lookup; DENSE"),
        ({"mask": np.eye(12, 8, dtype=bool), "hook": jnp.negative}, "DENSE because a constraint or a hook of your own"),
    ],
)
def test_a_compact_table_without_a_rule_for_products_says_so(options, fate):
    table = hp.Param(jnp.abs(normal(12, 8)), storage="compact", **options)
    assert fate in explanation(tied_model, table, IDS)
    assert_same_meaning(tied_model, table, IDS)


def test_a_tie_passes_its_targets_structure_on():
    params = {"embed": adapted(quantized(normal(12, 8))), "head": normal(8, 12)}
    params = adapted(hp.tie(params, "head", to="embed", fn=jnp.transpose), "head")
    assert_cheap(lambda p, ids: jnp.sum(jnp.sin(p["embed"][ids] @ p["head"])), params, IDS)


def test_a_derived_without_shortcuts_is_dense_and_right():
    params = {"q": hp.Derived(lambda w, gain: w * gain, w=adapted(normal(12, 8)), gain=normal(8))}
    assert "q    derived; DENSE because its function has no" in explanation(lambda p: tied_model(p["q"], IDS), params)
    assert_same_meaning(lambda p: tied_model(p["q"], IDS), params)


def test_a_frozen_operand_of_a_linear_solve():
    def loss(params):
        return sum(map(jnp.sum, solve([2 * x for x in params])))

    @jax.jit
    def solve(b):
        return jax.lax.custom_linear_solve(lambda x: [2 * x[0], x[1]], b, lambda _, b: [b[0] / 2, b[1]], symmetric=True)

    grads = jax.jit(jax.grad(hp.specialize(loss)))([hp.Param(normal(3), frozen=True), normal(3)])
    close(hp.unwrap(grads, raw=True), [[0, 0, 0], [2, 2, 2]])


def test_a_shortcut_of_the_wrong_shape_is_refused():
    class Transposed(Scaled):
        def rmatmul(self, x, gain, weight):
            return super().rmatmul(x, gain, weight).T

    params = {"w": hp.Derived(Transposed(), gain=normal(8), weight=normal(4, 8))}
    with pytest.raises(ValueError, match=r"at 'w': `rmatmul` .* returned shape \(8, 3\).* must return \(3, 8\)"):
        hp.specialize(lambda params: normal(3, 4) @ params["w"])(params)
