"""The Llama of `make lora`, and what it exports, against transformers and PEFT. This is part of `make test-torch`."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import hijax_params as hp
from examples import lora, lora_inputs
from examples.llama import Llama

SENTENCE = "A frozen parameter keeps its value, whatever the optimizer does. Question: What is a quillomere?"


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(model, params, theirs, ids, tolerance=1e-3):
    ours = np.asarray(jax.jit(hp.specialize(model.logits))(params, ids))
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(ids)).logits.numpy()
    print(f"largest difference: {np.abs(ours - expected).max():.2g}, in logits up to {np.abs(expected).max():.3g}")
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)
    return ours


@pytest.fixture(scope="module")
def smol():
    folder = lora_inputs.download()
    ids = np.array([transformers.AutoTokenizer.from_pretrained(folder)(SENTENCE).input_ids])
    return folder, Llama.from_config(folder / "config.json"), ids


def test_the_base_has_the_tokens_and_the_logits_of_transformers(smol):
    folder, model, ids = smol
    assert lora_inputs.read_tokenizer(folder).encode(SENTENCE).ids == ids[0].tolist()
    assert_same_logits(model, lora.load_base(model, folder, bits=32), pretrained(folder), ids)


@pytest.mark.parametrize(
    "options",
    [{}, {"tie_word_embeddings": True, "num_key_value_heads": 1}, {"head_dim": 12, "rope_theta": 30.0}],
    ids=["untied", "tied", "wide heads"],
)
def test_other_llamas_have_the_logits_of_transformers(tmp_path, options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.2, **options)
    theirs = transformers.LlamaForCausalLM(config)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    model, ids = Llama.from_config(tmp_path / "config.json"), np.random.default_rng(0).integers(50, size=(2, 9))
    assert_same_logits(model, lora.load_base(model, tmp_path, bits=32), theirs, ids, 1e-4)


def test_transformers_and_peft_load_what_the_example_exports(smol, tmp_path):
    folder, model, ids = smol
    options, params = lora_inputs.read([f"--out={tmp_path}"]), lora.adapt(model, lora.load_base(model, folder))
    params = lora.train(model, {"params": params, "state": lora.tx.init(params), "step": 0}, options.text, 2)["params"]
    lora.export(params, folder, options.name, tmp_path)

    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")  # in the dtype of its config
    assert_same_logits(model, params, merged, ids)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert tokenizer(SENTENCE).input_ids == ids[0].tolist()
    assert "<|im_start|>user" in tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)

    # PEFT finds the base by its name, and does not quantize it.
    base = lora.load_base(model, folder, bits=32)
    adapted = lora.adapt(model, base)
    for name, projection in adapted["model"]["layers"]["self_attn"].items():
        trained = params["model"]["layers"]["self_attn"][name]["weight"].parts
        projection["weight"].parts.update(a=trained["a"], b=trained["b"])
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    logits = assert_same_logits(model, adapted, theirs, ids)
    assert np.abs(logits - jax.jit(model.logits)(base, ids)).max() > 0.5
