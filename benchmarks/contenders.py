"""One training job, written five ways. All use AdamW under jit and donate their buffers."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
from flax import nnx

import hijax_params as hp

ADAMW = optax.adamw(1e-3)


@dataclasses.dataclass
class Job:
    params: dict  # name -> NumPy array
    loss: Callable  # (params, batch) -> scalar
    batch: object
    frozen: frozenset = frozenset()
    masks: dict = dataclasses.field(default_factory=dict)  # name -> booleans; the peers mask their updates


class Run:
    """Calling it takes one step and returns the loss."""

    def __init__(self, step, carry, *constants, state):
        self.step, self.carry, self.constants = step, carry, constants
        self.state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))

    def __call__(self):
        loss, *self.carry = self.step(*self.carry, *self.constants)
        return loss


def _arrays(job, names=None):
    return {name: jnp.array(job.params[name]) for name in (job.params if names is None else names)}


def _stock_loop(loss, tx, params, *constants, jit=jax.jit):
    def step(params, state, *constants):
        value, grads = jax.value_and_grad(loss)(params, *constants)
        updates, state = tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    state = tx.init(params)
    return Run(jit(step, donate_argnums=(0, 1)), (params, state), *constants, state=state)


def _masked_adamw(job):
    def masked(keys, update):
        mask = job.masks.get(next(key.key for key in keys if getattr(key, "key", None) in job.params))
        return update if mask is None else jnp.where(mask, update, 0)

    mask_updates = optax.stateless(lambda updates, _: jax.tree.map_with_path(masked, updates))
    return optax.chain(ADAMW, mask_updates) if job.masks else ADAMW


def by_hand(job):
    """The limit: frozen arrays are an argument that is neither differentiated nor returned."""
    trainable, frozen = _arrays(job, job.params.keys() - job.frozen), _arrays(job, job.frozen)
    return _stock_loop(lambda t, f, batch: job.loss(t | f, batch), ADAMW, trainable, frozen, job.batch)


def with_optax(job):
    tx = optax.selective_transform(_masked_adamw(job), freeze_mask={name: name in job.frozen for name in job.params})
    return _stock_loop(job.loss, tx, _arrays(job), job.batch)


def with_equinox(job):
    model = {name: paramax.NonTrainable(x) if name in job.frozen else x for name, x in _arrays(job).items()}
    tx = _masked_adamw(job)

    def split(model):
        return eqx.partition(model, eqx.is_inexact_array, is_leaf=lambda x: isinstance(x, paramax.NonTrainable))

    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, state):
        trainable, rest = split(model)

        def loss(trainable):
            whole = eqx.combine(trainable, rest, is_leaf=lambda x: isinstance(x, paramax.NonTrainable))
            return job.loss(paramax.unwrap(whole), batch)

        value, grads = eqx.filter_value_and_grad(loss)(trainable)
        updates, state = tx.update(grads, state, trainable)
        return value, eqx.apply_updates(model, updates), state

    state = tx.init(split(model)[0])
    return Run(lambda model, state, batch: step(batch, model, state), (model, state), job.batch, state=state)


class _Frozen(nnx.Variable):
    pass


class _Module(nnx.Module):
    def __init__(self, job):
        for name, x in _arrays(job).items():
            setattr(self, name, _Frozen(x) if name in job.frozen else nnx.Param(x))


def with_nnx(job):
    model = _Module(job)
    optimizer = nnx.Optimizer(model, _masked_adamw(job), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        def loss(model):
            return job.loss({name: getattr(model, name)[...] for name in job.params}, batch)

        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    return Run(lambda *args: (step(*args),), (), model, optimizer, job.batch, state=optimizer.opt_state)


def _params(job, **options):
    return {
        name: hp.Param(x, frozen=name in job.frozen, mask=job.masks.get(name), **options)
        for name, x in _arrays(job).items()
    }


def ours(job, jit=hp.jit, **options):
    """Every leaf is a Param, in the stock loop."""
    return _stock_loop(job.loss, hp.optimizer(ADAMW), _params(job, **options), job.batch, jit=jit)


def ours_compact(job):
    """Compact storage for the parameters that have a mask."""
    params = hp.wrap(_params(job), list(job.masks), storage="compact")
    return _stock_loop(job.loss, hp.optimizer(ADAMW), params, job.batch, jit=hp.jit)


def ours_on_frozen(job):
    """As `hp.freeze` leaves a tree: only the frozen leaves are Params."""
    params = hp.freeze(_arrays(job), sorted(job.frozen))
    return _stock_loop(job.loss, hp.optimizer(ADAMW), params, job.batch, jit=hp.jit)


def ours_in_place(job):
    params = _params(job, storage="ref")
    trainer = hp.Trainer(ADAMW, params)
    step = jax.jit(lambda batch: (trainer.step(job.loss, params, batch),))
    return Run(step, (), job.batch, state=trainer.state)


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
