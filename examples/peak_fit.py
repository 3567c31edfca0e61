"""Fit a peak over a falling background, and scan the profile likelihood of the peak's height.

The scan freezes the height at each point of a grid and fits the rest. A frozen value is data, not part of the
compiled program, so the whole scan compiles once. Usage: python -m examples.peak_fit [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import hijax_params as hp

X = np.linspace(0, 10, 60)
NOISE = 1.0
TRUTH = {"peak": {"height": 4.0, "center": 4.5, "width": 0.5}, "background": {"level": 12.0, "decay": 6.0}}


def background(params, x):
    return params["background"]["level"] * jnp.exp(-x / params["background"]["decay"])


def model(params, x):
    peak = params["peak"]
    return background(params, x) + peak["height"] * jnp.exp(-(((x - peak["center"]) / peak["width"]) ** 2) / 2)


def nll(params, y):
    return jnp.sum(((model(params, X) - y) / NOISE) ** 2) / 2


def measure():
    return np.asarray(model(TRUTH, X)) + np.random.default_rng(1).normal(0, NOISE, X.shape)


def first_guess():
    return {
        "peak": {
            "height": hp.Param(2.0),
            "center": hp.Param(5.0, bounds=(2, 8)),
            "width": hp.Param(1.0, bounds=(0.1, None)),
        },
        "background": {"level": hp.Param(10.0), "decay": hp.Param(5.0, bounds=(0.1, None))},
    }


@jax.jit
def objective(vector, params, y):
    """The value and gradient for SciPy. `params` is an argument, so its held values can change without compiling."""
    unravel = hp.ravel(params)[1]
    return jax.value_and_grad(lambda vector: nll(unravel(vector), y))(vector)


def fit(params, y):
    """Return the best parameters and their negative log-likelihood."""
    start, unravel = hp.ravel(params)
    options = {"ftol": 1e-12, "gtol": 1e-5}  # a smaller gradient is lost in rounding, and the line search then fails
    result = scipy.optimize.minimize(objective, start, (params, y), jac=True, bounds=unravel.bounds, options=options)
    if not result.success:
        raise RuntimeError(f"the fit failed: {result.message}")
    return unravel(result.x), result.fun


def errors(params, y):
    """The standard error of each free parameter, by path."""
    covariance = jax.jit(lambda params: hp.covariance(lambda params: nll(params, y), params))(params)
    paths = [path for path, _ in hp.ravel(params)[1].entries]
    return dict(zip(paths, np.sqrt(np.diag(covariance)), strict=True))


def profile(params, y, heights):
    """The lowest negative log-likelihood at each of `heights`."""
    params = hp.freeze(params, "peak/height")
    minima = []
    for height in heights:
        params["peak"]["height"].value = height
        minima.append(fit(params, y)[1])
    return np.array(minima)


def plot(path, y, best, error, heights, rise):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    dense, height = np.linspace(X[0], X[-1], 400), float(best["peak"]["height"])
    left.errorbar(X, y, NOISE, fmt="o", color="0.35", markersize=3, linewidth=0.8, label="data")
    left.plot(dense, model(best, dense), color="C0", linewidth=2, label="peak and background")
    left.plot(dense, background(best, dense), "--", color="C1", label="background")
    left.set(xlabel="x", ylabel="y", title="Best fit")
    right.plot(heights, 2 * rise, "o-", color="C0", markersize=4, label="profile likelihood")
    right.plot(heights, ((heights - height) / error) ** 2, "--", color="C1", label="parabola from hp.covariance")
    for sigmas in (1, 2):
        right.axhline(sigmas**2, color="0.75", linewidth=0.8, zorder=0)
        right.text(height, sigmas**2, rf"{sigmas}$\sigma$", color="0.4", ha="center", va="bottom")
    right.set(xlabel="peak height", ylabel=r"$2\,\Delta$ NLL", title=f"Peak height: {height:.2f} ± {error:.2f}")
    for axes, place in ((left, "upper right"), (right, "upper center")):
        axes.legend(frameon=False, loc=place)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    plt.close(figure)


def main(path="peak_fit.png"):
    """Return the best fit, its errors, the scanned heights, and how far the profile rises above the minimum."""
    with jax.enable_x64():
        y = measure()
        best, minimum = fit(first_guess(), y)
        error = errors(best, y)
        vector, unravel = hp.ravel(best)
        for (name, sigma), value in zip(error.items(), unravel.values(vector), strict=True):
            print(f"{name:18} {value:6.3f} ± {sigma:.3f}")
        heights = float(best["peak"]["height"]) + error["peak/height"] * np.linspace(-3, 3, 25)
        rise = profile(best, y, heights) - minimum
        plot(path, y, best, error["peak/height"], heights, rise)
    return best, error, heights, rise


if __name__ == "__main__":
    main(*sys.argv[1:])
