"""A residual flow block `y = x + g(x)`, after Chen et al., "Residual Flows for Invertible Generative Modeling" (2019).

With J the Jacobian of a contraction g, the block's log-determinant and its differential are power series:

    log det(I + J) = sum over k >= 1 of (-1)^(k+1) tr(J^k) / k
    d log det(I + J) = tr((sum over k >= 0 of (-J)^k) dJ)

A random probe v turns each trace into v'(...)v. Russian roulette cuts the series off at a random term, and divides
each term by its chance of being reached, which keeps both estimates unbiased. The gradient is computed in the forward
pass, so the backward pass only scales it, and no term of the series is stored.
"""

import jax
import jax.numpy as jnp
import optax

import hijax_params as hp

EXACT_TERMS = 2  # always evaluated
GO_ON = 0.7  # the chance of each further term. Above the Lipschitz constant squared, the variance is finite.
LIPSCHITZ = 0.8


def estimate(g, params, x, key):
    """For one example, unbiased estimates of `log det(I + J)` of `g(params, x)`, and of its gradients in both."""
    probe_key, length_key = jax.random.split(key)
    probe = jax.random.rademacher(probe_key, x.shape, x.dtype)
    terms = EXACT_TERMS - 1 + jax.random.geometric(length_key, 1 - GO_ON)
    _, times_jacobian = jax.vjp(lambda x: g(params, x), x)

    def add_term(k, sums):
        power, value, neumann = sums
        power = -times_jacobian(power)[0]  # v'(-J)^k
        reached = GO_ON ** jnp.maximum(k - EXACT_TERMS, 0).astype(x.dtype)
        return power, value - jnp.vdot(power, probe) / (k * reached), neumann + power / reached

    _, value, neumann = jax.lax.fori_loop(1, terms + 1, add_term, (probe, jnp.zeros((), x.dtype), probe))

    def sandwich(params, x):  # neumann' J v, whose gradient estimates that of the log-determinant
        return jnp.vdot(neumann, jax.jvp(lambda x: g(params, x), (x,), (probe,))[1])

    return value, jax.grad(sandwich, argnums=(0, 1))(params, x)


def log_det(g, x, key):
    """An unbiased estimate of `log det(I + g'(x))` for one example. `g` may close over parameters."""

    def rule(apply, params, x):
        value, gradient = estimate(apply, params, x, key)
        return value, lambda weight: jax.tree.map(lambda leaf: weight * leaf, gradient)

    return hp.custom_gradient(g, rule)(x)


def forward(g, x, key):
    """`x + g(x)` and the log-determinants, for a batch.

    Each example keeps a gradient of its own until the backward pass, so the loss may weigh them unequally.
    """
    return jax.vmap(lambda x, key: (x + g(x), log_det(g, x, key)))(x, jax.random.split(key, len(x)))


def inverse(g, y):
    """The batch `x` with `x + g(x) = y`."""
    return hp.fixed_point(lambda x: y - jax.vmap(g)(x), y)


def init(key, features, width):
    first, second, third = jax.random.split(key, 3)
    return {
        "hidden": {"kernel": jax.random.normal(first, (features, width)), "bias": jax.random.normal(second, (width,))},
        "out": {"kernel": jax.random.normal(third, (width, features))},
    }


def residual(params):
    """The function g of one example, with a Lipschitz constant of at most LIPSCHITZ."""
    first, second = (params[name]["kernel"] / jnp.linalg.norm(params[name]["kernel"], 2) for name in ("hidden", "out"))
    return lambda x: LIPSCHITZ * jnp.tanh(x @ first + params["hidden"]["bias"]) @ second


def exact_log_det(g, x):
    """For a batch, from dense Jacobians. Affordable only with few features."""
    return jnp.linalg.slogdet(jnp.eye(x.shape[1]) + jax.vmap(jax.jacfwd(g))(x))[1]


def negative_log_density(y, log_dets):
    return -jnp.mean(jax.scipy.stats.norm.logpdf(y).sum(axis=1) + log_dets)


def main(steps=300):
    """Fit one block to a narrow ridge. Return the exact loss before and after, and the error of the inverse."""
    data_key, init_key, train_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(data_key, (256, 2)) @ jnp.array([[1.0, 1.0], [0.2, -0.2]])
    params = hp.freeze(init(init_key, 2, 8), "hidden/bias")
    tx = hp.optimizer(optax.adam(5e-2))

    @jax.jit
    def step(params, state, count):
        key = jax.random.fold_in(train_key, count)
        grads = jax.grad(lambda params: negative_log_density(*forward(residual(params), x, key)))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def evaluate(params):
        g = residual(params)
        y = x + jax.vmap(g)(x)
        return negative_log_density(y, exact_log_det(g, x)), jnp.abs(inverse(g, y) - x).max()

    (before, _), state = evaluate(params), tx.init(params)
    for count in range(steps):
        params, state = step(params, state, count)
    after, error = evaluate(params)
    print(f"negative log density {before:.3f} -> {after:.3f}; the inverse is off by at most {error:.1e}")
    return before, after, error


if __name__ == "__main__":
    main()
