"""Adapters with layers on any axis, with DoRA and on pruned weights, against NumPy."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, equal, step
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import hijax_params as hp

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def trained(tree):
    return hp.map(lambda x: x + normal(*x.shape, seed=1) / 2, tree)


def parts_of(w):
    return {name: np.asarray(part.value, float) for name, part in w.parts.items()}


# The shape, the axis of 4 layers, the inputs, and the change of a layer from its factors.
STACKS = {
    "first": ((4, 5, 6), 0, 1, lambda a, b: a @ b),
    "middle": ((6, 4, 5), 1, 2, lambda a, b: (a @ b).T),
    "heads": ((5, 4, 2, 3), 1, 0, lambda a, b: (a @ b).reshape(5, 2, 3)),
    "last": ((2, 3, 5, 4), -1, (0, 1), lambda a, b: (a @ b).reshape(2, 3, 5)),
}


def stack(name, **options):
    shape, axis, in_axes, _ = STACKS[name]
    return hp.lora(normal(*shape), None, rank=2, key=KEY, stacked=(axis,), in_axes=in_axes, **options)


@pytest.mark.parametrize("name", STACKS)
def test_each_layer_has_factors_of_its_own_along_any_axis(name):
    (_, axis, _, change), w = STACKS[name], trained(stack(name))
    a, b, base = (np.moveaxis(parts_of(w)[part], axis, 0) for part in ("a", "b", "base"))
    expected = np.stack([base[i] + change(a[i], b[i]) for i in range(4)], axis)
    for read in (jnp.asarray, jax.vmap(jnp.asarray, axis, axis), hp.specialize(lambda w: w)):
        close(jax.jit(read)(w), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "index"),
    [("first", np.s_[:3]), ("middle", np.s_[:, :3]), ("heads", np.s_[:, :3]), ("last", np.s_[..., :3])],
)
def test_an_index_or_a_mask_holds_layers_along_any_axis(name, index):
    w, axis = trained(stack(name, dora=True)), STACKS[name][1]
    mask = np.ones(w.shape, bool)
    mask[index] = False
    for held in (hp.freeze(w, index=index), hp.wrap(w, mask=mask)):
        for part in ("a", "b", "length"):
            layers = np.moveaxis(held.parts[part].trainable, axis, 0)
            assert not layers[:3].any() and layers[3].all()
    with pytest.raises(ValueError, match="select parts"):
        hp.freeze(w, index=np.s_[:1, :1])


def test_slicing_the_parts_along_another_axis_is_refused():
    with pytest.raises(ValueError, match="does not fit its base.*same axis of layers"):
        jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), stack("middle")).value  # noqa: B018
    twice = hp.lora(normal(2, 5, 3, 6), None, rank=2, key=KEY, stacked=(0, 2))
    with pytest.raises(ValueError, match="which of them were sliced.*hp.specialize"):
        jax.vmap(jnp.asarray)(twice)


def test_an_adapter_that_was_pickled_without_the_newer_fields_has_their_defaults():
    w = hp.lora(normal(4, 5, 6), None, rank=2, key=KEY, stacked=1)
    old = object.__new__(hp.derived.Lora)
    vars(old).update(alpha=2.0, in_axes=(-2,))
    assert pickle.loads(pickle.dumps(old)) == w.fn == dataclasses.replace(w.fn, inputs_from="given")


@pytest.mark.parametrize("read", [lambda f: f, hp.specialize], ids=["plain", "specialized"])
def test_dora_has_the_value_and_the_gradient_of_its_paper(read):
    x, start = normal(3, 5, seed=2), hp.lora(normal(5, 6), None, rank=2, alpha=4, key=KEY, dora=True)
    close(start.value, normal(5, 6))
    w = trained(start)
    a, b, base, length = parts_of(w).values()
    direction = base + 2 * a @ b
    norm = np.linalg.norm(direction, axis=0)
    merged = direction * length / norm
    value, grads = jax.jit(jax.value_and_grad(read(lambda w: jnp.sin(x @ w).sum())))(w)
    outer = x.T @ np.cos(x @ merged)
    close(value, np.sin(x @ merged).sum(), 1e-4)
    close(grads.parts["length"].raw, (outer * direction / norm).sum(0), 1e-3)
    close(grads.parts["a"].raw, 2 * (outer * length / norm) @ b.T, 1e-3)  # the norm counts as a constant
    close(grads.parts["b"].raw, 2 * a.T @ (outer * length / norm), 1e-3)


@pytest.mark.parametrize("name", STACKS)
def test_dora_gives_each_output_of_each_layer_its_length(name):
    (_, axis, in_axes, _), w = STACKS[name], trained(stack(name, dora=True))
    lengths = np.moveaxis(parts_of(w)["length"], axis, 0).reshape(4, -1)
    for read in (jnp.asarray, jax.vmap(jnp.asarray, axis, axis), hp.specialize(lambda w: w)):
        norms = np.sqrt((np.asarray(jax.jit(read)(w)) ** 2).sum(in_axes, keepdims=True))
        close(np.moveaxis(norms, axis, 0).reshape(4, -1), abs(lengths), 1e-4)


@pytest.mark.parametrize("read", [lambda f: f, hp.specialize], ids=["plain", "specialized"])
def test_dora_leaves_an_output_of_zeros_finite(read):
    w = hp.lora(normal(5, 6) * np.arange(6, dtype="f"), None, rank=2, key=KEY, dora=True)
    value, grads = jax.jit(jax.value_and_grad(read(lambda w: (jnp.ones(5) @ w).sum())))(w)
    close(value, w.parts["base"].value.sum(), 1e-4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(grads))


KEPT = np.arange(64).reshape(8, 8) % 3 > 0


def pruned(dynamic=False):
    """Entry [0, 1] is zero and free, and [0, 2] is held at its value. Neither is pruned."""
    base, mask = normal(8, 8) * KEPT, KEPT.copy()
    base[0, 1], mask[0, 2] = 0, False
    return {"w": hp.Param(base, mask=mask, dynamic_mask=dynamic)}


@pytest.mark.parametrize(
    ("dynamic", "dora", "read"),
    [(False, False, hp.specialize), (True, True, hp.specialize), (True, False, None), (False, True, None)],
)
def test_an_adapter_on_a_pruned_weight_keeps_its_zeros(dynamic, dora, read):
    def loss(params):
        return jnp.sin(normal(3, 8) @ params["w"]).sum()

    params, tx = hp.lora(pruned(dynamic), "w", rank=2, key=KEY, dora=dora), hp.optimizer(optax.adamw(0.1))
    gradient = jax.grad(read(loss) if read else loss)
    params = jax.jit(lambda p: step(tx, p, tx.init(p), gradient(p))[0])(params)
    merged = hp.merge(params)["w"]
    for value in (params["w"].value, merged.value, params["w"][np.arange(8)], jnp.eye(8) @ params["w"]):
        equal(value != 0, KEPT)
    equal(merged.mask, KEPT)
    assert merged.dynamic_mask == dynamic
    assert hp.summary(params).pruned == hp.summary(merged).pruned == (~KEPT).sum()
    expected = jax.grad(lambda params: loss({"w": params["w"].value}))(params)
    close(jax.jit(gradient)(params)["w"].parts["a"].raw, expected["w"].parts["a"].raw, 1e-3)


def test_the_zeros_outlast_a_release_quantizing_a_scan_and_a_tie():
    layers = hp.pruning.apply({"w": normal(2, 8, 8), "again": normal(2, 8, 8)}, {"w": KEPT})
    params = hp.lora(hp.tie(layers, "again", to="w"), ["w", "again"], rank=2, key=KEY, stacked=1)
    for released in (hp.unfreeze(params, "w"), hp.quantize(params, "w", block=4)):
        equal(hp.unwrap(trained(released))["again"] != 0, [KEPT] * 2)
    assert not hp.unfreeze(params, "w", index=0)["w"].parts["mask"].trainable.any()
    equal(jax.lax.map(jnp.asarray, trained(params)["w"]) != 0, [KEPT] * 2)


def test_a_mask_that_prunes_nothing_costs_nothing():
    assert list(hp.lora(hp.freeze(normal(4, 4), index=0), None, rank=1, key=KEY).parts) == ["a", "b", "base"]


def test_a_pruned_weight_that_is_only_a_shape_is_refused():
    with pytest.raises(ValueError, match="at 'w': .*mask but no values.*Load the weights first"):
        hp.lora(jax.eval_shape(pruned), "w", rank=1, key=KEY)


def test_a_plain_float8_base_names_quantize():
    with pytest.raises(TypeError, match="at 'w': .*float8_e4m3fn.*hp.quantize"):
        hp.lora({"w": jnp.ones((4, 4), jnp.float8_e4m3fn)}, "w", rank=1, key=KEY)


def test_specialized_dora_costs_about_what_lora_does_and_widens_one_layer_at_a_time():
    def cost(dora, base, loss):
        tree = jax.eval_shape(
            lambda base: hp.lora(hp.quantize(base, None), rank=4, key=KEY, dora=dora, in_axes=0), base
        )
        gradient = jax.grad(lambda trainable, rest, x: hp.specialize(loss)(hp.combine(trainable, rest), x))
        program = jax.jit(gradient).lower(*hp.partition(tree), jax.ShapeDtypeStruct((128, 512), jnp.float32)).compile()
        return program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes

    def unrolled(layers, x):
        return functools.reduce(lambda h, w: jnp.tanh(h @ w), layers, x).sum()

    layers = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 6
    (flops, temporaries), (lora_flops, lora_temporaries) = (cost(dora, layers, unrolled) for dora in (True, False))
    assert flops < 1.15 * lora_flops and temporaries < lora_temporaries + 3 * 512 * 512 * 4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(None, None, "x"), P("x")], ids=["outputs", "layers"])
def test_dora_and_the_mask_are_sharded_as_the_weight_is(axis_type, spec):
    def loss(params):
        return jnp.sin(jnp.einsum("ti,lio->lto", normal(3, 8), params["w"])).sum()

    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    with jax.set_mesh(mesh):
        base = hp.Param(jax.device_put(normal(2, 8, 8) * KEPT, spec), mask=KEPT)
        params = hp.lora({"w": base}, rank=2, key=KEY, dora=True, stacked=1)
        assert params["w"].parts["mask"].sharding.is_equivalent_to(base.sharding, 3)
        assert params["w"].parts["length"].sharding.shard_shape((2, 8)) == ((1, 8) if spec[0] else (2, 4))
        ours, plain = jax.jit(lambda p: [jax.grad(f)(p) for f in (hp.specialize(loss), lambda p: loss(hp.unwrap(p)))])(
            params
        )
    for name in ("b", "length"):
        close(ours["w"].parts[name].raw, plain["w"].parts[name].raw, 1e-4)


def test_a_pruned_bfloat16_weight_keeps_a_change_that_merging_would_round_away():
    w = hp.lora(hp.Param(jnp.asarray(KEPT, jnp.bfloat16), mask=KEPT), None, rank=1, key=KEY)
    w.parts["a"].value, w.parts["b"].value = 1.0, 2.0**-10
    product = hp.specialize(lambda w: jnp.dot(jnp.ones(8, jnp.bfloat16), w, preferred_element_type=jnp.float32))
    equal(product(w), KEPT.sum(0) * (1 + 2.0**-10))


@pytest.mark.parametrize("adapted", ["w", "tied"])
def test_an_untrained_dora_starts_at_its_base_after_quantizing(adapted):
    tree = hp.tie({"w": normal(8, 4), "tied": normal(8, 4)}, "tied", to="w")
    tree = hp.lora(tree, adapted, rank=2, key=KEY, dora=True)
    quantized = hp.quantize(tree, "w", dtype="nf4")
    close(hp.unwrap(quantized)[adapted], hp.unwrap(hp.without_adapters(quantized))[adapted])
    tree = trained(hp.unfreeze(hp.freeze(tree), f"{adapted}/length"))
    equal(hp.quantize(tree, "w", dtype="nf4")[adapted].parts["length"].value, tree[adapted].parts["length"].value)


def test_a_pruned_weight_must_be_adapted_before_it_is_quantized():
    tree = {"w": normal(8, 4)}
    tree = hp.pruning.apply(tree, hp.pruning.magnitude(tree, 0.5))
    with pytest.raises(ValueError, match="'w'.*was pruned.*hp.lora before hp.quantize"):
        hp.lora(hp.quantize(tree, "w"), "w", rank=2, key=KEY)
    assert np.sum(trained(hp.quantize(hp.lora(tree, "w", rank=2, key=KEY), "w"))["w"].value == 0) == 16
    for other in (hp.wrap(tree, "w", mask=None), hp.freeze({"w": normal(8, 4)}, index=0)):
        assert trained(hp.lora(hp.quantize(other, "w"), "w", rank=2, key=KEY))["w"].value.all()


def test_adapters_that_are_stacked_along_another_axis_are_refused():
    w = hp.lora(normal(3, 4), None, rank=2, key=KEY)
    with pytest.raises(ValueError, match="does not fit its base.*same axis of layers"):
        _ = jax.tree.map(lambda x: jnp.stack([x] * 3, 1), w).value
