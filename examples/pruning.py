"""Prune the digits network, in one shot and gradually, and plot test accuracy against sparsity.

All runs share one compiled program: the sparsity is data, and so are the masks.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hijax_params as hp

from . import digits

WIDTHS = (64, 64, 32, 10)
BATCH = 64
METHODS = ("one-shot", "one-shot, then retrained", "gradual")
tx = hp.optimizer(optax.adam(3e-3))


@jax.jit
def prune(params, sparsity):
    return hp.pruning.apply(params, hp.pruning.magnitude(params, sparsity, where="*/kernel", scope="global"))


@jax.jit
def train(params, sparsities, data, key):
    """One step for each of `sparsities`, which prunes to that sparsity first."""
    x, y = data

    def step(carry, inputs):
        (params, state), (sparsity, batch) = carry, inputs
        params = prune(params, sparsity)
        grads = jax.grad(lambda params: digits.cross_entropy(digits.apply_layers(params, x[batch]), y[batch]))(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    batches = jax.random.randint(key, (len(sparsities), BATCH), 0, len(x))
    return jax.lax.scan(step, (params, tx.init(params)), (sparsities, batches))[0][0]


def run(seed, sparsities, steps, data, test):
    """The accuracy of each method at each sparsity. Retraining and gradual pruning get the same number of steps."""
    init_key, dense_key, sparse_key = jax.random.split(jax.random.key(seed), 3)
    # With dynamic masks from the start, pruning leaves the tree's structure as it is, which `scan` requires.
    params = hp.wrap(digits.init_layers(init_key, WIDTHS), "*/kernel", dynamic_mask=True)
    dense = train(params, jnp.zeros(steps), data, dense_key)
    for sparsity in sparsities:
        schedule = hp.pruning.cubic_schedule(0.0, sparsity, begin=0, end=steps * 2 // 3, every=20)
        one_shot = prune(dense, sparsity)
        retrained = train(one_shot, jnp.zeros(steps), data, sparse_key)
        gradual = train(dense, schedule(jnp.arange(steps)), data, sparse_key)
        yield [digits.accuracy(digits.apply_layers(p, test[0]), test[1]) for p in (one_shot, retrained, gradual)]


def plot(results, sparsities, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    whole, top = figure.subplots(1, 2)
    for axes, methods in ((whole, METHODS), (top, METHODS[1:])):
        positions = range(len(sparsities))
        for method in methods:
            percent, style = 100 * results[method], METHODS.index(method)
            axes.plot(positions, percent.mean(0), color=f"C{style}", marker="so^"[style], label=method)
            axes.fill_between(positions, percent.min(0), percent.max(0), color=f"C{style}", alpha=0.15, linewidth=0)
        axes.set_xticks(positions, [f"{sparsity:.0%}" for sparsity in sparsities])
        axes.set(xlabel="sparsity of the kernels", ylabel="test accuracy (%)")
        axes.grid(alpha=0.3)
    whole.legend(loc="lower left")
    whole.set_title("Magnitude pruning on digits")
    top.set_title("The two trained methods, enlarged")
    figure.savefig(path, dpi=110)


def main(path="pruning.png", sparsities=(0.0, 0.5, 0.8, 0.9, 0.95), seeds=5, steps=1500):
    """Return `{method: accuracies}`, with a row for each seed and a column for each sparsity."""
    data, test = digits.load()
    accuracies = np.array([list(run(seed, sparsities, steps, data, test)) for seed in range(seeds)])
    results = dict(zip(METHODS, np.moveaxis(accuracies, -1, 0), strict=True))
    print(f"{'sparsity':26}" + "".join(f"{sparsity:8.0%}" for sparsity in sparsities))
    for method, accuracy in results.items():
        print(f"{method:26}" + "".join(f"{mean:8.1%}" for mean in accuracy.mean(0)))
    plot(results, sparsities, path)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="pruning.png", help="where to write the plot")
    main(parser.parse_args().plot)
