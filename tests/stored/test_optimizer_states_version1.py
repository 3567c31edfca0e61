"""States that the first release saved go on as they would have. Never write the two files again.

They hold `(state, trainer.state)` after five steps of Adam on gradients of 1, with `late` frozen for the first three.
Adam then steps by the rate whatever the gradient's age, but only if the moments and the clocks still agree.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import F, T, close, raws, step

import hijax_params as hp

FILES = Path(__file__).parent / "files" / "released_states"
TX = hp.optimizer(optax.adam(0.1))


def tree():
    columns = hp.Param(jnp.zeros((2, 3)), mask=[T, F, T], storage="compact")
    return hp.wrap({"a": {"b": jnp.zeros(2)}, "a/b": jnp.zeros(3), "columns": columns, "late": jnp.zeros(2)})


def after(age):
    """Adam's step on a gradient of 0 that follows `age` gradients of 1. A fresh state would step by 0."""
    m, v = ((1 - b**age) * b / (1 - b ** (age + 1)) for b in (0.9, 0.999))
    return -0.1 * m / np.sqrt(v)


@pytest.mark.parametrize("kind", ["pickle", "safetensors"])
def test_both_kinds_of_state_resume(kind):
    params, own = tree(), hp.wrap({"early": jnp.zeros(2), "late": jnp.zeros(2)}, storage="ref")
    trainer = hp.Trainer(optax.adam(0.1), own)
    if kind == "pickle":
        state, trainer.state = pickle.loads(FILES.with_suffix(".pickle").read_bytes())
    else:
        state, trainer.state = hp.load(FILES.with_suffix(".safetensors"), like=(TX.init(params), trainer.state))
    new = raws(jax.jit(lambda params, state: step(TX, params, state, raws(params))[0])(params, state))
    close(np.concatenate([new["a"]["b"], new["a/b"]]), after(5), 1e-4)
    close(new["columns"], after(5) * np.array([[1, 0, 1]] * 2), 1e-4)
    close(new["late"], after(2), 1e-4)
    jax.jit(lambda: trainer.step(lambda: 0 * (own["early"] + own["late"]).sum()))()
    close([own["early"][0], own["late"][0]], [after(5), after(2)], 1e-4)


def test_a_compact_state_resumes_from_its_leaves_alone_and_follows_a_new_mask():
    saved, _ = pickle.loads(FILES.with_suffix(".pickle").read_bytes())
    params = tree()
    from_leaves = TX.init(params)._replace(inner=saved.inner)
    close(step(TX, params, from_leaves, raws(params))[0]["columns"][0], [after(5), 0, after(5)], 1e-4)
    params = hp.wrap(params, "columns", mask=[F, T, T])
    close(step(TX, params, saved, raws(params))[0]["columns"][0], [0, 0, after(5)], 1e-4)


@pytest.mark.parametrize("kind", ["pickle", "safetensors"])
def test_a_state_that_was_saved_with_fewer_clocks_takes_the_step_that_its_release_took(kind):
    """The schedule-free optimizer had one weight of its average for all leaves, and has one for each now."""
    file, inner = FILES.with_name(f"released_fewer_clocks.{kind}"), optax.contrib.schedule_free_adamw(0.1)
    tx, start = hp.optimizer(inner), {"early": jnp.ones(2), "late": jnp.ones(2)}
    trainer = hp.Trainer(inner, own := hp.wrap(start, storage="ref"))
    like = {"params": start, "next": start, "state": tx.init(start), "trainer": trainer.state}
    saved = pickle.loads(file.read_bytes()) if kind == "pickle" else hp.load(file, like=like)

    def loss(params):
        return jnp.sum(jnp.sin(params["early"] * 1) + jnp.sin(params["late"] * 1))

    new = jax.jit(lambda params, state: step(tx, params, state, jax.grad(loss)(params))[0])(
        saved["params"], saved["state"]
    )
    trainer.state = saved["trainer"]
    for name, value in saved["params"].items():
        own[name].value = value
    jax.jit(lambda: trainer.step(loss, own))()
    for name, value in saved["next"].items():
        close([new[name], own[name].value], [value, value])
