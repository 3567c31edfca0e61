"""With `base=`, a file's size follows what differs, nothing is lost, and another base is noticed."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, edit_manifest, split, write_shards
from flax import nnx
from helpers import ALL_KINDS, equal, make
from hypothesis import given
from hypothesis import strategies as st

import hijax_params as hp

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(2, 64, 32)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "delta.safetensors"


def changed(array, index, by=1.0):
    array = array.copy()
    array[index] += by
    return array


def data_bytes(path):
    return len(split(path.read_bytes())[1])


def trip(path, tree, base, like=None):
    """The bytes of numbers that a delta takes, once it is seen to give the tree back."""
    hp.save(path, tree, base=base)
    assert_same(hp.load(path, like, base=base), tree)
    return data_bytes(path)


@pytest.mark.parametrize("base_rows", [50260, 50257], ids=["same size", "grown"])
def test_three_trained_rows_of_a_large_table_take_a_few_kilobytes(path, base_rows):
    table = RNG.random((50260, 64), np.float32)
    tree = {"table": hp.Param(changed(table, np.s_[-3:]), mask=np.arange(50260)[:, None] >= 50257)}
    hp.save(path, tree, base={"table": table[:base_rows]})
    assert path.stat().st_size < 5000
    loaded = hp.load(path, base={"table": table[:base_rows]})["table"]
    assert np.array_equal(loaded.value, tree["table"].value) and np.array_equal(loaded.mask, tree["table"].mask)


@pytest.mark.parametrize(
    ("index", "size"),
    [
        (np.s_[:0], 0),
        (np.s_[1], 16 * 32 * 4 + 1),
        (np.s_[2, 5], 32 * 4 + 4),
        (np.s_[0, 1, 2], 8),
        (np.s_[..., 3], 64 * 4 + 256),
    ],
    ids=["nothing", "layer", "row", "entry", "column"],
)
def test_the_size_follows_what_differs(path, index, size):
    stack = W.reshape(4, 16, 32)
    assert trip(path, {"w": changed(stack, index)}, {"w": stack}) == size


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_rules_come_from_the_delta_and_what_was_frozen_later_is_kept(path, kind):
    rows = np.arange(64)[:, None] == 7
    tree = {"late": make(changed(W, 7), kind, mask=rows, frozen=True), "same": make(V, kind, hook=hp.hooks.scale(2))}
    assert trip(path, tree, hp.freeze({"late": W, "same": V})) < 400


def test_a_pruned_weight_takes_two_bits_for_each_entry(path):
    keep = np.abs(W) > 0.7
    assert trip(path, [hp.Param(np.where(keep, W, 0), mask=keep)], [W]) <= 2 * W.size / 8 + 5


def test_state_that_is_zero_where_entries_are_held_takes_no_room_there(path):
    moment = np.zeros_like(W)
    moment[3] = W[3]
    assert trip(path, {"params": {"w": W}, "mu": {"w": moment}}, {"w": W}) == 32 * 4 + 4


def test_a_constrained_weight_is_stored_once(path):
    start = hp.Param(np.abs(W) + 0.1, constraint=hp.constraints.positive())
    assert trip(path, [start.replace(raw=start.raw.at[3, 3].add(1))], [start]) == 8


@pytest.mark.parametrize("form", ["tree", "save", "weights", "shards"])
def test_the_base_is_found_by_name_in_any_form_and_is_read_under_any_names(path, tmp_path, form):
    half = {"model.a.weight": W.astype(jnp.bfloat16), "model.b.weight": V.astype(jnp.bfloat16)}
    w, v = (x.astype(np.float32) for x in half.values())
    base = {"tree": half, "shards": tmp_path}.get(form, tmp_path / "base.safetensors")
    write_shards(tmp_path, *({name: x} for name, x in half.items()))
    (hp.save if form == "save" else hp.save_weights)(tmp_path / "base.safetensors", half)
    tree = {"params": {"a": {"weight": changed(w, 2)}, "b": {"weight": v}}, "step": 3}
    assert trip(path, tree, base) == 32 * 4 + 4 + 8
    assert_same(hp.load(path, base=[v, w]), tree)


def test_another_base_is_named(path, tmp_path):
    base, other = tmp_path / "start.safetensors", tmp_path / "other.safetensors"
    start = {"frozen": W, "trained": V}
    hp.save(base, start)
    hp.save(path, {"frozen": W, "trained": V + 1}, base=base)
    with pytest.raises(ValueError, match="delta.safetensors.*differs from the base 'start.safetensors'.*base="):
        hp.load(path)
    for tree, message in [
        (start | {"frozen": changed(W, (5, 5), 1e-6)}, "'frozen': has other numbers"),
        (start | {"trained": V + 2}, "'trained': has other numbers"),
        ({"frozen": V, "trained": W}, "'frozen': has other numbers"),
        ({"x": -W}, "'frozen': is not there"),
    ]:
        hp.save(other, tree)
        with pytest.raises(ValueError, match=f"'start.safetensors', and 'other.safetensors' given .*\n.*{message}"):
            hp.load(path, base=other)


def test_a_delta_is_not_mistaken_for_weights_and_never_replaces_its_base(path, tmp_path):
    hp.save(path, {"w": W}, base={"w": W})
    for call in (lambda: hp.load_weights({"w": W}, path), lambda: hp.save(tmp_path / "next", {"w": W}, base=path)):
        with pytest.raises(ValueError, match="delta.safetensors.*only what differs"):
            call()
    hp.save(path, {"w": W})
    with pytest.raises(ValueError, match="is the base"):
        hp.save(path, {"w": W}, base=path)
    equal(safetensors.numpy.load_file(path)["w"], W)
    write_shards(tmp_path, {"w": W})
    with pytest.raises(ValueError, match="is the base"):
        hp.save(tmp_path / "model.safetensors", {"w": W}, base=tmp_path)


@pytest.mark.parametrize("form", ["save", "one file", "shards"])
def test_a_delta_never_replaces_the_checkpoint_that_its_base_may_have_come_from(tmp_path, form):
    path, size = tmp_path / "model.safetensors", W.nbytes if form == "shards" else None
    hp.save(path, {"w": W, "v": V}) if form == "save" else hp.save_weights(path, {"w": W, "v": V}, max_shard_size=size)
    start = {name: x.T for name, x in hp.load(path).items()}
    with pytest.raises(ValueError, match="may be the only copy of the base"):
        hp.save(path, start | {"v": V.T + 1}, base=start)
    equal(hp.load(path)["w"], W)


def test_a_delta_replaces_a_delta_and_keeps_what_only_that_held(path):
    start = {"same": W, "row": W, "all": W}
    first = {"same": W, "row": changed(W, 1), "all": V}
    path.touch()
    assert trip(path, first, start) == trip(path, first, start) == W.nbytes + 32 * 4 + 4
    resumed = hp.load(path, base=start)
    second = first | {"row": changed(first["row"], 2)}
    hp.save(path, second, base=resumed)
    for base in (start, resumed):
        assert_same(hp.load(path, base=base), second)


def test_what_has_no_namesake_in_the_base_is_saved_whole(path):
    assert trip(path, {"params": {"w": W, "copy": W}}, {"model.w": W}) == W.nbytes
    with pytest.warns(UserWarning, match="such as 'v', so all is saved whole") as caught:
        assert trip(path, {"w": V}, {"v": V}) == V.nbytes
    assert caught[0].filename == __file__


@pytest.mark.parametrize("wrap", [lambda w: hp.Param(w, storage="ref"), nnx.Param], ids=["ref", "nnx"])
def test_a_base_that_trained_along_in_place_loses_nothing(path, wrap):
    tree = {"w": wrap(jnp.asarray(W))}
    alias, before = dict(tree), copy.deepcopy(tree)
    tree["w"][...] = jnp.asarray(changed(W, 0))
    with pytest.warns(UserWarning, match="shares 'w' with the tree") as caught:
        hp.save(path, tree, base=alias)
    assert caught[0].filename == __file__
    equal(hp.load(path, base=before)["w"][...], changed(W, 0))
    hp.save(path, tree, base=before)
    assert data_bytes(path) < 400


def test_the_loaded_tree_may_be_donated_and_a_donated_base_is_named(path):
    base = {"w": jnp.asarray(W)}
    hp.save(path, base, base=base)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(hp.load(path, base=base))
    equal(base["w"], W)
    base["w"].delete()
    with pytest.raises(ValueError, match="the base cannot be read.*'w'.*donated"):
        hp.save(path, {"w": W}, base=base)


@pytest.mark.parametrize(
    "edit",
    [
        {"over": 5},
        {"over": "zz"},
        {"at": "w:rows"},
        {"rows": "w:at"},
        {"at": "w"},
        {"shape": [2, 32]},
        {"shape": [64, 8]},
    ],
    ids=str,
)
def test_a_damaged_patch_is_refused(path, edit):
    hp.save(path, {"w": changed(W, 9)}, base={"w": W})
    edit_manifest(path, lambda manifest: manifest["tensors"]["w"].update(edit))
    with pytest.raises(ValueError, match="delta.safetensors.*damaged"):
        hp.load(path, base={"w": W})


@given(
    seed=st.integers(0, 2**16),
    shapes=st.lists(st.tuples(st.sampled_from([0, 1, 5, 12]), st.sampled_from([0, 0, 2, -1])), max_size=3),
    dtype=st.sampled_from(["?", "i1", "u2", "f2", "f4", "f8", "c16", jnp.bfloat16, jnp.float4_e2m1fn]),
    share=st.sampled_from([0, 0.02, 0.3, 1]),
)
def test_any_delta_gives_back_every_bit_and_is_never_larger(tmp_path_factory, seed, shapes, dtype, share):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "any.safetensors"
    numbers = [0.0, -0.0, np.nan, 1.5, 3] if jnp.issubdtype(dtype, jnp.inexact) else [0, 1, 3]
    base = np.asarray(rng.choice(numbers, [size for size, _ in shapes])).astype(dtype)
    array = np.asarray(rng.choice(numbers, [max(size + more, 0) for size, more in shapes])).astype(dtype)
    common = tuple(slice(min(sizes)) for sizes in zip(base.shape, array.shape, strict=True))
    pattern = [size if rng.random() < 0.6 else 1 for size in array[common].shape]
    array[common] = np.where(rng.random(pattern) < share, array[common], base[common])
    assert trip(path, [array], [base]) <= array.nbytes


def test_a_delta_over_a_tree_replaces_no_file_that_may_hold_that_tree(tmp_path):
    base, file = {"w": jnp.ones(3)}, tmp_path / "base"
    file.write_bytes(b"another tool's weights")
    with pytest.raises(ValueError, match="base"):
        hp.save(file, base, base=base)
    assert file.read_bytes() == b"another tool's weights"
