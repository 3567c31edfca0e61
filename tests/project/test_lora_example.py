"""`make lora` on a tiny random Llama, with no network. tests/against_llama.py has the real one."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from helpers import close, equal

import hijax_params as hp
from examples import lora, lora_inputs
from examples.llama import Llama

pytestmark = pytest.mark.example

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "rope_theta": 50.0,
    "rms_norm_eps": 0.01,
}
MATRICES = {"self_attn.q": (24, 32), "self_attn.k": (12, 32), "self_attn.v": (12, 32), "self_attn.o": (32, 24)}
MATRICES |= {"mlp.gate": (48, 32), "mlp.up": (48, 32), "mlp.down": (32, 48)}
IDS = np.random.default_rng(0).integers(256, size=(1, 7))


def write_model(folder, **config):
    """A checkpoint with one token for each byte. Returns its tensors."""
    shapes = {"model.embed_tokens": (256, 32), "model.norm": (32,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head": (256, 32)}
    for i in range(3):
        shapes |= {f"model.layers.{i}.{name}_proj": shape for name, shape in MATRICES.items()}
        shapes |= {f"model.layers.{i}.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.normal(len(s) == 1, 0.2, s).astype("float32") for name, s in shapes.items()}
    vocabulary = {byte: i for i, byte in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.enable_truncation(20)  # which the example must turn off
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return tensors


def numpy_logits(tensors, ids):
    """One head at a time, with the rotary positions as complex numbers."""

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 0.01) * tensors[f"{name}.weight"]

    def turned(x):
        return (x[:, :3] + 1j * x[:, 3:]) * np.exp(1j * np.outer(range(len(x)), 50.0 ** -(np.arange(3) / 3)))

    x = tensors["model.embed_tokens.weight"][ids].astype(float)
    for layer in (f"model.layers.{i}" for i in range(3)):
        q, k, v, o, gate, up, down = (tensors[f"{layer}.{name}_proj.weight"].T for name in MATRICES)
        h = norm(x, f"{layer}.input_layernorm")
        for head in range(4):
            own, shared = np.arange(6) + 6 * head, np.arange(6) + 6 * (head // 2)
            weights = np.tril(np.exp((turned(h @ q[:, own]) @ turned(h @ k[:, shared]).conj().T).real / 6**0.5))
            x = x + weights / weights.sum(1, keepdims=True) @ h @ v[:, shared] @ o[own]
        h = norm(x, f"{layer}.post_attention_layernorm")
        x = x + (h @ gate / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    return norm(x, "model.norm") @ tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).T


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(lora_inputs, "snapshot_download", lambda *_, **__: pytest.fail("it began to download"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_model(folder)
    return folder


@pytest.fixture(scope="module")
def finished(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return out, *lora.main([f"--model={folder}", f"--out={out}", "--steps=20"])


@pytest.mark.parametrize("tied", [False, True])
def test_the_llama_has_the_logits_of_a_numpy_one(tmp_path, tied):
    tensors = write_model(tmp_path, tie_word_embeddings=tied)
    model = Llama.from_config(tmp_path / "config.json")
    params = hp.unwrap(lora.load_base(model, tmp_path, bits=32))
    close(jax.jit(model.logits)(params, IDS)[0], numpy_logits(tensors, IDS[0]), 1e-3)


def test_it_learns_and_its_delta_leaves_out_the_base(finished):
    out, run, (before, _), (after, _) = finished
    assert run["step"] == 20
    assert after < before - 0.3
    with safetensors.safe_open(out / "run.safetensors", "numpy") as delta:
        names = delta.keys()
    assert names
    assert not [name for name in names if "codes" in name or "embed_tokens" in name or "lm_head" in name]


def test_the_exports_hold_the_model_that_trained(finished, folder):
    out, run, *_ = finished
    model = Llama.from_config(out / "merged/config.json")
    original, merged = (safetensors.numpy.load_file(path / "model.safetensors") for path in (folder, out / "merged"))
    close(numpy_logits(merged, IDS[0]), jax.jit(hp.specialize(model.logits))(run["params"], IDS)[0], 1e-3)
    assert (out / "merged/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()

    adapter = safetensors.numpy.load_file(out / "adapter/adapter_model.safetensors")
    settings = json.loads((out / "adapter/adapter_config.json").read_text())
    assert merged.keys() == original.keys()
    for name, weight in original.items():
        a, b = (adapter.get(f"base_model.model.{name[:-7]}.lora_{factor}.weight") for factor in "AB")
        change = 0 if a is None else settings["lora_alpha"] / settings["r"] * b @ a
        assert np.any(change) == name.startswith("model.layers.2.self_attn")
        half_a_code = np.abs(weight).max() / 252 if "_proj" in name else 0
        np.testing.assert_allclose(merged[name] - change, weight, rtol=0, atol=half_a_code + 1e-5)


def test_a_resumed_run_equals_one_that_never_stopped(finished, folder, tmp_path, capsys):
    shutil.copy(finished[0] / "run.safetensors", tmp_path)
    arguments = [f"--model={folder}", f"--out={tmp_path}", "--steps=23", "--resume"]
    resumed, before, _ = lora.main(arguments)
    assert before == finished[3]
    printed = capsys.readouterr()
    assert "lora, int8" in printed.out
    assert "23/23" in printed.err

    options = lora_inputs.read(arguments)
    params = lora.adapt(options.llama, lora.load_base(options.llama, folder))
    straight = lora.train(options.llama, {"params": params, "state": lora.tx.init(params), "step": 0}, options.text, 23)
    jax.tree.map(equal, resumed, straight)


def test_generating_with_a_cache_gives_the_likeliest_tokens_and_stops(finished):
    out, run, *_ = finished
    model, merged = Llama.from_config(out / "merged/config.json"), hp.load(out / "merged")
    prompt = lora_inputs.read_tokenizer(out / "merged").encode(lora_inputs.QUESTION).ids
    tokens, count = lora.generate(run["params"], np.array(prompt), np.zeros(256, bool), model, 32)
    assert count == 32
    equal(tokens, numpy_logits(jax.device_get(merged), prompt + tokens.tolist())[len(prompt) - 1 : -1].argmax(1))
    count = lora.generate(run["params"], np.array(prompt), np.arange(256) == tokens[4].item(), model, 32)[1]
    assert count == tokens.tolist().index(tokens[4], 1) + 1


def test_a_quantized_checkpoint_keeps_its_codes_unless_bits_are_given(tmp_path):
    tensors = write_model(tmp_path, quantization_config={"quant_method": "fp8"})
    codes = {name: (x * 4).astype(jax.numpy.float8_e5m2) for name, x in tensors.items() if "_proj" in name}
    hp.save_weights(tmp_path, tensors | codes | {f"{name}_scale": np.float32([0.25]) for name in codes})
    model = Llama.from_config(tmp_path / "config.json")
    kept, coarse = (lora.load_base(model, tmp_path, bits) for bits in (None, 4))
    assert {row.rules for row in hp.summary(kept).rows} == {"frozen", "float8_e5m2, frozen"}
    assert {row.rules for row in hp.summary(coarse).rows} == {"frozen", "nf4, frozen"}

    lora.export(lora.adapt(model, kept), tmp_path, "tiny", tmp_path / "out")
    assert json.loads((tmp_path / "out/merged/config.json").read_text()) == CONFIG
    for name, weight in hp.load(tmp_path / "out/merged").items():
        equal(weight, codes[name].astype("float32") / 4 if name in codes else tensors[name])


def test_no_held_out_token_is_trained_on(folder):
    text = lora_inputs.Text("ab" * 70 + "z" * 20, lora_inputs.read_tokenizer(folder))
    trained = np.concatenate([text.batch(step) for step in range(100)])
    assert set(text.tokenizer.decode(trained.ravel().tolist())) == {"a", "b"}
    assert text.tokenizer.decode_batch(text.held_out().tolist()) == ["z" * 20]


def test_both_layouts_of_a_config_are_read(tmp_path):
    sizes = {name: CONFIG[name] for name in list(CONFIG)[:6]}
    (tmp_path / "4").write_text(json.dumps(sizes | {"rope_theta": 7, "rope_scaling": None, "torch_dtype": "float16"}))
    rope = {"rope_theta": 7, "rope_type": "default"}
    (tmp_path / "5").write_text(json.dumps(sizes | {"rope_parameters": rope, "dtype": "float16", "head_dim": None}))
    for name in "45":
        assert dataclasses.astuple(Llama.from_config(tmp_path / name)) == (256, 32, 48, 3, 4, 4, 8, 1e-6, 7, False)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        lora.main(list(arguments))
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen2"}, "model_type='qwen2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling="),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"rope_parameters": {"type": "linear"}}, "type='linear'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"vocab_size": 200}, "256 tokens for 200 embeddings"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused(tmp_path, capsys, config, message):
    write_model(tmp_path, **config)
    assert message in refusal(capsys, f"--model={tmp_path}", f"--out={tmp_path}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("café".encode("cp1252"), "not UTF-8"),
        ("cafe".encode("utf-16"), "not UTF-8"),
        ("cafe".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_text_is_refused_before_any_download(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "notes.txt").write_bytes(content)
    error = refusal(capsys, f"--text={tmp_path / 'notes.txt'}")
    assert "notes.txt" in error
    assert message in error


def test_bad_options_are_refused(folder, tmp_path, capsys):
    out = f"--out={tmp_path}"
    (tmp_path / "short.txt").write_text("Too short.")
    assert "has 10 tokens" in refusal(capsys, out, f"--model={folder}", f"--text={tmp_path / 'short.txt'}")
    assert "config.json: No such file" in refusal(capsys, out, f"--model={tmp_path / 'nowhere'}")
    assert "its own base" in refusal(capsys, out, f"--model={tmp_path / 'merged'}")
    assert "to resume" in refusal(capsys, out, "--resume")
    assert "--steps is 0" in refusal(capsys, out, "--steps=0")
    assert "--prompt is empty" in refusal(capsys, out, "--prompt=")
