"""What `hp.specialize` saves in whole AdamW steps of stock models, against hand-written JAX and the peers.

Run all jobs with `make bench`, or some with `python -m benchmarks.specialized stack table`.
"""

import platform
import sys
import time

import jax
import numpy as np

from benchmarks import specialized_jobs as jobs
from benchmarks.contenders import Run
from benchmarks.timing import interleaved, print_table


def megabytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def compiled(step):
    """The step as a `Run`, and the seconds that it took to trace and to compile."""
    state = step.tx.init(step.params)
    start = time.perf_counter()
    lowered = jax.jit(step.__call__, donate_argnums=(0, 1)).lower(step.params, state, *step.constants)
    middle = time.perf_counter()
    run = Run(lowered.compile(), (step.params, state), *step.constants, state=state)
    return run, middle - start, time.perf_counter() - middle


def compare(title, makers, rounds=15):
    runs, figures, losses = {}, {}, {}
    for name, make in makers.items():
        step = make()
        weights = megabytes((step.params, step.constants[:-1]))
        runs[name], *seconds = compiled(step)
        program, losses[name] = runs[name].step, float(runs[name]())
        temporary = program.memory_analysis().temp_size_in_bytes / 1e6
        flops = program.cost_analysis()["flops"] / 1e9
        figures[name] = (flops, temporary, weights, runs[name].state_bytes / 1e6, sum(seconds))
    np.testing.assert_allclose([*losses.values()], losses["by hand"], rtol=1e-2, err_msg=f"they disagree: {losses}")
    times = interleaved(runs, rounds=rounds)
    print(f"### {title}\n")
    header = ["GFLOP", "temporaries (MB)", "weights (MB)", "optimizer state (MB)", "trace and compile (s)"]
    print_table(
        ["", "ratio", "step (ms)", *header],
        [
            [name, f"{t / times['by hand']:.2f}", f"{t * 1e3:.1f}", *(f"{x:.2f}" for x in figures[name])]
            for name, t in times.items()
        ],
    )


def stack():
    compare("12 scanned layers of 512², 10 held (XLA counts the FLOPs of each loop's body once)", jobs.stack())


def adapters():
    compare("Rank 8 on six layers of 1024²", jobs.adapters(), rounds=11)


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


JOBS = {job.__name__: job for job in (stack, adapters, table, compiling)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - JOBS.keys():
        sys.exit(f"There is no job {unknown.pop()!r}. The jobs are {', '.join(JOBS)}.")
    print(f"Python {platform.python_version()}, jax {jax.__version__}, {jax.devices()[0].device_kind}\n")
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
