"""Quantized checkpoints, against the libraries that saved and dequantized them. This is part of `make test-torch`."""

import json

import bitsandbytes
import compressed_tensors
import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers import AutoHfQuantizer

import hijax_params as hp

pytestmark = pytest.mark.filterwarnings("ignore")  # the peers' own


def tiny_llama():
    """Its rows of 96 weights end in the middle of a block of 64."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def weights_of(model):
    return {name: x.detach().float().numpy() for name, x in model.state_dict().items() if name.endswith(".weight")}


def assert_loads_as(folder, expected, label):
    """As real values and as kept codes, in PyTorch's layout and in Flax's."""
    for transpose in (None, "*_proj.weight"):
        wanted = {name: x.T if transpose and "_proj" in name else x for name, x in expected.items()}
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in wanted.items()}
        for keep in (False, True):
            loaded = hp.load_weights(shapes, folder, transpose=transpose, keep_quantized=keep)
            for name, value in hp.unwrap(loaded).items():
                np.testing.assert_allclose(value, wanted[name], rtol=1e-6, atol=1e-9, err_msg=name)
        assert {loaded[name].fn.label for name in loaded if "_proj" in name} == {label}


@pytest.mark.parametrize(
    ("label", "options"),
    [
        ("nf4", {}),
        ("nf4", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.float32}),
        ("fp4", {}),
        ("fp4", {"bnb_4bit_use_double_quant": True}),
        ("int8", {}),
    ],
)
def test_bitsandbytes(label, options, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "dense")
    bits = {"load_in_8bit": True} if label == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": label}
    config = transformers.BitsAndBytesConfig(**bits, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path / "quantized", max_shard_size="20KB")
    assert_loads_as(tmp_path / "quantized", weights_of(model.dequantize(torch.float32)), label)


def test_our_nf4_has_the_error_of_bitsandbytes():
    w = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    theirs = bitsandbytes.functional.dequantize_4bit(
        *bitsandbytes.functional.quantize_nf4(torch.tensor(w), blocksize=64)
    )
    ours = hp.quantize(w, None, dtype="nf4", block=64).value
    assert np.linalg.norm(ours - w) == pytest.approx(np.linalg.norm(theirs.numpy() - w), rel=0.005)


def test_the_float8_blocks_of_transformers(tmp_path):
    """transformers quantizes a whole model to float8 only on a GPU, so its step for one weight is called here."""
    model, config = tiny_llama(), transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    state, quantize = model.state_dict(), Fp8Quantize(AutoHfQuantizer.from_config(config))
    state |= quantize.convert({name: x for name, x in state.items() if "_proj" in name})
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(model.config.to_dict() | {"quantization_config": config.to_dict()})
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_loads_as(tmp_path, weights_of(theirs), "float8_e4m3fn")


def calibrate(layer, scheme):
    """Scales from the least and the largest weight of each tile."""
    (rows, columns), weight = layer.weight.shape, layer.weight.detach()
    tiles = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, scheme.group_size)}
    tile = scheme.block_structure or tiles[scheme.strategy]
    largest, least = (torch.max_pool2d(x[None], tile, ceil_mode=True)[0] for x in (weight, -weight))
    scale, zero_point = calculate_qparams(-least, largest, scheme)
    layer.weight_scale.data = scale.reshape(-1) if scheme.strategy == "tensor" else scale
    layer.weight_zero_point.data = zero_point.reshape(layer.weight_scale.shape)


@pytest.mark.parametrize(
    ("label", "layout", "scheme"),
    [
        ("float8_e4m3fn", "float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float8_e4m3fn", "float-quantized", {"type": "float", "strategy": "channel"}),
        ("float8_e4m3fn", "float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 64]}),
        ("uint8", "int-quantized", {"strategy": "channel"}),
        ("uint8", "int-quantized", {"strategy": "tensor", "symmetric": False}),
        ("uint8", "pack-quantized", {"strategy": "group", "group_size": 32}),
        ("int4", "pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        ("int4", "pack-quantized", {"num_bits": 4, "strategy": "channel"}),
        ("uint4", "pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False}),
    ],
)
def test_compressed_tensors(label, layout, scheme, tmp_path):
    model, weights = tiny_llama(), quantization.QuantizationArgs(**scheme)
    groups = {"linear": quantization.QuantizationScheme(targets=["Linear"], weights=weights)}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            calibrate(layer, weights)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert_loads_as(tmp_path, weights_of(model), label)
