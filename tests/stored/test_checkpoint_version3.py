"""Files in format version 3 must open in every release. Never write the files in `files/` again: add new ones.

Each holds `tree()`. The delta is over `BASE`, and the state is in Flax's msgpack, which only carries its arrays.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_helpers import split
from flax import serialization
from helpers import F, T, close, equal

import hijax_params as hp

DATA = Path(__file__).parent / "files"
W = np.sin(np.arange(1, 29, dtype=np.float32)).reshape(4, 7)
STACK = np.stack([W, -2 * W], 1)
KEPT = np.abs(W) > 0.5
BASE = {"dora": W, "stacked": STACK}
# The largest error for weights of up to 1, which is half the widest gap between levels.
CODES = {"int8": 0.005, "int4": 0.08, "nf4": 0.16}


class Tagged(hp.Param):
    pass


def tree():
    def adapted(weight, **options):
        weight = hp.lora(weight, None, rank=1, alpha=2, key=jax.random.key(0), **options)
        return hp.map(lambda x: jnp.full_like(x, 0.5), weight)

    w = hp.Param(W, storage="ref")
    return {
        "dora": adapted(W, dora=True),
        "stacked": adapted(STACK, stacked=(1,)),
        "adapted and pruned": adapted(hp.pruning.apply(hp.Param(W), KEPT)),
        "quantized": {name: hp.quantize(W, None, dtype=name, block=4) for name in CODES},
        "pruned": hp.pruning.apply(hp.Param(W), KEPT),
        "functions": hp.Param(2.0, hook=hp.hooks.clip(-np.inf, 1), constraint=hp.constraints.interval(1, 5)),
        "gradient": jax.grad(jnp.sum)(hp.Param(jnp.ones(2), mask=[T, F], dynamic_mask=True)),
        "views": [w, w.replace(hook=hp.hooks.scale(2))],
    }


READERS = {
    "checkpoint": lambda: hp.load(DATA / "version3.safetensors"),
    "delta": lambda: hp.load(DATA / "version3_delta.safetensors", base=BASE),
    "state": lambda: hp.from_state(serialization.msgpack_restore((DATA / "version3_state.msgpack").read_bytes())),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_version_3_tree_opens(reader):
    loaded = READERS[reader]()
    values = jax.jit(hp.unwrap)({name: x for name, x in loaded.items() if name not in ("gradient", "views")})
    close(values["dora"], 0.5 * (W + 0.5) / np.linalg.norm(W + 0.5, axis=0))
    close(values["stacked"], STACK + 0.5)
    assert loaded["stacked"].parts["a"].shape == (4, 2, 1)
    close(values["adapted and pruned"], KEPT * (W + 0.5))
    for name, error in CODES.items():
        assert 0 < np.abs(values["quantized"][name] - W).max() < error
    equal([values["pruned"], loaded["pruned"].trainable], [KEPT * W, KEPT])
    close(values["functions"], 2)
    assert loaded["functions"].hook == hp.hooks.clip(-np.inf, 1)
    equal(jax.tree.leaves(loaded["gradient"]), [[1, 0], [0, 0]])
    w, view = loaded["views"]
    w.value, w.frozen = 9.0, True
    assert view.frozen and view.value[0, 0] == 9 and view.hook == hp.hooks.scale(2)


def test_a_version_3_subclass_opens_with_its_class():
    """The file has `Tagged(W, frozen=True)`."""
    loaded = hp.load(DATA / "version3_subclass.safetensors", like=Tagged(0 * W))
    assert type(loaded) is Tagged and loaded.frozen
    equal(loaded.value, W)


def test_every_file_is_written_in_the_current_version(tmp_path):
    hp.save(tmp_path / "file", 1)
    assert json.loads(split((tmp_path / "file").read_bytes())[0]["__metadata__"]["hijax_params"])["version"] == 3
