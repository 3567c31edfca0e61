"""Quantized weights under `specialize`: what crosses devices, and a user's own format."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from specialize_helpers import assert_cheap, assert_trees_close, kept_for_backward, normal

import hijax_params as hp


def sent(program):
    """The types of the arrays that the devices exchange, scalars aside."""
    collectives = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf"= \(?(\w+\[[\d,]+\])[^=]*? (?:{collectives})\(", program.as_text()))


def sharded_gradient(axis_type, dtype, weights, specs, x, x_spec, loss):
    """The compiled gradient with respect to `x`, after a check of its value."""
    mesh = jax.make_mesh((8,), ("x",), (axis_type,))
    params = jax.jit(lambda weights: hp.quantize(weights, None, dtype=dtype))(weights)
    expected = jax.jit(jax.grad(lambda x, params: loss(hp.unwrap(params), x)))(x, params)
    params = [jax.device_put(w, NamedSharding(mesh, spec)) for w, spec in zip(params, specs, strict=True)]
    with jax.set_mesh(mesh):
        x = jax.device_put(x, x_spec)
        program = jax.jit(jax.grad(hp.specialize(loss), 1)).lower(params, x).compile()
        assert_trees_close(program(params, x), expected)
    return program


@pytest.mark.parametrize(
    ("axis_type", "dtype", "codes"), [(AxisType.Auto, "nf4", "64,32]"), (AxisType.Explicit, jnp.int8, "64,64]")]
)
def test_with_data_parallelism_the_codes_of_one_layer_are_gathered(axis_type, dtype, codes):
    def loss(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params[0])[0].sum()

    program = sharded_gradient(axis_type, dtype, [normal(3, 64, 64) / 4], [P(None, "x")], normal(512, 64), P("x"), loss)
    assert {kind.partition("[")[0] for kind in sent(program) if kind.endswith(codes)} == {"u8"}
    assert all(kind.endswith((codes, "64,2]")) and "[3," not in kind for kind in sent(program)), sent(program)


def test_with_tensor_parallelism_nothing_of_a_weight_is_gathered():
    def loss(params, x):
        return jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]).sum()

    weights, specs = [normal(32, 256) / 4, normal(256, 32) / 8], [P(None, "x"), P("x")]
    assert sent(sharded_gradient(AxisType.Auto, "nf4", weights, specs, normal(4, 32), P(), loss)) == {"f32[4,32]"}


def by_column(codes, scales):
    return codes.astype(jnp.float32) * scales


def test_a_format_of_the_users_own_keeps_no_dense_copy():
    def loss(params, x):
        return jnp.sin(jnp.sin(x @ params["w"]) @ params["w"].T).sum()

    w = hp.freeze(hp.Derived(by_column, codes=normal(8, 12, dtype=jnp.float8_e4m3fn), scales=normal(12)))
    params, x = {"w": w, "x": normal(5, 8)}, normal(5, 8)
    kept = kept_for_backward(lambda params: hp.specialize(loss)(params, params["x"]), params)
    assert {x.shape for x in kept} == {(5, 12), (5, 8)}
    assert_cheap(lambda params: loss(params, params["x"]), params)
    assert_cheap(loss, hp.lora({"w": w}, "w", rank=1, key=jax.random.key(0)), x)


def test_frozen_parts_do_not_hide_what_their_function_closes_over():
    def gradient(wrap):
        def loss(gain):
            w = hp.freeze(hp.Derived(lambda codes: codes * gain, codes=normal(8, 12)))
            return wrap(lambda w: jnp.sin(normal(5, 8) @ w).sum())(w)

        return jax.jit(jax.grad(loss))(2.0)

    np.testing.assert_allclose(gradient(hp.specialize), gradient(lambda f: lambda w: f(w.value)), rtol=1e-5)
