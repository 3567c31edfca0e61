"""Fine-tune a language model on a text file, with low-rank adapters over a quantized base.

Run it with `make lora`, or `python -m examples.lora`. By default it downloads 270 MB from Hugging Face once, and
teaches SmolLM2 about an invented crab. For your own text: `make lora ARGS="--text notes.txt --prompt 'Once upon'"`.
"""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import hijax_params as hp
from examples import lora_inputs

RANK, ALPHA = 8, 16
ATTENTION = "model/layers/self_attn"
STACKED = "model/layers"  # `model/layers/mlp/up_proj/weight[3]` is the file's `model.layers.3.mlp.up_proj.weight`
CODES = {4: {"dtype": "nf4", "block": 64}, 8: {"dtype": jnp.int8}}  # by `--bits`

tx = hp.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3)))


def load_base(model, folder, bits=None):
    """The pretrained weights, frozen. They are quantized as they are read, so they are never all there in float32.

    Without `bits`, a quantized checkpoint keeps its codes, and any other gets 8 bits.
    """
    params = hp.freeze(model.shapes())
    if bits != 32:
        params = hp.quantize(params, "*_proj/weight", **CODES[bits or 8])
    # Some checkpoints also hold tensors that follow from the others.
    skipped = dict.fromkeys(["*.rotary_emb.inv_freq", *(["lm_head.weight"] if model.tie_word_embeddings else [])])
    return hp.load_weights(params, folder, cast=True, stacked=STACKED, rename=skipped, keep_quantized=bits is None)


def adapt(model, base):
    """Give each layer's attention its adapters, and hold all but those of the upper third."""
    used_by = functools.partial(model.logits, ids=np.zeros((1, 2), int))  # it shows the axes of inputs and of layers
    params = hp.lora(base, ATTENTION, rank=RANK, alpha=ALPHA, key=jax.random.key(0), used_by=used_by)
    return hp.freeze(params, ATTENTION, index=np.s_[: lower_layers(model)])


def lower_layers(model):
    return model.num_hidden_layers * 2 // 3


def loss(params, ids, model):
    """An ordinary loss, on plain arrays. `hp.specialize` supplies them."""
    return optax.softmax_cross_entropy_with_integer_labels(model.logits(params, ids[:, :-1]), ids[:, 1:]).mean()


@hp.jit(static_argnames="model")  # it hands the base back, where jax.jit would copy it at each step
def step(params, state, ids, model):
    # Specialized, no adapted weight is ever built, and the backward pass stops above the held layers.
    value, grads = jax.value_and_grad(hp.specialize(functools.partial(loss, model=model)))(params, ids)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def train(model, run, text, until):
    """Continue `run` up to that step."""
    params, state = run["params"], run["state"]
    progress = tqdm(range(run["step"], until), "training", initial=run["step"], total=until, unit="step")
    for number in progress:
        params, state, value = step(params, state, text.batch(number), model)
        progress.set_postfix_str(f"loss {value:.3f}", refresh=False)
    return {"params": params, "state": state, "step": until}


@jax.jit(static_argnames="model")
def evaluate(params, ids, model):
    return hp.specialize(functools.partial(loss, model=model))(params, ids)


@jax.jit(static_argnames=("model", "limit"))
def generate(params, prompt, is_last, model, limit):
    return hp.specialize(functools.partial(model.generate, limit=limit))(params, prompt, is_last)


def answer(model, params, tokenizer, prompt, limit=32):
    """The likeliest rest of the line."""
    texts = tokenizer.decode_batch([[token] for token in range(model.vocab_size)])
    is_last = np.array(["\n" in text for text in texts])
    is_last[list(tokenizer.get_added_tokens_decoder())] = True
    tokens, count = generate(params, np.array(tokenizer.encode(prompt).ids), is_last, model, limit)
    return tokenizer.decode(tokens.tolist()[:count]).lstrip().partition("\n")[0]


def report(when, model, params, text, prompt):
    held_out = np.mean([evaluate(params, ids[None], model) for ids in text.held_out()])
    said = answer(model, params, text.tokenizer, prompt)
    print(f"\n{when}, the loss on text kept out of training is {held_out:.3f}.\n{prompt} {said}\n", flush=True)
    return held_out, said


def export(params, folder, name, out):
    """Write the adapters for PEFT, and the merged model for transformers."""
    settings = {"task_type": "CAUSAL_LM", "base_model_name_or_path": name}
    hp.save_adapter(out / "adapter", params, stacked=STACKED, config=settings)
    # The adapters alone go over the original weights. The merged ones include the rounding to codes, as in training.
    # They stay in float32, because bfloat16 would round much of a small change away.
    hp.save_weights(out / "merged", params, stacked=STACKED, max_shard_size="2GB")
    for file in lora_inputs.BESIDE_THE_WEIGHTS:
        (out / "merged" / file).unlink(missing_ok=True)  # it may be another model's
        if (folder / file).exists():
            shutil.copyfile(folder / file, out / "merged" / file)
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("quantization_config", None)
    config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
    (out / "merged/config.json").write_text(json.dumps(config, indent=2))
    print(f"PEFT adapter: {out / 'adapter'}\nmerged model: {out / 'merged'}")


def main(argv=None):
    options = lora_inputs.read(argv)
    model, text, delta = options.llama, options.text, options.delta

    base = load_base(model, options.folder, options.bits)
    params = adapt(model, base)
    run = {"params": params, "state": tx.init(params), "step": 0}
    if options.resume:
        run = hp.load(delta, like=run, base=base)
    print(hp.summary(run["params"]))
    before = report("Before", model, run["params"], text, options.prompt)

    for until in [stop for stop in (options.steps // 2, options.steps) if stop > run["step"]]:
        run = train(model, run, text, until)
        # The file holds only what `base` lacks: the adapters and the optimizer's state.
        hp.save(delta, run, base=base)
        run = hp.load(delta, like=run, base=base)
        print(f"step {run['step']}: saved {delta} ({delta.stat().st_size / 1e6:.1f} MB), and resumed from it")

    after = report("After", model, run["params"], text, options.prompt)
    export(run["params"], options.folder, options.name, options.out)
    return run, before, after


if __name__ == "__main__":
    main()
