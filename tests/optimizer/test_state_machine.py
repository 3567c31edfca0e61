"""Any mix of freezing, masking, pruning, changing storage, stepping, saving and loading, against NumPy."""

import dataclasses
import tempfile
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import ALL_KINDS, close, equal
from hypothesis import stateful
from hypothesis import strategies as st

import hijax_params as hp
from hijax_params import testing

SHAPES = {"a": (2, 3), "b": (3,)}
NAMES = st.sampled_from(list(SHAPES))
RATE, DECAY, B1, B2, EPS = 0.05, 0.1, 0.9, 0.99, 0.01
TX = hp.optimizer(optax.adamw(RATE, B1, B2, EPS, weight_decay=DECAY))


def loss(params):
    return jnp.sum(jnp.sin(params["a"] @ params["b"]))


def loss_gradient(a, b):
    slope = np.cos(a @ b)
    return {"a": np.outer(slope, b), "b": slope @ a}


@dataclasses.dataclass
class Model:
    """One parameter under AdamW. Each has its own age, and an entry forgets its moments when a step finds it held."""

    value: np.ndarray
    mask: np.ndarray
    frozen: bool = False
    m: np.ndarray | float = 0.0
    v: np.ndarray | float = 0.0
    age: int = 0

    def step(self, grad):
        moving = self.mask & (not self.frozen)
        self.age = 0 if self.frozen else self.age + 1
        self.m, self.v = (B1 * self.m + (1 - B1) * grad) * moving, (B2 * self.v + (1 - B2) * grad**2) * moving
        if not self.frozen:
            adam = self.m / (1 - B1**self.age) / (np.sqrt(self.v / (1 - B2**self.age)) + EPS)
            self.value = self.value - RATE * (adam + DECAY * self.value) * moving

    def prune(self, count):
        """Entries that are pruned already count towards the total. Those held at another value are spared."""
        candidates = np.flatnonzero(self.mask)
        missing = max(count - np.sum(~self.mask & (self.value == 0)), 0)
        dropped = candidates[np.argsort(np.abs(self.value.flat[candidates]), kind="stable")[:missing]]
        self.mask.flat[dropped], self.value.flat[dropped] = False, 0


class Training(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        values = {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
        self.models = {name: Model(x.astype(float), np.ones(x.shape, bool)) for name, x in values.items()}
        self.params = hp.wrap(values, mask=True)
        self.state = TX.init(self.params)

    def functional(self):
        """Ref Params take their steps as array Params; `Trainer` has a property test of its own."""
        return {name: p.replace(storage="array") if p.storage == "ref" else p for name, p in self.params.items()}

    @stateful.rule(name=NAMES, frozen=st.booleans(), in_place=st.booleans())
    def freeze_or_unfreeze(self, name, frozen, in_place):
        self.models[name].frozen = frozen
        if in_place:
            self.params[name].frozen = frozen
        else:
            self.params = (hp.freeze if frozen else hp.unfreeze)(self.params, name)

    @stateful.rule(name=NAMES, data=st.data())
    def mask(self, name, data):
        self.params[name].mask = mask = data.draw(testing.masks(SHAPES[name]))
        self.models[name].mask = np.broadcast_to(mask, SHAPES[name]).copy()

    @stateful.rule(name=NAMES, thirds=st.integers(1, 2))
    def prune(self, name, thirds):
        model = self.models[name]
        magnitudes = np.sort(np.abs(model.value[model.mask]))
        if model.frozen or np.any(np.diff(magnitudes) < 1e-3):  # float32 and float64 may break a near tie differently
            return
        count = model.value.size * thirds // 3
        if count > model.mask.sum() + np.sum(~model.mask & (model.value == 0)):
            return
        model.prune(count)
        self.params = hp.pruning.apply(self.params, hp.pruning.magnitude(self.params, thirds / 3, where=name))

    @stateful.rule(name=NAMES, kind=st.sampled_from(list(ALL_KINDS)))
    def change_storage(self, name, kind):
        self.params = hp.wrap(self.params, name, **{"storage": "array", "dynamic_mask": False, **ALL_KINDS[kind]})

    @stateful.rule(count=st.integers(1, 2))
    def step(self, count):
        for _ in range(count):
            params = self.functional()
            updates, self.state = TX.update(jax.grad(loss)(params), self.state, params)
            for name, new in optax.apply_updates(params, updates).items():
                held = ~np.asarray(new.trainable)
                equal(np.asarray(new.value)[held], np.asarray(params[name].value)[held])
                if self.params[name].storage == "ref":
                    self.params[name].value = new.value
                else:
                    self.params[name] = new
            for name, grad in loss_gradient(self.models["a"].value, self.models["b"].value).items():
                self.models[name].step(grad)

    @stateful.rule()
    def save_and_load(self):
        storages = {name: (p.storage, p.dynamic_mask) for name, p in self.params.items()}
        with tempfile.TemporaryDirectory() as folder:
            hp.save(Path(folder) / "params", self.params)
            hp.save(Path(folder) / "state", self.state)
            self.params = hp.load(Path(folder) / "params")
            self.state = hp.load(Path(folder) / "state", like=TX.init(self.functional()))
        assert {name: (p.storage, p.dynamic_mask) for name, p in self.params.items()} == storages

    @stateful.invariant()
    def agrees_with_the_model(self):
        for name, model in self.models.items():
            p = self.params[name]
            close(p.value, model.value, 1e-3)
            equal(np.broadcast_to(p.mask, p.shape), model.mask)
            assert p.frozen == model.frozen


Training.TestCase.settings = hypothesis.settings(stateful_step_count=20)
TestTraining = Training.TestCase
