"""An autoencoder with its own `train()`, inside a classifier with its own. No partition, merge or returned state.

Run it with `python -m examples.nested_training`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hijax_params as hp
from examples import digits


class Autoencoder:
    def __init__(self, key):
        layers = hp.wrap(digits.init_layers(key, [64, 48, 16, 48, 64]), storage="ref")
        self.encoder, self.decoder = layers[:2], layers[2:]
        self.trainer = hp.Trainer(optax.adam(3e-3), layers)

    def encode(self, x):
        return digits.apply_layers(self.encoder, x)

    def loss(self, x):
        return jnp.mean((digits.apply_layers(self.decoder, self.encode(x)) - x) ** 2)

    def train(self, x):
        return self.trainer.step(self.loss, x)


class Predictor:
    """Its loss goes through the encoder, but only the autoencoder's own loss trains that."""

    def __init__(self, key):
        autoencoder_key, head_key = jax.random.split(key)
        self.autoencoder = Autoencoder(autoencoder_key)
        self.head = hp.wrap(digits.init_layers(head_key, [16, 32, 10]), storage="ref")
        self.trainer = hp.Trainer(optax.adamw(1e-2), self.head)

    def logits(self, x):
        return digits.apply_layers(self.head, self.autoencoder.encode(x))

    def train(self, x, y):
        reconstruction = self.autoencoder.train(x)
        return reconstruction, self.trainer.step(lambda: digits.cross_entropy(self.logits(x), y))


def batches(x, y, count):
    for batch in np.random.default_rng(0).integers(len(x), size=(count, 64)):
        yield x[batch], y[batch]


def main(steps=1500):
    train_data, (x_test, y_test) = digits.load()
    model = Predictor(jax.random.key(0))
    train = jax.jit(model.train)
    for i, (x, y) in enumerate(batches(*train_data, steps)):
        reconstruction, classification = train(x, y)
        if i % 300 == 0 or i == steps - 1:
            print(f"step {i:4}: reconstruction {reconstruction:.4f}, classification {classification:.4f}")
    accuracy = digits.accuracy(model.logits(x_test), y_test)
    print(f"test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
