"""Derived parameters and ties in checkpoints, in deltas, and as the target and the source of plain weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, edit_manifest, split
from flax import nnx
from helpers import close, equal

import hijax_params as hp

RNG, KEY = np.random.default_rng(0), jax.random.key(1)
W, V = RNG.normal(size=(2, 4, 16)).astype(np.float32)
STACK = np.stack([W, V])
ROWS = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def trained(tree):
    """With numbers in each `b`, so that the adapters do something."""
    return hp.map(lambda x: x + 0.5, tree)


def adapted(tree, where="w", **options):
    return hp.lora(tree, where, **({"rank": 2, "alpha": 3, "key": KEY} | options))


def scaled(length, direction):
    return length * direction


def plain():
    return {"w": jnp.asarray(W), "q": jnp.asarray(V), "head": jnp.zeros((4, 16)), "p": jnp.array([0.25, 0.75])}


def derive(tree):
    tree = hp.tie(adapted(hp.quantize(tree, "q", block=8), ["w", "q"]), "head", to="w")
    return tree | {"p": hp.derived.simplex(tree["p"])}


# Checkpoints


def test_built_in_ones_come_back_with_any_template_or_none(path):
    tree = trained(derive(plain()))
    hp.save(path, tree)
    for like in (None, plain(), jax.eval_shape(lambda: derive(plain())), adapted(plain(), "q", alpha=7)):
        assert_same(hp.load(path, like), tree)
    assert_same(hp.from_state(hp.to_state(tree)), tree)
    equal(hp.unwrap(hp.load(path))["head"], tree["w"].value)


def test_a_plain_template_gives_its_sharding_and_is_checked(path):
    hp.save(path, derive(plain()))
    loaded = hp.load(path, plain() | dict.fromkeys("wq", jax.ShapeDtypeStruct((4, 16), "float32", sharding=ROWS)))
    for part in (loaded["w"].parts["base"], loaded["q"].parts["base"].parts["codes"]):
        assert part.sharding.is_equivalent_to(ROWS, 2)
    with pytest.raises(ValueError, match=r"'q': float32\[4, 16\] in the checkpoint, float32\[16, 4\] in `like`"):
        hp.load(path, plain() | {"q": V.T})


def test_your_own_function_comes_from_like(path):
    def build(w):
        return hp.tie({"w": hp.Derived(scaled, length=2.0, direction=w), "t": w.T}, "t", to="w", fn=lambda x: -x.T)

    like = build(0 * W)
    hp.save(path, build(W))
    equal(hp.unwrap(hp.load(path, like))["t"], -2 * W.T)
    for other in (None, {"w": W, "t": W.T}):
        with pytest.raises(ValueError, match=r"(?s)(?=.*'t': [^']*your own function).*'w': .*own function \(scaled\)"):
            hp.load(path, other)


def test_an_adapter_is_not_dropped_for_a_plain_checkpoint(path):
    hp.save(path, {"w": W})
    with pytest.raises(ValueError, match="'w': only `like` has a derived parameter.*load_weights"):
        hp.load(path, adapted({"w": W}))


def test_ref_factors_load_in_place_unless_their_function_differs(path):
    saved = trained(adapted({"w": W}))
    hp.save(path, saved)
    like = adapted(hp.wrap({"w": V}, storage="ref"))
    hp.load(path, like)
    equal(like["w"].value, saved["w"].value)
    with pytest.raises(ValueError, match="alpha=3.0.* in the checkpoint, .*alpha=5.0"):
        hp.load(path, adapted(hp.wrap({"w": V}, storage="ref"), alpha=5))


@pytest.mark.parametrize(
    "fn", [{"name": "os.system", "fields": {}}, {"name": "lora", "fields": {"x": 1}}, {"name": "lora"}, "lora"], ids=str
)
def test_a_function_that_is_not_built_in_is_refused(path, fn):
    hp.save(path, adapted(W, None))
    edit_manifest(path, lambda manifest: manifest["tree"].update(fn=fn))
    with pytest.raises(ValueError, match="model.safetensors"):
        hp.load(path)


def test_a_lora_run_resumes_exactly_from_a_delta(path, tmp_path):
    start = {name: jnp.asarray(RNG.normal(size=(64, 64)), "float32") for name in ("w", "q", "head", "other")}
    hp.save_weights(base := tmp_path / "base", start)
    tx = hp.optimizer(optax.adamw(0.01))

    @jax.jit
    def step(run):
        def loss(params):
            w = hp.unwrap(params)
            return jnp.tanh(w["w"] @ w["q"] @ w["head"] / 64).sum()

        updates, state = tx.update(jax.grad(loss)(run["params"]), run["state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "state": state}

    def begin(params):
        return {"params": params, "state": tx.init(params)}

    params = hp.tie(adapted(hp.freeze(start), ["w", "q"]), "head", to="w")
    run = step(step(begin(params)))
    hp.save(path, run, base=base)
    assert len(split(path.read_bytes())[1]) == 3 * 4 * 64 * 2 * 4 + 4  # factors, two moments, and a count
    for like, given in [
        (begin(params), base),
        (jax.eval_shape(begin, start), start),
        (begin(hp.freeze(start)), params),
    ]:
        assert_same(step(hp.load(path, like, base=given)), step(run))


# Plain weights


@pytest.mark.parametrize(
    "load", [hp.load_weights, lambda tree, path: hp.load(path, tree)], ids=["load_weights", "load"]
)
def test_plain_weights_give_the_tree_that_deriving_from_them_would(path, load):
    safetensors.numpy.save_file({name: np.asarray(x) for name, x in plain().items() if name != "head"}, path)
    other = {name: x[::-1] for name, x in plain().items()}
    assert_same(load(derive(other), path), derive(plain()))


def test_abstract_factors_start_as_lora_starts_them():
    abstract = jax.eval_shape(lambda: derive(plain()))
    assert_same(hp.load_weights(abstract, plain() | {"head": W}, key=KEY), derive(plain()))


def test_a_stack_is_quantized_layer_by_layer_and_merged_layer_by_layer(path, monkeypatch):
    def build(stack):
        return adapted(hp.quantize({"w": stack}, "w", block=8), stacked=1)

    layout = {"stacked": "w", "transpose": "w"}
    expected, abstract = build(STACK), jax.eval_shape(build, STACK)
    shapes, parts_for = [], hp.derived.Quantized.parts_for
    monkeypatch.setattr(hp.derived.Quantized, "parts_for", lambda fn, x: (shapes.append(x.shape), parts_for(fn, x))[1])
    assert_same(hp.load_weights(abstract, {"w.0": W.T, "w.1": V.T}, key=KEY, **layout), expected)
    assert shapes == [W.shape, W.shape]

    with pytest.warns(UserWarning, match="'w/0'"):
        half = hp.load_weights(expected, {"w.1": W.T}, strict=False, **layout)
    equal(half["w"].value, expected["w"].value[np.array([0, 0])])
    with pytest.raises(ValueError, match=r"at 'w/1'.*entry \[0, 0\] is NaN"):
        hp.load_weights(expected, {"w.0": W.T, "w.1": np.nan * V.T}, **layout)

    tree = trained(expected)
    hp.save_weights(path, tree, **layout)
    a, b, base = (np.asarray(part.value) for part in tree["w"].parts.values())
    close(safetensors.numpy.load_file(path)["w.1"], (base[1] + 1.5 * a[1] @ b[1]).T)


def test_a_quantized_weight_keeps_its_sharding():
    loaded = hp.load_weights(hp.quantize({"w": jax.device_put(V, ROWS)}, "w", block=8), {"w": W})["w"]
    assert all(part.sharding.is_equivalent_to(ROWS, 2) for part in loaded.parts.values())
    close(loaded.value, W, 0.07)


def test_merged_values_and_ties_are_written(path):
    tree = hp.tie(trained(adapted({"w": W, "head": W.T})), "head", to="w", fn=jnp.transpose)
    hp.save_weights(path, tree)
    tensors = safetensors.numpy.load_file(path)
    assert tensors.keys() == {"w", "head"}
    close(tensors["w"], W + 1.5 * tree["w"].parts["a"].value @ np.full((2, 16), 0.5))
    equal(tensors["head"], tensors["w"].T)


@pytest.mark.parametrize("fn", [None, jnp.transpose])
def test_a_tie_needs_no_tensor_and_refuses_one_that_differs(fn):
    head = W.T if fn else W
    tree = hp.tie({"embed": 0 * W, "head": 0 * head}, "head", to="embed", fn=fn)
    for source in [{"embed": W}, {"embed": W, "head": head}, *([] if fn else [{"head": head}])]:
        equal(hp.unwrap(hp.load_weights(tree, source))["head"], head)
    with pytest.raises(ValueError, match="'head'.*(weights differ|does not follow)"):
        hp.load_weights(tree, {"embed": W, "head": 1.001 * head})


def test_a_source_with_the_same_parts_loads_by_parts(path):
    source, target = trained(adapted({"w": W})), adapted({"w": V})
    hp.save(path, source)
    for given in (source, path):
        assert_same(hp.load_weights(target, given), source)
        with pytest.raises(ValueError, match="alpha=3.0.*but the tree has.*alpha=5.0"):
            hp.load_weights(adapted({"w": V}, alpha=5), given)
    equal(hp.load_weights({"w": V}, source)["w"], source["w"].value)
    with pytest.raises(ValueError, match="lacks:\n  'w/b'\n  'w/base'"):
        hp.load_weights(target, {"w.a": np.ones((4, 2), "f4")})


def test_merged_weights_do_not_count_an_adapters_change_twice(path, tmp_path):
    tree = trained(adapted({"w": W}))
    hp.save_weights(path, tree)
    hp.save_weights(earlier := tmp_path / "earlier", hp.map(lambda x: x / 8, tree))
    abstract_base = {"w": hp.Derived(tree["w"].fn, **tree["w"].parts | {"base": jax.ShapeDtypeStruct(W.shape, "f4")})}
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), hp.load(path))
    for target, source in [(tree, path), (tree, earlier), (abstract_base, path), (tree, hp.merge(tree)), (tree, half)]:
        with pytest.raises(ValueError, match="'w' has a trained adapter.*count twice"):
            hp.load_weights(target, source, cast=True)
    close(hp.load_weights(adapted({"w": V}), path)["w"].value, tree["w"].value)
    equal(hp.load_weights(tree, {"w": V})["w"].parts["base"].value, V)
    equal(jax.jit(lambda: hp.load_weights(tree, {"w": V}))()["w"].parts["base"].value, V)
    # The next adapter may start from the merged weights, and get them again.
    again = trained(adapted(hp.load(path)))
    assert_same(hp.load_weights(again, path), again)


@pytest.mark.parametrize("fn", [None, jnp.transpose])
@pytest.mark.parametrize("change", [lambda tree: trained(adapted(tree)), lambda tree: hp.quantize(tree, "w", block=8)])
def test_a_tree_with_a_tie_to_a_derived_weight_loads_from_its_like(change, fn):
    source, target = (hp.tie(change({"w": w, "head": w.T if fn else w}), "head", to="w", fn=fn) for w in (W, V))
    assert_same(hp.load_weights(target, source), source)


def test_a_small_change_of_a_half_precision_base_is_merged_in_the_dtype_that_is_asked_for(path):
    base = jnp.asarray(STACK, jnp.bfloat16)
    tree = hp.map(lambda x: x + 2**-9, adapted({"w": base}, stacked=1))
    change = 1.5 * np.asarray(tree["w"].parts["a"].value) @ np.asarray(tree["w"].parts["b"].value)
    for layout in ({}, {"stacked": "w"}):
        hp.save_weights(path, tree, dtype="float32", **layout)
        saved = np.stack([*safetensors.numpy.load_file(path).values()]).reshape(STACK.shape)
        assert np.linalg.norm(saved - np.asarray(base, "f4") - change) < 0.01 * np.linalg.norm(change)
        with pytest.warns(UserWarning, match="rounding to bfloat16 alters the adapter's change by") as caught:
            hp.save_weights(path, tree, **layout)
        assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="'w'.*does not fit in float16"):
        hp.save_weights(path, adapted({"w": 1e6 * W}), dtype="float16")


@pytest.mark.parametrize(("axis", "is_quantized"), [(1, True), (2, False)])
def test_the_layers_of_an_adapted_weight_may_be_on_any_axis(path, axis, is_quantized):
    def build(stack):
        tree = {"layers": {"w": jnp.moveaxis(stack, 0, axis)}}
        return adapted(hp.quantize(tree, "*", block=8) if is_quantized else tree, "*", stacked=(axis,))

    layout = {"stacked": {"layers": axis}, "transpose": "layers/w"}
    source = {"layers.0.w": W.T, "layers.1.w": V.T}
    assert_same(loaded := hp.load_weights(jax.eval_shape(build, STACK), source, key=KEY, **layout), build(STACK))
    hp.save_weights(path, tree := trained(loaded), **layout)
    a, base = (np.asarray(tree["layers"]["w"].parts[name].value).take(1, axis) for name in ("a", "base"))
    close(safetensors.numpy.load_file(path)["layers.1.w"], (base + 1.5 * a @ np.full((2, 16), 0.5)).T)
    with pytest.raises(ValueError, match=f"'layers/w'.*has them on axis {axis}.*stacked={{'layers': {axis}}}"):
        hp.save_weights(path, tree, stacked="layers")


def test_dora_starts_from_the_base_that_is_loaded_and_keeps_a_trained_length():
    def build(w):
        return adapted({"w": w}, dora=True)

    for tree in (build(V), jax.eval_shape(build, V), build(hp.Param(V, storage="ref"))):
        close(hp.load_weights(tree, {"w": W})["w"].value, W)
    tree = trained(build(V))
    equal(hp.load_weights(tree, {"w": 9 * W})["w"].parts["length"].value, tree["w"].parts["length"].value)


def test_your_own_function_needs_an_inverse_to_take_a_plain_weight():
    class Doubled:
        def __call__(self, half):
            return 2 * half

        def parts_for(self, value):
            return {"half": value / 2}

    equal(hp.load_weights({"w": hp.Derived(Doubled(), half=V)}, {"w": W})["w"].parts["half"].value, W / 2)
    with pytest.raises(ValueError, match="at 'w'.*no parts_for"):
        hp.load_weights({"w": hp.Derived(scaled, length=2.0, direction=V)}, {"w": W})


class NnxModel(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.q, self.again = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)


def linen_model(seed):
    layer = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("x", None)))
    return {name: layer.init(jax.random.key(seed), W.T)["params"] for name in ("q", "again")}


@pytest.mark.parametrize(
    ("build", "apply"),
    [
        (NnxModel, lambda model: model.again(model.q(W.T))),
        (linen_model, lambda tree: W.T @ nn.unbox(hp.unwrap(tree))["again"]["kernel"]),
    ],
    ids=["nnx", "linen"],
)
def test_every_kind_of_file_takes_a_frameworks_boxes(tmp_path, path, build, apply):
    def derived(seed):
        return hp.tie(adapted(hp.freeze(build(seed)), "q/kernel"), "again/kernel", to="q/kernel")

    model = trained(derived(1))
    hp.save(path, model, base=build(1))
    hp.save_weights(tmp_path / "base", build(1), rename={"again.kernel": None})
    hp.save_weights(tmp_path / "merged", model)
    hp.save_adapter(tmp_path, model)
    for loaded in (
        hp.load(path, derived(2), base=build(1)),
        hp.load(path, build(2), base=build(1)),
        hp.load_weights(build(2), tmp_path / "merged"),
        hp.load_adapter(hp.load_weights(derived(2), tmp_path / "base"), tmp_path),
    ):
        close(apply(loaded), apply(model), 1e-4)
