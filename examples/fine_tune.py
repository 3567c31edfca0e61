"""Train on the digits 0 to 4, freeze the network's body, and fine-tune a new head on 5 to 9 with AdamW.

Run it with `make demo`, or `python -m examples.fine_tune`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import hijax_params as hp
from examples import digits

ADAMW = optax.adamw(1e-2, weight_decay=0.05)


def logits(params, x):
    return digits.apply_layers([*params["body"], params["head"]], x)


def loss(params, x, y):
    return digits.cross_entropy(logits(params, x), y)


def loss_with_stop_gradient(params, x, y):
    return loss({**params, "body": jax.lax.stop_gradient(params["body"])}, x, y)


def train(title, loss, params, tx, data, steps):
    @jax.jit
    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    (x, y), state, rng = data, tx.init(params), np.random.default_rng(0)
    progress = trange(steps, desc=f"{title:<28}", unit="step")
    for _ in progress:
        batch = rng.integers(len(x), size=64)
        params, state, value = step(params, state, x[batch], y[batch])
        progress.set_postfix_str(f"loss {value:.3f}", refresh=False)
    return params


def largest_change(before, after):
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return max(float(jnp.abs(new - old).max()) for old, new in pairs)


def main(steps=1000):
    (old_train, old_test), (new_train, new_test) = digits.load(range(5)), digits.load(range(5, 10))
    *body, head = digits.init_layers(jax.random.key(0), [64, 128, 128, 5])
    pretrained = train("pretrain on 0-4", loss, {"body": body, "head": head}, ADAMW, old_train, steps)
    start = {"body": pretrained["body"], "head": digits.init_layers(jax.random.key(1), [128, 5])[0]}

    params = hp.freeze(start, "body/*")
    print(f"\n{hp.summary(params)}\n", flush=True)
    ours = train("fine-tune on 5-9", loss, params, hp.optimizer(ADAMW), new_train, steps)
    theirs = train("the same with stop_gradient", loss_with_stop_gradient, start, ADAMW, new_train, steps)

    print(
        f"\ntest accuracy on 0-4 after pretraining: {digits.accuracy(logits(pretrained, old_test[0]), old_test[1]):.1%}"
    )
    print(f"\n{'':<30}{'test accuracy on 5-9':>22}{'largest change of a frozen value':>35}")
    results = {}
    for name, tuned in {"hp.freeze + hp.optimizer": ours, "stop_gradient + stock AdamW": theirs}.items():
        accuracy = digits.accuracy(logits(tuned, new_test[0]), new_test[1])
        results[name] = accuracy, largest_change(start["body"], tuned["body"])
        print(f"{name:<30}{accuracy:>22.1%}{results[name][1]:>35.3g}")
    return results


if __name__ == "__main__":
    main()
