"""PEFT adapters, both ways, against the algebra of PEFT's layers. `against_peft.py` asks PEFT itself."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, at_each_step
from flax import nnx
from helpers import close, equal

import hijax_params as hp

RNG, KEY = np.random.default_rng(0), jax.random.key(1, impl="rbg")  # which compiles soonest
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
STORED = Path(__file__).parents[1] / "stored" / "files"


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


W, SQUARE, A, B = normal(3, 4), normal(4, 4), normal(2, 4), normal(4, 2)


def write(folder, tensors, **config):
    safetensors.numpy.save_file({f"base_model.model.{name}": x.copy() for name, x in tensors.items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config))
    return folder


def pair(module, a=A, b=B):
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def config_of(folder):
    return json.loads((folder / CONFIG).read_text())


def tensors_of(folder):
    return {
        name.removeprefix("base_model.model."): x for name, x in safetensors.numpy.load_file(folder / WEIGHTS).items()
    }


def changes(folder):
    """What is added to the weight of each module. vLLM takes the rank from the config, and llama.cpp from `A`."""
    config, tensors, found = config_of(folder), tensors_of(folder), {}
    assert not config["rank_pattern"] and not config["alpha_pattern"]
    for name, a in tensors.items():
        if "_A" in name:
            b, rank = tensors[name.replace("_A", "_B")], config["r"]
            assert len(a) == rank
            change = config["lora_alpha"] / rank * np.tensordot(b.reshape(len(b), rank), a, 1)
            found[name.partition(".lora_")[0]] = (
                change.T if "lora_embedding" in name or config["fan_in_fan_out"] else change
            )
    return found


def trainable(tree):
    return {path for path, leaf in tree.items() if not leaf.frozen}


def adapt(tree, where, **options):
    """With random numbers in each factor."""
    tree = hp.lora(hp.freeze(tree), where, **({"rank": 2, "alpha": 6, "key": KEY} | options))
    return hp.map(lambda x: jnp.asarray(normal(*x.shape), x.dtype), tree)


LAYERS = {
    "linear": ("q.weight", (3, 4), {"in_axes": -1}, {}),
    "square": ("q.weight", (4, 4), {"in_axes": -1}, {}),
    "conv1d of gpt-2": ("c_proj.weight", (4, 4), {"in_axes": 0}, {}),
    "kernel": ("q/kernel", (4, 4), {}, {"transpose": "*"}),
    "queries": ("q/kernel", (6, 2, 3), {"in_axes": 0}, {"transpose": {"*": "in heads dim -> (dim heads) in"}}),
    "outputs": ("q/kernel", (2, 3, 6), {}, {"transpose": {"*": "heads dim out -> out (heads dim)"}}),
    "convolution": ("q/kernel", (2, 3, 4, 5), {}, {"transpose": {"*": "h w in out -> out in h w"}}),
    "embedding": ("embed_tokens.weight", (4, 4), {}, {}),
    "embedding by rows": ("wte.weight", (5, 4), {"in_axes": -1}, {}),
    "stack": ("layers/q/kernel", (3, 4, 4), {"stacked": 1}, {"stacked": "layers", "transpose": "*"}),
    "layers second": ("layers/q/kernel", (4, 3, 4), {"stacked": (1,)}, {"stacked": {"layers": 1}, "transpose": "*"}),
    "experts before layers": (
        "layers/experts/q/kernel",
        (2, 4, 3, 4),
        {"stacked": (0, 2)},
        {"stacked": {"layers": 2, "layers/experts": 0}, "transpose": "*"},
    ),
}


@pytest.mark.parametrize(("name", "shape", "options", "layout"), LAYERS.values(), ids=LAYERS)
def test_an_adapter_adds_in_pefts_terms_what_it_adds_here_and_loads_back(tmp_path, name, shape, options, layout):
    base, layout = {name: jnp.zeros(shape)}, layout | {"rename": {"*.weight": "*/kernel"} if "kernel" in name else None}
    tree = adapt(base, name, **options)
    hp.save_adapter(tmp_path, tree, **layout)
    hp.save_weights(tmp_path, tree, **layout)
    merged, added = safetensors.numpy.load_file(tmp_path / "model.safetensors"), changes(tmp_path)
    assert {f"{module}.weight" for module in added} == merged.keys()
    for module, change in added.items():
        close(change, merged[f"{module}.weight"], 1e-4)
    close(hp.load_adapter(base, tmp_path, **layout)[name].value, tree[name].value, 1e-4)
    assert_same(hp.load_adapter(adapt(base, name, **options | {"rank": 1}), tmp_path, **layout), tree)


def test_flaxs_names_need_no_layout(tmp_path):
    base = {"q": {"kernel": SQUARE}, "table": {"embedding": SQUARE}}
    tree = adapt(base, "*")
    hp.save_adapter(tmp_path, tree)
    close(changes(tmp_path)["q"], (tree["q"]["kernel"].value - SQUARE).T, 1e-4)
    close(changes(tmp_path)["table"], tree["table"]["embedding"].value - SQUARE, 1e-4)
    assert_same(hp.load_adapter(base, tmp_path), tree)


@pytest.mark.parametrize(("name", "shape", "in_axes"), [("w", (4, 4), -1), ("kernel", (2, 2, 2), 1)])
def test_our_own_file_says_which_axes_are_inputs_where_names_and_shapes_mislead(tmp_path, name, shape, in_axes):
    base = {"q": {name: jnp.zeros(shape)}}
    tree = adapt(base, "*", in_axes=in_axes)
    hp.save_adapter(tmp_path, tree)
    assert_same(hp.load_adapter(base, tmp_path), tree)
    assert_same(hp.load_adapter(adapt(base, "*", in_axes=0), tmp_path), tree)


def test_a_head_that_is_tied_to_an_oblong_table_loads_back(tmp_path):
    base = hp.tie({"wte.weight": W, "head.weight": W}, "head.weight", to="wte.weight")
    hp.save_adapter(tmp_path, tree := adapt(base, "wte.weight"))
    assert_same(hp.load_adapter(base, tmp_path), tree)
    assert_same(hp.load_adapter(adapt(base, "wte.weight"), tmp_path), tree)
    with pytest.raises(ValueError, match="'head.weight'.*rename skips this weight"):
        hp.save_adapter(tmp_path, tree, rename={"head.weight": None})


def test_one_param_in_two_places_loads_back_as_one(tmp_path):
    base = dict.fromkeys(["wte.weight", "head.weight"], hp.Param(W))
    hp.save_adapter(tmp_path, tree := hp.lora(base, "*", rank=2, key=KEY))
    loaded = hp.load_adapter(base, tmp_path)
    assert_same(loaded, tree)
    assert loaded["wte.weight"] is loaded["head.weight"]
    with pytest.raises(ValueError, match="stands in two places"):
        hp.load_adapter(base, write(tmp_path, pair("head", b=B[:3])))


def test_a_tilde_is_the_home_folder_in_each_function_of_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    base = {"q.weight": jnp.asarray(W)}
    tree = adapt(base, "*", in_axes=-1)
    hp.save_weights("~/base", base)
    hp.save_adapter("~/adapter", tree)
    hp.save("~/delta", tree, base="~/base")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base", "delta"]
    assert_same(hp.load_adapter(hp.load_weights({"q.weight": 0 * base["q.weight"]}, "~/base"), "~/adapter"), tree)
    assert_same(hp.load("~/delta", base="~/base"), tree)
    with pytest.raises(TypeError, match="source comes last"):
        hp.load_weights("~/base", base)


def test_the_config_says_which_way_round_a_square_weight_is(tmp_path):
    write(tmp_path, pair("q") | pair("v", b=B[:3]))
    close(hp.load_adapter({"q.weight": SQUARE, "v.weight": W}, tmp_path)["q.weight"].value, SQUARE + 3 * B @ A)
    write(tmp_path, pair("c_proj") | pair("v", b=B[:3]), fan_in_fan_out=True)
    close(hp.load_adapter({"c_proj": SQUARE, "v": W.T}, tmp_path)["c_proj"].value, SQUARE + 3 * (B @ A).T)
    with pytest.raises(ValueError, match="in_axes="):  # this may be a linear layer that PEFT reached before `v`
        hp.load_adapter({"q": SQUARE, "v": W.T}, write(tmp_path, pair("q") | pair("v", b=B[:3]), fan_in_fan_out=True))


@pytest.mark.parametrize(
    ("name", "others", "factors"),
    [
        ("c_proj.weight", {"c_attn.weight": normal(4, 12), "lm_head.weight": W}, pair("c_attn", b=normal(12, 2))),
        ("c_proj.weight", {}, {}),
        ("q.weight", {"v.weight": W.T}, pair("v", b=B[:3])),
        ("q.weight", {"v.weight": W.T, "v.bias": W[:, 0]}, {}),
        ("q/kernel", {"v/kernel": W}, pair("v", b=B[:3])),
    ],
    ids=["gpt-2 with its head", "a name of gpt-2", "other factors", "another bias", "a kernel with its outputs first"],
)
def test_a_square_weight_among_layers_that_lie_otherwise_needs_in_axes(tmp_path, name, others, factors):
    base = {name: SQUARE} | others
    write(tmp_path, pair(re.split("[./]", name)[0]) | factors, fan_in_fan_out=False)
    with pytest.raises(ValueError, match=f"'{name}' has as many inputs as outputs.*in_axes="):
        hp.load_adapter(base, tmp_path)
    with pytest.raises(ValueError, match="in_axes="):  # the default of hp.lora is no fact
        hp.load_adapter(hp.lora(base, name, rank=2, key=KEY), tmp_path)
    close(hp.load_adapter(base, tmp_path, in_axes={name: 0})[name].value, SQUARE + 3 * (B @ A).T)
    close(hp.load_adapter(hp.lora(base, name, rank=1, key=KEY, in_axes=1), tmp_path)[name].value, SQUARE + 3 * B @ A)


@pytest.mark.parametrize("weight", [SQUARE, W], ids=["square", "oblong"])
def test_pytorchs_weights_with_the_default_axes_are_saved_once_the_user_says_which_are_inputs(tmp_path, weight):
    base = {"q.weight": weight}
    tree = adapt(base, "*")
    with pytest.raises(ValueError, match="'q.weight'.*by default.*in_axes="):
        hp.save_adapter(tmp_path, tree)
    hp.save_adapter(tmp_path, tree, in_axes=-1)
    close(changes(tmp_path)["q"], tree["q.weight"].value - weight, 1e-4)
    assert_same(hp.load_adapter(base, tmp_path), tree)
    # PEFT's file means the same whatever adapter the tree has.
    close(
        hp.load_adapter(tree, write(tmp_path, pair("q", b=B[: len(weight)])))["q.weight"].value,
        weight + 3 * B[: len(weight)] @ A,
    )


@pytest.mark.parametrize(("name", "in_axes"), [("patch_embedding.weight", -1), ("words.weight", 0)])
def test_a_weight_that_may_be_a_table_needs_embeddings(tmp_path, name, in_axes):
    tree, module = adapt({name: W}, "*", in_axes=in_axes), name.removesuffix(".weight")
    with pytest.raises(ValueError, match="may be a lookup table.*embeddings="):
        hp.save_adapter(tmp_path, tree)
    for embeddings, tensor in [([], "lora_A.weight"), (name, "lora_embedding_A")]:
        hp.save_adapter(tmp_path, tree, embeddings=embeddings)
        assert f"{module}.{tensor}" in tensors_of(tmp_path)
        close(changes(tmp_path)[module], tree[name].value - W, 1e-4)
    hp.save_adapter(tmp_path, tree | {f"{module}.bias": hp.Param(W[0], frozen=True)})
    assert f"{module}.lora_A.weight" in tensors_of(tmp_path)


def test_in_axes_of_the_trees_adapters_that_the_file_contradicts_are_not_trusted(tmp_path):
    tree = hp.lora({"c_attn.weight": W.T, "c_proj.weight": SQUARE}, "*", rank=2, key=KEY, in_axes=-1)
    with pytest.raises(ValueError, match=r"'c_attn.weight' of shape \(4, 3\) with in_axes=\(1,\)"):
        hp.load_adapter(tree, write(tmp_path, pair("c_attn", b=B[:3]) | pair("c_proj"), fan_in_fan_out=True))


def test_used_by_tells_which_way_round_a_weight_is_and_whether_it_is_a_table_or_in_groups(tmp_path):
    base = {"words.weight": SQUARE, "patch_embedding.weight": SQUARE}
    tree = adapt(base, "*", used_by=lambda p: p["words.weight"][jnp.array([1])] @ p["patch_embedding.weight"].T)
    for saved in (tree, None):  # a tree that was loaded knows it too
        hp.save_adapter(tmp_path, saved or hp.load_adapter(base, tmp_path))
        assert {"words.lora_embedding_A", "patch_embedding.lora_A.weight"} < tensors_of(tmp_path).keys()
        close(changes(tmp_path)["patch_embedding"], tree["patch_embedding.weight"].value - SQUARE, 1e-4)

    def in_groups(p):
        return jax.lax.conv_general_dilated(jnp.ones((1, 4, 5)), p["c.weight"], (1,), "SAME", feature_group_count=2)

    with pytest.raises(ValueError, match="'c.weight'.*convolution in groups"):
        hp.save_adapter(tmp_path, hp.lora({"c.weight": normal(4, 2, 3)}, rank=2, key=KEY, used_by=in_groups))


def test_modules_of_any_rank_and_alpha_share_those_of_the_config_and_get_their_own_back(tmp_path):
    base = {name: {"kernel": W} for name in ("Dense_0", "Dense_1")} | {"Block_0": {"Dense_0": {"kernel": W}}}
    tree = hp.freeze(base)
    for path, rank, alpha in [("Dense_0", 2, 16), ("Dense_1", 2, 16), ("Block_0/Dense_0", 8, 1)]:
        tree = hp.lora(tree, f"{path}/kernel", rank=rank, alpha=alpha, key=KEY)
    tree = hp.freeze(hp.map(lambda x: normal(*x.shape), tree), "Dense_1/kernel/a")
    hp.save_adapter(tmp_path, tree, config={"task_type": "CAUSAL_LM"})
    assert [config_of(tmp_path)[key] for key in ("r", "lora_alpha", "task_type")] == [8, 64, "CAUSAL_LM"]
    close(changes(tmp_path)["Dense_0"].T, tree["Dense_0"]["kernel"].value - W, 1e-4)
    close(changes(tmp_path)["Block_0.Dense_0"].T, tree["Block_0"]["Dense_0"]["kernel"].value - W, 1e-4)
    assert_same(hp.load_adapter(hp.freeze(base), tmp_path), tree)


@pytest.mark.parametrize(
    ("where", "targets"),
    [("*q.weight", ["q"]), ("[ab].q.weight", ["a.q", "b.q"]), (["q.weight", "a.q.weight"], r"a\.q|q")],
)
def test_the_config_targets_the_adapted_modules_and_no_other_whose_name_ends_alike(tmp_path, where, targets):
    hp.save_adapter(tmp_path, adapt({f"{name}.weight": W for name in ("q", "a.q", "b.q", "v")}, where, in_axes=-1))
    assert config_of(tmp_path)["target_modules"] == targets


def test_an_adapter_of_version_0_1_has_the_alphas_that_were_saved():
    base = {
        "Dense_0": {"weight": 0 * SQUARE},
        "Block_0": {name: {"weight": 0 * SQUARE} for name in ("Dense_0", "Dense_1")},
    }
    loaded = hp.load_adapter(base, STORED / "release_0_1_adapter")
    product = np.arange(8.0).reshape(4, 2) @ np.arange(8.0).reshape(2, 4)
    close(loaded["Dense_0"]["weight"].value, 16 / 2 * product)
    close(loaded["Block_0"]["Dense_0"]["weight"].value, 1 / 2 * product)


def test_a_table_of_version_0_1_is_saved_as_a_table_again(tmp_path):
    loaded = hp.load_adapter({"tok": {"weight": 0 * SQUARE}}, STORED / "release_0_1_table_adapter")
    close(loaded["tok"]["weight"].value, (np.arange(8.0).reshape(4, 2) @ np.arange(8.0).reshape(2, 4)).T)
    hp.save_adapter(tmp_path, loaded)
    names = safetensors.numpy.load_file(tmp_path / WEIGHTS).keys()
    assert names == {f"base_model.model.tok.lora_embedding_{side}" for side in "AB"}


def test_a_table_that_the_model_reads_as_its_head_too_needs_a_tie(tmp_path):
    def logits(params):
        return params["embed_tokens.weight"][np.array([0, 2])] @ params["embed_tokens.weight"].T

    tree = hp.lora({"embed_tokens.weight": W}, "*", rank=2, key=KEY, used_by=logits)
    with pytest.raises(ValueError, match="as its head too.*hp.tie"):
        hp.save_adapter(tmp_path, tree)
    write(tmp_path, {"embed_tokens.lora_embedding_A": normal(2, 3), "embed_tokens.lora_embedding_B": B})
    with pytest.raises(ValueError, match="as its head too.*hp.tie"):
        hp.load_adapter(tree, tmp_path)


def test_a_bare_array_that_an_adapter_trained_is_noticed_by_the_next(tmp_path):
    factors = {"q.lora_A.weight": A, "q.lora_B.weight": B[:3]}
    write(tmp_path, factors | {"head.weight": 2 * W}, modules_to_save=["head"])
    first = hp.load_adapter({"q.weight": W, "head.weight": W}, tmp_path)
    equal(first["head.weight"].value, 2 * W)
    write(tmp_path, factors)
    with pytest.raises(ValueError, match="'head.weight': it trains beside the tree's earlier adapter"):
        hp.load_adapter(first, tmp_path)


def test_an_edited_config_is_noticed_unless_the_edit_is_a_note(tmp_path):
    hp.save_adapter(tmp_path, tree := adapt(base := {"q.weight": W}, "*", in_axes=-1))
    (tmp_path / CONFIG).write_text(
        json.dumps(config_of(tmp_path) | {"base_model_name_or_path": "x", "use_dora": False})
    )
    assert_same(hp.load_adapter(base, tmp_path), tree)
    (tmp_path / CONFIG).write_text(json.dumps(config_of(tmp_path) | {"lora_alpha": 1}))
    with pytest.raises(ValueError, match="lora_alpha is 1, but the weights were saved with 6.*Delete it"):
        hp.load_adapter(base, tmp_path)
    (tmp_path / CONFIG).unlink()
    assert_same(hp.load_adapter(base, tmp_path), tree)


@pytest.mark.parametrize("kind", ["square", "queries", "convolution", "embedding", "layers second"])
def test_dora_scales_each_output_to_its_length_in_both_directions(tmp_path, kind):
    name, shape, options, layout = LAYERS[kind]
    base, layout = {name: normal(*shape)}, layout | {"rename": {"*.weight": "*/kernel"} if "kernel" in name else None}
    tree = adapt(base, name, dora=True, **options)
    hp.save_adapter(tmp_path, tree, **layout)
    for file, weights in [("base", base), ("merged", tree)]:
        hp.save_weights(tmp_path / file, weights, **layout)
    before, after = (hp.load(tmp_path / file) for file in ("base", "merged"))
    assert config_of(tmp_path)["use_dora"]
    for module, change in changes(tmp_path).items():
        rows = (before[f"{module}.weight"] + change, after[f"{module}.weight"])
        direction, merged = (np.asarray(x.T if kind == "embedding" else x.reshape(len(x), -1)) for x in rows)
        length = tensors_of(tmp_path)[f"{module}.lora_magnitude_vector"].reshape(-1, 1)
        close(merged, length * direction / np.linalg.norm(direction, axis=1, keepdims=True), 1e-4)
    assert_same(hp.load_adapter(base, tmp_path, **layout), tree)


def test_a_layer_that_has_no_dora_keeps_its_value_and_a_trained_length_is_not_dropped(tmp_path):
    base = {"h": {"q.weight": np.stack([SQUARE, 2 * SQUARE])}}
    write(tmp_path, pair("h.0.q") | {"h.0.q.lora_magnitude_vector": W[0]}, use_dora=True)
    loaded = hp.load_adapter(base, tmp_path, stacked="h")
    close(np.linalg.norm(loaded["h"]["q.weight"].value[0], axis=1), abs(W[0]))
    close(hp.load_adapter(loaded, tmp_path, stacked="h")["h"]["q.weight"].value[1], 2 * SQUARE)
    loaded["h"]["q.weight"].parts["length"].value *= 2
    with pytest.raises(ValueError, match="'h/1/q.weight': it has trained factors"):
        hp.load_adapter(loaded, tmp_path, stacked="h")


@pytest.mark.parametrize("order", ["eoi", "eio"])
def test_the_factors_of_experts_are_packed_as_peft_packs_them(tmp_path, order):
    shapes = {"gate_up_proj": (3, 6, 4), "down_proj": (3, 4, 4)}
    base = {f"moe.{name}": np.einsum(f"eoi->{order}", normal(*shape)) for name, shape in shapes.items()}
    tree = adapt(base, "*", stacked=1, in_axes=order.index("i"))
    hp.save_adapter(tmp_path, tree)
    tensors, config = tensors_of(tmp_path), config_of(tmp_path)
    assert (sorted(config["target_parameters"]), config["target_modules"]) == (sorted(base), [])
    for wrapper, name in [("moe.base_layer", "moe.gate_up_proj"), ("moe", "moe.down_proj")]:
        a, b = (
            tensors[f"{wrapper}.lora_A.weight"].reshape(3, 2, 4),
            tensors[f"{wrapper}.lora_B.weight"].reshape(-1, 2, 3),
        )
        close(3 * np.einsum(f"ore,eri->{order}", b, a), tree[name].value - base[name], 1e-4)
    assert_same(hp.load_adapter(base, tmp_path), tree)
    assert_same(hp.load_adapter(base, write(tmp_path, tensors, target_parameters=list(shapes))), tree)
    write(
        tmp_path, {name: x for name, x in tensors.items() if "base_layer" not in name}, target_parameters=["down_proj"]
    )
    with pytest.raises(ValueError, match="as many inputs as outputs"):
        hp.load_adapter(base, tmp_path)
    close(hp.load_adapter(base, tmp_path, in_axes=order.index("i"))["moe.down_proj"].value, tree["moe.down_proj"].value)


def test_parameters_of_one_module_need_their_order(tmp_path):
    base = {"moe.w1": normal(3, 3, 4), "moe.w3": normal(3, 3, 4)}
    tree = adapt(base, "*", stacked=1, in_axes=-1)
    with pytest.raises(ValueError, match="loaded the base.*their order.*target_parameters"):
        hp.save_adapter(tmp_path, tree)
    hp.save_adapter(tmp_path, tree, config={"target_parameters": ["w3", "w1"]})
    equal(tensors_of(tmp_path)["moe.base_layer.lora_A.weight"][:2], tree["moe.w3"].parts["a"][0].T)
    assert_same(hp.load_adapter(base, tmp_path), tree)
    with pytest.raises(ValueError, match="does not say which of moe.w1, moe.w3"):
        hp.load_adapter(base, write(tmp_path, tensors_of(tmp_path), target_parameters=["w1", "w3"]))
    assert_same(
        hp.load_adapter(base, tmp_path, rename={"moe.base_layer.weight": "moe.w3", "moe.weight": "moe.w1"}), tree
    )


def test_a_bare_parameter_goes_under_target_parameters(tmp_path):
    base = {"attn.in_proj_weight": W, "attn.out_proj.weight": SQUARE}
    hp.save_adapter(tmp_path, tree := adapt(base, "*in_proj*"))
    assert config_of(tmp_path)["target_parameters"] == ["attn.in_proj_weight"]
    close(changes(tmp_path)["attn"], tree["attn.in_proj_weight"].value - W, 1e-4)
    assert_same(hp.load_adapter(hp.freeze(base), tmp_path), tree)
    with pytest.raises(ValueError, match="MultiheadAttention would bypass"):
        hp.save_adapter(tmp_path, adapt(base, "*", in_axes=-1))
    with pytest.raises(ValueError, match="it adapts a torch.nn.MultiheadAttention"):
        hp.load_adapter(base, write(tmp_path, pair("attn", b=B[:3])))


def tied_model():
    base = {"q.weight": SQUARE, "embed_tokens.weight": W, "lm_head.weight": W}
    return hp.freeze(hp.tie(base, "lm_head.weight", to="embed_tokens.weight"))


def test_the_trainable_rows_of_a_table_go_both_ways(tmp_path):
    tree = hp.unfreeze(adapt(tied_model(), "q.weight", in_axes=-1), "embed_tokens.weight", index=np.array([0, 2]))
    hp.save_adapter(tmp_path, tree := hp.map(lambda x: x + 1, tree))
    assert config_of(tmp_path)["trainable_token_indices"] == {"embed_tokens": [0, 2], "lm_head": [0, 2]}
    equal(tensors_of(tmp_path)["embed_tokens.token_adapter.trainable_tokens_delta"], W[[0, 2]] + 1)
    assert_same(hp.load_adapter(tied_model(), tmp_path), tree)

    rows = pair("q") | {"embed_tokens.token_adapter.trainable_tokens_delta": A}
    loaded = hp.load_adapter(tied_model(), write(tmp_path, rows, trainable_token_indices=[2.0, 1]))
    equal(hp.unwrap(loaded)["lm_head.weight"], [W[0], A[1], A[0]])
    equal(loaded["embed_tokens.weight"].trainable[:, 0], [False, True, True])
    with pytest.raises(ValueError, match="'embed_tokens.weight': it trains beside the tree's earlier adapter"):
        hp.load_adapter(tree, tmp_path)
    for indices, message in [
        ([1, 1], "trainable_token_indices has"),
        ([1], "names 1 rows"),
        ([1, 3], "longer table"),
        ("1", "has '1'"),
    ]:
        with pytest.raises(ValueError, match=message):
            hp.load_adapter(tied_model(), write(tmp_path, rows, trainable_token_indices=indices))


def test_a_trained_table_is_saved_so_that_its_tied_head_has_it_too(tmp_path):
    tree = hp.map(lambda x: x + 1, hp.unfreeze(adapt(tied_model(), "q.weight", in_axes=-1), "embed_tokens"))
    for rename, listed in [(None, ["embed_tokens", "lm_head"]), ({"lm_head.weight": None}, None)]:
        hp.save_adapter(tmp_path, tree, modules_to_save="embed_tokens", rename=rename)
        assert config_of(tmp_path)["modules_to_save"] == listed  # PEFT unties a module that is listed
        equal(tensors_of(tmp_path)[f"{(listed or ['embed_tokens'])[-1]}.weight"], W + 1)
        assert_same(hp.load_adapter(tied_model(), tmp_path, rename=rename), tree)


@pytest.mark.parametrize("shared", [False, True], ids=["tie", "one Param"])
@pytest.mark.parametrize(("table", "head"), [(W + 1, W + 1), (W + 1, W + 2), (W + 1, None), (None, W + 2)])
def test_a_table_and_a_head_that_peft_trained_apart_are_untied(tmp_path, table, head, shared):
    whole = {name: x for name, x in {"embed_tokens": table, "lm_head": head}.items() if x is not None}
    write(tmp_path, pair("q") | {f"{name}.weight": x for name, x in whole.items()}, modules_to_save=list(whole))
    base = tied_model()
    loaded = hp.load_adapter(base | ({"lm_head.weight": base["embed_tokens.weight"]} if shared else {}), tmp_path)
    for name in ("embed_tokens", "lm_head"):
        equal(hp.unwrap(loaded)[f"{name}.weight"], whole.get(name, W))
    assert hp.summary(loaded).trainable == A.size + B.size + W.size * len({x.sum() for x in whole.values()})


def test_the_layers_of_a_stack_may_differ_in_rank_and_scale_or_have_no_factors(tmp_path):
    tensors = pair("h.0.q", A[:1], B[:, :1]) | pair("h.2.q")
    write(
        tmp_path, tensors, use_rslora=True, rank_pattern={"0.q": 1}, alpha_pattern={r"h\.[01]\.q": 5}, lora_dropout=0.1
    )
    loaded = hp.load_adapter({"h": {"q.weight": jnp.zeros((3, 4, 4))}}, tmp_path, stacked="h")
    close(loaded["h"]["q.weight"].value, [5 * B[:, :1] @ A[:1], 0 * SQUARE, 6 / np.sqrt(2) * B @ A], 1e-4)
    hp.load_adapter(loaded, tmp_path, stacked="h")
    with pytest.raises(ValueError, match="'h/0/q.weight': it has trained factors"):
        hp.load_adapter(loaded, write(tmp_path, pair("h.2.q")), stacked="h")


def test_an_adapter_goes_over_a_quantized_base_or_an_abstract_one(tmp_path):
    write(tmp_path, pair("q"))
    quantized = hp.quantize({"q.weight": SQUARE}, "*")
    close(hp.load_adapter(quantized, tmp_path)["q.weight"].value, quantized["q.weight"].value + 3 * B @ A, 1e-4)
    abstract = hp.load_adapter(jax.eval_shape(lambda: {"q.weight": SQUARE}), tmp_path)
    close(hp.load_weights(abstract, {"q.weight": SQUARE})["q.weight"].value, SQUARE + 3 * B @ A, 1e-4)


def test_ref_factors_are_filled_in_place_or_not_at_all(tmp_path):
    tree = hp.lora(hp.wrap({"q.weight": SQUARE}, storage="ref"), "*", rank=2, alpha=6, key=KEY, in_axes=-1)
    with pytest.raises(ValueError, match="'head.weight': the tree has no place"):
        hp.load_adapter(tree, write(tmp_path, pair("q") | {"head.weight": W}))
    equal(tree["q.weight"].value, SQUARE)
    hp.load_adapter(tree, tmp_path, rename={"head.*": None})
    close(tree["q.weight"].value, SQUARE + 3 * B @ A)


def test_a_whole_ref_is_filled_and_released_in_place(tmp_path):
    tree = hp.freeze(hp.wrap({"q.weight": SQUARE, "head.weight": W}, storage="ref"))
    hp.load_adapter(tree, write(tmp_path, pair("q") | {"head.weight": -W}, modules_to_save=["head"]))
    equal(tree["head.weight"].value, -W)
    assert trainable(tree) == {"head.weight"}


def test_what_else_trains_is_saved_on_request_and_trains_after_loading(tmp_path):
    base = hp.freeze({"q.weight": SQUARE, "q.bias": W[0], "head.weight": W, "head.bias": W[:, 0]})
    tree = hp.map(lambda x: x + 1, hp.unfreeze(adapt(base, "q.weight", in_axes=-1), ["head.weight", "q.bias"]))
    with pytest.warns(UserWarning, match="does not hold 'head.weight', 'q.bias'"):
        hp.save_adapter(tmp_path, tree)
    hp.save_adapter(tmp_path, tree, modules_to_save=["head.weight", "q.bias"])
    assert [config_of(tmp_path)[key] for key in ("modules_to_save", "bias")] == [["head"], "lora_only"]
    assert {"head.weight", "head.bias", "q.base_layer.bias"} < tensors_of(tmp_path).keys()
    assert_same(hp.load_adapter(base, tmp_path), tree)

    write(tmp_path, pair("q") | {"head.weight": -W, "head.bias": W[:, 1]}, modules_to_save=["head"])
    loaded = hp.load_adapter(hp.quantize(base, "head.weight"), tmp_path)
    equal(loaded["head.weight"].value, -W)
    assert trainable(loaded) == {"q.weight", "head.weight", "head.bias"}
    with pytest.raises(ValueError, match="'head.weight': it trains beside the tree's earlier adapter"):
        hp.load_adapter(loaded, write(tmp_path, pair("q")))


def test_of_a_stack_only_the_layers_that_peft_trained_are_released(tmp_path):
    base = hp.freeze({"q.weight": SQUARE, "h": {"norm.weight": W}})
    write(tmp_path, pair("q") | {"h.1.norm.weight": A[0]}, modules_to_save=["1.norm"])
    norm = hp.load_adapter(base, tmp_path, stacked="h")["h"]["norm.weight"]
    equal(norm.value, [W[0], A[0], W[2]])
    equal(norm.trainable[:, 0], [False, True, False])


@pytest.mark.parametrize("path", ["norm.running_mean", "batch_stats/norm/mean"])
def test_running_statistics_are_saved_on_request_and_otherwise_named(tmp_path, path):
    base = hp.freeze({"q.weight": SQUARE, path: W[0]})
    tree = adapt(base | {path: hp.Param(W[1], frozen=True)}, "q.weight", in_axes=-1)
    with pytest.warns(UserWarning, match=f"running statistics '{path}'"):
        hp.save_adapter(tmp_path, tree)
    hp.save_adapter(tmp_path, tree, rename={path: None})
    hp.save_adapter(tmp_path, tree, modules_to_save=path)
    assert_same(hp.load_adapter(base, tmp_path), tree)


def test_the_running_statistics_of_nnx_are_named_and_saved(tmp_path):
    def build():
        return nnx.Dict(q=nnx.Linear(4, 4, rngs=nnx.Rngs(0)), norm=nnx.BatchNorm(4, rngs=nnx.Rngs(0)))

    model = hp.lora(hp.freeze(build()), "q/kernel", rank=2, key=KEY)
    model.norm(W)
    with pytest.warns(UserWarning, match="running statistics 'norm/mean', 'norm/var'"):
        hp.save_adapter(tmp_path, model)
    hp.save_adapter(tmp_path, model, modules_to_save="norm")
    close(hp.load_adapter(build(), tmp_path).norm.mean[...], 0.01 * W.mean(0))


def test_a_tied_head_has_the_factors_only_if_the_adapter_gives_it_them(tmp_path):
    base = hp.tie({"wte.weight": SQUARE, "head.weight": SQUARE}, "head.weight", to="wte.weight")
    write(tmp_path, {"wte.lora_embedding_A": A, "wte.lora_embedding_B": B})
    values = hp.unwrap({"nested": hp.load_adapter(base, tmp_path)})["nested"]
    close([values["wte.weight"], values["head.weight"]], [SQUARE + 3 * (B @ A).T, SQUARE])

    tree = adapt(base, "wte.weight")
    hp.save_adapter(tmp_path, tree)
    close([changes(tmp_path)[name] for name in ("wte", "head")], [tree["wte.weight"].value - SQUARE] * 2, 1e-4)
    close(list(hp.unwrap(hp.load_adapter(base, tmp_path)).values()), [tree["wte.weight"].value] * 2, 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lora_bias": True, "layer_replication": [[0, 1]]}, "lora_bias=True, layer_replication="),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"an_option_of_next_year": {"x": 1}}, "an_option_of_next_year="),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"lora_alpha": "6"}, "lora_alpha is '6'"),
        ({"r": None}, "r is None"),
        ({"use_rslora": "false"}, "use_rslora is 'false'"),
        ({"rank_pattern": {"(": 1}}, "no regular expression"),
        ({"rank_pattern": {"(?i)Q": 1}}, "no regular expression"),
        ({"alpha_pattern": {"(.*)*k_proj": 1}}, "could take hours"),
        ({"alpha_pattern": {".*" * 9 + "k": 1}}, "could take hours"),
        ({"alpha_pattern": {"(.|.)" * 40 + "k": 1}}, "could take hours"),
        ({"modules_to_save": "head"}, "list of names"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(ValueError, match=f"{CONFIG}.*{message}"):
        hp.load_adapter({"q.weight": SQUARE}, write(tmp_path, pair("q"), **config))


def test_an_adapter_for_another_model_lists_what_does_not_fit(tmp_path):
    tensors = pair("q") | pair("absent") | pair("rank", A[:1], B[:, :1]) | {"half.lora_A.weight": A}
    tree = {"q": W, "rank": SQUARE, "half": SQUARE}
    with pytest.raises(ValueError, match=tmp_path.name) as caught:
        hp.load_adapter(tree | adapt({"old": SQUARE}, "*"), write(tmp_path, tensors))
    for line in [
        "'q': its factors are for 4 inputs and 4 outputs",
        "'absent': no weight has the path 'absent.weight'",
        "'rank': the config gives it rank 2",
        "'half': it needs two matrices",
        "'old': it has trained factors",
    ]:
        assert line in str(caught.value)


@pytest.mark.parametrize(
    ("name", "shape", "tensors", "message"),
    [
        ("wte.weight", (3, 4), {"wte.lora_embedding_A": A, "wte.lora_embedding_B": B}, "for a longer table"),
        ("wte.weight", (3, 4), pair("q") | {"wte.weight": SQUARE}, "for a longer table"),
        ("c.weight", (4, 2, 3), pair("c", normal(2, 4, 3), normal(4, 1, 1)), "convolution in groups"),
        ("c/kernel", (3, 4, 4), pair("c", normal(2, 4, 3), normal(4, 2, 1)), "pass transpose="),
        ("c.weight", (3, 2, 2), pair("c", b=B[:3]), "does not have"),  # the order of its inputs is not known
        ("c.weight", (4, 4), pair("c") | {"c.lora_magnitude_vector": W[0]}, "use_dora is False"),
    ],
)
def test_factors_that_do_not_fit_say_why(tmp_path, name, shape, tensors, message):
    with pytest.raises(ValueError, match=message):
        hp.load_adapter({name: normal(*shape), "q.weight": SQUARE}, write(tmp_path, tensors))


@pytest.mark.parametrize(
    ("file", "tensor", "config", "message"),
    [
        ("adapters.safetensors", "layers.0.q_proj.lora_a", {"lora_parameters": {"rank": 8}}, "mlx-lm"),
        ("pytorch_lora_weights.safetensors", "unet.mid_block.to_q.lora_A.weight", None, "a LoRA of diffusers"),
        ("style.safetensors", "lora_unet_mid_block.lora_down.weight", None, "Kohya"),
        ("model.safetensors", "q.weight", None, "holds weights, and no adapter"),
    ],
)
def test_a_file_of_another_kind_says_what_it_is(tmp_path, file, tensor, config, message):
    safetensors.numpy.save_file({tensor: A}, tmp_path / file)
    if config:
        (tmp_path / CONFIG).write_text(json.dumps(config))
    for path in (tmp_path, tmp_path / file):
        with pytest.raises(ValueError, match=message):
            hp.load_adapter({"q.weight": SQUARE}, path)


def test_a_folder_that_lacks_a_file_says_which(tmp_path):
    (write(tmp_path, pair("q")) / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="'adapter_model.bin' is a pickle"):
        hp.load_adapter({}, tmp_path)
    (write(tmp_path, pair("q")) / CONFIG).unlink()
    with pytest.raises(FileNotFoundError, match=f"{CONFIG}'"):
        hp.load_adapter({}, tmp_path)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: {"q": W}, {}, "no adapters to save"),
        (lambda: adapt({"q": W[None]}, "q", stacked=1), {}, "'q'.*1 axes of layers.*stacked="),
        (lambda: adapt({"q": W}, "q"), {"config": {"r": 4}}, "'r', which follow from the tree"),
        (lambda: adapt({"q": W}, "q"), {"config": {"use_dora": True}}, "use_dora"),
        (lambda: hp.tie(adapt({"q": W, "t": W.T}, "q"), "t", to="q", fn=jnp.transpose), {}, "'t'.*cannot express"),
        (lambda: adapt({"q": W}, "q") | adapt({"v": W}, "v", dora=True), {}, "'v' has DoRA and 'q' has not"),
        (lambda: adapt({"q": W}, "q", dora=True), {"in_axes": -1}, "inputs along.*cannot express"),
        (lambda: adapt({"q": W}, "q"), {"in_axes": 2}, "in_axes=2 does not fit"),
        (lambda: adapt({"q": hp.Param(W * (W > 0), mask=W > 0)}, "q"), {}, "'q'.*zeros of a pruned weight"),
        (lambda: adapt({"q.weight": normal(4, 1, 3)}, "*", in_axes=(1, 2)), {}, "may be depthwise"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_peft_cannot_hold_is_refused(tmp_path, build, options, message):
    with pytest.raises(ValueError, match=message):
        hp.save_adapter(tmp_path, build(), **options)
    assert list(tmp_path.iterdir()) == []


def test_a_kill_never_leaves_one_adapters_factors_with_anothers_alpha(tmp_path):
    folder, base = tmp_path / "adapter", {"q.weight": 0 * W}
    old, new = (adapt(base, "*", in_axes=-1, alpha=alpha) for alpha in (6, 1))
    hp.save_adapter(folder, old)
    which = []
    for copy in at_each_step(folder, lambda: hp.save_adapter(folder, new)):
        value = hp.load_adapter(base, copy)["q.weight"].value
        which.append([np.array_equal(value, tree["q.weight"].value) for tree in (old, new)].index(True))
        if (copy / CONFIG).exists():  # other tools find a whole adapter, or no config
            close(changes(copy)["q"], value, 1e-4)
    assert which == sorted(which) and set(which) == {0, 1}
