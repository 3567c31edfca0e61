"""Adapters, against the merged weight in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, equal, step
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hijax_params as hp

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def trained(tree):
    return hp.map(lambda x: x + normal(*x.shape, seed=1), tree)


# The shape, the options, the shapes of the factors with their axes apart, and their product.
LAYOUTS = {
    "matrix": ((5, 3), {}, (5, 2), (2, 3), "ir,ro->io"),
    "torch": ((3, 5), {"in_axes": -1}, (5, 2), (2, 3), "ir,ro->oi"),
    "query": ((5, 4, 3), {"in_axes": 0}, (5, 2), (2, 4, 3), "ir,rhw->ihw"),
    "convolution": ((3, 3, 4, 5), {}, (3, 3, 4, 2), (2, 5), "xyir,ro->xyio"),
    "torch convolution": ((5, 4, 3), {"in_axes": (1, 2)}, (4, 3, 2), (2, 5), "ixr,ro->oix"),
    "stack": ((6, 4, 3, 5), {"in_axes": 2, "stacked": 1}, (6, 3, 2), (6, 2, 4, 5), "lir,lrhw->lhiw"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_value_and_gradients_are_those_of_the_merged_weight(layout):
    shape, options, a_shape, b_shape, product = LAYOUTS[layout]
    base = normal(*shape)
    start = hp.lora({"w": base, "other": 1.0}, "w", rank=2, key=KEY, alpha=6, **options)
    equal(start["w"].value, base)
    assert start["other"] == 1.0 and start["w"].parts["a"].value.all()
    w = trained(start)["w"]
    a, b = w.parts["a"].value.reshape(a_shape), w.parts["b"].value.reshape(b_shape)
    merged = base + 3 * np.einsum(product, a, b)
    close(w.value, merged, 1e-4)
    close(hp.merge(w).value, merged, 1e-4)
    grads = hp.unwrap(jax.jit(jax.grad(lambda w: jnp.sin(w).sum()))(w), raw=True)
    left, right, result = product.replace("->", ",").split(",")
    close(grads["a"].reshape(a_shape), 3 * np.einsum(f"{result},{right}->{left}", np.cos(merged), b), 1e-3)
    close(grads["b"].reshape(b_shape), 3 * np.einsum(f"{result},{left}->{right}", np.cos(merged), a), 1e-3)
    assert not grads["base"].any()
    if "stacked" in options:
        close(jax.lax.map(jnp.asarray, w), merged, 1e-4)
        assert not np.allclose(start["w"].parts["a"][0], start["w"].parts["a"][1])


PRODUCTS = {
    "x @ w": lambda w: jnp.asarray(normal(3, 40)) @ w,
    "numpy @ w": lambda w: normal(40) @ w,
    "w @ x": lambda w: w @ normal(64, 3),
    "w[ids]": lambda w: w[jnp.array([[1, 39], [1, 0]])],
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("in_axes", [0, 1])
def test_products_and_lookups_build_nothing_dense(name, in_axes):
    def loss(w):
        return jnp.sin(PRODUCTS[name](w) / 9).sum()

    w = trained(hp.lora(normal(40, 64), None, rank=2, key=KEY, in_axes=in_axes))
    factors, base = hp.partition(w)
    gradient = jax.value_and_grad(lambda factors: loss(hp.combine(factors, base)))
    (value, grads), (expected, dense) = gradient(factors), jax.value_and_grad(lambda w: loss(w.value))(w)
    close(value, expected, 1e-3)
    for part in "ab":
        close(grads.parts[part].raw, dense.parts[part].raw, 1e-3)
    made = [var.aval.shape for equation in jax.make_jaxpr(gradient)(factors).eqns for var in equation.outvars]
    assert (40, 64) not in made and (64, 40) not in made


def test_factors_are_float32_over_half_precision_and_train_at_a_small_rate():
    w = hp.lora(jnp.ones((4, 3), jnp.bfloat16), None, rank=2, key=KEY)
    assert (w.dtype, w.parts["a"].dtype, (jnp.ones(4, jnp.bfloat16) @ w).dtype) == (
        jnp.bfloat16,
        jnp.float32,
        jnp.bfloat16,
    )
    tx = hp.optimizer(optax.adam(1e-6))
    close(abs(step(tx, w, tx.init(w), jax.grad(lambda w: w.sum().astype(float))(w))[0].parts["b"].value), 1e-6, 1e-7)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_parts_are_sharded_as_the_weight_is(axis_type):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        base = jax.device_put(normal(8, 128), NamedSharding(mesh, P("x", "y")))
        w = hp.lora(hp.quantize(base, None), None, rank=2, key=KEY)
        specs = [site.sharding.spec for site in jax.tree.leaves(w)]
        assert specs == [P("x", None), P(None, "y"), P("x", "y"), P("x", "y")]
        assert abs(jax.jit(jnp.asarray)(w) - base).max() < 0.03


def test_equal_adapters_do_not_recompile_and_can_be_exported():
    def build():
        return hp.lora(hp.quantize(normal(4, 32), None), None, rank=2, key=KEY, alpha=4)

    total = jax.jit(jnp.sum)
    assert jax.tree.structure(build()) == jax.tree.structure(build())
    close(jax.export.deserialize(jax.export.export(total)(build()).serialize()).call(build()), total(build()))


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("l/w", {"rank": 0}, "at 'l/w': rank=0"),
        ("l", {}, r"at 'l/b': the shape is \(3,\)"),
        ("l/w", {"stacked": 1}, "at 'l/w': .* with 1 for layers"),
        ("done", {}, "at 'done': .*adapted already"),
        ("done/base", {}, "at 'done/base': .*adapted already"),
        ("l/w", {"in_axes": (0, 1)}, "at 'l/w': in_axes"),
        ("l/w", {"in_axes": 2}, "at 'l/w': in_axes"),
    ],
)
def test_what_cannot_be_adapted_is_refused_with_its_path(where, options, message):
    tree = hp.lora({"l": {"w": normal(3, 3), "b": normal(3)}, "done": normal(3, 3)}, "done", rank=1, key=KEY)
    with pytest.raises(ValueError, match=message):
        hp.lora(tree, where, key=KEY, **{"rank": 1} | options)


def test_a_rule_for_the_value_is_not_given_to_the_factors():
    params = hp.lora({"w": normal(4, 4)}, "w", rank=2, key=KEY)
    for change in (lambda: hp.wrap(params, "w", bounds=(-9, 9)), lambda: hp.pruning.magnitude(params, 0.5)):
        with pytest.raises(ValueError, match="'w' is a derived parameter.*hp.merge"):
            change()
    assert list(hp.pruning.magnitude(params, 0.5, where="w/a")) == ["w/a"]


def test_entries_of_a_derived_weight_can_be_held_by_layer_only():
    square = hp.lora({"w": normal(4, 4)}, "w", rank=4, key=KEY)
    for tree in (square, {"w": hp.derived.simplex(np.full(4, 0.25))}, {"w": hp.derived.orthogonal(np.eye(4))}):
        for change in (lambda t: hp.freeze(t, "w", index=0), lambda t: hp.wrap(t, mask=np.arange(4) > 0)):
            with pytest.raises(ValueError, match="'w' is a derived parameter.*select parts such as 'w/"):
                change(tree)
    assert hp.summary(hp.freeze(square, "w/b", index=0)).trainable == 28


def test_a_glob_for_biases_leaves_the_factors_of_that_name_alone():
    params = hp.lora({"l": {"w": normal(4, 4), "b": normal(4)}}, "l/w", rank=1, key=KEY)
    assert [hp.summary(hp.freeze(params, where)).trainable for where in ("*/b", "*/w/b", "*/a")] == [8, 8, 8]
    assert not hp.freeze(params, "*/b")["l"]["w"].parts["b"].frozen


def test_a_row_out_of_range_is_read_and_differentiated_as_in_the_merged_table(run):
    tree, ids = trained(hp.lora({"w": normal(6, 4)}, "w", rank=2, key=KEY)), jnp.array([-7, -6, -1, 5, 6, 99])
    ours = run(jax.value_and_grad(lambda tree, ids: jnp.sin(tree["w"][ids]).sum()))(tree, ids)
    merged = jax.value_and_grad(lambda tree: jnp.sin(tree["w"].value[ids]).sum())(tree)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(merged), strict=True):
        close(x, y, 1e-4)


def test_each_half_of_a_partition_has_a_summary():
    trainable, frozen = hp.partition(hp.lora({"w": normal(4, 3)}, "w", rank=2, key=KEY))
    assert [(row.path, row.trainable) for row in hp.summary(trainable).rows] == [("w/a", 8), ("w/b", 6)]
    assert hp.summary(frozen).held == 12
