"""`train`: an optimizer step inside `apply`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

import haiku as hk
import jax
import optax

from .._jax.closure import abandon_traces, split_aux
from .._jax.types import T
from .._optimizer import OptimizerState
from .._optimizer.fixed_layout import FixedLayout, StepCounts
from ._dry_run import dry_run, prepare
from ._flat_params import Bundles, Leaf, by_path, nested
from ._init_record import InitRecord
from ._ownership import Claim, Selection, TrainingState, for_optimizer, labelling
from ._run import writer
from ._slots import Slots
from ._state import exact_state


def train(
    tx: optax.GradientTransformation,
    loss: Callable[..., T],
    *args: object,
    where: Selection = None,
    has_aux: bool = False,
    name: str = "optimizer",
    step_counts: StepCounts | None = None,
) -> T:
    """Inside a module: differentiate `loss(*args)`, update the module's parameters with `tx`, and return the loss.

    Every later `hk.get_parameter` sees the new values, and the caller of `apply` gets them with `take_params`. The
    function must be under this module's `transform_with_state` or `multi_transform_with_state`, and must call `train`
    during `init` too, where nothing is updated. Under a mixed-precision policy the loss computes in the policy's dtype,
    and the parameters, their gradients and the state of `tx` keep their own.

    Of a derived parameter the parts train, and those that are new since `init` start with fresh optimizer state. A tie
    trains its target with the gradient of both, unless another call owns the target or `where` leaves it out.

    There is dense optimizer state for each Param that the call owns, frozen and compact ones too, except for the frozen
    parts of a derived parameter. When a call in a loop or a branch first meets weights that were adapted after `init`,
    `apply` starts again. Earlier side effects then repeat, assignments to a Ref included.

    Args:
        tx: an optax transformation. Held entries never move, no step crosses a bound, and line searches get their
            extra arguments.
        loss: reads its parameters itself, by calling modules or `hk.get_parameter`. It is traced.
        *args: passed to `loss`.
        where: which of the parameters that `loss` reads to train. `where=self`, or other modules, keeps to those
            that lie in them by name. The default is all. In both cases, one that several calls of `train` read
            belongs to the innermost module that contains it, and `init` raises if that leaves a tie. What a glob
            selects is always trained.
        has_aux: `loss` returns `(loss, aux)` and so does this.
        name: of the optimizer's entry in the module's state. Calls with one name share one optimizer, so give each
            optimizer of a module its own.
        step_counts: as in `hp.optimizer`.

    Returns:
        What `loss` returned, before the update.

    >>> import haiku as hk
    >>> from hijax_params.haiku import take_params, transform_with_state
    >>> def step():
    ...     return train(optax.sgd(0.25), lambda: hk.get_parameter("w", [], init=jnp.ones) ** 2)
    >>> model = transform_with_state(step)
    >>> params, state = model.init(None)
    >>> loss, state = model.apply(params, state, None)
    >>> params, state = take_params(params, state)
    >>> print(loss, params["~"]["w"])
    1.0 0.5
    """
    training = writer("train")
    claim = Claim.of(hk.current_name(), name, FixedLayout(tx, "train", step_counts), where)

    def loss_and_aux() -> tuple[Any, Any]:
        return split_aux(loss(*args), has_aux)

    if isinstance(training, InitRecord):
        result = training.watch(claim, loss_and_aux)
    else:
        result = _step(training, claim, loss_and_aux)
    return cast(T, result if has_aux else result[0])


class StaleOptimizerState(BaseException):
    """Parameters have become Derived, or ceased to be, and the optimizer's state cannot follow inside a loop."""

    def __init__(self, slots: Slots, claim: Claim, leaves: Mapping[str, Leaf]) -> None:
        self.slots, self._claim, self._leaves = slots, claim, leaves

    def adapted(self, state: Bundles) -> Bundles:
        """The state to start `apply` again with."""
        module, name = self._claim.module, self._claim.name
        old = state[module][name]
        new = old._replace(optimizer=_adapted(self._claim, old.optimizer, self._leaves))
        return {**state, module: {**state[module], name: new}}


def _adapted(claim: Claim, state: OptimizerState, leaves: Mapping[str, Leaf]) -> OptimizerState:
    with labelling(leaves):
        return claim.tx.adapt(state, for_optimizer(leaves, {}))


def _step(slots: Slots, claim: Claim, loss: Callable[[], tuple[jax.Array, T]]) -> tuple[jax.Array, T]:
    tx, name = claim.tx, claim.name
    if (claim.module, name) not in slots.calls:
        raise ValueError(
            f"the state has no optimizer at {f'{claim.module}/{name}'!r}. The function given to init must "
            "make each call of train too, and apply must get the state that init returned."
        )
    with exact_state(claim.module):
        state, owns = cast(TrainingState, hk.get_state(name))
    leaves = slots.trained_by(claim)
    if not leaves:
        return loss()
    if {seat.path for seat in state.layout.seats} != leaves.keys():  # not the shapes, which `shard_map` may slice
        if slots.is_nested:
            abandon_traces(slots.trace)
            raise StaleOptimizerState(slots, claim, leaves)
        state = _adapted(claim, state, leaves)

    def with_raws(raws: Mapping[str, jax.Array]) -> tuple[jax.Array, T]:
        with slots.replaced(raws):
            return loss()

    def value_fn(params: Bundles) -> jax.Array:
        return dry_run(with_raws, {path: param.raw for path, param in by_path(params).items()})[0]

    prepare(loss)
    differentiated = jax.value_and_grad(lambda raws: dry_run(with_raws, raws), has_aux=True)
    (value, aux), grads = differentiated(slots.raws(leaves))
    with labelling(leaves):
        updates, state = tx.update(nested(grads), state, for_optimizer(leaves, slots.raws(leaves)), value, value_fn)

    # The real call comes last, so that a line search meets the state and the keys that the gradient met.
    with slots.refusing_unowned(claim):
        loss()
    params = optax.apply_updates(for_optimizer(leaves, slots.raws(leaves)), updates)
    slots.write({path: param.raw for path, param in by_path(cast(Bundles, params)).items()})
    with exact_state(claim.module):
        hk.set_state(name, TrainingState(state, owns))
    return value, aux
