"""The library works for those who tell JAX to refuse implicit promotion of dtypes and ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, equal, make, step

import hijax_params as hp

MOMENTUM = optax.sgd(0.5, momentum=0.5)  # optax's Adam itself needs promotion


@pytest.fixture(autouse=True, params=["float32", "bfloat16", "float32 in x64"])
def dtype(request):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64("x64" in request.param):
        yield jnp.dtype(request.param.split()[0])


@pytest.mark.parametrize("kind", KINDS)
def test_training_follows_a_new_mask(kind, dtype):
    tx = hp.optimizer(MOMENTUM)
    p = make(jnp.ones((2, 3), dtype), kind, mask=[T, T, F])
    p, state = step(tx, p, tx.init(p), jax.grad(jnp.sum)(p))
    p.mask = [F, T, T]
    p, _ = jax.jit(lambda p, state: step(tx, p, state, jax.grad(jnp.sum)(p)))(p, state)
    equal(p.value, [[0.5, -0.25, 0.5]] * 2)


def test_a_trainer_steps_with_its_own_clocks(dtype):
    w = hp.Param(jnp.ones((2, 2), dtype), mask=[T, F], dynamic_mask=True, storage="ref")
    trainer = hp.Trainer(optax.chain(optax.ema(0.5, debias=False), optax.sgd(1.0)), w)
    jax.jit(lambda: trainer.step(w.sum))()
    equal(w.value, [[0.5, 1]] * 2)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_summary_and_ravel_take_mixed_dtypes(kind, dtype):
    tree = {"a": make(jnp.array([[1, 0], [2, 3]], dtype), kind, mask=[T, F]), "b": jnp.full(1, 4, jnp.float16)}
    assert hp.summary(tree).pruned == 1
    vector, unravel = hp.ravel(tree)
    equal(vector, [1, 2, 4])
    equal(unravel(-vector)["a"].value, [[-1, 0], [-2, 3]])


def test_a_norm_is_clipped(dtype):
    for ours in (dtype, jnp.complex64):
        w = hp.Param(jnp.array([3, 4], ours), hook=hp.hooks.clip_norm(5))
        equal(jax.grad(lambda w: (w**2).real.sum())(w).raw, [3, 4])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [[0, 0, 0, 0], [5, 6, 7, 8]]),
        ({"scope": "global"}, [[0, 0, 0, 0], [5, 6, 7, 8]]),
        ({"pattern": hp.pruning.n_of_m(2, 4)}, [[0, 0, 3, 4], [0, 0, 7, 8]]),
        ({"pattern": hp.pruning.rows()}, [[0, 0, 0, 0], [5, 6, 7, 8]]),
    ],
    ids=["layer", "global", "2:4", "rows"],
)
def test_pruning_on_a_schedule(options, kept, dtype):
    sparsity = hp.pruning.cubic_schedule(0, 0.5, begin=0, end=4, every=2)
    prune = jax.jit(lambda w, t: hp.pruning.apply(w, hp.pruning.magnitude(w, sparsity(t), **options)))
    equal(prune(jnp.arange(1, 9, dtype=dtype).reshape(2, 4), 4).value, kept)


def test_regrowth_and_the_criteria_that_use_a_loss(dtype):
    def loss(tree):
        return jnp.sum(tree["w"] ** 2)

    tree = {"w": hp.Param(jnp.array([[1, 2, 0]], dtype), mask=[T, T, F])}
    equal(hp.pruning.snip(tree, 2 / 3, loss=loss)["w"], [[F, T, F]])
    equal(hp.pruning.grasp(tree, 2 / 3, loss=loss)["w"], [[F, T, F]])
    equal(hp.pruning.regrow(tree, 0.5, gradients={"w": jnp.array([[1.0, 1, 9]])})["w"].mask, [[F, T, T]])


def test_a_fixed_point_is_differentiated(dtype):
    slope = jax.grad(lambda a: hp.fixed_point(lambda z: a * z + 1, jnp.zeros((), dtype)))(jnp.array(0.5, dtype))
    close(float(slope), 4, 8 * float(jnp.finfo(dtype).eps))


def test_a_fixed_point_has_leaves_of_two_precisions(dtype):
    def total(a):
        z = hp.fixed_point(lambda z: [x * y + 1 for x, y in zip(a, z, strict=True)], [0 * x for x in a])
        return sum(x.astype(float) for x in z)

    slopes = jax.grad(total)([jnp.array(0.5, dtype), jnp.array(0.5, float)])
    close([float(slope) for slope in slopes], [4, 4], 8 * float(jnp.finfo(dtype).eps))


def test_the_body_of_a_fixed_point_stays_strict():
    with pytest.raises(jax.dtypes.TypePromotionError):
        hp.fixed_point(lambda z: z / 2 + jnp.ones((), jnp.float16), jnp.zeros((), jnp.float32))


def test_covariance(dtype):
    covariance = hp.covariance(lambda w: w[0] ** 2 / 2 + 2 * w[1] ** 2, hp.Param(jnp.ones(3, dtype), mask=[T, T, F]))
    equal(covariance, np.diag([1, 0.25]))
