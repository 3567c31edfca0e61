"""scikit-learn's 8x8 digits, and a small plain-JAX network. The other examples share them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load(classes=range(10)):
    """Return `(x_train, y_train), (x_test, y_test)`, with pixels in [0, 1] and labels counted from 0."""
    x, y = load_digits(return_X_y=True)
    chosen = np.isin(y, classes)
    x, y = (x[chosen] / 16).astype(np.float32), np.searchsorted(sorted(classes), y[chosen])
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.25, random_state=0, stratify=y)
    return (x_train, y_train), (x_test, y_test)


def init_layers(key, widths):
    """A list of dense layers, each `{"kernel": ..., "bias": ...}`."""
    sizes = list(itertools.pairwise(widths))
    return [
        {"kernel": jax.random.normal(key, (n, m)) * (2 / n) ** 0.5, "bias": jnp.zeros(m)}
        for key, (n, m) in zip(jax.random.split(key, len(sizes)), sizes, strict=True)
    ]


def apply_layers(layers, x):
    """The layers with ReLUs between them. Their leaves may be arrays or Params."""
    for i, layer in enumerate(layers):
        x = (jax.nn.relu(x) if i else x) @ layer["kernel"] + layer["bias"]
    return x


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def accuracy(logits, labels):
    return float(np.mean(np.argmax(logits, axis=-1) == labels))
