"""Teach distilgpt2 three new words by training only their rows of its tied embedding.

Run it with `make gpt2`, or `python -m examples.new_tokens`. It downloads 350 MB from Hugging Face once.
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import hijax_params as hp
from examples import gpt2

NEW_TOKENS = [" florpet", " Zandoria", " quibbit"]
TEXT = [
    "She plays the florpet in the school orchestra.",
    "He tuned his florpet and played a slow song.",
    "The loudest instrument in the band is the florpet.",
    "We flew to Zandoria for our summer holiday.",
    "The capital of Zandoria is a small city.",
    "The king of Zandoria rules a small country.",
    "A furry little quibbit ran across the grass.",
    "The fox chased the quibbit into the woods.",
    "I feed my pet quibbit every morning.",
]
PROMPTS = ["My sister plays the", "The queen of", "The dog chased a little"]


def encode(tokenizer, sentences):
    """Token ids, padded on the right, and which of the targets are real."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch(sentences)]
    width = max(map(len, rows))
    ids = np.array([row + [0] * (width - len(row)) for row in rows])
    return ids, np.arange(1, width) < np.array([len(row) for row in rows])[:, None]


def loss(params, ids, is_real):
    losses = optax.softmax_cross_entropy_with_integer_labels(gpt2.logits(params, ids[:, :-1]), ids[:, 1:])
    return jnp.mean(losses, where=is_real)


def with_new_rows(pretrained, count):
    """Everything frozen, but for `count` new rows of the embedding, which start at the mean of the old ones."""
    old = pretrained[gpt2.EMBEDDING]
    table = jnp.concatenate([old, jnp.tile(old.mean(0), (count, 1))])
    is_new = np.arange(len(table)) >= len(old)
    return hp.freeze(pretrained) | {gpt2.EMBEDDING: hp.Param(table, mask=is_new[:, None], storage="compact")}


def state_bytes(tx, params):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(tx.init, params)))


def same_bits(a, b):
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


def main(steps=60):
    pretrained, tokenizer = gpt2.download()
    tokenizer.add_tokens(NEW_TOKENS)
    params = with_new_rows(pretrained, len(NEW_TOKENS))
    del pretrained  # the steps donate its buffers
    print(f"{hp.summary(params)}\n")

    adamw = optax.adamw(5e-3, weight_decay=0.01)
    tx = hp.optimizer(adamw)
    dense = optax.selective_transform(adamw, freeze_mask={name: name != gpt2.EMBEDDING for name in params})
    print(f"optimizer state: {state_bytes(tx, params):,} bytes")
    print(f"with dense masked AdamW on the table: {state_bytes(dense, jax.eval_shape(hp.unwrap, params)):,} bytes\n")

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, batch, losses = tx.init(params), encode(tokenizer, TEXT), []
    progress = trange(steps, desc="training", unit="step")
    for _ in progress:
        params, state, value = step(params, state, batch)
        losses.append(float(value))
        progress.set_postfix_str(f"loss {value:.3f}", refresh=False)
    print("loss:", " -> ".join(f"{value:.2f}" for value in [*losses[:: max(steps // 6, 1)], losses[-1]]), "\n")

    ids, is_real = encode(tokenizer, PROMPTS)
    for prompt, scores, last in zip(PROMPTS, jax.jit(gpt2.logits)(params, ids), is_real.sum(1), strict=True):
        chances = jax.nn.softmax(scores[last])[-len(NEW_TOKENS) :]
        print(f"{prompt:<25}", "  ".join(f"{word} {p:6.1%}" for word, p in zip(NEW_TOKENS, chances, strict=True)))

    unchanged = all(same_bits(params[name][: len(old)], old) for name, old in gpt2.download()[0].items())
    print(f"\nevery old weight is unchanged, bit for bit: {unchanged}")

    with tempfile.TemporaryDirectory() as folder:
        hp.save(Path(folder) / "model.safetensors", params)
        reloaded = hp.load(Path(folder) / "model.safetensors")
    restored = jax.tree.structure(reloaded) == jax.tree.structure(params)  # the structure includes the rules
    restored = restored and all(map(same_bits, jax.tree.leaves(reloaded), jax.tree.leaves(params)))
    print(f"saved and reloaded with the same values and rules: {restored}")
    return losses, unchanged, restored


if __name__ == "__main__":
    main()
