"""What several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hijax_params as hp

T, F = True, False

# The ways to make a masked Param that `jax.grad` accepts as an argument.
KINDS = {
    "array": {},
    "dynamic": {"dynamic_mask": True},
    "hijax": {"storage": "hijax"},
    "compact": {"storage": "compact"},
}
ALL_KINDS = KINDS | {"ref": {"storage": "ref"}}


def make(value, kind="array", **options):
    """A Param of the given kind. Compact storage needs a mask, so it gets an all-True one by default."""
    if kind == "compact":
        options.setdefault("mask", True)
    return hp.Param(jnp.asarray(value, float) if isinstance(value, list) else value, **ALL_KINDS[kind], **options)


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)


def equal(actual, expected):
    np.testing.assert_array_equal(actual, expected)


def raws(tree):
    return jax.tree.map(lambda x: x.raw if hp.is_param(x) else x, tree, is_leaf=hp.is_param)


def step(tx, params, state, grads=None, **extra):
    """One optimizer step. The gradient is 1 everywhere by default, held entries included."""
    grads = jax.tree.map(jnp.ones_like, raws(params)) if grads is None else grads
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state
