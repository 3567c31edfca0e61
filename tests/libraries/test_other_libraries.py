"""Each cell of the tables in docs/other-libraries.md is true. `make test` checks a sample, and `make test-long` all."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IS_LONG, F, T
from library_calls import ON_GRADIENTS, ON_VALUES

import hijax_params as hp

VALUE, MASK, K = np.array([[1.0, 0.5], [0.25, 0.75]], "f4"), np.array([[T, F], [T, T]]), np.float32(0.5)
TARGET = VALUE + 0.5  # beyond the upper bound in two entries
KINDS = {
    "bounds": lambda: hp.Param(VALUE, bounds=(0, 1.125)),
    "frozen": lambda: hp.Param(VALUE, frozen=True),
    "mask": lambda: hp.Param(VALUE, mask=MASK),
    "dynamic mask": lambda: hp.Param(VALUE, mask=MASK, dynamic_mask=True),
    "compact": lambda: hp.Param(VALUE, mask=MASK, storage="compact"),
    "hijax": lambda: hp.Param(VALUE, mask=MASK, storage="hijax"),
    "ref": lambda: hp.Param(VALUE, mask=MASK, storage="ref"),
    "hook": lambda: hp.Param(VALUE, hook=hp.hooks.scale(2.0)),
    "constraint": lambda: hp.Param(VALUE, constraint=hp.constraints.positive()),
    "derived": lambda: hp.Derived(squared, root=np.sqrt(VALUE)),
}


def squared(root):
    return root**2


def documented():
    """`{(row, kind): cell}`. A row that says "each adjoint" stands for all of diffrax's."""
    lines = (Path(__file__).parents[2] / "docs" / "other-libraries.md").read_text("utf-8").splitlines()
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines if line.count("|") == len(KINDS) + 2]
    assert {tuple(row[1:]) for row in rows if row[0].startswith("as ")} == {tuple(KINDS)}
    return {
        (name, kind): cell
        for label, *cells in rows
        for name in (*ON_VALUES, *ON_GRADIENTS)
        if label in (name, re.sub(r" `\w+`,", ", each adjoint,", name))
        for kind, cell in zip(KINDS, cells, strict=True)
    }


def value_and_slopes(row, argnums):
    def total(p, k):
        return (jnp.sum(jnp.sin(jnp.asarray(ON_VALUES[row](p, k)))),) * 2

    return (jax.jacfwd if "ForwardMode" in row else jax.grad)(total, argnums, has_aux=True)


@functools.cache
def on_arrays(row):
    return jax.device_get(jax.jit(value_and_slopes(row, (0, 1)))(VALUE, K))


def numbers(*trees):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(hp.unwrap(trees, raw=True))])


def by_values(row, kind):
    """The result with its slopes in `p` and in `k`, and what they should be."""
    p, ((right_p, right_k), right) = KINDS[kind](), on_arrays(row)
    if kind == "ref":  # `jax.grad` takes no Ref
        return lambda: numbers(jax.jit(lambda k: value_and_slopes(row, 1)(p, k))(K)), numbers(right_k, right)
    factor = {
        "frozen": 0,
        "hook": 1 if "ForwardMode" in row else 2,
        "constraint": 1 - np.exp(-VALUE),
        "derived": 2 * np.sqrt(VALUE),
        "bounds": 1,
    }
    expected = numbers(right_p * factor.get(kind, MASK), right_k, right)
    return lambda: numbers(jax.jit(value_and_slopes(row, (0, 1)))(p, K)), expected


def by_gradients(row, kind):
    """Where the solver ends, and where it should."""

    def loss(p, target=TARGET):
        return jnp.sum((p - target) ** 2)

    p, end = KINDS[kind](), TARGET.copy()
    if "BlackJAX" in row:  # the same leapfrog steps on an array, whose entries draw the same momenta as those of `p`
        drawn, scale = MASK | (kind != "compact"), 2 if kind == "hook" else 1
        end[drawn] = jax.jit(lambda: ON_GRADIENTS[row](lambda x: scale * loss(x, TARGET[drawn]), VALUE[drawn]))()
    expected = np.where(getattr(p, "trainable", T), np.clip(end, *getattr(p, "bounds", None) or (-9, 9)), VALUE)
    return lambda: np.asarray(ON_GRADIENTS[row](loss, p)), expected


def outcome(row, kind):
    compute, expected = (by_values if row in ON_VALUES else by_gradients)(row, kind)
    try:
        result = compute()
    except Exception as error:
        return "refused" if re.search(r"\bhp\.\w", str(error)) else "raises"
    if np.isnan(result).any():
        return "NaN"
    return "✓" if np.allclose(result, expected, rtol=1e-3, atol=1e-4) else "wrong"


CELLS = documented()
QUICK = [
    ("Lineax, the matrix", "ref"),
    ("diffrax `BacksolveAdjoint`, `args`", "frozen"),
    ("diffrax `BacksolveAdjoint`, `args`", "mask"),
    ("diffrax `ForwardMode`, `y0`", "hook"),
    *(("NumPyro, a distribution", kind) for kind in ("frozen", "derived", "hijax")),
    *(("`lax.psum`", kind) for kind in ("compact", "constraint")),
    ("`lax.scan`, the carry", "ref"),
    ("`numpyro.param` under SVI", "constraint"),
    ("Optimistix `minimise`, `y0`", "dynamic mask"),
    ("BlackJAX, the position", "bounds"),
]


def test_the_page_has_every_cell():
    assert CELLS.keys() == {(row, kind) for row in (*ON_VALUES, *ON_GRADIENTS) for kind in KINDS}


@pytest.mark.parametrize(("row", "kind"), CELLS if IS_LONG else QUICK)
def test_the_cell_is_true(row, kind):
    assert outcome(row, kind) == CELLS[row, kind]
