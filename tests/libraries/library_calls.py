"""The rows of the tables in docs/other-libraries.md: small calls of other libraries, written as for an array.

Each takes `p`, of shape (2, 2), and a scalar `k`, and returns an array that depends on both.
"""

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import numpyro
import optax
import optimistix as optx
from jax.experimental.ode import odeint
from numpyro.distributions import Normal
from numpyro.infer import SVI, Trace_ELBO

ONES = np.ones((2, 2), "f4")


def minimised(fn, start, args=None):
    return optx.minimise(fn, optx.GradientDescent(0.1, 1e-6, 1e-6), start, args, max_steps=2000).value


def root(fn, start, args=None):
    return optx.root_find(fn, optx.Newton(1e-5, 1e-5), start, args).value


def decayed(adjoint, start, rate, k):
    term = diffrax.ODETerm(lambda t, y, args: args[1] * (1 - args[0] * y))
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, start, (rate, k), adjoint=adjoint, max_steps=2).ys


def diffrax_args(adjoint):
    return lambda p, k: decayed(adjoint, ONES, p, k)


def diffrax_state(adjoint):
    return lambda p, k: decayed(adjoint, p, ONES, k)


ADJOINTS = {
    "RecursiveCheckpointAdjoint": diffrax.RecursiveCheckpointAdjoint(),
    "DirectAdjoint": diffrax.DirectAdjoint(),
    "BacksolveAdjoint": diffrax.BacksolveAdjoint(),
    "ImplicitAdjoint": diffrax.ImplicitAdjoint(),
    "ForwardMode": diffrax.ForwardMode(),
}


def hmc_step(log_density, position):
    sampler = blackjax.hmc(log_density, 0.25, np.ones(sum(map(jnp.size, jax.tree.leaves(position))), "f4"), 2)
    return sampler.step(jax.random.key(0), sampler.init(position))[1].proposal.position


def lineax_vector(p, k):
    operator = lineax.FunctionLinearOperator(lambda x: k * x, jax.eval_shape(lambda: p))
    return lineax.linear_solve(operator, p).value


def psum(p, k):
    return k * jax.vmap(lambda p, _: jnp.asarray(jax.lax.psum(p, "i")), (None, 0), axis_name="i")(p, np.zeros(2))


def ode(start, rate, k):
    return odeint(lambda y, t, rate, k: -k * rate * y, start, np.array([0, 1], "f4"), rate, k, rtol=1e-6, atol=1e-6)


# The right result is that of the same call on `hp.unwrap(p)`.
ON_VALUES = {
    "Optimistix `minimise`, `args`": lambda p, k: minimised(lambda y, a: jnp.sum((y - a[0] * a[1]) ** 2), ONES, (p, k)),
    "Optimistix `root_find`, `args`": lambda p, k: root(lambda y, a: a[0] * y - a[1], ONES, (p, k)),
    "Lineax, the matrix": lambda p, k: lineax.linear_solve(lineax.MatrixLinearOperator(p), k * ONES[0]).value,
    **{f"diffrax `{name}`, `args`": diffrax_args(adjoint) for name, adjoint in ADJOINTS.items()},
    "NumPyro, a distribution": lambda p, k: Normal(0, p).log_prob(k),
    "BlackJAX, in the log-density": lambda p, k: hmc_step(lambda x: -k * jnp.sum(p * x**2), ONES),
    "`odeint`, `args`": lambda p, k: ode(ONES, p, k),
    "`lax.psum`": psum,
    "Optimistix `root_find`, `y0`": lambda p, k: root(lambda y, k: y**2 - k, p, k),
    "Lineax, the vector": lineax_vector,
    **{f"diffrax `{name}`, `y0`": diffrax_state(adjoint) for name, adjoint in ADJOINTS.items()},
    "`odeint`, `y0`": lambda p, k: ode(p, ONES, k),
    "`cg`, `b`": lambda p, k: jax.scipy.sparse.linalg.cg(lambda x: k * x, p)[0],
    "`lax.scan`, the carry": lambda p, k: jax.lax.scan(lambda y, _: (k * y, None), p, length=2)[0],
}


def fitted_by_svi(loss, start):
    def model():
        p = numpyro.param("p", start)
        numpyro.sample("x", Normal(0, p), obs=0 * ONES)
        numpyro.factor("rest", jnp.log(jnp.asarray(p)).sum() - loss(p))  # the logarithm cancels that in the Normal

    svi = SVI(model, lambda: None, optax.sgd(0.1), Trace_ELBO())
    return svi.run(jax.random.key(0), 400, progress_bar=False).params["p"]


# These move `start` by the gradient of `loss`. The right result has held entries unchanged, and keeps to the bounds.
ON_GRADIENTS = {
    "Optimistix `minimise`, `y0`": lambda loss, start: minimised(lambda p, _: loss(p), start),
    "`numpyro.param` under SVI": fitted_by_svi,
    "BlackJAX, the position": lambda loss, start: hmc_step(lambda p: -loss(p), start),
}
