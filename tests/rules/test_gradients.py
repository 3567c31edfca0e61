"""Promise 1: the derivative with respect to a held entry is exactly zero, by every route and transform."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KINDS, RUNS, F, T, close, cycled, equal, make, pairwise
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import hijax_params as hp

X = np.array([0.5, -1.0, 2.0], np.float32)
MASK = np.array([T, F, T])


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


HELD = ["masked", "frozen"]
each_kind_held_and_run = pytest.mark.parametrize(
    ("kind", "held", "run"), pairwise(KINDS, HELD, RUNS), indirect=["held"]
)


@pytest.fixture(params=HELD)
def held(request, kind):
    """A Param of X, and which of its entries train."""
    if request.param == "masked":
        return make(X, kind, mask=MASK), MASK
    return make(X, kind, frozen=True), np.zeros(3, bool)


def cubes(p):
    return jnp.sum(p**3)


@jax.custom_vjp
def cubes_by_custom_vjp(p):
    return cubes(p)


cubes_by_custom_vjp.defvjp(lambda p: (cubes(p), p), lambda p, g: (jax.tree.map(lambda x: 3 * g * x**2, p),))


@jax.custom_jvp
def cubes_by_custom_jvp(p):
    return cubes(p)


cubes_by_custom_jvp.defjvp(lambda p, t: (cubes(p[0]), jnp.sum(3 * p[0].raw ** 2 * t[0].raw)))

ROUTES = {
    "value": lambda p: cubes(p.value),
    "raw": lambda p: cubes(p.raw),
    "operator": cubes,
    "jnp": lambda p: jnp.sum(jnp.power(p, 3)),
    "index": lambda p: p[0] ** 3 + cubes(p[1:]),
    "iteration": lambda p: sum(x**3 for x in p),
    "method": lambda p: cubes(p.reshape(3, 1).T),
    "unwrap": lambda p: jax.lax.integer_pow(hp.unwrap(p), 3).sum(),
    "leaves": lambda p: sum(cubes(x) for x in jax.tree.leaves(p)),
    "ravel_pytree": lambda p: cubes(ravel_pytree(p)[0]),
    "jit": jax.jit(cubes),
    "jit returns it": lambda p: cubes(jax.jit(lambda p: p)(p)),
    "checkpoint": jax.checkpoint(cubes),
    "scan closure": lambda p: jax.lax.scan(lambda c, _: (c + cubes(p) / 2, None), 0.0, length=2)[0],
    "scan carry": lambda p: jax.lax.scan(lambda p, _: (p, cubes(p)), p, length=2)[1].mean(),
    "cond": lambda p: jax.lax.cond(p[0] > 0, cubes, lambda p: p.sum(), p),
    "cond returns it": lambda p: cubes(jax.lax.cond(p[0] > 0, lambda p: p, lambda p: p, p)),
    "switch returns it": lambda p: cubes(jax.lax.switch(jnp.int32(1), [lambda p: p, lambda p: p], p)),
    "vmap": lambda p: jax.vmap(lambda s, p: s * cubes(p), (0, None))(jnp.array([0.25, 0.75]), p).sum(),
    "custom_vjp": cubes_by_custom_vjp,
    "custom_jvp": cubes_by_custom_jvp,
    "shard_map": lambda p: jax.shard_map(
        cubes, mesh=jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), in_specs=P(), out_specs=P()
    )(p),
}


@pytest.mark.parametrize(("route", "kind", "held", "run"), pairwise(ROUTES, KINDS, HELD, RUNS), indirect=["held"])
def test_no_route_reaches_a_held_entry(route, held, run):
    p, trainable = held
    if (p.storage, route) == ("hijax", "shard_map"):
        run = jax.jit  # JAX runs no hijax primitive in an eager shard_map: see docs/storage.md
    grad = run(jax.grad(ROUTES[route]))(p)
    close(grad.raw, 3 * X**2 * trainable)
    equal(np.asarray(grad.raw)[~trainable], 0)


def test_a_penalty_over_the_leaves_obeys_each_rule(run):
    x = jnp.array([1.0, 2.0])
    params = [hp.Param(x, frozen=True), hp.Param(x, mask=[T, F]), hp.Param(x)]
    grads = run(jax.grad(ROUTES["leaves"]))(params)
    equal([g.raw for g in grads], [[0, 0], [3, 0], [3, 12]])


@each_kind_held_and_run
def test_forward_mode_ignores_the_tangents_of_held_entries(held, run):
    p, trainable = held
    tangent = jax.tree.map(jnp.ones_like, p)
    expected = np.sum(3 * X**2 * trainable)

    def looped(p):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + cubes(p) / 2), (0, 0.0))[1]

    for f in (cubes, jax.jit(cubes), looped, ROUTES["leaves"]):
        close(run(lambda p, t, f=f: jax.jvp(f, (p,), (t,))[1])(p, tangent), expected)
        close(run(lambda p, t, f=f: jax.linearize(f, p)[1](t))(p, tangent), expected)


@each_kind_held_and_run
def test_vjp_and_the_transposed_linearization_agree(held, run):
    p, trainable = held
    cotangent = jnp.array([1.0, 2.0, 3.0])
    expected = np.cos(X) * cotangent * trainable
    close(run(lambda p: jax.vjp(jnp.sin, p)[1](cotangent)[0].raw)(p), expected)
    close(run(lambda p: jax.linear_transpose(jax.linearize(jnp.sin, p)[1], p)(cotangent)[0].raw)(p), expected)


def test_a_cotangent_may_be_a_param(held):
    p, trainable = held
    _, backward = jax.vjp(lambda p: jax.tree.map(lambda x: 2 * x, p), p)
    close(backward(jax.tree.map(jnp.ones_like, p))[0].raw, 2 * trainable)


JACOBIANS = [jax.jacfwd, jax.jacrev]


@pytest.mark.parametrize(("jacobian", "kind", "held", "run"), pairwise(JACOBIANS, KINDS, HELD, RUNS), indirect=["held"])
def test_jacobians_have_zero_columns(jacobian, held, run):
    p, trainable = held
    close(run(jacobian(lambda p: jnp.cumsum(p**2)))(p).raw, np.tril(np.ones((3, 3))) * 2 * X * trainable)


@pytest.mark.parametrize(("outer", "inner", "kind", "run"), pairwise(JACOBIANS, JACOBIANS, KINDS, RUNS))
def test_held_entries_have_no_curvature(outer, inner, kind, run):
    def loss(p):
        return (p[0] + p[1]) ** 2 / 2

    p = make([1.0, 2.0], kind, mask=[F, T])
    equal(run(outer(inner(lambda x: loss(make(x, kind, mask=[F, T])))))(p.raw), [[0, 0], [0, 1]])
    if (outer, inner, kind) != (jax.jacfwd, jax.jacfwd, "dynamic"):  # the next test has that limit
        equal(run(outer(lambda p: inner(loss)(p).raw))(p).raw, [[0, 0], [0, 1]])


def test_a_forward_jacobian_with_a_dynamic_mask_is_loud_inside_forward_mode():
    """The Jacobian has no mask, and forward mode cannot tell it from an argument that has lost its own."""
    p, hessian = make([1.0, 2.0], "dynamic", mask=[F, T]), jax.jacfwd(jax.jacfwd(lambda p: p.sum() ** 2))
    with pytest.raises(ValueError, match="dynamic mask of this Param is lost.*jax.hessian"):
        hessian(p)
    assert np.isnan(jax.tree.leaves(jax.jit(hessian)(p))[0]).all()


@pytest.mark.parametrize("kind", ["array", "hijax", "compact"])
def test_hessian_of_a_param_is_a_param_of_params(kind, run):
    hessian = run(jax.hessian(lambda p: p.sum() ** 2 / 2))(make(X, kind, mask=MASK))
    equal(hessian.raw.raw, np.outer(MASK, MASK))


def test_third_order(held):
    p, trainable = held
    third = jax.jit(jax.jacfwd(lambda p: jax.jacrev(lambda p: jax.grad(lambda p: p.sum() ** 3)(p).raw)(p).raw))(p)
    equal(third.raw, 6 * np.einsum("i,j,k", *[trainable] * 3))


def test_per_example_gradients(held):
    p, trainable = held
    xs = np.arange(6.0).reshape(2, 3)
    close(jax.vmap(jax.grad(lambda p, x: p @ x), (None, 0))(p, xs).raw, xs * trainable)


def test_an_infinite_slope_at_a_held_entry_gives_zero(kind, run):
    equal(run(jax.grad(lambda p: jnp.sqrt(p).sum()))(make([0.0, 4.0], kind, mask=[F, T])).raw, [0, 0.25])


@pytest.mark.parametrize("order", [jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f))])
def test_freezing_inside_a_trace_stops_later_reads_only(order, kind):
    def loss(p):
        before = 2 * p
        p.frozen = True
        during = 5 * p + ROUTES["leaves"](p)
        p.frozen = False
        return before + during + 100 * p

    p = make(1.0, kind)
    assert order(loss)(p).raw == 102
    assert not p.frozen


@each_kind_held_and_run
def test_what_was_held_on_entry_stays_held(held, run):
    def loss(p):
        p.frozen, p.mask = False, True
        return cubes(p)

    p, trainable = held
    close(run(jax.grad(loss))(p).raw, 3 * X**2 * trainable)


@each_kind_held_and_run
def test_assigned_values_obey_the_rules(held, run):
    def loss(x, p):
        p = p.copy()
        p.value = 2 * x
        p[0] = 3 * x[0]
        return sum(leaf.sum() for leaf in jax.tree.leaves(p))

    p, trainable = held
    close(run(jax.grad(loss))(jnp.ones(3), p), np.array([3, 2, 2]) * trainable)


def test_mapping_grad_over_whole_params(kind):
    params = {"p1": make(0.0, kind, frozen=True), "p2": make(2.0, kind), "o": 2.0}
    grads = jax.tree.map(jax.grad(jnp.sin), params, is_leaf=hp.is_param)
    close([grads["p1"].raw, grads["p2"].raw, grads["o"]], [0, -0.41614684, -0.41614684])


def test_the_rule_can_meet_a_tangent(run):
    grad = run(jax.grad(lambda p: jax.nn.softmax(p)[0]))(hp.Param(X, mask=MASK))
    close(grad.raw, jax.grad(lambda x: jax.nn.softmax(x)[0])(X) * MASK)


WRAPPERS = [*RUNS, lambda f: lambda v: jax.vmap(f)(v[None])[0]]


@pytest.mark.parametrize(("wrapper", "kind", "held"), pairwise(WRAPPERS, KINDS, HELD), indirect=["held"])
def test_leaves_that_the_user_puts_in_obey_the_rules(wrapper, held):
    p, trainable = held
    vector, unravel = ravel_pytree(p)
    grad = jax.jit(jax.grad(wrapper(lambda vector: ROUTES["leaves"](unravel(vector)))))(vector)
    close(unravel(grad).raw, 3 * X**2 * trainable)


@jax.custom_vjp
def square(x):
    return x**2


square.defvjp(lambda x: (x**2, x), lambda x, g: (jax.tree.map(lambda x: 2 * x * g, x),))


@pytest.mark.parametrize(("kind", "run"), cycled(KINDS, RUNS))
def test_a_custom_derivative_for_arrays_sees_the_value(kind, run):
    positive = make(2.0, kind, constraint=hp.constraints.positive())
    close(run(jax.jacfwd(lambda y: jax.scipy.special.xlogy(positive, y)))(3.0), 2 / 3)
    close(run(jax.grad(square))(positive).raw, 4 * (1 - np.exp(-2)))
    close(run(jax.grad(square))(make(2.0, kind, hook=hp.hooks.scale(-1))).raw, -4)
    clipped = make([1.0, 2.0, 3.0], kind, hook=hp.hooks.clip(-0.1, 0.1))
    close(run(jax.grad(lambda p: jax.nn.softmax(p) @ jnp.array([3, -1, 2])))(clipped).raw, [0.1, -0.1, 0.1])


def test_no_tracer_leaks(held):
    p, trainable = held
    traced = jax.jit(jax.grad(lambda p: cubes(hp.wrap(p, hook=None))))
    with jax.checking_leaks():
        traced.trace(p)  # only this: in jax 0.10 the checker reports JAX's own lowering of any hijax type
    close(traced(p).raw, 3 * X**2 * trainable)


@pytest.mark.parametrize(("dtype", "kind", "run"), pairwise([jnp.bfloat16, jnp.float16, jnp.complex64], KINDS, RUNS))
def test_gradients_keep_the_dtype(dtype, kind, run):
    grad = run(jax.grad(lambda p: (p * p).real.sum()))(make(jnp.array([1, 2], dtype), kind, mask=[F, T]))
    assert grad.dtype == grad.raw.dtype == dtype
    equal(grad.raw, [0, 4])


A = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.2], [0.5, 0.2, 5.0]], np.float32)
SOLVERS = {
    "cg": lambda matvec, b: jax.scipy.sparse.linalg.cg(matvec, b)[0],
    "gmres": lambda matvec, b: jax.scipy.sparse.linalg.gmres(matvec, b)[0],
    "bicgstab": lambda matvec, b: jax.scipy.sparse.linalg.bicgstab(matvec, b)[0],
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_take_trees_of_params(solver):
    def loss(b):
        x = SOLVERS[solver](lambda v: jax.tree.map(lambda leaf: A @ leaf, v), b)
        return x["masked"].sum() + x["frozen"].sum() + x["free"].sum()

    b = {"masked": hp.Param(X, mask=MASK), "frozen": hp.Param(X, frozen=True), "free": hp.Param(X)}
    grads = jax.jit(jax.grad(loss))(b)
    # The solution has the structure of `b`, so its own held entries pass no derivative either.
    close(grads["masked"].raw, np.linalg.solve(A, MASK * 1.0) * MASK, 1e-3)
    close(grads["free"].raw, np.linalg.solve(A, np.ones(3)), 1e-3)
    equal(grads["frozen"].raw, 0)


def test_a_solver_may_close_over_params(held):
    def loss(diagonal):
        return SOLVERS["cg"](lambda v: A @ v + diagonal * v, jnp.ones(3)).sum()

    p, trainable = held
    close(jax.jit(jax.grad(loss))(p).raw, -(np.linalg.solve(A + np.diag(X), np.ones(3)) ** 2) * trainable, 1e-3)


def test_maps_that_change_shapes_or_types_do_not_raise(kind):
    p = make(np.ones((2, 3), np.float32), kind, mask=MASK)

    def squares(p):
        return jax.tree.map(lambda x: jnp.sum(x**2), p)

    for derivative, f in [(jax.grad, squares), (jax.grad, jax.jit(squares)), (jax.jacfwd, squares)]:
        penalty = jax.jit(derivative(lambda p, f=f: sum(jax.tree.leaves(f(p)))))
        equal(penalty(p).raw, 2 * np.broadcast_to(MASK, (2, 3)))
    assert "None" in repr(jax.tree.map(lambda x: None, p))
    assert jax.tree.leaves(jax.tree.map(lambda x: "label", p))[0] == "label"


def test_a_frozen_argument_has_no_backward_pass_even_before_compilation(kind):
    def products(p):
        return str(jax.make_jaxpr(jax.grad(lambda p: jnp.sum(p @ A)))(p)).count("dot_general")

    assert products(make(X, kind, frozen=True)) == products(make(X, kind)) - 1


def test_a_frozen_right_hand_side_of_a_linear_solve():
    def loss(params):
        sides = [2 * x for x in hp.unwrap(params)]
        x = jax.lax.custom_linear_solve(
            lambda x: [2 * x[0], x[1]], sides, lambda _, b: [b[0] / 2, b[1]], symmetric=True
        )
        return jnp.sum(x[0] * x[1] ** 2)

    params = [hp.Param(jnp.full(3, 5.0), frozen=True), jnp.ones(3)]
    np.testing.assert_allclose(hp.unwrap(jax.grad(loss)(params)), [np.zeros(3), np.full(3, 5 * 8)])
    np.testing.assert_allclose(jax.hessian(lambda x: loss([params[0], x]))(params[1]), 5 * 8 * np.eye(3))


@pytest.mark.parametrize(
    ("change", "slope"),
    [
        (lambda p: hp.unfreeze(hp.freeze(p, dtype=jnp.bfloat16)), [1, 1, 1]),
        (copy.deepcopy, [1, 1, 1]),
        (lambda p: hp.map(lambda w: 2 * w, p), [2, 1, 2]),
        (lambda p: hp.wrap(p, storage="compact"), [1, 1, 1]),
    ],
    ids=["cast", "deepcopy", "hp.map", "storage"],
)
def test_a_release_inside_a_trace_works_after_a_tree_function(change, slope, kind):
    def loss(x):
        return change(make(x, kind, mask=MASK)).replace(mask=True).astype(float).sum()

    equal(jax.grad(loss)(X), slope)
