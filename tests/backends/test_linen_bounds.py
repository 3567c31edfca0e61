"""Bounds in linen: they follow a parameter through initializers, reshapes and stacks."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import IS_LONG, F, T, close, equal, step

import hijax_params as hp
import hijax_params.linen as hpl

KEY = jax.random.key(0)
LOWS = np.array([[-1.0, -2.0], [-3.0, -4.0]])


class Layer(nn.Module):
    options: tuple = ()

    @nn.compact
    def __call__(self, total, _=None):
        return total + self.param("w", hpl.with_rules(nn.initializers.zeros, **dict(self.options)), (2, 2)).sum(), None


def stack(lift, axis, **options):
    stacked = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}}
    more = {"length": 2} if lift is nn.scan else {"in_axes": None, "axis_size": 2}
    return lift(Layer, **stacked, **more)(tuple(options.items()))


def pushed_down(params):
    tx = hp.optimizer(optax.sgd(10.0))
    return jax.jit(lambda params: step(tx, params, tx.init(params))[0])(params)


STACKS = [(nn.vmap, 1, LOWS), (nn.scan, 2, LOWS[0]), (nn.scan, 0, LOWS), (nn.vmap, 1, LOWS[0, 0])]


@pytest.mark.parametrize(("lift", "axis", "lows"), STACKS if IS_LONG else STACKS[:2])
def test_declared_bounds_are_those_of_each_layer(lift, axis, lows):
    variables = jax.jit(stack(lift, axis, bounds=(lows, 1)).init)(KEY, 0.0, None)
    equal(pushed_down(variables)["params"]["w"].value, np.stack([np.broadcast_to(lows, (2, 2))] * 2, axis))


@pytest.mark.parametrize("options", [{}, {"mask": [T, F], "dynamic_mask": True}])
def test_bounds_that_differ_between_layers_pass_through_a_stack(options):
    model, lows = stack(nn.scan, 0), np.stack([LOWS, 2 * LOWS])
    variables = {"params": {"w": hp.Param(np.zeros((2, 2, 2), "f4"), bounds=(lows, 1), **options)}}
    grads, after = jax.jit(
        jax.grad(lambda v: (lambda y, new: (y[0], new))(*model.apply(v, 0.0, None, mutable=True)), has_aux=True)
    )(variables)
    trainable = np.broadcast_to(options.get("mask", T), lows.shape)
    equal(grads["params"]["w"].raw, trainable)
    assert jax.tree.structure(after) == jax.tree.structure(variables)
    equal(pushed_down(after)["params"]["w"].value, lows * trainable)


def test_bounds_follow_the_reshape_of_dense_general():
    init = hpl.with_rules(nn.initializers.zeros, bounds=(LOWS.ravel(), None), mask=[T, T, T, F])
    variables = jax.jit(nn.DenseGeneral((2, 2), kernel_init=init, use_bias=False).init)(KEY, np.ones(1, "f4"))
    equal(pushed_down(variables)["params"]["kernel"].value, [[[-1, -2], [-3, 0]]])


def test_replace_boxed_refuses_a_value_outside_its_bounds_and_takes_a_saturated_one():
    with pytest.raises(ValueError, match="outside its bounds"):
        nn.meta.replace_boxed(hp.Param(0.5, bounds=(0, 1)), 2.0)
    close(nn.meta.replace_boxed(hp.Param(0.5, constraint=hp.constraints.interval(0, 1)), 1.0).value, 1)
