"""`load_weights` and `save_weights`: other tools' tensors go into a tree that keeps its rules, and come out again."""

import functools
import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from checkpoint_helpers import assert_same, facts, joined, read_all, split, write_shards
from flax import nnx
from helpers import ALL_KINDS, F, T, close, cycled, equal, make

import hijax_params as hp

W = np.array([[1.5, 2.0, 0.5], [0.25, 3.0, 4.0]], np.float32)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def shaped(*shape, dtype="float32", **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=["dict", "jax", "file"])
def offer(request, path):
    """Makes a source from NumPy arrays by name."""
    return {
        "dict": lambda tensors: tensors,
        "jax": lambda tensors: jax.tree.map(jnp.asarray, tensors),
        "file": lambda tensors: safetensors.numpy.save_file(tensors, path) or path,
    }[request.param]


@pytest.mark.parametrize(("kind", "offer"), cycled(ALL_KINDS, ["dict", "jax", "file"]), indirect=["offer"])
def test_the_tree_keeps_its_rules(offer, kind):
    def model(value):
        w = make(value, kind, frozen=True, mask=[[T], [F]], hook=jnp.sign, constraint=hp.constraints.positive())
        return {"layers": [{"w": w, "activation": jnp.tanh, "heads": 4}]}

    assert_same(hp.load_weights(model(jnp.ones((2, 3))), offer({"layers.0.w": W})), model(W))


@pytest.mark.parametrize("form", ["model.safetensors.index.json", "", "model.safetensors"])
def test_a_sharded_checkpoint_loads_by_its_index_or_its_folder(tmp_path, form):
    write_shards(tmp_path, {"a.w": W}, {"b": -W})
    tree = {"a": {"w": shaped(2, 3)}, "b": hp.Param(shaped(2, 3), frozen=True)}
    expected = {"a": {"w": jnp.asarray(W)}, "b": hp.Param(-W, frozen=True)}
    assert_same(hp.load_weights(tree, tmp_path / form), expected)
    assert_same(hp.load(tmp_path / form, like=tree), expected)
    equal(hp.load(tmp_path / form)["a.w"], W)


def test_each_weight_goes_to_its_own_sharding(offer):
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    tree = {"abstract": shaped(2, 3, sharding=rows), "real": hp.Param(jax.device_put(0 * W, rows)), "free": shaped(3)}
    loaded = hp.load_weights(
        tree, offer({"abstract.0": W[0], "abstract.1": W[1], "real": W, "free": W[0]}), stacked="abstract"
    )
    for name in ("abstract", "real"):
        assert loaded[name].sharding.is_equivalent_to(rows, 2)
        equal(loaded[name], W)
    assert not loaded["free"].committed


def test_one_error_has_all_that_does_not_fit_and_no_numbers_are_read(path, monkeypatch):
    safetensors.numpy.save_file({"t": W.T.copy(), "half": W.astype("f2"), "layer": W[0], "extra": W}, path)
    monkeypatch.setattr("hijax_params._files.safetensors._fetch", lambda *args: pytest.fail("numbers were read"))
    with pytest.raises(ValueError, match="model.safetensors") as caught:
        hp.load_weights({"t": W, "half": W, "layer": W, "absent": W, "step": 3, "key": jax.random.key(0)}, path)
    for line in [
        "at 't': the loaded value has shape (3, 2), but the model's needs shape (2, 3). It looks transposed",
        "at 'half': the loaded value is float16, but the model's is float32. Pass cast=True",
        "see stacked=",
        "the source lacks:\n  'absent'\nthe tree has no place for:\n  'extra'\n",
    ]:
        assert line in str(caught.value)


def test_without_strict_one_warning_has_both_lists(offer):
    with pytest.warns(UserWarning, match="as it was: 'absent'.*in the tree: 'extra'") as caught:
        loaded = hp.load_weights({"w": 0 * W, "absent": -W}, offer({"w": W, "extra": W}), strict=False)
    assert len(caught) == 1 and caught[0].filename == __file__
    equal([loaded["w"], loaded["absent"]], [W, -W])


def test_rename_maps_and_skips(offer):
    source = offer({"model.w": W, "model.inv_freq": W})
    for rename in (lambda name: None if "inv" in name else name[6:], {"*.inv_freq": None, "model.*": "*"}):
        equal(hp.load_weights({"w": 0 * W}, source, rename=rename)["w"], W)
    with pytest.raises(ValueError, match="both 'model.* and 'model.* would load here"):
        hp.load_weights({"w": W}, source, rename=lambda name: "w")


def test_a_cast_rounds_and_never_overflows(offer):
    value = np.array([1 / 3, -np.inf, np.nan], "f4")
    assert facts(hp.load_weights([shaped(3, dtype="float16")], offer({"0": value}), cast=True)[0]) == facts(
        jnp.asarray(value.astype("f2"))
    )
    for number, dtype in [(np.float32(1e5), "float16"), (np.int32(300), "int8"), (np.float32(0.5), "int32")]:
        with pytest.raises(ValueError, match=f"at '0'.*{number} does not fit in {dtype}"):
            hp.load_weights([shaped(1, dtype=dtype)], offer({"0": np.array([number])}), cast=True)


def test_a_dict_may_be_nested_traced_or_made_of_python_numbers():
    tree = {"a": {"w": hp.Param(jnp.zeros(2), frozen=True)}, "b": [0.0, 0.0]}
    load = functools.partial(hp.load_weights, tree)
    for loaded in (
        load({"a": {"w": [1, 2]}, "b": [3, 4.0]}),
        jax.jit(load)({"a.w": jnp.array([1.0, 2]), "b": [3.0, 4.0]}),
    ):
        assert loaded["a"]["w"].frozen
        equal([*loaded["a"]["w"].value, *loaded["b"]], [1, 2, 3, 4])


def test_the_result_shares_no_numpy_array_with_the_source():
    sources = [np.zeros(16, "f4") for _ in range(16)]  # JAX adopts those that happen to be aligned
    loaded = hp.load_weights([shaped(16)] * 16, sources)
    for source in sources:
        source += 1
    assert not np.any(loaded)


def test_a_file_of_save_gives_its_values_and_not_its_rules(path):
    hp.save(path, {"w": hp.Param(W, mask=[T, F, T], constraint=hp.constraints.positive()), "rate": 0.5})
    loaded = hp.load_weights({"w": hp.Param(0 * W, frozen=True), "rate": 0.0}, path)
    assert (loaded["w"].frozen, loaded["w"].mask, loaded["w"].constraint, loaded["rate"]) == (True, None, None, 0.5)
    close(loaded["w"].value, W)


@pytest.mark.parametrize("offer", ["file"], indirect=True)
def test_a_failed_load_changes_no_ref(offer):
    tree = {
        "big": make(0 * W, "ref"),
        "count": jax.new_ref(jnp.zeros(2)),
        "scale": make([1.0], constraint=hp.constraints.positive()),
    }
    with pytest.raises(ValueError, match="at 'scale'.*outside the constraint"):
        hp.load_weights(tree, offer({"big": W, "count": W[0, :2].copy(), "scale": -W[0, :1]}))
    assert not (tree["big"].value.any() or tree["count"][...].any())
    loaded = hp.load_weights(tree, offer({"big": W, "count": W[0, :2].copy(), "scale": W[0, :1]}))
    assert loaded["big"] is tree["big"] and loaded["count"] is tree["count"]
    equal(tree["big"].value, W)


def test_a_param_in_two_places_needs_one_name_or_equal_tensors(offer):
    tied = hp.Param(0 * W)
    for tensors in ({"head": W}, {"head": W, "embed": W}):
        loaded = hp.load_weights({"embed": tied, "head": tied}, offer(tensors))
        assert loaded["embed"] is loaded["head"]
        equal(loaded["embed"].value, W)
    with pytest.raises(ValueError, match="'embed' and 'head' are one parameter"):
        hp.load_weights({"embed": tied, "head": tied}, offer({"head": W, "embed": -W}))


def test_an_abstract_nnx_model_gets_its_weights_and_statistics(path):
    def build(seed):
        return nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(seed)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))

    model = build(1)
    model(W)
    hp.save_weights(path, model)
    loaded = hp.load_weights(hp.freeze(nnx.eval_shape(lambda: build(2)), "layers/0/*"), path)
    assert loaded.layers[0].kernel.frozen and isinstance(loaded.layers[1].mean, nnx.BatchStat)
    equal(loaded.layers[0].kernel[...], model.layers[0].kernel[...])
    equal(loaded.layers[1].mean[...], model.layers[1].mean[...])


def test_the_settings_of_an_equinox_model_stay_python_numbers():
    def build(seed, rate):
        return [eqx.nn.Linear(3, 2, key=jax.random.key(seed)), eqx.nn.Dropout(rate), eqx.nn.Lambda(jnp.tanh), seed]

    assert_same(hp.load_weights(build(0, 0.5), build(1, 0.1)), build(1, 0.1))


def test_a_tree_may_be_one_array(path):
    hp.save_weights(path, hp.Param(W))
    for source in (path, W):
        equal(hp.load_weights(hp.Param(0 * W), source).value, W)


# Layouts


def test_layouts_go_in_and_come_out_under_the_same_names(offer, tmp_path):
    tensors = {"conv.weight": normal(5, 4, 2, 3), "model.norm.weight": normal(4)}
    for i in range(11):  # "10" sorts before "2"
        tensors |= {f"model.layers.{i}.q.weight": normal(6, 4), f"model.layers.{i}.up.weight": normal(4, 4)}
        tensors |= {f"model.layers.{i}.up.bias": normal(4)}
        tensors |= {f"model.layers.{i}.experts.{j}.weight": normal(3, 4) for j in range(2)}
    layers = {"q": {"kernel": shaped(11, 4, 2, 3)}, "up": {"kernel": shaped(11, 4, 4), "bias": shaped(11, 4)}}
    tree = {
        "conv": shaped(2, 3, 4, 5),
        "norm": shaped(4),
        "blocks": layers | {"experts": {"kernel": shaped(11, 2, 4, 3)}},
    }
    layout = {
        "rename": {
            "conv.weight": "conv",
            "model.norm.weight": "norm",
            "model.layers.*.weight": "blocks/*/kernel",
            "model.layers.*": "blocks/*",
        },
        "stacked": ["blocks", "blocks/experts"],
        "transpose": {
            "conv": "h w in out -> out in h w",
            "blocks/q/*": "in heads dim -> (heads dim) in",
            "blocks/*/kernel": "in out -> out in",
        },
    }
    loaded = hp.load_weights(hp.freeze(tree), offer(tensors), **layout)
    equal(loaded["conv"].value, np.einsum("oihw->hwio", tensors["conv.weight"]))
    equal(loaded["blocks"]["q"]["kernel"].value[10, :, 1, 2], tensors["model.layers.10.q.weight"][5])
    equal(loaded["blocks"]["up"]["kernel"].value[2], tensors["model.layers.2.up.weight"].T)
    equal(loaded["blocks"]["experts"]["kernel"].value[3, 1], tensors["model.layers.3.experts.1.weight"].T)
    hp.save_weights(tmp_path / "out", loaded, **layout)
    assert_same(read_all(tmp_path / "out"), tensors)


def test_layers_and_experts_may_be_on_any_axes(offer, path):
    whole, layout = normal(3, 2, 4, 2), {"stacked": {"layers": -1, "layers/experts": 1}, "transpose": "*/w"}
    tensors = {f"layers.{i}.experts.{j}.w": whole[:, j, :, i].T.copy() for i in range(2) for j in range(2)}
    loaded = hp.load_weights({"layers": {"experts": {"w": shaped(3, 2, 4, 2)}}}, offer(tensors), **layout)
    equal(loaded["layers"]["experts"]["w"], whole)
    one = {"layers.1.experts.0.w": np.zeros((4, 3), "f4")}
    with pytest.warns(UserWarning, match="'layers/0/experts/0/w'"):
        part = hp.load_weights(hp.wrap(loaded), one, strict=False, **layout)
    equal(part["layers"]["experts"]["w"].value, whole * np.array([[1, 0], [1, 1]])[:, None])
    hp.save_weights(path, loaded, **layout)
    assert_same(safetensors.numpy.load_file(path), tensors)


def test_a_whole_name_goes_before_a_pattern_in_both_directions(path):
    rename = {"model.*": "*", "model.old": "new", "lm_head": "head"}
    hp.save_weights(path, {"body": W, "head": -W, "new": 2 * W}, rename=rename)
    assert_same(safetensors.numpy.load_file(path), {"model.body": W, "lm_head": -W, "model.old": 2 * W})


def test_a_plain_selector_transposes_matrices_and_leaves_biases():
    loaded = hp.load_weights({"w": shaped(3, 2), "b": shaped(3)}, {"w": W, "b": W[0]}, transpose="*")
    assert_same(loaded, {"w": jnp.asarray(W.T), "b": jnp.asarray(W[0])})


def test_layers_that_the_source_lacks_keep_their_raw_numbers(offer):
    tree = {"w": hp.Param(W, constraint=hp.constraints.positive()).replace(raw=-W / 7)}
    with pytest.warns(UserWarning, match="'w/0'"):
        loaded = hp.load_weights(tree, offer({"w.1": W[0]}), stacked="w", strict=False)
    equal(loaded["w"].raw[0], -W[0] / 7)
    close(loaded["w"].value[1], W[0])
    with pytest.raises(ValueError, match="some of its layers are missing"):
        hp.load_weights({"w": shaped(2, 3)}, offer({"w.1": W[0]}), stacked="w", strict=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stacked": "layer"}, "not the start of any path.*'layers/w'"),
        ({"stacked": True}, "must be the path"),
        ({"stacked": {"layers": 3}}, "has no axis 3"),
        ({"stacked": {"layers": 0, "layers/w": -3}}, "the same axis"),
        ({"transpose": "kernel"}, "matches no parameter"),
        ({"transpose": "*"}, r"'layers/w'.*shape \(1, 2, 3\).*stacked="),
        ({"transpose": {"*": "a b c -> a b"}}, "each axis once on each side"),
        ({"rename": {"*.weight": "w"}}, "same number of"),
        ({"rename": "w"}, "Pass a function, or a dict"),
        ({"rename": lambda name: ("layers", "w")}, "Return a string"),
    ],
    ids=lambda x: "" if isinstance(x, dict) else x,
)
def test_a_mistaken_layout_says_what_to_pass(path, options, message):
    tree = {"layers": {"w": W[None]}}
    for call in (functools.partial(hp.load_weights, tree, tree), functools.partial(hp.save_weights, path, tree)):
        with pytest.raises((ValueError, TypeError), match=message):
            call(**options)


# Writing


def test_a_flat_dict_comes_out_as_it_went_in(path, tmp_path):
    tensors = {"h.0.w": W.astype(jnp.bfloat16), "a/b": W, "steps": np.array(2**40), "ids": np.arange(3, dtype="i4")}
    safetensors.numpy.save_file(tensors, path)
    for save in (hp.save_weights, hp.save):
        save(tmp_path / "again.safetensors", hp.freeze(hp.load_weights(hp.load(path), path)))
        assert_same(safetensors.numpy.load_file(tmp_path / "again.safetensors"), tensors)
        assert split((tmp_path / "again.safetensors").read_bytes())[0]["__metadata__"]["format"] == "pt"


def test_only_values_are_written(path):
    tree = {kind: make(W, kind, mask=[[T], [F]], constraint=hp.constraints.positive()) for kind in ALL_KINDS}
    rest = {"f": jnp.tanh, "key": jax.random.key(0), "n": 3, "name": "x"}
    hp.save_weights(path, {"m": tree, **rest}, rename=lambda p: f"model/{p}", metadata={"by": "me"}, dtype="float16")
    tensors = safetensors.numpy.load_file(path)
    assert_same(tensors, {f"model.m.{kind}": W.astype("f2") for kind in ALL_KINDS})
    assert split(path.read_bytes())[0]["__metadata__"] == {"format": "pt", "by": "me"}


def test_shards_stay_within_their_size_and_replace_every_earlier_form(tmp_path):
    tree = {"a": W, "b": -W, "big": np.ones(100, "f4"), "c": 2 * W}
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "other-00001-of-00002.safetensors").write_text("")
    for size, counts in [(48, [2, 1, 1]), (None, []), ("24B", [1, 1, 1, 1]), ("0.44KiB", [3, 1]), ("1 GB", [])]:
        hp.save_weights(tmp_path, tree, max_shard_size=size)
        shards = sorted(file.name for file in tmp_path.glob("model-*"))
        # Only shards that replace nothing have the usual names, which a reader of the earlier save cannot be opening.
        tag = "" if size == 48 else "-[0-9a-f]{12}"
        for i, shard in enumerate(shards):
            assert re.fullmatch(f"model{tag}-{i + 1:05}-of-{len(counts):05}.safetensors", shard)
        names = [*shards, "model.safetensors.index.json"] if shards else ["model.safetensors"]
        assert sorted(file.name for file in tmp_path.iterdir()) == [
            "config.json",
            *names,
            "other-00001-of-00002.safetensors",
        ]
        assert not any(file.is_symlink() for file in tmp_path.iterdir())
        assert_same(read_all(tmp_path), tree)
        for shard, count in zip(shards, counts, strict=True):
            header, _ = split((tmp_path / shard).read_bytes())
            assert (header.pop("__metadata__"), len(header)) == ({"format": "pt"}, count)
            assert json.loads((tmp_path / names[-1]).read_text())["metadata"] == {"total_size": 472}


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a.b": W, "a": {"b": W}}, {}, "would be saved as 'a.b'"),
        ({"a": W}, {"rename": {"a": "b"}}, "would load as 'b'"),
        ({"a": W}, {"rename": lambda path: None}, "no weights to save"),
        ({"a": shaped(2)}, {}, "'a'.*only a shape"),
        ({"a": W.astype(jnp.float8_e3m4)}, {}, "'a'.*no dtype for float8_e3m4"),
        ({"a": W * 1e5}, {"dtype": "float16"}, "'a'.*does not fit in float16"),
        ({"a": W, "f": functools.partial(jnp.dot, W)}, {}, "'f'.*would be left out"),
        ({"a": W}, {"max_shard_size": "big"}, "not a size"),
        ({"a": W}, {"metadata": {"step": 3}}, "only strings"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_written_is_refused(path, tree, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hp.save_weights(path, tree, **options)
    assert list(path.parent.iterdir()) == []


def test_four_bit_floats_are_read_and_written_two_to_a_byte(path):
    """By the OCP's table, the codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign."""
    body = bytes([0x21, 0xF7])
    path.write_bytes(joined({"w": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}, body))
    loaded = hp.load(path)
    equal(loaded["w"].astype("float32"), [[0.5, 1], [6, -6]])
    equal(hp.load_weights({"w": shaped(2, 2)}, path, cast=True)["w"], [[0.5, 1], [6, -6]])
    for save in (hp.save_weights, hp.save):
        save(path, loaded)
        assert safetensors.deserialize(path.read_bytes()) == [("w", {"dtype": "F4", "shape": [2, 2], "data": body})]


def test_a_tensor_of_an_unknown_dtype_can_be_skipped(path):
    header = {"odd": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [24, 27]}}
    path.write_bytes(
        joined(header | {"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}, W.tobytes() + bytes(3))
    )
    equal(hp.load_weights({"w": 0 * W}, path, rename={"odd": None})["w"], W)
    with pytest.raises(ValueError, match="'odd' has the dtype 'F6_E2M3'"):
        hp.load_weights({"w": W, "odd": W}, path)


def test_a_step_can_reuse_the_memory_of_loaded_weights(offer):
    table = np.ones((1024, 512), np.float32)
    loaded = hp.unwrap(hp.load_weights({"table": np.zeros_like(table)}, offer({"table": table})))["table"]
    address = loaded.unsafe_buffer_pointer()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(loaded).unsafe_buffer_pointer() == address


@pytest.mark.parametrize("transpose", [None, "up/kernel"], ids=["a kernel alone", "beside a transposed one"])
def test_a_square_matrix_that_transpose_may_have_missed_is_asked_about(path, transpose):
    source = {"out.weight": normal(2, 2)} | ({"up.weight": normal(3, 2)} if transpose else {})
    tree = {name.removesuffix(".weight"): {"kernel": jnp.zeros(x.T.shape)} for name, x in source.items()}
    rename = {"*.weight": "*/kernel"}
    with pytest.raises(ValueError, match=r"'out/kernel': it is square.*transpose="):
        hp.load_weights(tree, source, rename=rename, transpose=transpose)
    with pytest.raises(ValueError, match=r"'out/kernel': it is square.*transpose="):
        hp.save_weights(path, tree, rename=rename, transpose=transpose)
    assert not path.exists()

    equal(hp.load_weights(tree, source, rename=rename, transpose="*/kernel")["out"]["kernel"], source["out.weight"].T)
    as_it_is = {"out/kernel": "a b -> a b"} | ({transpose: "a b -> b a"} if transpose else {})
    equal(hp.load_weights(tree, source, rename=rename, transpose=as_it_is)["out"]["kernel"], source["out.weight"])


def test_a_square_table_or_an_oblong_kernel_that_lies_the_same_way_raises_no_doubt():
    source = {"embed_tokens.weight": normal(2, 2), "up.weight": normal(2, 3), "out.weight": normal(2, 2)}
    tree = {name.removesuffix(".weight"): {"kernel": jnp.zeros(x.shape)} for name, x in source.items()}
    loaded = hp.load_weights(tree, source, rename={"*.weight": "*/kernel"})
    for name in tree:
        equal(loaded[name]["kernel"], source[f"{name}.weight"])


@pytest.mark.parametrize(("square", "oblong"), [("time_embed", "fc"), ("c_proj", "c_attn")])
def test_a_name_does_not_excuse_a_square_matrix_beside_a_transposed_one(square, oblong):
    source = {f"{square}.weight": normal(2, 2), f"{oblong}.weight": normal(3, 2)}
    tree = {name: jnp.zeros(x.T.shape) for name, x in source.items()}
    with pytest.raises(ValueError, match=f"'{square}.weight': it is square"):
        hp.load_weights(tree, source, transpose=f"{oblong}.weight")
