"""The library works for those who tell JAX to refuse implicit promotion of dtypes and ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, IS_LONG, KINDS, F, T, close, cycled, equal, make, step

import hijax_params as hp

MOMENTUM = optax.sgd(0.5, momentum=0.5)  # optax's Adam itself needs promotion


# A stray float32 shows beside bfloat16, and a stray float64 in x64.
DTYPES = ["bfloat16", "float32 in x64", *["float32"] * IS_LONG]


@pytest.fixture(params=DTYPES)
def dtype(request):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64("x64" in request.param):
        yield jnp.dtype(request.param.split()[0])


def compiled(function):
    """Promotion is checked while tracing. One program compiles much faster than each operation by itself."""
    return jax.jit(function)()


@pytest.mark.parametrize(("kind", "dtype"), cycled(KINDS, DTYPES), indirect=["dtype"])
def test_training_follows_a_new_mask(kind, dtype):
    def train():
        tx = hp.optimizer(MOMENTUM)
        p = make(jnp.ones((2, 3), dtype), kind, mask=[T, T, F])
        p, state = step(tx, p, tx.init(p), jax.grad(jnp.sum)(p))
        p.mask = [F, T, T]
        return step(tx, p, state, jax.grad(jnp.sum)(p))[0].value

    equal(compiled(train), [[0.5, -0.25, 0.5]] * 2)


def test_a_trainer_steps_with_its_own_clocks(dtype):
    w = hp.Param(jnp.ones((2, 2), dtype), mask=[T, F], dynamic_mask=True, storage="ref")
    trainer = hp.Trainer(optax.chain(optax.ema(0.5, debias=False), optax.sgd(1.0)), w)
    jax.jit(lambda: trainer.step(w.sum))()
    equal(w.value, [[0.5, 1]] * 2)


@pytest.mark.parametrize(("kind", "dtype"), cycled(ALL_KINDS, DTYPES), indirect=["dtype"])
def test_summary_and_ravel_take_mixed_dtypes(kind, dtype):
    tree = {"a": make(jnp.array([[1, 0], [2, 3]], dtype), kind, mask=[T, F]), "b": jnp.full(1, 4, jnp.float16)}
    assert hp.summary(tree).pruned == 1
    vector, unravel = hp.ravel(tree)
    equal(vector, [1, 2, 4])
    equal(jax.jit(lambda vector: unravel(-vector)["a"].value)(vector), [[-1, 0], [-2, 3]])


def test_a_norm_is_clipped(dtype):
    for ours in (dtype, jnp.complex64):
        w = hp.Param(jnp.array([3, 4], ours), hook=hp.hooks.clip_norm(5))
        equal(jax.jit(jax.grad(lambda w: (w**2).real.sum()))(w).raw, [3, 4])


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
    prune = jax.jit(lambda w, t: hp.pruning.apply(w, hp.pruning.magnitude(w, sparsity(t), **options)).value)
    equal(compiled(lambda: prune(jnp.arange(1, 9, dtype=dtype).reshape(2, 4), 4)), kept)


def test_regrowth_and_the_criteria_that_use_a_loss(dtype):
    def loss(tree):
        return jnp.sum(tree["w"] ** 2)

    def masks():
        tree = {"w": hp.Param(jnp.array([[1, 2, 0]], dtype), mask=[T, T, F], dynamic_mask=True)}
        regrown = hp.pruning.regrow(tree, 0.5, gradients={"w": jnp.array([[1.0, 1, 9]])})
        return *(f(tree, 2 / 3, loss=loss)["w"] for f in (hp.pruning.snip, hp.pruning.grasp)), regrown["w"].mask

    equal(compiled(masks), [[[F, T, F]], [[F, T, F]], [[F, T, T]]])


def test_a_fixed_point_is_differentiated(dtype):
    slope = jax.jit(jax.grad(lambda a: hp.fixed_point(lambda z: a * z + 1, jnp.zeros((), dtype))))(dtype.type(0.5))
    close(float(slope), 4, 8 * float(jnp.finfo(dtype).eps))


def test_a_fixed_point_has_leaves_of_two_precisions(dtype):
    def total(a):
        z = hp.fixed_point(lambda z: [x * y + 1 for x, y in zip(a, z, strict=True)], [0 * x for x in a])
        return sum(x.astype(float) for x in z)

    slopes = jax.jit(jax.grad(total))([jnp.array(0.5, dtype), jnp.array(0.5, float)])
    close([float(slope) for slope in slopes], [4, 4], 8 * float(jnp.finfo(dtype).eps))


def test_the_body_of_a_fixed_point_stays_strict(dtype):
    with pytest.raises(jax.dtypes.TypePromotionError):
        hp.fixed_point(lambda z: z / 2 + jnp.ones((), jnp.float16), jnp.zeros((), dtype))


def test_covariance(dtype):
    w = hp.Param(jnp.ones(3, dtype), mask=[T, T, F], bounds=(0, [1, 2, 3]))
    equal(jax.jit(lambda w: hp.covariance(lambda w: w[0] ** 2 / 2 + 2 * w[1] ** 2, w))(w), np.diag([1, 0.25]))


def test_log_det(dtype):
    def log_det():
        tree = [hp.Param(jnp.full(2, 5, dtype), bounds=(0, 10)), hp.derived.positive_definite(jnp.eye(2, dtype=dtype))]
        vector, unravel = hp.ravel(tree, unbounded=True)
        return unravel.log_det(vector)

    close(float(compiled(log_det)), np.log(4), 2 * float(jnp.finfo(dtype).eps))
