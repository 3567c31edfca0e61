"""A hook runs once for each read, on every reverse path, and leaves forward mode alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KINDS, RUNS, F, T, close, equal, make, pairwise

import hijax_params as hp

CLIP = hp.hooks.clip(-0.5, 0.5)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def cubes(p):
    return jnp.sum(p**3)


def once_by_scan(f):
    return lambda p: jax.lax.scan(lambda c, _: (c + f(p), None), 0.0, length=1)[0]


PATHS = {
    "plain": cubes,
    "jit": jax.jit(cubes),
    "checkpoint": jax.checkpoint(cubes),
    "scan": once_by_scan(cubes),
    "checkpoint in scan": once_by_scan(jax.checkpoint(cubes)),
    "cond": lambda p: jax.lax.cond(True, cubes, jnp.sum, p),
    "index": lambda p: cubes(p[jnp.arange(2)]),
    "primal of a jvp": lambda p: jax.jvp(lambda s: s * cubes(p), (1.0,), (1.0,))[0],
}


@pytest.mark.parametrize(("path", "kind", "run"), pairwise(PATHS, KINDS, RUNS))
def test_a_hook_runs_once_on_every_reverse_path(path, kind, run):
    params = [make([0.1, 2.0], kind, hook=hook) for hook in (CLIP, hp.hooks.scale(2))]
    clipped, doubled = run(jax.grad(lambda params: sum(map(PATHS[path], params))))(params)
    close(clipped.raw, [0.03, 0.5])
    close(doubled.raw, [0.06, 24])


@pytest.mark.parametrize("path", ["plain", "jit", "checkpoint in scan"])
def test_a_trainer_runs_hooks(path):
    p = make([0.1, 2.0], "ref", hook=CLIP)
    hp.Trainer(optax.sgd(1.0), p).step(lambda: PATHS[path](p))
    close(p.value, [0.07, 1.5])


def test_a_transposed_linearization_runs_the_hook(kind):
    p = make([0.1, 2.0], kind, hook=CLIP)
    close(jax.linear_transpose(jax.linearize(cubes, p)[1], p)(1.0)[0].raw, [0.03, 0.5])


def test_forward_mode_is_unchanged(kind, run):
    close(run(jax.jacfwd(cubes))(make([0.1, 2.0], kind, hook=CLIP)).raw, [0.03, 12])


def test_second_order(kind, run):
    def gradient(p):
        return jax.grad(cubes)(p).raw

    close(run(jax.jacfwd(gradient))(make([0.1, 2.0], kind, hook=CLIP)).raw, [[0.6, 0], [0, 0]])
    doubled = make(1.0, kind, hook=hp.hooks.scale(2))
    close(run(jax.jacfwd(gradient))(doubled).raw, 2 * 6)  # the derivative of the hooked gradient
    close(run(jax.jacrev(gradient))(doubled).raw, 2 * 2 * 6)  # a second reverse pass meets the hook again


def test_each_read_is_hooked_on_its_own(kind):
    p = make(1.0, kind, hook=hp.hooks.clip(-1, 1))

    def twice(w):
        return 0.8 * w + 0.8 * w

    close(jax.grad(twice)(p).raw, 1.6)
    close(jax.grad(lambda p: twice(hp.unwrap(p)))(p).raw, 1.0)


def test_a_hook_neither_sees_nor_revives_held_entries(kind, run):
    p = make([1.0, 1.0], kind, mask=[F, T], hook=lambda g: g + g.sum() + 1)
    equal(run(jax.grad(lambda p: p @ jnp.array([100.0, 3.0])))(p).raw, [0, 7])
    equal(run(jax.grad(jnp.sum))(p.replace(frozen=True)).raw, [0, 0])


def test_under_vmap_a_hook_sees_one_member():
    def loss(x):
        return hp.Param(x, hook=hp.hooks.clip_norm(1)) @ jax.lax.stop_gradient(x)

    xs = jnp.array([[3.0, 4.0], [0.3, 0.4]])
    close(jax.vmap(jax.grad(loss))(xs), [[0.6, 0.8], [0.3, 0.4]])
    close(jax.grad(lambda xs: jax.vmap(loss, 1)(xs).sum())(xs.T).T, [[0.6, 0.8], [0.3, 0.4]])


def test_a_hook_sees_the_gradient_of_the_constrained_value():
    p = hp.Param(np.log(2.0), constraint=hp.constraints.positive(), hook=CLIP)
    close(jax.grad(lambda p: 9 * p)(p).raw, 0.5 * 0.5)


def test_equal_hooks_do_not_recompile():
    traces = []
    f = jax.jit(lambda p: traces.append(1) or cubes(p))
    for bound in (1, 1.0, np.float32(1), 2):
        f(hp.Param(1.0, hook=hp.hooks.clip(-bound, bound)))
    assert len(traces) == 2


def test_a_hook_keeps_the_fast_dispatch_path():
    f = jax.jit(cubes)
    f(hp.Param(1.0, hook=CLIP))
    assert f._cache_size() == 1


@pytest.mark.parametrize("result", [jnp.sum, lambda g: g.astype(jnp.bfloat16), lambda g: None])
def test_a_bad_result_names_the_hook(result, run):
    def my_hook(g):
        return result(g)

    with pytest.raises(TypeError, match=r"hook my_hook received float32\[2\] and returned"):
        run(jax.grad(cubes))(make([1.0, 2.0], hook=my_hook))


@pytest.mark.parametrize(
    ("gradient", "dtype", "expected"),
    [
        ([0, 0], jnp.float32, [0, 0]),
        ([3e30, 4e30], jnp.float32, [0.6, 0.8]),
        ([3e4, 4e4], jnp.float16, [0.6, 0.8]),
        ([3j, 4], jnp.complex64, [0.6j, 0.8]),
        ([], jnp.float32, []),
    ],
)
def test_clip_norm_at_the_extremes(gradient, dtype, expected):
    result = hp.hooks.clip_norm(1)(jnp.array(gradient, dtype))
    assert result.dtype == dtype
    close(result, expected, 1e-3)


def test_clip_norm_has_a_derivative_at_zero():
    equal(jax.jacrev(hp.hooks.clip_norm(1))(jnp.zeros(2)), np.eye(2))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="lo <= hi"):
        hp.hooks.clip(1, -1)
    with pytest.raises(ValueError, match="positive"):
        hp.hooks.clip_norm(0)
    with pytest.raises(TypeError, match="one real number"):
        jax.jit(hp.hooks.scale)(1.0)
