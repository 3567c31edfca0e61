"""What release 0.1 stored opens whole: a checkpoint, a delta and a `to_state` tree of one run. Never write them again.

That release wrote `trained()`. Its delta is over `BASE`, whose names are not the tree's, as it matched tensors by
their likeness. The state is in Flax's msgpack, which only carries its arrays.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoint_helpers import assert_same, facts
from flax import serialization
from helpers import F, T, close, equal

import hijax_params as hp

DATA = Path(__file__).parent / "files"
TABLE = np.arange(1, 129, dtype=np.float32).reshape(16, 8) / 8
BASE = {"model.first": TABLE, "model.second": -TABLE}
ROWS = np.broadcast_to(np.arange(16)[:, None] == 3, (16, 8))
CODES = np.array([[0.5, 1, -1.5, 2], [3, -4, 6, 0]], np.float32)
SCALES = np.array([[1, 2], [0.5, 4]], np.float32)
A, B = np.array([[1], [2]], np.float32), np.array([[0.5, -1, 0, 2]], np.float32)
TX = hp.optimizer(optax.adam(0.1))


def start():
    parts = hp.freeze({"codes": CODES.astype(jnp.float8_e4m3fn), "scales": SCALES.astype(jnp.bfloat16)})
    quantized = hp.Derived(hp.derived.Quantized("float32", "float8_e4m3fn", 2, -1), **parts)
    weights = {
        "adapted": hp.Derived(hp.derived.Lora(3.0, (-2,)), a=A, b=B, base=quantized),
        "head": jnp.zeros((4, 2)),
        "dynamic": hp.Param(TABLE, mask=ROWS, dynamic_mask=True, hook=hp.hooks.clip(-np.inf, 9)),
        "frozen": hp.Param(-TABLE, frozen=True),
        "late": hp.Param(B, frozen=True, mask=[T, F, T, T], dynamic_mask=True),
        "positive": hp.Param(1.0, constraint=hp.constraints.interval(0, np.inf)).replace(raw=-2.0),
    }
    return hp.tie(weights, "head", to="adapted", fn=jnp.transpose)


def total(params):
    return sum(x.raw.astype(float).sum() for x in jax.tree.leaves(params, hp.is_param))


@jax.jit
def step(run):
    """On gradients of 1, Adam moves each entry by its rate, provided that its moments and its clock agree."""
    params, state = run
    grads = jax.grad(total)(params)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def trained():
    """Three steps, with `late` frozen for the first two."""
    params, state = step(step((start(), TX.init(start()))))
    params = hp.unfreeze(params, "late")
    return step((params, TX.adapt(state, params)))


def from_state(like):
    return hp.from_state(serialization.msgpack_restore((DATA / "release_0_1_state.msgpack").read_bytes()), like)


READERS = {
    "checkpoint": lambda like: hp.load(DATA / "release_0_1.safetensors", like),
    "delta": lambda like: hp.load(DATA / "release_0_1_delta.safetensors", like, base=BASE),
    "state": from_state,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_run_opens_with_all_its_rules_and_resumes(reader):
    plain = jax.eval_shape(lambda: hp.unwrap(start()))
    params, _ = run = READERS[reader]((plain, jax.eval_shape(TX.init, plain)))
    for name, expected in hp.unfreeze(start(), "late").items():
        assert jax.tree.structure(params[name]) == jax.tree.structure(expected), name
    assert_same(params["adapted"].parts["base"], start()["adapted"].parts["base"])
    assert facts(params["frozen"]) == facts(start()["frozen"])
    equal(params["dynamic"].trainable, ROWS)

    values = hp.unwrap(step(run)[0])
    close(values["adapted"], CODES * SCALES.repeat(2, -1) + 3 * (A - 0.4) @ (B - 0.4), 1e-3)
    equal(values["head"], values["adapted"].T)
    close(values["dynamic"], TABLE - 0.4 * ROWS, 1e-4)
    close(values["late"], B - [0.2, 0, 0.2, 0.2], 1e-4)
    close(values["positive"], np.log1p(np.exp(-2.4)), 1e-4)


def stock_step(params, state):
    updates, state = optax.adam(0.1).update(jax.grad(total)(params), state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("template", [lambda f: f(), jax.eval_shape], ids=["concrete", "abstract"])
def test_a_stock_optimizers_state_for_a_dynamic_mask_resumes(template):
    """The file has `stock_step(*begin())`. Its moments are Params too, which must not come back with a mask."""

    def begin():
        return start()["dynamic"], optax.adam(0.1).init(start()["dynamic"])

    w, _ = jax.jit(stock_step)(*hp.load(DATA / "release_0_1_stock_adam.safetensors", template(begin)))
    equal(w.mask, ROWS)
    close(w.value, TABLE - 0.2 * ROWS, 1e-4)
