"""The examples of custom gradients, fixed points and fits, against exact answers and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from helpers import IS_LONG, F, T, close, equal

import hijax_params as hp
from examples import equilibrium, peak_fit, residual_flow

SAMPLES = 20_000


@pytest.mark.example
def test_the_equilibrium_classifier_learns_with_its_input_layer_frozen():
    start, params, accuracy = equilibrium.main(width=32, steps=60)
    assert accuracy > 0.9
    for name in ("kernel", "bias"):
        equal(params["embed"][name].raw, start["embed"][name].raw)
    assert np.abs(params["core"]["kernel"] - start["core"]["kernel"]).max() > 0.1


def assert_unbiased(estimate, exact, largest_error):
    """The mean of `estimate(key)` is within four standard errors of `exact`, and those are small enough to tell."""
    samples = jax.jit(lambda: jax.vmap(estimate)(jax.random.split(jax.random.key(0), SAMPLES)))()
    for sampled, expected in zip(jax.tree.leaves(samples), jax.tree.leaves(exact), strict=True):
        error = np.std(np.asarray(sampled, float), axis=0) / SAMPLES**0.5
        np.testing.assert_array_less(np.abs(np.mean(np.asarray(sampled, float), axis=0) - expected), 4 * error + 1e-6)
        assert error.max() < largest_error
    return samples


@pytest.mark.skipif(not IS_LONG, reason="the next test checks the same estimator on a nonlinear block")
def test_the_log_determinant_of_a_linear_block():
    a = np.array([[0.2, 0.1], [-0.3, 0.4]], np.float32)
    estimate = jax.value_and_grad(lambda a, key: residual_flow.log_det(lambda x: a @ x, jnp.ones(2), key))
    assert_unbiased(lambda key: estimate(a, key), (0.5364933705, np.linalg.inv(np.eye(2) + a).T), 0.007)


def test_the_flow_gradient_is_unbiased_with_unequal_weights_and_held_parts():
    random = np.random.default_rng(0)
    first, second, x = (random.normal(size=shape).astype(np.float32) for shape in [(2, 3), (3, 2), (3, 2)])
    params = {
        "hidden": {"kernel": hp.Param(first, mask=[T, F, T]), "bias": hp.Param(x[:, 0], frozen=True)},
        "out": {"kernel": second},
    }
    weights = np.array([3.0, -1.0, 0.25], np.float32)

    def estimated(params, x, key):
        return weights @ residual_flow.forward(residual_flow.residual(params), x, key)[1]

    def exact(params, x):
        return weights @ residual_flow.exact_log_det(residual_flow.residual(params), x)

    _, (grads, _) = assert_unbiased(
        lambda key: jax.value_and_grad(estimated, (0, 1))(params, x, key),
        jax.jit(jax.value_and_grad(exact, (0, 1)))(params, x),
        0.015,
    )
    equal(grads["hidden"]["bias"].raw, 0)
    equal(grads["hidden"]["kernel"].raw[..., 1], 0)


@pytest.mark.skipif(not IS_LONG, reason="the test above checks each gradient that it learns by")
def test_the_flow_trains_and_inverts():
    before, after, error = residual_flow.main(steps=100)
    assert after < before - 0.3
    assert error < 1e-4


@pytest.mark.example
def test_the_peak_fit_agrees_with_curve_fit_and_its_scan_compiles_once(tmp_path, x64, monkeypatch):
    traced_frozen, nll = [], peak_fit.nll
    monkeypatch.setattr(peak_fit, "nll", lambda p, y: traced_frozen.append(p["peak"]["height"].frozen) or nll(p, y))
    best, errors, heights, rise = peak_fit.main(tmp_path / "fit.png")
    assert traced_frozen.count(True) == 1
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")

    def curve(x, decay, level, center, width, height):
        return level * np.exp(-x / decay) + height * np.exp(-(((x - center) / width) ** 2) / 2)

    def reference(function, start, y):
        sigma = np.full(len(y), peak_fit.NOISE)
        return scipy.optimize.curve_fit(function, peak_fit.X, y, start, sigma, True, xtol=1e-13, ftol=1e-13)

    def chi_square(values):
        return np.sum(((curve(peak_fit.X, *values) - y) / peak_fit.NOISE) ** 2)

    paths = ["background/decay", "background/level", "peak/center", "peak/width", "peak/height"]
    y = peak_fit.measure()
    values, covariance = reference(curve, [6, 12, 4.5, 0.5, 4], y)
    close([float(best[group][name]) for group, name in (path.split("/") for path in paths)], values, 1e-5)

    # curve_fit leaves the residuals' term out of the Hessian, so the two agree exactly only where those vanish.
    close([errors[path] for path in paths], np.sqrt(np.diag(covariance)), 0.1)
    exact_errors = peak_fit.errors(best, curve(peak_fit.X, *values))
    close([exact_errors[path] for path in paths], np.sqrt(np.diag(covariance)), 1e-4)

    for height, found in zip(heights[::6], rise[::6], strict=True):
        rest = reference(lambda x, *rest, height=height: curve(x, *rest, height), values[:4], y)[0]
        close(2 * found, chi_square([*rest, height]) - chi_square(values), 1e-5)
