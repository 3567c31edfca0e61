"""Constraints: `.value` stays inside, `.raw` is free, and both obey the other rules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, equal, make, step

import hijax_params as hp
from hijax_params.constraints import custom, interval, positive


@pytest.mark.parametrize("kind", KINDS)
def test_the_slope_is_that_of_softplus(kind, run):
    p = make(np.log(2.0), kind, constraint=positive())
    assert abs(p.raw) < 1e-6
    slope = run(jax.grad(lambda p: p.value))
    close(slope(p).raw, 0.5)
    assert slope(hp.freeze(p)).raw == 0


@pytest.mark.parametrize(
    ("constraint", "values", "forward"),
    [
        (positive(), [1e-20, 0.5, 1e20], lambda r: np.logaddexp(r, 0)),
        (interval(-1, 3), [-0.999, 1, 2.999], lambda r: -1 + 4 / (1 + np.exp(-r))),
        (interval(2, np.inf), [2.001, 3, 1e9], lambda r: 2 + np.logaddexp(r, 0)),
        (interval(-np.inf, 2), [-1e9, 0.5, 1.999], lambda r: 2 - np.logaddexp(-r, 0)),
        (custom(jnp.exp, jnp.log), [1e-9, 1, 1e9], np.exp),
    ],
    ids=["positive", "between", "above", "below", "custom"],
)
def test_values_survive_the_round_trip(constraint, values, forward):
    p = hp.Param(jnp.array(values), constraint=constraint)
    np.testing.assert_allclose(p.value, values, rtol=1e-5)
    np.testing.assert_allclose(forward(np.asarray(p.raw, float)), values, rtol=1e-5)


@pytest.mark.parametrize(
    ("constraint", "value"),
    [
        (positive(), -1.0),
        (positive(), 0.0),
        (positive(), np.nan),
        (interval(0, 1), 1.0),
        (interval(0, 1), 1.5),
        (custom(jnp.square, lambda x: jnp.sqrt(abs(x))), -4.0),
    ],
)
def test_a_value_outside_is_refused(constraint, value):
    with pytest.raises(ValueError, match="at 'width': the value .* is outside the constraint"):
        hp.wrap({"width": jnp.array([0.5, value])}, constraint=constraint)
    p = hp.Param(0.5, constraint=constraint)
    with pytest.raises(ValueError, match="outside"):
        p.value = value
    close(p.value, 0.5)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_assignment_and_a_new_constraint_work_on_the_value(kind):
    p = make([1.0, 2.0], kind, constraint=positive())
    p[0] = 3.0
    close(p.value, [3, 2])
    close(p.replace(constraint=custom(jnp.exp, jnp.log)).raw, np.log([3, 2]))
    close(p.replace(constraint=None).raw, [3, 2])


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_step_stays_inside_and_held_entries_stay(kind):
    p = make([0.5, 0.5], kind, mask=[T, F], constraint=interval(0, 1))
    tx = hp.optimizer(optax.sgd(40.0))
    new = step(tx, p, tx.init(p), jax.grad(jnp.sum)(p))[0]
    close(new[0], 1 / (1 + np.exp(10)))
    equal(new[1], 0.5)


def test_bad_constraints_are_refused():
    with pytest.raises(ValueError, match="lo < hi"):
        interval(1, 1)
    with pytest.raises(TypeError, match="needs real numbers"):
        hp.Param(1j, constraint=positive())
    with pytest.raises(ValueError, match="each entry alone"):
        hp.Param(jnp.ones(2), constraint=custom(jnp.sum, jnp.sum))


def test_a_constraint_that_mixes_entries_is_refused():
    with pytest.raises(ValueError, match="mixes entries"):
        hp.Param([1.0, 2.0], constraint=custom(jnp.cumsum, lambda v: jnp.diff(v, prepend=0)))


@pytest.mark.parametrize(("value", "lo", "hi"), [(3.0, -1e6, 1e6), (0.01, -1e6, np.inf), (1e-5, -1e3, np.inf)])
def test_a_value_that_would_lose_its_digits_is_refused(value, lo, hi):
    with pytest.raises(ValueError, match="would become .* bounds="):
        hp.Param(value, constraint=interval(lo, hi))


def test_small_entries_beside_ordinary_ones_are_accepted():
    close(hp.Param([0.0, 1e-7, 0.3], constraint=interval(-1, 1)).value, [0, 0, 0.3])


@pytest.mark.parametrize(("constraint", "edge"), [(interval(0, 1), 1.0), (interval(0, 1), 0.0), (positive(), 0.0)])
def test_a_saved_value_may_be_on_the_edge(constraint, edge):
    raw = constraint.to_raw(jnp.array([edge, 0.5]), on_edge=True)
    assert jnp.isfinite(raw).all()
    equal(constraint.forward(raw)[0], edge)


def test_the_covariance_is_right_where_a_constraint_saturates():
    p = hp.Param(0.0, constraint=interval(-1, 1)).replace(raw=17.2)
    close(jnp.sqrt(hp.covariance(lambda p: ((p - 5) / 3) ** 2 / 2, p)), [[3]])


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_constraint_may_differ_by_entry(kind):
    ends = jnp.array([2.0, 3.0])
    p = make(
        [1.0, 1.5], kind, mask=[F, T], constraint=custom(lambda r: ends * jnp.tanh(r), lambda v: jnp.arctanh(v / ends))
    )
    vector, unravel = hp.ravel(p)
    close(unravel.values(vector), [1.5])
    p[1] = 2.5
    close([p[jnp.array(0)], p[1]], [1, 2.5])
