"""Declaring the rules of a framework's parameter where it is created."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Unpack

from .._param import Options, check_option_names
from .edits import wrap


def with_rules(init: Callable[..., Any], **options: Unpack[Options]) -> Callable[..., Any]:
    """Return an initializer that makes a Param, to declare its rules where it is created.

    Args:
        init: a function that returns an array.
        **options: the keywords of `hp.Param`.

    Returns:
        A function with the arguments of `init`.

    >>> with_rules(jax.nn.initializers.ones, frozen=True)(jax.random.key(0), (2,))
    Param([1., 1.], dtype=float32, frozen=True)
    """
    if not callable(init):
        raise TypeError(f"with_rules takes an initializer, but got a {type(init).__name__}. For arrays, use hp.wrap.")
    check_option_names(options)

    @functools.wraps(init, updated=())
    def initializer(*args: object, **kwargs: object) -> object:
        return wrap(init(*args, **kwargs), **options)

    return initializer
