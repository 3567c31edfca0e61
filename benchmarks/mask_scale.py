"""Masks at scale: time and memory from 10 to 100 million entries, and the cost of a call against a static mask's size.

The largest size needs about 5 GB. Pass smaller ones in millions, as in `python -m benchmarks.mask_scale 1 3 10`.
"""

import argparse
import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hijax_params as hp

from .timing import interleaved, print_table

WIDTH = 1000
tx = hp.optimizer(optax.sgd(0.1, momentum=0.9))


def step(params, state):
    updates, state = tx.update(jax.grad(lambda p: jnp.sum(p**2))(params), state, params)
    return optax.apply_updates(params, updates), state


def prune(value, sparsity, pattern=None):
    return hp.pruning.apply(value, hp.pruning.magnitude(value, sparsity, pattern=pattern))


def compiled(function, *args):
    """A call, and the bytes that XLA plans for it: arguments, results, temporaries and constants."""
    program = jax.jit(function).lower(*args).compile()
    plan = program.memory_analysis()
    constants = sum(np.asarray(x).nbytes for x in jax.make_jaxpr(function)(*args).consts)
    size = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes + constants
    return functools.partial(program, *args), size


def on_host(function):
    """A call, and the most bytes that Python and NumPy hold during it."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return function, peak


def stepping(**options):
    def task(value, mask):
        params = hp.Param(value, mask=mask, **options)
        return compiled(step, params, tx.init(params))

    return task


TASKS = {
    "make a static mask": lambda value, mask: on_host(lambda: hp.Param(value, mask=mask)),
    "step, static mask": stepping(),
    "step, dynamic mask": stepping(dynamic_mask=True),
    "prune to 90%": lambda value, mask: compiled(prune, value, 0.9),
    "prune to 90%, all tied": lambda value, mask: compiled(prune, jnp.ones_like(value), 0.9),
    "prune to 2:4": lambda value, mask: compiled(lambda value: prune(value, None, hp.pruning.n_of_m(2, 4)), value),
}


def inputs(entries):
    rng, shape = np.random.default_rng(0), (round(entries / WIDTH), WIDTH)
    return jnp.asarray(rng.standard_normal(shape, np.float32)), rng.integers(0, 2, shape, bool)


def growth(sizes, rounds):
    data, rows = {size: inputs(size) for size in sizes}, []
    for name, task in TASKS.items():
        calls, memory = zip(*(task(*data[size]) for size in sizes), strict=True)
        seconds = interleaved(dict(zip(sizes, calls, strict=True)), rounds=rounds)
        for size, size_in_bytes in zip(sizes, memory, strict=True):
            ratio = seconds[size] / size / (seconds[sizes[0]] / sizes[0])
            rows.append(
                [name, f"{size:,}", f"{seconds[size] * 1e3:.1f}", f"{ratio:.2f}", f"{size_in_bytes / size:.1f}"]
            )
        del calls
    print_table(["task", "entries", "ms", "time per entry, against the smallest", "bytes per entry"], rows)


def call_cost(sizes):
    """The function reads one entry, so what is timed is the call: flattening, and finding the compiled program."""
    read, calls = jax.jit(lambda p: p[0, 0]), {}
    for size in sizes:
        value, mask = inputs(size)
        read(hp.Param(value, mask=mask))
        # An equal mask that is another array, so that the cache cannot find it by the identity of the user's array.
        calls[size] = functools.partial(read, hp.Param(value, mask=mask.copy()))
    seconds = interleaved(calls, calls=200)
    print_table(
        ["entries in the static mask", "µs a call", "against the smallest"],
        [[f"{size:,}", f"{seconds[size] * 1e6:.1f}", f"{seconds[size] / seconds[sizes[0]]:.2f}"] for size in sizes],
    )


def main(millions=(10, 30, 100), rounds=3):
    sizes = sorted(round(size * 10**6) for size in millions)
    growth(sizes, rounds)
    call_cost(sorted({WIDTH, *sizes}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[10, 30, 100], help="the sizes to measure")
    main(parser.parse_args().millions)
