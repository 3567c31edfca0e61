"""More jobs of `benchmarks.specialized`: adapters in programs that are not a plain chain of matrix products."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import qwix

import hijax_params as hp
from benchmarks.contenders import normal
from benchmarks.specialized_jobs import KEY, RANK, TOKENS, Call, Step, ours, regression, squared_error

BLOCK = 32


def factors_for(kernel):
    *layers, inputs, outputs = kernel.shape
    return {"a": jnp.array(normal(0, *layers, inputs, RANK, scale=0.02)), "b": jnp.zeros((*layers, RANK, outputs))}


def beside_ours(by_hand, apply, kernels, batch, **options):
    """The hand-written steps, and then ours on a model that is written for plain `kernels`."""
    loss = squared_error(apply)

    def adapted():
        return hp.lora(jax.tree.map(jnp.array, kernels), "*", rank=RANK, key=KEY, **options)

    def step(apply, start):
        def loss(factors, kernels, batch):
            return squared_error(lambda factors, x: apply(factors, kernels, x))(factors, batch)

        arrays = jax.tree.map(jnp.array, kernels)
        return Step(loss, jax.tree.map(start, arrays), (arrays, batch))

    return {name: functools.partial(step, *pair) for name, pair in by_hand.items()} | {
        "specialized": lambda: ours(hp.specialize(loss), adapted(), batch),
        "not specialized": lambda: ours(lambda p, b: loss(hp.unwrap(p), b), adapted(), batch),
    }


def chain(multiply):
    """Residual layers, each of which is `multiply(x, *its own arrays)`."""

    def apply(*arguments):
        *lists, x = arguments
        for arrays in zip(*lists, strict=True):
            x = x + jnp.tanh(multiply(x, *arrays))
        return x

    return apply


def scaled(layers=6, width=1024):
    """Weights that the model scales before use, as with an equalized learning rate."""
    kernels = [normal(i, width, width, scale=width**-0.5) for i in range(layers)]
    by_hand = chain(lambda x, f, w: (x @ w + x @ f["a"] @ f["b"]) * 0.1)
    stock = chain(lambda x, w: x @ (w * 0.1))
    return beside_ours({"by hand": (by_hand, factors_for)}, stock, kernels, regression(width))


def dora(layers=6, width=1024):
    kernels = [normal(i, width, width, scale=width**-0.5 / 4) for i in range(layers)]

    def start(kernel):
        return factors_for(kernel) | {"length": jnp.linalg.norm(kernel, axis=0)}

    def expanded_norm(w, a, b):
        return jnp.sqrt((w * w).sum(0) + (b * (2 * a.T @ w + a.T @ a @ b)).sum(0))

    def merged_norm(w, a, b):
        return jnp.linalg.norm(w + a @ b, axis=0)

    def multiply(norm, x, f, w):
        return (x @ w + x @ f["a"] @ f["b"]) * (f["length"] / jax.lax.stop_gradient(norm(w, f["a"], f["b"])))

    norms = {"by hand": expanded_norm, "by hand, with PEFT's merged norm": merged_norm}
    by_hand = {name: (chain(functools.partial(multiply, norm)), start) for name, norm in norms.items()}
    return beside_ours(by_hand, chain(jnp.matmul), kernels, regression(width), dora=True)


def experts(count=16, width=256, hidden=512):
    """One layer of experts, on tokens that a router has sorted."""
    kernels = [normal(0, count, width, hidden, scale=width**-0.5), normal(1, count, hidden, width, scale=hidden**-0.5)]
    sizes = jnp.array(np.random.default_rng(0).multinomial(TOKENS, [1 / count] * count), jnp.int32)
    dot = functools.partial(jax.lax.ragged_dot, group_sizes=sizes)

    def by_hand(factors, kernels, x):
        up, down = (
            lambda x, f=f, w=w: dot(x, w) + dot(dot(x, f["a"]), f["b"]) for f, w in zip(factors, kernels, strict=True)
        )
        return x + down(jax.nn.silu(up(x)))

    def stock(kernels, x):
        return x + dot(jax.nn.silu(dot(x, kernels[0])), kernels[1])

    return beside_ours({"by hand": (by_hand, factors_for)}, stock, kernels, regression(width), stacked=1)


# Generation


def decoded(dense, h, cache, position):
    """One token through the layers of a transformer. `dense(name, x, size)` is a linear layer."""
    new_cache, width = [], h.shape[-1]
    for layer, (keys, values) in enumerate(cache):
        x = nn.standardize(h)
        q, k, v = (dense(f"{name}{layer}", x, width).reshape(len(h), 1, *keys.shape[2:]) for name in "qkv")
        keys, values = (jax.lax.dynamic_update_slice_in_dim(*pair, position, 1) for pair in ((keys, k), (values, v)))
        mixed = jax.nn.dot_product_attention(q, keys, values, mask=(jnp.arange(keys.shape[1]) <= position)[None])
        h = h + dense(f"o{layer}", mixed.reshape(h.shape), width)
        h = h + dense(f"down{layer}", nn.gelu(dense(f"up{layer}", nn.standardize(h), 4 * width)), width)
        new_cache.append((keys, values))
    return nn.standardize(h), new_cache


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, h, cache, position):
        return decoded(lambda name, x, size: nn.Dense(size, use_bias=False, name=name)(x), h, cache, position)


def generation(layers=4, width=512, vocabulary=2048, batch=8, length=16):
    """Greedy decoding until each sequence has ended. The result is the mean log-normalizer of the logits."""
    table, model = jnp.array(normal(0, vocabulary, width, scale=width**-0.5)), Decoder()

    def empty_cache():
        return [(jnp.zeros((batch, length, width // 64, 64)),) * 2] * layers

    def generate(decode, table):
        def step(carry):
            position, tokens, cache, total = carry
            h, cache = decode(table[tokens], cache, position)
            logits = h @ table.T
            return position + 1, logits.argmax(-1), cache, total + jax.nn.logsumexp(logits, -1).mean()

        start = 0, jnp.arange(1, batch + 1), empty_cache(), 0.0
        count, *_, total = jax.lax.while_loop(lambda carry: (carry[0] < length) & carry[1].any(), step, start)
        return total / count

    inputs = table[:batch], empty_cache(), 0
    shapes = jax.eval_shape(model.init, KEY, *inputs)["params"]
    kernels = {
        name: normal(i, *x["kernel"].shape, scale=x["kernel"].shape[0] ** -0.5)
        for i, (name, x) in enumerate(shapes.items())
    }

    def stock():
        return {name: {"kernel": jnp.array(kernel)} for name, kernel in kernels.items()}

    def with_model(model):
        return lambda params, table: generate(functools.partial(model.apply, {"params": params}), table)

    def by_hand(is_kept_in_loop):
        def encoded(kernel):
            blocks = kernel.reshape(len(kernel), -1, BLOCK)
            scales = np.abs(blocks).max(-1, keepdims=True) / 127
            codes = jnp.array(np.round(blocks / scales), jnp.int8)
            return factors_for(kernel) | {"codes": codes, "scales": jnp.array(scales, jnp.bfloat16)}

        def run(params, table):
            def dense(name, x, size):
                x, w = jax.lax.optimization_barrier((x, params[name])) if is_kept_in_loop else (x, params[name])
                return x @ (w["codes"] * w["scales"].astype(jnp.float32)).reshape(-1, size) + x @ w["a"] @ w["b"]

            return generate(functools.partial(decoded, dense), table)

        return Call(run, ({name: encoded(kernel) for name, kernel in kernels.items()}, table))

    def adapted():
        return hp.lora(hp.quantize(stock(), "*", block=BLOCK), "*kernel", rank=RANK, key=KEY)

    def with_qwix():
        rule = {"module_path": ".*", "rank": RANK, "alpha": RANK, "weight_qtype": jnp.int8, "tile_size": BLOCK}
        adapted = qwix.apply_lora_to_model(model, qwix.LoraProvider(**rule))
        start = jax.jit(adapted.init)(KEY, *inputs)["params"]
        like = jax.eval_shape(lambda: {name: {"kernel": layer["kernel"]} for name, layer in start.items()})
        base = qwix.quantize_params(stock(), like)
        return Call(with_model(adapted), ({name: start[name] | base[name] for name in start}, table))

    return {
        "by hand": lambda: by_hand(True),
        "by hand, with no barrier": lambda: by_hand(False),
        "specialized": lambda: Call(hp.specialize(with_model(model)), (adapted(), table)),
        "not specialized": lambda: Call(lambda p, table: with_model(model)(hp.unwrap(p), table), (adapted(), table)),
        "qwix": with_qwix,
    }
