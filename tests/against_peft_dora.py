"""Training DoRA against PEFT, step by step. This is part of `make test-torch`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
from helpers import step

import hijax_params as hp

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
IDS, TARGETS = RNG.integers(0, 11, (4, 5)), RNG.normal(size=(4, 3))
LAYERS = ("conv", "hidden", "out")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = torch.nn.Embedding(11, 6), torch.nn.Conv1d(5, 4, 3)
        self.hidden, self.out = torch.nn.Linear(16, 16), torch.nn.Linear(16, 3, bias=False)

    def forward(self):
        h = torch.tanh(self.conv(self.embed(torch.tensor(IDS)))).flatten(1)
        return ((self.out(torch.tanh(self.hidden(h))) - torch.tensor(TARGETS)) ** 2).mean()


def loss(p):
    h = jax.lax.conv(p["embed.weight"][IDS], jnp.asarray(p["conv.weight"]), (1,), "VALID") + p["conv.bias"][:, None]
    h = jnp.tanh(jnp.tanh(h).reshape(4, -1) @ p["hidden.weight"].T + p["hidden.bias"])
    return ((h @ p["out.weight"].T - TARGETS) ** 2).mean()


def parts_of(layer):
    def array(module):
        return module["default"].weight.detach().numpy().copy()

    down, up = (x.reshape(len(x), -1).T for x in (array(layer.lora_A), array(layer.lora_B)))
    return {"a": down, "b": up, "length": array(layer.lora_magnitude_vector).ravel()}


@pytest.mark.parametrize("read", [lambda f: f, hp.specialize], ids=["plain", "specialized"])
def test_twenty_adamw_steps_of_dora(read):
    torch.manual_seed(0)
    network = Network().double()
    base = hp.freeze({name: jnp.array(x.numpy()) for name, x in network.state_dict().items()})
    theirs = peft.get_peft_model(network, peft.LoraConfig(r=2, lora_alpha=6, use_dora=True, target_modules=LAYERS))
    params = hp.lora(base, rank=2, alpha=6, dora=True, key=jax.random.key(0), used_by=loss)
    for name in LAYERS:
        start = parts_of(getattr(network, name))
        np.testing.assert_allclose(params[f"{name}.weight"].parts["length"].value, start["length"], rtol=1e-12)
        params[f"{name}.weight"].parts["a"].value = start["a"]

    optimizer = torch.optim.AdamW([x for x in theirs.parameters() if x.requires_grad], 0.02, weight_decay=0.1)
    tx = hp.optimizer(optax.adamw(0.02, weight_decay=0.1))
    state, train = tx.init(params), jax.jit(lambda p, state: step(tx, p, state, jax.grad(read(loss))(p)))
    for _ in range(20):
        optimizer.zero_grad()
        theirs().backward()
        optimizer.step()
        params, state = train(params, state)

    assert loss(params) < loss(base) / 2
    for name in LAYERS:
        for part, expected in parts_of(getattr(network, name)).items():
            np.testing.assert_allclose(params[f"{name}.weight"].parts[part].value, expected, atol=1e-10)
    merged = theirs.merge_and_unload().state_dict()
    for name, value in hp.unwrap(params).items():
        np.testing.assert_allclose(value, merged[name], atol=1e-10)
