"""linen's `custom_gradient`: what its rule can do with `apply`, and methods."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, cycled, equal, raws

import hijax_params as hp
import hijax_params.linen as hpl

KEY = jax.random.key(0)
X = np.array([[3.0, 4.0], [0.3, 0.4]], "f4")


def kernels_clipped_per_example(apply, params, batch, is_training):
    names = {(kind, path) for kind, path in zip(apply.kinds, apply.paths, strict=True) if path}
    assert names == {("param", "block/Dense_0/kernel"), ("param", "block/Dense_0/bias"), ("state", "block/calls")}

    def one(x, dy):
        grads = jax.vjp(lambda params: apply(params, x, is_training, gain=1.0), params)[1](dy)[0]
        chosen = apply.select("*/kernel")
        return [g / jnp.maximum(jnp.linalg.norm(g), 1) if c else g for g, c in zip(grads, chosen, strict=True)]

    return apply(params, batch, is_training), lambda dy: ([g.sum(0) for g in jax.vmap(one)(batch, dy)], None, None)


def body(self, x, is_training, *, gain):
    calls = self.variable("counts", "calls", jnp.zeros, ())
    y = gain * nn.Dense(1, kernel_init=nn.initializers.ones)(x) + calls.value
    if is_training:
        calls.value += 1
    return y


decorate = hpl.custom_gradient(rule=kernels_clipped_per_example)


class CompactOutside(nn.Module):
    __call__ = nn.compact(decorate(body))


class CompactInside(nn.Module):
    @decorate
    @nn.compact
    def __call__(self, x, is_training, *, gain):
        return body(self, x, is_training, gain=gain)


@pytest.mark.parametrize(("block", "is_training"), cycled([CompactOutside, CompactInside], [True, False]))
def test_a_method_with_a_flag_clips_its_kernel_per_example(block, is_training):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, is_training):
            return block(name="block")(X, is_training, gain=10.0).sum()

    variables = jax.jit(lambda: Model().init(KEY, False))()

    def loss(params):
        return Model().apply(variables | {"params": params}, is_training, mutable="counts")

    (y, updates), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(hp.wrap(variables["params"]))
    close(y, 77)
    equal(updates["counts"]["block"]["calls"], is_training)
    close(raws(grads)["block"]["Dense_0"]["kernel"], [[0.9], [1.2]])
    close(raws(grads)["block"]["Dense_0"]["bias"], [2])


def test_static_arguments_count_from_the_module():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            fn = hpl.custom_gradient(lambda _, name, x: getattr(jnp, name)(x), jax.vjp, static_argnums=1)
            return fn(self, "sin", x)

    assert jax.grad(lambda x: Model().apply({}, x))(0.0) == 1


@pytest.mark.parametrize(
    "call", [hpl.fixed_point, lambda fn, *args: hpl.custom_gradient(fn, jax.vjp)(*args)], ids=["solve", "custom"]
)
def test_statistics_that_a_closure_would_lose_are_refused(call):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, is_training):
            norm = nn.BatchNorm(use_running_average=not is_training)
            return call(lambda _, z: norm(z) / 2, self, x)

    x = np.ones((2, 1), "f4")
    variables = jax.eval_shape(lambda: Model().init(jax.random.key(0), x, True))
    assert jax.eval_shape(lambda v: Model().apply(v, x, False, mutable="batch_stats"), variables)[0].shape == x.shape
    with pytest.raises(TypeError, match=r"assigns to 'batch_stats/BatchNorm_0/mean'.*first argument"):
        jax.eval_shape(lambda v: Model().apply(v, x, True, mutable="batch_stats"), variables)
