"""Quantized checkpoints, written here in NumPy. `against_quantizers.py` has those of the real libraries."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, equal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hijax_params as hp

SHAPE = (8, 40)
FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel().astype(np.float32) / 12


def integers(low, high, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape)


def scales(*shape):
    return np.random.default_rng(1).uniform(0.01, 0.1, shape).astype(np.float32)


def spread(numbers, *tile):
    return np.kron(numbers, np.ones(tile))[: SHAPE[0], : SHAPE[1]]


def words(codes):
    """Eight 4-bit codes in each int32 of a row, from its lowest bits up."""
    return (codes.reshape(len(codes), -1, 8) << 4 * np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)


# Each gives the tensors of one layer, the `quantization_config`, and the real values.


def float8(seed=0):
    codes, s = integers(-15, 16, seed=seed), scales(2, 2)
    tensors = {"weight": codes.astype(jnp.float8_e4m3fn), "weight_scale_inv": s, "input_scale": scales(1)}
    return tensors, {"quant_method": "fp8", "weight_block_size": [6, 32]}, codes * spread(s, 6, 32)


def int8(seed=0):
    codes, s = integers(-127, 128, seed=seed), scales(8)
    return {"weight": codes.astype(np.int8), "SCB": s, "weight_format": np.uint8(0)}, None, codes * s[:, None] / 127


def four_bits(seed=0):
    """Blocks of 16 cross the ends of rows, and their scales are quantized in turn."""
    codes, nested, table, s = integers(0, 16, seed=seed).ravel(), integers(0, 256, 20), scales(256), scales(5)
    state = {"shape": SHAPE, "blocksize": 16, "nested_blocksize": 4, "nested_offset": 0.5}
    tensors = {
        "weight": (codes[::2] * 16 + codes[1::2]).astype(np.uint8)[:, None],
        "weight.absmax": nested.astype(np.uint8),
        "weight.quant_map": FP4,
        "weight.nested_absmax": s,
        "weight.nested_quant_map": table,
        "weight.quant_state.bitsandbytes__fp4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }
    return tensors, None, (FP4[codes] * (table[nested] * s.repeat(4) + 0.5).repeat(16)).reshape(SHAPE)


def packed(seed=0):
    codes, points, s = integers(0, 16, seed=seed), integers(0, 16, (8, 5)), scales(8, 5)
    tensors = {"weight_packed": words(codes), "weight_scale": s, "weight_shape": np.array(SHAPE)}
    return tensors | {"weight_zero_point": words(points.T).T}, None, (codes - spread(points, 1, 8)) * spread(s, 1, 8)


def named(tensors, layer="l"):
    return {f"{layer}.{name}": x for name, x in tensors.items()}


def saved(folder, tensors, config):
    hp.save_weights(folder, named(tensors))
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def shapes(*shape, dtype=jnp.float32, **options):
    return {"l": {"weight": jax.ShapeDtypeStruct(shape or SHAPE, dtype, **options)}}


@pytest.mark.parametrize("make", [float8, int8, four_bits, packed])
def test_each_format_gives_its_real_values_whatever_the_options(make, tmp_path):
    tensors, config, expected = make()
    folder = saved(tmp_path, tensors, config)
    without_scales = {f"l.{name}": None for name in tensors if name not in ("weight", "weight_packed")}
    for options in ({}, {"cast": True, "strict": False}, {"cast": True, "rename": without_scales}):
        close(hp.load_weights(shapes(), folder, **options)["l"]["weight"], expected)
    assert hp.load_weights(shapes(dtype=jnp.bfloat16), folder)["l"]["weight"].dtype == jnp.bfloat16
    assert hp.load_weights({}, folder, rename={"l.weight": None}) == {}

    kept = hp.load_weights(shapes(), folder, keep_quantized=True)
    close(kept["l"]["weight"].value, expected)
    assert kept["l"]["weight"].frozen and hp.summary(kept).nbytes < expected.size * 2
    again = hp.load_weights(kept, {"l.weight": np.float32(expected)})  # it takes plain weights as any quantized one
    assert np.linalg.norm(again["l"]["weight"].value - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize("make", [int8, four_bits, packed])
def test_kept_codes_are_stacked_rearranged_sharded_and_adapted(make):
    layers = [make(seed) for seed in range(2)]
    source = named(layers[0][0], "l.0") | named(layers[1][0], "l.1")
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), P(None, None, None, "x"))
    tree = hp.lora(shapes(2, 2, 20, 8, sharding=sharding), "l", rank=1, key=jax.random.key(0), stacked=(1,))
    layout = {"stacked": {"l": 1}, "transpose": {"l/weight": "heads dim out -> out (heads dim)"}}
    base = hp.load_weights(tree, source, keep_quantized=True, **layout)["l"]["weight"].parts["base"]
    close(base.value, np.stack([values.T.reshape(2, 20, 8) for *_, values in layers], 1))
    assert {leaf.sharding for leaf in jax.tree.leaves(base)} == {sharding}


def test_all_256_bytes_are_kept_without_a_nan():
    codes = np.resize(np.r_[-128:128, 127:-129:-1], (3, 300)).astype(np.int8)
    with jax.debug_nans():
        kept = hp.load_weights(
            shapes(3, 300), named({"weight": codes, "weight_scale": np.float32(2)}), keep_quantized=True
        )
        equal(jax.jit(lambda tree: jax.tree.map(lambda x: x + 0, tree))(kept)["l"]["weight"].value, 2.0 * codes)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_our_own_quantized_weights_are_a_source_too(in_a_file, tmp_path):
    source = tree = hp.quantize({"l": {"weight": scales(*SHAPE)}}, "l", dtype="nf4", block=8)
    if in_a_file:
        hp.save(source := tmp_path / "file", tree)
    equal(hp.load_weights(shapes(), source)["l"]["weight"], tree["l"]["weight"].value)
    kept = hp.load_weights(shapes(40, 8), source, transpose="l", keep_quantized=True)["l"]["weight"]
    assert kept.fn.label == "nf4"
    equal(kept.value, tree["l"]["weight"].value.T)


def test_a_tree_with_places_for_the_scales_gets_the_codes():
    tensors = named(float8()[0])
    loaded = hp.load_weights({name: jnp.zeros_like(x) for name, x in tensors.items()}, tensors)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, tensors))


def test_scales_beside_real_weights_are_ordinary_tensors(tmp_path):
    folder = saved(tmp_path, {"weight": scales(*SHAPE), "weight_scale": scales(1)}, {"quant_method": "gptq"})
    equal(hp.load_weights(shapes(), folder, rename={"*_scale": None})["l"]["weight"], scales(*SHAPE))


def changed(make, **changes):
    tensors, config, _ = make()
    tensors |= {name.replace("__", "."): x for name, x in changes.items()}
    return {name: x for name, x in tensors.items() if x is not None}, config


CODES = integers(0, 99)
REFUSED = {
    "by MLX": ({"weight": np.uint32(CODES[:, :3]), "scales": scales(8, 1), "biases": scales(8, 1)}, None),
    "by GPTQ or AWQ": ({"qweight": np.int32(CODES), "qzeros": np.int32(CODES), "scales": scales(1, 8)}, None),
    "by AWQ": ({"qweight": np.int32(CODES), "scales": scales(1, 8)}, {"quant_method": "awq"}),
    "by MXFP4": ({"down_proj_blocks": np.uint8(CODES), "down_proj_scales": np.uint8(CODES)}, None),
    "by QUARK": (float8()[0], {"quant_method": "quark"}),
    "unknown": ({"weight": np.int8(CODES), "weight_scales": scales(8)}, None),
    "scales are missing": changed(float8, weight_scale_inv=None),
    "size of their blocks": (float8()[0], None),
    "scales are uint8": changed(float8, weight_scale_inv=np.ones((2, 2), np.uint8)),
    "transform_config": (packed()[0], {"transform_config": {"config_groups": {}}}),
    "'g_idx'": changed(packed, weight_g_idx=np.arange(40)),
    "2 bits": changed(packed, weight_shape=np.array([8, 80])),
    "'absmax' is missing": changed(four_bits, weight__absmax=None),
    "do not fit the shape": changed(four_bits, weight=np.ones((95, 1), np.uint8)),
    "not that of fp4": changed(four_bits, weight__quant_map=-FP4),
    "tiles of a GPU": changed(int8, weight_format=np.uint8(2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_refused_whatever_the_options(message, tmp_path):
    folder = saved(tmp_path, *REFUSED[message])
    with pytest.raises(ValueError, match=f"'l\\..* quantized.*{message}"):
        hp.load_weights(shapes(), folder, cast=True, strict=False, rename=lambda x: None if "scale" in x else x)


def test_a_stack_whose_layers_are_quantized_differently_cannot_be_kept():
    source = named(int8()[0], "l.0") | named(packed()[0], "l.1")
    close(hp.load_weights(shapes(2, *SHAPE), source, stacked="l")["l"]["weight"], [int8()[2], packed()[2]])
    with pytest.raises(ValueError, match="at 'l/weight': .*in one way.*without keep_quantized"):
        hp.load_weights(shapes(2, *SHAPE), source, stacked="l", keep_quantized=True)
