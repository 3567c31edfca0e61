"""Fits: `ravel` feeds SciPy, and `covariance` agrees with closed forms, in the units of `.value`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from helpers import ALL_KINDS, IS_LONG, F, T, close, equal, make

import hijax_params as hp
from hijax_params.constraints import custom, interval, positive

pytestmark = pytest.mark.usefixtures("x64")

X, Y = np.array([1.0, 2.0, 3.0]), np.array([2.0, 3.0, 5.0])
CURVATURE = np.array([[4.0, 1.0, 2.0], [1.0, 3.0, 1.0], [2.0, 1.0, 6.0]])


def line(params):
    return jnp.sum((params["a"] * X + params["c"] - Y) ** 2) / 2


@functools.partial(jax.jit, static_argnums=0)
def jitted(nll, tree):
    return hp.covariance(nll, tree)


def compiled(nll, tree):
    return jax.block_until_ready(jitted(nll, tree))


def of_any_kind(nll, w):
    """Under jit, a dynamic mask and that of a Ref would be traced, and then the size of the result is unknown."""
    return (hp.covariance if w.dynamic_mask or w.storage == "ref" else compiled)(nll, w)


def test_a_line_with_a_fixed_intercept():
    start, unravel = hp.ravel({"a": 0.0, "c": hp.Param(1.0, frozen=True)})
    best = unravel(scipy.optimize.minimize(jax.jit(jax.value_and_grad(lambda v: line(unravel(v)))), start, jac=True).x)
    close(best["a"], 17 / 14, 1e-9)
    assert best["c"].value == 1
    close(compiled(line, best), [[1 / 14]], 1e-12)


def test_with_every_parameter_fixed_there_is_nothing_to_fit():
    params = hp.freeze({"a": 1.0, "c": 1.0})
    assert hp.ravel(params)[0].shape == (0,)
    assert hp.covariance(line, params).shape == (0, 0)


@pytest.mark.parametrize("kind", ALL_KINDS if IS_LONG else ["compact", "ref"])
def test_held_entries_count_as_known_and_hooks_are_ignored(kind):
    w = make([1.0, 2.0, 3.0], kind, mask=[T, F, T], hook=hp.hooks.clip(-0.1, 0.1), constraint=positive())
    nll = jax.jit(lambda w: w.value @ CURVATURE @ w.value / 2)
    close(of_any_kind(nll, w), np.linalg.inv([[4, 2], [2, 6]]), 1e-12)
    assert w.hook is not None


def test_the_units_are_those_of_the_value_also_away_from_the_minimum():
    constraints = [positive(), interval(-1, 5), custom(lambda raw: -jnp.exp(raw), lambda value: jnp.log(-value))]
    params = [hp.Param(value, constraint=c) for value, c in zip([0.1, 4.0, -3.0], constraints, strict=True)]

    def nll(params):
        values = jnp.stack(hp.unwrap(params))
        return values @ CURVATURE @ values / 2

    close(compiled(nll, params), np.linalg.inv(CURVATURE), 1e-12)
    close(jax.jit(lambda params: hp.ravel(params)[1].values(hp.ravel(params)[0]))(params), [0.1, 4, -3], 1e-12)


def test_a_shared_param_has_one_row():
    shared = hp.Param(1.0, hook=hp.hooks.scale(2))
    close(jax.jit(lambda: hp.covariance(line, {"a": shared, "c": shared}))(), [[1 / (4 + 9 + 16)]], 1e-12)


def test_very_different_scales_are_not_singular():
    scales = np.array([1e-12, 1.0, 1e12])
    covariance = compiled(lambda w: (w / scales) @ CURVATURE @ (w / scales) / 2, np.zeros(3))
    close(covariance / np.outer(scales, scales), np.linalg.inv(CURVATURE), 1e-12)


def test_it_can_be_mapped_over_many_fits():
    errors = jax.jit(jax.vmap(lambda w: hp.covariance(lambda w: w**4 / 12, w)))
    equal(errors(np.array([1.0, 2.0])), [[[1]], [[0.25]]])
    with pytest.raises((RuntimeError, ValueError), match="singular: `nll` does not determine 'the parameter'"):
        jax.block_until_ready(errors(np.array([1.0, 0.0])))


@jax.jit
def quadratic(p, hessian, edge):
    """In `b` and `w[0]`, with a term that is not finite if `b` is at `edge`."""
    x = jnp.stack([p["b"], p["w"][0]])
    return p["w"][1] ** 2 + x @ hessian @ x / 2 + 0 * jnp.sqrt(p["b"] - edge)


@pytest.mark.parametrize(
    ("hessian", "edge", "message"),
    [
        (np.outer([7, 0.3], [7, 0.3]), 0, r"singular: `nll` does not determine 'b', 'w\[0\]', alone"),
        (np.diag([0, 2]), 0, "singular: `nll` does not determine 'b', alone"),
        ([[0, 1], [1, 0]], 0, r"not positive definite: `nll` curves downwards along 'b', 'w\[0\]', so"),
        (np.diag([-2, 2]), 0, "curves downwards along 'b', so"),
        (np.eye(2), 1, "not finite at 'b'. "),
    ],
)
def test_a_bad_hessian_names_the_parameters_involved(hessian, edge, message):
    with pytest.raises(np.linalg.LinAlgError, match=message):
        hp.covariance(lambda p: quadratic(p, np.array(hessian, float), float(edge)), {"w": np.ones(2), "b": 1.0})


def test_a_point_where_the_likelihood_is_undefined_is_refused():
    with pytest.raises((RuntimeError, ValueError), match="not finite at 'rate'. Check `nll` for NaN"):
        compiled(lambda p: p["rate"] - 3 * jnp.log(p["rate"]), {"rate": -1.0})


def test_singularity_is_judged_at_the_precision_of_the_parameters():
    x = np.linspace(0.1, 1, 50, dtype=np.float32)
    with pytest.raises((RuntimeError, ValueError), match="singular"):
        compiled(lambda w: jnp.sum((w[0] * x + w[1] * (x / 3) - 1) ** 2), np.ones(2, np.float32))


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match=r"one number, but it returned shape \(2,\)"):
        compiled(jnp.square, np.ones(2))
    with pytest.raises(TypeError, match="not the complex 'z'"):
        compiled(lambda p: abs(p["z"]), {"z": 1j, "b": 1.0})


def test_a_value_outside_its_bounds_is_refused():
    def nll(params):
        return jnp.sum(params["signal"] ** 2)  # its Hessian does not read the value

    inside = {"signal": hp.Param(np.array([1.0, 0.0]), bounds=(0, 10))}
    close(compiled(nll, inside), np.eye(2) / 2)
    outside = hp.map(lambda x: x - 1, inside)
    message = r"'signal' at entry \[1\] is -1.0, which is outside its bounds \(0.0, 10.0\).*unbounded=True"
    for covariance, tree in [(compiled, outside), (hp.covariance, hp.freeze(outside))]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            covariance(nll, tree)


@pytest.mark.parametrize("kind", ALL_KINDS if IS_LONG else ["array"])
def test_equal_bounds_fix_a_parameter(kind):
    def nll(w):
        return ((w[0] + w[1] - 1) ** 2 + (w[0] - 1) ** 2) / 2

    w = make([1.0, 0.0], kind, bounds=([1, -np.inf], [1, np.inf]))
    assert hp.ravel(w)[1].entries == [("", (1,))]
    close(of_any_kind(nll, w), [[1]], 1e-12)
