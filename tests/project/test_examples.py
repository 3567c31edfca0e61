"""The demo and the nested-training example do what they say."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import close

import hijax_params as hp
from examples import digits, fine_tune, nested_training

pytestmark = pytest.mark.example


def test_fine_tuning_learns_and_moves_no_frozen_value(capsys):
    (accuracy, change), (_, change_under_stop_gradient) = fine_tune.main(steps=300).values()
    assert accuracy > 0.85
    assert change == 0
    assert change_under_stop_gradient > 0.05
    assert "body/0/kernel" in capsys.readouterr().out


def test_nested_training_equals_the_hand_partitioned_version():
    model = nested_training.Predictor(jax.random.key(0))
    inner, head = hp.unwrap((model.autoencoder.encoder + model.autoencoder.decoder, model.head))
    inner_tx, head_tx = optax.adam(3e-3), optax.adamw(1e-2)

    def descend(tx, loss, params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    @jax.jit
    def by_hand(inner, head, inner_state, head_state, x, y):
        def reconstruction(inner):
            return jnp.mean((digits.apply_layers(inner[2:], digits.apply_layers(inner[:2], x)) - x) ** 2)

        def classification(head):
            return digits.cross_entropy(digits.apply_layers(head, digits.apply_layers(inner[:2], x)), y)

        first, inner, inner_state = descend(inner_tx, reconstruction, inner, inner_state)
        second, head, head_state = descend(head_tx, classification, head, head_state)
        return (inner, head, inner_state, head_state), (first, second)

    carry, train = (inner, head, inner_tx.init(inner), head_tx.init(head)), jax.jit(model.train)
    for x, y in nested_training.batches(*digits.load()[0], 20):
        carry, losses = by_hand(*carry, x, y)
        close(train(x, y), losses, 1e-4)
    ours = hp.unwrap((model.autoencoder.encoder + model.autoencoder.decoder, model.head))
    jax.tree.map(lambda a, b: close(a, b, 1e-3), ours, carry[:2])
