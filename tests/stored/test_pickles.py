"""`files/release_0_1.pickle` was written by commit c1ab663. Never write it again: add a new one."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ALL_KINDS, F, T, close, equal, step

import hijax_params as hp

RELEASED = (Path(__file__).parent / "files" / "release_0_1.pickle").read_bytes()
VALUE = np.array([[1.5, 2.0], [0.25, 3.0]], np.float32)
MASK = np.array([[T, F], [F, T]])


@pytest.fixture(params=["released", "pickled again"])
def stored(request):
    released = pickle.loads(RELEASED)
    return released if request.param == "released" else pickle.loads(pickle.dumps(released))


def gradient(params):
    return jax.grad(lambda params: sum(x.sum() for x in jax.tree.leaves(hp.unwrap(params))))(params)


def test_params_keep_their_values_and_rules(stored):
    for kind, param in stored["storages"].items():
        assert jax.tree.structure(param) == jax.tree.structure(hp.Param(VALUE, mask=MASK, **ALL_KINDS[kind]))
        equal([param.value, param.mask], [VALUE, MASK])
    half, bounded = stored["half"], stored["bounded"]
    assert (half.dtype, half.frozen, half.mask.tolist()) == (jnp.float16, True, MASK.tolist())
    assert (bounded.bounds[0].tolist(), bounded.hook) == ([0, 1], hp.hooks.clip(-1, 1))
    assert stored["pruned"]["w"].dynamic_mask
    equal([stored["pruned"]["w"].value, gradient(stored["pruned"])["w"].raw], [VALUE * MASK, MASK])
    equal(jax.grad(jnp.sum)(stored["leaf"]), MASK)


def test_derived_parameters_keep_their_values(stored):
    equal(stored["adapted"]["w"].value, stored["adapted_value"])
    equal(hp.unwrap(stored["tied"])["b"], VALUE)
    for weight, value in zip(stored["sets"], [[0.25, 0.75], np.eye(2), np.diag([1, 2])], strict=True):
        close(weight.value, value)


def test_results_and_the_backends_objects_load(stored):
    equal(stored["unravel"](jnp.array([7.0, 8.0]))["w"].value, [[7, 2], [0.25, 8]])
    assert (stored["summary"].total, stored["summary"].pruned) == (4, 2)
    assert stored["info"].converged
    equal([stored["variable"].mask, stored["nnx_state"]["kernel"].mask], [MASK, MASK])
    assert isinstance(stored["lora_variable"], nnx.LoRAParam) and stored["lora_variable"].frozen
    close(stored["haiku"][0]["~"]["w"], [0.9, 0.9], 1e-4)


def test_runs_with_dynamic_masks_resume(stored):
    """Each Adam step on gradients of 1 moves an entry by the rate, provided that its moments and its clock agree."""
    params, _ = step(hp.optimizer(optax.adam(0.1)), *stored["run"])
    close([params["w"].value, params["late"].value], [(VALUE - 0.4) * MASK, VALUE - 0.2], 1e-4)

    w, state = stored["trainer"]
    trainer = hp.Trainer(optax.adam(0.1), {"w": w})
    trainer.state = state
    trainer.step(w.sum)
    close(w.value, VALUE - 0.2 * MASK, 1e-4)


def test_a_stock_optimizers_state_resumes_after_the_step_in_the_changelog():
    tx, (params, state) = optax.adam(0.1), pickle.loads(RELEASED)["stock_run"]
    state = hp.load_weights(tx.init(params), state)
    new, _ = step(tx, params, state, gradient(params))
    close([new["w"].value, new["w"].mask], [(VALUE - 0.4) * MASK, MASK], 1e-4)


def test_a_new_pickle_names_only_public_modules():
    modules = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    newer = hp.lora(hp.quantize([jnp.ones((64, 2))], "0", dtype="nf4"), "0", rank=1, key=jax.random.key(0), dora=True)
    Noting(io.BytesIO(pickle.dumps([pickle.loads(RELEASED), newer]))).load()
    assert {name for name in modules if name.startswith("hijax_params")} == {
        "hijax_params.pickles",
        "hijax_params.hooks",
    }


def test_a_pickle_imports_the_backend_that_it_needs():
    data = pickle.dumps(pickle.loads(RELEASED)["haiku"])
    script = "import pickle, sys; pickle.load(sys.stdin.buffer); print('hijax_params.haiku' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], input=data, capture_output=True).stdout.strip() == b"True"
