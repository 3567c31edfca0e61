"""A gradient through a 256-wide equilibrium layer: `hp.fixed_point`, Optimistix and unrolled iteration.

Accuracy is the relative error of the gradient against a float64 reference. Each contender gets the loosest of its
own tolerances, or the fewest unrolled steps, that reaches TARGET, so all are compared at the same accuracy. Memory is
the compiled program's temporary buffers.
"""

import functools
import logging

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix as optx

import hijax_params as hp
from benchmarks.timing import interleaved, print_table

WIDTH = 256
TARGET = 1e-4
TOLERANCES = [10 ** (-exponent / 2) for exponent in range(6, 13)]


def layer(z, args):
    w, x = args
    return jnp.tanh(z @ w + x)


def ours(tol, w, x):
    return hp.fixed_point(lambda z: layer(z, (w, x)), jnp.zeros_like(x), tol=tol)


def peer(linear_solver, tol, w, x):
    adjoint = optx.ImplicitAdjoint() if linear_solver is None else optx.ImplicitAdjoint(linear_solver(tol, tol))
    solver = optx.FixedPointIteration(tol, tol)
    return optx.fixed_point(layer, solver, jnp.zeros_like(x), (w, x), max_steps=4096, adjoint=adjoint).value


def unrolled(steps, w, x):
    return jax.lax.scan(lambda z, _: (layer(z, (w, x)), None), jnp.zeros_like(x), length=steps)[0]


def gradient_of(solve, w, x, weights):
    return jax.jit(jax.grad(lambda w, x, weights: jnp.vdot(solve(w, x), weights))).lower(w, x, weights).compile()


def tuned(solve, settings, problem, reference):
    """The first of `settings` at which `solve` reaches TARGET, with the compiled gradient and its error, or None."""
    for setting in settings:
        gradient = gradient_of(functools.partial(solve, setting), *problem)
        try:
            error = np.linalg.norm(np.asarray(gradient(*problem)) - reference) / np.linalg.norm(reference)
        except jax.errors.JaxRuntimeError:  # a solver gave up
            continue
        if error <= TARGET:
            return setting, gradient, error
    return None


def compare(batch, rounds):
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0]
    exact = (0.9 * rotation, 0.3 * random.normal(size=(batch, WIDTH)), random.normal(size=(batch, WIDTH)))
    with jax.enable_x64():
        reference = np.asarray(gradient_of(functools.partial(unrolled, 400), *exact)(*exact))
    problem = [jnp.asarray(array, jnp.float32) for array in exact]

    contenders = {
        "hp.fixed_point": (ours, TOLERANCES),
        "Optimistix, GMRES adjoint": (functools.partial(peer, lineax.GMRES), TOLERANCES),
        "unrolled": (unrolled, range(10, 200, 5)),
    }
    if batch == 1:  # the default builds a dense Jacobian, with (batch * WIDTH) ** 2 entries
        contenders["Optimistix, default adjoint"] = (functools.partial(peer, None), TOLERANCES)
    found = {name: tuned(*contender, problem, reference) for name, contender in contenders.items()}
    missing = [(batch, name, "none reaches the target", *"----") for name in found if found[name] is None]
    found = {name: result for name, result in found.items() if result is not None}
    calls = {name: functools.partial(gradient, *problem) for name, (_, gradient, _) in found.items()}
    seconds = interleaved(calls, rounds=rounds, calls=5)
    return [
        (
            batch,
            name,
            f"{setting} steps" if name == "unrolled" else f"tol {setting:.0e}",
            f"{error:.1e}",
            f"{seconds[name] * 1e3:.2f}",
            f"{seconds[name] / seconds['hp.fixed_point']:.2f}",
            f"{gradient.memory_analysis().temp_size_in_bytes / 1024:,.0f}",
        )
        for name, (setting, gradient, error) in found.items()
    ] + missing


def main(batches=(1, 64), rounds=15):
    logging.disable(logging.ERROR)  # JAX prints a traceback for each solver that gives up
    header = ["batch", "method", "setting", "gradient error", "ms", "time / ours", "memory, KiB"]
    print_table(header, [row for batch in batches for row in compare(batch, rounds)])


if __name__ == "__main__":
    main()
