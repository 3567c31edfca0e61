"""At a custom derivative, code for pytrees keeps a Param's rules, and code for arrays gets its value."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix as optx
import pytest
from helpers import F, T, close, equal, make
from jax.experimental.ode import odeint

import hijax_params as hp

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import jaxopt

POSITIVE = hp.constraints.positive()
RULES = {
    "constrained": {"constraint": POSITIVE},
    "hooked": {"hook": hp.hooks.scale(0.5)},
    "dynamic": {"mask": [T, F], "dynamic_mask": True},
}


@pytest.mark.parametrize("nest", [lambda p: {"s": p}, lambda p: p], ids=["in a dict", "alone"])
def test_jaxopt_stays_inside_a_constraint(nest):
    def read(tree):
        return tree["s"] if isinstance(tree, dict) else tree

    solver = jaxopt.LBFGS(lambda tree: (read(tree) + 2) ** 2, maxiter=30)
    s = read(solver.run(nest(hp.Param(1.0, constraint=POSITIVE))).params)
    assert s.constraint == POSITIVE
    assert 0 <= s.value < 1e-2


@pytest.mark.parametrize("rules", RULES)
def test_optimistix_minimises_and_differentiates_a_tree_with_rules(rules):
    start = {"w": hp.Param(jnp.ones(2), **RULES[rules])}
    free = np.array([T, rules != "dynamic"])

    def solved(target):
        solver = optx.NonlinearCG(1e-6, 1e-6) if rules == "hooked" else optx.BFGS(1e-6, 1e-6)
        adjoint = optx.ImplicitAdjoint(linear_solver=lineax.SVD())
        solution = optx.minimise(lambda p, t: jnp.sum((p["w"] - t) ** 2), solver, start, target, adjoint=adjoint)
        return solution.value["w"].sum(), solution.value

    slope, best = jax.grad(solved, has_aux=True)(jnp.array([2.0, 3.0]))
    assert jax.tree.structure(best) == jax.tree.structure(start)
    close(best["w"].value, np.where(free, [2, 3], 1), 1e-3)
    if rules != "hooked":  # the hook scales the derivative of the optimality condition too
        close(slope, 1.0 * free, 1e-3)


@pytest.mark.parametrize("rules", RULES)
def test_equinoxs_custom_vjp_agrees_with_no_custom_rule(rules, run):
    def cubes(tree):
        return jnp.sum(tree["w"] ** 3)

    custom = eqx.filter_custom_vjp(cubes)
    custom.def_fwd(lambda perturbed, tree: (cubes(tree), None))
    custom.def_bwd(lambda _, g, perturbed, tree: jax.vjp(cubes, tree)[1](g)[0])
    x = np.array([1.0, 2.0])
    factor = {"constrained": 1 - np.exp(-x), "hooked": 0.5, "dynamic": np.array([1, 0])}[rules]
    close(run(jax.grad(custom))({"w": hp.Param(x, **RULES[rules])})["w"].raw, 3 * x**2 * factor)


def test_an_identity_on_a_tree_gives_it_back_with_its_rules(run):
    halve = jax.custom_vjp(lambda tree: tree)
    halve.defvjp(lambda tree: (tree, None), lambda _, g: (jax.tree.map(lambda x: x / 2, g),))
    tree = {"w": hp.Param(2.0, constraint=POSITIVE, hook=hp.hooks.scale(-1))}
    assert jax.tree.structure(run(halve)(tree)) == jax.tree.structure(tree)
    close(run(jax.grad(lambda tree: 4 * halve(tree)["w"]))(tree)["w"].raw, -2 * (1 - np.exp(-2)))


def test_rules_for_arrays_get_values_also_inside_a_dict(run):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    product = jax.custom_vjp(lambda p: jnp.multiply(p["a"], p["b"]))
    product.defvjp(lambda p: (p["a"] * p["b"], p), lambda p, g: ({"a": g * p["b"], "b": g * p["a"]},))
    a, slope = hp.Param(2.0, constraint=POSITIVE), 1 - np.exp(-2)
    close(run(jax.grad(lambda a: 3 * reverse(a)))(a).raw, -3 * slope)
    grads = run(jax.grad(product))({"a": a, "b": hp.Param(5.0, hook=hp.hooks.scale(-1))})
    close([grads["a"].raw, grads["b"].raw], [5 * slope, -2])


def test_each_argument_is_judged_by_its_own_use():
    @jax.custom_jvp
    def shifted(tree, by):
        return jax.tree.map(lambda x: x + by, tree)

    shifted.defjvp(lambda x, t: (shifted(*x), jax.tree.map(lambda dx: dx + t[1], t[0])))
    tree, by = [hp.Param(1.0, hook=hp.hooks.scale(3))], hp.Param(2.0, constraint=POSITIVE)
    grads = jax.grad(lambda tree, by: shifted(tree, by)[0].value, (0, 1))(tree, by)
    close([grads[0][0].raw, grads[1].raw], [3, 3 * (1 - np.exp(-2))])


def test_a_map_runs_a_hijax_hook_once_in_any_order_of_jit_and_grad():
    def loss(p):
        return jax.tree.map(lambda x: jnp.sin(x.astype(jnp.float16)), p).value.astype(float)

    p = make(0.0, "hijax", hook=hp.hooks.scale(-1))
    for derivative in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(lambda p: loss(p)))):
        assert derivative(p).raw == -1
    assert jax.jit(lambda p: jax.tree.map(jax.grad(jnp.sin), p))(p).raw == -1
    traced_before = jax.jit(loss)
    traced_before(p)
    with pytest.raises(TypeError, match="hook would run twice"):
        jax.grad(traced_before)(p)


def test_equinoxs_filters_train_a_hijax_param():
    model = hp.wrap(eqx.nn.Linear(2, 1, key=jax.random.key(0)), "weight", storage="hijax", mask=[T, F])
    grads = eqx.filter_jit(eqx.filter_grad(lambda model: model(jnp.ones(2)).sum()))(model)
    new = eqx.apply_updates(model, grads)
    close(new.weight.value - model.weight.value, [[1, 0]])
    assert new.weight.storage == "hijax"


@pytest.mark.parametrize("order", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize("through", [lambda p: jax.tree.map(lambda x: x, p), jax.jit(lambda p: p)], ids=["map", "jit"])
def test_a_release_that_cannot_work_raises(order, through):
    def loss(x):
        return hp.unfreeze(through(hp.freeze(x))).value

    with pytest.raises(TypeError, match="Release it before that call"):
        order(loss)(1.0)
    with pytest.raises(TypeError, match="Release it before that call"):
        order(lambda x: through(hp.Param(x, mask=False)).replace(mask=None).value)(1.0)
    with pytest.raises(TypeError, match="Release it before that call"):
        order(lambda x: jax.jit(lambda p: hp.unfreeze(p).value)(hp.freeze(x)))(1.0)
    assert jax.jit(loss)(2.0) == 2
    equal(jax.jit(lambda x: jax.grad(jnp.sin)(hp.unfreeze(through(hp.freeze(x)))).raw)(0.0), 1)


@pytest.mark.parametrize(
    ("rate", "slope"),
    [
        (hp.Param(0.5, constraint=hp.constraints.custom(jnp.exp, jnp.log)), 0.5),
        (hp.Param(0.5, hook=hp.hooks.scale(-2)), -2),
        (hp.Derived(lambda root: root**2, root=0.5**0.5), 2 * 0.5**0.5),
    ],
    ids=["constrained", "hooked", "derived"],
)
def test_a_solver_that_has_recorded_the_structure_of_its_arguments_gets_the_rules(rate, slope):
    def remaining(rate):
        return odeint(lambda y, t, rate: -rate * y, 1.0, jnp.array([0.0, 1.0]), rate)[-1]

    value, grad = jax.value_and_grad(remaining)(rate)
    close([value, *jax.tree.leaves(grad)], [np.exp(-0.5), -np.exp(-0.5) * slope], 1e-4)


def with_first_entry_set(p):
    p[0] = 2.0
    return p


@pytest.mark.parametrize(
    "change", [lambda p: hp.wrap(p, storage="hijax"), lambda p: hp.freeze(p, dtype=jnp.float32), with_first_entry_set]
)
def test_a_release_that_cannot_work_still_raises_after_the_param_is_rebuilt(change):
    with pytest.raises(TypeError, match="Release it before that call"):
        jax.grad(lambda x: hp.unfreeze(change(jax.jit(lambda p: p)(hp.freeze(x)))).sum())(np.ones(2))
