"""What `hp.specialize` saves in whole AdamW steps of stock models, against hand-written JAX and the peers.

`make bench` runs all jobs but `compiling`. Run some with `python -m benchmarks.specialized stack table`.
"""

import time

import jax
import numpy as np

from benchmarks import adapter_jobs
from benchmarks import specialized_jobs as jobs
from benchmarks.timing import interleaved, print_table, run_jobs


def megabytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def compiled(step):
    """The step as a `Run`, and the seconds that it took to trace and to compile."""
    start = time.perf_counter()
    lowered = step.lowered()
    middle = time.perf_counter()
    return step.run(lowered.compile()), middle - start, time.perf_counter() - middle


def compare(title, makers, rounds=15, tolerance=1e-2):
    """The first maker is the baseline. The bytes that a step writes are those of its results, without donation."""
    runs, figures, losses = {}, {}, {}
    for name, make in makers.items():
        step = make()
        weights = megabytes(step.weights)
        runs[name], *seconds = compiled(step)
        memory, losses[name] = runs[name].step.memory_analysis(), float(runs[name]())
        sizes = memory.temp_size_in_bytes / 1e6, memory.output_size_in_bytes / 1e6, weights
        flops = runs[name].step.cost_analysis()["flops"] / 1e9
        figures[name] = (flops, *sizes, runs[name].state_bytes / 1e6, sum(seconds))
    baseline = next(iter(makers))
    np.testing.assert_allclose([*losses.values()], losses[baseline], tolerance, err_msg=f"they disagree: {losses}")
    times = interleaved(runs, rounds=rounds)
    print(f"### {title}\n")
    sizes = (f"{name} (MB)" for name in ("temporaries", "written", "weights", "optimizer state"))
    print_table(
        ["", "ratio", "time (ms)", "GFLOP", *sizes, "trace and compile (s)"],
        [
            [name, f"{t / times[baseline]:.2f}", f"{t * 1e3:.1f}", *(f"{x:.3g}" for x in figures[name])]
            for name, t in times.items()
        ],
    )


def stack():
    compare("12 scanned layers of 512², 10 held (XLA counts the FLOPs of each loop's body once)", jobs.stack())


def adapters():
    compare("Rank 8 on six layers of 1024²", jobs.adapters(), rounds=11)


def quantized():
    compare("The same on a quantized base", jobs.adapters(is_quantized=True), rounds=11)


def scaled():
    compare("Rank 8 on six layers of 1024², each `x @ (w * 0.1)`", adapter_jobs.scaled(), rounds=11)


def dora():
    compare("DoRA of rank 8 on six layers of 1024²", adapter_jobs.dora(), rounds=11)


def experts():
    title = "Rank 8 on 16 experts under `ragged_dot` (a CPU multiplies each token with every expert)"
    compare(title, adapter_jobs.experts(), rounds=11)


def generation():
    title = "16 tokens for 8 sequences with a cache, int8 and rank 8 (XLA counts the FLOPs of one token)"
    compare(title, adapter_jobs.generation(), rounds=7)


def table():
    compare("64 new rows of a tied 32000 by 256 table", jobs.table())


def compiling():
    kinds = {
        "unrolled, with adapters": lambda layers: jobs.adapters(layers, 64),
        "scanned, five in six held": lambda layers: jobs.stack(layers, 64, layers * 5 // 6),
    }
    rows = []
    for kind, job in kinds.items():
        compiled(job(6)["specialized, linen"]())  # JAX's own first-use costs are nobody's
        for layers in (24, 240):
            limit, ours = (compiled(job(layers)[name]())[1:] for name in ("by hand", "specialized, linen"))
            rows.append([kind, layers, f"{sum(ours) / sum(limit):.2f}", *(f"{x:.2f}" for x in (*ours, *limit))])
    print("### Tracing and compiling a specialized step\n")
    print_table(["", "layers", "ratio", "trace (s)", "compile (s)", "by hand: trace (s)", "compile (s)"], rows)


if __name__ == "__main__":
    run_jobs([stack, adapters, quantized, scaled, dora, experts, generation, table], on_request=[compiling])
