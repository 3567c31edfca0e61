"""Masks under slicing: a static one lines up or raises, and a dynamic one is data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KINDS, F, T, close, equal, make, pairwise, step

import hijax_params as hp

EYE = np.eye(3, dtype=bool)


def row_sum(params):
    return params["w"].sum()


SLICERS = {
    "vmap": jax.vmap(row_sum),
    "vmap of columns": jax.vmap(row_sum, 1),
    "scan": lambda params: jax.lax.scan(lambda _, row: (None, row_sum(row)), None, params, length=3)[1],
}


@pytest.mark.parametrize(("slicer", "mask", "kind"), pairwise(SLICERS, [EYE, EYE[0], EYE[:, :1]], ["array", "hijax"]))
def test_a_static_mask_holds_in_a_derivative_that_began_before_it_was_sliced(slicer, mask, kind):
    params = {"w": make(jnp.ones((3, 3)), kind, mask=mask)}
    equal(jax.grad(lambda params: SLICERS[slicer](params).sum())(params)["w"].raw, np.broadcast_to(mask, (3, 3)))


@pytest.mark.parametrize("option", [{"hook": hp.hooks.clip_norm(1)}, {"constraint": hp.constraints.positive()}])
def test_a_hook_or_a_constraint_refuses_a_sliced_static_mask(option):
    with pytest.raises(ValueError, match=r"made for a value of shape \(3, 3\).*dynamic_mask=True"):
        SLICERS["scan"]({"w": make(jnp.ones((3, 3)), mask=EYE, **option)})


def test_a_sliced_static_mask_does_not_leak_through_the_leaves():
    with pytest.raises(ValueError, match="dynamic_mask=True"):
        jax.vmap(jax.grad(lambda p: jax.tree.leaves(p)[0].sum()))(hp.Param(jnp.ones((3, 3)), mask=EYE))


def test_a_mask_that_all_layers_share_may_be_scanned():
    p = hp.Param(jnp.ones((4, 3)), mask=[T, F, T])
    equal(jax.vmap(jax.grad(jnp.sum))(p).raw, [[1, 0, 1]] * 4)
    equal(jax.grad(lambda p: jax.lax.scan(lambda c, row: (c + row.sum(), None), 0.0, p)[0])(p).raw, [[1, 0, 1]] * 4)


@pytest.mark.parametrize("slicer", SLICERS)
def test_a_dynamic_mask_is_sliced_with_its_value(slicer, run):
    params = {"w": make(jnp.ones((3, 3)), "dynamic", mask=EYE[:, :1])}
    equal(run(SLICERS[slicer])(params), [3, 3, 3])
    equal(run(jax.grad(lambda params: SLICERS[slicer](params).sum()))(params)["w"].raw, [[1] * 3, [0] * 3, [0] * 3])


def test_the_first_layers_of_a_stack_are_held(run):
    def product(p):
        return jax.lax.scan(lambda c, w: (c * w, None), 1.0, p)[0]

    value, grad = run(jax.value_and_grad(product))(make([2.0, 3.0, 4.0], "dynamic", mask=[F, F, T]))
    assert value == 24
    equal(grad.raw, [0, 0, 6])


def test_each_member_of_an_ensemble_has_its_mask():
    equal(jax.vmap(jax.grad(jnp.sum))(make(jnp.ones((3, 3)), "dynamic", mask=EYE)).raw, EYE)
    shared_value = jax.vmap(lambda mask: jax.grad(lambda x: make(x, "dynamic", mask=mask).sum())(jnp.ones(3)))
    equal(shared_value(EYE), EYE)
    equal(jax.grad(lambda x: jax.vmap(jax.jit(lambda m: make(x, "dynamic", mask=m).sum()))(EYE).sum())(jnp.ones(3)), 1)


def test_ten_masks_are_one_trace():
    traces = []
    grad = jax.jit(jax.grad(lambda p: traces.append(1) or p.sum()))
    for mask in np.eye(10, dtype=bool):
        equal(grad(make(jnp.ones(10), "dynamic", mask=mask)).raw, mask)
    assert len(traces) == 1


def test_a_scalar_mask_releases_on_schedule():
    tx = hp.optimizer(optax.sgd(0.1))

    def body(carry, t):
        p, state = carry
        p.mask = t >= 3
        return step(tx, p, state, jax.grad(jnp.sum)(p)), None

    p = make([1.0, 1.0], "dynamic")
    close(jax.lax.scan(body, (p, tx.init(p)), jnp.arange(5))[0][0].value, [0.8, 0.8])


def test_a_traced_mask_must_be_boolean():
    with pytest.raises(TypeError, match="mask != 0"):
        jax.jit(lambda mask: make([1.0], "dynamic", mask=mask))(jnp.array([0.5]))


@pytest.mark.parametrize(
    ("tx", "decays"), [(optax.adam(0.1), False), (optax.sgd(0.1, 0.9), False), (optax.adamw(0.1), True)]
)
def test_a_stock_optimizer_keeps_a_dynamic_mask_unless_it_decays_weights(tx, decays):
    def body(carry, _):
        grads = jax.grad(lambda p: sum(jnp.abs(leaf - 0.3).sum() for leaf in jax.tree.leaves(p)))(carry[0])
        return step(tx, *carry, grads), None

    p = make([1.0, 2.0], "dynamic", mask=[F, T])
    end = jax.lax.scan(body, (p, tx.init(p)), length=5000)[0][0]
    if decays:
        assert jnp.isnan(end.value).all()
    else:
        equal(end.mask, [F, T])


def test_a_cast_to_integers_loses_a_dynamic_mask():
    with pytest.raises(ValueError, match="dynamic mask of this Param is lost"):
        _ = optax.tree.cast(make([1.0, 2.0], "dynamic", mask=[F, T]), jnp.int32).mask


def test_a_dynamic_mask_hardly_shows_in_a_norm():
    x = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    p = make(x, "dynamic", mask=x > 1)
    norm, grad = jax.value_and_grad(optax.tree.norm)(p)
    close(norm, np.linalg.norm(x), 1e-6)
    close(grad.raw, x / np.linalg.norm(x) * (x > 1))


def test_a_cast_of_a_slice_does_not_take_the_whole_mask_for_its_own():
    def total(p):
        return jax.vmap(lambda column: hp.unfreeze(column, dtype=jnp.bfloat16).sum(), 1)(p).sum()

    equal(jax.jit(jax.grad(total))(hp.Param(np.ones((3, 3)), mask=[T, F, T])).raw, [[1, 0, 1]] * 3)


@pytest.mark.parametrize(
    "use",
    [lambda p: p.mask, lambda p: hp.wrap(p, dynamic_mask=True), pickle.dumps, jax.jit(lambda p: p.replace(2 * p))],
)
def test_nothing_else_takes_it_either(use):
    column = jax.tree.map(lambda x: x[:, 1], hp.Param(np.ones((3, 3)), mask=[T, F, T]))
    with pytest.raises(ValueError, match="static mask was made for"):
        use(column)


@pytest.mark.parametrize("kind", KINDS)
def test_an_ensemble_keeps_its_structure_when_it_gets_new_numbers(kind):
    members = jax.tree.map(lambda x: jnp.stack([x, x]), make([1.0, 2.0, 3.0], kind, mask=[T, F, T]))
    new = jax.jit(lambda p: hp.map(lambda w: w * np.float32([[2], [3]]), p))(members)
    assert jax.tree.structure(new) == jax.tree.structure(members)
    equal(new.value, [[2, 2, 6], [3, 2, 9]])
