"""What several test files share."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hijax_params as hp

T, F = True, False
IS_LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"  # under `make test-long`

# The ways to make a masked Param that `jax.grad` accepts as an argument.
KINDS = {
    "array": {},
    "dynamic": {"dynamic_mask": True},
    "hijax": {"storage": "hijax"},
    "compact": {"storage": "compact"},
}
ALL_KINDS = KINDS | {"ref": {"storage": "ref"}}


def eager(function):
    return function


RUNS = [eager, jax.jit]  # as the fixture `run` has them, for `pairwise` and `cycled`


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


def pairwise(*axes):
    """Rows for `parametrize` in which each two values of different axes meet. `make test-long` gets all rows."""
    axes = [list(axis) for axis in axes]
    rows = list(itertools.product(*(range(len(axis)) for axis in axes)))
    if not IS_LONG and len(axes) > 2:
        pairs = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}
        missing, rows = set().union(*pairs.values()), []
        while missing:
            rows.append(max(pairs, key=lambda row: len(pairs[row] & missing)))
            missing -= pairs[rows[-1]]
    return [tuple(axis[i] for axis, i in zip(axes, row, strict=True)) for row in sorted(rows)]


def sampled(cases, step):
    """One in each `step` of cases that all take the same path through the library. `make test-long` gets them all."""
    return list(cases)[:: 1 if IS_LONG else step]


def cycled(cases, *variants):
    """Rows in which each case comes once, and the variants take turns. `make test-long` gets the whole product."""
    if IS_LONG:
        return list(itertools.product(cases, *variants))
    turns = itertools.cycle(itertools.product(*variants))
    return [(case, *turn) for case, turn in zip(cases, turns, strict=False)]
