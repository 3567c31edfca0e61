"""A step of `make lora`: its time and its peak memory, on a float32 base and on an NF4 checkpoint of bitsandbytes.

All programs train the same adapters from the same factors and batches, and must report the same losses. For time they
take turns in one process. For memory each has a process of its own (Linux only), which imports only what it needs.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RATE, DECAY, CLIP = 3e-3, 1e-4, 1.0  # those of the example, or the losses would differ
MEMORY_STEPS = 3


def make_job(folder, steps):
    """What the contenders share, in plain NumPy: the batches, and the first factors of the layers that train."""
    import jax

    import hijax_params as hp
    from examples import lora, lora_inputs
    from examples.llama import Llama

    folder = folder or lora_inputs.download()
    model = Llama.from_config(folder / "config.json")
    text = lora_inputs.Text(lora_inputs.read_text(lora_inputs.TEXT), lora_inputs.read_tokenizer(folder))
    lower = lora.lower_layers(model)

    def first_factors():
        params = lora.adapt(model, hp.map(jax.numpy.zeros_like, model.shapes()))
        return {
            name: p["weight"].parts["a"].value[lower:] for name, p in params["model"]["layers"]["self_attn"].items()
        }

    job = {"folder": folder, "bits": 32, "lower": lower, "rank": lora.RANK, "alpha": lora.ALPHA}
    return job | {"a": jax.device_get(jax.jit(first_factors)()), "batches": [text.batch(i) for i in range(steps)]}


def in_nf4(job, folder):
    """The same job on a copy of the model that bitsandbytes has quantized."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(job["folder"], dtype=torch.float32, quantization_config=config).save_pretrained(folder)
    return job | {"folder": folder, "bits": None}


def jax_stepper(jit, gradient, tx, params, *constants):
    """A function that takes one step on a batch, in place, and returns the loss."""
    import jax
    import optax

    @jit(donate_argnums=0)
    def step(carry, ids, *constants):
        params, state = carry
        value, grads = gradient(params, ids, *constants)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value

    carry = [(params, tx.init(params))]

    def run(ids):
        carry[0], value = jax.block_until_ready(step(carry[0], ids, *constants))
        return float(value)

    run.compiled = lambda ids: step.lower(carry[0], ids, *constants).compile()
    return run


def ours(job, specialized=True):
    import jax

    import hijax_params as hp
    from examples import lora
    from examples.llama import Llama

    model = Llama.from_config(job["folder"] / "config.json")
    params = lora.adapt(model, lora.load_base(model, job["folder"], job["bits"]))
    loss = functools.partial(lora.loss, model=model)
    loss_of_params = hp.specialize(loss) if specialized else lambda params, ids: loss(hp.unwrap(params), ids)
    return jax_stepper(hp.jit, jax.value_and_grad(loss_of_params), lora.tx, params)


@dataclasses.dataclass
class Adapted:
    """Stands for a weight in the model's `x @ weight.T`, so that the hand-split version has the same layers."""

    base: object
    a: object
    b: object
    scale: float

    @property
    def T(self):
        return self

    def __rmatmul__(self, x):
        return x @ self.base.T + self.scale * (x @ self.a) @ self.b


def by_hand(job):
    """Two stacks and two scans. Only the upper layers have factors, and nothing else is differentiated."""
    import jax
    import optax

    import hijax_params as hp
    from examples import lora
    from examples.llama import Llama

    jax.tree_util.register_dataclass(Adapted, ["base", "a", "b"], ["scale"])  # it passes through `jax.checkpoint`
    model = Llama.from_config(job["folder"] / "config.json")
    base = hp.unwrap(lora.load_base(model, job["folder"], job["bits"]))
    layers = base["model"].pop("layers")
    lower, upper = (jax.tree.map(lambda x, at=at: x[at], layers) for at in np.s_[: job["lower"], job["lower"] :])
    factors = {
        name: (jax.numpy.array(a), jax.numpy.zeros((len(a), job["rank"], upper["self_attn"][name]["weight"].shape[1])))
        for name, a in job["a"].items()
    }

    def adapted_layer(x, layer):
        weights, factors = layer
        attention = {
            name: {"weight": Adapted(weights["self_attn"][name]["weight"], a, b, job["alpha"] / job["rank"])}
            for name, (a, b) in factors.items()
        }
        return model.layer(weights | {"self_attn": attention}, x)

    def loss(factors, ids, base, lower, upper):
        x = base["model"]["embed_tokens"]["weight"][ids[:, :-1]]
        x, _ = jax.lax.scan(lambda x, weights: model.layer(weights, x), x, lower)
        x, _ = jax.lax.scan(adapted_layer, x, (upper, factors))
        return optax.softmax_cross_entropy_with_integer_labels(model.head(base, x), ids[:, 1:]).mean()

    tx = optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(RATE, weight_decay=DECAY))
    return jax_stepper(jax.jit, jax.value_and_grad(loss), tx, factors, base, lower, upper)


def with_peft(job):
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(job["folder"], dtype=torch.float32)
    upper = list(range(job["lower"], base.config.num_hidden_layers))
    config = peft.LoraConfig(
        r=job["rank"], lora_alpha=job["alpha"], target_modules=list(job["a"]), layers_to_transform=upper
    )
    model = peft.get_peft_model(base, config).train()
    for name, stack in job["a"].items():
        for layer, a in zip(upper, stack, strict=True):
            getattr(base.model.layers[layer].self_attn, name).lora_A["default"].weight.data.copy_(torch.tensor(a.T))
    factors = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(factors, RATE, weight_decay=DECAY, fused=True)

    def run(ids):
        ids = torch.tensor(ids, dtype=torch.long)
        loss = torch.nn.functional.cross_entropy(
            model(ids[:, :-1], use_cache=False).logits.flatten(0, 1), ids[:, 1:].flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run


CONTENDERS = {
    "JAX, split by hand": by_hand,
    "PyTorch with PEFT": with_peft,
    "ours": ours,
    "ours without specialize": functools.partial(ours, specialized=False),
}
JOBS = {"float32": list(CONTENDERS), "nf4": ["PyTorch with PEFT", "ours"]}  # the first of each is its baseline


def peak_mib():
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def alone(name, job):
    """The seconds of the first step, and the peak resident set of this process while it trains."""
    run = CONTENDERS[name](job)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of the peak, which loading has set
    start = time.perf_counter()
    run(job["batches"][0])
    first = time.perf_counter() - start
    for ids in job["batches"][1:MEMORY_STEPS]:
        run(ids)
    return first, peak_mib()


def compare(title, job, names):
    from benchmarks.timing import interleaved, print_table

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-m", __spec__.name, "--alone"]
        apart = {name: json.loads(subprocess.check_output([*command, name, f"{folder}/job"])) for name in names}

    runs, losses = {name: CONTENDERS[name](job) for name in names}, {name: [] for name in names}

    def next_step(name):
        losses[name].append(runs[name](job["batches"][len(losses[name])]))

    seconds = interleaved({name: functools.partial(next_step, name) for name in runs}, rounds=len(job["batches"]) - 1)

    def row(name):
        first, peak = apart[name]
        compiled = runs[name].compiled(job["batches"][0]) if hasattr(runs[name], "compiled") else None
        temporary = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f}" if compiled else ""
        times = f"{seconds[name]:.3f}", f"{seconds[name] / seconds[names[0]]:.2f}", f"{first:.1f}"
        return name, *times, f"{peak:.0f}", temporary, f"{losses[name][0]:.4f} to {losses[name][-1]:.4f}"

    print(f"### {title}: {job['batches'][0][:, 1:].size} tokens a step, {len(job['batches'])} steps\n")
    header = "step, s", "ratio", "first step, s", "peak, MiB", "XLA's temporaries, MiB", "loss"
    print_table(["program", *header], map(row, names))
    for one, other in itertools.pairwise(losses):
        np.testing.assert_allclose(losses[one], losses[other], rtol=1e-3, err_msg=f"{one} against {other}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=JOBS, help="one of the two jobs")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="another Llama than that of `make lora`")
    parser.add_argument("--rounds", type=int, default=10, help="timed steps for each contender")
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        name, path = options.alone
        print(json.dumps(alone(name, pickle.loads(Path(path).read_bytes()))))
        return
    job = make_job(options.model, options.rounds + 1)
    with tempfile.TemporaryDirectory() as folder:
        for title in [options.only] if options.only else JOBS:
            compare(title, in_nf4(job, Path(folder)) if title == "nf4" else job, JOBS[title])


if __name__ == "__main__":
    main()
