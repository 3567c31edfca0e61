"""`storage="compact"`: the same numbers as array storage, at a cost that follows the trainable entries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, equal, step

import hijax_params as hp

RNG = np.random.default_rng(0)
TABLE = RNG.uniform(0.5, 2, (6, 4, 3)).astype(np.float32)
MASKS = {
    "rows": np.array([0, 1, 0, 0, 1, 1], bool)[:, None, None],
    "last axis": np.array([1, 0, 1], bool),
    "outer axes": RNG.random((6, 1, 3)) < 0.5,
    "scattered": RNG.random((6, 4, 3)) < 0.3,
    "none": np.False_,
    "all": np.True_,
}
INDICES = [
    np.array([[4, 0], [4, -1]]),
    1,
    (jnp.array([5, 2], jnp.uint8), slice(1, 3)),
    (np.array([1]), ..., slice(None, None, -1)),
    np.zeros(0, int),
    (slice(1, 5), 2),
    (np.array([1, 4]), np.array([0, 3])),
]


@pytest.mark.parametrize("mask", MASKS)
def test_indexing_equals_numpy_and_so_does_its_gradient(mask):
    def parts(p):
        return [p[index] for index in INDICES]

    p = hp.Param(TABLE, mask=MASKS[mask], storage="compact")
    equal(p.value, TABLE)
    expected = np.zeros_like(TABLE)
    for index, part in zip(INDICES, jax.jit(parts)(p), strict=True):
        equal(part, TABLE[index])
        np.add.at(expected, index, 2 * TABLE[index])
    grad = jax.jit(jax.grad(lambda p: sum(jnp.sum(part**2) for part in parts(p))))(p)
    close(grad.raw, expected * MASKS[mask])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hook": hp.hooks.clip_norm(0.5), "constraint": hp.constraints.positive()},
        {"hook": lambda g: g * jnp.arange(6.0)[:, None, None]},
    ],
)
@pytest.mark.parametrize("mask", ["rows", "scattered"])
def test_training_equals_array_storage(mask, options):
    tx = hp.optimizer(optax.adamw(0.1, eps=0.1, weight_decay=0.1))

    def body(carry, ids):
        return step(tx, *carry, jax.grad(lambda p: jnp.sum(p[ids] ** 3))(carry[0])), None

    def trained(storage):
        p = hp.Param(TABLE, mask=MASKS[mask], storage=storage, **options)
        return jax.lax.scan(body, (p, tx.init(p)), jnp.array([[1, 1, 2], [4, 5, 0], [1, 4, 4]]))[0][0].value

    close(trained("compact"), trained("array"))


def test_a_product_with_the_table():
    table, mask, x = TABLE[:, :, 0], MASKS["rows"][:, 0], TABLE[0]
    p = hp.Param(table, mask=mask, storage="compact")
    close(p @ x, table @ x)
    close(p @ x[:, 0], table @ x[:, 0])
    d_p, d_x = jax.grad(lambda p, x: jnp.sum((p @ x) ** 2) / 2, (0, 1))(p, x)
    close(d_p.raw, table @ x @ x.T * mask)
    close(d_x, table.T @ table @ x)


@pytest.mark.parametrize("scattered", [False, True])
def test_a_step_builds_nothing_of_the_tables_size(scattered):
    mask = np.random.default_rng(1).random((4000, 64) if scattered else (4000, 1)) < 0.002
    p = hp.Param(jnp.ones((4000, 64)), mask=mask, storage="compact")
    tx = hp.optimizer(optax.adamw(0.1))
    state = tx.init(p)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 1 + 2 * np.broadcast_to(mask, p.shape).sum()

    def train(p, state, ids):
        return step(tx, p, state, jax.grad(lambda p: jnp.sum(p[ids] ** 2))(p))

    compiled = jax.jit(train, donate_argnums=(0, 1)).lower(p, state, jnp.arange(16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < p.size * 4 / 10
    assert compiled.cost_analysis()["flops"] < p.size / 2


def test_slicing_the_leaves_is_an_error():
    p = hp.Param(jnp.ones((2, 3)), mask=True, storage="compact")
    with pytest.raises(ValueError, match="dynamic_mask=True"):
        jax.vmap(jnp.sum)(p)


@pytest.mark.parametrize("mask", ["all", "scattered"])
def test_an_id_out_of_range_is_read_and_differentiated_as_in_an_array(mask):
    ids = [jnp.array([9, 5, -9, -1]), np.array([[200]], np.uint8), jnp.array(9), jnp.array(-9), (jnp.array([6]), ...)]
    weights = [1.0, 10.0, 100.0, 1000.0, 10000.0]

    def loss(p, ids):
        return sum(weight * jnp.sum(p[index] ** 2) for weight, index in zip(weights, ids, strict=True))

    value, grad = jax.value_and_grad(loss)(hp.Param(TABLE, mask=MASKS[mask], storage="compact"), ids)
    expected_value, expected = jax.value_and_grad(loss)(jnp.asarray(TABLE), ids)
    close(value, expected_value)
    close(grad.raw, expected * MASKS[mask])


@pytest.mark.parametrize("mask", MASKS)
def test_a_decay_mask_sees_the_rank_of_the_value(mask):
    tx = hp.optimizer(optax.add_decayed_weights(1.0, lambda tree: jax.tree.map(lambda x: x.ndim == 3, tree)))
    p = hp.Param(TABLE, mask=MASKS[mask], storage="compact")
    close(jax.jit(lambda p: step(tx, p, tx.init(p), TABLE)[0].value)(p), np.where(MASKS[mask], 3 * TABLE, TABLE))


def test_a_mask_along_one_axis_shows_the_optimizer_that_slice():
    seen = []
    tx = hp.optimizer(optax.stateless(lambda grads, params: seen.append(params) or grads))
    params = [hp.Param(x, mask=mask, storage="compact") for x, mask in [(TABLE, MASKS["last axis"]), (2.0, True)]]
    step(tx, params, tx.init(params))
    equal(seen[0][0], TABLE[:, :, [0, 2]])
    assert seen[0][1].shape == ()
