"""`hp.map` computes on whole raw values, across trees whose rules differ, and harms no rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, cycled, equal, make

import hijax_params as hp

X = np.array([[1.0, -0.0], [3.0, 1e-40]], np.float32)
MASK = np.array([[T, F], [T, F]])


@pytest.mark.parametrize(("first", "second"), cycled(ALL_KINDS, list(ALL_KINDS)[::-1]))
def test_the_function_sees_whole_values_and_held_entries_keep_their_bits(first, second):
    tree, seen = {"w": make(X, first, mask=MASK), "step": 3}, []
    other = {"w": make(X + 1, second, mask=~MASK, frozen=True), "step": 9}
    new = hp.map(lambda a, b: seen.append((a, b)) or a + b + 1, tree, other)
    equal(seen, [(tree["w"].raw, X + 1)])
    equal(new["w"].raw[:, 0], [4, 8])
    assert np.asarray(new["w"].raw)[:, 1].tobytes() == np.asarray(tree["w"].raw)[:, 1].tobytes()
    assert jax.tree.structure(new) == jax.tree.structure(tree) and new["step"] == 3
    equal(new["w"].mask, MASK)


def test_a_frozen_half_precision_leaf_does_not_drift(run):
    start = [hp.freeze(jnp.linspace(0.1, 3, 50, dtype=jnp.bfloat16)), 1.0]
    average, step = start, run(lambda a, b: hp.map(lambda a, b: 0.99 * a + 0.01 * b, a, b))
    for _ in range(30):
        average = step(average, start)
    equal(average[0].value, start[0].value)


@pytest.mark.parametrize("kind", KINDS)
def test_an_inner_step_is_differentiable(kind, run):
    def loss(p):
        return jnp.sum(p**2) / 2

    def outer(p):
        return loss(hp.map(lambda w, g: w - 0.5 * g, p, hp.unwrap(jax.grad(loss)(p), raw=True)))

    close(run(jax.grad(outer))(make([2.0, 4.0], kind, mask=[T, F])).raw, [0.5, 0])


def test_it_works_on_raw_numbers_in_the_trees_dtype():
    p = hp.Param(jnp.ones(2, jnp.bfloat16), constraint=hp.constraints.custom(jnp.exp, jnp.log))
    new = hp.map(lambda raw: raw + jnp.ones(2), p)
    assert new.dtype == jnp.bfloat16
    equal(hp.unwrap(new, raw=True), 1)


def test_the_others_are_found_by_path_and_may_lack_what_is_frozen():
    tree = hp.freeze({"a": {"b": 1.0}, "c": 2.0}, "c")
    for other in ({"a/b": 5.0}, hp.partition({"a": {"b": 5.0}, "c": tree["c"]})[0]):
        assert hp.unwrap(hp.map(jnp.add, tree, other)) == {"a": {"b": 6}, "c": 2}
    with pytest.raises(ValueError, match="tree 2 of hp.map has nothing at 'a/b'"):
        hp.map(jnp.add, tree, {"c": 1.0})
    with pytest.raises(ValueError, match="tree 3 of hp.map has 'd'"):
        hp.map(max, tree, tree, {"a/b": 1.0, "d": 1.0})
    with pytest.raises(ValueError, match=r"at 'w': the function returned shape \(\)"):
        hp.map(jnp.sum, {"w": jnp.ones(2)})


def average(old, new):
    return (old + new) / 2


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("rule", [{"frozen": True}, {"mask": F}], ids=["frozen", "masked"])
def test_a_tree_that_holds_everything_changes_only_on_request(kind, rule):
    target, online = {"w": make([0.0, 2.0], kind, **rule), "step": 1}, {"w": jnp.ones(2), "step": 5}
    with pytest.raises(ValueError, match="the first tree has none.*held=True"):
        hp.map(average, target, online)
    new = hp.map(average, target, online, held=True)
    equal(new["w"].value, [0.5, 1.5])
    assert not np.any(new["w"].trainable) and new["step"] == 1
    equal(target["w"].value, [0, 2])


def test_held_changes_masked_entries_and_needs_them_all_but_leaves_codes_alone(run):
    def tree(x):
        weights = {"masked": hp.Param(x, mask=[T, F]), "frozen": hp.Param(x, frozen=True), "codes": jnp.ones((2, 2))}
        return hp.quantize(weights, "codes")

    new = run(lambda a, b: hp.map(lambda a, b: a + 2 * b, a, b, held=True))(tree(jnp.zeros(2)), tree(jnp.ones(2)))
    equal([new["masked"].value, new["frozen"].value], 2)
    close(new["codes"].value, 1, 0.01)
    with pytest.raises(ValueError, match="has nothing at 'frozen'"):
        hp.map(average, new, hp.partition(new)[0], held=True)


def test_raw_numbers_are_not_mixed_with_values_or_with_those_of_another_constraint(run):
    p = {"w": hp.Param(0.9, constraint=hp.constraints.interval(0, 1))}
    other = {"w": hp.Param(0.9, constraint=hp.constraints.positive())}
    for trees in [(hp.unwrap(p), p), (p, hp.unwrap(p)), (p, other), (p, p, hp.unwrap(other, raw=True))]:
        with pytest.raises(ValueError, match=r"at 'w': .*the constraint is .* in tree 1 and .* in tree \d.*hp.unwrap"):
            run(lambda *trees: hp.map(max, *trees))(*trees)
    close(run(lambda p: hp.map(average, p, p))(p)["w"].value, 0.9)
    close(run(lambda p: hp.map(average, p, hp.unwrap(p, raw=True)))(p)["w"].value, 0.9)


def test_the_parts_of_different_derived_parameters_are_not_mixed():
    def adapted(**options):
        return hp.lora({"w": jnp.ones((2, 2))}, "w", key=jax.random.key(0), **{"rank": 2, "alpha": 2} | options)

    first = adapted()
    scaled, squared = (hp.Derived(fn, x=1.0) for fn in (lambda x: 2 * x, lambda x: x * x))
    for trees in [(first, adapted(alpha=8)), (first, adapted(rank=1)), (first, adapted(in_axes=-1)), (scaled, squared)]:
        with pytest.raises(ValueError, match="parts of a derived parameter.*hp.mix_adapters"):
            hp.map(average, *trees)
    for same in (adapted(), hp.unwrap(first, raw=True)):
        equal(hp.map(jnp.add, first, same)["w"].parts["a"].value, 2 * first["w"].parts["a"].value)


def test_a_shared_param_is_not_mapped_with_only_one_of_its_two_gradients():
    tree = dict.fromkeys("ab", hp.Param(1.0))
    with pytest.raises(ValueError, match="one Param stands at 'a' and at 'b'.*hp.tie"):
        hp.map(jnp.subtract, tree, jax.grad(lambda p: 2 * p["a"] + p["b"])(tree))
    for other in (tree, {"a": hp.Param(1.0), "b": 1.0}):
        new = hp.map(jnp.add, tree, other)
        assert new["a"] is new["b"] and new["a"].value == 2


def test_held_leaves_alone_the_pattern_that_keeps_an_adapter_off_pruned_entries():
    pruned = hp.pruning.apply({"w": np.ones((2, 2))}, {"w": MASK})
    adapted = hp.lora(pruned, "w", rank=1, key=jax.random.key(0), in_axes=0)
    equal(hp.map(lambda w: w + 1, adapted, held=True)["w"].parts["mask"].value, MASK)
