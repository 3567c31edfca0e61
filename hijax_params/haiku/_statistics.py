"""Holding the batch statistics of frozen layers, in a model that is not changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import haiku as hk

from .._jax.types import T
from .._trees.frozen_layers import is_frozen_layer
from ._flat_params import Bundles, FlatParams
from ._run import Run


def frozen_statistics() -> contextlib.AbstractContextManager[None]:
    """A context in which a frozen `hk.BatchNorm` normalizes with its running averages and leaves them as they are.

    A layer is frozen if all its parameters are, or all its statistics.

    Returns:
        A context manager. Enter it inside the jitted function.

    >>> import haiku as hk
    >>> from hijax_params.haiku import transform_with_state
    >>> model = transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True))
    >>> params, state = model.init(None, jnp.ones((2, 1)))
    >>> with frozen_statistics():
    ...     _, state = model.apply(hp.freeze(params), state, None, jnp.full((2, 1), 5.0))
    >>> print(state["batch_norm/~/mean_ema"]["average"])
    [[1.]]
    """
    return hk.intercept_methods(_intercept)


def _intercept(
    call: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object], context: hk.MethodContext
) -> T:
    is_layer = context.orig_class is hk.BatchNorm and context.method_name == "__call__"
    if not is_layer or hk.running_init() or not _is_frozen(context.module.module_name):
        return call(*args, **kwargs)
    if len(args) > 1:
        return call(args[0], False, *args[2:], **kwargs)
    return call(*args, **kwargs | {"is_training": False})


def _is_frozen(name: str) -> bool:
    run = Run.current()
    if run is None:
        return _is_frozen_in(hk.get_params(), hk.get_current_state(), name)
    params, state = run.params or {}, run.state or {}
    if run.is_innermost():
        return _is_frozen_in(params, state, name)
    # Under `hk.layer_stack` or `hk.lift`, a layer does not know what its name is prefixed with.
    layers = {module.removesuffix("/~/mean_ema") for module in state if module.endswith(f"/{name}/~/mean_ema")}
    answers = {_is_frozen_in(params, state, layer) for layer in layers}
    if len(answers) > 1:
        raise ValueError(
            f"the lifted layer {name!r} may be any of {sorted(layers)}, and only some of those are frozen. "
            "Give each hk.BatchNorm there a name of its own."
        )
    return any(answers)


def _is_frozen_in(params: Bundles, state: Bundles, name: str) -> bool:
    flat = FlatParams(params)
    leaves = [flat.sources(f"{name}/{own}") for own in params.get(name, ())]
    return is_frozen_layer(leaves, [state[module] for module in state if module.startswith(f"{name}/")])
