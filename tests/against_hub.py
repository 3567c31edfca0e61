"""Our files in transformers and PEFT, theirs in ours, and `hp.lora` trained beside PEFT. This is `make test-torch`.

The model is a tiny random Llama. Ours has its layers stacked under `scan`, and its matrices transposed.
"""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from helpers import close, equal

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


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_peft_loads_an_exported_adapter(tmp_path, tied):
    base = llama(tie_word_embeddings=tied)
    params = with_adapters(hp.unfreeze(loaded(base, tmp_path / "base"), "norm"))
    hp.save_adapter(tmp_path, params, modules_to_save="norm", config={"task_type": "CAUSAL_LM"}, **LAYOUT)
    assert_agree(params, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), base)


CONFIGS = {
    "default": {},
    "all linear": {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1},
    "some layers": {
        "layers_to_transform": [0, 2],
        "rank_pattern": {"2.self_attn.q_proj": 2},
        "alpha_pattern": {"v_proj": 3},
    },
    "table and head": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    "tied table": {"target_modules": ["embed_tokens"]},
}


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("name", CONFIGS)
def test_we_load_an_adapter_that_peft_wrote(tmp_path, name):
    base = llama(tie_word_embeddings="tied" in name)
    params = loaded(base, tmp_path / "base")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, lora_alpha=6, **CONFIGS[name]))
    randomized(model, "default").save_pretrained(tmp_path)
    assert_agree(hp.load_adapter(params, tmp_path, **LAYOUT), model, base)


def test_a_dora_adapter_is_refused(tmp_path):
    peft.get_peft_model(llama(), peft.LoraConfig(use_dora=True)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use_dora"):
        hp.load_adapter(shapes(), tmp_path, **LAYOUT)


def test_adapters_of_a_convolution_and_of_gpt2s_layer_go_both_ways(tmp_path):
    base = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 4, (2, 5)), "mix": transformers.Conv1D(6, 6)})
    layout = {"transpose": {"conv.weight": "h w in out -> out in h w"}}
    tree = {"conv.weight": jnp.zeros((2, 5, 3, 4)), "mix.weight": jnp.zeros((6, 6))}
    tree = hp.load_weights(tree, {name: base.state_dict()[name] for name in tree}, **layout)
    tree = hp.map(lambda x: x + jax.random.normal(KEY, x.shape), hp.lora(tree, "*", rank=2, alpha=3, key=KEY))
    hp.save_adapter(tmp_path / "ours", tree, **layout)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    merged = model.merge_and_unload()
    back = hp.load_adapter({name: w.parts["base"] for name, w in tree.items()}, tmp_path / "theirs", **layout)
    for params in (tree, back):
        close(params["conv.weight"].value, merged["conv"].weight.detach().permute(2, 3, 1, 0), 1e-4)
        close(params["mix.weight"].value, merged["mix"].weight.detach(), 1e-4)


def test_twenty_adamw_steps_of_lora_follow_peft(tmp_path):
    base = llama()
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, lora_alpha=6))
    model.save_pretrained(tmp_path)  # so that both start from the same `a`
    params = hp.lora(loaded(base, tmp_path / "base"), ["*/q_proj", "*/v_proj"], rank=4, alpha=6, key=KEY, stacked=1)
    params = hp.load_adapter(params, tmp_path, **LAYOUT)

    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 0.01, weight_decay=0.1)
    tx = hp.optimizer(optax.adamw(0.01, weight_decay=0.1))

    @jax.jit
    def step(params, state):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(logits(params)[:, :-1], IDS[:, 1:]).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, ours, theirs = tx.init(params), [], []
    for _ in range(20):
        params, state, value = step(params, state)
        optimizer.zero_grad()
        loss = model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
        loss.backward()
        optimizer.step()
        ours.append(float(value))
        theirs.append(loss.item())
    close(ours, theirs, 1e-4)
    assert ours[-1] < 0.7 * ours[0]
    for i, layer in enumerate(model.base_model.model.model.layers):
        for name in ("q_proj", "v_proj"):
            module, parts = getattr(layer.self_attn, name), params["layers"]["self_attn"][name]["kernel"].parts
            np.testing.assert_allclose(parts["a"][i].T, module.lora_A["default"].weight.detach(), atol=1e-4)
            np.testing.assert_allclose(parts["b"][i].T, module.lora_B["default"].weight.detach(), atol=1e-4)
