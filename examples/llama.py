"""Llama in plain JAX. Its weights have the names and shapes of Hugging Face's, with the layers stacked for `scan`."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# What a config.json may ask for, and the only answer that is built here. All but the first may be left out.
SUPPORTED = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "rope_scaling": None,
    "rope_type": "default",
    "type": "default",  # its older name
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}
KEEP_PRODUCTS = jax.checkpoint_policies.save_only_these_names("product")


@dataclasses.dataclass(frozen=True)
class Llama:
    """The sizes of a model, with the names and the defaults that transformers gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False

    @classmethod
    def from_config(cls, path):
        """Read a config.json, as transformers 4 or 5 writes it."""
        try:
            config = json.loads(Path(path).read_bytes())
            config = {"model_type": None, **config, **(config.get("rope_parameters") or {})}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a JSON object ({error}). Fetch the model again.") from error
        for name, supported in SUPPORTED.items():
            if config.get(name, supported) != supported:
                raise ValueError(f"{path} has {name}={config[name]!r}, but this Llama has only {name}={supported!r}.")
        config = {name: value for name, value in config.items() if value is not None}
        fields = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in fields[:5] if name not in config]:
            raise ValueError(f"{path} lacks {', '.join(missing)}. Add the sizes that the model has.")
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        return cls(**{name: config[name] for name in fields if name in config})

    def shapes(self):
        """The tree of weights, without numbers. A matrix is outputs by inputs, as in PyTorch."""

        def weight(*shape):
            return {"weight": jax.ShapeDtypeStruct(shape, jnp.float32)}

        depth, width, inner = self.num_hidden_layers, self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        layers = {
            "input_layernorm": weight(depth, width),
            "self_attn": {
                "q_proj": weight(depth, queries, width),
                "k_proj": weight(depth, keys, width),
                "v_proj": weight(depth, keys, width),
                "o_proj": weight(depth, width, queries),
            },
            "post_attention_layernorm": weight(depth, width),
            "mlp": {
                "gate_proj": weight(depth, inner, width),
                "up_proj": weight(depth, inner, width),
                "down_proj": weight(depth, width, inner),
            },
        }
        model = {"embed_tokens": weight(self.vocab_size, width), "layers": layers, "norm": weight(width)}
        return {"model": model} | ({} if self.tie_word_embeddings else {"lm_head": weight(self.vocab_size, width)})

    def logits(self, params, ids):
        """The logits of the next token, for `ids` of shape (batch, length)."""
        return self.head(params, self.body(params, ids)[0])

    def generate(self, params, prompt, is_last, limit):
        """The likeliest tokens after `prompt`, and their number. It ends at `limit`, or at a token that `is_last`."""

        def likeliest(ids, cache, start):
            x, cache = self.body(params, ids[None], cache, start)
            return self.head(params, x[0, -1]).argmax(), cache

        def goes_on(state):
            tokens, count, _ = state
            return (count < limit) & ((count == 1) | ~is_last[tokens[count - 1]])

        def extended(state):
            tokens, count, cache = state
            token, cache = likeliest(tokens[count - 1, None], cache, len(prompt) + count - 1)
            return tokens.at[count].set(token), count + 1, cache

        empty = jnp.zeros((self.num_hidden_layers, 1, len(prompt) + limit, self.num_key_value_heads, self.head_dim))
        first, cache = likeliest(prompt, (empty, empty), 0)
        return jax.lax.while_loop(goes_on, extended, (jnp.full(limit, first), 1, cache))[:2]

    def body(self, params, ids, cache=None, start=0):
        """`cache` has each layer's keys and values of the `start` earlier tokens. It comes back with those of `ids`."""
        x, layers = params["model"]["embed_tokens"]["weight"][ids], params["model"]["layers"]
        return jax.lax.scan(lambda x, own: self.layer(own[0], x, own[1], start), x, (layers, cache))

    # The backward pass keeps the results of the linear layers, and computes the cheap rest again.
    @functools.partial(jax.checkpoint, static_argnums=0, policy=KEEP_PRODUCTS, prevent_cse=False)
    def layer(self, params, x, cache=None, start=0):
        attended, cache = self.attention(params["self_attn"], self.norm(params["input_layernorm"], x), cache, start)
        x += attended
        mlp, h = params["mlp"], self.norm(params["post_attention_layernorm"], x)
        gated = jax.nn.silu(linear(mlp["gate_proj"], h)) * linear(mlp["up_proj"], h)
        return x + linear(mlp["down_proj"], gated), cache

    def head(self, params, x):
        table = params["model"]["embed_tokens"] if self.tie_word_embeddings else params["lm_head"]
        return linear(table, self.norm(params["model"]["norm"], x))

    def attention(self, params, x, cache, start):
        q, k, v = (linear(params[f"{name}_proj"], x).reshape(*x.shape[:2], -1, self.head_dim) for name in "qkv")
        positions = start + jnp.arange(x.shape[1])
        q, k = self.rotated(q, positions), self.rotated(k, positions)
        if cache is not None:
            k, v = cache = tuple(old.at[:, positions].set(new) for old, new in zip(cache, (k, v), strict=True))
        attended = jax.nn.dot_product_attention(q, k, v, mask=positions[:, None] >= jnp.arange(k.shape[1]))
        return linear(params["o_proj"], attended.reshape(*x.shape[:2], -1)), cache

    def rotated(self, x, positions):
        """Rotary positions, for `x` of shape (batch, length, heads, head_dim)."""
        frequencies = self.rope_theta ** -(jnp.arange(0, self.head_dim, 2) / self.head_dim)
        angles = positions[:, None, None] * frequencies
        cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def norm(self, params, x):
        return params["weight"] * x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.rms_norm_eps)


def linear(params, x):
    return checkpoint_name(x @ params["weight"].T, "product")
