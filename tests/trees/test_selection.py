"""Choosing parameters and entries in trees as real checkpoints have them, and showing what was chosen."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, F, T, close, equal, make

import hijax_params as hp

NAMES = ["layer1.0.bn1.bias", "layer1.0.conv.weight", "layer1.1.conv.weight", "layer10.0.conv.weight", "fc.weight"]


def frozen(tree, where):
    return [row.path.replace("/", ".") for row in hp.summary(hp.freeze(tree, where)).rows if "frozen" in row.rules]


def nested(names):
    tree = {}
    for name in names:
        *above, last = name.split(".")
        level = tree
        for key in above:
            level = level.setdefault(key, {})
        level[last] = 1.0
    return tree


@pytest.mark.parametrize("build", [lambda names: dict.fromkeys(names, 1.0), nested], ids=["dotted", "nested"])
@pytest.mark.parametrize(
    ("where", "count"),
    [
        ("layer1", 3),
        ("layer1/*", 3),
        ("layer1.*", 3),
        ("layer1.0", 2),
        ("layer1/0/", 2),
        ("*/bn1", 1),
        (re.compile(r"r1\b"), 3),
        (["layer1/0/bn1", re.compile(r"0.conv.w.*t$")], None),
    ],
    ids=str,
)
def test_dots_and_slashes_both_separate(build, where, count):
    assert frozen(build(NAMES), where) == (NAMES[:count] if count else [*NAMES[:2], NAMES[3]])


def test_a_glob_that_matches_whole_paths_means_those_alone():
    assert frozen({"a": 1.0, "a.b": 1.0}, "a") == ["a"]
    assert frozen({"x": {"w": 1.0}, "y": {"w": {"z": 1.0}}}, "*/w") == ["x.w"]


def test_integer_buffers_are_shown_and_explained():
    tree = hp.freeze({"q": jnp.ones((100, 100), jnp.int8), "a": 1.0, "b": 1.0, "step": 3}, "a")
    summary = hp.summary(tree)
    assert (summary.total, summary.trainable, summary.nbytes) == (10002, 1, 10008)
    assert "100x100  int8     integer" in str(summary)
    with pytest.raises(ValueError, match="'q' is an integer.*hp.partition"):
        hp.freeze(tree, "q")


def test_a_folded_row_says_which_layers_and_a_key_is_escaped():
    layers = hp.freeze({"layers": [{"w": 1.0} for _ in range(6)], "\x1b[2J\n": 1.0}, re.compile("/[0-24]/"))
    table = hp.summary(layers).table(max_rows=3)
    assert re.search(r"layers/\*/w \(x4\) \[0-2,4\] .* frozen", table) and "(x2) [3,5]" in table
    assert "\\x1b[2J\\n" in table and "\x1b" not in table


def test_a_derived_weight_has_one_row():
    params = hp.tie({"w": jnp.ones((4, 64)), "v": jnp.ones((4, 64))}, "v", to="w")
    tie, row = hp.summary(hp.lora(hp.quantize(params, "w"), "w", rank=2, key=jax.random.key(0))).rows
    assert row.cells()[:4] == ["w", "4x64", "float32", "lora, int8"]
    assert (row.total, row.trainable, row.nbytes) == (256 + 136, 136, 256 + 8 * 2 + 136 * 4)
    stack = hp.freeze(hp.lora(jnp.ones((3, 4, 4)), None, rank=2, key=jax.random.key(0), stacked=1), index=np.s_[:2])
    assert (hp.summary(stack).rows[0].rules, hp.summary(stack).pruned) == ("lora, mask", 0)
    assert (tie.rules, tie.total) == ("tied to 'w'", 0)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_an_index_holds_and_releases_entries_of_any_rank(kind):
    stack = {
        "b": make(np.ones(4, np.float32), kind, mask=[T, T, T, F]),
        "w": make(np.ones((4, 2, 3), np.float32), kind),
    }
    held = hp.freeze(stack, index=np.s_[:2])
    equal(held["b"].trainable, [F, F, T, F])
    equal(held["w"].trainable.sum((1, 2)), [0, 0, 6, 6])
    equal(hp.unfreeze(held, index=[0, 3])["b"].trainable, [T, F, T, T])
    equal(hp.unfreeze(hp.freeze(stack), index=-1)["w"].trainable.sum((1, 2)), [0, 0, 0, 6])
    equal(hp.freeze(stack, "w", index=np.s_[..., 0])["w"].trainable[0], [[F, T, T]] * 2)
    with pytest.raises(ValueError, match=r"at 'b': index=.* does not fit the shape \(4,\)"):
        hp.freeze(stack, index=np.s_[0, 0])


def test_a_dtype_casts_what_is_selected():
    params = hp.freeze({"a": jnp.ones(2), "b": hp.Param(jnp.ones(2), bounds=(0, 1))}, dtype=jnp.bfloat16)
    released = hp.unfreeze(params, "b", dtype=jnp.float32)
    assert [(p.dtype, p.frozen) for p in released.values()] == [(jnp.bfloat16, True), (jnp.float32, False)]
    close(released["b"].value, 1)
    assert hp.freeze(jax.ShapeDtypeStruct((2,), jnp.float32), dtype=jnp.float16).dtype == jnp.float16
    with pytest.raises(TypeError, match="hp.quantize"):
        hp.freeze(params, dtype=jnp.int8)
