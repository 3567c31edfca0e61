"""The residual flow of `residual_flow.py` in Haiku, with spectral normalization that keeps its vectors in the state.

The block's rule calls `apply` on one example at a time, for log-determinant gradients that the loss may weigh
unequally. However often it does, the power iteration advances once. Run it with `python -m examples.haiku_flow`.
"""

import haiku as hk
import jax
import jax.numpy as jnp
import optax

import hijax_params as hp
import hijax_params.haiku as hph
from examples.residual_flow import LIPSCHITZ, estimate, negative_log_density

POWER_STEPS = 5


class NormalizedLinear(hk.Module):
    def __init__(self, width, name):
        super().__init__(name)
        self.width = width

    def __call__(self, x, is_training):
        w = hk.get_parameter("w", [x.shape[-1], self.width], init=hk.initializers.RandomNormal())
        b = hk.get_parameter("b", [self.width], init=hk.initializers.RandomNormal())
        return x @ hk.SpectralNorm(eps=1e-12, n_steps=POWER_STEPS)(w, update_stats=is_training) + b


def with_log_det(apply, params, batch):
    """The rule. Its output is that of the residual function, and each example's log-determinant."""
    keys = jax.random.split(hk.next_rng_key(), len(batch))
    log_dets, (by_params, by_x) = jax.vmap(lambda x, key: estimate(apply, params, x, key))(batch, keys)
    residual, vjp = jax.vjp(apply, params, batch)

    def backward(cotangents):
        d_residual, weights = cotangents
        d_params, d_batch = vjp(d_residual)
        d_params = [d + jnp.tensordot(weights, each, 1) for d, each in zip(d_params, by_params, strict=True)]
        return d_params, d_batch + weights[:, None] * by_x

    return (residual, log_dets), backward


class Block(hk.Module):
    def __init__(self, features, width):
        super().__init__()
        self.hidden, self.out = NormalizedLinear(width, "hidden"), NormalizedLinear(features, "out")

    def residual(self, x, *, is_training):
        return LIPSCHITZ * self.out(jnp.tanh(self.hidden(x, is_training)), is_training)

    def forward(self, x):
        residual, log_dets = hph.custom_gradient(self.residual, with_log_det)(x, is_training=True)
        return x + residual, log_dets

    def inverse(self, y):
        return hph.fixed_point(lambda x: y - self.residual(x, is_training=False), y)


def flow(width=8):
    def functions():
        block = Block(2, width)
        return block.forward, (block.forward, block.inverse)

    return hph.multi_transform_with_state(functions)


def main(steps=300):
    """Fit one block to a narrow ridge. Return the estimated loss before and after, and the error of the inverse."""
    data_key, init_key, train_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(data_key, (256, 2)) @ jnp.array([[1.0, 1.0], [0.2, -0.2]])
    init, (forward, inverse) = flow()
    params, state = jax.jit(init)(init_key, x)
    params = hp.freeze(params, "*/hidden/b")
    tx = hp.optimizer(optax.adam(5e-2))

    def step(carry, key):
        params, state, opt_state = carry

        def loss(params):
            output, new_state = forward(params, state, key, x)
            return negative_log_density(*output), (output[0], new_state)

        (value, (y, new_state)), grads = jax.value_and_grad(loss, has_aux=True)(params)
        error = jnp.abs(inverse(params, state, None, y)[0] - x).max()
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), new_state, opt_state), (value, error)

    _, (losses, errors) = jax.lax.scan(step, (params, state, tx.init(params)), jax.random.split(train_key, steps))
    before, after, error = losses[0], losses[-10:].mean(), errors.max()
    print(f"negative log density {before:.3f} -> {after:.3f}; the inverse is off by at most {error:.1e}")
    return before, after, error


if __name__ == "__main__":
    main()
