"""What is saved comes back: numbers, rules, structure and sharing, with and without a template."""

import collections
import dataclasses
import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoint_helpers import assert_same, facts
from helpers import ALL_KINDS, KINDS, F, T, close, cycled, equal, make
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hijax_params as hp

VALUE = np.array([[1.5, 2.0], [0.25, 3.0]], np.float32)
FLOATS = ["float16", "bfloat16", "float32", "complex64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
FLOATS += ["float8_e5m2fnuz", "float8_e4m3", "float8_e3m4", "float8_e4m3b11fnuz", "float8_e8m0fnu", "float4_e2m1fn"]
OTHERS = ["bool", "int2", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def route():
    return "file"


# The routes differ only in how they hold arrays and names. Rules and structure take the same code in both.
both_routes = pytest.mark.parametrize("route", ["file", "state"])


@pytest.fixture
def trip(route, path):
    """Saves a tree and loads it."""

    def through_file(tree, like=None):
        hp.save(path, tree)
        return hp.load(path, like=like)

    return through_file if route == "file" else lambda tree, like=None: hp.from_state(hp.to_state(tree), like)


def halve(cotangent):
    return cotangent / 2


def test_saved_frozen_is_frozen_in_a_fresh_template(trip):
    loaded = trip(hp.freeze({"w": jnp.ones(2), "b": jnp.ones(2)}, "w"), like={"w": jnp.zeros(2), "b": jnp.zeros(2)})
    grads = jax.grad(lambda p: jnp.sum(p["w"] * p["b"]))(loaded)
    equal(grads["w"].raw, [0, 0])
    equal(grads["b"], [1, 1])


def test_saved_trainable_is_trainable_in_a_frozen_template(trip):
    like = hp.wrap({"param": VALUE, "bare": VALUE}, frozen=True, mask=[T, F], hook=halve)
    loaded = trip({"param": hp.Param(VALUE), "bare": jnp.asarray(VALUE)}, like)
    assert_same(loaded, hp.wrap({"param": VALUE, "bare": VALUE}))
    assert like["param"].frozen


@pytest.mark.parametrize(
    "view",
    [np.transpose, np.asfortranarray, lambda x: x[::-1, ::2], lambda x: np.broadcast_to(x, (2, 2, 3))],
    ids=["transposed", "fortran", "strided", "broadcast"],
)
@both_routes
def test_a_numpy_view_is_unchanged(trip, view):
    array = view(np.arange(6.0).reshape(2, 3))
    assert facts(trip({"x": array})["x"]) == facts(array)


@both_routes
def test_a_big_endian_array_keeps_its_numbers(trip):
    array = np.array([1, 256], ">i4")
    equal(trip(array, like=array), [1, 256])


@pytest.mark.parametrize(("kind", "route"), cycled(ALL_KINDS, ["file", "state"]))
def test_every_rule_comes_back(trip, kind):
    tree = {
        "masked": make(VALUE, kind, mask=[[T], [F]], hook=hp.hooks.clip(-np.inf, 0.1)),
        "frozen": make(VALUE, kind, frozen=True, hook=hp.hooks.clip_norm(1 / 3)),
        "positive": make(VALUE, kind, constraint=hp.constraints.positive(), hook=hp.hooks.scale(-2)),
        "interval": make(VALUE, kind, constraint=hp.constraints.interval(0.1, np.inf)),
        "scalar": make(np.float32(2), kind, mask=False),
        "empty": make(np.zeros((0, 2), np.float32), kind, frozen=True),
    }
    assert_same(trip(tree), tree)
    assert_same(trip(tree, like=jax.tree.map(lambda p: jnp.zeros(p.shape), tree, is_leaf=hp.is_param)), tree)


def test_raw_numbers_survive_where_the_constraint_saturates(trip):
    saturated = hp.Param(jnp.full(2, 0.5), constraint=hp.constraints.interval(0, 1)).replace(raw=[40.0, 50.0])
    equal(saturated.value, [1, 1])
    equal(trip(saturated).raw, [40, 50])


@pytest.mark.parametrize(("kind", "axis"), [("array", 0), ("array", 2), ("hijax", 0), ("compact", 0)])
def test_an_ensemble_made_by_vmap_keeps_its_static_mask(trip, kind, axis):
    ensemble = jax.vmap(lambda x: make(x * VALUE, kind, mask=[T, F]), out_axes=axis)(jnp.arange(3.0))
    members_first = jax.vmap(lambda member: member, in_axes=axis)  # a static mask lines up with the last axes
    assert_same(members_first(trip(ensemble)), members_first(ensemble))


@both_routes
def test_every_dtype_comes_back_bit_for_bit(trip):
    def array(name):
        dtype = np.dtype(getattr(jnp, name))
        return jax.device_put(np.array([[1, 0, 1], [0, 1, 1]]).astype(dtype))

    odd_bits = np.array([0x7FC01234, 0x80000000, 0x00000001, 0xFF800000], np.uint32).view(np.float32)
    tree = {name: hp.Param(array(name), frozen=True) for name in FLOATS} | {name: array(name) for name in OTHERS}
    tree["nan, -0, subnormal, -inf"] = hp.Param(odd_bits)
    assert_same(trip(tree), tree)
    assert_same(trip(tree, like=tree), tree)


def test_64_bit_arrays_come_back_with_x64(trip, x64):
    tree = [hp.Param(np.array([1 / 3])), hp.Param(np.array([1 / 3 + 2j])), jnp.array(2**40), hp.Param(1j / 3)]
    assert_same(trip(tree), tree)


def test_64_bit_arrays_are_never_narrowed(path):
    with jax.enable_x64():
        hp.save(path, {"w": hp.Param(np.array([1 / 3])), "n": jnp.array([2**40])})
    with pytest.raises(ValueError, match=r"'w': .*float64.*jax_enable_x64.*\n.*'n': .*int64"):
        hp.load(path)
    with pytest.raises(ValueError, match=r"'w': float64\[1\] in the checkpoint, float32\[1\] in `like`"):
        hp.load(path, like={"w": jnp.zeros(1), "n": jnp.zeros(1, int)})


@both_routes
def test_scalars_keys_and_empty_things_keep_their_types(trip):
    tree = {
        "python": [True, 3, -(2**70), 0.1, float("nan"), -0.0, 1 + 2j, "text", None],
        "numpy": (np.float64(1 / 3), np.array(2**40), np.array([1j / 3]), np.bool_(False)),
        "weak": [jnp.asarray(0.5), jnp.full(2, 3)],
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg")), jax.random.PRNGKey(3)],
        "empty": [{}, (), [], jnp.zeros((2, 0)), np.zeros(0, bool), jax.random.split(jax.random.key(0), 0)],
    }
    assert_same(trip(tree), tree)
    assert_same(trip(tree, like=tree), tree)


@pytest.mark.parametrize("tree", [None, {}, 1.5, hp.Param(VALUE, frozen=True)], ids=repr)
def test_the_smallest_trees(trip, tree):
    assert_same(trip(tree), tree)


def test_a_step_count_may_be_a_number_or_an_array(trip):
    assert facts(trip({"step": jnp.int32(7)}, like={"step": 0})["step"]) == facts(jnp.int32(7))
    assert trip({"step": 7}, like={"step": jnp.int32(0)})["step"] == 7


@both_routes
def test_no_two_keys_are_confused(trip):
    keys = ["a/b", "a.b", "a/b#2", "a:mask", "", "value", "__metadata__", "hijax_params+manifest", "%2E", "权重", "🙂"]
    keys += ["\ud800", "\n\0", 0, "0", None, 1.5, (1, "x")]
    tree = {key: np.array([i]) for i, key in enumerate(keys)}
    tree |= {"a": {"b": np.array([-1])}, "w": hp.Param(VALUE, mask=[T, F]), "w:mask": np.array([-2])}
    backwards = dict(reversed(tree.items()))
    for loaded, order in [(trip(tree), tree), (trip(tree, like=backwards), backwards)]:
        assert list(loaded) == list(order)
        assert_same([loaded[key] for key in tree], list(tree.values()))


Pair = collections.namedtuple("Pair", "w b")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object
    b: object


class Mode(enum.IntEnum):
    TRAIN, EVAL = 0, 1


@pytest.mark.parametrize("make_node", [Pair, Layer, collections.OrderedDict])
def test_other_containers_need_like(trip, make_node):
    tree = {"layer": make_node(w=hp.Param(VALUE, frozen=True), b=jnp.ones(2))}
    with pytest.raises(ValueError, match=f"'layer': .*{make_node.__name__} needs like="):
        trip(tree)
    assert_same(trip(tree, like={"layer": make_node(w=jnp.zeros((2, 2)), b=jnp.zeros(2))}), tree)
    assert trip(tree, like={"layer": {"w": VALUE, "b": jnp.zeros(2)}})["layer"]["w"].frozen


def test_functions_come_from_like(trip):
    assert trip([jax.nn.relu, Mode.EVAL], like=[jnp.tanh, Mode.EVAL]) == [jnp.tanh, Mode.EVAL]
    with pytest.raises(ValueError, match="'0': a checkpoint holds no code"):
        trip([jax.nn.relu])
    with pytest.raises(ValueError, match="'0': Mode.EVAL in the checkpoint, Mode.TRAIN in `like`"):
        trip([Mode.EVAL], like=[Mode.TRAIN])


@pytest.mark.parametrize(
    "option", [{"hook": halve}, {"constraint": hp.constraints.custom(jnp.exp, jnp.log)}], ids=["hook", "constraint"]
)
def test_your_own_hook_or_constraint_comes_from_like(trip, option):
    tree = {"layer": {"w": hp.Param(VALUE, frozen=True, **option)}}
    assert_same(trip(tree, like=hp.wrap({"layer": {"w": jnp.ones((2, 2))}}, **option)), tree)
    built_in = hp.Param(VALUE, hook=hp.hooks.scale(2), constraint=hp.constraints.positive())
    for like in (None, {"layer": {"w": VALUE}}, {"layer": {"w": built_in}}):
        with pytest.raises(ValueError, match=f"'layer/w': it was saved with your own {next(iter(option))}"):
            trip(tree, like)


def test_another_constraint_in_like_is_noticed(trip):
    saved = {"w": hp.Param(VALUE, constraint=hp.constraints.custom(jnp.exp, jnp.log))}
    with pytest.raises(ValueError, match="'w'.*does not give the value that was saved"):
        trip(saved, like={"w": hp.Param(VALUE, constraint=hp.constraints.custom(jnp.sinh, jnp.arcsinh))})


def test_a_disagreement_lists_every_path(path):
    hp.save(path, {"shape": jnp.ones(2), "dtype": jnp.ones(2), "old": {"w": 1.0}, "leaf": 1.0, "fine": 1.0, "s": "x"})
    like = {"shape": jnp.ones(3), "dtype": jnp.ones(2, "bfloat16"), "new": [1.0], "leaf": {"w": 1.0}, "fine": 0.0}
    with pytest.raises(ValueError, match="model.safetensors") as caught:
        hp.load(path, like=like | {"s": 1.0})
    assert str(caught.value).splitlines()[1:] == [
        "  'shape': float32[2] in the checkpoint, float32[3] in `like`",
        "  'dtype': float32[2] in the checkpoint, bfloat16[2] in `like`",
        "  'new/0': only in `like`",
        "  'leaf': only in the checkpoint",
        "  'leaf/w': only in `like`",
        "  's': a value of type str in the checkpoint, a value of type float in `like`",
        "  'old/w': only in the checkpoint",
    ]


class Model:
    def __init__(self):
        self.w = hp.Param(VALUE)

    def __call__(self, x):
        return self.w @ x


class Stack(Model):
    def __init__(self):
        self.layers = [Model()]


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (Stack(), "a Stack cannot be saved"),
        (Model(), "a Model cannot be saved"),
        (functools.partial(Model()), "would be left out.*jax.tree_util.Partial"),
        (functools.partial(jnp.dot, b=VALUE), "would be left out"),
        (Stack().__call__, "would be left out"),
        (jax.jit(Model()), "would be left out"),
        ((lambda model: lambda x: model(x))(Model()), "would be left out"),
        ({1, 2}, "a set cannot be saved"),
        (np.array(["text"]), "dtype <U4"),
        (np.ma.masked_array([1.0]), "lose its mask"),
        (jax.ShapeDtypeStruct((2,), "float32"), "only a shape"),
        (hp.Param(jax.ShapeDtypeStruct((2,), "float32")), "only a shape"),
        (jax.tree.map(lambda _: None, hp.Param(VALUE)), "no floating-point array"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_saved_is_refused_by_path(path, leaf, message):
    with pytest.raises(TypeError, match=f"'a/0'.*{message}"):
        hp.save(path, {"a": [leaf]})
    assert list(path.parent.iterdir()) == []


def test_a_function_with_settings_or_a_constant_is_still_code(trip):
    table = jnp.ones(2)
    tree = [functools.partial(jax.nn.gelu, approximate=False), lambda x: x * table, jax.nn.initializers.he_normal()]
    assert trip(tree, like=tree) == tree


def test_bounds_come_back(trip):
    tree = [hp.Param(VALUE, bounds=(0.1, None)), make(VALUE, "ref", bounds=([0, 1 / 3], 4), mask=[T, F])]
    loaded = trip(tree)
    equal(loaded[0].bounds, (0.1, np.inf))
    equal(loaded[1].bounds, ([0, 1 / 3], [4, 4]))
    assert_same(loaded, tree)
    with pytest.raises(ValueError, match="'1'.*its bounds cannot change"):
        trip(tree, like=[VALUE, make(VALUE, "ref")])


def test_many_small_arrays_of_one_shape_come_back_alike(trip):
    tree = [hp.Param(np.array([i, np.nan, -0.0], "f4")) for i in range(120)]
    loaded = trip(tree)
    assert_same(loaded, tree)
    assert not any(param.raw.committed for param in loaded)


def test_mistaken_calls_say_what_to_do(path):
    with pytest.raises(TypeError, match="name comes first"):
        hp.save({"w": 1.0}, path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: hp.save(path, {"w": w}))(hp.Param(VALUE))
    donated = jnp.ones(2)
    donated.delete()
    with pytest.raises(ValueError, match="'w'.*donated"):
        hp.save(path, {"w": donated})
    with pytest.raises(ValueError, match="the whole dict that hp.to_state returned"):
        hp.from_state({"w": jnp.ones(2)})


@pytest.mark.parametrize("kind", ["array", "ref"])
def test_a_param_in_two_places_stays_one(trip, kind):
    tied = make(VALUE, kind)
    for like in (None, {"in": VALUE, "out": [VALUE], "twin": VALUE}):
        loaded = trip({"in": tied, "out": [tied], "twin": tied.copy()}, like)
        assert loaded["in"] is loaded["out"][0]
        assert loaded["in"] is not loaded["twin"]


def test_one_template_may_stand_for_two_trees(trip):
    like = hp.Param(VALUE)
    loaded = trip({"params": hp.Param(VALUE), "average": hp.Param(2 * VALUE)}, like={"params": like, "average": like})
    equal(loaded["params"].value, VALUE)
    equal(loaded["average"].value, 2 * VALUE)


def test_two_views_of_one_ref_share_the_value_and_the_flag_and_not_the_hook(trip):
    w = make(VALUE, "ref")
    w, view = trip([w, w.replace(hook=hp.hooks.scale(2))])
    w.value, w.frozen = 7.0, True
    equal(view.value, np.full((2, 2), 7))
    assert (view.frozen, w.hook, view.hook) == (True, None, hp.hooks.scale(2))


class Tagged(hp.Param):
    def __init__(self, value, tag, **options):
        super().__init__(value, **options)
        self.tag = tag


def test_a_subclass_comes_from_like_and_is_not_dropped_without_one(trip):
    tree = {"w": Tagged(VALUE, "saved", frozen=True)}
    loaded = trip(tree, like={"w": Tagged(0 * VALUE, "like")})["w"]
    assert (type(loaded), loaded.tag, loaded.frozen) == (Tagged, "like", True)
    assert type(trip(tree, like={"w": hp.Param(VALUE)})["w"]) is hp.Param
    for like in (None, {"w": VALUE}):
        with pytest.raises(ValueError, match="'w': .*this Tagged needs like="):
            trip(tree, like)


def test_a_gradient_has_no_dynamic_mask_and_a_lost_one_is_not_saved(trip):
    w = make(VALUE, "dynamic", mask=[T, F])
    gradient = jax.grad(jnp.sum)(w)
    equal(jax.tree.leaves(trip(gradient)), jax.tree.leaves(gradient))
    with pytest.raises(ValueError, match="'w'.*dynamic mask of this Param is lost"):
        trip({"w": jax.tree.map(lambda x: 2 * x, w)})


def test_a_pruned_param_still_notices_that_its_zeros_have_moved(trip):
    loaded = trip(hp.pruning.apply(hp.Param(VALUE), [[T, F], [T, T]]))
    with pytest.raises(ValueError, match="zeros of this pruned Param"):
        hp.unwrap(jax.tree.map(jnp.flip, loaded))


@pytest.mark.parametrize("saved_as", ["ref", "array"])
def test_a_jitted_closure_sees_ref_params_loaded_in_place(trip, saved_as):
    w, count = make([0.0, 0.0], "ref", frozen=True), jax.new_ref(jnp.int32(0))
    trainer = hp.Trainer(optax.sgd(0.5), w)
    train = jax.jit(lambda: trainer.step(lambda: w.sum()) + count[...])
    assert train() == 0
    loaded = trip([make([1.0, 2.0], saved_as, mask=[T, F]), jax.new_ref(jnp.int32(10))], like=[w, count])
    assert loaded[0] is w and loaded[1] is count
    assert train() == 13
    equal(w.value, [0.5, 2])


def test_a_failed_load_leaves_ref_params_as_they_were(trip):
    exp, sinh = hp.constraints.custom(jnp.exp, jnp.log), hp.constraints.custom(jnp.sinh, jnp.arcsinh)
    first, saved = make([1.0, 2.0], "ref"), make([5.0, 6.0], frozen=True)
    for second, its_like, message in [
        (make([5.0, 6.0], hook=hp.hooks.scale(2)), make([1.0, 2.0], "ref"), "its hook cannot change"),
        (make([5.0, 6.0]), first, "two separate values"),
        (make(VALUE, constraint=exp), make(VALUE, constraint=sinh), "does not give the value"),
    ]:
        with pytest.raises(ValueError, match=f"'1'.*{message}"):
            trip([saved, second], like=[first, its_like])
        assert facts(first) == facts(make([1.0, 2.0], "ref"))


@pytest.mark.parametrize("kind", KINDS)
def test_like_may_be_abstract(trip, kind):
    def init():
        return {"w": make(VALUE, kind, mask=[T, F]), "key": jax.random.key(0), "n": jnp.int32(1)}

    assert_same(trip(init(), like=jax.eval_shape(init)), init())


def rows(axis_type=AxisType.Auto):
    return NamedSharding(jax.make_mesh((2,), ("x",), (axis_type,)), PartitionSpec("x"))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_loaded_arrays_take_the_sharding_of_like(trip, kind):
    saved = make(jax.device_put(VALUE, NamedSharding(rows().mesh, PartitionSpec(None, "x"))), kind, mask=[[T], [F]])
    abstract = jax.ShapeDtypeStruct((2, 2), "float32", sharding=rows())
    for like in (abstract, make(jax.device_put(0 * VALUE, rows()), kind)):
        loaded = trip(saved, like)
        assert facts(loaded.raw) == facts(saved.raw)
        equal(loaded.trainable, [[T, T], [F, F]])
        assert loaded.raw.sharding.is_equivalent_to(rows(), 2)
        if kind == "dynamic":
            assert loaded.mask.sharding.is_equivalent_to(rows(), 2)


@both_routes
def test_eval_shape_under_an_explicit_mesh_gives_its_sharding(trip):
    sharding = rows(AxisType.Explicit)
    with jax.set_mesh(sharding.mesh):
        like = jax.eval_shape(lambda: jnp.zeros((2, 2), out_sharding=sharding.spec))
        assert trip(hp.Param(VALUE), like).sharding.is_equivalent_to(sharding, 2)


def test_loaded_arrays_follow_the_computation_and_may_be_donated(path):
    hp.save(path, hp.Param(VALUE))
    loaded = hp.load(path, like=jnp.zeros((2, 2)))
    close(loaded + jax.device_put(VALUE, rows()), 2 * VALUE)
    equal(jax.jit(lambda p: p.replace(value=p + 1), donate_argnums=0)(loaded).value, VALUE + 1)


def test_a_state_shares_no_numpy_array_with_either_tree():
    tree = {"x": np.zeros(2)}
    state = hp.to_state(tree)
    tree["x"] += 1
    hp.from_state(state)["x"] += 2
    equal(hp.from_state(state)["x"], [0, 0])
