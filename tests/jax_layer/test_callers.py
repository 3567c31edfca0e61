"""The call stack is read only where it must be, and never trusted on a JAX that answers otherwise."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import F, T, close, equal, make, step

import hijax_params as hp
from hijax_params._jax import callers


@pytest.fixture
def changed_jax(monkeypatch):
    """As if JAX's custom derivatives had been written anew."""
    monkeypatch.setattr(callers, "_RULE_SETTERS", ())
    callers._first_unrecognised.cache_clear()
    yield
    callers._first_unrecognised.cache_clear()


@pytest.mark.parametrize(
    "options",
    [{"hook": hp.hooks.scale(2)}, {"constraint": hp.constraints.positive()}, {"storage": "hijax"}, {"storage": "ref"}],
    ids=lambda options: str(*options.values()),
)
def test_what_needs_the_stack_names_the_jax_version(options, changed_jax):
    with pytest.raises(NotImplementedError, match=f"under jax {jax.__version__}.*Upgrade hijax_params"):
        jax.nn.relu(hp.Param(1.0, **options))


@pytest.mark.parametrize("kind", ["array", "dynamic", "compact"])
def test_flags_masks_and_bounds_never_read_the_stack(kind, monkeypatch, run):
    monkeypatch.delattr(callers, "sys")
    params = [make([1.0, 2.0], kind, mask=[T, F], bounds=(0, 2)), make([1.0, 2.0], kind, frozen=True)]
    tx = hp.optimizer(optax.sgd(1.0))

    def train(params):
        grads = jax.grad(lambda ps: sum(jax.nn.relu(p).sum() for p in jax.tree.map(jnp.abs, ps)))(params)
        return step(tx, params, tx.init(params), grads)[0]

    equal([p.value for p in run(train)(params)], [[0, 2], [1, 2]])


def test_a_decorator_on_apply_updates_changes_nothing(monkeypatch):
    monkeypatch.setattr(optax, "apply_updates", jax.named_call(optax.apply_updates))
    callers._first_unrecognised.cache_clear()
    adapted = hp.lora({"w": jnp.eye(2)}, "w", rank=1, key=jax.random.key(0))
    grads = jax.grad(lambda params: params["w"].sum())(adapted)["w"].parts
    close(grads["b"].raw, jnp.full((1, 2), adapted["w"].parts["a"].sum()))
