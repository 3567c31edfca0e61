"""Random trees, masks and stacks of transforms, against the same function of only the free entries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import close, equal
from hypothesis import assume, given
from hypothesis import strategies as st

import hijax_params as hp
from hijax_params import testing

SHAPES = st.sampled_from([(), (0,), (3,), (2, 3)])

# Each leaves a function's value as it is.
WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda tree: jax.lax.scan(lambda t, _: (t, f(t)), tree, length=2)[1].mean(),
    "cond": lambda f: lambda tree: jax.lax.cond(jnp.bool(True), f, lambda tree: jnp.float32(0), tree),
    "vmap": lambda f: lambda tree: jax.vmap(lambda s, t: s * f(t), (0, None))(jnp.array([0.25, 0.75]), tree).sum(),
}
DERIVATIVES = ["grad", "jvp", "linearize"]
ROUTES = {"value": lambda p: p.value, "raw": lambda p: p.raw, "operator": lambda p: 1 * p, "index": lambda p: p[...]}


def nodes(tree):
    return jax.tree.leaves(tree, is_leaf=hp.is_param)


def coupled(arrays):
    """A scalar in which every entry interacts with every other."""
    entries = jnp.concatenate([jnp.ravel(array) for array in arrays])
    return jnp.sin(entries @ jnp.cos(jnp.arange(entries.size)) + 0.3) + jnp.sum(entries**4) / 20


def direction(p):
    return np.linspace(0.5, 1, p.size, dtype=np.float32).reshape(p.shape)


class Oracle:
    """Plain JAX on a vector of the free entries. The held ones are constants."""

    def __init__(self, tree):
        params = nodes(tree)
        masks = [np.broadcast_to(True if p.mask is None else p.mask, p.shape) & (not p.frozen) for p in params]
        self.free = np.concatenate([mask.ravel() for mask in masks])
        self.start = np.concatenate([np.ravel(p.value) for p in params])
        self.direction = np.concatenate([direction(p).ravel() for p in params])[self.free]

    def gradient(self, order):
        def f(vector):
            return coupled([jnp.asarray(self.start).at[np.flatnonzero(self.free)].set(vector)])

        for _ in range(order):

            def f(vector, f=f):
                return jax.grad(f)(vector) @ self.direction

        dense = np.zeros_like(self.start)
        dense[self.free] = jax.jit(jax.grad(f))(self.start[self.free])
        return dense


def transformed(f, name, tangent):
    if name == "grad":
        return lambda tree: sum(jnp.sum(g.raw * direction(g)) for g in nodes(jax.grad(f)(tree)))
    if name == "jvp":
        return lambda tree: jax.jvp(f, (tree,), (tangent,))[1]
    if name == "linearize":
        return lambda tree: jax.linearize(f, tree)[1](tangent)
    return WRAPPERS[name](f)


def random_trees(storages):
    return testing.trees(testing.params(SHAPES, dtypes=[jnp.float32], storages=storages), max_leaves=3)


@given(
    random_trees(["array", "hijax", "compact"]),
    st.sampled_from(list(ROUTES)),
    st.lists(st.sampled_from([*WRAPPERS, *DERIVATIVES]), min_size=1, max_size=4).filter(
        lambda stack: sum(name in DERIVATIVES for name in stack) <= 2
    ),
)
def test_any_stack_of_transforms_sees_only_the_free_entries(tree, route, stack):
    def f(tree):
        return coupled([ROUTES[route](p) for p in nodes(tree)])

    tangent = jax.tree.map(lambda p: p.replace(raw=direction(p)), tree, is_leaf=hp.is_param)
    for name in stack:
        f = transformed(f, name, tangent)
    grad = np.concatenate([np.ravel(g.raw) for g in nodes(jax.jit(jax.grad(f))(tree))])
    oracle = Oracle(tree)
    close(grad, oracle.gradient(sum(name in DERIVATIVES for name in stack)), 1e-3)
    equal(grad[~oracle.free], 0)


@given(random_trees(["ref"]), st.sampled_from(list(ROUTES)), st.lists(st.sampled_from(list(WRAPPERS)), max_size=3))
def test_a_trainer_steps_along_the_gradient_of_the_free_entries(tree, route, stack):
    assume("cond" not in stack or "vmap" not in stack[stack.index("cond") :])  # JAX refuses Refs in a vmapped cond

    def f(_):
        return coupled([ROUTES[route](p) for p in nodes(tree)])

    for name in stack:
        f = WRAPPERS[name](f)
    oracle, trainer = Oracle(tree), hp.Trainer(optax.sgd(1.0), tree)
    jax.jit(lambda: trainer.step(f, 0.0))()
    after = np.concatenate([np.ravel(p.value) for p in nodes(tree)])
    close(oracle.start - after, oracle.gradient(0), 1e-3)
    equal(after[~oracle.free], oracle.start[~oracle.free])
