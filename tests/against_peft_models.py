"""Adapters of transformers' own models in PEFT, and `hp.lora` trained beside it. This is part of `make test-torch`."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from against_hub import (
    IDS,
    KEY,
    LAYOUT,
    WORDS,
    assert_agree,
    llama,
    loaded,
    logits,
    randomized,
    their_logits,
    with_adapters,
)
from helpers import close

import hijax_params as hp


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
    "tied adapters": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied and whole": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tied and kept so": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied tokens": {"trainable_token_indices": [3, 20, 16]},
    "dora": {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_dora": True},
}


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("name", CONFIGS)
def test_we_load_an_adapter_that_peft_wrote(tmp_path, name):
    base = llama(tie_word_embeddings="tied" in name)
    params = loaded(base, tmp_path / "base")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, lora_alpha=6, **CONFIGS[name]))
    randomized(model, "default").save_pretrained(tmp_path)
    assert_agree(hp.load_adapter(params, tmp_path, **LAYOUT), model, base)


def both_ways(base, config, folder, **options):
    """Load PEFT's adapter on the model's own tensors and save it again. PEFT must find the same logits in ours."""
    tree = {name: jnp.asarray(x.numpy()) for name, x in base.state_dict().items()}
    if base.config.tie_word_embeddings:
        table = next(name for name, x in base.named_parameters() if x is base.lm_head.weight)
        tree = hp.tie(tree, "lm_head.weight", to=table)
    model = randomized(peft.get_peft_model(copy.deepcopy(base), config), "default")
    model.save_pretrained(folder / "theirs")
    params = hp.load_adapter(hp.freeze(tree), folder / "theirs", **options)
    hp.save_adapter(folder / "ours", params)

    untied = copy.deepcopy(base)
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
    untied.load_state_dict({name: torch.tensor(np.array(x)) for name, x in hp.unwrap(params).items()})
    for other in (untied, peft.PeftModel.from_pretrained(copy.deepcopy(base), folder / "ours")):
        np.testing.assert_allclose(their_logits(other), their_logits(model), atol=2e-4)
    assert np.abs(their_logits(base) - their_logits(model)).max() > 0.01, "the change is large enough to be seen"


@pytest.mark.filterwarnings("ignore:::peft")
def test_gpt2s_layers_go_both_ways_and_need_in_axes_beside_its_head(tmp_path):
    config = transformers.GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    base, layers = transformers.GPT2LMHeadModel(config), ["c_attn", "c_proj"]
    both_ways(base, peft.LoraConfig(target_modules=layers, use_dora=True), tmp_path)
    with pytest.raises(ValueError, match="attn.c_proj.*in_axes="):
        both_ways(base, peft.LoraConfig(target_modules=[*layers, "lm_head"]), tmp_path)
    both_ways(base, peft.LoraConfig(target_modules=[*layers, "lm_head"]), tmp_path, in_axes={"*c_proj.weight": 0})


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("kind", ["Mixtral", "Qwen3Moe", "GptOss"])
def test_a_mixture_of_experts_goes_both_ways(tmp_path, kind):
    sizes = {"vocab_size": WORDS, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2, "initializer_range": 0.3}
    sizes |= {"num_experts": 3, "moe_intermediate_size": 4} if kind == "Qwen3Moe" else {"num_local_experts": 3}
    base = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**sizes))
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    both_ways(base, peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts), tmp_path)
    if kind != "GptOss":  # PEFT turns the names of the experts' layers into target_parameters
        both_ways(base, peft.LoraConfig(r=2, target_modules="all-linear"), tmp_path)


def test_peft_loads_running_statistics_and_an_adapter_on_in_proj_weight(tmp_path):
    base = torch.nn.ModuleDict({"norm": torch.nn.BatchNorm1d(4), "attn": torch.nn.MultiheadAttention(4, 2)})
    tree = {name: jnp.asarray(x.numpy()) for name, x in base.state_dict().items() if x.is_floating_point()}
    tree = hp.unfreeze(hp.lora(hp.freeze(tree), "*in_proj_weight", rank=2, key=KEY), ["norm.*", "attn.in_proj_bias"])
    tree = hp.map(lambda x: x + jax.random.normal(KEY, x.shape), tree)
    hp.save_adapter(tmp_path, tree, modules_to_save=["norm.*", "attn.in_proj_bias"])
    merged = peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload().state_dict()
    for name, x in hp.unwrap(tree).items():
        close(merged[name], x, 1e-4)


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
