"""Every optimizer and wrapper of optax under `hp.optimizer`, against itself on a tree that has only what trains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IS_LONG, F, T, close, equal, raws, sampled
from optax_catalog import KINDS, TRANSFORMATIONS, covering, fast, paired, stepped

import hijax_params as hp
from hijax_params._optimizer.step_counts import _OF_OPTAX

MASK = np.array([[T, F, T], [T, T, F]])
START = {
    "bias": jnp.array([0.3, -0.2, 0.5]),
    "frozen": jnp.array([[2.0, -1.0, 0.7], [0.5, 1.5, -0.6]]),
    "masked": jnp.array([[1.0, 70.0, -0.5], [0.4, 0.8, -30.0]]),
}


@pytest.fixture(autouse=True)
def operation_by_operation():
    """All transformations then share a few compiled operations. `make test-long` compiles each one's loop."""
    with jax.disable_jit(not IS_LONG):
        yield


def test_the_sweep_finds_the_optimizers_and_each_listed_clock_is_in_one_of_them():
    assert len(TRANSFORMATIONS) > 100 and {"adam", "dog", "MultiSteps", "simplified_ademamix"} < TRANSFORMATIONS.keys()
    assert _OF_OPTAX.keys() - {kind.__name__ for kinds, _ in KINDS.values() for kind in kinds} <= {
        "ScaleByRStdDevWithCountState"  # only with rmsprop(centered=True, bias_correction=True)
    }


@pytest.mark.parametrize("name", sampled(covering(TRANSFORMATIONS), 3))
def test_training_equals_training_what_is_free(name):
    inner, tx = TRANSFORMATIONS[name], hp.optimizer(TRANSFORMATIONS[name])

    def loss(p):
        return jnp.sum(jnp.sin(p["frozen"] * p["masked"] / 10 + p["bias"]) ** 2)

    def free_loss(p):
        return loss({**p, "frozen": START["frozen"], "masked": jnp.where(MASK, p["masked"], START["masked"])})

    def restrict(updates):
        return jax.tree.map(lambda u: jnp.where(MASK, u, 0) if u.ndim == 2 else u, updates)

    @jax.jit
    def train(start):
        params = paired(name, hp.wrap(hp.freeze(start, "frozen"), "masked", mask=MASK))
        free = paired(name, {**start, "frozen": (), "masked": start["masked"] * MASK})
        ours = stepped(name, tx, loss, params, tx.init(params), 4)[0]
        return raws(fast(ours)), fast(stepped(name, inner, free_loss, free, inner.init(free), 4, restrict)[0])

    got, expected = jax.device_get(train(START))
    equal(got["frozen"], START["frozen"])
    equal(got["masked"][~MASK], np.asarray(START["masked"])[~MASK])
    close(got["masked"][MASK], expected["masked"][MASK], 1e-4)
    close(got["bias"], expected["bias"], 1e-4)
    assert np.isfinite(got["bias"]).all()


# These keep one rate, schedule or stream of noise for all leaves. To them a late leaf has had no gradient so far.
ONE_FOR_ALL = """
    add_noise dadapt_adamw differentially_private_aggregate dog dowg dpsgd mechanize momo noisy_sgd prodigy
    reduce_on_plateau scale_by_schedule
""".split()  # noqa: SIM905
# A line search finds one step for all leaves, and L-BFGS one curvature. test_late_release.py has the latter.
SEARCHES = ["lbfgs", "scale_by_backtracking_linesearch", "scale_by_lbfgs", "scale_by_zoom_linesearch"]
AGE = 14 if IS_LONG else 6  # the steps before the release: whole periods, and past RAdam's threshold


@pytest.mark.parametrize(
    "name", covering(name for name, (_, is_shared) in KINDS.items() if is_shared and name not in SEARCHES)
)
def test_a_leaf_that_is_released_late_trains_as_under_a_new_optimizer(name):
    inner, tx = TRANSFORMATIONS[name], hp.optimizer(TRANSFORMATIONS[name])

    def loss(p):
        return 100 + sum(jnp.sum(jnp.sin(x * 1)) for x in p.values())

    def reference(start):
        if name not in ONE_FOR_ALL:
            alone = paired(name, {"late": start["late"]})
            return stepped(name, inner, loss, alone, inner.init(alone), 4)[0]

        def early_loss(p):
            return loss(p | {"late": start["late"]})

        before = stepped(name, inner, early_loss, start, inner.init(start), AGE, lambda u: u | {"late": 0 * u["late"]})
        return stepped(name, inner, loss, *before, 4)[0]

    @jax.jit
    def train(start):
        params = paired(name, hp.freeze(hp.wrap(start), "late"))
        params, state = stepped(name, tx, loss, params, tx.init(params), AGE)
        # The rules change places, and the same state goes on.
        params = hp.wrap(hp.unfreeze(params), "*early", mask=name in ONE_FOR_ALL or MASK, dynamic_mask=True)
        after = stepped(name, tx, loss, params, tx.adapt(state, params), 4)[0]
        return raws(fast(params)), raws(fast(after)), fast(reference(start))

    before, after, expected = jax.device_get(train({"early": START["masked"] / 50, "late": START["frozen"]}))
    equal(before["late"], START["frozen"])
    close(after["late"] - before["late"], expected["late"] - before["late"], 1e-4)
    assert np.isfinite(after["late"]).all()
    if name not in ONE_FOR_ALL:
        equal(after["early"][~MASK], before["early"][~MASK])
