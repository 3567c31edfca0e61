"""Files in format version 1 must open in every release. Never write the files in `files/` again: add new ones."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from checkpoint_helpers import assert_same
from helpers import ALL_KINDS, F, T, close, make, step

import hijax_params as hp

DATA = Path(__file__).parent / "files"
VALUE = np.array([[1.5, 2.0], [0.25, 3.0]], np.float32)


def tree():
    """What `version1.safetensors` was saved from."""
    tied, online = hp.Param(VALUE.astype(jnp.bfloat16), frozen=True), make(VALUE, "ref")

    def constrained(constraint, hook):
        return hp.Param(VALUE).replace(raw=-VALUE, constraint=constraint, hook=hook)

    return {
        "storages": {kind: make(VALUE, kind, mask=[[T], [F]]) for kind in ALL_KINDS},
        "positive": constrained(hp.constraints.positive(), hp.hooks.clip(-np.inf, 0.1)),
        "interval": constrained(hp.constraints.interval(-1, 2), hp.hooks.clip_norm(3)),
        "scaled": hp.Param(VALUE * (1 + 2j), hook=hp.hooks.scale(-0.5)),
        "stacked": jax.vmap(lambda row: hp.Param(row, mask=[T, F]))(jnp.asarray(VALUE)),
        "tied": [tied, tied, online, online.replace(frozen=True)],
        "arrays": (jax.random.key(7), jnp.asarray(0.5), jnp.zeros((0, 2)), jnp.asarray(VALUE.astype(jnp.float8_e3m4))),
        "host": (np.array([1 / 3 + 1j]), np.int64(2**40), True, 3, 0.1, 2**70, "text", None),
        "a/b": {0: 1, 1: 2},
        "a": {"b": {"0": 3}, "权重": 4},
    }


def test_a_version_1_tree_opens():
    loaded = hp.load(DATA / "version1.safetensors")
    assert_same(loaded, tree())
    first, second, online, target = loaded["tied"]
    online.value = 9.0
    assert first is second and target.value[0, 0] == 9


def test_a_version_1_run_resumes():
    """`(params, state)` after three steps of Adam on gradients of 1, with `late` frozen for the first two."""
    tx = hp.optimizer(optax.adam(0.1))
    like = {name: jnp.zeros((2, 2)) for name in ("compact", "frozen", "late")}
    run = hp.load(DATA / "version1_run.safetensors", like=(like, tx.init(like)))
    params, _ = jax.jit(lambda run: step(tx, *run))(run)
    # Each step moves an entry by the rate, provided that its moments and its clock agree.
    close(params["compact"].value, VALUE - [[0.4], [0]], 1e-4)
    close(params["frozen"].value, VALUE)
    close(params["late"].value, VALUE - 0.2, 1e-4)
