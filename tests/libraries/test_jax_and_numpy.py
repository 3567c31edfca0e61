"""What the table of other libraries rests on: `odeint`, collectives, NumPy's functions and `eqx.tree_at`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F, T, close, equal, make
from jax.experimental.ode import odeint

import hijax_params as hp

POSITIVE, TIMES = hp.constraints.positive(), np.array([0, 1], "f4")


@pytest.mark.parametrize("options", [{"frozen": True}, {"constraint": POSITIVE}], ids=["frozen", "positive"])
def test_odeint_integrates_the_value_of_its_state(options):
    def total(k):
        return odeint(lambda y, t: -k * y, hp.Param(jnp.array([1.0, 0.5]), **options), TIMES)[-1].sum()

    close(jax.jit(jax.value_and_grad(total))(0.5), 1.5 * np.exp(-0.5) * np.array([1, -1]), 1e-4)


def test_a_gradient_flow_keeps_its_params_in_odeint():
    def downhill(params, t):
        return jax.grad(lambda params: -jnp.sum(params["w"] ** 2) / 2)(params)

    path = odeint(downhill, {"w": hp.Param(jnp.ones(2), mask=[T, F])}, TIMES)
    close(path["w"].raw[-1], [np.exp(-1), 1], 1e-4)


def test_odeint_refuses_a_slope_that_is_half_params_and_half_values():
    state = [hp.Param(1.0, constraint=POSITIVE), hp.Param(1.0, constraint=POSITIVE)]
    with pytest.raises(TypeError, match=r"Integrate hp.unwrap\(y0\)"):
        odeint(lambda y, t: [y[0], -y[1]], state, TIMES)


def test_psum_must_add_the_leaves_because_a_gradient_looks_like_its_param():
    p = hp.Param(2.0, constraint=POSITIVE)
    slope = 1 - np.exp(-2)  # of softplus, where it is 2

    def gradient(x):
        return jax.grad(lambda p: x * p)(p)

    twin = gradient(p.raw / slope)
    assert jax.tree.structure(twin) == jax.tree.structure(p)
    close(twin.raw, p.raw)
    summed = jax.vmap(lambda x: jax.lax.psum(gradient(x), "i"), axis_name="i")(jnp.array([1.0, 3.0]))
    close(summed.raw, [4 * slope] * 2)


def test_numpys_ufuncs_take_a_traced_param_and_still_give_numpy_arrays_outside():
    p = hp.Param(jnp.array([1.0, 2.0]), mask=[T, F])
    close(jax.grad(lambda p: jnp.sum(np.sin(p) * np.greater(p, 0)))(p).raw, [np.cos(1), 0])
    assert type(np.sin(p)) is type(np.maximum(0, p)) is np.ndarray and np.add.reduce(p) == 3
    assert isinstance(np.ones(2) - p, jax.Array)
    equal([np.full(2, 3.0) - p, np.full(2, 2.0) > p, np.float32(4) / p], [[2, 1], [T, F], [4, 2]])
    with pytest.raises(TypeError, match="ArrayType"):
        np.add(1, 2, out=p)


@pytest.mark.parametrize("kind", ["array", "dynamic", "compact"])
def test_tree_at_may_select_the_leaves_of_a_traced_param(kind):
    def loss(p):
        def leaves(tree):
            return jax.tree.leaves(jax.tree.map(lambda x: x, tree))[:1]

        return eqx.tree_at(leaves, [p], replace_fn=lambda x: 3 * x)[0].sum()

    equal(jax.jit(jax.grad(loss))(make([1.0, 2.0], kind, mask=[T, F])).raw, [3, 0])
