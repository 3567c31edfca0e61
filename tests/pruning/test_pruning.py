"""Which entries the criteria and patterns drop, and what `apply` does with the masks."""

import contextlib
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, F, T, close, equal, make

import hijax_params as hp
from hijax_params import pruning
from hijax_params.pruning._counts import share

# Few shapes, as each one is compiled.
W = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
V = np.array([5, -1, 9, 2, -8, 3, 7, -4, 6, 10], np.float32)


def without_lowest(scores, number):
    """The reference: a stable sort."""
    kept = np.ones(np.size(scores), bool)
    kept[np.argsort(np.ravel(scores), kind="stable")[:number]] = False
    return kept.reshape(np.shape(scores))


def prune(tree, sparsity=None, **options):
    return pruning.apply(tree, pruning.magnitude(tree, sparsity, **options))


def test_ten_equal_weights_lose_the_same_three_twice():
    once = jax.jit(prune)({"w": jnp.ones(10)}, 0.3)
    for tree in (once, jax.jit(prune)(once, 0.3)):
        equal(tree["w"].value, [0] * 3 + [1] * 7)
        equal(tree["w"].mask, [F] * 3 + [T] * 7)


def test_selection_agrees_with_a_stable_sort_at_every_count():
    rng = np.random.default_rng(1)
    awkward = np.array([-np.inf, -3e38, -1, -1e-45, -0.0, 0.0, 1e-45, 1, 1 + 2**-23, 3e38, np.inf], np.float32)
    for number in range(43):
        scores = {"v": rng.choice(awkward, 10), "w": rng.choice(awkward, (4, 8))}
        masks = pruning.by_scores({"v": V, "w": W}, number / 42, scores=scores, scope="global")
        expected = without_lowest(np.append(scores["v"], scores["w"]).astype(np.float64), number)
        equal(np.append(masks["v"], masks["w"]), expected)


def test_scope_ranks_each_layer_or_all_together():
    tree = {"v": V * 100, "w": W, "step": 3}
    by_layer, together = pruning.magnitude(tree, 0.5), pruning.magnitude(tree, 0.5, scope="global")
    assert list(by_layer) == ["v", "w"]
    equal(by_layer["v"], without_lowest(abs(V), 5))
    equal(by_layer["w"], without_lowest(abs(W), 16))
    assert together["v"].all()
    equal(together["w"], without_lowest(abs(W), 21))


def test_each_glob_may_have_its_own_sparsity():
    masks = pruning.magnitude({"a": {"v": V}, "b": V, "c": V}, {"a/*": 0.2, "b": 0.7})
    assert {path: int(mask.sum()) for path, mask in masks.items()} == {"a/v": 8, "b": 3}


def test_counts_are_exact_beyond_the_24_bits_of_float32():
    rng = np.random.default_rng(2)
    totals = [10, 10, 10, 2**24 + 1, 10**8 + 1, 2**31 - 1, 2**31 - 1, *rng.integers(0, 2**31, 20_000)]
    parts = [2_500_000, 3_500_000, 0, 10**7, 3_000_000, 10**7, 9_999_999, *rng.integers(0, 10**7, 20_000)]
    expected = [round(Fraction(int(part) * int(total), 10**7)) for part, total in zip(parts, totals, strict=True)]
    equal(jax.jit(share)(np.float32(np.array(parts) / 10**7), np.int32(totals)), expected)


@pytest.mark.parametrize(
    "scores",
    [V.astype(jnp.bfloat16), V.astype(np.int32) + 2**30, (V.astype(np.int64) + 2**31).astype(np.uint32)],
    ids=lambda scores: str(scores.dtype),
)
def test_scores_keep_their_order_in_any_dtype(scores):
    equal(pruning.by_scores(V, 0.5, scores=scores)[""], without_lowest(V, 5))


def test_float64_values_are_ranked_in_full_precision(x64):
    equal(pruning.magnitude(1 + np.float64(V) * 1e-12, 0.5)[""], without_lowest(V, 5))


@pytest.mark.parametrize("value", [V.astype(jnp.bfloat16), np.complex64(V * 1j ** np.arange(10))], ids=str)
def test_pruning_keeps_the_dtype(value):
    pruned = prune(value, 0.5)
    assert pruned.dtype == value.dtype
    equal(pruned.value, value * (abs(V) > 5))


def test_scalars_and_empty_leaves_can_be_pruned():
    tree = prune({"a": 1.0, "b": jnp.zeros((0, 3)), "c": 2.0}, 0.5, scope="global")
    assert (tree["a"].value, tree["b"].shape, tree["c"].value) == (0, (0, 3), 2)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_sparsity_is_absolute_and_nothing_is_revived(kind):
    tree = {"v": make(V, kind)}
    for sparsity, number in [(0.2, 2), (0.5, 5), (0.1, 5)]:
        tree = prune(tree, sparsity)
        equal(tree["v"].mask, abs(V) > number)
        equal(tree["v"].value, V * (abs(V) > number))
    assert tree["v"].storage == make(V, kind).storage
    equal(pruning.apply(tree, {"v": True})["v"].mask, abs(V) > 5)
    assert hp.summary(tree).pruned == 5


def test_pruned_entries_count_first_whatever_their_scores():
    masks = pruning.by_scores(prune({"v": V}, 0.2), 0.3, scores={"v": np.where(abs(V) > 2, -abs(V), np.nan)})
    equal(masks["v"], ~np.isin(abs(V), [1, 2, 10]))


@pytest.mark.parametrize("kind", ["array", "ref"])
def test_frozen_leaves_and_held_values_are_not_pruned(kind):
    tree = {"frozen": make(V, kind, frozen=True), "v": make(V, kind, mask=V != -1)}
    assert list(pruning.magnitude(tree, 0.2)) == ["v"]
    tree = prune(tree, 0.2, scope="global")
    equal(tree["v"].value, V * ~np.isin(V, [2, 3]))
    equal(tree["v"].mask, abs(V) > 3)
    tree = prune(tree, 1)
    equal(tree["v"].value, V * (V == -1))
    equal(tree["frozen"].value, V)
    equal(pruning.masks_of(tree)["v"], V == -1)


def test_a_frozen_leaf_is_pruned_on_request_and_stays_frozen():
    tree = hp.freeze({"v": V})
    pruned = pruning.apply(tree, pruning.magnitude(hp.unfreeze(tree), 0.5))["v"]
    assert pruned.frozen
    equal(pruned.value, V * (abs(V) > 5))
    equal(tree["v"].value, V)


def test_a_shared_param_counts_once_and_stays_shared():
    shared = hp.Param(V)
    tree = prune({"a": shared, "b": shared, "c": V * 100}, 0.2, scope="global")
    assert tree["a"] is tree["b"]
    equal(tree["a"].mask, abs(V) > 4)
    equal(pruning.apply(tree, {"a": V != 9, "b": V != 10})["a"].mask, (abs(V) > 4) & (V < 9))


def test_a_constrained_param_is_ranked_and_zeroed_by_its_value():
    shifted = hp.constraints.custom(lambda raw: raw - 20, lambda value: value + 20)
    pruned = jax.jit(prune)(hp.Param(V, constraint=shifted), 0.5)
    equal(pruned.value, V * (abs(V) > 5))
    assert pruned.constraint == shifted


@pytest.mark.parametrize("kind", ["hijax", "compact"])
def test_static_storages_take_known_masks_under_jit_and_refuse_traced_ones(kind):
    tree, mask = {"v": make(V, kind, mask=V != 10)}, jnp.asarray(V > 0)
    equal(jax.jit(lambda tree: pruning.apply(tree, {"v": mask}))(tree)["v"].mask, (V > 0) & (V != 10))
    with pytest.raises(TypeError, match="at 'v'.*traced.*Prune outside jit"):
        jax.jit(pruning.apply)(tree, {"v": mask})


def test_masks_may_be_nested_like_the_tree():
    pruned = pruning.apply({"layers": [{"v": V, "n": 3}], "w": W}, {"layers": [{"v": V > 0, "n": True}], "w": None})
    equal(pruned["layers"][0]["v"].value, np.maximum(V, 0))
    assert pruned["w"] is W
    assert pruned["layers"][0]["n"] == 3


def test_each_member_of_a_vmap_has_its_own_sparsity():
    pruned = jax.jit(jax.vmap(lambda sparsity: prune(V, sparsity)))(np.float32([0, 0.3, 1]))
    equal(pruned.mask, abs(V) > np.array([[0], [3], [10]]))


def test_a_gradient_passes_through_pruning_to_the_kept_entries():
    equal(jax.jit(jax.grad(lambda v: prune(v, 0.5).sum()))(V), abs(V) > 5)


# Patterns


@pytest.mark.parametrize(("n", "m", "axis"), [(2, 4, -1), (1, 2, 0)])
def test_n_of_m_keeps_the_best_of_each_group(n, m, axis):
    w = np.round(W)  # with ties
    groups = np.moveaxis(abs(w), axis, -1)
    expected = np.reshape([without_lowest(group, m - n) for group in groups.reshape(-1, m)], groups.shape)
    equal(pruning.magnitude(w, pattern=pruning.n_of_m(n, m, axis=axis))[""], np.moveaxis(expected, -1, axis))


def test_n_of_m_can_be_reached_gradually_and_after_other_pruning():
    pattern = pruning.n_of_m(2, 4)
    full = np.asarray(pruning.magnitude(W, 0.5, pattern=pattern)[""])
    equal(pruning.magnitude(W, 0.25, pattern=pattern)[""], without_lowest(np.where(full, np.inf, abs(W)), 8))
    rows = np.arange(4)[:, None] > 0
    equal(prune(pruning.apply(W, rows), pattern=pattern).mask, full & rows)


def test_rows_and_channels_go_whole_by_their_mean_magnitude():
    rows, channels = without_lowest(abs(W).mean(1), 2), without_lowest(abs(W).mean(0), 6)
    equal(prune(W, 0.5, pattern=pruning.rows()).value, W * rows[:, None])
    equal(prune(W, 0.75, pattern=pruning.channels()).value, W * channels)


def test_a_row_with_a_held_value_is_kept():
    held = np.arange(32).reshape(4, 8) == 9
    pruned = prune(hp.Param(W, mask=~held), 1, pattern=pruning.rows())
    equal(pruned.value, W * held.any(1, keepdims=True))


# Criteria


def test_random_masks_are_exact_seeded_and_even():
    draw = jax.jit(jax.vmap(lambda seed: pruning.random({"a": V, "b": V}, 0.3, key=jax.random.key(seed))))
    masks = jax.device_get(draw(np.arange(1000) % 999))
    equal(masks["a"].sum(1), 7)
    equal(masks["a"][0], masks["a"][999])
    np.testing.assert_allclose(masks["a"].mean(0), 0.7, atol=0.06)
    assert (masks["a"] == masks["b"]).all(1).mean() < 0.03  # 1 in 120 by chance


A = np.float32(np.random.default_rng(3).normal(size=(20, 20)))
A = A + A.T
HELD = np.arange(20) < 3  # the first is pruned, and two are held at their values
X = np.append(V * (np.arange(10) > 0), V[::-1] / 2)


def quadratic(tree):
    x = jnp.concatenate([tree["a"].value, jnp.asarray(tree["b"])])
    return x @ A @ x / 2


@pytest.mark.parametrize("kind", ["array", "ref"])
def test_snip_and_grasp_match_the_algebra_of_a_masked_quadratic(kind):
    tree = {"a": make(X[:10], kind, mask=~HELD[:10], hook=hp.hooks.clip(-1, 1)), "b": X[10:]}
    gradient = A @ X * ~HELD
    assert (without_lowest((X * (A @ gradient))[10:], 5) != without_lowest((X * (A @ A @ X))[10:], 5)).any()
    for criterion, scores in [(pruning.snip, abs(X * gradient)), (pruning.grasp, X * (A @ gradient))]:
        masks = criterion(tree, 0.5, loss=quadratic, scope="global")
        expected = without_lowest(np.append([-np.inf, np.inf, np.inf], scores[3:]), 10)
        equal(np.append(masks["a"], masks["b"]), expected)
        equal(criterion(tree, 0.5, loss=quadratic, where="b")["b"], without_lowest(scores[10:], 5))


@pytest.mark.parametrize("kind", ["dynamic", "compact", "ref"])
def test_the_dense_gradient_reaches_pruned_entries_and_no_other_held_ones(kind):
    tree = {"a": make(X[:10], kind, mask=~HELD[:10]), "b": hp.Param(X[10:], frozen=True)}
    gradients = pruning.dense_gradient(quadratic, tree)
    assert list(gradients) == ["a"]
    close(gradients["a"], (A @ X)[:10] * ([T, F, F] + [T] * 7))


# Bad input

TREE = {"encoder": {"v": V}}
AT = "at 'encoder/v'.*"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prune(TREE, 1.5), AT + r"1.5, which is outside \[0, 1\]"),
        (lambda: jax.eval_shape(lambda: prune(TREE, 2)), AT + "outside"),
        (lambda: prune(TREE, -0.1), AT + "outside"),
        (lambda: prune(TREE, float("nan")), AT + "outside"),
        (lambda: prune(TREE), AT + "one number"),
        (lambda: prune(TREE, [0.5, 0.5]), AT + "one number"),
        (lambda: prune(TREE, 0.5, where="encodr/v"), "nearest paths are 'encoder/v'"),
        (lambda: prune(TREE, {"encodr/v": 0.5}), "nearest paths are 'encoder/v'"),
        (lambda: prune(TREE, {"*": 0.5, "*/v": 0.2}), "'encoder/v' gets a sparsity from both"),
        (lambda: prune(TREE, 0.5, scope="all"), "layer.*global"),
        (lambda: prune(TREE, pattern="2:4"), "n_of_m"),
        (lambda: prune(TREE, pattern=pruning.n_of_m(2, 4)), AT + r"do not divide the shape \(10,\)"),
        (lambda: prune(TREE, 0.6, pattern=pruning.n_of_m(1, 2)), AT + "at most 0.5"),
        (lambda: prune(TREE, 0.5, pattern=pruning.channels(1)), AT + "needs axis 1"),
        (lambda: pruning.n_of_m(4, 2), "n <= m"),
        (lambda: prune(hp.freeze(TREE), 0.5), "'encoder/v'.*frozen"),
        (lambda: prune({"encoder": {"v": V * np.nan}}, 0.5), AT + "NaN"),
        (lambda: prune({"s": hp.Param(1.0, constraint=hp.constraints.positive())}, 0.5), "at 's'.*exactly zero"),
        (lambda: pruning.apply(TREE, {"encodr/v": V > 0}), "'encodr/v'.*nearest paths are 'encoder/v'"),
        (lambda: pruning.apply(TREE, {"encoder/v": [T, F]}), AT + "shape"),
        (lambda: pruning.by_scores(TREE, 0.5, scores={}), AT + "nothing for this parameter"),
        (lambda: pruning.by_scores(TREE, 0.5, scores={"encoder/v": W}), AT + "shape"),
        (lambda: pruning.by_scores(TREE, 0.5, scores={"encoder/v": V * 1j}), AT + "complex"),
        (lambda: pruning.snip(TREE, 0.5, loss=lambda tree: jnp.sum(V)), "does not depend on its argument"),
        (lambda: pruning.regrow(TREE, 0.5, gradients=TREE), "Prune first"),
        (lambda: pruning.regrow(prune(TREE, 0.5), 0.5, gradients=hp.wrap(TREE)), AT + "dense_gradient"),
        (lambda: pruning.rewind(TREE, {}), AT + "nothing for this parameter"),
        (lambda: pruning.cubic_schedule(0, 90, begin=0, end=9), "final sparsity is 90"),
        (lambda: pruning.cubic_schedule(0.9, 0.1, begin=0, end=9), "above the final"),
        (lambda: pruning.cubic_schedule(0, 0.9, begin=9, end=0), "begin <= end"),
        (lambda: jax.eval_shape(lambda: prune(jnp.ones((2**16, 2**15)), 0.5)), "too many.*jax_enable_x64"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(("factor", "sparsity", "message"), [(1, 50.0, "outside"), (np.nan, 0.5, "NaN")])
def test_bad_traced_input_raises_when_it_runs(factor, sparsity, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="at 'w'.*" + message):
        jax.block_until_ready(jax.jit(prune)({"w": jnp.ones(10) * factor}, sparsity))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()  # or JAX reports the failure again later


def test_a_bad_mask_leaves_ref_params_as_they_were():
    tree = {"a": make(V, "ref"), "b": hp.Param(1.0, constraint=hp.constraints.positive())}
    with pytest.raises(ValueError, match="at 'b'"):
        pruning.apply(tree, {"a": False, "b": False})
    equal(tree["a"].value, V)


def test_batch_statistics_are_pruned_only_on_request():
    variables = {"params": {"w": jnp.ones(2)}, "batch_stats": {"var": jnp.ones(2)}}
    assert list(hp.pruning.magnitude(variables, 0.5)) == ["params/w"]
    assert list(hp.pruning.magnitude(variables, 0.5, where="*/var")) == ["batch_stats/var"]


def test_one_path_for_two_parameters_is_refused():
    with pytest.raises(ValueError, match="two places in the tree have the path 'a/b'"):
        hp.pruning.apply({"a/b": jnp.ones(2), "a": {"b": jnp.ones(2)}}, {"a/b": [True, False]})


def test_a_schedule_takes_whole_floats():
    assert hp.pruning.cubic_schedule(0, 0.5, begin=0, end=0.8 * 1000)(800) == 0.5
    with pytest.raises(ValueError, match="whole steps.*end=2.5"):
        hp.pruning.cubic_schedule(0, 0.5, begin=0, end=2.5)


def test_n_of_m_groups_along_the_inputs_of_attention_and_convolution_kernels():
    shapes = {"query": (8, 4, 2), "out": (2, 4, 8), "conv": (3, 3, 4, 2), "dense": (4, 2)}
    tree = {name: {"kernel": np.random.default_rng(0).normal(size=shape)} for name, shape in shapes.items()}
    masks = hp.pruning.magnitude(tree, pattern=hp.pruning.n_of_m(2, 4, axis="inputs"), scope="global")
    for name, outputs in {"query": 8, "out": 8, "conv": 2, "dense": 2}.items():
        equal(masks[f"{name}/kernel"].reshape(-1, 4, outputs).sum(1), 2)
    joint = hp.pruning.n_of_m(1, 4, axis=lambda path, shape: range(len(shape) - 1))
    equal(hp.pruning.magnitude(np.arange(12.0).reshape(2, 2, 3), pattern=joint)[""].reshape(4, 3).sum(1), [0, 0, 0, 3])


def test_a_loss_may_read_a_quantized_weight():
    tree = hp.quantize({"q": np.ones((2, 10)), "v": V}, "q")
    close(pruning.dense_gradient(lambda tree: (tree["q"] @ tree["v"]).sum(), tree)["v"], 2, 0.01)
