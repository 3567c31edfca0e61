"""`files/version1.pickle` was written by the first release. Never write it again: add a new one."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, F, T, close, equal, step

import hijax_params as hp

VALUE = np.array([[1.5, 2.0], [0.25, 3.0]], np.float32)
HELD_ROW = np.array([[T, T], [F, F]])


@pytest.fixture
def old():
    return pickle.loads((Path(__file__).parent / "files" / "version1.pickle").read_bytes())


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_each_storage_loads_with_its_mask(old, kind):
    p = old["storages"][kind]
    assert jax.tree.structure(p) == jax.tree.structure(hp.Param(VALUE, mask=[[T], [F]], **ALL_KINDS[kind]))
    equal(p.value, VALUE)
    equal(p.trainable, HELD_ROW)


def test_hooks_and_constraints_load(old):
    found = [(old[name].frozen, old[name].hook, old[name].constraint) for name in ("positive", "interval", "scaled")]
    assert found == [
        (True, hp.hooks.clip(-np.inf, 0.1), hp.constraints.positive()),
        (False, hp.hooks.clip_norm(3), hp.constraints.interval(0, 4)),
        (False, hp.hooks.scale(-0.5), None),
    ]
    close([old["positive"].value, old["interval"].value], [VALUE, VALUE])


def test_a_hijax_leaf_an_nnx_variable_and_a_summary_load(old):
    equal(jax.grad(jnp.sum)(old["leaf"]), HELD_ROW)
    equal(jax.grad(lambda variable: variable[...].sum())(old["variable"]).raw, HELD_ROW)
    assert (old["summary"].total, old["summary"].trainable) == (8, 6)


def test_runs_resume(old):
    """Each Adam step on gradients of 1 moves an entry by the rate, provided that its moments and its clock agree."""
    params, _ = step(hp.optimizer(optax.adam(0.1)), *old["run"])
    close(params["masked"].value, VALUE - 0.4 * HELD_ROW, 1e-4)
    close(params["late"].value, VALUE - 0.2, 1e-4)

    w, state = old["trainer"]
    trainer = hp.Trainer(optax.adam(0.1), {"w": w})
    trainer.state = state
    trainer.step(w.sum)
    close(w.value, VALUE - 0.2, 1e-4)
