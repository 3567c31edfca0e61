"""On eight devices: the same numbers, and no weight gathered for the sake of a rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cycled
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from specialize_helpers import (
    adapted,
    assert_cheap,
    assert_same_meaning,
    compact,
    compiled_gradient,
    equations_in,
    explanation,
    normal,
    quantized,
    results_of,
)

import hijax_params as hp

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")
AXIS_TYPES = ["Auto", "Explicit"]


@pytest.fixture(params=AXIS_TYPES)
def mesh(request):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType[request.param],) * 2)
    with jax.set_mesh(mesh):
        yield mesh


def put(x, *spec):
    return jax.device_put(x, P(*spec))


def split(*shape, axis):
    """An adapted 8-bit weight, whose parts are split along `axis` as `hp.lora` and `hp.quantize` leave them."""
    w = adapted(quantized(np.asarray(normal(*shape)) / 4), stacked=len(shape) - 2)
    whole = "b" if axis == len(shape) - 2 else "a"
    return jax.tree.map_with_path(lambda keys, x: x if keys[0].key == whole else put(x, *[None] * axis, "model"), w)


def split_as(mesh, *spec):
    return {"out_sharding": P(*spec)} if mesh.explicit_axes else {}


def most_sent(loss, *args):
    return max(map(np.prod, results_of(compiled_gradient(hp.specialize(loss), *args), *COLLECTIVES)))


def test_a_tensor_parallel_stack(mesh):
    def loss(layers, x):
        def layer(x, w):
            h = jnp.tanh(jnp.einsum("bd,dhk->bhk", x, w["up"].reshape(32, 8, 8)))
            return x + jnp.dot(h.reshape(4, 64), w["down"], **split_as(mesh, "data")), None

        return jnp.sum(jax.lax.scan(jax.checkpoint(layer), x, layers)[0] ** 2)

    layers = {"up": split(3, 32, 64, axis=2), "down": split(3, 64, 32, axis=1)}
    layers = hp.freeze(layers, index=0)
    x = put(normal(4, 32), "data")
    assert_cheap(loss, layers, x)
    assert most_sent(loss, layers, x) < 32 * 64 // 4


@pytest.mark.parametrize(
    ("kind", "mesh"), cycled(["scattered rows", "last rows", "adapted"], AXIS_TYPES[::-1]), indirect=["mesh"]
)
def test_a_table_that_is_split_by_rows(mesh, kind):
    def loss(table, ids):
        return jnp.sum(jnp.sin(jnp.tanh(table.at[ids].get(**split_as(mesh, "data"))) @ table.T))

    table, ids = put(normal(128, 32), "model"), put(np.array([1, 70, 126, 127]), "data")
    if kind == "adapted":
        table = split(128, 32, axis=0)
    else:
        table = compact(table, [125, 126, 127] if kind == "last rows" else [1, 64, 127])
    assert_cheap(loss, table, ids)
    assert most_sent(loss, table, ids) < 128 * 32 // 4


def test_structures_are_split_into_a_shard_map(mesh):
    @jax.shard_map(in_specs=({"up": P(None, "model"), "down": P("model"), "rows": P()}, P("data")), out_specs=P())
    def loss(w, x):
        y = jax.lax.psum(jnp.tanh(x @ w["up"]) @ w["down"], "model")
        return jax.lax.psum(jnp.sum(jnp.sin(y @ w["rows"].T)), "data")

    w = {"up": split(32, 64, axis=1), "down": split(64, 32, axis=0), "rows": compact(normal(6, 32), [1, 2])}
    assert_cheap(loss, w, put(normal(4, 32), "data"))
    assert most_sent(loss, w, put(normal(4, 32), "data")) < 32 * 64 // 4


def test_it_runs_inside_a_shard_map(mesh):
    def gradient(wrap):
        def local(w, x):
            return jax.lax.pmean(wrap(lambda w, x: jnp.sum(jnp.sin(x @ w @ w.T)))(w, x), "data")

        return jax.jit(jax.grad(jax.shard_map(local, in_specs=(P(), P("data")), out_specs=P())))(w, x).parts["a"].raw

    w, x = adapted(quantized(normal(8, 12))), put(normal(4, 8), "data")
    np.testing.assert_allclose(gradient(hp.specialize), gradient(lambda f: f), atol=1e-4)


def test_a_sharding_constraint_reaches_the_codes_and_the_factor(mesh):
    constrain = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint

    def forward(w, x):
        return x @ constrain(w, P(None, "model"))

    w, x = adapted(quantized(normal(8, 32))), normal(4, 8)
    assert_cheap(lambda w, x: jnp.sum(jnp.sin(forward(w, x))), w, x)
    assert jax.jit(hp.specialize(forward))(w, x).sharding.is_equivalent_to(NamedSharding(mesh, P(None, "model")), 2)


@pytest.mark.parametrize("mesh", ["Auto"], indirect=True)
def test_a_jit_that_places_its_operands_is_kept(mesh):
    product = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P(None, "model")))

    def loss(w, x):
        return jnp.sum(jnp.sin(product(x, w)))

    args = adapted(normal(8, 32)), normal(4, 8)
    assert "DENSE [8, 32] at jit" in explanation(loss, *args)
    calls = [each.params for each in equations_in(jax.make_jaxpr(hp.specialize(loss))(*args))]
    assert any("model" in str(params.get("out_shardings")) for params in calls)
    assert_same_meaning(loss, *args)
