"""`used_by` on a model that was written without this library: tunix's Qwen3. This is part of `make test-torch`."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hijax_params as hp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOKENS = np.random.default_rng(0).integers(0, 40, (2, 7))


@pytest.fixture(scope="module")
def qwen3():
    """The model's module alone. The packages around it would import tunix's trainers and all that they depend on."""
    root, packages = Path(importlib.util.find_spec("tunix").origin).parent, {}
    for name, folder in {"tunix": root, "tunix.models.qwen3": root / "models/qwen3"}.items():
        packages[name] = types.ModuleType(name)
        packages[name].__path__ = [str(folder)]
    sys.modules.update(packages)
    with mock.patch("flax.config.update"), nnx.use_eager_sharding(False):  # it would change Flax for the other tests
        yield importlib.import_module("tunix.models.qwen3.model")


def loss(model):
    positions, causal = jnp.tile(jnp.arange(6), (2, 1)), jnp.tile(jnp.tri(6, dtype=bool), (2, 1, 1))
    logits, _ = model(jnp.asarray(TOKENS[:, :-1]), positions, None, causal)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), TOKENS[:, 1:, None], -1).mean()


# For each weight, the shape of a layer's `a` without its rank, and the change from `a` and `b`.
ATTENTION = {
    "attn/q_proj/w": ((16,), lambda a, b: (a @ b).reshape(16, 4, 8)),
    "attn/k_proj/w": ((16,), lambda a, b: (a @ b).reshape(16, 2, 8)),
    "attn/v_proj/w": ((16,), lambda a, b: (a @ b).reshape(16, 2, 8)),
    "attn/o_proj/w": ((32,), lambda a, b: (a @ b).reshape(4, 8, 16)),
}
DENSE = {"mlp/gate_proj/kernel": (16,), "mlp/up_proj/kernel": (16,), "mlp/down_proj/kernel": (24,)}
EXPERTS = {"mlp/router/kernel": (16,), "mlp/gate_proj": (3, 16), "mlp/up_proj": (3, 16), "mlp/down_proj": (3, 24)}


def by_path(model):
    return {"/".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(model, nnx.Param))}


@pytest.mark.parametrize("experts", [None, 3], ids=["dense", "experts"])
def test_qwen3_is_adapted_by_used_by_alone(qwen3, experts, capsys):
    sizes = {"num_layers": 2, "vocab_size": 40, "embed_dim": 16, "hidden_dim": 24, "num_heads": 4, "head_dim": 8}
    options = {"use_tied_embedding": not experts, "num_experts": experts, "num_experts_per_tok": experts and 2}
    config = qwen3.ModelConfig(**sizes, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-6, **options)
    model = hp.lora(hp.freeze(qwen3.Qwen3(config, rngs=nnx.Rngs(0))), rank=2, key=jax.random.key(0), used_by=loss)
    model = hp.map(lambda x: x + np.random.default_rng(1).normal(size=x.shape).astype("f") / 10, model)

    layer = ATTENTION | {path: (shape, np.matmul) for path, shape in (EXPERTS if experts else DENSE).items()}
    expected = {f"layers/{i}/{path}": each for i in range(2) for path, each in layer.items()}
    expected |= {"lm_head/w": ((16,), np.matmul)} if experts else {}
    adapted = {path: x for path, x in by_path(model).items() if isinstance(x.get_value(), hp.Derived)}
    assert {path: x.parts["a"].shape[:-1] for path, x in adapted.items()} == {x: y[0] for x, y in expected.items()}

    ours = by_path(nnx.jit(nnx.grad(hp.specialize(loss)))(model))
    merged = hp.unwrap(hp.merge(model))
    dense = by_path(nnx.jit(nnx.grad(loss))(merged))
    for path, weight in adapted.items():
        a, b, base = (np.asarray(weight.parts[name].value) for name in ("a", "b", "base"))
        np.testing.assert_allclose(by_path(merged)[path][...], base + expected[path][1](a, b), atol=1e-6)
        outer = np.asarray(dense[path][...]).reshape(*a.shape[:-1], -1)
        for name, gradient in {"a": outer @ b.swapaxes(-1, -2), "b": a.swapaxes(-1, -2) @ outer}.items():
            assert gradient.any()
            np.testing.assert_allclose(ours[path].parts[name].raw, gradient, atol=1e-4 * abs(gradient).max())
    hp.specialize(loss).explain(model)
    assert "DENSE" not in capsys.readouterr().out
