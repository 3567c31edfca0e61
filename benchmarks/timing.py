"""Timing for all benchmarks. Contenders take turns in one process, so a ratio of two survives a noisy machine."""

import platform
import random
import statistics
import sys
import time

import jax


def interleaved(contenders, *, rounds=15, calls=1):
    """The median seconds for one call of each function in the dict `contenders`, after a warm-up call.

    In each round every contender makes `calls` calls, and the clock stops when the last result is ready.
    """
    samples = {name: [] for name in contenders}
    for function in contenders.values():
        jax.block_until_ready(function())
    shuffler = random.Random(0)
    for _ in range(rounds):
        # A heavy contender leaves cold caches to the next, so the order varies and a short turn has a call to warm up.
        for name in shuffler.sample(list(contenders), len(contenders)):
            if calls > 1:
                jax.block_until_ready(contenders[name]())
            start = time.perf_counter()
            for _ in range(calls):
                result = contenders[name]()
            jax.block_until_ready(result)
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(header, rows):
    """Print a Markdown table."""
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def run_jobs(jobs, on_request=()):
    """Run the functions that the command line names, or else all of `jobs`."""
    by_name = {job.__name__: job for job in (*jobs, *on_request)}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"There is no job {unknown.pop()!r}. The jobs are {', '.join(by_name)}.")
    print(f"Python {platform.python_version()}, jax {jax.__version__}, {jax.devices()[0].device_kind}\n")
    for job in [by_name[name] for name in sys.argv[1:]] or jobs:
        job()
