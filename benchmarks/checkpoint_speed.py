"""The time to load many small Params, against the time to save them. Here the cost of each leaf is all that counts.

The tree is that of a mixture of experts which is not stacked: 200 layers of 100 Params, half of them frozen.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import hijax_params as hp

LAYERS, EXPERTS, REPEATS = 200, 100, 3


def main():
    numbers = np.random.default_rng(0).random((LAYERS, EXPERTS, 16), np.float32)
    tree = [[hp.Param(x, frozen=i % 2 == 0) for i, x in enumerate(layer)] for layer in numbers]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        jobs = {
            "`save`": lambda: hp.save(path, tree),
            "`load`": lambda: hp.load(path),
            "`load` with `like`": lambda: hp.load(path, like=tree),
        }
        best = dict.fromkeys(jobs, float("inf"))
        for name, job in [*jobs.items()] * REPEATS:
            start = time.process_time()
            job()
            best[name] = min(best[name], time.process_time() - start)
    print(f"| {LAYERS * EXPERTS:,} Params | CPU seconds | against `save` |\n|---|--:|--:|")
    for name, seconds in best.items():
        print(f"| {name} | {seconds:.1f} | {seconds / best['`save`']:.1f} |")


if __name__ == "__main__":
    main()
