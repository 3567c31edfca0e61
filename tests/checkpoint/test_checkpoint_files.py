"""The file itself: other tools and ours read each other's, and a bad file gets a clear error."""

import json
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy
from checkpoint_helpers import assert_same, edit_manifest, joined, split
from flax import serialization
from helpers import ALL_KINDS, F, T, close, cycled, equal, make
from hypothesis import given, settings
from hypothesis import strategies as st

import hijax_params as hp
import hijax_params.linen as hpl
from hijax_params._files import jsonio

VALUE = np.array([[1.5, 2.0], [0.25, 3.0]], np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


# Other tools


def test_other_tools_find_each_value_whole_under_its_path(path):
    tree = {kind: make(VALUE, kind, mask=[[T], [F]], constraint=hp.constraints.positive()) for kind in ALL_KINDS}
    hp.save(path, {"mlp/~/linear": tree, "tied": [tree["array"]], "transposed": VALUE.T})
    tensors = safetensors.numpy.load_file(path)
    for kind in ALL_KINDS:
        close(tensors[f"mlp/~/linear/{kind}"], VALUE)
        close(tensors[f"mlp/~/linear/{kind}:raw"], np.log(np.expm1(VALUE)))
        equal(np.broadcast_to(tensors[f"mlp/~/linear/{kind}:mask"], (2, 2)), [[T, T], [F, F]])
    close(tensors["tied/0"], VALUE)
    equal(tensors["transposed"], VALUE.T)


def test_the_safetensors_library_opens_a_file_with_every_dtype_and_odd_names(path):
    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float8_e3m4", "int4", "complex128"]
    tree = {name: np.ones(3, getattr(jnp, name)) for name in names}
    hp.save(path, tree | {"key": jax.random.key(5), "__metadata__": True, "权重\ud800": 1})
    found = {name: (info["dtype"], info["shape"]) for name, info in safetensors.deserialize(path.read_bytes())}
    assert found == {
        "bfloat16": ("BF16", [3]),
        "float8_e4m3fn": ("F8_E4M3", [3]),
        "float8_e5m2fnuz": ("F8_E5M2FNUZ", [3]),
        "float8_e8m0fnu": ("F8_E8M0", [3]),
        "float8_e3m4": ("U8", [3]),
        "int4": ("U8", [3]),
        "complex128": ("F64", [3, 2]),
        "key": ("U32", [2]),
        "__metadata__#2": ("BOOL", []),
        "权重\\ud800": ("I64", []),
    }


def test_a_foreign_file_loads_as_a_flat_dict_and_is_not_narrowed(path):
    tensors = {"a/w": VALUE, "half": VALUE.astype(jnp.bfloat16), "ids": np.array([2**40])}
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    assert_same(hp.load(path), tensors | {"a/w": jnp.asarray(VALUE), "half": jnp.asarray(tensors["half"])})


@pytest.mark.parametrize(("kind", "name"), cycled(ALL_KINDS, ["layers/0/w", "layers.0.w"]))
def test_a_foreign_file_keeps_the_rules_of_like(path, kind, name):
    def model(value):
        w = make(value, kind, frozen=True, mask=[[T], [F]], hook=jnp.sign, constraint=hp.constraints.positive())
        return {"layers": [{"w": w, "activation": jnp.tanh, "heads": 4}]}

    safetensors.numpy.save_file({name: VALUE}, path)
    assert_same(hp.load(path, like=model(jnp.ones((2, 2)))), model(VALUE))


def test_a_foreign_file_may_store_tied_weights_once(path):
    tied = hp.Param(0 * VALUE)
    for tensors in ({}, {"head": VALUE}):
        safetensors.numpy.save_file({"embed": VALUE} | tensors, path)
        loaded = hp.load(path, like={"head": tied, "embed": tied})
        assert loaded["head"] is loaded["embed"]
        equal(loaded["embed"].value, VALUE)
    safetensors.numpy.save_file({"embed": VALUE, "head": -VALUE}, path)
    with pytest.raises(ValueError, match="'embed' and 'head' are one parameter"):
        hp.load(path, like={"head": tied, "embed": tied})


def test_a_foreign_file_gives_numpy_arrays_where_like_has_them(path):
    tree = {"host": VALUE.astype("f8"), "scalar": np.float32(2), "device": jnp.asarray(VALUE)}
    safetensors.numpy.save_file(jax.tree.map(np.asarray, tree), path)
    assert_same(hp.load(path, like=jax.tree.map(lambda x: x * np.float32(0), tree)), tree)


def test_a_foreign_file_of_bytes_loads_beside_any_config(path):
    safetensors.numpy.save_file({"image": np.full((2, 4), 7, np.uint8)}, path)
    path.with_name("config.json").write_text('[{"rate": 1}]')
    equal(hp.load(path, {"image": jnp.zeros((2, 4), jnp.uint8)})["image"], 7)


def test_a_foreign_file_that_disagrees_with_like_lists_the_paths(path):
    safetensors.numpy.save_file({"extra": VALUE, "w": VALUE, "a/b": VALUE}, path)
    with pytest.raises(ValueError, match="model.safetensors") as caught:
        like = {"w": VALUE[0], "missing": VALUE, "key": jax.random.key(0), "a/b": VALUE, "a": {"b": VALUE}}
        hp.load(path, like=like)
    for line in [
        "at 'a/b': several places in the tree have this path",
        "at 'w': the loaded value has shape (2, 2), but the model's needs shape (2,)",
        "'key'\n  'missing'\nthe tree has no place for:\n  'extra'\nhp.load_weights",
    ]:
        assert line in str(caught.value)


def test_a_foreign_value_outside_the_constraint_of_like_is_refused(path):
    safetensors.numpy.save_file({"w": -VALUE}, path)
    with pytest.raises(ValueError, match="model.safetensors.*'w'.*outside the constraint"):
        hp.load(path, like={"w": hp.Param(VALUE, constraint=hp.constraints.positive())})


def edit_tensor(path, name, index, value):
    """As a tool does that keeps the metadata."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    tensors[name][index] = value
    safetensors.numpy.save_file(tensors, path, metadata)


@pytest.mark.parametrize("value", [5.0, 1.5001])
def test_a_constrained_value_that_another_tool_changed_is_loaded(path, value):
    saved = hp.Param(VALUE, constraint=hp.constraints.interval(0, 6))
    saved = saved.replace(raw=saved.raw.at[1, 1].set(30))
    hp.save(path, {"w": saved})
    edit_tensor(path, "w", (0, 0), value)
    loaded = hp.load(path)["w"]
    close(loaded.value[0, 0], value, 1e-6)
    equal(loaded.raw.ravel()[1:], saved.raw.ravel()[1:])
    edit_tensor(path, "w", (0, 0), 7)
    with pytest.raises(ValueError, match="'w'.*7.0 is outside the constraint"):
        hp.load(path)


@pytest.mark.parametrize("second", [lambda p: p, lambda p: p.replace(hook=hp.hooks.scale(2))], ids=["param", "ref"])
def test_a_change_to_one_copy_of_a_shared_value_is_noticed(path, second):
    w = make(VALUE, "ref")
    hp.save(path, {"embed": w, "head": second(w)})
    edit_tensor(path, "head", (0, 0), 5)
    with pytest.raises(ValueError, match="'head': it was saved .*'embed', but another tool"):
        hp.load(path)


def test_a_value_at_the_edge_of_its_constraint_loads_by_every_route(path):
    like = {"w": hp.Param(0.5, constraint=hp.constraints.interval(0, 1))}
    tree = {"w": like["w"].replace(raw=18.0)}
    hp.save_weights(path, tree)
    through_flax = serialization.from_bytes(like, serialization.to_bytes(tree))
    for loaded in (through_flax, hp.load(path, like), hp.load_weights(like, path), hpl.load_weights(like, {"w": 1.0})):
        assert loaded["w"].value == 1 and np.isfinite(loaded["w"].raw)


def test_a_loaded_value_must_be_within_the_bounds():
    with pytest.raises(ValueError, match="at 'w'.*outside its bounds"):
        hp.load_weights({"w": hp.Param(VALUE, bounds=(0, 4))}, {"w": 2 * VALUE})


# Bad files


def entry(start=0, end=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


BAD_FILES = {
    "only 0 bytes": b"",
    "not a safetensors file": pickle.dumps({"weights": [1.0, 2.0]}),
    "the limit is 100,000,000": (100_000_001).to_bytes(8, "little") + b"{}",
    "not valid JSON": joined(b'{"\xff": 1}'),
    "occurs twice": joined(b'{"w": 1, "w": 2}'),
    "nested too deeply": joined(b'{"w":' + b"[" * 1_000_000),
    "metadata is not valid": joined({"__metadata__": {"a": 1}}),
    "'w' has 4 bytes, but .* need 4398046511104": joined({"w": entry(shape=[2**40])}, bytes(4)),
    "truncated: .* needs 4,398,046,511": joined({"w": entry(end=2**42, shape=[2**40])}, bytes(4)),
    "'w' is too large": joined({"w": entry(end=0, shape=[0, 2**62, 2**62])}),
    "'b' does not begin where": joined({"a": entry(), "b": entry()}, bytes(4)),
    "2 bytes follow": joined({"w": entry()}, bytes(6)),
    "'w' has the dtype 'F6_E2M3'": joined({"w": entry(dtype="F6_E2M3")}, bytes(4)),
    "neither 0 nor 1": joined({"w": entry(end=1, dtype="BOOL")}, b"\2"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_name(path, message):
    path.write_bytes(BAD_FILES[message])
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        hp.load(path)


def test_a_file_cut_anywhere_is_called_truncated(path):
    hp.save(path, {"w": hp.Param(VALUE, mask=[T, F])})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="model.safetensors.*truncated"):
            hp.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=4, tree="anything"), "version 4, which is newer.*Upgrade"),
        (lambda m: m["tree"].update(hook=["os.system", "1"]), "'os.system' is not a built-in"),
        (lambda m: m["tree"].update(hook=["positive"]), "not a function"),
        (lambda m: m["tree"].update(hook={"name": "simplex", "fields": {}}), "'simplex' is not a built-in"),
        (lambda m: m["tree"].update(hook={"name": "scale", "fields": {"factor": "2"}}), "scale has no valid 'factor'"),
        (lambda m: m["tree"].update(storage="tape"), "'tape' is unknown"),
        (lambda m: m["tree"].update(frosen=True), "unknown field `frosen`"),
        (lambda m: m["tree"].pop("frozen"), "missing required field `frozen`"),
        (lambda m: m["tensors"]["value"].update(shape=[4]), r"'value' is float32\[2, 2\], but .* float32\[4\]"),
        (lambda m: m["tensors"].clear(), "does not list the tensors"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_manifest_that_cannot_be_followed_is_refused(path, edit, message):
    hp.save(path, hp.Param(VALUE))
    edit_manifest(path, edit)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        hp.load(path)


def test_nesting_is_limited_to_100_levels(path):
    tree = 1.0
    for _ in range(100):
        tree = [tree]
    hp.save(path, tree)
    assert hp.load(path) == hp.load(path, like=tree) == tree
    with pytest.raises(ValueError, match="more than 100 levels"):
        hp.save(path, [tree])
    edit_manifest(path, lambda m: m.update(tree={"kind": "list", "children": [[0, m["tree"]]]}))
    with pytest.raises(ValueError, match="model.safetensors.*more than 100 levels"):
        hp.load(path)


def test_a_checkpoint_may_have_any_name_and_a_header_may_begin_with_a_space(tmp_path):
    hp.save(tmp_path / "z.json", {"w": VALUE})
    header, body = split((tmp_path / "z.json").read_bytes())
    (tmp_path / "spaced").write_bytes(joined(b" \n" + json.dumps(header).encode(), body))
    for name in ("z.json", "spaced"):
        equal(hp.load(tmp_path / name)["w"], VALUE)


CAPPED = """
import resource, sys
import hijax_params as hp

with open("/proc/self/statm") as statm:
    room = int(statm.read().split()[0]) * resource.getpagesize() + 600 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (room, room))
seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 6
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for path in sys.argv[1:]:
    try:
        hp.load(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")
def test_what_is_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    def constant(count):
        tensors = {"w": {"dtype": "float64", "shape": [count], "over": "00" * 8}}
        tree = {"kind": "array", "tensor": "w", "form": "numpy"}
        manifest = {"version": 2, "tensors": tensors, "tree": tree, "base": {"name": None, "tensors": []}}
        return joined({"__metadata__": {"hijax_params": json.dumps(manifest)}})

    files = {
        "objects": (joined(b'{"w":[' + b"{}," * 30_000_000 + b"{}]}"), "4,000,000 objects"),
        "numbers.json": (b'{"weight_map":[' + b"0," * 11_000_000 + b"0]}", "10,000,000 entries"),
        "nested.json": (b'{"weight_map":' + b"[" * 1_000_000, "nested too deeply"),
        "terabyte": (constant(2**37), "1,099,511,627,776 bytes, and the limit is 64 GiB"),
        "within the limit": (constant(2**30), "does not fit in this machine's memory"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", CAPPED, *(str(tmp_path / name) for name in files)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    (tmp_path / "objects").unlink()
    assert child.returncode == 0, child.stderr
    for line, (name, (_, message)) in zip(child.stdout.splitlines(), files.items(), strict=True):
        assert name in line and message in line


def test_a_header_that_could_not_be_read_is_not_written(path, monkeypatch):
    monkeypatch.setattr(jsonio, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="more than 1,000 bytes, which is the limit"):
        hp.save(path, {"notes": "x" * 1000})
    assert not path.exists()


# Properties of the reader. They cost no compilation, so they run on more examples than the profile's.

MANY = settings(max_examples=6 * settings().max_examples)
JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 4, 2**63, 0.5, "", "U8", "F32", "w", "w:mask", "list", "array", "ref"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "own", "w"]), inner),
    max_leaves=4,
)


def mutate(data, document):
    """Replace or remove one value, anywhere in a JSON document."""

    def slots(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from slots(node[key])

    node, key = data.draw(st.sampled_from(list(slots(document))))
    if data.draw(st.booleans()):
        del node[key]
    else:
        node[key] = data.draw(JSON)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "model.safetensors"


@given(
    st.dictionaries(
        st.text('a/.#"\\\né权🙂', max_size=4),
        st.builds(
            lambda seed, shape, dtype: np.asarray(np.random.default_rng(seed).integers(0, 4, shape), dtype),
            st.integers(0, 99),
            st.lists(st.integers(0, 3), max_size=3),
            st.sampled_from(["?", "i1", "u2", "f2", "f4", "c8", "f8", "i8"]),
        ),
        max_size=4,
    )
)
def test_the_reader_and_the_writer_agree_with_the_safetensors_library(scratch, tensors):
    safetensors.numpy.save_file(tensors, scratch)
    assert_same(jax.tree.map(np.asarray, hp.load(scratch)), tensors)
    hp.save(scratch, {"x": tensors})
    assert_same(safetensors.numpy.load_file(scratch), {f"x/{name}": array for name, array in tensors.items()})


@MANY
@given(st.data())
def test_a_changed_header_is_refused_or_read_as_the_library_reads_it(scratch, data):
    original = safetensors.numpy.save({"w": VALUE, "n": np.arange(4, dtype="u1"), "e": VALUE[:0]}, {"a": "b"})
    header, body = split(original)
    if data.draw(st.booleans()):
        mutate(data, header)
        changed = joined(header, body)
    else:
        at = data.draw(st.integers(0, len(original) - len(body) - 1))
        changed = original[:at] + data.draw(st.binary(max_size=2)) + original[at + 1 :]
    scratch.write_bytes(changed)
    try:
        loaded = hp.load(scratch)
    except ValueError as error:
        assert "model.safetensors" in str(error)
    else:
        assert_same(jax.tree.map(np.asarray, loaded), safetensors.numpy.load(changed))


@pytest.fixture(scope="module")
def rich(scratch):
    w = hp.Param(VALUE, mask=[T, F], hook=hp.hooks.scale(2), constraint=hp.constraints.positive())
    plain = {"w": w, "tied": w, "rest": (1, "s", None, jax.random.key(0))}
    trees = [(plain, None), (plain, plain), (state := hp.optimizer(optax.adam(1)).init({"w": w, "n": 1}), state)]
    table = np.arange(200, dtype="f4").reshape(20, 10)
    newer = {"w": hp.Param(np.where(table == 7, 0, table), bounds=(np.zeros(10), 200)), "t": table, "zeros": 0 * table}
    newer = hp.tie(hp.lora(newer, "w", rank=1, key=jax.random.key(0)), "t", to="w")
    cases = [*((tree, like, None) for tree, like in trees), (newer, None, None), (newer, newer, {"w": table})]
    files = [scratch.with_name(str(i)) for i in range(len(cases))]
    for file, (tree, _, base) in zip(files, cases, strict=True):
        hp.save(file, tree, base=base)
    return [(file.read_bytes(), like, base) for file, (_, like, base) in zip(files, cases, strict=True)]


@pytest.mark.parametrize(("field", "value"), [("path", None), ("to", 1), ("fn", "f"), ("shape", ["2"]), ("size", 1)])
def test_a_formula_with_a_field_of_another_type_is_refused(scratch, field, value):
    hp.save(scratch, hp.tie({"t": VALUE, "w": VALUE}, "t", to="w"))
    edit_manifest(scratch, lambda manifest: manifest["tree"]["children"][0][1]["fn"]["fields"].update({field: value}))
    with pytest.raises(ValueError, match=f"(?s)model.safetensors.*'t'.*tie has no valid '{field}'"):
        hp.load(scratch)


@MANY
@given(st.data())
def test_a_changed_manifest_is_refused_by_name_or_still_makes_a_tree(scratch, rich, data):
    original, like, base = data.draw(st.sampled_from(rich))
    scratch.write_bytes(original)
    edit_manifest(scratch, lambda manifest: mutate(data, manifest))
    try:
        loaded = hp.load(scratch, like=like, base=base)
    except ValueError as error:
        assert "model.safetensors" in str(error)
    else:
        assert repr(hp.from_state(hp.to_state(loaded), like=like)) == repr(loaded)
