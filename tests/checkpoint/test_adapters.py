"""PEFT adapters, both ways, against the algebra of PEFT's layers. `against_hub.py` asks PEFT itself."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, at_each_step
from helpers import close, equal

import hijax_params as hp

RNG, KEY = np.random.default_rng(0), jax.random.key(1)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


W, SQUARE, A, B = normal(3, 4), normal(4, 4), normal(2, 4), normal(4, 2)


def write(folder, tensors, **config):
    safetensors.numpy.save_file({f"base_model.model.{name}": x.copy() for name, x in tensors.items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config))
    return folder


def pair(module, a=A, b=B):
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def changes(folder):
    """What PEFT adds to the weight of each module, in PyTorch's layout."""
    config, tensors = json.loads((folder / CONFIG).read_text()), safetensors.numpy.load_file(folder / WEIGHTS)
    found = {}
    for name, a in tensors.items():
        if "_A" in name:
            module, b = name.removeprefix("base_model.model.").partition(".lora_")[0], tensors[name.replace("_A", "_B")]
            rank = config["rank_pattern"].get(module.replace(".", r"\."), config["r"])
            alpha = config["alpha_pattern"].get(module.replace(".", r"\."), config["lora_alpha"])
            change = alpha / rank * np.tensordot(b.reshape(len(b), rank), a, 1)
            found[module] = change.T if "lora_embedding" in name or config["fan_in_fan_out"] else change
    return found


def adapt(tree, where, **options):
    """With random numbers in each factor."""
    tree = hp.lora(hp.freeze(tree), where, **({"rank": 2, "alpha": 6, "key": KEY} | options))
    return hp.map(lambda x: jnp.asarray(normal(*x.shape), x.dtype), tree)


LAYERS = {
    "linear": ("q.weight", (3, 4), {"in_axes": -1}, {}),
    "square": ("q.weight", (4, 4), {"in_axes": -1}, {}),
    "conv1d of gpt-2": ("q.weight", (4, 4), {}, {}),
    "kernel": ("q/kernel", (4, 4), {}, {"transpose": "*"}),
    "queries": ("q/kernel", (6, 2, 3), {"in_axes": 0}, {"transpose": {"*": "in heads dim -> (dim heads) in"}}),
    "outputs": ("q/kernel", (2, 3, 6), {}, {"transpose": {"*": "heads dim out -> out (heads dim)"}}),
    "convolution": ("q/kernel", (2, 3, 4, 5), {}, {"transpose": {"*": "h w in out -> out in h w"}}),
    "embedding": ("embed_tokens.weight", (4, 4), {}, {}),
    "embedding by rows": ("wte.weight", (5, 4), {"in_axes": -1}, {}),
    "stack": ("layers/q/kernel", (3, 4, 4), {"stacked": 1}, {"stacked": "layers", "transpose": "*"}),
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
    base = hp.tie({"embed.weight": W, "head.weight": W}, "head.weight", to="embed.weight")
    hp.save_adapter(tmp_path, tree := adapt(base, "embed.weight"))
    close(list(hp.unwrap(hp.load_adapter(base, tmp_path)).values()), [tree["embed.weight"].value] * 2, 1e-4)


def test_a_tilde_is_the_home_folder_in_each_function_of_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    base = {"q.weight": jnp.asarray(W)}
    tree = adapt(base, "*")
    hp.save_weights("~/base", base)
    hp.save_adapter("~/adapter", tree)
    hp.save("~/delta", tree, base="~/base")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base", "delta"]
    assert_same(hp.load_adapter(hp.load_weights({"q.weight": 0 * base["q.weight"]}, "~/base"), "~/adapter"), tree)
    assert_same(hp.load("~/delta", base="~/base"), tree)
    with pytest.raises(TypeError, match="source comes last"):
        hp.load_weights("~/base", base)


def test_a_square_weight_is_taken_to_lie_as_the_others_do(tmp_path):
    write(tmp_path, pair("q") | pair("v", b=B[:3]))
    close(hp.load_adapter({"q.weight": SQUARE, "v.weight": W}, tmp_path)["q.weight"].value, SQUARE + 3 * B @ A)
    close(hp.load_adapter({"q": SQUARE, "v": W.T}, tmp_path)["q"].value, SQUARE + 3 * (B @ A).T)


def test_the_config_names_the_modules_and_their_own_ranks(tmp_path):
    base = {f"{i}.{name}.weight": W for i in "01" for name in "qv"}
    tree = hp.lora(adapt(base, "*.q.*", in_axes=-1), "0.v.*", rank=1, alpha=0.5, key=KEY, in_axes=-1)
    hp.save_adapter(tmp_path, tree, config={"task_type": "CAUSAL_LM"})
    config = json.loads((tmp_path / CONFIG).read_text())
    assert (config["r"], config["lora_alpha"], config["task_type"]) == (2, 6, "CAUSAL_LM")
    assert (config["rank_pattern"], config["alpha_pattern"]) == ({r"0\.v": 1}, {r"0\.v": 0.5})
    assert config["target_modules"] == ["0.q", "0.v", "1.q"]
    assert_same(hp.load_adapter(hp.freeze(base), tmp_path), tree)
    hp.save_adapter(tmp_path, adapt(base, "*.q.*", in_axes=-1))
    assert json.loads((tmp_path / CONFIG).read_text())["target_modules"] == ["q"]


def test_the_layers_of_a_stack_may_differ_in_rank_and_scale_or_have_no_factors(tmp_path):
    tensors = pair("h.0.q", A[:1], B[:, :1]) | pair("h.2.q")
    write(
        tmp_path, tensors, use_rslora=True, rank_pattern={"0.q": 1}, alpha_pattern={r"h\.[01]\.q": 5}, lora_dropout=0.1
    )
    loaded = hp.load_adapter({"h": {"q.weight": jnp.zeros((3, 4, 4))}}, tmp_path, stacked="h")
    close(loaded["h"]["q.weight"].value, [5 * B[:, :1] @ A[:1], 0 * SQUARE, 6 / np.sqrt(2) * B @ A], 1e-4)


def test_an_adapter_goes_over_a_quantized_base_or_an_abstract_one(tmp_path):
    write(tmp_path, pair("q"))
    quantized = hp.quantize({"q.weight": SQUARE}, "*")
    close(hp.load_adapter(quantized, tmp_path)["q.weight"].value, quantized["q.weight"].value + 3 * B @ A, 1e-4)
    abstract = hp.load_adapter(jax.eval_shape(lambda: {"q.weight": SQUARE}), tmp_path)
    close(hp.load_weights(abstract, {"q.weight": SQUARE})["q.weight"].value, SQUARE + 3 * B @ A, 1e-4)


def test_ref_factors_are_filled_in_place_or_not_at_all(tmp_path):
    tree = hp.lora(hp.wrap({"q.weight": SQUARE}, storage="ref"), "*", rank=2, alpha=6, key=KEY, in_axes=-1)
    with pytest.raises(ValueError, match="no place for.*\n  head.weight"):
        hp.load_adapter(tree, write(tmp_path, pair("q") | {"head.weight": W}))
    equal(tree["q.weight"].value, SQUARE)
    hp.load_adapter(tree, tmp_path, rename={"head.*": None})
    close(tree["q.weight"].value, SQUARE + 3 * B @ A)


def test_what_else_trains_is_saved_on_request_and_otherwise_named(tmp_path):
    base = {"q": {"weight": SQUARE, "bias": W[0]}, "head": {"weight": W, "bias": W[:, 0]}}
    tree = hp.map(lambda x: x + 1, hp.unfreeze(adapt(base, "q/weight", in_axes=-1), "head"))
    with pytest.warns(UserWarning, match="does not hold 'head/bias', 'head/weight'"):
        hp.save_adapter(tmp_path, tree)
    hp.save_adapter(tmp_path, tree, modules_to_save="head")
    assert json.loads((tmp_path / CONFIG).read_text())["modules_to_save"] == ["head"]
    equal(hp.load_adapter(base, tmp_path)["head"]["weight"], W + 1)
    write(tmp_path, pair("q") | {"q.base_layer.bias": W[1]}, bias="lora_only")
    equal(hp.load_adapter(base, tmp_path)["q"]["bias"], W[1])


def test_a_tied_head_has_the_factors_only_if_the_adapter_gives_it_them(tmp_path):
    base = hp.tie({"embed.weight": SQUARE, "head.weight": SQUARE}, "head.weight", to="embed.weight")
    write(tmp_path, {"embed.lora_embedding_A": A, "embed.lora_embedding_B": B})
    values = hp.unwrap({"nested": hp.load_adapter(base, tmp_path)})["nested"]
    close([values["embed.weight"], values["head.weight"]], [SQUARE + 3 * (B @ A).T, SQUARE])

    tree = adapt(base, "embed.weight")
    hp.save_adapter(tmp_path, tree)
    close([changes(tmp_path)[name] for name in ("embed", "head")], [tree["embed.weight"].value - SQUARE] * 2, 1e-4)
    close(list(hp.unwrap(hp.load_adapter(base, tmp_path)).values()), [tree["embed.weight"].value] * 2, 1e-4)

    with pytest.raises(ValueError, match="'embed.weight' is tied to"):
        hp.load_adapter(base | {"q": SQUARE}, write(tmp_path, pair("q") | {"head.weight": -SQUARE}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora=True cannot be honoured"),
        ({"lora_bias": True, "layer_replication": [[0, 1]]}, "lora_bias=True, layer_replication="),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"an_option_of_next_year": {"x": 1}}, "an_option_of_next_year="),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"lora_alpha": "6"}, "lora_alpha is '6'"),
        ({"r": None}, "r is None"),
        ({"use_rslora": "false"}, "use_rslora is 'false'"),
        ({"rank_pattern": {"(": 1}}, "no regular expression"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(ValueError, match=f"{CONFIG}.*{message}"):
        hp.load_adapter({"q.weight": SQUARE}, write(tmp_path, pair("q"), **config))


def test_an_adapter_for_another_model_lists_what_does_not_fit(tmp_path):
    tensors = pair("q") | pair("absent") | pair("shared") | pair("rank", A[:1], B[:, :1]) | {"half.lora_A.weight": A}
    tree = dict.fromkeys(["shared", "twin"], hp.Param(SQUARE)) | {"q": W, "rank": SQUARE, "half": SQUARE}
    with pytest.raises(ValueError, match=tmp_path.name) as caught:
        hp.load_adapter(tree | adapt({"old": SQUARE}, "*"), write(tmp_path, tensors))
    for line in [
        "'q': its factors are for 4 inputs and 4 outputs",
        "'absent': no weight has the path 'absent.weight'",
        "'shared': it stands in two places",
        "'rank': the config gives it rank 2",
        "'half': it needs two matrices",
        "'old': it has trained factors",
    ]:
        assert line in str(caught.value)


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
        (lambda: adapt({"q": SQUARE}, "q") | adapt({"v": SQUARE}, "v", in_axes=-1), {}, "one fan_in_fan_out"),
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
    copies = at_each_step(folder, lambda: hp.save_adapter(folder, new))
    seen = [changes(copy)["q"] for copy in copies if (copy / "adapter_config.json").exists()]
    which = [[np.allclose(x, tree["q.weight"].value, atol=1e-5) for tree in (old, new)].index(True) for x in seen]
    assert which == sorted(which) and set(which) == {0, 1}
