"""The jobs of `benchmarks.specialized`: stock linen and NNX models, each beside the same training written by hand.

A job is a dict from a contender's name to a function that makes its `Step` or `Call`. The first is the baseline.
"""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx

import hijax_params as hp
from benchmarks.contenders import ADAMW, Run, normal

TOKENS, RANK = 256, 8
KEY = jax.random.key(0)


@dataclasses.dataclass
class Step:
    """An AdamW step on `params`, which are donated. `constants` are neither differentiated nor returned."""

    loss: Callable  # (params, *constants) -> scalar
    params: object
    constants: tuple
    tx: optax.GradientTransformation = ADAMW
    jit: Callable = jax.jit

    @property
    def weights(self):
        return self.params, self.constants[:-1]

    def lowered(self):
        self.state = self.tx.init(self.params)
        return self.jit(self.__call__, donate_argnums=(0, 1)).lower(self.params, self.state, *self.constants)

    def run(self, program):
        return Run(program, (self.params, self.state), *self.constants, state=self.state)

    def __call__(self, params, state, *constants):
        value, grads = jax.value_and_grad(self.loss)(params, *constants)
        updates, state = self.tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state


@dataclasses.dataclass
class Call:
    """A function that trains nothing, and returns a scalar."""

    function: Callable
    weights: tuple

    def lowered(self):
        return jax.jit(lambda *weights: (self.function(*weights),)).lower(*self.weights)

    def run(self, program):
        return Run(program, (), *self.weights, state=())


def ours(loss, params, batch, jit=hp.jit):
    return Step(loss, params, (batch,), hp.optimizer(ADAMW), jit)


def squared_error(apply):
    return lambda params, batch: jnp.mean((apply(params, batch[0]) - batch[1]) ** 2)


def regression(width):
    return tuple(jnp.array(normal(seed, TOKENS, width)) for seed in (1000, 1001))


def functional(model):
    """An NNX model as `(apply, params)`."""
    graphdef, params = nnx.split(model)
    return (lambda params, x: nnx.merge(graphdef, params)(x)), params


# Scanned layers


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(x.shape[-1], use_bias=False, name="dense")(x)), None


class NNXStack(nnx.Module):
    def __init__(self, kernels):
        self.dense = nnx.Linear(*kernels.shape[1:], use_bias=False, rngs=nnx.Rngs(0))
        self.dense.kernel = nnx.Param(kernels)

    def __call__(self, x):
        return nnx.scan(lambda x, dense: x + jnp.tanh(dense(x)), out_axes=nnx.Carry)(x, self.dense)


def stack(layers=12, width=512, held=10):
    kernels, batch = normal(0, layers, width, width, scale=width**-0.5 / 4), regression(width)
    trains = (np.arange(layers) >= held)[:, None, None]
    scanned = nn.scan(LinenLayer, variable_axes={"params": 0}, split_rngs={"params": True}, length=layers)()
    loss = squared_error(lambda params, x: scanned.apply({"params": params}, x, None)[0])

    def stock():
        return {"dense": {"kernel": jnp.array(kernels)}}

    def by_hand():
        def run(x, kernels):
            return jax.lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, kernels)[0]

        def loss(upper, lower, batch):
            return jnp.mean((run(run(batch[0], lower), upper) - batch[1]) ** 2)

        return Step(loss, jnp.array(kernels[held:]), (jnp.array(kernels[:held]), batch))

    def with_optax():
        mask_updates = optax.stateless(lambda updates, _: jax.tree.map(lambda x: jnp.where(trains, x, 0), updates))
        return Step(loss, stock(), (batch,), optax.chain(ADAMW, mask_updates))

    def with_nnx():
        apply, params = functional(hp.wrap(NNXStack(jnp.array(kernels)), mask=trains, storage="compact"))
        return ours(hp.specialize(squared_error(apply)), params, batch)

    return {
        "by hand": by_hand,
        "specialized, linen": lambda: ours(
            hp.specialize(loss), hp.wrap(stock(), mask=trains, storage="compact"), batch
        ),
        "specialized, NNX": with_nnx,
        "specialized, array storage": lambda: ours(hp.specialize(loss), hp.freeze(stock(), index=np.s_[:held]), batch),
        "not specialized": lambda: ours(lambda p, b: loss(hp.unwrap(p), b), hp.wrap(stock(), mask=trains), batch),
        "optax": with_optax,
    }


# Adapters


class LinenMLP(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, x):
        for i in range(self.layers):
            x = x + jnp.tanh(nn.Dense(x.shape[-1], use_bias=False, name=f"dense{i:03}")(x))
        return x


class NNXMLP(nnx.Module):
    def __init__(self, kernels, linear):
        self.layers = nnx.List(linear(*kernel.shape, use_bias=False, rngs=nnx.Rngs(0)) for kernel in kernels)
        for layer, kernel in zip(self.layers, kernels, strict=True):
            layer.kernel[...] = jnp.array(kernel)

    def __call__(self, x):
        for layer in self.layers:
            x = x + jnp.tanh(layer(x))
        return x


def adapters(layers=6, width=1024, is_quantized=False):
    kernels = [normal(i, width, width, scale=width**-0.5 / 4) for i in range(layers)]
    batch, model = regression(width), LinenMLP(layers)
    loss = squared_error(lambda params, x: model.apply({"params": params}, x))
    adapt = functools.partial(hp.lora, where="*kernel", rank=RANK, key=KEY)

    def stock():
        return {f"dense{i:03}": {"kernel": jnp.array(kernel)} for i, kernel in enumerate(kernels)}

    def by_hand():
        def loss(factors, kernels, batch):
            x, y = batch
            for (a, b), kernel in zip(factors, kernels, strict=True):
                x = x + jnp.tanh(x @ kernel + x @ a @ b)
            return jnp.mean((x - y) ** 2)

        factors = [(jnp.array(normal(i, width, RANK, scale=0.02)), jnp.zeros((RANK, width))) for i in range(layers)]
        return Step(loss, factors, (list(map(jnp.array, kernels)), batch))

    def with_nnx():
        apply, params = functional(adapt(NNXMLP(kernels, nnx.Linear)))
        return ours(hp.specialize(squared_error(apply)), params, batch)

    def with_nnx_lora():
        graphdef, *parts = nnx.split(
            NNXMLP(kernels, functools.partial(nnx.LoRALinear, lora_rank=RANK)), nnx.LoRAParam, ...
        )
        loss = squared_error(lambda parts, x: nnx.merge(graphdef, *parts)(x))
        return Step(lambda factors, rest, batch: loss((factors, rest), batch), parts[0], (parts[1], batch))

    def with_qwix(**options):
        adapted = qwix.apply_lora_to_model(model, qwix.LoraProvider(module_path=".*", rank=RANK, alpha=RANK, **options))
        start, base = adapted.init(KEY, batch[0])["params"], stock()
        if options:
            base = qwix.quantize_params(
                base, jax.eval_shape(lambda: {k: {"kernel": x["kernel"]} for k, x in start.items()})
            )
        factors = {name: {key: x for key, x in layer.items() if key != "kernel"} for name, layer in start.items()}
        loss = squared_error(lambda params, x: adapted.apply({"params": params}, x))
        return Step(
            lambda f, base, batch: loss({name: f[name] | base[name] for name in f}, batch), factors, (base, batch)
        )

    def on_codes(dtype):
        return ours(hp.specialize(loss), adapt(hp.quantize(stock(), "*", dtype=dtype)), batch)

    if is_quantized:
        return {
            "by hand, float32 base": by_hand,
            "specialized, float8": lambda: on_codes(jnp.float8_e4m3fn),
            "specialized, int8": lambda: on_codes(jnp.int8),
            "specialized, NF4": lambda: on_codes("nf4"),
            "qwix, int8": lambda: with_qwix(weight_qtype=jnp.int8, tile_size=32),
            "qwix, NF4": lambda: with_qwix(weight_qtype="nf4", tile_size=32),
        }
    return {
        "by hand": by_hand,
        "specialized, linen": lambda: ours(hp.specialize(loss), adapt(stock()), batch),
        "specialized, NNX": with_nnx,
        "specialized, jax.jit": lambda: ours(hp.specialize(loss), adapt(stock()), batch, jax.jit),
        "not specialized": lambda: ours(lambda p, b: loss(hp.unwrap(p), b), adapt(stock()), batch),
        "qwix": with_qwix,
        "nnx.LoRALinear": with_nnx_lora,
    }


# New rows of a tied table


class LinenTied(nn.Module):
    rows: int
    width: int

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(self.rows, self.width, name="embed")
        return embed.attend(jnp.tanh(embed(ids)))


class NNXTied(nnx.Module):
    def __init__(self, table):
        self.embed = nnx.Embed(*table.shape, rngs=nnx.Rngs(0))
        self.embed.embedding[...] = table

    def __call__(self, ids):
        return self.embed.attend(jnp.tanh(self.embed(ids)))


def table(rows=32000, width=256, new=64, tokens=128):
    values, old = normal(0, rows, width, scale=0.1), rows - new
    trains = (np.arange(rows) >= old)[:, None]
    batch = tuple(jnp.array(np.random.default_rng(seed).integers(rows - 4 * new, rows, tokens)) for seed in (0, 1))

    def cross_entropy(apply):
        return lambda params, batch: optax.losses.softmax_cross_entropy_with_integer_labels(
            apply(params, batch[0]), batch[1]
        ).mean()

    loss = cross_entropy(lambda params, ids: LinenTied(rows, width).apply({"params": params}, ids))

    def stock():
        return {"embed": {"embedding": jnp.array(values)}}

    def compact(model):
        return hp.wrap(model, mask=trains, storage="compact")

    def by_hand():
        def apply(tables, ids):
            added, held = tables
            h = jnp.tanh(jnp.where((ids >= old)[:, None], added[jnp.maximum(ids - old, 0)], held[ids]))
            return jnp.concatenate([h @ held.T, h @ added.T], -1)

        added, held = jnp.array(values[old:]), jnp.array(values[:old])
        return Step(lambda added, held, batch: cross_entropy(apply)((added, held), batch), added, (held, batch))

    def with_nnx():
        apply, params = functional(compact(NNXTied(jnp.array(values))))
        return ours(hp.specialize(cross_entropy(apply)), params, batch)

    def with_optax():
        mask_updates = optax.stateless(lambda updates, _: jax.tree.map(lambda x: jnp.where(trains, x, 0), updates))
        return Step(loss, stock(), (batch,), optax.chain(ADAMW, mask_updates))

    return {
        "by hand": by_hand,
        "specialized, linen": lambda: ours(hp.specialize(loss), compact(stock()), batch),
        "specialized, NNX": with_nnx,
        "not specialized": lambda: ours(lambda p, b: loss(hp.unwrap(p), b), compact(stock()), batch),
        "optax": with_optax,
    }
