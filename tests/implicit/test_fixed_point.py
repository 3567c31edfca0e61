"""fixed_point: closed forms, unrolled iteration and Optimistix agree with it, and failure is never silent."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from helpers import IS_LONG, KINDS, F, T, close, equal, make

import hijax_params as hp

RANDOM = np.random.default_rng(0)
W = (0.25 * RANDOM.normal(size=(4, 4))).astype(np.float32)  # not symmetric, so a missing transpose shows
B, WEIGHTS = RANDOM.normal(size=(2, 4)).astype(np.float32)


def geometric(a, **options):
    """1 / (1 - a)"""
    return hp.fixed_point(lambda z: a * z + 1, 0.0, **options)


def newton(fn, z0):
    return optx.fixed_point(lambda z, _: fn(z), optx.Newton(rtol=1e-6, atol=1e-6), z0).value


def raises(match):
    # The type is JAX's own from compiled code, and differs between a first call and a cached one.
    return pytest.raises((RuntimeError, ValueError), match=match)


MODES = ["", "f", "r", *map("".join, itertools.product("fr", repeat=2)), "rrr", "frf"]


@pytest.mark.parametrize("modes", MODES if IS_LONG else ["rf", "rrr"], ids=lambda modes: modes or "value")
def test_derivatives_of_a_geometric_series_in_any_mix_of_modes(modes):
    function = geometric
    for mode in modes:
        function = (jax.jacfwd if mode == "f" else jax.grad)(function)
    close(jax.jit(function)(0.5), [2, 4, 16, 96][len(modes)], 2e-6)


def test_it_needs_no_jit_around_the_gradient():
    close(jax.value_and_grad(geometric)(0.5), (2, 4))


def unrolled(layer, z0, w):
    return jax.lax.scan(lambda z, _: (layer(z, w), None), z0, length=300)[0]


def by_optimistix(layer, z0, w):
    return optx.fixed_point(layer, optx.FixedPointIteration(1e-14, 1e-14), z0, w).value


@pytest.mark.parametrize("peer", [unrolled, by_optimistix] if IS_LONG else [unrolled])
def test_a_pytree_agrees_with_a_peer(peer, x64):
    z0 = {"h": jnp.zeros(4), "rest": (jnp.zeros(()), None)}

    def layer(z, w):
        return {"h": jnp.tanh(w @ z["h"] + B + z["rest"][0]), "rest": (0.2 * jnp.sin(z["h"].sum()), None)}

    def loss(solve):
        return jax.jit(jax.value_and_grad(lambda w: solve(w)["h"] @ WEIGHTS))(W.astype(float))

    ours = loss(lambda w: hp.fixed_point(lambda z: layer(z, w), z0))
    other = loss(lambda w: peer(layer, z0, w))
    close(ours[0], other[0], 1e-12)
    close(ours[1], other[1], 1e-12)


def linear_gradient(w=W):
    """Of `WEIGHTS @ z` with respect to `w`, where `z = w @ z + B`."""
    inverse = np.linalg.inv(np.eye(4) - w)
    return np.outer(WEIGHTS @ inverse, inverse @ B)


def linear_loss(w, **options):
    return hp.fixed_point(lambda z: w @ z + B, jnp.zeros(4), **options) @ WEIGHTS


@pytest.mark.parametrize("kind", KINDS if IS_LONG else ["dynamic"])
def test_masks_hold_and_a_hook_runs_once_on_the_total(kind):
    mask = np.array([[T], [F], [T], [T]])
    gradient = jax.jit(jax.grad(jax.jit(linear_loss)))(make(W, kind, mask=mask, hook=hp.hooks.clip(-0.5, 0.5)))
    expected = linear_gradient() * mask
    assert 0 < np.sum(abs(expected) > 0.5) < 12
    close(gradient.raw, expected.clip(-0.5, 0.5), 1e-4)
    equal(gradient.raw[1], 0)


def test_held_entries_have_no_curvature():
    def loss(ab):
        p = hp.Param(ab, mask=[T, F], storage="hijax")
        return hp.fixed_point(lambda z: jax.jit(lambda p: p[0] * z + p[1])(p), hp.Param(ab[1]))

    close(jax.jit(jax.hessian(loss))(jnp.array([0.5, 1.0])), [[16, 0], [0, 0]])


def test_a_leaf_may_depend_on_no_parameter():
    def loss(a):
        return hp.fixed_point(lambda z: (a * z[0] + z[1], z[1] / 2 + 0.5), (0.0, 0.0))[0]

    close(jax.jit(jax.grad(jax.grad(loss)))(0.5), 16)


def test_a_frozen_parameter_gets_zero():
    assert jax.jit(jax.grad(geometric))(hp.Param(0.5, frozen=True)).raw == 0


def test_ref_params_train_and_state_advances_once_at_the_solution():
    a, total = hp.Param(0.5, storage="ref"), hp.Param(1.0, storage="ref")

    def layer(z):
        new = a * z + total
        total.value += z
        return new

    trainer = hp.Trainer(optax.sgd(0.01), a)
    close(jax.jit(lambda: trainer.step(hp.fixed_point, layer, 0.0))(), 2)
    close([a.value, total.value], [0.46, 3])


def test_aux_comes_from_the_solution_and_one_key_serves_all_steps():
    def loss(a, key):
        z, aux = hp.fixed_point(lambda z: (a * z + jax.random.normal(key), {"y": a * z}), 0, has_aux=True)
        return aux["y"], z

    key = jax.random.key(0)
    close(jax.jit(jax.grad(loss, has_aux=True))(0.5, key), np.array([4, 2]) * jax.random.normal(key))


def test_it_works_under_scan_and_checkpoint():
    close(jax.jit(jax.grad(lambda a: jax.lax.map(jax.checkpoint(geometric), a).sum()))(np.array([0.5, 0.75])), [4, 16])


def test_members_of_a_named_axis_may_be_coupled():
    def solve(b, **options):
        return hp.fixed_point(lambda z: jax.lax.pmean(z, "batch") / 2 + b, b, **options)  # b + mean(b)

    gradient = jax.grad(lambda b: jax.vmap(solve, axis_name="batch")(b) @ np.array([1.0, 99.0]))
    close(jax.jit(gradient)(np.array([1.0, 2.0])), [51, 149])
    with pytest.raises(ValueError, match="cannot work across the named axes"):
        jax.vmap(lambda b: solve(b, linear_solver="gmres"), axis_name="batch")(B)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit", "Manual"])
def test_a_failure_on_one_device_raises_on_all(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType[axis_type.replace("Manual", "Auto")],))

    def solve(a):
        return hp.fixed_point(lambda z: a * z + 1, jnp.zeros(a.shape))

    if axis_type == "Manual":
        solve = jax.shard_map(solve, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    gradient = jax.jit(jax.grad(lambda w, a: solve(w * a).sum()))
    good, bad = (jax.device_put(np.array(a), jax.NamedSharding(mesh, jax.P("data"))) for a in ([0.5, 0.75], [0.5, 2]))
    with jax.set_mesh(mesh if axis_type == "Explicit" else None):
        close(gradient(1.0, good), 0.5 * 4 + 0.75 * 16)
        with raises("fixed_point did not converge"):
            jax.block_until_ready(gradient(1.0, bad))


def test_it_nests_with_custom_gradient():
    def doubled(apply, params):
        output, vjp = jax.vjp(apply, params)
        return output, lambda cotangent: vjp(2 * cotangent)

    def inside(a):
        return hp.fixed_point(lambda z: hp.custom_gradient(lambda z: a * z, jax.vjp)(z) + 1, 0.0)

    close(jax.jit(jax.grad(lambda a: hp.custom_gradient(lambda: geometric(a), doubled)() + inside(a)))(0.5), 8 + 4)


@pytest.mark.parametrize("linear_solver", ["iteration", "gmres"])
def test_the_adjoint_is_as_accurate_for_tiny_and_huge_cotangents(linear_solver):
    pull = jax.jit(lambda cotangent: jax.vjp(lambda w: linear_loss(w, linear_solver=linear_solver), W)[1](cotangent)[0])
    for size in (1e-30, 1.0, 1e30):
        close(np.asarray(pull(size), float) / size, linear_gradient(), 1e-4)
    equal(pull(0.0), 0)
    assert np.isnan(pull(np.inf)).all()  # loss scaling looks for this, so it is passed on


def test_the_tolerance_follows_the_scale_of_each_leaf():
    solve = jax.jit(lambda b, z0: hp.fixed_point(lambda z: (0.1 * z[0] + 9, 0.9 * z[1] + b), (0.0, z0))[1])
    for b in (1e-30, 1e30):
        close(solve(b, 0.0) / b, 10, 1e-4)
    assert abs(solve(0.0, 1.0)) < 1e-10


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 0.02), (jnp.complex64, 1e-6)])
def test_the_guess_takes_the_dtype_of_the_function(dtype, tolerance):
    a = jnp.asarray(0.5j if dtype == jnp.complex64 else 0.5, dtype)
    z, slope = jax.jit(lambda a: jax.jvp(geometric, (a,), (jnp.ones_like(a),)))(a)
    assert z.dtype == slope.dtype == dtype
    close([complex(z), complex(slope)], [(1 - complex(a)) ** -1, (1 - complex(a)) ** -2], tolerance)


def directly(fn, z0):
    return jnp.linalg.solve(np.eye(4) - jax.jacfwd(fn)(z0), fn(0 * z0))


@pytest.mark.parametrize("solver", [directly, newton] if IS_LONG else [directly])
def test_a_users_solver_finds_a_repelling_point_and_its_gradient(solver):
    assert max(abs(np.linalg.eigvals(8 * W))) > 1
    close(jax.jit(jax.grad(lambda w: linear_loss(w, solver=solver)))(8 * W), linear_gradient(8 * W), 1e-4)


def test_a_users_solvers_are_used_and_checked():
    def solve(answer, factor):
        options = {"solver": lambda fn, z0: answer, "linear_solver": lambda matvec, b: factor * b / matvec(1.0)}
        return jax.value_and_grad(geometric)(2.0, **options)

    solve = jax.jit(solve)
    close(solve(-1.0, 1.0), (-1, 1))
    with raises("fixed_point did not converge: the residual is 0.0833"):
        jax.block_until_ready(solve(-1.1, 1.0))
    with raises("the linear solve .* did not converge"):
        jax.block_until_ready(solve(-1.0, 1.1))


def test_divergence_raises():
    with pytest.raises(RuntimeError, match="did not converge: the residual is NaN or inf after 128 steps"):
        geometric(2.0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jacfwd] if IS_LONG else [jax.grad])
def test_one_failure_in_a_batch_raises_under_jit(transform):
    solve = jax.jit(jax.vmap(transform(geometric)))
    assert np.isfinite(solve(jnp.array([0.5, 0.2]))).all()
    for a, message in [(2.0, "is NaN or inf"), (np.nan, "is NaN or inf"), (1.0, "is 0.000244, .* after 4096 steps")]:
        with raises(f"did not converge: the residual {message}"):
            jax.block_until_ready(solve(jnp.array([0.5, a])))


def test_a_backend_that_swallows_the_error_gives_nan(monkeypatch):
    errors, pure_callback = [], jax.pure_callback

    def swallowing(callback, result_type, *args, **options):
        def swallow(one, *details):
            try:
                return callback(one, *details)
            except RuntimeError as error:
                errors.append(str(error))
                return np.ones_like(one)

        return pure_callback(swallow, result_type, *args, **options)

    monkeypatch.setattr(jax, "pure_callback", swallowing)
    solve = jax.jit(jax.vmap(jax.value_and_grad(lambda a: geometric(a, max_steps=20))))
    close(solve(np.array([0.2, 0.99])), [[1.25, np.nan], [1.25**2, np.nan]])
    assert "fixed_point did not converge" in errors[0]


def test_a_gradient_that_does_not_need_the_solution_still_raises():
    gradient = jax.jit(jax.grad(lambda b: hp.fixed_point(lambda z: z / 2 + b, 1e30, max_steps=50)))
    with raises("\nRuntimeError: fixed_point did not converge"):
        jax.block_until_ready(gradient(1.0))


@pytest.mark.parametrize("linear_solver", ["iteration", "gmres"])
def test_a_singular_adjoint_raises(linear_solver):
    gradient = jax.grad(lambda b: hp.fixed_point(lambda z: z + b, 1.0, tol=1e-3, linear_solver=linear_solver))
    with raises("the linear solve for the derivative of fixed_point did not converge"):
        jax.block_until_ready(jax.jit(gradient)(0.0))


def test_info_takes_the_place_of_the_error():
    solve = jax.jit(jax.value_and_grad(lambda a: geometric(a, tol=0.01, max_steps=10, return_info=True), has_aux=True))
    (z, info), slope = solve(0.5)
    assert (info.converged, info.steps) == (True, 7)
    close([z, info.residual], [2 - 2**-6, 1 / 127])
    close(slope, 4, 0.02)
    (z, info), slope = solve(2.0)
    assert (z, info.converged, info.steps) == (1023, False, 10)
    close(info.residual, 512 / 1023)
    assert np.isnan(slope)


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd] if IS_LONG else [jax.grad])
def test_a_truncated_solve_and_its_derivative_use_what_they_have(mode):
    def loss(b):
        return hp.fixed_point(lambda z: 3 * W @ z + b, jnp.zeros(4), max_steps=3, truncate=True) @ WEIGHTS

    powers = [np.linalg.matrix_power(3 * W, k) for k in range(4)]
    step = jax.jit(lambda b: (loss(b), mode(loss)(b))).lower(B)
    value, gradient = step.compile()(B)
    close(value, WEIGHTS @ sum(powers[:3]) @ B)
    close(gradient, WEIGHTS @ sum(powers))  # the linear solve starts at its right side, and takes three steps too
    assert "callback" not in step.as_text()


def test_a_truncated_solve_still_reports_and_keeps_gmres_within_its_budget():
    def solve(b):
        options = {"max_steps": 1, "truncate": True, "return_info": True, "linear_solver": "gmres"}
        return hp.fixed_point(lambda z: W @ z + b, jnp.zeros(4), **options)

    _, tangent, info = jax.jit(lambda b: jax.jvp(solve, (b,), (WEIGHTS,), has_aux=True))(B)
    assert (info.converged, info.steps) == (False, 1)
    remainder = W @ WEIGHTS  # one step of GMRES goes along this, as far as is best
    image = remainder - W @ remainder
    close(tangent, WEIGHTS + remainder * (image @ remainder) / (image @ image), 1e-4)


def test_atol_serves_a_solution_of_zero():
    z, info = hp.fixed_point(lambda z: z / 2, 1.0, tol=1e-6, atol=1e-3, return_info=True)
    assert (z, info.steps) == (2**-10, 10)


def test_memory_has_no_jacobian_and_does_not_grow_with_the_steps():
    def temporary_bytes(max_steps):
        def loss(b):
            return hp.fixed_point(lambda z: jnp.tanh(jnp.roll(z, 1) / 2 + b), b, max_steps=max_steps).sum()

        return jax.jit(jax.grad(loss)).lower(np.ones(4096, np.float32)).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(30) == temporary_bytes(30_000) < 16 * 4096 * 4


@pytest.mark.parametrize(
    ("fn", "z0", "options", "message"),
    [
        (lambda z: z + B, 0.0, {}, r"returned float32\[4\] for float32\[\]"),
        (lambda z: (z, z), 0.0, {}, "must keep the structure"),
        (lambda z: z, {"count": 1}, {}, "returned int32 at 'count'"),
        (jnp.cos, None, {}, "holds no array"),
        (jnp.cos, 0.0, {"has_aux": True}, "must return a pair"),
        (jnp.cos, 0.0, {"solver": lambda fn, z: (z, 3)}, "`solver` returned"),
        (jnp.cos, 0.0, {"solver": optx.Newton(1e-3, 1e-3)}, "`solver` to be None or a function"),
        (jnp.cos, 0.0, {"linear_solver": "cg"}, "`linear_solver` to be"),
        (jnp.cos, 0.0, {"tol": 0}, "`tol` to be"),
        (jnp.cos, 0.0, {"atol": -1}, "`atol` to be"),
        (jnp.cos, 0.0, {"max_steps": 1e3}, "`max_steps` to be"),
    ],
)
def test_mistakes_are_explained(fn, z0, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: hp.fixed_point(fn, z0, **options))


def test_a_small_leaf_of_the_cotangent_is_solved_too():
    def f(a):
        large, small = hp.fixed_point(lambda z: (0.1 * z[0] + 1, a * z[1] + 1), (0.0, 0.0))
        return 1e7 * large + small

    close(jax.jit(jax.grad(f))(0.99), 1 / 0.01**2, 1e-3)


def test_a_coarse_leaf_does_not_loosen_the_others():
    @jax.jit
    def solve(a):
        return hp.fixed_point(lambda z: (a * z[0] + 1, z[1] / 2 + 1), (0.0, jnp.bfloat16(0)), return_info=True)

    close(solve(0.99)[0][0], 100, 1e-3)
    assert not solve(1.01)[1].converged
