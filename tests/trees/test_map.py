"""`hp.map` computes on whole raw values, across trees whose rules differ, and harms no rule."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, equal, make

import hijax_params as hp

X = np.array([[1.0, -0.0], [3.0, 1e-40]], np.float32)
MASK = np.array([[T, F], [T, F]])


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ALL_KINDS, repeat=2)))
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
    start = hp.freeze(jnp.linspace(0.1, 3, 50, dtype=jnp.bfloat16))
    average, step = start, run(lambda a, b: hp.map(lambda a, b: 0.99 * a + 0.01 * b, a, b))
    for _ in range(300):
        average = step(average, start)
    equal(average.value, start.value)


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
