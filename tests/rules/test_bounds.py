"""Bounds are closed, keep the value itself, and reach solvers through `hp.ravel`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from helpers import ALL_KINDS, F, T, close, equal, make, step
from iminuit import Minuit

import hijax_params as hp


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_value_is_kept_exactly_and_may_be_on_a_bound(kind):
    p = make([3.0, 0.01, -1e6], kind, bounds=(-1e6, [1e6, np.inf, 0]), mask=[T, F, T], hook=hp.hooks.scale(2))
    for q in (p, p.copy(), pickle.loads(pickle.dumps(p)), hp.wrap(p, storage="array")):
        equal([q.value, q.raw], [np.float32([3, 0.01, -1e6])] * 2)
        equal(q.bounds, [[-1e6] * 3, [1e6, np.inf, 0]])
    equal(jax.grad(jnp.sum)(hp.wrap(p, storage="array")).raw, [2, 0, 2])
    assert p.replace(bounds=None).bounds is None


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_end_that_the_dtype_cannot_hold_is_rounded_inwards(dtype):
    p = hp.Param(jnp.array([0.1, 0.7], dtype), bounds=([0, 0.7], [0.1, 1]))
    assert float(p[0]) <= 0.1 and float(p[1]) >= 0.7
    close(p.value.astype(float), [0.1, 0.7], 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, 1.5)}, r"value at entry \[1\] is 2.0, which is outside its bounds \(0.0, 1.5\)"),
        ({"bounds": ([0, 3], 2)}, r"bounds at entry \[1\] are \(3.0, 2.0\), but lo <= hi"),
        ({"bounds": (np.nan, 2)}, "lo <= hi"),
        ({"bounds": (np.zeros(3), 5)}, "does not broadcast"),
        ({"bounds": 3}, "not a pair"),
        ({"bounds": (0, 5), "constraint": hp.constraints.positive()}, "not both"),
    ],
)
def test_bad_bounds_are_refused_with_the_path(options, message):
    with pytest.raises((TypeError, ValueError), match=f"at 'fit/mu': .*{message}"):
        hp.wrap({"fit": {"mu": jnp.array([1.0, 2.0])}}, **options)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_an_assignment_outside_is_refused_and_changes_nothing(kind):
    p = make([1.0, 2.0], kind, bounds=(0, [1, 5]))
    for assign in (lambda: setattr(p, "value", 3.0), lambda: p.__setitem__(0, 3.0), lambda: p.replace(bounds=(2, 9))):
        with pytest.raises(ValueError, match=r"entry \[0\]"):
            assign()
    p[1] = 3.0
    equal(p.value, [1, 3])


def test_equal_bounds_do_not_recompile_and_can_be_exported():
    assert (
        len({jax.tree.structure(hp.Param(1.0, bounds=b)) for b in [(0, None), [0.0, np.inf], np.array([0, np.inf])]})
        == 1
    )
    p = hp.Param(jnp.ones(2), bounds=([0, -np.inf], 2))
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda p: p))(p).serialize())
    equal(exported.call(p).bounds, p.bounds)


def fit(nll, params):
    start, unravel = hp.ravel(params)
    objective = jax.jit(jax.value_and_grad(lambda vector: nll(unravel(vector))))
    return unravel(scipy.optimize.minimize(objective, start, jac=True, bounds=unravel.bounds, tol=1e-12).x)


def poisson(rate, count):
    return jnp.sum(rate - count * jnp.log(rate))


def test_a_signal_can_be_fixed_at_zero(x64):
    def nll(p):
        return poisson(8 * p["signal"] + p["b"], 36)

    best = fit(nll, {"signal": hp.Param(0.0, bounds=(0, 10), frozen=True), "b": 20.0})
    close([best["b"], hp.covariance(nll, best)[0, 0]], [36, 36])


def test_a_fit_reaches_its_bound_and_leaves_it_again(x64):
    first = fit(lambda p: poisson(10 * p + 50, 35), hp.Param(1.0, bounds=(0, 10)))
    assert first.value == 0
    close(fit(lambda p: poisson(10 * p + 50, 70), first).value, 2)


@pytest.mark.parametrize("top", [50, 3], ids=["inside", "on a bound"])
def test_values_and_errors_agree_with_iminuit(top, x64):
    x = np.linspace(-5, 5, 60)
    counts = np.random.default_rng(0).poisson(20 * np.exp(-(x**2) / 2) + 5 + 0.1 * x)

    def nll(p):
        return poisson(p["height"] * jnp.exp(-((x / p["width"]) ** 2) / 2) + p["line"][0] + p["line"][1] * x, counts)

    params = {
        "height": hp.Param(10.0, bounds=(0, None)),
        "line": hp.Param([2.5, 0.1], bounds=([2, -1], [top, 1]), mask=[T, F]),
        "width": hp.Param(1.5, bounds=(0.1, 5)),
    }
    start, unravel = hp.ravel(params)
    assert unravel.bounds == [(0, np.inf), (2, top), (0.1, 5)]
    minuit = Minuit(jax.jit(lambda vector: nll(unravel(vector))), np.asarray(start))
    minuit.errordef, minuit.limits, minuit.tol = Minuit.LIKELIHOOD, unravel.bounds, 1e-5
    best = fit(nll, params)
    close(hp.ravel(best)[0], minuit.migrad().values, 1e-3)
    if top == 3:  # an error at a bound means nothing, so both fix that entry
        assert best["line"][0] == 3
        best, minuit.fixed[1] = hp.freeze(best, "line"), True
    free = [not fixed for fixed in minuit.fixed]
    close(np.sqrt(np.diag(hp.covariance(nll, best))), np.array(minuit.hesse().errors)[free], 5e-3)


def test_a_traced_value_outside_is_refused_too():
    bounded = jax.jit(jax.value_and_grad(lambda x: hp.Param(x, bounds=(0, 0.1)).value))
    assert float(bounded(0.1)[0]) <= 0.1 and bounded(0.1)[1] == bounded(0.0)[1] == 1
    with pytest.raises(Exception, match="outside its bounds"):
        jax.block_until_ready(bounded(2.0))


def test_only_the_optimizer_projects_and_rewinding_checks():
    p = hp.Param(1.0, bounds=(0, 2))
    grad = jax.grad(lambda p: -3 * p)(p)
    assert optax.apply_updates(grad, grad).raw == -6
    with pytest.raises(ValueError, match="at 'w': .*outside its bounds"):
        hp.pruning.rewind({"w": p}, {"w": 9.0})


def test_an_end_too_small_for_the_dtype_still_keeps_the_value_off_zero():
    p, tx = hp.Param([1.0, -1.0], bounds=([1e-50, -5], [5, -1e-50])), hp.optimizer(optax.sgd(5.0))
    push = np.float32([1, -1])
    end = jax.lax.scan(lambda carry, _: (step(tx, *carry, push), None), (p, tx.init(p)), length=10)[0][0]
    assert np.all(np.asarray(end.value * push) > 0)


def test_a_cast_and_a_custom_derivative_put_no_check_into_a_step():
    def loss(p):
        return jax.nn.relu(p).sum() + hp.unfreeze(p, dtype=jnp.bfloat16).sum()

    p = hp.Param([0.1, 0.05], bounds=(0, 0.1), hook=hp.hooks.scale(2))
    assert "callback" not in jax.jit(jax.grad(loss)).lower(p).as_text()
    assert 0.099 < float(hp.unfreeze(p, dtype=jnp.bfloat16)[0]) <= 0.1  # the nearest bfloat16 is above the bound
