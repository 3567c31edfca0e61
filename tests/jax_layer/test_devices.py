"""Eight devices: results equal NumPy's, all that has a parameter's shape stays sharded, and nothing is gathered."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, equal, make, step
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hijax_params as hp
from hijax_params import pruning

RNG = np.random.default_rng(0)
W = RNG.normal(size=(16, 8)).astype(np.float32)
MASK = RNG.random((16, 8)) < 0.4
ROWS = np.isin(np.arange(16), [1, 6, 7, 13])[:, None]
SPEC, BLOCK = P("x", "y"), (4, 4)
TX = hp.optimizer(optax.sgd(0.1, momentum=0.5))


def mesh_of(axis_type=AxisType.Auto):
    return jax.make_mesh((4, 2), ("x", "y"), axis_types=(axis_type,) * 2)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def put(request):
    """Puts an array on a 4x2 mesh."""
    mesh = mesh_of(request.param)
    with jax.set_mesh(mesh) if request.param == AxisType.Explicit else contextlib.nullcontext():
        yield lambda x, spec=SPEC: jax.device_put(x, NamedSharding(mesh, spec))


def assert_sharded(tree):
    whole = [x[...] if isinstance(x, jax.Ref) else jnp.asarray(x) for x in jax.tree.leaves(tree) if x.shape == W.shape]
    assert {x.sharding.shard_shape(W.shape) for x in whole} == {BLOCK}


def largest_exchange(compiled):
    """The most numbers in one array that a collective of the compiled program produces."""
    results = re.findall(
        r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)[a-z-]*\(", compiled.as_text()
    )
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return max((np.prod([int(size) for size in shape.split(",") if size]) for shape in shapes), default=0)


def run_compiled(function, *args):
    """The result, and its `largest_exchange`."""
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), largest_exchange(compiled)


def loss(params):
    return jnp.sum(params["w"] ** 2) / 2


def train(params, state):
    return step(TX, params, state, jax.grad(loss)(params))


def prune(tree, sparsity=None, **options):
    return pruning.apply(tree, pruning.magnitude(tree, sparsity, **options))


def test_a_gather_would_be_noticed():
    mesh = mesh_of()
    w = jax.device_put(W, NamedSharding(mesh, SPEC))
    assert run_compiled(lambda w: jnp.sort(w.ravel()), w)[1] == W.size


def test_four_ones_on_two_devices():
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2]), P("x"))
    tx, p = hp.optimizer(optax.sgd(0.1)), hp.Param(jax.device_put(np.ones(4, "f"), sharding), mask=[F, T, F, T])
    p, _ = jax.jit(lambda p: step(tx, p, tx.init(p), jax.grad(jnp.sum)(p)))(p)
    close(p.value, [1, 0.9, 1, 0.9])
    assert p.sharding.is_equivalent_to(sharding, 1)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_setting_rules_keeps_the_sharding(put, kind):
    tree = hp.freeze(hp.wrap({"w": put(W)}, mask=MASK, **ALL_KINDS[kind]))
    tree["w"].mask = ~MASK
    assert_sharded(tree)
    equal(tree["w"].value, W)
    assert hp.summary(hp.unfreeze(tree)).held == MASK.sum()


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_keeps_the_sharding_and_gathers_nothing(put, kind):
    def start(w):
        params = {"w": make(w, kind, mask=MASK)}
        return params, TX.init(params)

    params, state = jax.jit(start)(put(W))
    assert_sharded((params, state))
    (params, state), exchanged = run_compiled(train, params, state)
    assert_sharded((params, state))
    close(params["w"].value, W * np.where(MASK, 0.9, 1))
    # The trainable leaf of compact storage is whole on each device, so its gradient is summed over them.
    assert exchanged == (MASK.sum() if kind == "compact" else 0)


def test_the_state_of_a_released_leaf_is_sharded(put):
    params = {"w": hp.Param(put(W), mask=MASK)}
    assert_sharded(jax.jit(TX.adapt)(TX.init(hp.freeze(params)), params))


def test_a_trainer_keeps_the_sharding_and_gathers_nothing(put):
    params = {"w": make(put(W), "ref", mask=MASK)}
    trainer = hp.Trainer(optax.adam(0.1), params)
    _, exchanged = run_compiled(lambda: trainer.step(lambda: loss(params)))
    assert exchanged == 1
    assert_sharded((params, trainer.state))
    close(params["w"].value, W - 0.1 * np.sign(W) * MASK, 1e-4)


def test_a_compact_lookup_exchanges_only_the_rows_that_it_reads(put):
    ids, table = np.array([1, 2, 13, 1]), make(put(W), "compact", mask=ROWS)
    gradient, exchanged = run_compiled(jax.grad(lambda p, ids: jnp.sum(p[ids] ** 2)), table, put(ids, P("x")))
    close(gradient.raw, 2 * W * ROWS * np.bincount(ids, minlength=16)[:, None])
    assert exchanged <= len(ids) * 8


@pytest.mark.parametrize("pattern", [None, pruning.n_of_m(2, 4), pruning.rows()], ids=["entries", "2:4", "rows"])
def test_pruning_keeps_the_sharding_and_exchanges_only_counts(put, pattern):
    w = np.round(W * 2)  # ties, across devices
    tree, exchanged = run_compiled(lambda w, s: prune({"w": w}, s, pattern=pattern), put(w), 0.5)
    assert_sharded(tree)
    assert exchanged <= (16 if pattern == pruning.rows() else 1)
    scores = abs(w).mean(1) if pattern == pruning.rows() else abs(w).reshape(-1, 4 if pattern else w.size)
    order = np.argsort(np.argsort(scores, kind="stable"))
    equal(tree["w"].mask, np.broadcast_to((order >= order.shape[-1] // 2).reshape(16, -1), w.shape))
    assert hp.summary(tree).pruned == 64


def test_random_pruning_and_regrowth_gather_nothing(put):
    def thin(tree):
        tree = pruning.apply(tree, pruning.random(tree, 0.5, key=jax.random.key(0)))
        return pruning.regrow(tree, 0.5, gradients=pruning.dense_gradient(loss, tree))

    tree, exchanged = run_compiled(thin, {"w": put(W)})
    assert_sharded(tree)
    assert exchanged == 1
    assert np.sum(np.asarray(tree["w"].mask)) == 64


def test_a_bad_traced_sparsity_raises_on_every_device():
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="at 'w': the sparsity is 50.0"):
        jax.block_until_ready(jax.jit(prune)({"w": jax.device_put(W, NamedSharding(mesh_of(), SPEC))}, 50.0))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()  # or JAX reports the failure again later


# shard_map


def mapped(function, in_specs, out_specs, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh_of(), in_specs=in_specs, out_specs=out_specs, **options))


@pytest.mark.parametrize(
    ("kind", "mask", "spec"),
    [
        ("array", MASK, SPEC),
        ("array", MASK, P("y", "x")),
        ("array", ROWS, P("x")),
        ("dynamic", MASK, P(("x", "y"))),
        ("hijax", MASK, SPEC),
        ("compact", ROWS, P(None, "y")),
    ],
    ids=["static", "static-transposed", "static-rows", "dynamic", "hijax", "compact"],
)
def test_steps_inside_shard_map_keep_their_mask_and_their_momentum(kind, mask, spec):
    params = {"w": make(W, kind, mask=mask)}
    specs = (spec, jax.tree.map(lambda _: spec, TX.init(params)))
    params, _ = mapped(lambda *args: train(*train(*args)), specs, specs)(params, TX.init(params))
    close(params["w"].value, W * np.where(mask, 0.9 - 0.1 * (0.9 + 0.5), 1))


def test_the_optimizer_follows_new_rules_inside_shard_map():
    params = {"w": hp.Param(W), "b": hp.Param(W)}
    params, state = train(params, TX.init(params))
    params = hp.freeze(hp.wrap(params, "w", mask=MASK), "b")
    params, _ = mapped(train, SPEC, SPEC)(params, state)
    close(params["w"].value, W * np.where(MASK, 0.76, 0.9))


@pytest.mark.parametrize("kind", KINDS)
def test_a_data_parallel_gradient_is_masked(kind):
    def gradient(p, x):
        return jax.grad(lambda p: jax.lax.psum(jnp.sum(x @ p), "x"))(p)

    result = mapped(gradient, (P(), P("x")), P())(make(W, kind, mask=MASK), W.T)
    close(result.raw, W.sum(1, keepdims=True) * MASK)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gradient_through_shard_map_is_masked(check_vma):
    total = mapped(lambda params: jax.lax.psum(loss(params), ("x", "y")), SPEC, P(), check_vma=check_vma)
    close(jax.jit(jax.grad(total))({"w": hp.Param(W, mask=MASK)})["w"].raw, W * MASK)


@pytest.mark.parametrize(("kind", "mask", "spec"), [("array", MASK, P(("x", "y"))), ("compact", ROWS, P("x"))])
def test_a_split_that_a_static_mask_cannot_follow_is_refused(kind, mask, spec):
    with pytest.raises(ValueError, match="dynamic_mask=True"):
        mapped(jax.grad(loss), spec, spec)({"w": make(W, kind, mask=mask)})


@pytest.mark.parametrize("kind", ["array", "ref"])
def test_inside_shard_map_each_block_is_pruned_by_itself(kind):
    w = jax.device_put(W, NamedSharding(mesh_of(), SPEC))
    value = mapped(lambda p, s: prune(p, s).value, (SPEC, P()), SPEC)(make(w, kind, mask=~ROWS), 0.25)
    blocks = np.where(ROWS, np.inf, abs(W)).reshape(4, 4, 2, 4)
    fourth = np.sort(blocks.swapaxes(1, 2).reshape(4, 2, 16))[:, None, :, 3:4]
    equal(value, W * (blocks > fourth).reshape(W.shape))
