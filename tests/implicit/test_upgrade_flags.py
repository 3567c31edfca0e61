"""The rules of Params in a custom gradient do not depend on how JAX spells its equations."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F, T, equal
from jax._src import config

import hijax_params as hp

FLAGS = ("custom_vjp3", "custom_jvp3", "remat3")


@pytest.fixture(params=[(), FLAGS[:2], FLAGS[2:], FLAGS], ids=["default", "custom", "remat", "all"])
def flags(request):
    with contextlib.ExitStack() as stack:
        for name in request.param:
            if not hasattr(config, name):
                pytest.skip(f"jax {jax.__version__} has no jax_{name}")
            stack.enter_context(getattr(config, name)(True))
        yield


def ones(apply, params):
    return apply(params), lambda _: (jax.tree.map(jnp.ones_like, params),)


@pytest.mark.parametrize("within", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({"frozen": True}, [0, 0]), ({"hook": hp.hooks.scale(-1)}, [-1, -1]), ({"mask": [T, F]}, [1, 0])],
    ids=["frozen", "hook", "mask"],
)
def test_a_param_made_in_the_function_keeps_its_rules(flags, within, options, expected):
    def loss(w):
        return hp.custom_gradient(within(lambda: hp.Param(w, **options).value.sum()), ones)()

    equal(jax.grad(loss)(np.ones(2, "f4")), expected)


@pytest.mark.parametrize("options", [{"mask": [T, F]}, {"hook": hp.hooks.scale(-1)}], ids=["hold", "hook"])
def test_rules_inside_an_unknown_equation_raise(options):
    def loss(w, read):
        opaque = jax.custom_batching.sequential_vmap(lambda w: read(w).sum())
        return hp.custom_gradient(lambda: opaque(w), ones)()

    w = np.ones(2, "f4")
    equal(jax.grad(loss)(w, lambda w: w), [1, 1])
    with pytest.raises(NotImplementedError, match=r"inside custom_vmap.*Read `p.value` outside"):
        jax.grad(loss)(w, lambda w: hp.Param(w, **options).value)
