"""Peak memory of saving and loading, against the promise: the model's size plus its largest array.

Each row is measured in a process of its own, as the growth of its peak resident set (Linux only). For `save` and `load`
the model is 13 float32 arrays, one of which has a quarter of the numbers. For `load_weights` and `save_weights` it has
a table of that size and three stacks of 16 matrices, and the checkpoint is sharded, in bfloat16 and PyTorch's layout.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import hijax_params as hp

WIDTH = 1024
CASES = ("array", "static mask", "dynamic mask", "constraint", "hijax", "compact", "ref", "sharded")
WEIGHT_CASES = ("bfloat16", "float32", "float32, sharded", "quantized and adapted")
LAYOUT = {"stacked": "layers", "transpose": "layers"}


def build(case, megabytes):
    rows = megabytes * 2**20 // (4 * WIDTH * 16)

    def param(rows):
        value = jax.numpy.full((rows, WIDTH), 0.5, "float32", device=placement(case))
        mask = np.arange(rows)[:, None] % 8 == 0
        options = {
            "static mask": {"mask": mask},
            "dynamic mask": {"mask": mask, "dynamic_mask": True},
            "constraint": {"constraint": hp.constraints.positive()},
            "hijax": {"mask": mask, "storage": "hijax"},
            "compact": {"mask": mask, "storage": "compact"},
            "ref": {"mask": mask, "storage": "ref"},
        }
        return hp.Param(value, **options.get(case, {}))

    # The largest array comes last, when the most is in memory already.
    return [param(rows) for _ in range(12)] + [param(4 * rows)]


def placement(case):
    return jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P(None, "x")) if case.endswith("sharded") else None


def template(case, megabytes):
    if case != "sharded":
        return None
    shapes = jax.eval_shape(lambda: build("array", megabytes))
    return [jax.ShapeDtypeStruct(p.shape, p.dtype, sharding=placement(case)) for p in shapes]


def stacked_model(case, megabytes):
    rows, dtype = megabytes * 2**20 // (4 * WIDTH * 4), "bfloat16" if case == "bfloat16" else "float32"
    stack = jax.ShapeDtypeStruct((16, rows // 16, WIDTH), dtype, sharding=placement(case))
    table = jax.ShapeDtypeStruct((rows, WIDTH), dtype, sharding=placement(case))
    model = hp.freeze({"table": table, "layers": dict.fromkeys("qkv", stack)})
    if case == "quantized and adapted":
        model = hp.lora(hp.quantize(model, "layers"), "layers", rank=8, key=jax.random.key(0), stacked=1)
    return model


def write_checkpoint(folder, megabytes):
    shapes = stacked_model("bfloat16", megabytes)
    model = jax.tree.map(lambda x: np.full(x.shape, 0.5, x.dtype), shapes)
    hp.save_weights(folder, model, max_shard_size=megabytes * 2**20 // 8, **LAYOUT)


def measure_weights(case, action, folder, megabytes):
    def load(folder, megabytes):
        return hp.load_weights(stacked_model(case, megabytes), folder, cast=True, **LAYOUT)

    def save(model):
        hp.save_weights(f"{folder}.out", model, dtype="bfloat16", **LAYOUT)
        return model

    write_checkpoint(f"{folder}.small", 16)
    save(load(f"{folder}.small", 16))
    if action == "load":
        return (*peak(None, lambda: load(folder, megabytes)), megabytes / (8 if case == "bfloat16" else 4))
    model = load(folder, megabytes)
    return (*peak(model, lambda: save(model)), 0)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def settle(model):
    jax.block_until_ready([leaf[0] if isinstance(leaf, jax.Ref) else leaf for leaf in jax.tree.leaves(model)])


def peak(model, act):
    """In MiB: the peak while `act()` makes a model or saves `model`, with the model counted in, and the model."""
    settle(model)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's record of its peak
    before = resident("VmRSS")
    settle(result := act())
    growth = resident("VmHWM") - before
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(result)) / 2**20
    return growth + size * (model is not None), size


def measure(case, action, path, megabytes):
    """The figures of `peak`, and the size of the largest array."""
    jax.config.update("jax_num_cpu_devices", 4)
    if case in WEIGHT_CASES:
        return measure_weights(case, action, path, megabytes)
    hp.save(f"{path}.small", build(case, 1))  # so that JAX's own start-up is not counted
    hp.load(f"{path}.small", template(case, 1))
    model, like = build(case, megabytes) if action == "save" else None, template(case, megabytes)

    def save():
        hp.save(path, model)
        return model

    return (*peak(model, save if action == "save" else lambda: hp.load(path, like)), megabytes / 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--cases", nargs="+", choices=CASES + WEIGHT_CASES, default=CASES + WEIGHT_CASES)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure, arguments.megabytes)))
        return
    print("| Params | model, MiB | model + largest array | peak of saving | peak of loading |\n|---|--:|--:|--:|--:|")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            if case in WEIGHT_CASES:
                write_checkpoint(os.path.join(folder, "model"), arguments.megabytes)
            command = [sys.executable, "-m", __spec__.name, f"--megabytes={arguments.megabytes}", "--measure", case]
            (saving, size, _), (loading, _, largest) = (
                json.loads(subprocess.check_output([*command, action, os.path.join(folder, "model")]))
                for action in ("save", "load")
            )
        print(f"| {case} | {size:.0f} | {size + largest:.0f} | {saving:.0f} | {loading:.0f} |", flush=True)


if __name__ == "__main__":
    main()
