"""What a training step costs, against hand-partitioned JAX and three peers.

`make bench` runs all jobs but `storages` and `compilation`. Choose with `python -m benchmarks.training rows pruned`.
"""

import dataclasses
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders
from benchmarks.contenders import Job, normal
from benchmarks.timing import interleaved, print_table, run_jobs

PEERS = {"optax": contenders.with_optax, "Equinox": contenders.with_equinox, "NNX": contenders.with_nnx}


def first_step(run):
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def compare(title, makers, *, rounds, calls, different=()):
    """The first maker is the baseline. All but those in `different` must reach the same loss."""
    runs = {name: make() for name, make in makers.items()}
    compile_times = {name: first_step(run) for name, run in runs.items()}
    seconds = interleaved(runs, rounds=rounds, calls=calls)
    losses = {name: float(run()) for name, run in runs.items()}
    same = [loss for name, loss in losses.items() if name not in different]
    np.testing.assert_allclose(same, same[0], rtol=1e-2, err_msg=f"the contenders disagree: {losses}")
    limit = next(iter(seconds.values()))
    print(f"### {title}\n")
    header = ["", "ratio", "step (ms)", "first step (s)", "optimizer state (bytes)", "loss"]
    cells = "{}|{:.2f}|{:.3g}|{:.2f}|{:,}|{:.4g}".format
    figures = [(n, t / limit, t * 1e3, compile_times[n], runs[n].state_bytes, losses[n]) for n, t in seconds.items()]
    print_table(header, [cells(*row).split("|") for row in figures])


def everyone(job, **ours):
    return {
        name: functools.partial(make, job) for name, make in {"by hand": contenders.by_hand, **PEERS, **ours}.items()
    }


def network(layers, width, frozen, batch):
    def loss(params, data):
        x, y = data
        for name in sorted(params):
            x = x + jnp.tanh(x @ params[name]) / layers
        return jnp.mean((x - y) ** 2)

    params = {f"w{i:04}": normal(i, width, width, scale=width**-0.5) for i in range(layers)}
    data = tuple(jnp.array(normal(layers + i, batch, width)) for i in range(2))
    return Job(params, loss, data, frozenset(name for i, name in enumerate(params) if frozen(i)))


def small_layers():
    return network(200, 8, lambda i: i % 2 == 0, batch=4)


def overhead():
    job = small_layers()
    ours = {
        "ours": contenders.ours,
        "ours, Params on frozen leaves only": contenders.ours_on_frozen,
        "ours, under jax.jit": functools.partial(contenders.ours, jit=jax.jit),
    }
    compare("200 parameters of 8x8, half frozen", everyone(job, **ours), rounds=151, calls=10)


def storages():
    job = small_layers()
    masked = dataclasses.replace(job, masks=dict.fromkeys(job.params, True))
    makers = {
        "by hand": lambda: contenders.by_hand(job),
        "array": lambda: contenders.ours(job),
        "array, dynamic masks": lambda: contenders.ours(masked, dynamic_mask=True),
        "compact": lambda: contenders.ours(masked, storage="compact"),
        "hijax": lambda: contenders.ours(job, storage="hijax"),
        "ref, with Trainer": lambda: contenders.ours_in_place(job),
    }
    compare("The same job in each storage", makers, rounds=15, calls=10)


def frozen_body():
    job = network(12, 768, lambda i: i < 11, batch=32)
    compare("12 layers of 768x768, 11 frozen, batch 32", everyone(job, ours=contenders.ours), rounds=61, calls=3)


def rows():
    size, count, rng = 50257, 64, np.random.default_rng(0)
    chosen = np.sort(rng.choice(size, count, replace=False))
    mask = np.isin(np.arange(size), chosen)
    ids = np.concatenate([rng.choice(chosen, 256), rng.integers(size, size=256)])
    table, batch = normal(0, size, 256), (jnp.array(ids), jnp.array(normal(1, 512, 256)))
    layer = {"layer": normal(2, 256, 256, scale=1 / 16)}

    def model_loss(params, looked_up, target):
        return jnp.mean((jnp.tanh(looked_up @ params["layer"]) - target) ** 2)

    def loss(params, batch):
        return model_loss(params, params["table"][batch[0]], batch[1])

    job = Job({"table": table, **layer}, loss, batch, frozenset(layer), masks={"table": mask[:, None]})
    slot = np.where(mask, np.cumsum(mask) - 1, -1).astype(np.int32)

    def split_loss(params, batch):
        ids, target = batch
        slots = jnp.asarray(slot)[ids]
        return model_loss(params, jnp.where(slots[:, None] >= 0, params["rows"][slots], params["rest"][ids]), target)

    split = Job({"rows": table[chosen], "rest": table, **layer}, split_loss, batch, frozenset({"rest", *layer}))
    makers = everyone(job, ours=contenders.ours_compact)
    makers["by hand"] = lambda: contenders.by_hand(split)
    compare("64 trainable rows of 50257x256, 512 lookups into a frozen 256x256 layer", makers, rounds=15, calls=15)


def pruned():
    dense = network(12, 768, lambda i: False, batch=32)
    masks = {name: np.abs(w) > np.quantile(np.abs(w), 0.9) for name, w in dense.params.items()}
    job = dataclasses.replace(dense, params={name: w * masks[name] for name, w in dense.params.items()}, masks=masks)
    makers = {
        "unpruned, by hand": lambda: contenders.by_hand(dense),
        **{name: functools.partial(make, job) for name, make in PEERS.items()},
        "ours, static mask": lambda: contenders.ours(job),
        "ours, dynamic mask": lambda: contenders.ours(job, dynamic_mask=True),
    }
    compare("12 layers of 768x768, 90% pruned", makers, rounds=21, calls=2, different=["unpruned, by hand"])


def compilation(sizes=(500, 2000), repeats=2):
    makers = {
        "plain arrays": lambda job: contenders.by_hand(dataclasses.replace(job, frozen=frozenset())),
        "Params": lambda job: contenders.ours(dataclasses.replace(job, frozen=frozenset())),
        "by hand, half frozen": contenders.by_hand,
        "Params, half frozen": contenders.ours,
    }

    def loss(params, x):
        return jnp.stack([jnp.sum(jnp.tanh(x @ w)) for w in params.values()]).sum()

    table = []
    for size in sizes:
        job = dataclasses.replace(network(size, 8, lambda i: i % 2 == 0, batch=4), loss=loss, batch=jnp.ones((4, 8)))
        samples = {name: [] for name in makers}
        for _ in range(repeats):
            for name, make in makers.items():
                jax.clear_caches()
                samples[name].append(first_step(make(job)))
        seconds = [statistics.median(times) for times in samples.values()]
        table.append([size, *(f"{t:.1f} s ({t / seconds[0]:.2f})" for t in seconds)])
    print("### Trace and compile\n")
    print_table(["parameters", *makers], table)


if __name__ == "__main__":
    run_jobs([overhead, frozen_body, rows, pruned], on_request=[storages, compilation])
