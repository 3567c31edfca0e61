"""GPT-2 in plain JAX, on a flat dict with the names of Hugging Face's checkpoint. Its leaves may be Params."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import hijax_params as hp

MODEL = "distilbert/distilgpt2"
EMBEDDING = "wte.weight"
HEADS = 12


def download():
    """Return the pretrained weights and the tokenizer."""
    tensors = hp.load(hf_hub_download(MODEL, "model.safetensors"))
    # "attn.bias" is the causal mask, which is not a weight.
    params = {name.removeprefix("transformer."): x for name, x in tensors.items() if not name.endswith(".attn.bias")}
    return params, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def logits(params, ids):
    """The logits of the next token, for `ids` of shape (batch, length)."""

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params[EMBEDDING][ids] + params["wpe.weight"][: ids.shape[1]]
    for layer in (f"h.{i}" for i in range(sum(name.endswith("ln_1.weight") for name in params))):
        qkv = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).reshape(*ids.shape, 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += dense(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        x += dense(f"{layer}.mlp.c_proj", jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))))
    # The output layer is the embedding again. With the table on the left, compact storage builds no dense gradient.
    states = norm("ln_f", x).reshape(ids.size, -1)
    return (params[EMBEDDING] @ states.T).T.reshape(*ids.shape, -1)
