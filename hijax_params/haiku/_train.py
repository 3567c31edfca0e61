"""`train`: an optimizer step inside `apply`, where Haiku lets nobody write a parameter.

For the length of one `apply`, each parameter that a call of `train` owns has a *slot* in Haiku's state, and a getter
serves it from there. Haiku's own transforms carry state, so the slots are current in `hk.scan` and `hk.cond` too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import haiku as hk
import jax
import optax

from .._jax.closure import split_aux
from .._jax.types import T
from .._optimizer.fixed_layout import FixedLayout
from .._param import Param, refs_of
from .._trees.sites import Sites, Where
from ._ownership import Survey, TrainingState, for_optimizer, leaves_by_path, nested
from ._rehearsal import prepare, rehearse
from ._run import Bundles, Leaf, NextGetter, Run

SLOTS = "hijax_params_trained"  # the module in Haiku's state that holds the slots


def train(
    tx: optax.GradientTransformation,
    loss: Callable[..., T],
    *args: object,
    where: Where = None,
    has_aux: bool = False,
    name: str = "optimizer",
) -> T:
    """Inside a module: differentiate `loss(*args)`, update the module's parameters with `tx`, and return the loss.

    Every later `hk.get_parameter` sees the new values, and the caller of `apply` gets them with `take_params`. The
    function must be under this module's `transform_with_state` or `multi_transform_with_state`, and must call `train`
    during `init` too, where nothing is updated.

    Args:
        tx: an optax transformation. Held entries never move, and line searches get their extra arguments.
        loss: reads its parameters itself, by calling modules or `hk.get_parameter`. It is traced.
        where: which of the parameters that `loss` reads to train. By default all, except that one which several
            calls of `train` read belongs to the innermost of their modules that contains it.
        has_aux: `loss` returns `(loss, aux)` and so does this.
        name: of the optimizer's entry in the module's state. Give each optimizer of one module its own.

    >>> import haiku as hk
    >>> from hijax_params.haiku import transform_with_state
    >>> def step():
    ...     return train(optax.sgd(0.25), lambda: hk.get_parameter("w", [], init=jnp.ones) ** 2)
    >>> model = transform_with_state(step)
    >>> params, state = model.init(None)
    >>> loss, state = model.apply(params, state, None)
    >>> params, state = take_params(params, state)
    >>> print(loss, params["~"]["w"])
    1.0 0.5
    """
    run = Run.current()
    if run is None or run.training is None:
        raise ValueError(
            "train keeps its optimizer and the new parameters in Haiku's state. Transform the function with "
            "hijax_params.haiku.transform_with_state or multi_transform_with_state."
        )
    wrapped = FixedLayout(tx, "train")

    def loss_and_aux() -> tuple[Any, Any]:
        return split_aux(loss(*args), has_aux)

    if isinstance(run.training, Survey):
        result = run.training.watch(name, wrapped, where, loss_and_aux)
    else:
        result = run.training.step(name, wrapped, loss_and_aux)
    return cast(T, result if has_aux else result[0])


def take_params(params: Bundles, state: Bundles) -> tuple[Bundles, Bundles]:
    """Move what `train` has learnt from the state that `apply` returned into `params`, whose rules are kept.

    Returns `(params, state)` for the next `apply`, which refuses a state that still holds parameters. If nothing was
    trained, both come back as they are. `train` has an example.
    """
    trained = state.get(SLOTS, {})
    sites = Sites(params)
    _check_present(trained, {site.path for site in sites.parameters})
    chosen = [site for site in sites.parameters if site.path in trained]
    params = sites.map(lambda site: _with_raw(site.leaf, trained[site.path]), chosen)
    return params, _without_slots(state)


def _with_raw(leaf: Leaf, raw: jax.Array) -> Leaf:
    return leaf.replace(raw=raw) if isinstance(leaf, Param) else raw


def _without_slots(state: Bundles) -> Bundles:
    return {module: bundle for module, bundle in state.items() if module != SLOTS}


def _check_present(wanted: Mapping[str, object], paths: Iterable[str]) -> None:
    for path in sorted(wanted.keys() - paths):
        raise ValueError(f"train owns {path!r}, which the params have not. Pass the params that go with this state.")


@contextlib.contextmanager
def _in_slots() -> Iterator[None]:
    with hk.name_scope(hk.force_name(SLOTS)):
        yield


def _read(path: str) -> jax.Array:
    with _in_slots():
        return hk.get_state(path)


def _write(raws: Mapping[str, Any]) -> None:
    with _in_slots():
        for path, raw in raws.items():
            hk.set_state(path, raw)


class Slots:
    """The trained parameters of one `apply`."""

    def __init__(self, run: Run) -> None:
        state = run.state if isinstance(run.state, Mapping) else {}
        if SLOTS in state:
            raise ValueError(
                "the state holds parameters that train has updated, and they would be lost. After each apply, "
                "call params, state = hijax_params.haiku.take_params(params, state)."
            )
        self._run, self._has_trained = run, False
        self._read_once: dict[str, Any] = {}  # while a loss is differentiated, so that a hook sees the sum of its uses
        self._calls = {
            (module, name): entry
            for module, bundle in state.items()
            for name, entry in bundle.items()
            if isinstance(entry, TrainingState)
        }
        owned = {path: None for entry in self._calls.values() for path in entry.owns}
        leaves = leaves_by_path(run.params or {}) if owned else {}
        _check_present(owned, leaves.keys())
        self._given = {path: leaves[path] for path in owned}
        for path, leaf in self._given.items():
            if refs_of(leaf):
                raise TypeError(
                    f"train returns new parameters, but {path!r} is updated in place. Use hp.Trainer for it, "
                    'or hp.wrap(params, storage="array").'
                )

    def added_to(self, state: Bundles) -> Bundles:
        raws = {path: leaf.raw if isinstance(leaf, Param) else Param(leaf).raw for path, leaf in self._given.items()}
        return {**state, SLOTS: raws} if raws else state

    def kept_if_trained(self, state: Bundles) -> Bundles:
        return state if self._has_trained else _without_slots(state)

    def getter(self, next_getter: NextGetter, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        if context.full_name in self._given and self._run.is_innermost():
            path = context.full_name
            value = self._read_once[path] if path in self._read_once else self._value(path, _read(path))
        return next_getter(value)

    def _value(self, path: str, raw: jax.Array) -> jax.Array:
        leaf = _with_raw(self._given[path], raw)
        return leaf.value if isinstance(leaf, Param) else leaf

    def step(self, name: str, tx: FixedLayout, loss: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        if (hk.current_name(), name) not in self._calls:
            raise ValueError(
                f"the state has no optimizer at {f'{hk.current_name()}/{name}'!r}. The function given to init must "
                "make each call of train too, and apply must get the state that init returned."
            )
        self._has_trained = True
        state, owns = cast(TrainingState, hk.get_state(name))

        def with_raws(raws: dict[str, Any]) -> tuple[Any, Any]:
            outer = self._read_once
            self._read_once = outer | {path: self._value(path, raw) for path, raw in raws.items()}
            try:
                return loss()
            finally:
                self._read_once = outer

        def value_fn(params: Bundles) -> jax.Array:
            return rehearse(with_raws, {path: param.raw for path, param in leaves_by_path(params).items()})[0]

        prepare(loss)
        differentiated = jax.value_and_grad(lambda raws: rehearse(with_raws, raws), has_aux=True)
        (value, aux), grads = differentiated({path: _read(path) for path in owns})
        params = nested({path: for_optimizer(self._given[path], _read(path)) for path in owns})
        updates, state = tx.update(nested(grads), state, params, value, value_fn)

        # The real call comes last, so that a line search meets the state and the keys that the gradient met.
        loss()
        steps, given = leaves_by_path(updates), {path: for_optimizer(self._given[path], _read(path)) for path in owns}
        _write({path: optax.apply_updates(given[path], steps[path]).raw for path in owns})
        hk.set_state(name, TrainingState(state, owns))
        return value, aux
