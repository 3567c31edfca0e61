"""Taking adapters off, mixing them and merging them, against NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import close, equal

import hijax_params as hp


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


BASE = hp.freeze({"w": jnp.asarray(normal(5, 3, 4)), "v": jnp.asarray(normal(5, 3, 4, seed=1)), "bias": jnp.ones(4)})


def tuned(seed, where="w", base=BASE, **options):
    tree = hp.lora(base, where, key=jax.random.key(seed), **{"rank": 2, "stacked": (1,)} | options)
    return hp.map(lambda x: x + normal(*x.shape, seed=seed) / 2, tree)


def test_without_adapters_is_the_base_in_the_same_memory():
    bare = hp.without_adapters(tuned(0, ["w", "v"], dora=True))
    assert jax.tree.structure(bare) == jax.tree.structure(BASE)
    assert all(x is y for x, y in zip(jax.tree.leaves(bare), jax.tree.leaves(BASE), strict=True))


def test_a_reference_differs_from_the_policy_and_has_no_gradient():
    score = hp.specialize(lambda params: (jnp.ones(5) @ params["w"][:, 0]).sum())
    tree = tuned(0)
    value, grads = jax.jit(jax.value_and_grad(lambda tree: score(hp.without_adapters(tree))))(tree)
    close(value, BASE["w"].value[:, 0].sum())
    assert not np.isclose(value, score(tree)) and not any(x.any() for x in jax.tree.leaves(grads))
    with pytest.raises(ValueError, match="no adapter.*hp.specialize"):
        hp.specialize(hp.without_adapters)(tree)


@pytest.mark.parametrize(("to", "where"), [("w", "w"), ("w", ["w", "v"]), ("w/base", "v")])
def test_ties_follow_the_base(to, where):
    tree = hp.tie(BASE if to == "w" else tuned(0), "v", to=to)
    nested = {"model": tuned(1, where, tree)}
    equal(hp.unwrap(hp.without_adapters(nested))["model"]["v"], BASE["w"].value)


def test_an_nnx_model_can_lose_and_mix_its_adapters():
    model, x = hp.freeze(nnx.Linear(3, 4, rngs=nnx.Rngs(0))), jnp.ones(3)
    first, second = (tuned(seed, "kernel", model, stacked=0) for seed in (1, 2))
    equal(hp.without_adapters(first)(x), model(x))
    close(hp.mix_adapters([first, second], [1, -1])(x), model(x) + first(x) - second(x), 1e-4)


PRUNED = hp.freeze(hp.pruning.apply(hp.unwrap(BASE), {"w": normal(5, 3, 4) > 0}))
MIXES = {
    "ranks and alphas": lambda: (BASE, tuned(1, alpha=2), tuned(2, rank=3, alpha=8)),
    "other weights": lambda: (BASE, tuned(1, "w"), tuned(2, "v"), tuned(3, ["w", "v"])),
    "dora": lambda: (BASE, tuned(1, dora=True), tuned(2), tuned(3, dora=True, rank=1)),
    "pruned": lambda: (PRUNED, tuned(1, base=PRUNED), tuned(2, base=PRUNED, dora=True)),
    "quantized": lambda: (base := hp.quantize(BASE, "w", block=2), tuned(1, base=base), tuned(2, base=base)),
}


@pytest.mark.parametrize("name", MIXES)
def test_the_change_of_a_mix_is_the_weighted_sum_of_the_changes(name):
    base, *trees = MIXES[name]()
    weights, mix = [0.7, -1.5, 2][: len(trees)], jax.jit(hp.mix_adapters) if name == "dora" else hp.mix_adapters
    mixed, base, trees = jax.jit(hp.unwrap)([mix(trees, weights), base, trees])
    for path, start in base.items():
        close(mixed[path] - start, sum(w * (tree[path] - start) for w, tree in zip(weights, trees, strict=True)), 1e-3)


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (lambda: tuned(2), [1], "a number for each"),
        (lambda: BASE, [1, 1], "tree 1 has no adapter"),
        (lambda: tuned(2) | {"bias": jnp.zeros(4)}, [1, 1], "trees 0 and 1 differ at 'bias'"),
        (lambda: tuned(2, base=BASE | {"w": BASE["v"]}), [1, 1], "trees 0 and 1 differ at 'w'"),
        (lambda: tuned(2, in_axes=2), [1, 1], r"at 'w': .*inputs=\(0,\).*inputs=\(2,\)"),
    ],
)
def test_what_has_no_exact_mix_is_refused(other, weights, message):
    with pytest.raises(ValueError, match=message):
        hp.mix_adapters([tuned(1), other()], weights)


def test_dora_over_a_tie_to_an_adapted_weight_has_no_exact_mix():
    base = hp.tie(BASE, "v", to="w")
    with pytest.raises(ValueError, match="at 'v': .*DoRA and is tied to another adapted weight"):
        hp.mix_adapters([tuned(1, "v", base, dora=True), tuned(2, "w", base)], [1, 1])


def test_a_mix_in_which_dora_cancels_the_base_keeps_the_other_change():
    off, other = tuned(1, dora=True), tuned(2)
    off["w"].parts["length"].value = 0
    mixed, other = jax.jit(hp.unwrap)([hp.mix_adapters([off, other], [1, 1]), other])
    close(mixed["w"], other["w"] - BASE["w"].value, 1e-3)


def slightly_tuned(size, quantized=False):
    """A bfloat16 base whose adapter changes it by about `size` of itself, and that change."""
    base = {"w": jnp.asarray(normal(64, 64), jnp.bfloat16)}
    tree = hp.lora(hp.quantize(base, "w") if quantized else base, "w", rank=4, key=jax.random.key(0))
    tree["w"].parts["b"].value = normal(4, 64, seed=1) * size * 7
    return tree, np.asarray(tree["w"].parts["a"].value, float) @ np.asarray(tree["w"].parts["b"].value)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_merge_into_float32_keeps_a_small_change(quantized):
    tree, change = slightly_tuned(0.002, quantized)
    base = np.asarray(hp.without_adapters(tree)["w"].value, float)  # in bfloat16, as the model reads it
    merged = hp.merge(hp.tie(tree | {"t": jnp.ones((64, 64))}, "t", to="w"), dtype=jnp.float32)
    for name in "wt":
        assert np.linalg.norm(merged[name].value - base - change) < 0.01 * np.linalg.norm(change)


def test_a_merge_into_16_bits_says_how_much_of_a_small_change_it_loses():
    tree, change = slightly_tuned(0.002)
    with pytest.warns(UserWarning, match="bfloat16 .* at 'w'.*dtype=jnp.float32") as caught:
        merged = hp.merge(tree)["w"].value
    actual = np.asarray(merged, float) - np.asarray(tree["w"].parts["base"].value, float)
    said = int(re.search(r"(\d+)%", str(caught[0].message))[1])
    assert abs(said - 100 * np.linalg.norm(actual - change) / np.linalg.norm(change)) < 1
    assert caught[0].filename == __file__ and merged.dtype == jnp.bfloat16
    for size in (0, 0.2):  # a warning would be an error here
        hp.merge(slightly_tuned(size)[0])


@pytest.mark.parametrize("dora", [False, True])
def test_the_weights_of_a_mix_of_frozen_adapters_have_their_gradient(dora):
    trees, probe = [hp.freeze(tuned(seed, dora=dora)) for seed in (0, 1)], normal(5, 3, 4, seed=2)
    gradient = jax.jit(jax.grad(lambda shares: jnp.sum(hp.mix_adapters(trees, shares)["w"] * probe)))
    changes = [np.asarray(tree["w"].value - BASE["w"].value) for tree in trees]
    close(gradient(jnp.array([0.3, 0.6])), [np.sum(change * probe) for change in changes], 1e-4)


def test_an_untrained_dora_merges_into_its_quantized_base_with_no_warning():
    base = hp.quantize({"w": jnp.asarray(normal(8, 32), jnp.bfloat16)}, "w", dtype="nf4")
    equal(hp.merge(hp.lora(base, "w", rank=1, key=jax.random.key(0), dora=True))["w"].value, base["w"].value)
