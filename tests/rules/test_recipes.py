"""Everyday tree code, drawn at random, gives the number that plain arrays give, or one of our errors.

A recipe is written twice: for a tree of Params, and for the oracle, which is one plain array with the rules spelled
out in `jnp.where` and `stop_gradient`. What docs/limits.md lists as silent is not drawn.
"""

import dataclasses
import functools

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import IS_LONG, KINDS, F, T, close, equal, make
from hypothesis import strategies as st
from jax.extend.core import jaxpr_as_fun

import hijax_params as hp

tm, stop = jax.tree.map, jax.lax.stop_gradient
WEIGHTS = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
MASKS = {"mixed": [[T, F, T], [F, F, T]], "rows": [[F], [T]], "free": T, "held": F}
OUR_ERRORS = (
    "static mask was made for",
    "hook would run twice",
    "dynamic mask of this Param is lost",
    "hp.map changes only",
)


@dataclasses.dataclass(frozen=True)
class Kind:
    storage: str
    mask: str
    frozen: bool
    hook: bool
    shape: str  # "plain", "constrained" or "bounded"

    def tree(self, raw):
        param = make(np.ones((2, 3), np.float32), self.storage, mask=MASKS[self.mask], frozen=self.frozen)
        options = {"constrained": {"constraint": hp.constraints.positive()}, "bounded": {"bounds": (-99, 99)}}
        return {"w": param.replace(raw=raw, hook=HOOK if self.hook else None, **options.get(self.shape, {}))}

    @property
    def trainable(self):
        return np.broadcast_to(MASKS[self.mask], (2, 3)) & (not self.frozen)

    def hold(self, raw):
        return jnp.where(self.trainable, raw, stop(raw))

    def hooked(self, x):
        return _halved(x) if self.hook else x

    def value(self, raw):
        return self.hooked(jax.nn.softplus(self.hold(raw)) if self.shape == "constrained" else self.hold(raw))


HOOK = hp.hooks.scale(0.5)


@jax.custom_vjp
def _halved(x):
    return x


_halved.defvjp(lambda x: (_halved(x), None), lambda _, g: (g / 2,))


def loss(w):
    return jnp.sum(jnp.sin(w) * WEIGHTS)


def gradient(tree):
    return jax.grad(lambda tree: loss(tree["w"]))(tree)


def plain_gradient(kind, raw):
    return jax.grad(lambda raw: loss(kind.value(raw)))(raw)


def mapped(f):
    return lambda tree: tm(f, tree), lambda kind, raw: f(raw)


def on_trainable(kind, new, raw):
    return jnp.where(kind.trainable, new, raw)


def wrapped_step(tree):
    tx = hp.optimizer(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.25)))
    return optax.apply_updates(tree, tx.update(gradient(tree), tx.init(tree), tree)[0])


@jax.custom_jvp
def shrunk(tree):
    """As a solver is: a function from tree to tree with a rule of its own."""
    return tm(lambda x: 0.75 * x, tree)


shrunk.defjvp(lambda primals, tangents: (shrunk(*primals), tm(lambda t: 0.75 * t, *tangents)))

STEPS = {
    "shift": mapped(lambda x: x + 1e-3),
    "scale": mapped(lambda x: -0.5 * x),
    "clip": mapped(lambda x: jnp.clip(x, -1.1, 1.1)),
    "tanh": mapped(jnp.tanh),
    "cast": mapped(lambda x: x.astype(jnp.float16).astype(jnp.float32)),
    "zeros": mapped(lambda x: jnp.zeros_like(x) + 0.25),
    "noise": (lambda tree: hp.map(lambda x: x + WEIGHTS, tree), lambda k, raw: on_trainable(k, raw + WEIGHTS, raw)),
    "normalise": (
        lambda tree: hp.map(lambda x: x / jnp.sqrt(1 + jnp.sum(x**2)), tree),
        lambda k, raw: on_trainable(k, raw / jnp.sqrt(1 + jnp.sum(raw**2)), raw),
    ),
    "average": (
        lambda tree: optax.incremental_update(tm(jnp.cos, tree), tree, 0.25),
        lambda k, raw: 0.25 * jnp.cos(raw) + 0.75 * raw,
    ),
    "stack and pick": (
        lambda tree: tm(lambda x: x[1], tm(lambda a, b: jnp.stack([a, b]), tree, tm(jnp.sin, tree))),
        lambda k, raw: jnp.sin(raw),
    ),
    "step by hand": (
        lambda tree: tm(lambda w, g: w - 0.25 * g, tree, gradient(tree)),
        lambda k, raw: raw - 0.25 * plain_gradient(k, raw),
    ),
    "step by hp.map": (
        lambda tree: hp.map(lambda w, g: 0.5 * w - g, tree, hp.unwrap(gradient(tree), raw=True)),
        lambda k, raw: on_trainable(k, 0.5 * raw - plain_gradient(k, raw), raw),
    ),
    "optimizer": (wrapped_step, lambda k, raw: on_trainable(k, raw - 0.25 * (plain_gradient(k, raw) + 0.5 * raw), raw)),
    "equinox": (lambda tree: eqx.combine(*eqx.partition(tree, eqx.is_array)), lambda k, raw: raw),
    "tree_at": (lambda tree: eqx.tree_at(lambda pair: pair[1], [tree, 1.0], 2.0)[0], lambda k, raw: raw),
    "custom_jvp": (shrunk, lambda k, raw: 0.75 * raw),
    "cg": (
        jax.jit(lambda tree: jax.scipy.sparse.linalg.cg(lambda v: tm(lambda x: 4 * x, v), tree)[0]),
        lambda k, raw: raw / 4,
    ),
}


def by_hand(f, tree):
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(map(f, leaves))


def sgd(tree, rate):
    return tm(lambda w, g: w - rate * g, tree, gradient(tree))


def scaled_sgd(tree, rate):
    return tm(lambda w, g, h: w - rate * g / h, tree, gradient(tree), tm(jnp.ones_like, tree))


def scheduled_sgd(tree, rate):
    tx = optax.sgd(optax.linear_schedule(rate, 0, 4))
    return optax.apply_updates(tree, tx.update(gradient(tree), tx.init(tree))[0])


def descent(k, raw, rate):
    return raw - rate * plain_gradient(k, raw)


# Each of these takes a number too: a step size, a factor or a shift.
SIZED_STEPS = {
    "sgd": (sgd, descent),
    "scaled sgd": (scaled_sgd, descent),
    "scheduled sgd": (scheduled_sgd, descent),
    "decay": (lambda tree, x: tm(lambda w: w - x * w, tree), lambda k, raw, x: raw - x * raw),
    "partial": (lambda tree, x: staged(functools.partial(tm, lambda w: w + x))(tree), lambda k, raw, x: raw + x),
    "flattened by hand": (
        lambda tree, x: by_hand(lambda w: x * w + 0.1, tree),
        lambda k, raw, x: x * leafwise(k, raw) + 0.1,  # docs/limits.md: the new Param has the hook too
    ),
}


def step_of(name, size):
    """The step for Params, and the one for the oracle."""
    if name in STEPS:
        return STEPS[name]
    ours, oracle = SIZED_STEPS[name]
    return lambda tree: ours(tree, size), lambda k, raw: oracle(k, raw, size)


def leafwise(kind, raw):
    """A hijax leaf that is taken out carries its hook, if it is the value."""
    return kind.hooked(raw) if kind.storage == "hijax" and kind.shape != "constrained" else raw


READOUTS = {
    "value": (lambda tree: loss(tree["w"]), lambda k, raw: loss(k.value(raw))),
    "unwrap": (lambda tree: loss(hp.unwrap(tree)["w"]), lambda k, raw: loss(k.value(raw))),
    "custom_jvp": (lambda tree: loss(jax.nn.relu(tree["w"])), lambda k, raw: loss(jax.nn.relu(k.value(raw)))),
    "raw": (lambda tree: loss(hp.unwrap(tree, raw=True)["w"]), lambda k, raw: loss(raw)),
    "penalty by map": (lambda tree: tm(lambda x: jnp.sum(x**2), tree)["w"].raw, lambda k, raw: jnp.sum(raw**2)),
    "penalty by leaves": (
        lambda tree: sum(jnp.sum(x**2) for x in jax.tree.leaves(tree)),
        lambda k, raw: jnp.sum(leafwise(k, raw) ** 2),
    ),
    "l1": (lambda tree: optax.tree.norm(tree, ord=1), lambda k, raw: jnp.sum(jnp.abs(raw))),
}


def staged(f):
    """What `jit` does to Python code, without the time that compiling takes."""

    def run(x):
        jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(x)
        leaves = (
            [hp.unwrap(x, raw=True)["w"]] if isinstance(x, dict) and x["w"].storage == "hijax" else jax.tree.leaves(x)
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)(*leaves))

    return run


ORDERS = {
    "grad": jax.value_and_grad,
    "grad of staged": lambda f: jax.value_and_grad(staged(f)),
    "staged grad": lambda f: staged(jax.value_and_grad(f)),
}

kinds = st.builds(
    Kind,
    st.sampled_from(list(KINDS)),
    st.sampled_from(list(MASKS)),
    st.sampled_from([F, F, F, T]),
    st.booleans(),
    st.sampled_from(["plain", "constrained", "bounded"]),
)
numbers = st.lists(st.integers(-7, 7), min_size=6, max_size=6).map(lambda xs: np.float32(xs).reshape(2, 3) / 4 + 0.1)
sizes = st.sampled_from([0.1, 0.587, 0.847, 1.0]) | st.integers(-1500, 1500).map(lambda x: x / 1000)
steps = st.lists(st.tuples(st.sampled_from([*STEPS, *SIZED_STEPS]), sizes), max_size=2)


@hypothesis.settings(max_examples=5000 if IS_LONG else 60)
@hypothesis.given(kinds, steps, steps, st.sampled_from(list(READOUTS)), st.sampled_from(list(ORDERS)), numbers)
def test_a_recipe_gives_the_oracles_number_or_an_error_of_ours(kind, before, inside, readout, order, start):
    """Some steps come before the derivative, so that it begins at whatever mask they have left."""

    def ours(tree, steps):
        return functools.reduce(lambda tree, step: step_of(*step)[0](tree), steps, tree)

    def oracle(raw, steps):
        return functools.reduce(lambda raw, step: kind.hold(step_of(*step)[1](kind, raw)), steps, kind.hold(raw))

    try:
        tree = ours(kind.tree(jnp.asarray(start)), before)
        value, grad = ORDERS[order](lambda tree: READOUTS[readout][0](ours(tree, inside)))(tree)
        grad = grad["w"].raw
        if kind.storage == "dynamic" and (jnp.isnan(value) or jnp.isnan(grad).any()):
            hypothesis.event("NaN from a lost dynamic mask")
            return
        equal(tree["w"].trainable, kind.trainable)
    except (TypeError, ValueError) as error:
        if not any(words in str(error) for words in OUR_ERRORS):
            raise
        hypothesis.event(f"one of our errors, with {kind.storage} storage")
        return
    expected, expected_grad = jax.value_and_grad(lambda raw: READOUTS[readout][1](kind, oracle(raw, inside)))(
        oracle(jnp.asarray(start), before)
    )
    # With two leaves, a sum over all of them also counts what a map has made of the second: see docs/limits.md.
    if (
        kind.storage not in ("compact", "dynamic")
        or not (before or inside)
        or readout not in ("penalty by leaves", "l1")
    ):
        close(value, expected, 1e-2)
    close(grad, expected_grad, 1e-2)
    assert not grad[~kind.trainable].any()
