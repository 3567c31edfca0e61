"""What the programs for a GPU and a TPU contain. They are lowered here, with no such device, and never run.

JAX lowers a host callback only for a device that is present, so programs that can raise are lowered for the CPU. Their
products state the same precision on every platform.
"""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import cycled

import hijax_params as hp

PLATFORMS = ["cuda", "tpu"]
RANDOM = np.random.default_rng(0)
W = RANDOM.uniform(-0.01, 0.01, (48, 64)).astype(np.float32)
MASK = RANDOM.random(W.shape) < 0.5
ADAMW = optax.adamw(1e-3)
SQUARE = np.eye(3, dtype=np.float32)


def lowered(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def precisions(text):
    """Those of the operands of all matrix products and convolutions. A product that states none has the default."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {found for line in products for found in re.findall("DEFAULT|HIGHEST|HIGH", line) or ["DEFAULT"]}


@jax.jit
def layer(z, w):
    return jnp.tanh(z @ w + jnp.convolve(z, w[0], "same") + 1)


def squares(w):
    return jnp.sum(layer(w[1], w) ** 2)


def equilibrium(w, **options):
    return hp.fixed_point(lambda z: layer(z, w), w[0], **options).sum()


def of_set(kind, start):
    return lambda w: jax.grad(lambda p: jnp.sum(p.value**2))(kind(start * w[0, 0]))


SENSITIVE = {
    "fixed_point": jax.hessian(equilibrium),
    "gmres": jax.grad(lambda w: equilibrium(w, linear_solver="gmres", truncate=True)),
    "covariance": lambda w: hp.covariance(squares, w),
    "orthogonal": of_set(hp.derived.orthogonal, SQUARE),
    "positive_definite": of_set(hp.derived.positive_definite, SQUARE),
    "snip": lambda w: hp.pruning.snip(w, 0.5, loss=squares),
    "grasp": lambda w: hp.pruning.grasp(w, 0.5, loss=squares),
    "dense_gradient": lambda w: hp.pruning.dense_gradient(squares, w),
    "merge": lambda w: hp.merge(hp.lora({"w": w}, "w", rank=2, key=jax.random.key(0))),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_what_rounded_operands_would_spoil_is_computed_at_the_highest_precision(name):
    assert precisions(lowered("cpu", squares, SQUARE)) == {"DEFAULT"}  # and so `layer` has a trace in JAX's cache
    assert precisions(lowered("cpu", SENSITIVE[name], SQUARE)) == {"HIGHEST"}


def test_a_precision_that_the_user_has_chosen_is_kept():
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(lowered("cpu", jax.grad(equilibrium), SQUARE)) == {"HIGH"}
    fast = jax.grad(lambda w: hp.fixed_point(lambda z: jnp.matmul(z, w, precision="default"), w).sum())
    assert precisions(lowered("cpu", fast, SQUARE)) == {"DEFAULT"}


def loss(params, x):
    return jnp.sum(jnp.tanh(x @ params["w"] + params["b"]) ** 2)


def with_optimizer(weight, loss=loss, tx=ADAMW):
    tx, params = hp.optimizer(tx), {"w": weight, "b": W[0]}

    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return step, params, jax.eval_shape(tx.init, params), W.T[:2]


def with_trainer(weight):
    params = hp.wrap({"w": weight, "b": W[0]}, storage="ref")
    trainer = hp.Trainer(ADAMW, params)
    return lambda x: trainer.step(loss, params, x), W.T[:2]


def adapted(tree):
    return hp.lora(tree, "w", rank=2, key=jax.random.key(0))["w"]


def budgeted(params, x):
    return hp.fixed_point(lambda z: jnp.tanh(z / 2 + x @ params["w"]), jnp.zeros((2, 64)), truncate=True).sum()


STEPS = {
    "frozen": lambda: with_optimizer(hp.Param(W, frozen=True)),
    "static mask": lambda: with_optimizer(hp.Param(W, mask=MASK)),
    "pruned": lambda: with_optimizer(hp.pruning.apply({"w": W}, {"w": MASK})["w"]),
    "dynamic mask": lambda: with_optimizer(hp.Param(W, mask=MASK, dynamic_mask=True)),
    "compact": lambda: with_optimizer(hp.Param(W, mask=MASK[:, :1], storage="compact"), hp.specialize(loss)),
    "hijax": lambda: with_optimizer(hp.Param(W, mask=MASK, storage="hijax")),
    "hook": lambda: with_optimizer(hp.Param(W, hook=hp.hooks.clip_norm(1), constraint=hp.constraints.interval(-1, 1))),
    "bounds": lambda: with_optimizer(hp.Param(W, bounds=(-1, 1))),
    "adapter": lambda: with_optimizer(adapted(hp.quantize({"w": W}, "w")), hp.specialize(loss)),
    "truncated solve": lambda: with_optimizer(hp.Param(W), budgeted),
    "Trainer": lambda: with_trainer(hp.Param(W, mask=MASK, bounds=(-1, 1))),
}


def large_constants(text):
    """The element types of the constants as large as the weight: in the text, or passed in beside the arguments."""
    written = re.findall(r'stablehlo\.constant dense(?:_resource)?<["\[_].*> : tensor<([\dx]+)x(\w+)>', text)
    passed = re.findall(r"tensor<([\dx]+)x(\w+)> \{[^}]*jax\.const", re.search(r"@main\(.*", text)[0])
    return [kind for shape, kind in written + passed if math.prod(map(int, shape.split("x"))) >= W.size // 2]


def test_a_constant_and_a_callback_are_seen():
    assert large_constants(lowered("tpu", lambda x: x * W, W)) == ["f32"]
    assert "callback" in lowered("cpu", equilibrium, SQUARE)


@pytest.mark.parametrize(("name", "platform"), cycled(STEPS, PLATFORMS))
def test_a_training_step_has_no_host_callback_and_no_large_constant_but_a_static_mask(name, platform):
    text = lowered(platform, *STEPS[name]())
    assert not re.search("callback|stablehlo.(send|recv|outfeed)", text)
    assert large_constants(text) == ["i1"] * (name in ("static mask", "pruned", "hijax"))


@pytest.mark.parametrize(
    ("step", "bounds", "count"),
    [
        (with_optimizer, (-np.ones(W.shape), np.broadcast_to(W[0] + 1, W.shape)), 0),
        (with_trainer, (-1, W + 1), 1),
        (lambda w: with_optimizer(w, tx=optax.lbfgs(linesearch=None)), (np.where(MASK, W, W - 1), W), 2),
    ],
    ids=["repeated", "one end", "both ends"],
)
def test_an_end_of_the_bounds_is_a_large_constant_only_if_each_entry_has_its_own_and_then_once(step, bounds, count):
    assert large_constants(lowered("tpu", *step(hp.Param(W, bounds=bounds)))) == ["f32"] * count
