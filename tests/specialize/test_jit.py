"""`hp.jit` has the results of `jax.jit`, and neither copies nor consumes an array that comes back unchanged."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import ALL_KINDS, close, equal, make
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from specialize_helpers import adapted, assert_trees_close, compact, normal, quantized

import hijax_params as hp
import hijax_params.nnx as hpx

X = normal(3, 8)


def loss(params, x):
    return jnp.sum(jnp.tanh(x @ params["base"] @ params["head"]))


def frozen_base(dtype=np.float32):
    return {"base": hp.Param(normal(8, 16, dtype=dtype), frozen=True), "head": normal(16, 2)}


def step_with(tx):
    def step(params, state, x):
        updates, state = tx.update(jax.grad(hp.specialize(loss))(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return step


def handed_back(result, arguments):
    """How many bytes of `result` are arrays of `arguments` themselves."""
    given = set(map(id, jax.tree.leaves(arguments)))
    return sum(leaf.nbytes for leaf in jax.tree.leaves(result) if id(leaf) in given)


BASES = {
    "frozen": lambda: hp.Param(normal(8, 16), frozen=True),
    "bfloat16 with an adapter": lambda: adapted(normal(8, 16, dtype=jnp.bfloat16)),
    "quantized with an adapter": lambda: adapted(quantized(normal(8, 16))),
    "compact": lambda: compact(normal(8, 16), [1]),
}


@pytest.mark.parametrize("kind", BASES)
def test_a_step_neither_writes_nor_consumes_what_is_frozen(kind):
    params, tx = {"base": BASES[kind](), "head": normal(16, 2)}, hp.optimizer(optax.adam(0.1))
    state, step = tx.init(params), hp.jit(step_with(tx), donate_argnums=(0, 1))
    expected = jax.jit(step_with(tx))(params, state, X)
    trains = sum(leaf.nbytes for leaf in jax.tree.leaves(state.inner[0].mu))
    frozen = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) - trains
    result = step(params, state, X)
    assert_trees_close(result, expected, 1e-6)
    assert handed_back(result, params) == frozen >= 128
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(params) if not leaf.is_deleted()) == frozen
    written = step.lower(*result, X).out_info
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(written)) == 3 * trains + 4


def test_accumulation_and_the_gradients_norm_need_nothing_of_the_size_of_the_base():
    params = {"base": adapted(quantized(normal(256, 256), 32)), "unused": quantized(normal(1024, 1024), 32)}
    tx, x = hp.optimizer(optax.MultiSteps(optax.adam(0.1), 2)), normal(2, 256)

    def step(params, state):
        grads = jax.grad(hp.specialize(lambda p: jnp.sum(x @ p["base"])))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(hp.partition(grads)[0])

    compiled = hp.jit(step).lower(params, tx.init(params)).compile()
    memory, (a, b) = compiled.memory_analysis(), (np.asarray(params["base"].parts[name]) for name in "ab")
    assert memory.output_size_in_bytes < 256 * 256 / 2
    assert memory.temp_size_in_bytes < 1024 * 1024 / 2
    dense = 1.5 * np.outer(x.sum(0), np.ones(256))
    expected = np.hypot(np.linalg.norm(dense @ b.T), np.linalg.norm(a.T @ dense))
    close(compiled(params, tx.init(params))[2], expected, 1e-4)


def scanned(step):
    return lambda *carry: jax.lax.scan(lambda carry, x: (step(*carry, x), None), carry[:2], jnp.stack([carry[2]] * 2))[
        0
    ]


def looped(step):
    return lambda *carry: jax.lax.fori_loop(0, carry[2].argmax() % 2 + 1, lambda _, c: step(*c, carry[2]), carry[:2])


def skipping(step):
    def guarded(params, state, x):
        keep = functools.partial(jnp.where, jnp.isfinite(x).all())
        return jax.tree.map(keep, step(params, state, x), (params, state))

    return guarded


STEPS = {
    "stock SGD": (optax.sgd(0.1), lambda step: step),
    "apply_if_finite": (optax.apply_if_finite(hp.optimizer(optax.sgd(0.1)), 3), lambda step: step),
    "scan": (hp.optimizer(optax.sgd(0.1)), scanned),
    "while": (hp.optimizer(optax.sgd(0.1)), looped),
    "where": (hp.optimizer(optax.sgd(0.1)), skipping),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_frozen_leaf_is_found_in_any_kind_of_step(kind):
    (tx, wrap), params = STEPS[kind], frozen_base()
    step, state = wrap(step_with(tx)), tx.init(params)
    result = hp.jit(step)(params, state, X)
    assert result[0]["base"].raw is params["base"].raw
    assert_trees_close(result, jax.jit(step)(params, state, X), 1e-6)


CHANGES = {
    "an assignment": lambda x, y: 0.9 * x + 0.1,
    "stock weight decay": lambda x, y: x - 0.1 * (jnp.zeros_like(x) + 0.5 * x),
    "zero times a number that may be NaN": lambda x, y: x + jnp.zeros_like(x) * (y / 0),
    "zero times infinity": lambda x, y: x + jnp.zeros_like(x) * np.inf,
    "zero times a number that overflows": lambda x, y: x + 0 * jnp.full(x.shape, 1e30).astype(jnp.float16),
    "zero minus it": lambda x, y: jnp.zeros_like(x) - x,
    "a rounding": lambda x, y: x.astype(jnp.int32).astype(x.dtype),
    "another dtype": lambda x, y: x.astype(jnp.bfloat16),
    "a transpose of the same shape": lambda x, y: x.T,
    "the other argument, sometimes": lambda x, y: jnp.where(y > 0, x, y),
    "the constant choice": lambda x, y: jnp.where(False, x, x + 1),
    "one branch": lambda x, y: jax.lax.cond(y.sum() > 1e9, lambda: x, lambda: y),
    "a loop that swaps": lambda x, y: jax.lax.fori_loop(0, 3, lambda _, c: c[::-1], (x, y))[0],
    "a step that is zero at first": lambda x, y: jax.lax.fori_loop(
        0, 2, lambda _, c: (c[0] + c[1], c[1] + 1), (x, jnp.zeros_like(x))
    )[0],
}


def test_what_a_function_changes_comes_back_changed():
    def changes(frozen, y):
        return {name: hp.Param(change(frozen[name].value, y), frozen=True) for name, change in CHANGES.items()}

    args = {name: hp.Param(normal(4, 4), frozen=True) for name in CHANGES}, normal(4, 4, seed=1)
    result = hp.jit(changes)(*args)
    assert not handed_back(result, args)
    assert_trees_close(result, jax.jit(changes)(*args), 0)


def test_the_result_shares_nothing_that_can_be_assigned_to():
    params = {"frozen": hp.Param(jnp.ones(2), frozen=True), "numpy": np.ones(2), "scalar": 2.0}
    result = hp.jit(lambda tree: tree)(params)
    result["frozen"].frozen, params["numpy"][0] = False, 5
    assert params["frozen"].frozen
    equal(result["numpy"], [1, 1])
    assert jax.tree.map(jax.typeof, hp.unwrap(result)) == jax.tree.map(
        jax.typeof, hp.unwrap(jax.jit(lambda t: t)(params))
    )
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))


def test_one_argument_that_is_returned_twice_can_be_donated_twice():
    pair = hp.jit(lambda x: (x, x))(jnp.ones(2))
    equal(jax.jit(lambda a, b: (a + 1, b + 2), donate_argnums=(0, 1))(*pair), [[2, 2], [3, 3]])


def test_an_array_that_is_both_donated_and_handed_back_is_refused_and_kept():
    x = jnp.ones(2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="donate"):
        hp.jit(lambda start, now: (start, now + 1), donate_argnums=1)(x, x)
    equal(x, [1, 1])


def test_it_traces_once_for_each_type_and_follows_what_is_unchanged():
    traces = []

    @hp.jit(donate_argnums=0)
    def to_half(x):
        traces.append(x.dtype)
        return x.astype(jnp.bfloat16) if x.size > 1 else x + 1

    for _ in range(2):
        half, single = jnp.ones(2, jnp.bfloat16), jnp.ones(1, jnp.bfloat16)
        assert to_half(half) is half
        equal(to_half(single), [2])
        assert single.is_deleted()
        assert not half.is_deleted()
    assert len(traces) == 2


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "factor"}, {"static_argnums": [1]}])
def test_static_arguments_are_as_in_jax(options):
    scaled = hp.jit(lambda x, factor: (x, x * factor if isinstance(factor, int) else -x), **options)
    x = jnp.ones(2)
    assert [float(y[0]) for _, y in (scaled(x, 2), scaled(x, factor=3), scaled(x, 2.0), scaled(x, "a"))] == [
        2,
        3,
        -1,
        -1,
    ]
    assert scaled.lower(x, 2).compile()(x)[0] is x
    with pytest.raises(ValueError, match="hashable"):
        scaled(x, [2])


def test_a_derivative_around_it_obeys_the_rules_inside():
    read = hp.jit(lambda x, y: (hp.Param(x, frozen=True).value, jax.lax.stop_gradient(y)))
    equal(jax.grad(lambda x: sum(read(x, 2 * x)) + 3 * x)(1.0), 3)
    equal(jax.vmap(read, (0, None))(jnp.arange(2.0), 5.0), [[0, 1], [5, 5]])
    constant = jnp.ones(())
    equal(jax.grad(lambda x: sum(hp.jit(lambda y, z: (z, x * y))(3 * constant, constant)))(1.0), 3)


@pytest.mark.parametrize("kind", [kind for kind in ALL_KINDS if kind != "ref"])
def test_every_storage_goes_through(kind):
    params = {"base": make(normal(8, 16), kind, mask=np.arange(8)[:, None] > 1, frozen=True), "head": normal(16, 2)}
    tx = hp.optimizer(optax.sgd(0.1))
    step = hp.jit(step_with(tx), donate_argnums=0)
    new, _ = step(params, tx.init(params), X)
    assert (new["base"].storage, new["base"].frozen) == (params["base"].storage, True)
    equal(new["base"].mask, params["base"].mask)
    equal(new["base"].value, params["base"].value)


def test_refs_keys_and_effects_pass():
    counter, key = hp.Param(0.0, storage="ref"), jax.random.key(1)

    @hp.jit
    def count(counter, key):
        counter.value += 1
        return key

    assert count(counter, key) is key is count(counter, key)
    equal(counter.value, 2)


def test_a_node_is_only_ever_rebuilt_around_arrays():
    @jax.tree_util.register_pytree_node_class
    class Checked:
        def __init__(self, x):
            self.x = x.reshape(-1)

        def tree_flatten(self):
            return [self.x], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    double = hp.jit(lambda node, key: (Checked(2 * node.x), jax.random.split(key)[0]), donate_argnames="node")
    node, key = Checked(jnp.ones(2)), jax.random.key(0)
    for _ in range(3):
        node, key = double(node, key)
    equal(node.x, [8, 8])
    assert key == functools.reduce(lambda key, _: jax.random.split(key)[0], range(3), jax.random.key(0))


def test_without_jit_the_function_runs_as_it_is():
    class Model:
        @hp.jit(static_argnums=0)
        def sign(self, x):
            """Branches in Python."""
            return 1 if x > 0 else -1

    with jax.disable_jit():
        assert (Model().sign(-2.0), Model.sign.__doc__) == (-1, "Branches in Python.")


def test_it_compiles_ahead_of_time():
    params, tx = frozen_base(), hp.optimizer(optax.sgd(0.1))
    step, args = hp.jit(step_with(tx)), (params, tx.init(params), X)
    shapes = jax.eval_shape(lambda: args)
    compiled = step.trace(*shapes).lower().compile()
    assert compiled.memory_analysis().output_size_in_bytes < params["base"].raw.nbytes
    assert_trees_close(compiled(*args), step(*args), 0)
    assert jax.tree.structure(step.eval_shape(*shapes)) == jax.tree.structure(args[:2])
    with pytest.raises(TypeError, match="compile it again if a flag"):
        compiled(hp.unfreeze(params), *args[1:])
    with pytest.raises(TypeError, match=r"Export jax\.jit"):
        jax.export.export(step)(*args)


def test_flaxs_train_state():
    state = TrainState.create(apply_fn=loss, params=frozen_base(), tx=hp.optimizer(optax.sgd(0.1)))

    def step(state):
        return state.apply_gradients(grads=jax.grad(state.apply_fn)(state.params, X))

    new = hp.jit(step)(state)
    assert new.params["base"].raw is state.params["base"].raw
    assert_trees_close(new, jax.jit(step)(state), 1e-6)


def test_haiku():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 1])(x).sum()))
    params, tx = hp.freeze(jax.jit(model.init)(jax.random.key(0), X), "*linear_0/*"), hp.optimizer(optax.sgd(0.1))

    def step(params):
        return optax.apply_updates(params, tx.update(jax.grad(hp.specialize(model.apply))(params, X), state, params)[0])

    state = tx.init(params)
    assert handed_back(hp.jit(step)(params), params) == (8 * 4 + 4) * 4


def test_an_nnx_model_that_is_returned_keeps_its_base_and_changes_its_statistics():
    rngs = nnx.Rngs(0)
    model = hp.freeze(nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)), "*/kernel")
    optimizer = hpx.Optimizer(model, optax.sgd(0.1))

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 3))(model))
        return model, optimizer

    result = hp.jit(step)(model, optimizer)
    assert handed_back(result, model) == 8 * 4 * 4
    close(result[0].layers[1].mean[...], 0.01 * model.layers[0](X).mean(0))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_leaves_come_back_where_jax_puts_them(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    split, whole = NamedSharding(mesh, P(None, "x")), NamedSharding(mesh, P())
    tree = {"base": hp.Param(jax.device_put(normal(8, 16), split), frozen=True), "loose": normal(2, 2)}

    def step(tree, x):
        return tree, 2 * x

    x = jax.device_put(normal(2, 2), whole)
    assert hp.jit(step)(tree, x)[0]["base"].raw is tree["base"].raw
    for options in [{}, {"in_shardings": [split, None]}, {"out_shardings": ({"base": whole, "loose": split}, None)}]:
        ours, theirs = (jax.tree.leaves(jit(step, **options)(tree, x)) for jit in (hp.jit, jax.jit))
        assert_trees_close(ours, theirs, 0)
        assert all(a.sharding.is_equivalent_to(b.sharding, 2) for a, b in zip(ours, theirs, strict=True)), options


def test_a_step_inside_shard_map():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    x = jax.device_put(normal(2, 2), NamedSharding(mesh, P("x")))
    same = jax.shard_map(lambda x: x, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert hp.jit(same)(x) is x
    first_twice = jax.shard_map(lambda x, y: x, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    equal(hp.jit(first_twice)(x, x), np.tile(x, (2, 1)))


def test_a_position_may_be_a_numpy_integer():
    assert hp.jit(lambda x, count: x * len(range(count)), static_argnums=np.int64(1))(2.0, 3) == 6
