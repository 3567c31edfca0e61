"""`ravel` serves solvers and samplers that take no bounds, and they agree with iminuit and with closed forms."""

import pickle

import blackjax
import iminuit
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from helpers import ALL_KINDS, F, T, close, cycled, equal, make

import hijax_params as hp
from hijax_params.constraints import interval, positive

LO = np.array([0, 0, -np.inf, -np.inf, 1e-7, -1e6, 1e5, 0.1])
HI = np.array([10, np.inf, 2, np.inf, 3e-7, 1e6, np.inf, 0.3])
INSIDE = np.array([0.25, 7, 1.5, -3, 2.5e-7, 0.001, 2e5, 0.2])


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_every_vector_is_within_the_bounds_and_a_value_comes_back(dtype):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(4000, 8)) * 10.0 ** random.integers(-8, 30, (4000, 1)) + INSIDE
    with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        p = hp.Param(INSIDE.astype(dtype), bounds=(LO, HI))
        vector, unravel = jax.jit(lambda p: hp.ravel(p, unbounded=True)[0])(p), hp.ravel(p, unbounded=True)[1]
        both = jax.jit(jax.vmap(lambda x: jax.jvp(lambda x: unravel(x).value, (x,), (jnp.ones_like(x),))))
        values, slopes = (np.asarray(x, float) for x in both(np.vstack([vector, vectors.astype(dtype)])))
    assert np.all((values >= LO) & (values <= HI)) and np.all(np.abs(slopes) <= 1.01)
    np.testing.assert_allclose(values[0], INSIDE, rtol=4 * float(jnp.finfo(dtype).eps))
    assert unravel.bounds == [(-np.inf, np.inf)] * 8


def test_the_map_is_smooth_and_reaches_both_ends(x64):
    unravel = pickle.loads(pickle.dumps(hp.ravel(hp.Param(1.0, bounds=(0, 3)), unbounded=True)[1]))
    grid = np.linspace(-20, 20, 4001)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda x: unravel(x[None]).value)))(grid)
    close([values.min(), values.max()], [0, 3], 1e-12)
    np.testing.assert_allclose(np.gradient(values, grid)[1:-1], slopes[1:-1], atol=0.01)


@pytest.mark.parametrize(("kind", "frozen"), cycled(ALL_KINDS, [True, False]))
def test_a_held_value_stays_on_its_bound_and_a_free_one_can_leave_it(kind, frozen):
    tree = {"w": make([0.0, 0.0, 5.0], kind, mask=[F, T, T], bounds=(0, 5)), "c": hp.Param(2.0, frozen=frozen)}
    vector, unravel = hp.ravel(tree, unbounded=True)
    values, slopes = jax.jit(lambda x: jax.jvp(lambda x: unravel(x)["w"].value, (x,), (jnp.ones_like(x),)))(vector)
    assert values[0] == 0 and slopes[0] == 0 and np.all(slopes[1:] > 5e-4)
    np.testing.assert_allclose(values, [0, 0, 5], atol=1e-6)


SIGNAL, BACKGROUND = np.array([1.0, 4.0, 2.0]), np.array([20.0, 12.0, 5.0])


def poisson(signal, scale, counts):
    rate = signal * SIGNAL + scale * BACKGROUND
    return (rate - counts * jnp.log(rate)).sum()


def minuit(counts, *, fixed):
    def nll(signal, scale):
        rate = signal * SIGNAL + scale * BACKGROUND
        return np.sum(rate - counts * np.log(rate))

    fit = iminuit.Minuit(nll, signal=0.0 if fixed else 1.0, scale=1.0)
    fit.errordef, fit.tol, fit.limits, fit.fixed["signal"] = 0.5, 1e-6, [(0, 10), (0.1, None)], fixed
    fit.migrad()
    return [*fit.values, fit.fval]


def test_toys_under_vmap_agree_with_iminuit_in_the_free_fit_and_the_null_fit(x64):
    def fit(params, counts):
        def nll(vector, counts):
            return poisson(**unravel(vector), counts=counts)

        start, unravel = hp.ravel(params, unbounded=True)
        best = optx.minimise(nll, optx.BFGS(1e-9, 1e-9), start, counts, max_steps=1000).value
        return jnp.stack([unravel(best)["signal"].value, unravel(best)["scale"].value, nll(best, counts)])

    toys = np.random.default_rng(0).poisson(BACKGROUND, (40, 3)).astype(float)
    params = {"signal": hp.Param(0.0, bounds=(0, 10)), "scale": hp.Param(1.0, bounds=(0.1, None))}
    fits = jax.jit(jax.vmap(fit, (None, 0)))
    free, null = np.asarray(fits(params, toys)), np.asarray(fits(hp.freeze(params, "signal"), toys))
    assert free[:, 0].min() >= 0 and 10 < np.sum(free[:, 0] < 1e-9) < 30
    equal(null[:, 0], 0)
    for ours, fixed in [(free, False), (null, True)]:
        theirs = np.array([minuit(counts, fixed=fixed) for counts in toys])
        np.testing.assert_allclose(ours[:, :2], theirs[:, :2], atol=1e-3)
        np.testing.assert_allclose(ours[:, 2], theirs[:, 2], atol=1e-6)


def test_hmc_draws_from_the_density_of_the_values():
    params = {
        "exponential": hp.Param(1.0, constraint=positive()),
        "exponential from its bound": hp.Param(0.0, bounds=(0, None)),
        "beta": hp.Param(0.5, constraint=interval(0, 1)),
        "beta in bounds": hp.Param(0.5, bounds=(0, 1)),
        "dirichlet": hp.derived.simplex(jnp.ones(3) / 3),
        "fixed": hp.Param(0.0, bounds=(0, 1), frozen=True),
    }
    start, unravel = hp.ravel(params, unbounded=True)

    def log_density(vector):
        p = hp.unwrap(unravel(vector))
        betas = sum(jnp.log(p[name]) + 2 * jnp.log1p(-p[name]) for name in ("beta", "beta in bounds"))
        exponentials = -p["exponential"] - p["exponential from its bound"]
        return exponentials + betas + jnp.log(p["dirichlet"]) @ jnp.arange(3.0) + unravel.log_det(vector)

    hmc = blackjax.hmc(log_density, 0.1, jnp.ones(len(start)), 12)

    def chain(key):
        first, *keys = jax.random.split(key, 2)
        state = hmc.init(start + 0.1 * jax.random.normal(first, start.shape))
        last = jax.lax.scan(lambda s, key: (hmc.step(key, s)[0], None), state, jax.random.split(*keys, 60))[0]
        return hp.unwrap(unravel(last.position))

    samples = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 1000))
    moments = {"exponential": (1, 1), "beta": (0.4, 0.04), "fixed": (0, 0)}
    moments["dirichlet"] = (mean := np.arange(1, 4) / 6), mean * (1 - mean) / 7
    for name, drawn in samples.items():
        mean, variance = moments[name.split()[0]]
        assert np.all(np.abs(np.mean(drawn, 0) - mean) <= 4 * np.sqrt(variance / 1000)), name
        np.testing.assert_allclose(np.var(drawn, 0), variance, rtol=0.3)


def test_log_det_is_that_of_the_jacobian_of_the_free_values(x64):
    matrices = np.array([[[2.0, 0.5, 0.1], [0.5, 1.0, 0.2], [0.1, 0.2, 3.0]], 0.3 * np.eye(3)])
    params = {
        "bounded": hp.Param(np.array([0.2, 1.5, 2.9]), bounds=(0, 3), hook=hp.hooks.scale(0)),
        "constrained": hp.Param(np.array([0.2, 0.7, 4.0]), constraint=positive(), mask=[T, F, T]),
        "frozen": hp.freeze(hp.derived.orthogonal(np.eye(2))),
        "matrix": hp.derived.positive_definite(matrices),
        "plain": 1.0,
        "simplex": hp.derived.simplex(np.array([[0.1, 0.3, 0.6], [0.5, 0.25, 0.25]])),
        "tied": 1.0,
    }
    vector, unravel = hp.ravel(hp.tie(params, "tied", to="plain"), unbounded=True)

    def free_values(vector):
        p = hp.unwrap(hp.wrap(unravel(vector), "bounded", hook=None))
        lower = p["matrix"][:, *np.tril_indices(3)]
        return jnp.hstack([p["bounded"], p["constrained"][::2], lower.ravel(), p["plain"], p["simplex"][:, :2].ravel()])

    ours, jacobian = jax.jit(lambda x: (unravel.log_det(x), jax.jacfwd(free_values)(x)))(vector)
    close(ours, np.linalg.slogdet(jacobian)[1], 1e-12)


def test_without_the_map_a_sampler_is_still_kept_inside_the_bounds():
    unravel = hp.ravel({"a": hp.Param(1.0, bounds=(0, 2)), "b": 1.0})[1]
    equal(jax.vmap(unravel.log_det)(np.array([[0.0, 9], [-0.1, 0], [2.1, 0]])), [0, -np.inf, -np.inf])
    assert hp.ravel({"b": 1.0})[1].log_det(np.ones(1)) == 0


def test_an_unknown_log_det_is_refused():
    partly_held = hp.wrap(hp.derived.simplex(jnp.ones(3) / 3), "*logits", mask=[T, F])
    for derived in (hp.Derived(lambda x: 2 * x, x=1.0), hp.derived.orthogonal(jnp.eye(2)), partly_held):
        vector, unravel = hp.ravel({"w": derived})
        with pytest.raises(ValueError, match="log-determinant of the derived parameter at 'w' is not known"):
            unravel.log_det(vector)
