"""Our files in transformers, and theirs in ours. This is `make test-torch`.

The model is a tiny random Llama. Ours has its layers stacked under `scan`, and its matrices transposed.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from helpers import equal

import hijax_params as hp

LAYERS, WIDTH, HEADS, GROUPS, HIDDEN, WORDS = 3, 16, 4, 2, 24, 32
IDS = np.random.default_rng(0).integers(0, WORDS, (2, 7))
KEY = jax.random.key(0)
LAYOUT = {
    "rename": {"model.*_proj.weight": "*_proj/kernel", "model.*.weight": "*", "lm_head.weight": "lm_head"},
    "stacked": "layers",
    "transpose": "*_proj/kernel",
}


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        initializer_range=0.3,
        **options,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    return randomized(model, "norm", 1.0)


def randomized(model, word, mean=0.0):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if word in name:
                weight.normal_(mean, 0.2)
    return model


def shapes():
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    def dense(**sizes):
        return {f"{name}_proj": {"kernel": array(LAYERS, *size)} for name, size in sizes.items()}

    narrow = WIDTH, WIDTH // HEADS * GROUPS
    layers = {
        "self_attn": dense(q=(WIDTH, WIDTH), k=narrow, v=narrow, o=(WIDTH, WIDTH)),
        "mlp": dense(gate=(WIDTH, HIDDEN), up=(WIDTH, HIDDEN), down=(HIDDEN, WIDTH)),
        "input_layernorm": array(LAYERS, WIDTH),
        "post_attention_layernorm": array(LAYERS, WIDTH),
    }
    return {"embed_tokens": array(WORDS, WIDTH), "layers": layers, "norm": array(WIDTH), "lm_head": array(WORDS, WIDTH)}


@jax.jit
def logits(params):
    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale

    def rotated(x):
        first, second = jnp.split(x, 2, -1)
        angles = (jnp.arange(x.shape[1])[:, None] * 1e4 ** -(jnp.arange(first.shape[-1]) / first.shape[-1]))[:, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def layer(x, weights):
        def dense(name, x):
            return x @ (weights["self_attn"] | weights["mlp"])[f"{name}_proj"]["kernel"]

        y = norm(x, weights["input_layernorm"])
        q, k, v = (dense(name, y).reshape(*IDS.shape, -1, WIDTH // HEADS) for name in "qkv")
        x += dense("o", jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape))
        y = norm(x, weights["post_attention_layernorm"])
        return x + dense("down", jax.nn.silu(dense("gate", y)) * dense("up", y)), None

    params = hp.unwrap(params)
    x, _ = jax.lax.scan(layer, params["embed_tokens"][IDS], params["layers"])
    return norm(x, params["norm"]) @ params["lm_head"].T


def their_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits.numpy()


def assert_agree(params, model, base=None):
    np.testing.assert_allclose(logits(params), their_logits(model), atol=2e-4)
    if base is not None:
        assert np.abs(their_logits(base) - their_logits(model)).max() > 0.1, "the change is large enough to be seen"


def loaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    tree = hp.tie(shapes(), "lm_head", to="embed_tokens") if model.config.tie_word_embeddings else shapes()
    return hp.load_weights(hp.freeze(tree), folder, **LAYOUT)


def with_adapters(params):
    params = hp.lora(params, ["*/q_proj", "*/v_proj"], rank=4, alpha=6, key=KEY, stacked=1)
    params = hp.lora(params, "*/down_proj", rank=2, alpha=1, key=KEY, stacked=1)
    params = hp.lora(params, "embed_tokens", rank=4, alpha=6, key=KEY)
    return hp.map(lambda x: x + 0.1 * jax.random.normal(KEY, x.shape), params)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_we_load_a_checkpoint_that_transformers_sharded(tmp_path, tied):
    model = llama(tie_word_embeddings=tied)
    params = loaded(model, tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert_agree(params, model)


@pytest.mark.parametrize("size", [None, "8KB"], ids=["one file", "shards"])
def test_transformers_loads_a_merged_export(tmp_path, size):
    base = llama()
    params = with_adapters(hp.quantize(loaded(base, tmp_path), "*_proj"))
    hp.save_weights(tmp_path, params, max_shard_size=size, **LAYOUT)
    model, report = transformers.LlamaForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_agree(params, model, base)


def test_transformers_opens_its_own_file_after_load_and_save(tmp_path):
    base = llama()
    base.save_pretrained(tmp_path)
    hp.save(tmp_path / "model.safetensors", hp.load(tmp_path))
    equal(their_logits(transformers.LlamaForCausalLM.from_pretrained(tmp_path)), their_logits(base))
