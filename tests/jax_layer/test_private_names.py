"""A JAX that lacks one of its private names breaks only the feature that needs it, and our patches stay unseen."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.extend import source_info_util

import hijax_params as hp
from hijax_params._jax import private

WITHOUT_ANY = """
import importlib, jax, jax.numpy as jnp, optax

stock = importlib.import_module
importlib.import_module = lambda name, *rest: stock("missing" if name.startswith("jax._src") else name, *rest)
import hijax_params as hp

params = hp.freeze({"a": 1.0, "b": hp.Param(jnp.ones(2), mask=[True, False]), "c": hp.Param(1.0, storage="hijax")}, "a")
tx = hp.optimizer(optax.sgd(1.0))

@jax.jit
def step(params, state):
    updates, state = tx.update(jax.grad(lambda p: jnp.sum(p["a"] * p["b"] * p["c"]))(params), state, params)
    return optax.apply_updates(params, updates), state

print(*(x.tolist() for x in hp.unwrap(step(params, tx.init(params))[0]).values()))
w = hp.Param(1.0, storage="ref")
try:
    hp.Trainer(optax.sgd(1.0), w).step(lambda: w * w)
except NotImplementedError as error:
    print(error)
"""


def test_freezing_and_training_need_no_private_name():
    result = subprocess.run([sys.executable, "-c", WITHOUT_ANY], capture_output=True, text=True)
    assert result.stderr == ""
    values, error = result.stdout.splitlines()
    assert values == "1.0 [0.0, 1.0] -1.0"
    assert f"jax {jax.__version__} has no jax._src." in error and "Trainer" in error


def test_there_are_few_and_this_jax_has_them():
    assert len(private.NAMES) <= 25
    assert {name for name in private.NAMES if private.find(name) is None} <= {"CustomJVPTraced"}  # new in jax 0.11


@pytest.mark.parametrize("make", [jnp.asarray, hp.Param], ids=["array", "Param"])
def test_the_source_line_of_an_equation_is_the_users(make):
    def function(a, b):
        return jax.lax.split(a @ b, [1, 1])[0] * b

    jaxpr = jax.make_jaxpr(function)(make(jnp.eye(2)), make(jnp.eye(2)))
    lines = {source_info_util.summarize(equation.source_info).split(":")[0] for equation in jaxpr.eqns}
    assert lines == {__file__}
