"""Peak memory of `save` and `load`, against the promise: the model's size plus its largest array.

Each row is measured in a process of its own, as the growth of its peak resident set (Linux only). The model is 13
float32 arrays, one of which has a quarter of the numbers.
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
    return jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P(None, "x")) if case == "sharded" else None


def template(case, megabytes):
    if case != "sharded":
        return None
    shapes = jax.eval_shape(lambda: build("array", megabytes))
    return [jax.ShapeDtypeStruct(p.shape, p.dtype, sharding=placement(case)) for p in shapes]


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def settle(model):
    jax.block_until_ready([leaf[0] if isinstance(leaf, jax.Ref) else leaf for leaf in jax.tree.leaves(model)])


def measure(case, action, path, megabytes):
    """In MiB: the peak with the model counted in, the model, and its largest array."""
    jax.config.update("jax_num_cpu_devices", 4)
    hp.save(f"{path}.small", build(case, 1))  # so that JAX's own start-up is not counted
    hp.load(f"{path}.small", template(case, 1))
    model, like = build(case, megabytes) if action == "save" else None, template(case, megabytes)
    settle(model)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's record of its peak
    before = resident("VmRSS")
    if action == "save":
        hp.save(path, model)
    else:
        model = hp.load(path, like)
    settle(model)
    growth = resident("VmHWM") - before
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model)) / 2**20
    return growth + size * (action == "save"), size, max(p.size * p.dtype.itemsize for p in model) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure, arguments.megabytes)))
        return
    print("| Params | model, MiB | model + largest array | peak of `save` | peak of `load` |\n|---|--:|--:|--:|--:|")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", __spec__.name, f"--megabytes={arguments.megabytes}", "--measure", case]
            (saving, size, largest), (loading, _, _) = (
                json.loads(subprocess.check_output([*command, action, os.path.join(folder, "model")]))
                for action in ("save", "load")
            )
        print(f"| {case} | {size:.0f} | {size + largest:.0f} | {saving:.0f} | {loading:.0f} |", flush=True)


if __name__ == "__main__":
    main()
