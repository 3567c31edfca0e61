"""Quantized weights, against the weights that they were made from."""

import pickle
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, cycled, equal, step
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hijax_params as hp
import hijax_params.linen

KEY = jax.random.key(0)
INTEGERS = [jnp.int8, jnp.int4, "nf4"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def error_of(w, base):
    return np.linalg.norm(w.value - base) / np.linalg.norm(base)


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


BASE = normal(64, 256)


@pytest.mark.parametrize(
    ("dtype", "error", "size"),
    [
        (jnp.int8, 0.007, 0.26),
        (jnp.int4, 0.11, 0.14),
        ("nf4", 0.093, 0.14),  # bitsandbytes has 0.092
        (jnp.float8_e4m3fn, 0.03, 0.26),
        (jnp.float4_e2m1fn, 0.12, 0.26),
    ],
)
def test_a_quantized_weight_is_small_and_close(dtype, error, size):
    w = hp.quantize(BASE, None, dtype=dtype, block=64)
    summary = hp.summary(w)
    assert (w.shape, w.dtype, w.frozen, summary.held) == (BASE.shape, jnp.float32, True, BASE.size)
    assert error_of(w, BASE) < error
    assert sum(leaf.on_device_size_in_bytes() for leaf in jax.tree.leaves(w)) == summary.nbytes <= size * BASE.nbytes


@pytest.mark.parametrize(("shape", "dtype"), cycled([(50, 33), (201, 3), (3, 20, 16), (1001,)], ["nf4", jnp.int8]))
def test_any_shape_can_be_quantized_and_looked_up(shape, dtype):
    base, ids = normal(*shape), np.array([2, 0, -1])
    w = hp.quantize(base, None, dtype=dtype)
    assert error_of(w, base) < (0.1 if dtype == "nf4" else 0.007)

    def reads(w):
        return w[ids], w[..., ids]

    for rows, columns in jax.jit(lambda w: (reads(w), hp.specialize(reads)(w)))(w):
        equal(rows, np.asarray(w.value)[ids])
        equal(columns, np.asarray(w.value)[..., ids])


@pytest.mark.parametrize(("dtype", "top"), [(jnp.int8, 127), (jnp.int4, 7)])
def test_each_pair_of_integers_is_stored_exactly_and_none_as_nan(dtype, top):
    levels = np.arange(-top, top + 1.0, dtype=np.float32)
    pairs = np.stack(np.meshgrid(levels, levels), -1).ravel()
    base = np.pad(np.resize(pairs, (-(-pairs.size // 254), 254)), [(0, 0), (2, 0)], constant_values=top)
    with jax.debug_nans():
        w = hp.quantize(base, None, dtype=dtype, block=256)
        equal(jax.jit(lambda w: w)(w).value, base)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(w))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_codes_survive_steps_files_and_pickles_bit_for_bit(dtype, tmp_path):
    params = hp.lora(hp.quantize({"w": BASE}, "w", dtype=dtype, block=64), "w", rank=2, key=KEY)

    @jax.jit
    def stepped(params):
        grads = jax.grad(lambda p: p["w"].sum())(params)
        by_hand = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        optimizers = hp.optimizer(optax.adamw(0.1)), optax.sgd(0.1, momentum=0.9)
        return by_hand, *(step(tx, params, tx.init(params), grads)[0] for tx in optimizers)

    with jax.debug_nans():
        results = stepped(params)
    assert all(result["w"].parts["b"].value.any() for result in results)
    hp.save(tmp_path / "w", params)
    for result in (*results, hp.load(tmp_path / "w"), pickle.loads(pickle.dumps(params))):
        assert result["w"].parts["base"].fn == params["w"].parts["base"].fn
        assert bits(result["w"].parts["base"]) == bits(params["w"].parts["base"])


@pytest.mark.parametrize("dtype", [jnp.int8, "nf4"])
def test_codes_that_an_update_made_nan_read_as_nan(dtype):
    w = hp.quantize(BASE, None, dtype=dtype, block=64)
    assert np.isnan(jax.tree.map(lambda x: x * np.nan if x.itemsize == 1 else x, w).value).all()


@pytest.mark.parametrize(("axis", "dtype"), [(0, "nf4"), (1, jnp.int8), (2, "nf4"), (2, jnp.float8_e4m3fn)])
def test_layers_may_be_on_any_axis(axis, dtype):
    layers, x = normal(17, 6, 6) / 2, normal(6)
    stack = hp.quantize(np.moveaxis(layers, 0, axis), None, dtype=dtype, stacked=(axis,))
    values = np.moveaxis(np.asarray(stack.value), axis, 0)
    assert np.linalg.norm(values - layers) < 0.1 * np.linalg.norm(layers)
    equal(jax.jit(jax.vmap(lambda w: w.value, axis))(stack), values)

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x, nn.Dense(6, use_bias=False, name="dense")(x)

    model = nn.scan(Layer, variable_axes={"params": axis}, length=17)()
    variables = {"params": {"dense": {"kernel": stack}}}
    for apply in (model.apply, hp.specialize(model.apply)):
        close(jax.jit(apply)(variables, x, None)[1], x @ values, 1e-4)


@pytest.mark.parametrize(("axis_type", "dtype"), [(AxisType.Auto, jnp.int8), (AxisType.Explicit, "nf4")])
def test_parts_are_sharded_as_the_weight_is(axis_type, dtype):
    whole = hp.quantize(BASE, None, dtype=dtype, block=64)
    with jax.set_mesh(mesh := jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2)):
        w = hp.quantize(jax.device_put(BASE, NamedSharding(mesh, P("x", "y"))), None, dtype=dtype, block=64)
        assert {leaf.sharding.spec for leaf in jax.tree.leaves(w)} == {P("x", "y")}
        by_shard = jax.shard_map(lambda w: w.value, in_specs=P("x", "y"), out_specs=P("x", "y"))
        values = jax.jit(lambda w: (w.value, by_shard(w)))(w)
    assert bits(w) == bits(whole)
    equal(values, [whole.value] * 2)


def test_shards_that_cut_through_blocks_are_refused():
    w = hp.quantize(normal(2, 112), None)  # each half has two scales, but they are not those of its 56 weights
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    with pytest.raises(ValueError, match=r"codes of shape \(2, 56\) in blocks of 32 do not fit"):
        jax.shard_map(lambda w: w.value, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"))(w)


@pytest.mark.parametrize(
    ("dtype", "outlier", "codes"),
    [(jnp.float32, 3.38e38, "nf4"), (jnp.float16, 65504, jnp.float8_e4m3fn), (jnp.bfloat16, 1e30, jnp.int8)],
)
def test_zeros_stay_zero_and_an_outlier_harms_only_its_block(dtype, outlier, codes):
    base = normal(3, 40).astype(dtype)
    base[0], base[1, 35] = 0, outlier
    value = np.asarray(jax.jit(lambda x: hp.quantize(x, None, dtype=codes).value)(base))
    assert value.dtype == dtype
    equal(value[0], 0)
    np.testing.assert_allclose(value[1:, :32].astype(float), base[1:, :32].astype(float), atol=0.4)
    np.testing.assert_allclose(float(value[1, 35]), outlier, rtol=0.02)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ([[1, 1, 1], [1, 1, np.nan]], {}, r"at 'l/w': entry \[1, 2\] is NaN or infinite"),
        ([[1, 1, 1], [1, np.inf, 1]], {}, r"at 'l/w': entry \[1, 1\] is NaN or infinite"),
        (1, {}, r"at 'l/w': a float32 of shape \(\)"),
        ([1], {"dtype": jnp.bfloat16}, "hp.freeze"),
        ([1], {"dtype": "nf8"}, '"nf4"'),
        ([1], {"block": 0}, "1 or more"),
        ([1], {"dtype": "nf4", "block": 7}, "even number up to 256"),
        ([1], {"dtype": jnp.int4, "block": 512}, "even number up to 256"),
        ([1], {"stacked": 1}, r"at 'l/w': stacked=1 does not fit the shape \(1,\)"),
        ([[1]], {"stacked": (2,)}, r"stacked=\(2,\) does not fit"),
    ],
)
def test_what_cannot_be_quantized_is_refused(weight, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hp.quantize({"l": {"w": np.float32(weight)}}, "l", **options)


def test_quantizing_before_or_after_adapting_gives_one_tree():
    first = hp.lora(hp.quantize({"w": BASE}, "w", block=64), "w", rank=2, key=KEY)
    second = hp.quantize(hp.lora({"w": BASE}, "w", rank=2, key=KEY), "*", block=64)
    assert jax.tree.structure(first) == jax.tree.structure(second) and bits(first) == bits(second)


def test_releasing_a_quantized_weight_names_merge():
    params = hp.lora(hp.quantize({"w": BASE}, "w", block=64), "w", rank=2, key=KEY)
    base = params["w"].parts["base"]
    with pytest.raises(ValueError, match="at 'w/base': .*hp.merge"):
        hp.unfreeze(params)
    with pytest.raises(ValueError, match="hp.merge"):
        base.frozen = False
    with pytest.raises(ValueError, match="quantized already"):
        hp.quantize(params, "w")
    equal(hp.unfreeze(hp.merge(params, "w/base"))["w"].parts["base"].value, base.value)
    base.parts["codes"].frozen = False
    with pytest.raises(ValueError, match="hp.merge"):
        _ = params["w"].value


def test_an_abstract_tree_gets_abstract_codes_and_real_factors():
    tree = {"w": jax.ShapeDtypeStruct((64, 256), jnp.bfloat16)}
    w = hp.lora(hp.quantize(tree, "w", dtype="nf4"), "w", rank=2, key=KEY)["w"]
    assert w.parts["base"].parts["scales"].raw == jax.ShapeDtypeStruct((64, 8), jnp.bfloat16)
    assert w.parts["a"].value.any() and (w.shape, w.dtype) == ((64, 256), jnp.bfloat16)


@pytest.mark.parametrize("dtype", [jnp.int8, "nf4"])
def test_a_map_over_the_leaves_is_right_or_raises(dtype):
    tree = hp.quantize({"w": BASE / 1000}, "w", dtype=dtype, block=64)
    value = np.asarray(tree["w"].value)

    def mapped(function):
        return jax.tree.map(lambda leaf: jnp.asarray(function(np.asarray(leaf))), tree)

    equal(mapped(np.transpose)["w"].value, value.T)
    equal(mapped(lambda x: x.astype(np.float32))["w"].value, value)
    equal(mapped(lambda x: x.astype(np.float16))["w"].value, value.astype(np.float16))
    for half in (hp.freeze(tree, dtype=jnp.bfloat16), mapped(lambda x: x.astype(jnp.bfloat16))):
        for values in jax.jit(lambda half: (hp.unwrap(half), hp.specialize(lambda x: x)(half)))(half):
            assert values["w"].dtype == half["w"].dtype == jnp.bfloat16
            equal(values["w"], value.astype(jnp.bfloat16))
    with pytest.raises(TypeError, match="cast to float8_e4m3fn has destroyed the codes"):
        hp.unwrap(mapped(lambda x: x.astype(jnp.float8_e4m3fn)))
    with pytest.raises(ValueError, match="do not fit scales of shape .*before hp.quantize"):
        hp.unwrap(mapped(lambda x: x[:, :4]))


def test_a_delta_of_the_first_release_finds_its_base_of_float_codes():
    path = Path(__file__).parents[1] / "stored" / "files" / "version2_quantized_delta.safetensors"
    w = normal(6, 40) * np.float32([1e-3, 1, 1, 30, 3e3, 1e6])[:, None]
    base = hp.quantize({"e4m3": w}, "*", dtype=jnp.float8_e4m3fn)
    base |= hp.quantize({"e2m1": w.T[:, :3]}, "*", dtype=jnp.float4_e2m1fn)
    loaded = hp.load(path, base=base)
    equal(loaded["w"], w)
    for name in base:
        equal(loaded[name].value, base[name].value)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_float_codes_refuse_a_cast_in_which_their_scales_underflow(dtype):
    w = hp.quantize(normal(2, 32) / 1000, None, dtype=dtype)
    with pytest.raises(TypeError, match="a cast to float16 has destroyed.*hp.freeze"):
        _ = jax.tree.map(lambda x: x.astype(jnp.float16), w).value
