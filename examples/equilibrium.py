"""A deep equilibrium classifier on the digits, whose input layer is frozen.

The hidden state is the solution of `z = tanh(z @ W + input)`: one layer, applied until nothing changes. The gradient
comes from the solution alone, so no step of the iteration is stored. Both solves have a budget of 30 steps.
"""

import jax
import jax.numpy as jnp
import optax

import hijax_params as hp
from examples import digits

CONTRACTION = 0.9


def init(key, width):
    embed, core, head = digits.init_layers(key, [64, width, width, 10])
    return hp.freeze({"embed": embed, "core": core, "head": head}, "embed/*")


def equilibrium(params, x):
    embed, core = params["embed"], params["core"]
    injected = x @ embed["kernel"] + embed["bias"] + core["bias"]
    # tanh has a slope of at most 1, so a spectral norm below 1 makes the iteration converge for any input.
    kernel = core["kernel"] * CONTRACTION / jnp.maximum(jnp.linalg.norm(core["kernel"], 2), CONTRACTION)
    return hp.fixed_point(
        lambda z: jnp.tanh(z @ kernel + injected), jnp.zeros_like(injected), tol=1e-4, max_steps=30, truncate=True
    )


def logits(params, x):
    return equilibrium(params, x) @ params["head"]["kernel"] + params["head"]["bias"]


def train(params, x, y, steps):
    tx = hp.optimizer(optax.adamw(3e-2))

    @jax.jit
    def step(params, state, x, y):
        grads = jax.grad(lambda params: digits.cross_entropy(logits(params, x), y))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(steps):
        params, state = step(params, state, x, y)
    return params


def main(width=64, steps=200):
    """Return the parameters before and after training, and the test accuracy."""
    (x_train, y_train), (x_test, y_test) = digits.load()
    start = jax.jit(init, static_argnums=1)(jax.random.key(0), width)
    print(hp.summary(start))
    params = train(start, x_train, y_train, steps)
    accuracy = digits.accuracy(jax.jit(logits)(params, x_test), y_test)
    print(f"test accuracy {accuracy:.1%}")
    return start, params, accuracy


if __name__ == "__main__":
    main()
