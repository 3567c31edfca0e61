"""Holding the batch statistics of frozen layers, in a model that is not changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax.linen.module import InterceptorContext

from .._trees.frozen_layers import is_frozen_layer


def frozen_statistics() -> contextlib.AbstractContextManager[None]:
    """A context in which a frozen `nn.BatchNorm` normalizes with its running averages and leaves them as they are.

    A layer is frozen if all its parameters are, or all its statistics.

    Returns:
        A context manager. Enter it inside the jitted function.

    >>> import flax.linen as nn
    >>> layer, x = nn.BatchNorm(use_running_average=False), jnp.array([[1.0], [3.0]])
    >>> variables = hp.freeze(layer.init(jax.random.key(0), x), "params/*")
    >>> with frozen_statistics():
    ...     print(layer.apply(variables, x, mutable="batch_stats")[1]["batch_stats"]["mean"])
    [0.]
    """
    return nn.intercept_methods(_intercept)


def _intercept(
    call: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], context: InterceptorContext
) -> object:
    layer = context.module
    if not (isinstance(layer, nn.BatchNorm) and context.method_name == "__call__" and _is_frozen(layer)):
        return call(*args, **kwargs)
    # linen refuses the flag if it is given both to the constructor and to the call.
    if layer.use_running_average is None:
        if len(args) > 1:
            return call(args[0], True, *args[2:], **kwargs)
        return call(*args, **kwargs | {"use_running_average": True})
    if layer.use_running_average:
        return call(*args, **kwargs)
    return layer.clone(parent=layer.scope, use_running_average=True)(*args, **kwargs)


def _is_frozen(layer: nn.BatchNorm) -> bool:
    variables = layer.variables
    return not layer.is_initializing() and is_frozen_layer(variables.get("params"), variables.get("batch_stats"))
