"""Files in format version 2 must open in every release. Never write the files in `files/` again: add new ones.

Expected values come from the formulas of `design/checkpoint-format.md`.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from checkpoint_helpers import assert_same
from helpers import close, equal

import hijax_params as hp

DATA = Path(__file__).parent / "files"
CODES = np.array([[0.5, 1, -1.5, 2], [3, -4, 6, 0]], np.float32)
SCALES = np.array([[1, 2], [0.5, 4]], np.float32)
A, B = np.array([[1], [2], [3], [4]], np.float32), np.array([[0.5, -1]], np.float32)
TABLE = np.arange(1, 201, dtype=np.float32).reshape(20, 10)
BASE = {"table": TABLE, "half": TABLE.astype(jnp.bfloat16) + 256, "same": -TABLE}


def tree():
    """What `version2.safetensors` was saved from."""
    parts = hp.freeze({"codes": CODES.astype(jnp.float4_e2m1fn), "scales": SCALES.astype(jnp.bfloat16)})
    quantized = hp.Derived(hp.derived.Quantized("float32", "float4_e2m1fn", 2, -1), **parts)
    weights = {
        "w": hp.Derived(hp.derived.Lora(3.0, (-1,)), a=A, b=B, base=quantized),
        "head": jnp.zeros((4, 2)),
        "simplex": hp.derived.simplex(jnp.array([0.25, 0.75])),
        "orthogonal": hp.derived.orthogonal(jnp.array([[0.6], [-0.8]])),
        "positive_definite": hp.derived.positive_definite(jnp.array([[4.0, 2], [2, 10]])),
        "bounded": [hp.Param(1.0, bounds=(0.1, None)), hp.Param(B, bounds=([0, -2], 1))],
    }
    return hp.tie(weights, "head", to="w", fn=jnp.transpose)


def changed():
    """What `version2_delta.safetensors` was saved from, against `BASE`."""
    grown = np.concatenate([TABLE, np.full((2, 10), 0.5, np.float32)])
    grown[3] *= -1
    entry = BASE["half"].astype(np.float32)
    entry[7, 7] = 0.1
    return {
        "table": hp.Param(grown, mask=np.broadcast_to(np.arange(22)[:, None] >= 20, (22, 10))),
        "half": jnp.asarray(entry),
        "renamed": {"x": hp.Param(-TABLE, frozen=True)},
        "constant": jnp.full((20, 10), 7, "int32"),
        "positive": hp.Param(1.0, constraint=hp.constraints.positive()).replace(raw=-2.0),
    }


def test_a_version_2_tree_opens():
    loaded = hp.load(DATA / "version2.safetensors")
    values, expected = hp.unwrap(loaded), CODES * SCALES.repeat(2, -1) + 3 * (A @ B).T
    equal(values["w"], expected)
    equal(values["head"], expected.T)
    close(values["simplex"], [0.25, 0.75])
    close(values["orthogonal"], [[0.6], [-0.8]])
    close(values["positive_definite"], [[4, 2], [2, 10]])
    assert_same(
        [loaded[name] for name in ("w", "head", "bounded")], [tree()[name] for name in ("w", "head", "bounded")]
    )


def test_a_version_2_delta_opens():
    assert_same(hp.load(DATA / "version2_delta.safetensors", base=BASE), changed())
