"""The library against PyTorch, and the GPT-2 example against transformers.

This is `make test-torch`, and not part of `make test`, so that only this file needs PyTorch. The intended
differences at the end are those that docs/migrating.md lists.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import KINDS, close, equal, make, step
from torch.nn.utils import prune

import hijax_params as hp

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 4)), RNG.normal(size=(8, 2))
START = {"frozen": RNG.normal(size=(4, 5)), "pruned": RNG.normal(size=(5, 6)), "hooked": RNG.normal(size=(6, 2))}

OPTIMIZERS = {
    "sgd": (optax.sgd(0.05, momentum=0.9), lambda params: torch.optim.SGD(params, 0.05, momentum=0.9)),
    "adam": (optax.adam(0.05), lambda params: torch.optim.Adam(params, 0.05)),
    "adamw": (optax.adamw(0.05, weight_decay=0.1), lambda params: torch.optim.AdamW(params, 0.05, weight_decay=0.1)),
}


def loss(params):
    return jnp.mean((jnp.tanh(jnp.tanh(X @ params["frozen"]) @ params["pruned"]) @ params["hooked"] - Y) ** 2)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in START.items():
            setattr(self, name, torch.nn.Parameter(torch.tensor(value)))
        self.frozen.requires_grad = False
        prune.l1_unstructured(self, "pruned", amount=0.6)
        self.hooked.register_hook(lambda grad: grad.clamp(-0.5, 0.5))

    def forward(self):
        hidden = torch.tanh(torch.tanh(torch.tensor(X) @ self.frozen) @ self.pruned)
        return torch.mean((hidden @ self.hooked - torch.tensor(Y)) ** 2)


def our_network(kind="array"):
    params = {name: make(value, kind) for name, value in START.items()}
    params = hp.wrap(hp.freeze(params, "frozen"), "hooked", hook=hp.hooks.clip(-0.5, 0.5))
    return hp.pruning.apply(params, hp.pruning.magnitude(params, 0.6, where="pruned"))


def torch_step(network, optimizer):
    optimizer.zero_grad()
    network().backward()
    optimizer.step()


def assert_same_values(params, network):
    network()  # PyTorch applies its pruning mask in a forward pass
    for name in START:
        close(params[name].value, getattr(network, name).detach().numpy(), 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_and_gradients_agree(kind):
    params, network = our_network(kind), Network()
    grads = jax.grad(loss)(params)
    network().backward()
    equal(params["pruned"].mask, network.pruned_mask.numpy())
    close(grads["pruned"].raw, network.pruned_orig.grad.numpy(), 1e-12)
    close(grads["hooked"].raw, network.hooked.grad.numpy(), 1e-12)
    assert np.abs(grads["hooked"].raw).max() == 0.5  # the hook had something to do
    assert network.frozen.grad is None
    equal(grads["frozen"].raw, 0)


@pytest.mark.parametrize("release", [None, 12])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("kind", [*KINDS, "ref"])
def test_twenty_steps_agree(kind, name, release):
    inner, make_optimizer = OPTIMIZERS[name]
    params, network = our_network(kind), Network()
    optimizer = make_optimizer(network.parameters())
    if kind == "ref":
        trainer = hp.Trainer(inner, params)
        in_place = jax.jit(lambda: trainer.step(loss, params))
        state, update = None, lambda params, state: (in_place(), (params, state))[1]
    else:
        tx = hp.optimizer(inner)
        state, update = tx.init(params), jax.jit(lambda p, state: step(tx, p, state, jax.grad(loss)(p)))
    for t in range(20):
        if t == release:
            params["frozen"].frozen, network.frozen.requires_grad = False, True
        params, state = update(params, state)
        torch_step(network, optimizer)
    assert_same_values(params, network)


def test_difference_freezing_forgets_momentum():
    w = torch.nn.Parameter(torch.tensor(1.0))
    optimizer, tx, p = (
        torch.optim.SGD([w], 0.1, momentum=0.9),
        hp.optimizer(optax.sgd(0.1, momentum=0.9)),
        hp.Param(1.0),
    )
    state = tx.init(p)
    for frozen in (False, True, False):
        w.grad, p.frozen = None if frozen else torch.tensor(1.0), frozen
        optimizer.step()
        p, state = step(tx, p, state)
    close([w.item(), p.value], [0.71, 0.8])


def test_difference_a_hook_runs_for_each_read():
    w = torch.nn.Parameter(torch.tensor(1.0))
    w.register_hook(lambda grad: grad.clamp(-1, 1))
    (0.8 * w + 0.8 * w).backward()
    ours = jax.grad(lambda p: 0.8 * p + 0.8 * p)(hp.Param(1.0, hook=hp.hooks.clip(-1, 1)))
    close([w.grad.item(), ours.raw], [1, 1.6])


def test_difference_sparsity_is_absolute_and_pruned_values_are_gone():
    network, params = Network(), our_network()
    prune.l1_unstructured(network, "pruned", amount=0.6)
    params = hp.pruning.apply(params, hp.pruning.magnitude(params, 0.6, where="pruned"))
    assert (int((network.pruned == 0).sum()), hp.summary(params).pruned) == (25, 18)
    equal(network.pruned_orig.detach().numpy(), START["pruned"])
    assert np.count_nonzero(params["pruned"].raw) == 12


def test_the_gpt2_example_has_the_logits_of_transformers():
    import transformers

    from examples import gpt2

    with jax.enable_x64(False):
        params, tokenizer = gpt2.download()
        ids = np.array([tokenizer.encode("Frozen parameters keep their value, whatever the optimizer does.").ids])
        table = hp.Param(params[gpt2.EMBEDDING], mask=np.arange(50257)[:, None] % 1000 == 0, storage="compact")
        ours = [jax.jit(gpt2.logits)(p, ids) for p in (params, hp.freeze(params) | {gpt2.EMBEDDING: table})]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL).eval()(torch.tensor(ids)).logits
    for logits in ours:
        print("largest difference:", np.abs(logits - theirs.detach().numpy()).max())
        np.testing.assert_allclose(logits, theirs.detach().numpy(), rtol=1e-4)
